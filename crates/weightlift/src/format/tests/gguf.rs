use super::*;
use crate::format::value::Value;

struct Writer {
    file: Vec<u8>,
    big_endian: bool,
}

impl Writer {
    fn number(&mut self, number: u64, size: usize) {
        let little = number.to_le_bytes();
        let big = number.to_be_bytes();
        self.file.extend(if self.big_endian { &big[8 - size..] } else { &little[..size] });
    }

    fn text(&mut self, text: &str) {
        self.number(text.len() as u64, 8);
        self.file.extend(text.bytes());
    }

    /// Writes a value without its type. A list declares the type of its first item for all its items.
    fn value(&mut self, value: &Value) {
        match value {
            Value::Int(number) => self.number(*number as u64, 8),
            Value::Text(text) => self.text(text),
            Value::List(items) => {
                self.number(items.first().map_or(0, kind), 4);
                self.number(items.len() as u64, 8);
                items.iter().for_each(|item| self.value(item));
            }
            _ => unreachable!(),
        }
    }

    fn align(&mut self, alignment: usize) {
        self.file.resize(self.file.len().next_multiple_of(alignment), 0);
    }
}

fn kind(value: &Value) -> u64 {
    match value {
        Value::Int(_) => 11,
        Value::Text(_) => 8,
        _ => 9,
    }
}

fn value() -> impl Strategy<Value = Value> {
    let int = any::<i64>().prop_map(|number| Value::Int(number.into()));
    let text = prop::collection::vec(any::<char>(), 0..9).prop_map(|text| Value::Text(String::from_iter(text)));
    prop_oneof![int, text].prop_recursive(3, 12, 4, |item| {
        prop::collection::vec(item, 0..4)
            .prop_map(|items| Value::List(items.iter().filter(|item| kind(item) == kind(&items[0])).cloned().collect()))
    })
}

fn byte_order_and_samples() -> impl Strategy<Value = (bool, Vec<(Sample, u64)>)> {
    let plain = vec![(Dtype::F32, 0), (Dtype::F16, 1), (Dtype::I8, 24), (Dtype::BF16, 30)];
    let all = [&plain[..], &[(Dtype::Q4_0, 2), (Dtype::Q6_K, 14), (Dtype::MXFP4, 39)]].concat();
    prop_oneof![(Just(true), samples(plain)), (Just(false), samples(all))]
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn tensors_and_metadata_are_read_back(
        (big_endian, samples) in byte_order_and_samples(),
        value in value(),
        alignment in prop::sample::select(&[1usize, 8, 32, 64][..]),
        damage in damage(),
    ) {
        let mut writer = Writer { file: b"GGUF".into(), big_endian };
        [(3, 4), (samples.len() as u64, 8), (2, 8)].into_iter().for_each(|(number, size)| writer.number(number, size));
        writer.text("general.alignment");
        [4, alignment as u64].into_iter().for_each(|number| writer.number(number, 4));
        writer.text("value");
        writer.number(kind(&value), 4);
        writer.value(&value);
        let mut offset = 0;
        for ((name, _, shape, bytes), code) in &samples {
            writer.text(name);
            writer.number(shape.len() as u64, 4);
            shape.iter().rev().for_each(|&size| writer.number(size, 8));
            writer.number(*code, 4);
            writer.number(offset as u64, 8);
            offset += bytes.len().next_multiple_of(alignment);
        }
        for ((.., bytes), _) in samples.iter().filter(|((.., bytes), _)| !bytes.is_empty()) {
            writer.align(alignment);
            writer.file.extend(bytes);
        }

        let table = audit::parse(Format::Gguf, &writer.file).unwrap();
        prop_assert!(contents(&table, &writer.file).iter().eq(samples.iter().map(|(sample, _)| sample)));
        prop_assert!(table.entries.iter().all(|entry| entry.is_big_endian() == big_endian));
        prop_assert_eq!(&table.metadata["value"], &value);
        abuse(Format::Gguf, &writer.file, writer.file.len(), &damage);
    }
}
