//! `process_vm_readv`, asked for as few ranges as will do.
//!
//! The kernel looks up and pins each range of the other process, which costs about as much as
//! copying a page. So short runs that lie close together are read as one range, gaps and all, into
//! a buffer that stays in the core's cache, and are picked out of that.
#![allow(unsafe_code)]

use std::io;

use rustix::process::Pid;

use crate::local::{self, Row, Stores};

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
    rows: Vec<Row>,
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
        // Some processors copy five times slower to an address that, within its page, lies a few
        // bytes past the source's. An allocation of this size does.
        self.bounce.resize(BOUNCE_BYTES + PAGE_BYTES, 0);
        let bounce = self.bounce.as_mut_ptr().expose_provenance().next_multiple_of(PAGE_BYTES);
        Reading { pid, stores, gather: self, bounce, bounced_bytes: 0 }
    }

    fn clear(&mut self) {
        self.remote.clear();
        self.local.clear();
        self.rows.clear();
    }
}

impl Reading<'_> {
    /// Copies `row` out of the other process, by the next `flush` at the latest.
    ///
    /// # Safety
    /// Its targets are writable for as long as `self` lives.
    #[inline]
    pub unsafe fn add(&mut self, row: Row) -> io::Result<()> {
        let is_close = row.len <= SHORT_BYTES && row.axis.stride.source <= PAGE_BYTES as u64;
        if is_close && row.span() + PAGE_BYTES <= BOUNCE_BYTES {
            return self.add_range(row);
        }
        (0..row.axis.count).try_for_each(|index| self.add_range(row.run(index)))
    }

    /// The row is one run, or short runs whose gaps may be read and that fit in the buffer.
    #[inline]
    fn add_range(&mut self, row: Row) -> io::Result<()> {
        let (Gather { remote, local, .. }, Row { from, to, len, .. }) = (&self.gather, row);
        let is_short = len <= SHORT_BYTES;
        if remote.len().max(local.len()) == MAX_RANGES
            || is_short && self.bounced_bytes + PAGE_BYTES + row.span() > BOUNCE_BYTES
        {
            self.flush()?;
        }
        let Gather { remote, local, rows, .. } = &mut *self.gather;
        if !is_short {
            extend(remote, from, len);
            extend(local, to, len);
            return Ok(());
        }
        let gap = remote.last().and_then(|last| from.checked_sub(last.address + last.len));
        let gap = gap.filter(|gap| gap + len <= PAGE_BYTES).unwrap_or(0);
        let (landing, bytes) = (self.bounce + self.bounced_bytes, gap + row.span());
        extend(remote, from - gap, bytes);
        extend(local, landing, bytes);
        rows.push(Row { from: landing + gap, ..row });
        self.bounced_bytes += bytes;
        Ok(())
    }

    /// As `add`, from an address at which this process has mapped the other's memory.
    ///
    /// # Safety
    /// As for `add`, and the row's sources are readable for as long.
    #[inline]
    pub unsafe fn add_mapped(&mut self, row: Row) -> io::Result<()> {
        if self.gather.rows.len() >= MAX_RANGES {
            self.flush()?;
        }
        self.gather.rows.push(row);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let Gather { remote, local, rows, .. } = &self.gather;
        if !remote.is_empty() {
            // SAFETY: each local range is in the bounce buffer, or was vouched for in `add`.
            unsafe { read(self.pid, remote, local) }?;
        }
        // SAFETY: from the bounce buffer or a mapping, to memory that the caller vouched for.
        unsafe { local::copy(rows, self.stores) };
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
