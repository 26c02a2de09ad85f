//! What an offload store's peers ask it.
#![no_main]

use std::sync::{LazyLock, Mutex};

use kvferry_connectors::testing::fuzz::Answerer;
use kvferry_engine::transport::TransportRegistry;
use kvferry_mock::Mock;

static STORE: LazyLock<Mutex<Answerer>> =
    LazyLock::new(|| Mutex::new(Answerer::new(TransportRegistry::default().with(Mock::new()))));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    STORE.lock().unwrap().ask(bytes);
});
