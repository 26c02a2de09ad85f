//! Tests that need nothing of the stand-in. With `KVFERRY_TEST_SYSTEM_DRIVER` set, they run on the
//! driver that the loader finds.

mod conformance;
pub mod endings;
mod kernel;
mod placements;

use std::sync::Arc;

use kvferry_cuda::Device;

use crate::new_gpu;
use crate::second_process::SecondProcess;

pub fn uses_system_driver() -> bool {
    std::env::var_os("KVFERRY_TEST_SYSTEM_DRIVER").is_some()
}

fn device() -> Arc<Device> {
    if uses_system_driver() { Device::open(0).unwrap() } else { new_gpu().1 }
}

/// On another GPU than [`device`], if there is one.
fn second_process() -> Arc<SecondProcess> {
    let last = || kvferry_cuda::probe().unwrap().devices.len() as u32 - 1;
    SecondProcess::start(if uses_system_driver() { last() } else { 0 }, [])
}
