//! Copies within this process: out of a mapping, or out of the bounce buffer.
#![allow(unsafe_code)]

use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};

use kvferry_engine::memory::prefetch;
use kvferry_engine::transfer::{Axis, Ends};

/// A longer read would push everything else out of the processor's caches, itself included.
const CACHED_BYTES: u64 = 1 << 20;
/// Scattered runs each start with a wait for memory; this many wait side by side.
const RUNS_AHEAD: u64 = 8;

/// Evenly spaced runs of `len` bytes, at least one.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub from: usize,
    pub to: usize,
    pub len: usize,
    pub axis: Axis,
}

impl Row {
    /// From the first byte that it reads to past the last.
    pub fn span(&self) -> usize {
        ((self.axis.count - 1) * self.axis.stride.source) as usize + self.len
    }

    pub fn run(&self, index: u64) -> Self {
        let Ends { source, target } = self.axis.stride;
        let (from, to) =
            (self.from + (index * source) as usize, self.to + (index * target) as usize);
        Self { from, to, len: self.len, axis: Axis::ONCE }
    }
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
}

/// # Safety
/// Every row is from readable memory of this process to other, writable memory.
pub(crate) unsafe fn copy(rows: &[Row], stores: Stores) {
    let rows_ahead = rows.first().map_or(0, |row| RUNS_AHEAD.div_ceil(row.axis.count)) as usize;
    for (index, row) in rows.iter().enumerate() {
        let ahead = rows.get(index + rows_ahead);
        for run in 0..row.axis.count {
            if let Some(ahead) = ahead.filter(|ahead| run < ahead.axis.count) {
                prefetch(ahead.run(run).from, ahead.len);
            }
            let Row { from, to, len, .. } = row.run(run);
            let (from, to) = (with_exposed_provenance(from), with_exposed_provenance_mut(to));
            // SAFETY: the caller's contract; the fence follows below.
            unsafe {
                match stores {
                    Stores::Cached => copy_nonoverlapping(from, to, len),
                    Stores::Streaming => streaming::copy(from, to, len),
                }
            }
        }
    }
    streaming::fence();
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
