//! In the guest of `tests/softroce`, one at a time.

use kvferry::ErrorKind;
use kvferry::model::Arrangement;
use serde_json::{Value, json};

use crate::command::{Outcome, kvferry};
use crate::handoffs::{bench, cases};
use crate::rig::{Fabric, Instance, eventually, run};

fn fabric(options: Value) -> Fabric {
    Fabric { name: "verbs", options, tokens: 100, restarts: 4 }
}

cases!(fabric(json!({ "window": "512KiB" })));

/// Loses what rxe0 sends, until it is dropped.
struct Cut;

impl Cut {
    fn new() -> Self {
        run("tc qdisc add dev veth0 root netem loss 100%");
        Self
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        run("tc qdisc delete dev veth0 root");
    }
}

/// A producer on rxe0 and a consumer on rxe1, which have made one handoff.
fn across_the_cable(settings: fn(&Fabric) -> Value) -> [Instance; 2] {
    let [producer, consumer] = ["rxe0", "rxe1"].map(|device| {
        let settings = settings(&fabric(json!({ "device": device, "retries": 3 })));
        Instance::start(&settings, Arrangement::default(), 32)
    });
    consumer.pull(&producer.offer(1), 1, "verbs");
    producer.await_release();
    [producer, consumer]
}

#[test]
fn a_cut_cable_fails_over_to_tcp_and_verbs_returns_once_it_is_mended() {
    let [producer, consumer] = across_the_cable(Fabric::settings_with_tcp_behind);
    let cut = Cut::new();
    consumer.pull(&producer.offer(2), 2, "tcp");
    assert_eq!(consumer.fallbacks_from("verbs"), 1);
    drop(cut);
    eventually("a pull takes verbs again", || {
        producer.await_release();
        consumer.begin_pull(&producer.offer(3));
        consumer.outcomes().remove(0).unwrap() == "verbs"
    });
    consumer.check(3);
}

#[test]
fn lost_answers_end_the_request_on_both_sides_and_the_next_one_works() {
    let [producer, consumer] = across_the_cable(Fabric::settings);
    let cut = Cut::new();
    consumer.begin_pull(&producer.offer(2));
    let error = consumer.outcomes().remove(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Transport);
    assert!(error.to_string().contains("retry counter exceeded"), "{error}");
    producer.await_release();
    drop(cut);
    consumer.pull(&producer.offer(3), 3, "verbs");
}

#[test]
fn a_low_memlock_limit_is_named_with_its_fix() {
    let (bench, folder) = bench(&fabric(json!({})).settings(), 512);
    let error = std::process::Command::new("prlimit")
        .args(["--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"])
        .arg(bench.get_program())
        .args(bench.get_args())
        .current_dir(&folder)
        .fails();
    assert!(error.contains("limit is 1048576 bytes") && error.contains("ulimit -l"), "{error}");
}

#[test]
fn the_doctor_lists_the_ports() {
    let findings = kvferry(&["doctor", "--json"]).json();
    let transports = findings["transports"].as_array().unwrap();
    let verbs = transports.iter().find(|each| each["name"] == "verbs").unwrap();
    assert_eq!(verbs["usable"], true);
    assert!(verbs["reason"].as_str().unwrap().contains("rxe1:1 RoCEv2"), "{verbs}");
}
