use super::*;
use crate::format::Seal;

const INDEX: usize = 500;

fn types() -> Vec<(Dtype, &'static str)> {
    vec![(Dtype::BOOL, "|b1"), (Dtype::F32, "<f4"), (Dtype::C128, "<c16"), (Dtype::BF16, "<V2\0torch.bfloat16")]
}

/// Returns the file, and each tensor's record with its hash zeroed. The hash is the tensor's position.
fn write(samples: &[(Sample, &str)], long_sizes: bool) -> (Vec<u8>, Vec<Vec<u8>>) {
    let mut index = Vec::new();
    let mut body = Vec::new();
    let mut records = Vec::new();
    for (position, ((name, _, shape, bytes), dtype)) in samples.iter().enumerate() {
        let name = [&(name.len() as u16).to_le_bytes(), name.as_bytes()].concat();
        let mut described = [&[dtype.len() as u8], dtype.as_bytes(), &[shape.len() as u8]].concat();
        shape.iter().for_each(|size| described.extend(&size.to_le_bytes()[..if long_sizes { 8 } else { 4 }]));
        let record = |crc32: u32| {
            let hashes = [&[7, 0, 1, 0, 4][..], &crc32.to_le_bytes()].concat();
            let rest = [&[0, 0, 2][..], &name, &described, &hashes, &(bytes.len() as u64).to_le_bytes()].concat();
            [&(8 + rest.len() as u64).to_le_bytes()[..], &rest].concat()
        };
        let start = 73 + INDEX + body.len();
        let place = [start, start + record(0).len(), bytes.len()].map(|number| (number as u64).to_le_bytes());
        index.extend(
            [if long_sizes { &[5, 0, 0, 0][..] } else { &[] }, &name, &[2], &described, &place.concat()].concat(),
        );
        body.extend([&record(position as u32)[..], bytes].concat());
        records.push(record(0));
    }
    index.resize(INDEX, 0);
    let mut head = [0; 57];
    head[..10].copy_from_slice(if long_sizes { b"|TZR|\x05\0\0\0\x02" } else { b"|TZR|\x04\0\0\0\0" });
    let counts = [samples.len(), INDEX].map(|number| (number as u64).to_le_bytes()).concat();
    ([&head[..], &counts, &index, &body].concat(), records)
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn tensors_and_their_records_are_read_back(samples in samples(types()), long_sizes: bool, damage in damage()) {
        let (file, records) = write(&samples, long_sizes);
        let table = audit::parse(Format::Tensorizer, &file).unwrap();
        prop_assert!(contents(&table, &file).iter().eq(samples.iter().map(|(sample, _)| sample)));
        for (position, (entry, zeroed)) in table.entries.iter().zip(records).enumerate() {
            let Some(Seal::Tensorizer(record)) = entry.seal() else { panic!("{entry:?} has no record") };
            let hashes = record.parse(&file[record.range.start as usize..record.range.end as usize], entry).unwrap().hashes;
            prop_assert_eq!((hashes.prefix, hashes.crc32), (zeroed, Some(position as u32)));
        }
        abuse(Format::Tensorizer, &file, file.len(), &damage);
    }
}
