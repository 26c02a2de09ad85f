//! A producer's shared region, mapped read-only into this process.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};

use rustix::fs::{SealFlags, fcntl_get_seals, fstatfs};
use rustix::process::Pid;

use crate::service::SharedFile;

/// A longer read would push everything else out of the processor's caches, itself included.
const CACHED_BYTES: u64 = 1 << 20;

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
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, fd, 0)
        };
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

    /// # Safety
    /// The mapping has `len` bytes at `offset`, and `to` is writable for as many.
    #[inline]
    pub unsafe fn copy(&self, offset: usize, to: usize, len: usize, stores: Stores) {
        let (from, to) =
            (with_exposed_provenance(self.address + offset), with_exposed_provenance_mut(to));
        // SAFETY: the caller's contract. The target is another mapping, so they do not overlap.
        unsafe {
            match stores {
                Stores::Cached => copy_nonoverlapping(from, to, len),
                Stores::Streaming => streaming::copy(from, to, len),
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no copy borrows it any more.
        unsafe { libc::munmap(with_exposed_provenance_mut(self.address), self.len) };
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

/// How a copy writes its target.
#[derive(Clone, Copy)]
pub(crate) enum Stores {
    Cached,
    /// Past the caches, which saves fetching each line only to overwrite it.
    Streaming,
}

impl Stores {
    pub fn for_read_of(bytes: u64) -> Self {
        if bytes <= CACHED_BYTES { Self::Cached } else { Self::Streaming }
    }

    /// Orders this thread's stores before whatever it does next.
    pub fn publish(self) {
        if let Self::Streaming = self {
            streaming::fence();
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod streaming {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
    use std::ptr::copy_nonoverlapping;

    type Line = [__m128i; 4];
    const LINE_BYTES: usize = size_of::<Line>();

    /// # Safety
    /// As for `copy_nonoverlapping`, and `fence` is called before the target is used.
    #[inline]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        let head = (to.addr().wrapping_neg() % LINE_BYTES).min(len);
        let tail = len - (len - head) % LINE_BYTES;
        // SAFETY: the three parts cover `len` bytes, and the middle one is aligned at the target.
        unsafe {
            if head > 0 {
                copy_nonoverlapping(from, to, head);
            }
            for at in (head..tail).step_by(LINE_BYTES) {
                let [a, b, c, d] = from.add(at).cast::<Line>().read_unaligned();
                let line = to.add(at).cast::<__m128i>();
                _mm_stream_si128(line, a);
                _mm_stream_si128(line.add(1), b);
                _mm_stream_si128(line.add(2), c);
                _mm_stream_si128(line.add(3), d);
            }
            if tail < len {
                copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
            }
        }
    }

    pub fn fence() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() };
    }
}

/// Other processors notice a stream of whole lines by themselves.
#[cfg(not(target_arch = "x86_64"))]
mod streaming {
    pub use std::ptr::copy_nonoverlapping as copy;

    pub fn fence() {}
}
