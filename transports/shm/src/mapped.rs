//! A producer's shared region, mapped read-only into this process.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::ptr::with_exposed_provenance_mut;

use rustix::fs::{SealFlags, fcntl_get_seals, fstatfs};
use rustix::process::Pid;

use crate::service::SharedFile;

/// The file's huge pages are mapped whole only at a multiple of this.
const HUGE_PAGE_BYTES: usize = 2 << 20;

pub(crate) struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    pub fn new(pid: Pid, shared: SharedFile, len: u64) -> io::Result<Self> {
        let file = open(pid, shared)?;
        // Touching a page that the file no longer has would kill this process with SIGBUS. Files of
        // huge pages can lose theirs although they are sealed.
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fstatfs(&file)?.f_type != libc::TMPFS_MAGIC
            || file.metadata()?.len() < len
        {
            return Err(io::Error::other("its file is too short, or not sealed against shrinking"));
        }
        let (len, fd) = (len.max(1) as usize, file.as_raw_fd());
        let hint = with_exposed_provenance_mut(free_range(len).next_multiple_of(HUGE_PAGE_BYTES));
        // SAFETY: the address is only a hint, so no existing mapping is replaced.
        let start = unsafe { libc::mmap(hint, len, libc::PROT_READ, libc::MAP_SHARED, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // A forked child would keep the producer's memory allocated after the producer has gone.
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP, libc::MADV_HUGEPAGE] {
            // SAFETY: advice on the range just mapped, which changes no byte of it.
            unsafe { libc::madvise(start, len, advice) };
        }
        Ok(Self { address: start.expose_provenance(), len })
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no copy borrows it any more.
        unsafe { libc::munmap(with_exposed_provenance_mut(self.address), self.len) };
    }
}

/// Where `len` bytes and a huge page more were free just now, or 0.
fn free_range(len: usize) -> usize {
    let (len, flags) = (len + HUGE_PAGE_BYTES, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel picks the address, and only that mapping is unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        if start != libc::MAP_FAILED && libc::munmap(start, len) == 0 { start.addr() } else { 0 }
    }
}

/// Opens the producer's file, and nothing else that its descriptor might name.
fn open(pid: Pid, SharedFile { fd, device, inode }: SharedFile) -> io::Result<File> {
    let path = format!("/proc/{pid}/fd/{fd}");
    let named = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let found = named.metadata()?;
    if !found.is_file() || (found.dev(), found.ino()) != (device, inode) {
        return Err(io::Error::other("its descriptor names another file"));
    }
    File::open(format!("/proc/self/fd/{}", named.as_raw_fd()))
}
