//! Options, and what streams cost.

use std::net::TcpListener;

use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous};
use kvferry_engine::transfer::Ends;
use kvferry_engine::transport::TransportError;
use kvferry_tcp::Tcp;
use serde_json::json;

use crate::peers::{Welcome, greet};

#[test]
fn wrong_options_are_named_with_what_would_be_right() {
    for (options, expected) in [
        (json!({ "threads": 0 }), "`threads` is 0; it must lie between 1 and 64"),
        (json!({ "streams": 65 }), "`streams` is 65; it must lie between 1 and 64"),
        (json!({ "window": 0 }), "`window` is 0"),
        (json!({ "window": "wide" }), "is not a size"),
        (json!({ "ports": [9, 8] }), "lower port first"),
        (json!({ "congestion_control": "none" }), "tcp_allowed_congestion_control"),
        (json!({ "stream": 2 }), "did you mean `streams`"),
    ] {
        match Subject::new(Tcp).options(options).start().err() {
            Some(TransportError::Config(cause)) => assert!(cause.contains(expected), "{cause}"),
            other => panic!("expected {expected:?}, got {other:?}"),
        }
    }
}

#[test]
fn a_taken_port_is_passed_over_and_a_full_range_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let greet_within = |ports: [u16; 2]| {
        let subject = Subject::new(Tcp).options(json!({ "ports": ports }));
        subject.run(async {
            let producer = Side::start(&subject, &[1], 1);
            greet(&*producer.serve().0, 1).await
        })
    };
    let Welcome { port: chosen, .. } = greet_within([port, port.saturating_add(100)]).unwrap();
    assert!(chosen > port && chosen - port <= 100, "{chosen}");
    let refusal = greet_within([port, port]).unwrap_err().to_string();
    assert!(refusal.contains("transport.tcp.ports"), "{refusal}");
}

#[test]
fn its_own_ports_must_lie_within_the_instances() {
    let subject = Subject::new(Tcp).ports([5600, 5609]).options(json!({ "ports": [5605, 5610] }));
    let refusal = subject.start().err().unwrap().to_string();
    assert!(refusal.ends_with("must lie within `ports` = [5600, 5609]"), "{refusal}");
}

#[test]
fn fifty_thousand_reads_open_no_further_connection() {
    let subject = Subject::new(Tcp);
    subject.run(async {
        let pair = Pair::start(&subject, &[100 * 4096]).await;
        let (probe, _) = pair.producer.serve();
        let port = greet(&*probe, 1).await.unwrap().port;
        drop(probe);
        let before = sockets_of_port(port);
        let transfers: Vec<_> = (0..100).map(|n| contiguous(n * 4096, n * 4096, 4096)).collect();
        for _ in 0..500 {
            let reads = transfers.iter().map(|transfer| pair.link.read(transfer));
            futures_util::future::try_join_all(reads).await.unwrap();
        }
        pair.consumer.assert_holds(&pair.producer.regions, "after all reads");
        assert!(!before.is_empty() && sockets_of_port(port).is_subset(&before));
        pair.close().await;
    });
}

/// The remote ends of the sockets at a local port, those that linger after closing too.
fn sockets_of_port(port: u16) -> std::collections::BTreeSet<String> {
    // The kernel's table can skip rows while other sockets come and go, so read it several times.
    let table: String = (0..5).map(|_| std::fs::read_to_string("/proc/net/tcp").unwrap()).collect();
    let remote = |row: &str| {
        let mut ends = row.split_whitespace().skip(1);
        ends.next()?.ends_with(&format!(":{port:04X}")).then(|| ends.next().map(String::from))?
    };
    table.lines().filter_map(remote).collect()
}

#[test]
fn a_read_of_more_tiny_pages_than_one_request_names_is_cut_further() {
    let subject = Subject::new(Tcp);
    subject.run(async {
        let pair = Pair::start(&subject, &[1 << 20]).await;
        let mut transfer = contiguous(0, 0, 2);
        transfer.batches[0].pages =
            (0..60_000).map(|n| Ends { source: n * 9, target: n * 5 }).collect();
        pair.read_and_check(&transfer, "tiny pages").await;
        pair.close().await;
    });
}

#[test]
fn the_kernel_probes_idle_streams() {
    const KEEPALIVE_TIMER: &str = "02:";
    let subject = Subject::new(Tcp);
    subject.run(async {
        let pair = Pair::start(&subject, &[4096]).await;
        let port = format!(":{:04X}", greet(&*pair.producer.serve().0, 1).await.unwrap().port);
        let is_probed = |row: &str| {
            let fields: Vec<_> = row.split_whitespace().collect();
            fields[2].ends_with(&port) && fields[5].starts_with(KEEPALIVE_TIMER)
        };
        let table = || std::fs::read_to_string("/proc/net/tcp").unwrap();
        assert!((0..20).any(|_| table().lines().any(is_probed)));
        pair.close().await;
    });
}
