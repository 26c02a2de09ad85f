//! `process_vm_readv`, asked for as few ranges as will do.
//!
//! The kernel looks up and pins each range of the other process, which costs about as much as
//! copying a page. So short runs that lie close together are read as one range, gaps and all, into
//! a buffer that stays in the core's cache, and are picked out of that.
#![allow(unsafe_code)]

use std::io;

use rustix::process::Pid;

use crate::local::{self, Move, Stores};

/// No system has smaller pages. A shorter gap lies wholly on the pages of the runs around it, so
/// reading across it never touches a page that elastic memory has unmapped.
const PAGE_BYTES: usize = 4096;
/// A longer run is not worth copying twice.
const SHORT_BYTES: usize = PAGE_BYTES / 2;
const BOUNCE_BYTES: usize = 256 << 10;
const MAX_RANGES: usize = libc::UIO_MAXIOV as usize;

/// An `iovec` that may be sent between threads.
#[repr(C)]
struct Range {
    address: usize,
    len: usize,
}

/// One thread's working space.
#[derive(Default)]
pub(crate) struct Gather {
    remote: Vec<Range>,
    local: Vec<Range>,
    moves: Vec<Move>,
    bounce: Vec<u8>,
}

/// Runs that are being collected for one system call.
pub(crate) struct Reading<'a> {
    pid: Pid,
    stores: Stores,
    gather: &'a mut Gather,
    bounce: usize,
    bounced_bytes: usize,
}

impl Gather {
    pub fn start(&mut self, pid: Pid, stores: Stores) -> Reading<'_> {
        self.clear();
        self.bounce.resize(BOUNCE_BYTES, 0);
        let bounce = self.bounce.as_mut_ptr().expose_provenance();
        Reading { pid, stores, gather: self, bounce, bounced_bytes: 0 }
    }

    fn clear(&mut self) {
        self.remote.clear();
        self.local.clear();
        self.moves.clear();
    }
}

impl Reading<'_> {
    /// Copies `len` bytes from the other process's `from` to `to`, by the next `flush` at the latest.
    ///
    /// # Safety
    /// `to` is writable for `len` bytes for as long as `self` lives.
    #[inline]
    pub unsafe fn add(&mut self, from: usize, to: usize, len: usize) -> io::Result<()> {
        let Gather { remote, local, .. } = &self.gather;
        if remote.len().max(local.len()) == MAX_RANGES
            || self.bounced_bytes + PAGE_BYTES > BOUNCE_BYTES
        {
            self.flush()?;
        }
        let Gather { remote, local, moves, .. } = &mut *self.gather;
        if len > SHORT_BYTES {
            extend(remote, from, len);
            extend(local, to, len);
            return Ok(());
        }
        let gap = remote.last().and_then(|last| from.checked_sub(last.address + last.len));
        let gap = gap.filter(|gap| gap + len <= PAGE_BYTES).unwrap_or(0);
        let landing = self.bounce + self.bounced_bytes;
        extend(remote, from - gap, gap + len);
        extend(local, landing, gap + len);
        moves.push(Move { from: landing + gap, to, len });
        self.bounced_bytes += gap + len;
        Ok(())
    }

    /// As `add`, from an address at which this process has mapped the other's memory.
    ///
    /// # Safety
    /// As for `add`, and `from` is readable for as long.
    #[inline]
    pub unsafe fn add_mapped(&mut self, from: usize, to: usize, len: usize) -> io::Result<()> {
        if self.gather.moves.len() >= MAX_RANGES {
            self.flush()?;
        }
        self.gather.moves.push(Move { from, to, len });
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let Gather { remote, local, moves, .. } = &self.gather;
        if !remote.is_empty() {
            // SAFETY: each local range is in the bounce buffer, or was vouched for in `add`.
            unsafe { read(self.pid, remote, local) }?;
        }
        // SAFETY: from the bounce buffer or a mapping, to memory that the caller vouched for.
        unsafe { local::copy(moves, self.stores) };
        self.gather.clear();
        self.bounced_bytes = 0;
        Ok(())
    }
}

#[inline]
fn extend(ranges: &mut Vec<Range>, address: usize, len: usize) {
    match ranges.last_mut() {
        Some(last) if last.address + last.len == address => last.len += len,
        _ => ranges.push(Range { address, len }),
    }
}

/// Fills `into` from `address` in process `pid`.
pub(crate) fn peek(pid: Pid, address: u64, into: &mut [u8]) -> io::Result<()> {
    let local = Range { address: into.as_mut_ptr().expose_provenance(), len: into.len() };
    // SAFETY: the local range is the borrowed slice.
    unsafe { read(pid, &[Range { address: address as usize, len: into.len() }], &[local]) }
}

/// # Safety
/// Every local range is writable.
unsafe fn read(pid: Pid, remote: &[Range], local: &[Range]) -> io::Result<()> {
    let (from, to) = (remote.as_ptr().cast(), local.as_ptr().cast());
    // SAFETY: the caller's contract; the kernel checks the remote ranges itself.
    let result = unsafe {
        libc::process_vm_readv(pid.as_raw_pid(), to, local.len() as _, from, remote.len() as _, 0)
    };
    match usize::try_from(result) {
        Ok(bytes) if bytes == local.iter().map(|range| range.len).sum::<usize>() => Ok(()),
        // It stops short, without an error, at the first page that is not mapped.
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
