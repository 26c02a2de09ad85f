//! Running out of file descriptors.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::net::UnixStream;

/// Whether the process, or the system, has no descriptor left.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The error, and what to do if it is a shortage of descriptors.
pub fn explain(error: &io::Error) -> String {
    if !is_shortage(error) {
        return error.to_string();
    }
    format!(
        "{error}; the limit on open files is {}, so raise `ulimit -n` (Docker: `--ulimit nofile=`)",
        limit()
    )
}

pub(super) fn limit() -> u64 {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) };
    limits.rlim_cur
}

/// A runtime for one thread.
///
/// # Errors
/// There are too few descriptors.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    // tokio panics if it cannot make the socket pair for signals, which it does after three others.
    drop([UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?]);
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
