//! Version 1 of this transport's protocol, as it was recorded. Released peers speak exactly this, so
//! a failure here calls for a new version, never for a new recording.
//!
//! The worker's address and the keys are UCX's own formats, which this encoding does not look into.

use base64::prelude::*;

use crate::wire::{self, PackedKey, Welcome};

const HELLO: &str = include_str!("../tests/wire-v1/hello.txt");
const WELCOME: &str = include_str!("../tests/wire-v1/welcome.txt");

fn bytes(recording: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(recording.trim()).unwrap()
}

#[test]
fn the_hello_has_its_recorded_encoding() {
    assert_eq!(bytes(HELLO), wire::HELLO);
}

#[test]
fn the_welcome_has_its_recorded_encoding() {
    let key = PackedKey { address: 0x7f00_0000_0000, key: b"key".into() };
    let welcome = Welcome { worker_address: b"worker".into(), regions: vec![Some(key), None] };
    for welcome in [welcome, Welcome::decode(&bytes(WELCOME), &[4096, 0]).unwrap()] {
        assert_eq!(welcome.encode().unwrap(), bytes(WELCOME));
    }
}
