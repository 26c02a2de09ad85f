//! A descriptor that a host can sleep on.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// Readable from `raise` until `lower`, which alternate.
pub(super) struct Waker {
    near: UnixStream,
    far: UnixStream,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let (near, far) = UnixStream::pair()?;
        far.set_nonblocking(true)?;
        Ok(Self { near, far })
    }

    pub fn raise(&self) {
        // One byte always fits, and both ends are ours.
        let _ = (&self.near).write(&[1]);
    }

    pub fn raise_for_good(&self) {
        let _ = self.near.shutdown(Shutdown::Write);
    }

    pub fn lower(&self) {
        let _ = (&self.far).read(&mut [0]);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.far.as_fd()
    }
}
