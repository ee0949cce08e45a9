//! Units in a shared cache. tests/test_shared_cache.py has the weights, and the other stores.

use std::fs;
use std::path::{Path, PathBuf};

use weightlift::internal::{Prune, SharedCache, block_on, short_digest};
use weightlift::{ErrorCode, OpenOptions};

fn open(folder: &Path) -> SharedCache {
    let mut options = OpenOptions::default();
    options.shared_cache = folder.to_str().map(String::from);
    block_on(SharedCache::open(&options)).unwrap().unwrap()
}

fn data_of(folder: &Path, key: &str) -> PathBuf {
    folder.join(format!("weightlift-shared-v1/units/{}/data", short_digest(key)))
}

#[test]
fn one_of_the_writers_that_race_publishes_a_unit() {
    let folder = tempfile::tempdir().unwrap();
    let cache = open(folder.path());
    assert_eq!(block_on(cache.get_unit("../key")).unwrap(), None);
    let winners: Vec<_> = std::thread::scope(|scope| {
        let put = |byte| block_on(cache.put_unit("../key", "a unit", vec![byte; 1 << 20])).unwrap().then_some(byte);
        let writers: Vec<_> = (0..8).map(|byte| scope.spawn(move || put(byte))).collect();
        writers.into_iter().filter_map(|writer| writer.join().unwrap()).collect()
    });
    assert_eq!(winners.len(), 1);
    assert!(block_on(cache.get_unit("../key")).unwrap() == Some(vec![winners[0]; 1 << 20]));

    let usage = block_on(cache.usage()).unwrap();
    assert_eq!((&*usage.models()[0].name, &*usage.files()[0].url), ("(compile caches)", "a unit"));
    block_on(cache.prune(Prune::All, 0)).unwrap();
    assert!(!block_on(cache.has_unit("../key")).unwrap());
}

#[test]
fn a_damaged_or_misplaced_unit_is_refused_and_can_be_published_again() {
    let folder = tempfile::tempdir().unwrap();
    let cache = open(folder.path());
    for key in ["a", "b"] {
        assert!(block_on(cache.put_unit(key, "a unit", b"bytes".into())).unwrap());
    }
    let sound = fs::read(data_of(folder.path(), "a")).unwrap();
    let of_other_key = fs::read(data_of(folder.path(), "b")).unwrap();
    for damaged in [[b"B", &sound[1..]].concat(), sound[..9].into(), Vec::new(), of_other_key] {
        fs::write(data_of(folder.path(), "a"), damaged).unwrap();
        assert_eq!(block_on(cache.get_unit("a")).unwrap_err().code(), ErrorCode::Corrupt);
        assert!(block_on(cache.put_unit("a", "a unit", b"bytes".into())).unwrap());
        assert_eq!(block_on(cache.get_unit("a")).unwrap().unwrap(), b"bytes");
    }
}

#[test]
fn a_removed_unit_can_be_replaced_and_the_others_stay() {
    let folder = tempfile::tempdir().unwrap();
    let cache = open(folder.path());
    block_on(cache.remove_unit("a")).unwrap();
    for key in ["a", "b"] {
        assert!(block_on(cache.put_unit(key, "a unit", b"old".into())).unwrap());
    }
    block_on(cache.remove_unit("a")).unwrap();
    let is_published = |key| block_on(cache.put_unit(key, "a unit", b"new".into())).unwrap();
    assert_eq!(["a", "b"].map(is_published), [true, false]);
    assert_eq!(block_on(cache.get_unit("a")).unwrap().unwrap(), b"new");
}
