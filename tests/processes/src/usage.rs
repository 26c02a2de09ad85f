//! What a process takes of the machine, from `/proc`.

use std::fs::{read_dir, read_to_string};
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Pid;

/// One look at a process.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Resident memory that no file backs.
    pub private_bytes: u64,
    /// Mappings of memory that kvferry allocated to be shared, whoever owns it.
    pub shared_mappings: usize,
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
    /// The time that those threads have spent on a core.
    pub busy: Duration,
}

impl Usage {
    pub(crate) fn of(pid: Pid) -> Self {
        let folder = PathBuf::from(format!("/proc/{}", pid.as_raw_nonzero()));
        let read = |name| read_to_string(folder.join(name)).unwrap();
        let list = |name| read_dir(folder.join(name)).unwrap().flatten();
        let number = |text: &str| text.split_whitespace().next().unwrap().parse::<u64>().unwrap();
        let schedules = list("task").flat_map(|task| read_to_string(task.path().join("schedstat")));
        Self {
            private_bytes: 1024 * number(read("smaps_rollup").split_once("Anonymous:").unwrap().1),
            shared_mappings: read("maps").matches("memfd:kvferry").count(),
            descriptors: list("fd").count(),
            threads: list("task").count(),
            busy: schedules.map(|text| Duration::from_nanos(number(&text))).sum(),
        }
    }
}
