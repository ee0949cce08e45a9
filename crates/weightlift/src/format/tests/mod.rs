//! Seeded property tests of the parsers, over generated files. The Python tests use each format's own writer.

mod gguf;
mod pytorch;
mod safetensors;
mod tensorizer;

use proptest::prelude::*;
use proptest::sample::Index;

use super::{Format, ParseStop, Table, View, audit};
use crate::base::error::ErrorCode;
use crate::format::dtype::Dtype;

/// A name, a type, a shape and the stored bytes.
type Sample = (String, Dtype, Vec<u64>, Vec<u8>);

/// Generates one to five tensors, in order of name. `types` pairs each dtype with its name or code in the format.
fn samples<T: Clone + std::fmt::Debug + 'static>(types: Vec<(Dtype, T)>) -> impl Strategy<Value = Vec<(Sample, T)>> {
    let letters = prop::sample::select(&['a', 'b', '.', '"', '\\', '\n', '\x1b', 'é', '😀'][..]);
    let name = prop::collection::vec(letters, 1..6).prop_map(String::from_iter);
    let tensor = (
        prop::sample::select(types),
        prop::collection::vec(prop_oneof![1 => Just(0), 9 => 1..4u64], 0..4),
        any::<u64>(),
    );
    prop::collection::btree_map(name, tensor, 1..6).prop_map(|tensors| {
        type Drawn<T> = ((Dtype, T), Vec<u64>, u64);
        let sample = |(name, ((dtype, code), mut shape, seed)): (String, Drawn<T>)| {
            let (values, size) = dtype.block();
            let mut bytes = vec![0; (shape.iter().product::<u64>() * size) as usize];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            if values > 1 {
                shape.push(values);
            }
            ((name, dtype, shape, bytes), code)
        };
        tensors.into_iter().map(sample).collect()
    })
}

/// Returns the tensors that `table` describes, with their bytes from `file`, in order of name.
fn contents(table: &Table, file: &[u8]) -> Vec<Sample> {
    let sample = |entry: &super::Entry| {
        let bytes = &file[entry.range.start as usize..entry.range.end as usize];
        (entry.name.clone(), entry.dtype, entry.shape.clone(), bytes.into())
    };
    let mut samples: Vec<_> = table.entries.iter().map(sample).collect();
    samples.sort_by(|a, b| a.0.cmp(&b.0));
    samples
}

/// Places in a file, and bytes to write over them.
type Damage = Vec<(Index, Vec<u8>)>;

fn damage() -> impl Strategy<Value = Damage> {
    let bytes = prop_oneof![any::<u8>().prop_map(|byte| vec![byte]), Just(vec![0xff; 8]), Just(vec![0; 4])];
    prop::collection::vec((any::<Index>(), bytes), 8)
}

/// Returns one copy of `file` for each overwrite in `damage`.
fn damaged(file: &[u8], damage: &Damage) -> impl Iterator<Item = Vec<u8>> {
    damage.iter().map(|(at, bytes)| {
        let mut file = file.to_vec();
        let at = at.index(file.len());
        file[at..].iter_mut().zip(bytes).for_each(|(old, new)| *old = *new);
        file
    })
}

/// Checks that the file fails as truncated when it is cut to fewer than `needed` bytes, and that damage breaks none of
/// the parser's invariants.
fn abuse(format: Format, file: &[u8], needed: usize, damage: &Damage) {
    for (at, _) in damage {
        let cut = &file[..9 + at.index(needed - 9)];
        assert_eq!(audit::parse(format, cut).unwrap_err().code(), ErrorCode::Truncated, "{} bytes", cut.len());
    }
    damaged(file, damage).for_each(|file| drop(audit::parse(format, &file)));
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn a_view_gives_the_bytes_that_it_has_and_asks_for_the_rest(
        inserted in prop::collection::vec((0..150usize, 0..50usize), 0..10),
        (start, len) in (0..150usize, 0..50usize),
    ) {
        let file: Vec<u8> = (0..200).collect();
        let mut view = View::new(200, Vec::new());
        inserted.iter().for_each(|&(at, len)| view.insert(at as u64, file[at..at + len].into()));
        let gap = (start..start + len).find(|byte| !inserted.iter().any(|&(at, len)| (at..at + len).contains(byte)));
        match (view.get(start as u64, len as u64), gap) {
            (Ok(bytes), None) => prop_assert_eq!(bytes, &file[start..start + len]),
            (Err(ParseStop::Need(ranges)), Some(gap)) => prop_assert!(ranges.into_iter().flatten().eq(gap as u64..(start + len) as u64)),
            other => prop_assert!(false, "{other:?}"),
        }
    }
}
