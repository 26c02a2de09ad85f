//! The reader of a disk tier's files, up to the copy into host memory.
#![no_main]

use std::sync::{LazyLock, Mutex};

use kvferry_connectors::testing::fuzz::Reader;

static READER: LazyLock<Mutex<Reader>> = LazyLock::new(|| {
    let folder = std::env::var_os("FUZZ_FOLDER").expect("tests/fuzz/run names a folder");
    Mutex::new(Reader::new(folder.as_ref()))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    READER.lock().unwrap().read(bytes);
});
