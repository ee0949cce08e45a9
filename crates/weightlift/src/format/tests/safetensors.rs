//! The `safetensors` crate is the writer and the oracle.

use ::safetensors::tensor::TensorView;
use ::safetensors::{SafeTensors, serialize};

use super::*;

fn types() -> Vec<(Dtype, ::safetensors::Dtype)> {
    let names = "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 C64 \
                 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ F4 F6_E2M3 F6_E3M2";
    names
        .split(' ')
        .map(|name| (Dtype::from_name(name).unwrap(), serde_json::from_value(name.into()).unwrap()))
        .collect()
}

fn by_the_crate(file: &[u8]) -> Option<Vec<Sample>> {
    let sample = |(name, tensor): (String, TensorView<'_>)| {
        let shape = tensor.shape().iter().map(|&size| size as u64).collect();
        (name, Dtype::from_name(&tensor.dtype().to_string()).unwrap(), shape, tensor.data().into())
    };
    let mut samples: Vec<_> = SafeTensors::deserialize(file).ok()?.tensors().into_iter().map(sample).collect();
    samples.sort_by(|a, b| a.0.cmp(&b.0));
    Some(samples)
}

fn by_the_parser(file: &[u8]) -> Option<Vec<Sample>> {
    audit::parse(Format::Safetensors, file).ok().map(|table| contents(&table, file))
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn whatever_the_crate_reads_is_read_alike(samples in samples(types()), damage in damage()) {
        let views = samples.iter().map(|((name, _, shape, bytes), dtype)| {
            (name, TensorView::new(*dtype, shape.iter().map(|&size| size as usize).collect(), bytes).unwrap())
        });
        let file = serialize(views, None).unwrap();
        prop_assert_eq!(by_the_parser(&file), Some(samples.into_iter().map(|(sample, _)| sample).collect()));
        abuse(Format::Safetensors, &file, file.len(), &damage);
        for file in damaged(&file, &damage) {
            if let Some(expected) = by_the_crate(&file) {
                prop_assert_eq!(by_the_parser(&file), Some(expected));
            }
        }
    }

    #[test]
    fn holes_overlaps_and_wrong_sizes_are_refused_as_the_crate_refuses_them(
        tensors in prop::collection::vec((1..4i64, slip(), slip()), 1..4),
        trailing in slip(),
    ) {
        let mut end = 0;
        let mut header = serde_json::Map::new();
        for (row, (size, gap, excess)) in tensors.into_iter().enumerate() {
            let start = end + gap;
            end = start + 2 * size + excess;
            header.insert(row.to_string(), serde_json::json!({"dtype": "F16", "shape": [size], "data_offsets": [start, end]}));
        }
        let json = serde_json::to_vec(&header).unwrap();
        let file = [&(json.len() as u64).to_le_bytes()[..], &json, &vec![7; (end + trailing).max(0) as usize]].concat();
        prop_assert_eq!(by_the_parser(&file), by_the_crate(&file));
    }
}

/// Generates an error in an offset or a size: mostly zero, and sometimes one byte either way.
fn slip() -> impl Strategy<Value = i64> {
    prop_oneof![6 => Just(0), 1 => -1..=1i64]
}
