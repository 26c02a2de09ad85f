//! Whether the kernel lets one process read another, and what would help where it does not.

use std::io;

use kvferry_engine::transport::TransportError;
use rustix::io::Errno;
use rustix::process::{PTracer, PidfdFlags, getpid, pidfd_open, set_ptracer};

use crate::remote;

/// Tries the system calls on this process itself, which only seccomp or an old kernel forbids.
pub(crate) fn probe() -> Result<(), TransportError> {
    let forbidden = |call: &str, cause: io::Error| {
        TransportError::unusable(format!(
            "{call} fails here: {cause}; it needs Linux 5.3 and, in a container, a seccomp profile \
             that allows it"
        ))
    };
    pidfd_open(getpid(), PidfdFlags::empty())
        .map_err(|cause| forbidden("pidfd_open", cause.into()))?;
    let byte = 0_u8;
    let address = (&raw const byte).expose_provenance() as u64;
    remote::peek(getpid(), address, &mut [0]).map_err(|cause| forbidden("process_vm_readv", cause))
}

/// Yama keeps one tracer for a process, and a producer has many consumers, so it names any.
pub(crate) fn allow_ptrace() -> Result<(), TransportError> {
    match set_ptracer(PTracer::Any) {
        // A kernel without Yama does not know the call, and does not need it.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(cause) => Err(TransportError::unusable(format!(
            "the producer cannot grant ptrace rights: {cause}"
        ))),
    }
}

fn yama_scope() -> u32 {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.ok().and_then(|scope| scope.trim().parse().ok()).unwrap_or(0)
}

/// What Yama asks of a consumer that wants to read this host's processes.
pub(crate) fn caveat(allow_ptrace: bool) -> Option<&'static str> {
    match yama_scope() {
        0 => None,
        1 if allow_ptrace => None,
        1 => Some(
            "Yama's ptrace_scope is 1, so the producer needs `transport.shm.allow_ptrace = true`, \
             or the consumer CAP_SYS_PTRACE",
        ),
        2 => Some("Yama's ptrace_scope is 2, so the consumer needs CAP_SYS_PTRACE"),
        _ => Some("Yama's ptrace_scope is 3, so no process may read another"),
    }
}

/// Explains an `EPERM` from reading a producer that runs as `uid`.
pub(crate) fn denied(uid: u32) -> TransportError {
    let own = rustix::process::getuid().as_raw();
    let cause = if uid == own {
        caveat(false).map(String::from).unwrap_or_else(|| {
            "it is not dumpable or has more privileges, or a security module (AppArmor, SELinux) \
             keeps the two apart; CAP_SYS_PTRACE on the consumer may help"
                .into()
        })
    } else {
        format!(
            "it runs as user {uid} and the consumer as {own}; run both as one user, or give the \
             consumer CAP_SYS_PTRACE"
        )
    };
    TransportError::unusable(format!("the kernel forbids reading the producer's memory: {cause}"))
}
