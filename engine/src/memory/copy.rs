//! A checked copy between regions of this process.
#![allow(unsafe_code)]

use super::{DeviceCopy, MemoryError, Region};
use crate::transfer::{Axis, Ends, Location, Shape, Transfer};

/// Scattered runs each start with a wait for memory; this many wait side by side.
const RUNS_AHEAD: u64 = 4;

/// Carries out `transfer` from `source` to `target`, and returns when the last byte has landed.
///
/// # Errors
/// The transfer reaches outside a region, in which case nothing is copied, or a device failed.
pub fn copy(transfer: &Transfer, source: &[Region], target: &[Region]) -> Result<(), MemoryError> {
    transfer.check_source(&Region::lens(source))?;
    transfer.check_target(&Region::lens(target))?;

    if let Some(device) = source.iter().chain(target).find_map(Region::device) {
        // SAFETY: the bounds were checked above.
        return unsafe { device.copy_transfer(transfer, source, target) };
    }
    for batch in &transfer.batches {
        let (shape, len) = (batch.shape, batch.shape.run_bytes as usize);
        let mut ahead =
            batch.page_starts().skip(RUNS_AHEAD.div_ceil(shape.run_count().max(1)) as usize);
        for page in batch.page_starts() {
            let (from, to) = (address(source, page.source), address(target, page.target));
            let next = ahead.next().map_or(from, |page| address(source, page.source));
            shape.offsets().for_each(|at| {
                prefetch((next + at.source) as usize, len);
                let from = std::ptr::with_exposed_provenance::<u8>((from + at.source) as usize);
                let to = std::ptr::with_exposed_provenance_mut((to + at.target) as usize);
                // SAFETY: both runs are in bounds of live host regions, which lend out no references.
                unsafe { std::ptr::copy(from, to, len) };
            });
        }
    }
    Ok(())
}

/// Starts to fetch the first cache lines of a run. The processor finds the later ones by itself.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch(address: usize, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len.min(256)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address + offset)) };
    }
}

fn address(regions: &[Region], at: Location) -> u64 {
    regions[at.region as usize].address() + at.offset
}

impl DeviceCopy {
    /// A transfer that lies within the regions, as few copies. None spans two regions, which the
    /// driver may know as two allocations even where their addresses meet.
    pub fn list(transfer: &Transfer, source: &[Region], target: &[Region]) -> Vec<Self> {
        let mut copies = Vec::<Self>::new();
        // Where the last copy ends, if it is a single row that the next one could continue.
        let mut end = None;
        for batch in transfer.batches.iter().filter(|batch| batch.bytes() > 0) {
            let shape = longest_rows(batch.shape);
            let Shape { inner, run_bytes, .. } = shape;
            let starts = Shape { inner: Axis::ONCE, ..shape };
            for at in
                batch.page_starts().flat_map(|page| starts.offsets().map(move |s| page.plus(s)))
            {
                match copies.last_mut() {
                    Some(last) if inner.count == 1 && end == Some(at) => {
                        last.row_bytes += run_bytes
                    }
                    _ => copies.push(Self {
                        source: address(source, at.source),
                        target: address(target, at.target),
                        row_bytes: run_bytes,
                        rows: inner.count,
                        source_stride: inner.stride.source,
                        target_stride: inner.stride.target,
                    }),
                }
                end = (inner.count == 1)
                    .then(|| at.plus(Ends { source: run_bytes, target: run_bytes }));
            }
        }
        copies
    }
}

/// The same bytes, with runs that touch joined and the longer axis as the inner one.
fn longest_rows(shape: Shape) -> Shape {
    let (mut axes, mut run_bytes) = ([shape.inner, shape.outer], shape.run_bytes);
    while let Some(axis) = axes
        .iter_mut()
        .find(|axis| axis.count > 1 && axis.stride == Ends { source: run_bytes, target: run_bytes })
    {
        run_bytes *= std::mem::replace(axis, Axis::ONCE).count;
    }
    axes.sort_by_key(|axis| axis.count);
    Shape { outer: axes[0], inner: axes[1], run_bytes }
}
