//! The few system calls around UCX.

use std::ffi::CStr;
use std::mem::zeroed;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::time::Duration;

/// Runs `load`, and then takes back the signal handlers that UCX installs as it is loaded. They
/// would keep SIGHUP from ending the host, and replace its own reports of a crash.
pub(super) fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    let crashes = [libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE];
    let unless_set = |variable| move |_: &_| std::env::var_os(variable).is_none();
    let signals = crashes.into_iter().filter(unless_set("UCX_HANDLE_ERRORS"));
    let signals = signals.chain(Some(libc::SIGHUP).filter(unless_set("UCX_DEBUG_SIGNO")));
    // SAFETY: both structures may be all zeroes, and only what the kernel reported is put back.
    unsafe {
        let mut actions: Vec<_> = signals.map(|signal| (signal, zeroed())).collect();
        let mut stack = zeroed();
        for (signal, action) in &mut actions {
            libc::sigaction(*signal, null(), action);
        }
        libc::sigaltstack(null(), &mut stack);
        let loaded = load();
        libc::sigaltstack(&stack, null_mut());
        for (signal, action) in &actions {
            libc::sigaction(*signal, action, null_mut());
        }
        loaded
    }
}

/// The network interface that has this address.
pub(crate) fn interface_of(address: IpAddr) -> Option<String> {
    if address.is_loopback() {
        return Some("lo".into());
    }
    let mut list = null_mut();
    // SAFETY: the list is walked before it is freed, and each address is read as its family says.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return None;
        }
        let address_of = |entry: &libc::ifaddrs| match entry.ifa_addr.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let socket = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                Some(IpAddr::from(socket.sin_addr.s_addr.to_ne_bytes()))
            }
            libc::AF_INET6 => {
                let socket = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(IpAddr::from(socket.sin6_addr.s6_addr))
            }
            _ => None,
        };
        let name = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
            .find(|entry| address_of(entry) == Some(address))
            .map(|entry| CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
        libc::freeifaddrs(list);
        name
    }
}

/// Sleeps until one of the descriptors is readable. May return early.
pub(crate) fn wait(fds: &[BorrowedFd<'_>], timeout: Option<Duration>) {
    let entry =
        |fd: &BorrowedFd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let mut entries: Vec<_> = fds.iter().map(entry).collect();
    let timeout_ms = timeout.map_or(-1, |timeout| timeout.as_millis() as libc::c_int);
    // SAFETY: the array is as long as is stated.
    unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, timeout_ms) };
}
