//! Parses a block manifest, and panics if the parser breaks an invariant. The property tests and the fuzzer use it.

use super::BlockManifest;

pub(crate) fn audit(text: &[u8]) {
    match BlockManifest::parse(text, "manifest") {
        Ok(BlockManifest::Complete(files)) => {
            for file in files.values() {
                let mut offset = 0;
                let mut count = 0;
                for (index, block) in file.layout.blocks(0..file.size()) {
                    assert!(index == count && block.start == offset && block.end > offset);
                    (offset, count) = (block.end, count + 1);
                }
                assert_eq!((offset, count), (file.size(), file.crc32.len()));
            }
            let written = BlockManifest::complete_text(&files);
            assert_eq!(BlockManifest::parse(written.as_bytes(), "manifest").ok(), Some(BlockManifest::Complete(files)));
        }
        Ok(_) => {}
        Err(error) => assert!(!error.hint().is_empty() && !error.message().contains(char::is_control), "{error}"),
    }
}
