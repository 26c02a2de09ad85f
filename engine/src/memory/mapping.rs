//! Host memory that kvferry allocates.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

/// Zeroed pages, unmapped on drop.
#[derive(Debug)]
pub(super) struct Mapping {
    pub address: u64,
    len: usize,
}

impl Mapping {
    /// Maps `file`, or private memory if there is none.
    pub fn new(len: u64, file: Option<&File>) -> io::Result<Self> {
        let len = usize::try_from(len.max(1)).map_err(io::Error::other)?;
        let (flags, fd) = match file {
            Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
        };
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: advice on the range just mapped. Where it is refused, pages are merely smaller.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        Ok(Self { address: start.expose_provenance() as u64, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: this is the range that `new` mapped, and every region over it is gone.
        unsafe { libc::munmap(start, self.len) };
    }
}

/// A file in memory, sealed so that a peer's mapping of it can never fault past its end.
pub(super) fn sealed_file(len: u64) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"kvferry".as_ptr(), flags) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new and has no other owner.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len.max(1))?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: `F_ADD_SEALS` takes an integer.
    if unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, seals) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}
