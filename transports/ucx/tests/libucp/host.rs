//! What UCX may not do to the process that it is loaded into. These run one at a time.

use std::fs::{read_dir, read_link, read_to_string};
use std::time::Duration;

use kvferry_engine::testing::conformance::{Pair, Subject, contiguous, eventually};
use kvferry_ucx::Ucx;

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

#[test]
fn no_tcp_port_is_opened() {
    while_connected(async || {
        let tables = ["tcp", "tcp6"].map(|name| read_to_string(format!("/proc/net/{name}")));
        let rows = tables.iter().flatten().flat_map(|table| table.lines());
        let inodes = rows.filter_map(|row| row.split_whitespace().nth(9));
        let sockets: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
        let open = read_dir("/proc/self/fd").unwrap().flat_map(|fd| read_link(fd.unwrap().path()));
        let ours: Vec<_> = open.filter(|file| sockets.iter().any(|each| file == each)).collect();
        assert!(ours.is_empty(), "{ours:?}");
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
