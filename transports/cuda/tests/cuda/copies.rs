//! Strided copies between the host and a device, and the driver calls that they take.

use std::slice::from_ref;

use kvferry_engine::memory::{self, DeviceMemory, Region};
use kvferry_engine::transfer::{Axis, Batch, Ends, Shape, Transfer};

use crate::{contents, new_gpu, noise};

const INVALID_VALUE: u32 = 1;
const NOT_SUPPORTED: u32 = 801;

pub fn axis(count: u64, source: u64, target: u64) -> Axis {
    Axis { count, stride: Ends { source, target } }
}

/// `shape` at each pair of source and target offsets.
pub fn transfer(shape: Shape, pages: impl IntoIterator<Item = (u64, u64)>) -> Transfer {
    let pages = pages.into_iter().map(|(source, target)| Ends { source, target }).collect();
    Transfer { batches: vec![Batch { bases: vec![Ends::default()], pages, shape }] }
}

/// Pieces of `bytes` in which no two neighbours stay neighbours.
pub fn reversed(pieces: u64, bytes: u64) -> Transfer {
    transfer(Shape::contiguous(bytes), (0..pieces).map(|n| (n * bytes, (pieces - 1 - n) * bytes)))
}

/// Checks every kind of shape in every direction against the same copy on the host.
pub fn check_shapes(allocate: impl Fn(u64) -> Region) {
    const BYTES: u64 = 4096;
    let shape = |outer, inner, run_bytes| Shape { outer, inner, run_bytes };
    let shapes = [
        Shape::contiguous(100),
        Shape::contiguous(0),
        shape(Axis::ONCE, axis(5, 16, 16), 16),
        shape(Axis::ONCE, axis(5, 40, 16), 16),
        shape(axis(7, 9, 30), Axis::ONCE, 9),
        shape(axis(3, 200, 8), axis(4, 16, 24), 8),
        shape(axis(6, 8, 100), axis(2, 300, 8), 8),
        shape(axis(2, 32, 32), axis(4, 8, 8), 8),
        // One row to many places: no pitch can say that.
        shape(Axis::ONCE, axis(4, 0, 16), 16),
    ];
    let host = || Region::allocate(BYTES).unwrap();
    for (seed, shape) in (0..).zip(shapes) {
        let transfer = transfer(shape, [(3000, 0), (0, 1000), (100, 2001), (200, 2900)]);
        let copied = |source: Region, target: Region| {
            source.write(0, &noise(seed, BYTES)).unwrap();
            memory::copy(&transfer, &[source], from_ref(&target)).unwrap();
            contents(&target)
        };
        let expected = copied(host(), host());
        assert!(copied(host(), allocate(BYTES)) == expected, "to the device: {shape:?}");
        assert!(copied(allocate(BYTES), host()) == expected, "to the host: {shape:?}");
        assert!(copied(allocate(BYTES), allocate(BYTES)) == expected, "on the device: {shape:?}");
    }
}

#[test]
fn every_shape_lands_as_it_does_on_the_host() {
    let (gpu, device) = new_gpu();
    check_shapes(|bytes| device.allocate(bytes).unwrap());
    assert!(gpu.calls("cuMemcpy3DBatchAsync") > 0);
    assert_eq!(gpu.calls("cuMemcpyAsync") + gpu.calls("cuMemcpy2DAsync"), 0);
}

#[test]
fn a_stride_beyond_the_longest_pitch_is_copied_row_by_row() {
    const STRIDE: u64 = 3 << 30;
    let (gpu, device) = new_gpu();
    let address = gpu.reserve(STRIDE + 16);
    for offset in [0, STRIDE] {
        kvferry_cuda_standin::install().map(address + offset, 16);
    }
    // SAFETY: the reservation is never freed, and only its mapped rows are copied.
    let source = unsafe { device.borrow(address, STRIDE + 16, ()) }.elastic();
    let target = Region::allocate(32).unwrap();
    let shape = Shape { outer: Axis::ONCE, inner: axis(2, STRIDE, 16), run_bytes: 16 };
    memory::copy(&transfer(shape, [(0, 0)]), &[source], from_ref(&target)).unwrap();
    assert_eq!(contents(&target), [0xEE; 32]);
}

/// vllm#55434.
#[test]
fn a_hundred_thousand_scattered_pieces_take_a_hundred_driver_calls_and_neighbours_one() {
    const PIECES: u64 = 100_000;
    let (gpu, device) = new_gpu();
    let source = device.allocate(PIECES * 8).unwrap();
    let target = device.allocate_pinned(PIECES * 8).unwrap();
    let calls_for = |transfer| {
        let before = gpu.calls("cuMemcpy");
        memory::copy(&transfer, from_ref(&source), from_ref(&target)).unwrap();
        gpu.calls("cuMemcpy") - before
    };
    assert_eq!(calls_for(reversed(PIECES, 8)), PIECES.div_ceil(1024));
    assert_eq!(calls_for(transfer(Shape::contiguous(8), (0..PIECES).map(|n| (n * 8, n * 8)))), 1);
}

#[test]
fn a_device_that_does_not_support_batches_is_asked_once() {
    let (gpu, device) = new_gpu();
    gpu.fail("cuMemcpyBatchAsync", 0, NOT_SUPPORTED);
    check_shapes(|bytes| device.allocate(bytes).unwrap());
    assert_eq!(gpu.calls("cuMemcpyBatchAsync") + gpu.calls("cuMemcpy3DBatchAsync"), 1);
}

#[test]
fn when_a_later_call_is_refused_the_earlier_copies_are_no_longer_running() {
    let (gpu, device) = new_gpu();
    let (source, target) = (device.allocate(2048).unwrap(), Region::allocate(2048).unwrap());
    source.write(0, &[1; 2048]).unwrap();
    gpu.fail("cuMemcpyBatchAsync", 1, INVALID_VALUE);
    let error = memory::copy(&reversed(2048, 1), &[source], from_ref(&target)).unwrap_err();
    assert_eq!(contents(&target)[1024..], [1; 1024]);
    assert!(error.to_string().starts_with("cuMemcpyBatchAsync failed"), "{error}");
}
