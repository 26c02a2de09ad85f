//! Runs the kernel on memory of our own, before it is let near a cache.
#![allow(unsafe_code)]

use std::slice::from_ref;

use kvferry_engine::memory::{self, DeviceMemory, MemoryError, Region};
use kvferry_engine::transfer::{Axis, Batch, Ends, Shape, Transfer};

use super::Kernel;
use crate::Device;

/// The stretch of the target that each width of access gets.
const LANE_BYTES: u64 = 48 << 10;
const WORD_BYTES: [u64; 5] = [16, 8, 4, 2, 1];
const BYTES: u64 = LANE_BYTES * WORD_BYTES.len() as u64;

/// Copies in each direction, and compares all of the target, gaps too, with the CPU's copy.
pub(super) fn run(kernel: &Kernel, device: &Device) -> Result<(), MemoryError> {
    let transfer = Transfer { batches: (0..).zip(WORD_BYTES).map(batch).collect() };
    let on_device = [device.allocate_zeroed(BYTES)?, device.allocate_zeroed(BYTES)?];
    let on_host = device.allocate_pinned(BYTES)?;
    let directions = [
        ("to the GPU", &on_host, &on_device[0]),
        ("within the GPU", &on_device[0], &on_device[1]),
        ("to the host", &on_device[1], &on_host),
    ];
    let (pattern, expected) = (Region::allocate(BYTES)?, Region::allocate(BYTES)?);
    let mut bytes = vec![0; BYTES as usize];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    pattern.write(0, &bytes)?;
    memory::copy(&transfer, from_ref(&pattern), from_ref(&expected))?;

    for (direction, source, target) in directions {
        source.write(0, &bytes)?;
        target.write(0, &vec![0; BYTES as usize])?;
        let regions = Ends { source: from_ref(source), target: from_ref(target) };
        // SAFETY: the same transfer was just checked against regions of the same length.
        unsafe { kernel.copy_where(device, &transfer, regions, |_| true) }?;
        if contents(target)? != contents(&expected)? {
            return Err(MemoryError::Device(format!("its test copied wrong bytes {direction}")));
        }
    }
    Ok(())
}

/// Uses every axis, with extents that are no power of two, and enough words for two blocks.
fn batch((lane, word_bytes): (u64, u64)) -> Batch {
    let words = |source, target| Ends { source: source * word_bytes, target: target * word_bytes };
    let lane = Ends::default().plus(Ends { source: 0, target: lane * LANE_BYTES });
    Batch {
        bases: vec![lane.plus(words(4001, 0)), lane.plus(words(3, 1500))],
        pages: vec![words(1200, 1), words(0, 990), words(2400, 495)],
        shape: Shape {
            outer: Axis { count: 3, stride: words(25, 160) },
            inner: Axis { count: 5, stride: words(100, 31) },
            run_bytes: 23 * word_bytes,
        },
    }
}

fn contents(region: &Region) -> Result<Vec<u8>, MemoryError> {
    let mut bytes = vec![0; BYTES as usize];
    region.read(0, &mut bytes).map(|()| bytes)
}
