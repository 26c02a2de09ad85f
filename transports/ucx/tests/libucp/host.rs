//! What UCX may not do to the process that it is loaded into. These run one at a time.

use std::collections::BTreeSet;
use std::fs::{read_dir, read_link, read_to_string};
use std::time::Duration;

use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous, eventually};
use kvferry_ucx::Ucx;
use serde_json::json;

fn while_connected(check: impl AsyncFnOnce()) {
    let subject = Subject::new(Ucx);
    subject.run(async {
        let pair = Pair::start(&subject, &[1 << 20]).await;
        pair.read_and_check(&contiguous(0, 0, 1 << 20), "before the check").await;
        check().await;
        pair.close().await;
    });
}

#[test]
fn no_signal_handler_is_left_installed() {
    while_connected(async || {
        let status = read_to_string("/proc/self/status").unwrap();
        let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:\t")).unwrap();
        let caught = u64::from_str_radix(caught, 16).unwrap();
        let signals: Vec<_> = (1..32).filter(|signal| caught >> (signal - 1) & 1 == 1).collect();
        assert_eq!(signals, [libc::SIGBUS, libc::SIGSEGV], "Rust's own two");
    });
}

/// This process's TCP sockets: the port of each, and whether it listens.
fn tcp_sockets() -> Vec<(u16, bool)> {
    let open = read_dir("/proc/self/fd").unwrap().flat_map(|fd| read_link(fd.unwrap().path()));
    let open = Vec::from_iter(open);
    let tables = ["tcp", "tcp6"].map(|name| read_to_string(format!("/proc/net/{name}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    let rows = rows.map(|row| Vec::from_iter(row.split_whitespace()));
    let ours = rows.filter(|row| open.contains(&format!("socket:[{}]", row[9]).into()));
    let port = |address: &str| u16::from_str_radix(address.rsplit(':').next().unwrap(), 16);
    ours.map(|row| (port(row[1]).unwrap(), row[3] == "0A")).collect()
}

#[test]
fn no_tcp_port_is_opened() {
    while_connected(async || assert_eq!(tcp_sockets(), []));
}

#[test]
fn the_tcp_lane_keeps_to_the_instances_ports_and_says_when_they_are_full() {
    // Below those that the kernel hands out, and not those of a run just before.
    let first = fastrand::u16(10_000..30_000);
    let subject = Subject::new(Ucx).options(json!({ "allow_emulation": true }));
    let subject = subject.ports([first, first + 1]);
    subject.run(async {
        let pair = Pair::start(&subject, &[8192]).await;
        pair.read_and_check(&contiguous(0, 0, 8192), "within the range").await;
        let listening = tcp_sockets().into_iter().filter(|(_, listens)| *listens);
        assert_eq!(BTreeSet::from_iter(listening.map(|it| it.0)), [first, first + 1].into());

        let third = Side::start(&subject, &[8192], 3);
        let (service, producer) = pair.producer.serve();
        let refusal = third.endpoint.connect(producer).await.err().unwrap().to_string();
        assert!(refusal.contains("widen `ports`"), "{refusal}");
        third.close().await;
        drop(service);
        pair.close().await;
    });
}

#[test]
fn an_idle_connection_sleeps() {
    // The threads of the transport and of UCX, with how often each has been switched out.
    let switches = || -> Vec<String> {
        let tasks = read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
        let statuses = tasks.flat_map(|task| read_to_string(task.join("status")));
        let theirs =
            statuses.filter(|text| text.contains("\tkvf-ucx\n") || text.contains("\tasync\n"));
        let wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        theirs.map(|text| text.lines().filter(wanted).collect()).collect()
    };
    while_connected(async || {
        eventually("every thread sleeps through half a second", || {
            let before = switches();
            std::thread::sleep(Duration::from_millis(500));
            let asleep = before.iter().all(|thread| thread.contains("sleeping"));
            before.len() >= 2 && asleep && before == switches()
        })
        .await;
    });
}
