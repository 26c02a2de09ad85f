//! Version 1 of this transport's protocol, as it was recorded. Released peers speak exactly this, so
//! a failure here calls for a new version, never for a new recording.
//!
//! The board's memory is recorded in the engine, which writes it.

use std::sync::Arc;

use base64::prelude::*;
use kvferry_engine::testing::conformance::{Side, Subject};
use kvferry_engine::transport::{Caller, TransportError, async_trait};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Shm;
use crate::service::{Hello, VERSION, Welcome, proof};

const HELLO: &str = include_str!("../tests/wire-v1/hello.txt");
const WELCOME: &str = include_str!("../tests/wire-v1/welcome.txt");
const PROOF: &str = include_str!("../tests/wire-v1/proof.txt");
const REFUSAL: &str = include_str!("../tests/wire-v1/refusal.txt");

fn bytes(recording: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(recording.trim()).unwrap()
}

fn assert_recorded<T: Serialize + DeserializeOwned>(fields: Value, recording: &str) {
    let read: T = postcard::from_bytes(&bytes(recording)).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), fields);
    let written = postcard::to_stdvec(&serde_json::from_value::<T>(fields).unwrap());
    assert_eq!(written.unwrap(), bytes(recording));
}

#[test]
fn the_hello_has_its_recorded_encoding() {
    let boot_id = "00000000-1111-2222-3333-444444444444\n";
    let scope = json!({ "boot_id": boot_id, "pid_namespace": 4_026_531_836_u64 });
    let hello = json!({ "version": VERSION, "scope": scope, "challenge": vec![5; 32] });
    assert_recorded::<Hello>(hello, HELLO);
}

#[test]
fn the_welcome_has_its_recorded_encoding() {
    let file = json!({ "fd": 9, "device": 25, "inode": 70_000 });
    let welcome = json!({
        "pid": 4321,
        "uid": 1000,
        "proof_address": 0x3_0000,
        "regions": [
            { "address": 0x7f00_0000_0000_u64, "file": null },
            { "address": 0x7f00_0020_0000_u64, "file": file },
        ],
        "board": {
            "salt": 0x9e37_79b9_7f4a_7c15_u64,
            "slots_address": 0x1_0000,
            "vouch_address": 0x2_0000,
            "age": { "secs": 2, "nanos": 500 },
        },
    });
    assert_recorded::<Welcome>(welcome, WELCOME);
}

#[test]
fn the_recorded_exchange_has_the_recorded_proof() {
    let hello: Hello = postcard::from_bytes(&bytes(HELLO)).unwrap();
    let welcome: Welcome = postcard::from_bytes(&bytes(WELCOME)).unwrap();
    let regions = welcome.regions.iter().map(|region| region.address).zip([4096, 1 << 20]);
    let proof = proof(&hello.challenge, regions, welcome.board);
    assert_eq!(BASE64_STANDARD.encode(proof.as_bytes()), PROOF.trim());
}

#[test]
fn the_recorded_consumer_is_on_another_host_and_is_told_so_in_the_recorded_words() {
    let subject = Subject::new(Shm);
    subject.run(async {
        let (service, _) = Side::start(&subject, &[4096], 1).serve();
        let refusal = service.answer(bytes(HELLO)).await.unwrap_err();
        assert_eq!(refusal.to_string(), REFUSAL.trim());
    });
}

/// A producer's refusal, as the control link carries it.
struct Refusal(&'static str);

#[async_trait]
impl Caller for Refusal {
    async fn call(&self, _: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        Err(TransportError::unusable(self.0))
    }
}

#[test]
fn only_the_recorded_refusal_means_that_shm_does_not_apply() {
    let subject = Subject::new(Shm);
    subject.run(async {
        let side = Side::start(&subject, &[4096], 1);
        let refused = async |words| {
            let (_, mut producer) = side.serve();
            producer.service = Arc::new(Refusal(words));
            side.endpoint.connect(producer).await.err().unwrap()
        };
        let (elsewhere, mendable) = (REFUSAL.trim(), "the producer is in another pid namespace");
        assert_eq!(refused(elsewhere).await, TransportError::not_applicable(elsewhere));
        assert_eq!(refused(mendable).await, TransportError::unusable(mendable));
    });
}
