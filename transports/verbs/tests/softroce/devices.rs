//! Finding ports, and the options that shape requests.

use std::time::Duration;

use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{
    Link, Pair, Side, contiguous, eventually, random_transfer,
};
use kvferry_engine::transport::{Features, TransportError};
use serde_json::json;

use crate::faults::run;
use crate::{MIB, across_the_cable, join, subject};

#[test]
fn every_port_is_found_with_its_routable_gid() {
    let found = subject(json!({})).start().unwrap().describe();
    for expected in ["rxe0:1 RoCEv2", "GID 1 192.0.2.1", "rxe1:1 RoCEv2", "GID 1 192.0.2.2"] {
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn with_a_peer_of_version_1_the_port_follows_the_engines_address_unless_it_is_set() {
    let second = "192.0.2.2".parse().unwrap();
    for (subject, port) in [
        (subject(json!({})), "rxe0:1"),
        (subject(json!({})).listen(second), "rxe1:1"),
        (subject(json!({ "device": "rxe0", "port": 1, "gid_index": 1 })).listen(second), "rxe0:1"),
    ] {
        subject.run(async {
            let [producer, consumer] = [1, 2].map(|seed| Side::start(&subject, &[4096], seed));
            let (service, mut described) = producer.serve();
            described.features = Features::default();
            let connection = consumer.endpoint.connect(described).await.unwrap();
            assert_eq!(connection.path().as_deref(), Some(port));
            let link = Link { connection, service, grant: producer.grant_all() };
            Pair { link, producer, consumer }.close().await;
        });
    }
}

#[test]
fn a_port_that_cannot_be_used_is_named_with_the_reason() {
    let reason = |options| match subject(options).start().err() {
        Some(TransportError::Unusable(reason)) => reason,
        other => panic!("expected a reason, got {other:?}"),
    };
    run("ip link add spare type veth peer name spare-peer");
    run("rdma link add unplugged type rxe netdev spare");
    let unplugged = reason(json!({ "device": "unplugged" }));
    run("rdma link delete unplugged");
    run("ip link delete spare");
    for (found, expected) in [
        (unplugged, "unplugged:1: the port is not active"),
        (reason(json!({ "device": "mlx5_0" })), "rxe1: `device` does not name it"),
        (reason(json!({ "port": 2 })), "rxe0:1: `port` is 2"),
        (reason(json!({ "gid_index": 9 })), "`gid_index` is 9, but the GIDs in use are [0, 1]"),
        (reason(json!({ "pkey_index": 9 })), "`pkey_index` is 9, but the keys in use are [0]"),
    ] {
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn strided_reads_cross_the_cable_at_the_extremes_of_every_option() {
    for options in [
        json!({ "queue_pairs": 1, "window": "4KiB", "max_gap": 0 }),
        json!({ "queue_pairs": 16, "max_gap": "64KiB", "traffic_class": 106, "service_level": 3 }),
    ] {
        let lens = [MIB, MIB + 4097];
        subject(json!({})).run(async {
            let (producer, consumer) = across_the_cable(&options, &lens);
            let pair = join(producer, consumer).await;
            for seed in 100..104 {
                let when = format!("seed {seed} with {options}");
                pair.read_and_check(&random_transfer(seed, &lens, &lens), &when).await;
            }
            pair.close().await;
        });
    }
}

#[test]
fn an_empty_region_is_no_obstacle_and_an_elastic_one_is_never_pinned() {
    let subject = subject(json!({}));
    subject.run(async {
        let pair = Pair::start(&subject, &[4096, 0]).await;
        pair.read_and_check(&contiguous(0, 0, 4096), "beside an empty region").await;
        let elastic = [Region::allocate(4096).unwrap().elastic()];
        let refusal = pair.producer.transport.register(&elastic).err().unwrap();
        assert!(refusal.to_string().contains("elastic"), "{refusal}");
        pair.close().await;
    });
}

/// How often and how long the transport's threads have run.
fn thread_activity() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let ours = tasks.filter(|task| read(task.join("comm")) == "kvf-verbs\n");
    ours.map(|task| read(task.join("schedstat"))).collect()
}

#[test]
fn an_idle_connection_sleeps_and_leaves_no_thread_behind() {
    let subject = subject(json!({}));
    subject.run(async {
        let pair = Pair::start(&subject, &[MIB]).await;
        pair.read_and_check(&contiguous(0, 0, MIB), "before the rest").await;
        eventually("both threads rest for half a second", || {
            let before = thread_activity();
            std::thread::sleep(Duration::from_millis(500));
            before.len() == 2 && !before[0].is_empty() && before == thread_activity()
        })
        .await;
        pair.close().await;
        eventually("the threads have ended", || thread_activity().is_empty()).await;
    });
}
