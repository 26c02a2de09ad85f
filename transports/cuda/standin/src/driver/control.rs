//! What a test can do to the stand-in, and ask of it. `lib.rs` documents each of these.

use std::ffi::c_char;
use std::time::{Duration, Instant};

use super::access::{Access, Agent, READ_WRITE};
use super::capture::Capture;
use super::memory::{Kind, Mapping, memory, memory_mut};
use super::pages::{Header, Pages};
use super::*;

/// In place of an ordinal.
const WHOLE_PROCESS: i32 = -1;

fn gpu(ordinal: i32) -> Arc<Gpu> {
    Gpu::get(ordinal).expect("the stand-in driver has no such GPU")
}

/// Opens this library by the driver's other name, which from then on means it in the whole process.
#[unsafe(no_mangle)]
extern "C" fn standin_alias() -> bool {
    os::load_library(c"libcuda.so.1")
}

#[unsafe(no_mangle)]
extern "C" fn standin_add_gpu() -> u32 {
    Gpu::add().ordinal
}

#[unsafe(no_mangle)]
extern "C" fn standin_gpu_number(ordinal: i32) -> i32 {
    Gpu::get(ordinal).map_or(-1, |gpu| gpu.number as i32)
}

#[unsafe(no_mangle)]
extern "C" fn standin_current_gpu() -> i32 {
    contexts::current().map_or(-1, |gpu| gpu.ordinal as i32)
}

#[unsafe(no_mangle)]
extern "C" fn standin_set(ordinal: i32, name: *const c_char, value: *const c_char) {
    let (name, value) = (text(name), text(value));
    let set = |settings: &mut Arc<settings::Settings>| Arc::make_mut(settings).set(&name, &value);
    match (ordinal, name.as_str()) {
        (WHOLE_PROCESS, "FAIL") => calls::PROCESS.lock().unwrap().fail(&value),
        (_, "FAIL") => gpu(ordinal).lock().calls.fail(&value),
        (WHOLE_PROCESS, _) => {
            set(&mut settings::PROCESS.lock().unwrap());
            Gpu::visible().iter().for_each(|gpu| set(&mut gpu.lock().settings));
        }
        _ => set(&mut gpu(ordinal).lock().settings),
    }
}

#[unsafe(no_mangle)]
extern "C" fn standin_calls(ordinal: i32, prefix: *const c_char) -> u64 {
    gpu(ordinal).lock().calls.sum(&text(prefix), |tally| tally.calls)
}

#[unsafe(no_mangle)]
extern "C" fn standin_total_calls(prefix: *const c_char) -> u64 {
    calls::PROCESS.lock().unwrap().sum(&text(prefix), |tally| tally.calls)
}

#[unsafe(no_mangle)]
extern "C" fn standin_call_nanos(prefix: *const c_char) -> u64 {
    calls::PROCESS.lock().unwrap().sum(&text(prefix), |tally| tally.nanos)
}

#[unsafe(no_mangle)]
extern "C" fn standin_cpu_nanos() -> u64 {
    calls::CPU_NANOS.load(Ordering::Relaxed)
}

#[unsafe(no_mangle)]
extern "C" fn standin_pause(ordinal: i32, paused: bool) {
    let gpu = gpu(ordinal);
    gpu.lock().paused = paused;
    gpu.changed.notify_all();
}

#[unsafe(no_mangle)]
extern "C" fn standin_begin_capture(ordinal: i32) -> usize {
    let stream = new_handle();
    gpu(ordinal).lock().captures.insert(stream, Capture::by_the_host());
    stream
}

#[unsafe(no_mangle)]
extern "C" fn standin_capture_is_broken(ordinal: i32, capture: usize) -> bool {
    gpu(ordinal).lock().captures[&capture].is_broken
}

#[unsafe(no_mangle)]
extern "C" fn standin_end_capture(ordinal: i32, capture: usize) {
    gpu(ordinal).lock().captures.remove(&capture);
}

#[unsafe(no_mangle)]
extern "C" fn standin_reserve(ordinal: i32, len: u64) -> u64 {
    let gpu = gpu(ordinal).number;
    let pages = Pages::for_handle(Header { len, gpu, ..Header::default() }).unwrap().into();
    let kind = Kind::Virtual { pages, handle: new_handle(), access: [(gpu, READ_WRITE)].into() };
    let address = memory_mut().reserve(len, 0).unwrap();
    memory_mut().map(address, len, kind);
    standin_map(address, len, false);
    address
}

#[unsafe(no_mangle)]
extern "C" fn standin_map(address: u64, bytes: u64, mapped: bool) {
    let mut memory = memory_mut();
    let (start, mapping) = memory.mapping(address).expect("that is no device memory");
    assert!(address + bytes <= start + mapping.len, "that is more than one allocation");
    if mapped {
        let host = mapping.pages().expect("that is pinned memory").bytes() + (address - start);
        // SAFETY: the pages have these bytes.
        unsafe { (host as *mut u8).write_bytes(0xEE, bytes as usize) };
    }
    memory.mappings.get_mut(&start).unwrap().set_mapped(address..address + bytes, mapped);
}

#[unsafe(no_mangle)]
extern "C" fn standin_imported_mappings(ordinal: i32) -> u64 {
    let user = (ordinal != WHOLE_PROCESS).then(|| gpu(ordinal).number);
    let counts = |mapping: &&Mapping| match &mapping.kind {
        Kind::Opened { by, .. } => user.is_none_or(|user| user == *by),
        Kind::Virtual { pages, access, .. } => {
            pages.is_imported() && user.is_none_or(|user| access.contains_key(&user))
        }
        Kind::Allocated(_) | Kind::Pinned { .. } => false,
    };
    memory().mappings.values().filter(counts).count() as u64
}

#[unsafe(no_mangle)]
extern "C" fn standin_allocation_handles() -> u64 {
    memory().handles.values().map(|handle| handle.references).sum()
}

#[unsafe(no_mangle)]
extern "C" fn standin_pinned_bytes(ordinal: i32) -> u64 {
    let gpu = gpu(ordinal).number;
    memory().pins.values().filter(|pin| pin.gpu == gpu).map(|pin| pin.len).sum()
}

#[unsafe(no_mangle)]
extern "C" fn standin_pageable_bytes(ordinal: i32) -> u64 {
    gpu(ordinal).lock().pageable_bytes
}

#[unsafe(no_mangle)]
extern "C" fn standin_live_events(ordinal: i32) -> u64 {
    gpu(ordinal).lock().events.len() as u64
}

#[unsafe(no_mangle)]
extern "C" fn standin_launch_fill(ordinal: i32, micros: u64, address: u64, bytes: u64, value: u8) {
    const CHECK_EVERY: Duration = Duration::from_millis(10);
    let kernel = move |gpu: &Gpu| {
        let end = Instant::now() + Duration::from_micros(micros);
        // A kernel uses its memory all the while, so it does not outlast it.
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            Access::during(gpu, Agent::Kernel, |access| {
                access.each_run(address, bytes, READ_WRITE, |_, _| {})
            })?;
            std::thread::sleep(left.min(CHECK_EVERY));
        }
        Access::during(gpu, Agent::Kernel, |access| access.fill(address, bytes, value))
    };
    streams::enqueue(&gpu(ordinal), streams::DEFAULT_STREAM, kernel).unwrap();
}
