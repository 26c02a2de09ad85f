//! When the kernel is used, what it costs in driver calls, and what happens when it does not work.

use std::slice::from_ref;

use kvferry_cuda_standin::Setting;
use kvferry_engine::ErrorKind;
use kvferry_engine::memory::{self, DeviceMemory, Region};
use kvferry_engine::transfer::Transfer;
use kvferry_mock::Mock;

use crate::copies::reversed;
use crate::rig::*;
use crate::{new_gpu, settle};

const INVALID_PTX: u32 = 218;

/// All driver calls, launches and batch copies that the transfer takes, after a first time.
fn calls(transfer: &Transfer, target: impl Fn(&dyn DeviceMemory, u64) -> Region) -> [u64; 3] {
    let (gpu, device) = new_gpu();
    device.prepare().unwrap();
    settle(gpu);
    let bytes = transfer.bytes();
    let (source, target) = (device.allocate(bytes).unwrap(), target(&*device, bytes));
    let count = || ["cu", "cuLaunchKernel", "cuMemcpyBatch"].map(|prefix| gpu.calls(prefix));
    memory::copy(transfer, from_ref(&source), from_ref(&target)).unwrap();
    let before = count();
    memory::copy(transfer, from_ref(&source), from_ref(&target)).unwrap();
    std::array::from_fn(|n| count()[n] - before[n])
}

fn on_gpu(device: &dyn DeviceMemory, bytes: u64) -> Region {
    device.allocate_buffer(bytes).unwrap().unwrap()
}

fn pinned(device: &dyn DeviceMemory, bytes: u64) -> Region {
    device.allocate_pinned(bytes).unwrap()
}

#[test]
fn small_pieces_take_one_launch_and_fewer_than_ten_calls_however_many_they_are() {
    for pieces in [2, 16_000] {
        for target in [on_gpu, pinned] {
            let [all, launches, batches] = calls(&reversed(pieces, 64), target);
            assert!(all < 10 && (launches, batches) == (1, 0), "{all}, {launches}, {batches}");
        }
    }
}

#[test]
fn large_pieces_go_to_the_copy_engines_and_sooner_towards_the_host() {
    assert_eq!(calls(&reversed(4, 256 << 10), on_gpu)[1..], [0, 1]);
    assert_eq!(calls(&reversed(4, 32 << 10), on_gpu)[1..], [1, 0]);
    assert_eq!(calls(&reversed(4, 32 << 10), pinned)[1..], [0, 1]);
}

#[test]
fn host_memory_that_is_not_pinned_is_never_given_to_the_kernel() {
    assert_eq!(calls(&reversed(4, 64), |_, bytes| Region::allocate(bytes).unwrap())[1..], [0, 1]);
}

#[test]
fn a_kernel_that_fails_its_test_is_a_counted_fallback_that_can_be_forbidden() {
    let unloadable = Setting::Fail { function: "cuModuleLoadData", code: INVALID_PTX, after: None };
    for (fault, words) in
        [(Setting::WrongKernels(true), "wrong bytes"), (unloadable, "INVALID_PTX")]
    {
        let (mock, (gpu, device)) = (Mock::new(), new_gpu());
        gpu.set(fault);
        let region = || device.allocate(REGION_BYTES).unwrap();
        let cache = cache(layout(Order::HeadMajor, POOL_BLOCKS), region);

        let mut strict = config();
        strict.allow_fallback = false;
        let error = engine(strict, mock.clone()).register(cache.clone()).unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains(words), "{error}");

        let consumer = Side { engine: engine(config(), mock.clone()), cache, gpu, device };
        consumer.engine.register(consumer.cache.clone()).unwrap();
        let label = [("transport", "copy_kernel")];
        assert_eq!(consumer.engine.counter("kvferry_fallbacks_total", &label), 1);
        let (producer, launches) = (Side::on_gpu(mock), gpu.calls("cuLaunchKernel"));
        consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap();
        assert!(holds(&consumer.cache, &WANTED, 1));
        assert_eq!(gpu.calls("cuLaunchKernel"), launches);
    }
}
