//! Real verbs on Soft-RoCE. These run in the guest of `tests/softroce`, one at a time, since some
//! cut the cable between its two devices. Modules named `long` are for the suite `verbs-long`.

mod devices;
mod exposure;
mod faults;
mod gpu;
mod rails;
mod shim;

use std::time::Duration;

use kvferry_engine::config::{ByteSize, StagingConfig};
use kvferry_engine::testing::conformance::{Pair, Side, Subject};
use kvferry_engine::transport::TransportFactory;
use kvferry_verbs::Verbs;
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;
const SLOT_BYTES: u64 = 64 << 10;

/// Sized for an emulated CPU, which also does the card's work.
fn subject(options: Value) -> Subject {
    subject_of(Verbs, options)
}

fn subject_of(factory: impl TransportFactory + 'static, mut options: Value) -> Subject {
    options.as_object_mut().unwrap().entry("window").or_insert("512KiB".into());
    Subject::new(factory).options(options).large_bytes(4 * MIB).patience(Duration::from_secs(240))
}

fn one_card() -> Subject {
    subject(json!({ "device": "rxe0" }))
}

/// The transport as an engine has it.
fn staged() -> impl TransportFactory {
    let mut staging = StagingConfig::default();
    (staging.slots, staging.slot_size) = (4, ByteSize(SLOT_BYTES));
    staging.reclaim_after = Duration::from_secs(240);
    staging.wrap(Verbs)
}

/// A producer on rxe0 and a consumer on rxe1, not yet connected.
fn across_the_cable(options: &Value, region_lens: &[u64]) -> (Side, Side) {
    let side = |device: &str, seed| {
        let mut options = options.clone();
        options["device"] = device.into();
        Side::start(&subject(options), region_lens, seed)
    };
    (side("rxe0", 1), side("rxe1", 2))
}

async fn join(producer: Side, consumer: Side) -> Pair {
    Pair { link: consumer.connect(&producer).await, producer, consumer }
}

mod conformance {
    kvferry_engine::conformance!(super::one_card());
}

mod long {
    mod on_two_rails {
        kvferry_engine::conformance!(crate::subject(crate::json!({})));
    }

    mod exposing_only_granted_bytes {
        kvferry_engine::conformance!(crate::exposure::exposing("granted", "rxe0,rxe1"));
    }
}
