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

cases!(fabric(json!({ "window": "512KiB", "device": "rxe0" })));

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

#[test]
fn both_cards_carry_a_pull_and_are_in_the_status() {
    let settings = fabric(json!({})).settings();
    let [producer, consumer] =
        [(); 2].map(|()| Instance::start(&settings, Arrangement::tp(1), 100));
    let rails = || {
        let rails = consumer.ranks[0].0.status().unwrap().rails.into_iter();
        Vec::from_iter(rails.map(|rail| (rail.local, rail.remote, rail.bytes > 0)))
    };
    assert_eq!(rails(), ["rxe0:1", "rxe1:1"].map(|port| (port.into(), None, false)));
    eventually("each card has carried some", || {
        consumer.pull(&producer.offer(1), 1, "verbs");
        producer.await_release();
        let is_used = |port: &str| rails().contains(&(port.into(), Some(port.into()), true));
        is_used("rxe0:1") && is_used("rxe1:1")
    });
}

mod long {
    use super::*;
    use crate::command::Listener;
    use crate::handoffs::{self, Release};

    mod on_two_rails {
        use super::*;

        cases!(fabric(json!({ "window": "512KiB" })));
    }

    fn exposing_only_granted_bytes() -> Fabric {
        fabric(json!({ "window": "512KiB", "expose": "granted" }))
    }

    #[test]
    fn granted_bytes_reach_unequal_ranks_from_the_host_and_from_a_gpu() {
        handoffs::unequal_ranks_and_layouts_get_the_right_bytes(&exposing_only_granted_bytes());
        handoffs::a_gpu_that_the_transport_cannot_reach_is_staged(&exposing_only_granted_bytes());
    }

    #[test]
    fn the_last_release_reads_granted_bytes_of_a_gpu_and_is_refused_a_host_cache_by_name() {
        for memory in ["host", "cuda"] {
            let bench = |release: Release, fabric: Fabric| release.bench(&fabric, memory);
            let (mut producer, _folder) = bench(Release::this(), exposing_only_granted_bytes());
            let (mut consumer, _folder) = bench(Release::last(), fabric(json!({})));
            let listener = Listener::of(&mut producer);
            consumer.args(["--rounds=1", "--connect", &listener.address]);
            if memory == "host" {
                let refusal = consumer.fails();
                assert!(refusal.contains("exposes only granted bytes"), "{refusal}");
            } else {
                let report = consumer.json();
                assert!(report["transport"] == "verbs" && report["verified"] == true, "{report}");
            }
        }
    }
}
