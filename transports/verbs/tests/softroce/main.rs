//! Real verbs on Soft-RoCE. These run in the guest of `tests/softroce`, one at a time, since some
//! cut the cable between its two devices.

mod devices;
mod faults;
mod gpu;
mod shim;

use std::time::Duration;

use kvferry_engine::testing::conformance::{Pair, Side, Subject};
use kvferry_engine::transport::TransportFactory;
use kvferry_verbs::Verbs;
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;

/// Sized for an emulated CPU, which also does the card's work.
fn subject(options: Value) -> Subject {
    subject_of(Verbs, options)
}

fn subject_of(factory: impl TransportFactory + 'static, mut options: Value) -> Subject {
    options.as_object_mut().unwrap().entry("window").or_insert("512KiB".into());
    Subject::new(factory).options(options).large_bytes(4 * MIB).patience(Duration::from_secs(240))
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
    kvferry_engine::conformance!(super::subject(super::json!({})));
}
