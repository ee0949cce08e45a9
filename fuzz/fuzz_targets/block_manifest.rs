#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| weightlift::fuzz::block_manifest(file));
