//! Whether a stack's offload stores fit in memory.

use indicatif::BinaryBytes;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The most bytes that this process can hold: the machine's memory, or its cgroup's limit.
pub(crate) fn memory_limit() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(cgroup.map_or(system.total_memory(), |limits| limits.total_memory))
}

/// What to tell an operator whose stores, of `bytes` in all, cannot fit.
///
/// It is no refusal: a store beside a cache on the host takes memory only as it fills, and ranks on
/// several hosts each keep only their share.
pub(crate) fn shortage(bytes: u64) -> Option<String> {
    let limit = (bytes > 0).then(memory_limit)?.filter(|limit| bytes > *limit)?;
    Some(format!(
        "the offload `size`, {} in all, is more than the {} of memory that a process may use here; \
         unless its ranks lie on several hosts, the instance will run out of memory as the store \
         fills, or as it starts if its cache is on a GPU",
        BinaryBytes(bytes),
        BinaryBytes(limit)
    ))
}
