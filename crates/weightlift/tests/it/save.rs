//! `save`, against the safetensors library's reader.

use std::sync::Arc;

use safetensors::SafeTensors;
use weightlift::{Checkpoint, Dtype, ErrorCode, LoadOptions, OpenOptions, SaveOptions, TensorData, save};

#[test]
fn tensors_and_views_are_read_by_safetensors() {
    let folder = tempfile::tempdir().unwrap();
    let memory: Arc<[u8]> = [1, 2, 3, 4, 5, 6].into();
    let tensors = [
        TensorData::new("six bits", Dtype::F6_E2M3, &[8], Arc::clone(&memory)),
        TensorData::view("transposed", Dtype::U8, &[3, 2], Arc::clone(&memory), 0, &[1, 3]),
        TensorData::view("expanded", Dtype::U16, &[2], Arc::clone(&memory), 2, &[0]),
        TensorData::new("scalar", Dtype::F32, &[], 1f32.to_le_bytes()),
    ];
    let published = save(tensors.map(Result::unwrap), folder.path(), &SaveOptions::default()).unwrap();
    assert_eq!(published.files[0].name, "model.safetensors");

    let bytes = std::fs::read(folder.path().join("model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let found = |name| file.tensor(name).map(|tensor| (tensor.shape().to_vec(), tensor.data())).unwrap();
    assert_eq!(found("six bits"), (vec![8], &memory[..]));
    assert_eq!(found("transposed"), (vec![3, 2], &[1, 4, 2, 5, 3, 6][..]));
    assert_eq!(found("expanded"), (vec![2], &[5, 6, 5, 6][..]));
    assert_eq!(found("scalar"), (vec![], &[0, 0, 0x80, 0x3F][..]));
}

#[test]
fn loaded_tensors_are_saved_again_in_shards() {
    let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let load = |folder| Checkpoint::open(folder, &OpenOptions::default())?.load(&LoadOptions::default());
    let tensors = [1, 2].map(|value| TensorData::new(format!("w{value}"), Dtype::U8, &[3], [value; 3]).unwrap());
    save(tensors, first.path(), &SaveOptions::default()).unwrap();

    let mut options = SaveOptions::default();
    options.max_shard_size = Some(3);
    let loaded = load(first.path()).unwrap().into_iter().map(|tensor| tensor.try_into().unwrap());
    save(loaded, second.path(), &options).unwrap();
    let loaded = load(second.path()).unwrap();
    let found: Vec<_> = loaded.iter().map(|tensor| (tensor.info().file(), tensor.bytes())).collect();
    assert_eq!(
        found,
        [("model-00001-of-00002.safetensors", &[1; 3][..]), ("model-00002-of-00002.safetensors", &[2; 3])]
    );
}

#[test]
fn wrong_tensors_are_refused() {
    let code = |tensor: weightlift::Result<TensorData>| tensor.unwrap_err().code();
    assert_eq!(code(TensorData::new("a", Dtype::F32, &[2], [0; 7])), ErrorCode::InvalidArgument);
    assert_eq!(code(TensorData::new("a", Dtype::F4, &[3], [0; 2])), ErrorCode::InvalidArgument);
    assert_eq!(code(TensorData::new("a", Dtype::U8, &[u64::MAX, 2], [0; 2])), ErrorCode::InvalidArgument);
    assert_eq!(code(TensorData::new("a", Dtype::Q8_0, &[32], [0; 34])), ErrorCode::Unsupported);
    for (offset, strides) in [(1, &[1][..]), (0, &[u64::MAX]), (u64::MAX, &[0]), (0, &[])] {
        assert_eq!(code(TensorData::view("a", Dtype::U16, &[3], [0; 6], offset, strides)), ErrorCode::InvalidArgument);
    }

    let folder = tempfile::tempdir().unwrap();
    let tensor = TensorData::new("a", Dtype::U8, &[], [0]).unwrap();
    let twice = save([tensor.clone(), tensor], folder.path(), &SaveOptions::default());
    assert_eq!(twice.unwrap_err().code(), ErrorCode::DuplicateTensor);
}
