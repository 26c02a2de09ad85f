//! What a test can do to the stand-in. `lib.rs` documents each of these.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use super::*;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> usize;
}

fn gpu(ordinal: u32) -> Arc<Gpu> {
    Gpu::get(ordinal as usize).unwrap()
}

fn text(text: *const c_char) -> String {
    // SAFETY: `lib.rs` passes C strings.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Opens this library by the driver's other name, which from then on means it in the whole process.
#[unsafe(no_mangle)]
extern "C" fn standin_alias() -> bool {
    const RTLD_NOW: i32 = 2;
    // SAFETY: the name is a C string.
    unsafe { dlopen(c"libcuda.so.1".as_ptr(), RTLD_NOW) != 0 }
}

#[unsafe(no_mangle)]
extern "C" fn standin_add_gpu() -> u32 {
    let mut gpus = GPUS.lock().unwrap();
    gpus.push(Arc::default());
    gpus.len() as u32 - 1
}

#[unsafe(no_mangle)]
extern "C" fn standin_current_gpu() -> i32 {
    current_context() as i32 - 1
}

#[unsafe(no_mangle)]
extern "C" fn standin_calls(ordinal: u32, prefix: *const c_char) -> u64 {
    let (gpu, prefix) = (gpu(ordinal), text(prefix));
    let state = gpu.lock();
    state.calls.iter().filter(|(name, _)| name.starts_with(&prefix)).map(|(_, calls)| calls).sum()
}

#[unsafe(no_mangle)]
extern "C" fn standin_fail(ordinal: u32, function: *const c_char, skipped: u64, error: Code) {
    let (gpu, function) = (gpu(ordinal), text(function));
    let mut state = gpu.lock();
    let calls = state.calls.get(function.as_str()).copied().unwrap_or(0);
    state.failures.insert(function, (calls + skipped + 1, error));
}

#[unsafe(no_mangle)]
extern "C" fn standin_pause(ordinal: u32, paused: bool) {
    let gpu = gpu(ordinal);
    gpu.lock().paused = paused;
    gpu.changed.notify_all();
}

#[unsafe(no_mangle)]
extern "C" fn standin_reserve(bytes: u64) -> u64 {
    let address = memory::reserve(bytes);
    standin_map(address, bytes, false);
    address
}

#[unsafe(no_mangle)]
extern "C" fn standin_map(address: u64, bytes: u64, mapped: bool) {
    memory::set_mapped(address..address + bytes, mapped);
    if mapped {
        memory::fill(address, bytes, 0xEE).unwrap();
    }
}

#[unsafe(no_mangle)]
extern "C" fn standin_pinned_bytes(ordinal: u32) -> u64 {
    gpu(ordinal).lock().pinned_bytes
}

#[unsafe(no_mangle)]
extern "C" fn standin_pageable_bytes(ordinal: u32) -> u64 {
    gpu(ordinal).lock().pageable_bytes
}

#[unsafe(no_mangle)]
extern "C" fn standin_live_events(ordinal: u32) -> u64 {
    gpu(ordinal).lock().events.len() as u64
}

#[unsafe(no_mangle)]
extern "C" fn standin_launch_fill(ordinal: u32, micros: u64, address: u64, bytes: u64, value: u8) {
    let kernel = move |_: &Gpu| {
        std::thread::sleep(Duration::from_micros(micros));
        memory::fill(address, bytes, value)
    };
    streams::enqueue(&gpu(ordinal), streams::DEFAULT_STREAM, kernel).unwrap();
}
