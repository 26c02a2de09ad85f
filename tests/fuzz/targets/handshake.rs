#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| kvferry_engine::testing::fuzz::handshake(bytes));
