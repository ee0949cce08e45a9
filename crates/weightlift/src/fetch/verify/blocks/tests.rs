use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use proptest::prelude::*;

use super::audit::audit;
use super::{BlockHasher, BlockLayout, BlockManifest, FileChecksums};
use crate::base::error::ErrorCode;

const MIB: u64 = 1 << 20;

/// The CRC-32 of "123456789" is the algorithm's published check value.
const SAMPLE: &str = r#"{"format": "weightlift-blocks", "version": 1, "state": "complete", "files": {
"a": {"size":9,"sha256":"15e2b0d3c33891ebb0f1ef609ec419420c20e320ce94c65fbc8c3312448eb225","min_block":65536,"regions":[9],"crc32":"cbf43926"}
}}
"#;

fn parse(text: &str) -> Result<BlockManifest, ErrorCode> {
    BlockManifest::parse(text.as_bytes(), "manifest").map_err(|error| error.code())
}

/// Ranges of these lengths, one after another behind a header, and the size of their file.
fn packed(lengths: impl IntoIterator<Item = u64>) -> (u64, Vec<Range<u64>>) {
    let mut end = 12_345;
    let mut ranges = Vec::new();
    for len in lengths {
        ranges.push(end..end + len);
        end += len;
    }
    (end, ranges)
}

#[test]
fn the_text_of_version_1_stays_as_it_is() {
    let hasher = BlockHasher::new(BlockLayout::new(9, []));
    hasher.update(0, b"123456789");
    let sha256 = "15e2b0d3c33891ebb0f1ef609ec419420c20e320ce94c65fbc8c3312448eb225".into();
    let files = BTreeMap::from([("a".to_owned(), Arc::new(hasher.finish(sha256).unwrap()))]);
    assert_eq!(BlockManifest::complete_text(&files), SAMPLE);
    assert_eq!(parse(SAMPLE), Ok(BlockManifest::Complete(files)));
    assert_eq!(parse(&BlockManifest::unfinished_text("a\"b")), Ok(BlockManifest::Unfinished { writer: "a\"b".into() }));
}

#[test]
fn a_later_version_says_whether_it_is_finished_whatever_else_it_holds() {
    let later = r#"{"format": "weightlift-blocks", "version": 2, "state": "complete", "files": [1]}"#;
    assert_eq!(parse(later), Ok(BlockManifest::Later(2)));
    assert!(matches!(parse(&later.replace("complete", "unfinished")), Ok(BlockManifest::Unfinished { .. })));
}

#[test]
fn other_json_is_foreign_and_a_broken_entry_is_corrupt() {
    for text in ["{}", "7", r#"{"format": 3, "state": "unfinished"}"#] {
        assert_eq!(parse(text), Ok(BlockManifest::Foreign), "{text}");
    }
    let huge = format!("[{0},{0}]", u64::MAX);
    let edits = [
        ("[9]", "[8]"),
        ("[9]", "[0,9]"),
        ("[9]", &*huge),
        ("65536", "0"),
        ("65536", "1"),
        ("cbf4", "cbé"),
        ("15e2", ""),
        ("n\": 1", "n\": 0"),
        ("}}", ""),
    ];
    for (from, to) in edits {
        assert_eq!(parse(&SAMPLE.replace(from, to)), Err(ErrorCode::Corrupt), "{to}");
    }
}

#[test]
fn a_ranks_rows_of_a_large_tensor_are_whole_blocks() {
    let (size, tensors) = packed([8192, 32 * MIB, 8192, 112 * MIB, 1002 * MIB, 4000 * MIB]);
    let layout = BlockLayout::new(size, tensors.clone());
    for tensor in tensors.iter().filter(|tensor| tensor.end - tensor.start > MIB) {
        let share = (tensor.end - tensor.start) / 8;
        for rows in tensor.clone().step_by(share as usize).map(|start| start..start + share) {
            assert_eq!(layout.blocks(rows).map(|(_, block)| block.end - block.start).sum::<u64>(), share);
        }
    }
}

#[test]
fn a_terabyte_of_small_experts_takes_a_few_megabytes() {
    let (size, tensors) = packed([14 * MIB, 3584].repeat(1170));
    let layout = Arc::new(BlockLayout::new(size, tensors));
    let crc32 = vec![0; layout.blocks(0..size).count()];
    let file = Arc::new(FileChecksums { sha256: "0".repeat(64), layout, crc32 });
    let shards = 0..1_000_000_000_000u64.div_ceil(size);
    let text = BlockManifest::complete_text(&shards.map(|shard| (shard.to_string(), Arc::clone(&file))).collect());
    assert!(text.len() < 4_000_000, "{}", text.len());
}

#[test]
fn parts_in_any_order_on_several_threads_give_each_blocks_crc() {
    let mut random = fastrand::Rng::with_seed(5);
    let (size, tensors) = packed([100, 300_001, 7, 70_000, 1_000_003]);
    let file: Vec<u8> = (0..size).map(|_| random.u8(..)).collect();
    let hasher = BlockHasher::with_cuts(Arc::new(BlockLayout::new(size, tensors)), vec![400_000, 5]);
    let mut parts = Vec::new();
    let mut end = 0;
    while end < file.len() {
        // Some parts repeat bytes, as a retry would.
        let start = if random.bool() { end } else { end.saturating_sub(random.usize(..90_000)) };
        end = file.len().min(end + random.usize(1..150_000));
        parts.push(start..end);
    }
    random.shuffle(&mut parts);
    assert!(hasher.finish(String::new()).is_err());
    std::thread::scope(|scope| {
        for share in parts.chunks(5) {
            scope.spawn(|| share.iter().for_each(|part| hasher.update(part.start as u64, &file[part.clone()])));
        }
    });
    let crc32 = |range: Range<u64>| crc32fast::hash(&file[range.start as usize..range.end as usize]);
    let found = hasher.finish(String::new()).unwrap();
    assert_eq!(found.crc32, found.layout.blocks(0..size).map(|(_, block)| crc32(block)).collect::<Vec<_>>());
    assert_eq!((hasher.checksum(5..400_000), hasher.hashed_bytes()), (Some(crc32(5..400_000)), size));
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn edited_text_never_breaks_the_parser(edits in prop::collection::vec((0..SAMPLE.len(), any::<u8>()), 1..4)) {
        let mut text = SAMPLE.as_bytes().to_vec();
        edits.into_iter().for_each(|(at, byte)| text[at] = byte);
        audit(&text);
    }

    #[test]
    fn any_numbers_give_a_sound_layout_or_an_error(
        min_block in prop_oneof![0..9u64, any::<u64>()],
        regions in prop::collection::vec(prop_oneof![0..20u64, any::<u64>()], 0..4),
        blocks in 0..9usize,
    ) {
        let size = regions.iter().copied().fold(0, u64::wrapping_add);
        let text = SAMPLE.replace("65536", &min_block.to_string()).replace(":9,", &format!(":{size},"));
        let text = text.replace("[9]", &format!("{regions:?}"));
        audit(text.replace("cbf43926", &"0".repeat(8 * blocks)).as_bytes());
    }
}
