//! The real cudarc code, against the stand-in driver. The tests in `any_gpu` run on a real one too.
#![allow(unsafe_code)]

mod any_gpu;
mod conformance;
mod copies;
mod device;
mod ipc;
mod kernel;
mod loading;
mod offload;
mod ordering;
mod packing;
mod remapping;
mod rig;
mod second_process;
mod staging;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_cuda::Device;
use kvferry_cuda_standin::Gpu;
use kvferry_engine::memory::Region;

const PATIENCE: Duration = Duration::from_secs(60);

/// A GPU that no other test uses.
fn new_gpu() -> (Gpu, Arc<Device>) {
    let gpu = kvferry_cuda_standin::install().add_gpu();
    (gpu, Device::open(gpu.ordinal).unwrap())
}

/// Makes the stand-in the driver, unless the system's is asked for.
fn choose_driver() {
    if !any_gpu::uses_system_driver() {
        kvferry_cuda_standin::install();
    }
}

/// Waits until the memory of the kernel's self-test has been freed, which takes driver calls.
fn settle(gpu: Gpu) {
    eventually(|| gpu.calls("cuMemFree") + gpu.calls("cuMemHostUnregister") == 3);
    std::thread::sleep(rig::A_WHILE);
}

fn noise(seed: u64, bytes: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.info().len as usize];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}
