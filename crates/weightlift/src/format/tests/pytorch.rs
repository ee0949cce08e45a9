use std::io::Write;

use super::*;

/// A view of one of two storages of 16-bit elements: its storage, offset, and each size and stride.
type Tensor = (usize, u64, Vec<(u64, u64)>);

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn int(number: u64) -> Vec<u8> {
    [&b"\x8a\x08"[..], &number.to_le_bytes()].concat()
}

fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"(".into(), items.into_iter().flatten().collect(), b"t".to_vec()].concat()
}

fn pickle(tensors: &[Tensor], storages: &[Vec<u8>]) -> Vec<u8> {
    let mut pickle = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nq\x000}(".to_vec();
    for (row, (storage, offset, dimensions)) in tensors.iter().enumerate() {
        let class = b"ctorch\nHalfStorage\n".into();
        let elements = int(storages[*storage].len() as u64 / 2);
        let id = tuple([text("storage"), class, text(&storage.to_string()), text("cpu"), elements]);
        let (sizes, strides): (Vec<_>, Vec<_>) = dimensions.iter().map(|&(size, step)| (int(size), int(step))).unzip();
        let arguments = tuple([id, b"Q".into(), int(*offset), tuple(sizes), tuple(strides), b"\x89N".into()]);
        pickle.extend([text(&row.to_string()), b"h\x00".into(), arguments, b"R".into()].concat());
    }
    [pickle, b"u.".into()].concat()
}

fn zip(tensors: &[Tensor], storages: &[Vec<u8>]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, bytes) in
        [("m/data/1", &storages[1]), ("m/data.pkl", &pickle(tensors, storages)), ("m/data/0", &storages[0])]
    {
        let (mut record, config) = archive.new_file(name).start().unwrap();
        let mut writer = config.wrap(&mut record);
        writer.write_all(bytes).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        record.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

fn legacy(tensors: &[Tensor], storages: &[Vec<u8>]) -> Vec<u8> {
    let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";
    let keys = [1, 0].into_iter().filter(|&key| tensors.iter().any(|tensor| tensor.0 == key));
    let list = tuple(keys.clone().map(|key| text(&key.to_string())));
    let data = keys.flat_map(|key| [&(storages[key].len() as u64 / 2).to_le_bytes()[..], &storages[key]].concat());
    [start.into(), pickle(tensors, storages), list, b".".into(), data.collect()].concat()
}

/// The position of each element, in row-major order.
fn positions(start: u64, dimensions: impl Iterator<Item = (u64, u64)>) -> Vec<u64> {
    dimensions.fold(vec![start], |outer, (size, stride)| {
        outer
            .iter()
            .flat_map(|&at| (0..size).map(move |index| at.saturating_add(index.saturating_mul(stride))))
            .collect()
    })
}

fn elements(bytes: &[u8], positions: impl IntoIterator<Item = u64>) -> Option<Vec<[u8; 2]>> {
    positions.into_iter().map(|at| bytes.get(at as usize..)?.first_chunk().copied()).collect()
}

fn tensors() -> impl Strategy<Value = Vec<Tensor>> {
    let number = |most| prop_oneof![60 => 0..=most, 1 => Just(i64::MAX as u64)];
    let size = prop_oneof![1 => Just(0), 9 => 1..4u64];
    prop::collection::vec((0..2usize, number(20u64), prop::collection::vec((size, number(9)), 0..4)), 1..4)
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn a_view_names_its_elements_or_is_refused_for_leaving_its_storage(
        tensors in tensors(),
        zipped: bool,
        damage in damage(),
    ) {
        let storages = [(0..60).collect::<Vec<u8>>(), (100..220).collect()];
        let file = if zipped { zip(&tensors, &storages) } else { legacy(&tensors, &storages) };
        let expected = tensors.iter().map(|(storage, offset, dimensions)| {
            let positions = positions(*offset, dimensions.iter().copied());
            elements(&storages[*storage], positions.into_iter().map(|at| at.saturating_mul(2)))
        });
        match (audit::parse(Format::Pytorch, &file), expected.collect::<Option<Vec<_>>>()) {
            (Err(error), None) => prop_assert_eq!(error.code(), ErrorCode::Corrupt),
            (Ok(table), Some(expected)) => {
                prop_assert_eq!(table.entries.len(), expected.len());
                for entry in table.entries {
                    let row: usize = entry.name.parse().unwrap();
                    prop_assert!(entry.shape.iter().eq(tensors[row].2.iter().map(|(size, _)| size)));
                    let positions = match entry.strides() {
                        Some(strides) => positions(entry.range.start, entry.shape.iter().copied().zip(strides.iter().copied())),
                        None => entry.range.step_by(2).collect(),
                    };
                    prop_assert_eq!(&elements(&file, positions).unwrap(), &expected[row]);
                }
            }
            other => prop_assert!(false, "{other:?}"),
        }
        abuse(Format::Pytorch, &file, file.len(), &damage);
    }
}
