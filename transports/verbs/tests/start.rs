//! What holds on any machine, with or without RDMA.

use kvferry_engine::testing::conformance::Subject;
use kvferry_engine::transport::TransportError;
use kvferry_verbs::Verbs;
use serde_json::{Value, json};

fn refusal(options: Value) -> TransportError {
    Subject::new(Verbs).options(options).start().err().expect("it does not start")
}

#[test]
fn a_missing_or_wrong_library_is_a_named_reason() {
    for (library, advice) in [("/nowhere/libibverbs.so.1", "install"), ("libc.so.6", "34 or later")]
    {
        let TransportError::Unusable(reason) = refusal(json!({ "library": library })) else {
            panic!("{library} must leave the engine its other transports");
        };
        assert!(reason.contains(library) && reason.contains(advice), "{reason}");
    }
}

#[test]
fn an_option_out_of_range_is_refused_before_anything_is_loaded() {
    for (key, value) in [
        ("queue_pairs", json!(0)),
        ("queue_pairs", json!(17)),
        ("device", json!([])),
        ("device", json!(7)),
        ("expose", json!("all")),
        ("port", json!(0)),
        ("gid_index", json!(-1)),
        ("window", json!("1KiB")),
        ("max_gap", json!("1MiB")),
        ("ack_timeout", json!("0s")),
        ("retries", json!(7)),
        ("service_level", json!(16)),
    ] {
        let error = refusal(json!({ key: value, "library": "/nowhere" }));
        assert!(matches!(&error, TransportError::Config(text) if text.contains(key)), "{error}");
    }
}
