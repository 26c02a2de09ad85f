//! A checked copy between regions of this process.
#![allow(unsafe_code)]

use super::{DeviceCopy, MemoryError, Region};
use crate::transfer::{Axis, Location, Shape, Transfer};

/// Carries out `transfer` from `source` to `target`, and returns when the last byte has landed.
///
/// # Errors
/// The transfer reaches outside a region, in which case nothing is copied, or a device failed.
pub fn copy(transfer: &Transfer, source: &[Region], target: &[Region]) -> Result<(), MemoryError> {
    let lens = |regions: &[Region]| regions.iter().map(|r| r.info().len).collect::<Vec<_>>();
    transfer.check_source(&lens(source))?;
    transfer.check_target(&lens(target))?;

    if let Some(device) = source.iter().chain(target).find_map(Region::device) {
        // SAFETY: every row is in bounds, and the regions are borrowed until the event completes.
        return unsafe { device.copy(&rows(transfer, source, target)) }?.wait();
    }
    transfer.runs().for_each(|run| {
        let from = std::ptr::with_exposed_provenance::<u8>(address(source, run.source) as usize);
        let to = std::ptr::with_exposed_provenance_mut(address(target, run.target) as usize);
        // SAFETY: both runs are in bounds of live host regions, which lend out no references.
        unsafe { std::ptr::copy(from, to, run.bytes as usize) };
    });
    Ok(())
}

fn address(regions: &[Region], at: Location) -> u64 {
    regions[at.region as usize].address() + at.offset
}

fn rows(transfer: &Transfer, source: &[Region], target: &[Region]) -> Vec<DeviceCopy> {
    let mut copies = Vec::new();
    for batch in &transfer.batches {
        let Shape { inner, run_bytes, .. } = batch.shape;
        for page in batch.page_starts() {
            let starts = Shape { inner: Axis::ONCE, ..batch.shape }.offsets();
            copies.extend(starts.map(|start| page.plus(start)).map(|at| DeviceCopy {
                source: address(source, at.source),
                target: address(target, at.target),
                row_bytes: run_bytes,
                rows: inner.count,
                source_stride: inner.stride.source,
                target_stride: inner.stride.target,
            }));
        }
    }
    copies
}
