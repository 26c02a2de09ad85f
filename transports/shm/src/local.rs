//! Copies within this process: out of a mapping, or out of the bounce buffer.
#![allow(unsafe_code)]

use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};

/// A longer read would push everything else out of the processor's caches, itself included.
const CACHED_BYTES: u64 = 1 << 20;
/// Scattered runs each start with a wait for memory; this many wait side by side.
const RUNS_AHEAD: usize = 8;

/// One run, between addresses of this process.
pub(crate) struct Move {
    pub from: usize,
    pub to: usize,
    pub len: usize,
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
/// Every move is from readable memory to other, writable memory.
pub(crate) unsafe fn copy(moves: &[Move], stores: Stores) {
    for (index, &Move { from, to, len }) in moves.iter().enumerate() {
        if let Some(ahead) = moves.get(index + RUNS_AHEAD) {
            streaming::prefetch(with_exposed_provenance(ahead.from), ahead.len);
        }
        let (from, to) = (with_exposed_provenance(from), with_exposed_provenance_mut(to));
        // SAFETY: the caller's contract; the fence follows below.
        unsafe {
            match stores {
                Stores::Cached => copy_nonoverlapping(from, to, len),
                Stores::Streaming => streaming::copy(from, to, len),
            }
        }
    }
    streaming::fence();
}

#[cfg(target_arch = "x86_64")]
mod streaming {
    use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm_stream_si128};
    use std::ptr::copy_nonoverlapping;

    type Line = [__m128i; 4];
    const LINE_BYTES: usize = size_of::<Line>();
    const PREFETCH_BYTES: usize = 4 * LINE_BYTES;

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

    /// Starts to fetch the first lines of a run. The processor finds the later ones by itself.
    #[inline]
    pub fn prefetch(from: *const u8, len: usize) {
        for at in (0..len.min(PREFETCH_BYTES)).step_by(LINE_BYTES) {
            // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at).cast()) };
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

    pub fn prefetch(_from: *const u8, _len: usize) {}

    pub fn fence() {}
}
