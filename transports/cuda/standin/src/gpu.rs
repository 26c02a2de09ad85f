//! The controls of one GPU.

use std::ffi::c_char;
use std::time::Duration;

use crate::{Setting, StandIn, c_string};

/// A GPU of the stand-in. What it counts and sets holds in this process only.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub(crate) standin: &'static StandIn,
    /// Its index among the GPUs that this process sees.
    pub ordinal: u32,
}

impl Gpu {
    /// Its index in the machine, which is its ordinal unless `CUDA_VISIBLE_DEVICES` is set.
    pub fn number(self) -> u32 {
        self.standin.function::<extern "C" fn(u32) -> u32>("standin_gpu_number")(self.ordinal)
    }

    /// The environment in which a child process sees this GPU alone, as its device 0.
    pub fn variables(self) -> [(String, String); 2] {
        [
            ("KVFERRY_STANDIN_GPUS".into(), (self.number() + 1).to_string()),
            ("CUDA_VISIBLE_DEVICES".into(), self.number().to_string()),
        ]
    }

    /// Changes this GPU, and the calls that are made while its context is current.
    pub fn set(self, setting: Setting) {
        self.standin.set_for(self.ordinal, setting);
    }

    /// Parts it from `other`, in both directions.
    pub fn deny_peer_access(self, other: Self) {
        for gpu in [self, other] {
            gpu.set(Setting::NoPeerAccess(self.number(), other.number()));
        }
    }

    /// How often functions whose names start with `prefix` were called in its context.
    pub fn calls(self, prefix: &str) -> u64 {
        let calls =
            self.standin.function::<extern "C" fn(u32, *const c_char) -> u64>("standin_calls");
        calls(self.ordinal, c_string(prefix).as_ptr())
    }

    /// Makes one call of `function` return `code`, after `skipped` more have succeeded.
    pub fn fail(self, function: &str, skipped: u64, code: u32) {
        self.set(Setting::Fail { function, code, after: Some(skipped) });
    }

    /// Stops all of its streams once their running work ends, or lets them go on.
    pub fn pause(self, paused: bool) {
        self.standin.function::<extern "C" fn(u32, bool)>("standin_pause")(self.ordinal, paused);
    }

    /// Begins a graph capture as another thread of the host would, in the global mode.
    pub fn begin_capture(self) -> Capture {
        let begin = self.standin.function::<extern "C" fn(u32) -> usize>("standin_begin_capture");
        Capture { gpu: self, handle: begin(self.ordinal) }
    }

    /// Reserves virtual memory that cannot be exported and has no pages; see [`StandIn::map`].
    pub fn reserve(self, bytes: u64) -> u64 {
        let reserve = self.standin.function::<extern "C" fn(u32, u64) -> u64>("standin_reserve");
        reserve(self.ordinal, bytes)
    }

    /// Legacy handles that are open in its context, and imported mappings that it has access to.
    pub fn imported_mappings(self) -> u64 {
        self.standin.gauge("standin_imported_mappings", self.ordinal)
    }

    /// Bytes of host memory that are pinned through its context.
    pub fn pinned_bytes(self) -> u64 {
        self.standin.gauge("standin_pinned_bytes", self.ordinal)
    }

    /// Bytes that copies have moved to or from host memory that was not pinned.
    pub fn pageable_bytes_copied(self) -> u64 {
        self.standin.gauge("standin_pageable_bytes", self.ordinal)
    }

    /// Events that have not been destroyed.
    pub fn live_events(self) -> u64 {
        self.standin.gauge("standin_live_events", self.ordinal)
    }

    /// Queues a kernel on the default stream that runs for `time` and then fills device memory.
    /// It faults as soon as that memory is freed.
    pub fn launch_fill(self, time: Duration, address: u64, bytes: u64, value: u8) {
        let launch =
            self.standin.function::<extern "C" fn(u32, u64, u64, u64, u8)>("standin_launch_fill");
        launch(self.ordinal, time.as_micros() as u64, address, bytes, value);
    }
}

/// A graph capture, which ends when this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Capture {
    gpu: Gpu,
    handle: usize,
}

impl Capture {
    /// Whether a call has broken it.
    pub fn is_broken(&self) -> bool {
        let Gpu { standin, ordinal } = self.gpu;
        standin.function::<extern "C" fn(u32, usize) -> bool>("standin_capture_is_broken")(
            ordinal,
            self.handle,
        )
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let Gpu { standin, ordinal } = self.gpu;
        standin.function::<extern "C" fn(u32, usize)>("standin_end_capture")(ordinal, self.handle);
    }
}
