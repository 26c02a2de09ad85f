//! The stand-in library. Its types and constants follow `cuda.h` and owe nothing to cudarc, so a
//! binding that is used wrongly shows.
//!
//! The exported functions trust their pointers as far as the real ones do.
#![allow(non_snake_case)]

mod access;
mod addresses;
mod allocations;
mod calls;
mod capture;
mod codes;
mod contexts;
mod control;
mod copies;
mod devices;
mod events;
mod gpus;
mod handles;
mod launch;
mod legacy_ipc;
mod memory;
mod modules;
mod os;
mod pages;
mod pinning;
mod pointers;
mod settings;
mod streams;
mod virtual_memory;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use calls::{call, in_context};
use codes::*;
use gpus::Gpu;

const MEMORY_BYTES: u64 = 80 << 30;
const MAX_PITCH_BYTES: u64 = i32::MAX as u64;
const PAGE_BYTES: u64 = 4096;
const GRANULE_BYTES: u64 = 2 << 20;

/// No two objects of any kind ever have the same one.
fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(8, Ordering::Relaxed)
}

fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller of the exported function passes arrays of this length.
    unsafe { std::slice::from_raw_parts(first, count) }
}

fn text(text: *const std::ffi::c_char) -> String {
    // SAFETY: the caller of the exported function passes C strings.
    unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
