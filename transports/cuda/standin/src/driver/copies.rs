//! Copies and fills.

use super::access::{Access, Agent, READ, READ_WRITE};
use super::capture::outside_capture;
use super::memory::memory;
use super::settings::version;
use super::streams::{DEFAULT_STREAM, enqueue};
use super::*;

const STREAM_ORDER: u32 = 1;

/// Addresses and strides are source first.
#[derive(Clone, Copy)]
struct Rows {
    addresses: [u64; 2],
    strides: [u64; 2],
    width: u64,
    height: u64,
}

impl Rows {
    fn one(source: u64, target: u64, width: u64) -> Self {
        Self { addresses: [source, target], strides: [width; 2], width, height: 1 }
    }

    fn pitched(self) -> Result<Self, Code> {
        let is_pitch = |stride| (self.width..=MAX_PITCH_BYTES).contains(stride);
        require(self.strides.iter().all(is_pitch)).map(|()| self)
    }

    fn run(self, access: &mut Access, pageable: [bool; 2]) -> Outcome {
        for row in 0..self.height {
            let mut copied = 0;
            while copied < self.width {
                let mut run = |end: usize, needed| {
                    let address = self.addresses[end] + row * self.strides[end] + copied;
                    match pageable[end] {
                        true => Ok((address as *mut u8, self.width)),
                        false => access.run(address, needed),
                    }
                };
                let ((source, readable), (target, writable)) = (run(0, READ)?, run(1, READ_WRITE)?);
                let len = readable.min(writable).min(self.width - copied);
                // SAFETY: pageable rows are the caller's promise, and the others were checked.
                unsafe { target.copy_from(source, len as usize) };
                copied += len;
            }
        }
        Ok(())
    }
}

/// The work of a batch. Memory that is pinned now must stay so until that has run.
fn work(batch: Vec<Rows>) -> impl FnOnce(&Gpu) -> Outcome + Send {
    /// Between two accesses, other threads can map and unmap.
    const COPIES_PER_ACCESS: usize = 64;
    let memory = memory();
    let is_pageable = |at| !memory.addresses.contains(at) && memory.pin(at).is_none();
    let copies = batch.into_iter().rev().map(|rows| (rows, rows.addresses.map(is_pageable)));
    let copies = Vec::from_iter(copies);
    move |gpu| {
        for copies in copies.chunks(COPIES_PER_ACCESS) {
            Access::during(gpu, Agent::CopyEngine, |access| {
                copies.iter().try_for_each(|(rows, pageable)| rows.run(access, *pageable))
            })?;
        }
        let pageable = copies.iter().filter(|(_, pageable)| pageable.contains(&true));
        gpu.lock().pageable_bytes +=
            pageable.map(|(rows, _)| rows.width * rows.height).sum::<u64>();
        Ok(())
    }
}

fn start(gpu: &Arc<Gpu>, stream: usize, batch: Vec<Rows>) -> Outcome {
    enqueue(gpu, stream, work(batch))
}

fn start_batch(gpu: &Arc<Gpu>, stream: usize, batch: Vec<Rows>) -> Outcome {
    require(stream != DEFAULT_STREAM && !batch.is_empty())?;
    require(batch.iter().all(|rows| rows.width > 0 && rows.height > 0))?;
    start(gpu, stream, batch)
}

