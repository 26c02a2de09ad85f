//! A stand-in for `libcuda`, so that tests can drive real CUDA code on a machine with no GPU.
//!
//! It is unforgiving where a GPU is, and in some places where a GPU merely may be:
//!
//! - The CPU cannot dereference a device address: the process dies of `SIGSEGV`.
//! - Streams run on threads, a millisecond late, and a batch runs backwards.
//! - A call needs a current context, and its arguments must be as NVIDIA's header demands.
//! - A copy that touches unmapped or freed memory kills the context.
//! - There is no `cuCtxSynchronize`.
//!
//! It says nothing about speed. Setting `KVFERRY_STANDIN_VERSION`, as in `12080`, makes it an older
//! driver.
#![allow(unsafe_code)]

// `build.rs` compiles this. It is named here so that rustfmt and clippy see it.
#[cfg(clippy)]
mod driver;

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use libloading::Library;

/// The folder with the library. Put it in a child process's `LD_LIBRARY_PATH`.
pub fn library_dir() -> PathBuf {
    env!("OUT_DIR").into()
}

/// Makes the stand-in this process's driver, with devices 0 and 1. Call it before any use of CUDA.
///
/// # Panics
/// The library cannot be loaded.
pub fn install() -> &'static StandIn {
    static INSTALLED: LazyLock<StandIn> = LazyLock::new(|| {
        // SAFETY: the library has no initialisers of its own.
        let library = unsafe { Library::new(library_dir().join("libcuda.so")) };
        let standin = StandIn(library.expect("the build script made the library"));
        assert!(standin.function::<extern "C" fn() -> bool>("standin_alias")());
        standin
    });
    &INSTALLED
}

/// The loaded library.
#[derive(Debug)]
pub struct StandIn(Library);

impl StandIn {
    /// Plugs in one more GPU. Tests that take one each do not disturb each other.
    pub fn add_gpu(&'static self) -> Gpu {
        let ordinal = self.function::<extern "C" fn() -> u32>("standin_add_gpu")();
        Gpu { standin: self, ordinal }
    }

    /// The ordinal of the GPU whose context is current on this thread.
    pub fn current_gpu(&self) -> Option<u32> {
        self.function::<extern "C" fn() -> i32>("standin_current_gpu")().try_into().ok()
    }

    /// Unmaps device memory and keeps its addresses reserved, as an elastic allocator does.
    pub fn unmap(&self, address: u64, bytes: u64) {
        self.function::<extern "C" fn(u64, u64, bool)>("standin_map")(address, bytes, false);
    }

    /// Maps new pages, full of `0xEE`, at device addresses.
    pub fn map(&self, address: u64, bytes: u64) {
        self.function::<extern "C" fn(u64, u64, bool)>("standin_map")(address, bytes, true);
    }

    fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller in this file names the type that `driver/control.rs` defines.
        *unsafe { self.0.get(name) }.expect("the stand-in exports its controls")
    }
}

/// A GPU of the stand-in.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    standin: &'static StandIn,
    /// Its index.
    pub ordinal: u32,
}

impl Gpu {
    /// How often functions whose names start with `prefix` were called in its context.
    pub fn calls(self, prefix: &str) -> u64 {
        let prefix = CString::new(prefix).unwrap_or_default();
        let calls =
            self.standin.function::<extern "C" fn(u32, *const c_char) -> u64>("standin_calls");
        calls(self.ordinal, prefix.as_ptr())
    }

    /// Makes one call of `function` return `code`, after `skipped` more have succeeded.
    pub fn fail(self, function: &str, skipped: u64, code: u32) {
        let function = CString::new(function).unwrap_or_default();
        let fail =
            self.standin.function::<extern "C" fn(u32, *const c_char, u64, u32)>("standin_fail");
        fail(self.ordinal, function.as_ptr(), skipped, code);
    }

    /// Stops all of its streams, or lets them go on.
    pub fn pause(self, paused: bool) {
        self.standin.function::<extern "C" fn(u32, bool)>("standin_pause")(self.ordinal, paused);
    }

    /// Reserves device addresses with no memory behind them; see [`StandIn::map`].
    pub fn reserve(self, bytes: u64) -> u64 {
        self.standin.function::<extern "C" fn(u64) -> u64>("standin_reserve")(bytes)
    }

    /// Bytes of host memory that are pinned through its context.
    pub fn pinned_bytes(self) -> u64 {
        self.gauge("standin_pinned_bytes")
    }

    /// Bytes that copies have moved to or from host memory that was not pinned.
    pub fn pageable_bytes_copied(self) -> u64 {
        self.gauge("standin_pageable_bytes")
    }

    /// Events that have not been destroyed.
    pub fn live_events(self) -> u64 {
        self.gauge("standin_live_events")
    }

    /// Queues a kernel on the default stream that runs for `time` and then fills device memory.
    pub fn launch_fill(self, time: Duration, address: u64, bytes: u64, value: u8) {
        let launch =
            self.standin.function::<extern "C" fn(u32, u64, u64, u64, u8)>("standin_launch_fill");
        launch(self.ordinal, time.as_micros() as u64, address, bytes, value);
    }

    fn gauge(self, name: &str) -> u64 {
        self.standin.function::<extern "C" fn(u32) -> u64>(name)(self.ordinal)
    }
}