/// A function that an older driver lacks.
fn since(first_version: u32, body: impl FnOnce() -> Code) -> Code {
    assert!(version() >= first_version, "a driver of version {} has no such function", version());
    body()
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, bytes: u64, stream: usize) -> Code {
    let fill = move |gpu: &Gpu| {
        Access::during(gpu, Agent::CopyEngine, |access| access.fill(address, bytes, value))
    };
    in_context("cuMemsetD8Async", |gpu| enqueue(gpu, stream, fill))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy(target: u64, source: u64, bytes: u64) -> Code {
    outside_capture("cuMemcpy", |gpu| {
        let copy = work(vec![Rows::one(source, target, bytes)]);
        copy(gpu).inspect_err(|error| gpu.lock().fatal = Some(*error))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyAsync(target: u64, source: u64, bytes: u64, stream: usize) -> Code {
    in_context("cuMemcpyAsync", |gpu| start(gpu, stream, vec![Rows::one(source, target, bytes)]))
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct End2D {
    x_bytes: u64,
    y: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

#[repr(C)]
struct Copy2D {
    ends: [End2D; 2],
    width: u64,
    height: u64,
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy2DAsync_v2(copy: &Copy2D, stream: usize) -> Code {
    const UNIFIED: u32 = 4;
    in_context("cuMemcpy2DAsync", |gpu| {
        let ends = copy.ends.each_ref();
        require(ends.iter().all(|end| end.memory_type == UNIFIED))?;
        let addresses = ends.map(|end| end.device + end.y * end.pitch + end.x_bytes);
        let strides = ends.map(|end| end.pitch);
        let rows = Rows { addresses, strides, width: copy.width, height: copy.height };
        start(gpu, stream, vec![rows.pitched()?])
    })
}

/// `CUmemcpyAttributes`.
#[repr(C)]
struct Attributes {
    source_order: u32,
    hints: [[u32; 2]; 2],
    flags: u32,
}

fn linear_batch(
    [targets, sources, sizes]: [&[u64]; 3],
    attributes: &[Attributes],
    firsts: &[usize],
    stream: usize,
) -> Code {
    in_context("cuMemcpyBatchAsync", |gpu| {
        require(firsts.first() == Some(&0) && firsts.is_sorted_by(|a, b| a < b))?;
        require(firsts.iter().all(|first| *first < sizes.len()))?;
        require(attributes.iter().all(|set| set.source_order == STREAM_ORDER && set.flags <= 1))?;
        let rows = |n: usize| Rows::one(sources[n], targets[n], sizes[n]);
        start_batch(gpu, stream, (0..sizes.len()).map(rows).collect())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyBatchAsync(
    targets: *const u64,
    sources: *const u64,
    sizes: *const u64,
    count: usize,
    attributes: *const Attributes,
    firsts: *const usize,
    sets: usize,
    failed: &mut usize,
    stream: usize,
) -> Code {
    *failed = usize::MAX;
    let copies = [targets, sources, sizes].map(|first| array(first, count));
    since(12_080, || linear_batch(copies, array(attributes, sets), array(firsts, sets), stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyBatchAsync_v2(
    targets: *const u64,
    sources: *const u64,
    sizes: *const u64,
    count: usize,
    attributes: *const Attributes,
    firsts: *const usize,
    sets: usize,
    stream: usize,
) -> Code {
    let copies = [targets, sources, sizes].map(|first| array(first, count));
    since(13_000, || linear_batch(copies, array(attributes, sets), array(firsts, sets), stream))
}

/// A `CUmemcpy3DOperand` that holds a pointer.
#[repr(C)]
struct Operand {
    kind: u32,
    address: u64,
    row_length: u64,
    layer_height: u64,
    hint: [u32; 2],
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
struct Operation {
    ends: [Operand; 2],
    extent: [u64; 3],
    source_order: u32,
    flags: u32,
}

fn strided_batch(operations: &[Operation], flags: u64, stream: usize) -> Code {
    const POINTER: u32 = 1;
    let rows = |operation: &Operation| {
        let (ends, [width, height, depth]) = (operation.ends.each_ref(), operation.extent);
        require(operation.source_order == STREAM_ORDER && depth == 1)?;
        require(ends.iter().all(|end| end.kind == POINTER))?;
        require(ends.iter().all(|end| end.layer_height == 0 || end.layer_height >= height))?;
        let strides = ends.map(|end| if end.row_length == 0 { width } else { end.row_length });
        Rows { addresses: ends.map(|end| end.address), strides, width, height }.pitched()
    };
    in_context("cuMemcpy3DBatchAsync", |gpu| {
        require(flags == 0)?;
        start_batch(gpu, stream, operations.iter().map(rows).collect::<Result<_, _>>()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy3DBatchAsync(
    count: usize,
    operations: *const Operation,
    failed: &mut usize,
    flags: u64,
    stream: usize,
) -> Code {
    *failed = usize::MAX;
    since(12_080, || strided_batch(array(operations, count), flags, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy3DBatchAsync_v2(
    count: usize,
    operations: *const Operation,
    flags: u64,
    stream: usize,
) -> Code {
    since(13_000, || strided_batch(array(operations, count), flags, stream))
}
