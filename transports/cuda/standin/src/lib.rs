#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

// `compile` builds this. It is named here so that rustfmt and clippy see it.
#[cfg(clippy)]
mod driver;
mod gpu;
mod setting;

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use libloading::Library;

pub use crate::gpu::{Capture, Gpu};
pub use crate::setting::Setting;

/// What the library's controls take in place of an ordinal.
const WHOLE_PROCESS: u32 = u32::MAX;

/// The folder with the library. Put it in a child process's `LD_LIBRARY_PATH`.
pub fn library_dir() -> PathBuf {
    env!("OUT_DIR").into()
}

/// Makes the stand-in this process's driver. Call it before any use of CUDA.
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

/// The loaded library. What it counts and sets is for the whole process, and so for all of the
/// tests that run in it.
#[derive(Debug)]
pub struct StandIn(Library);

impl StandIn {
    /// Plugs in one more GPU. Tests that take one each do not disturb each other.
    pub fn add_gpu(&'static self) -> Gpu {
        let ordinal = self.function::<extern "C" fn() -> u32>("standin_add_gpu")();
        Gpu { standin: self, ordinal }
    }

    /// The GPU with this ordinal. GPUs are plugged in until there is one.
    pub fn gpu(&'static self, ordinal: u32) -> Gpu {
        while self.function::<extern "C" fn(u32) -> i32>("standin_gpu_number")(ordinal) < 0 {
            self.add_gpu();
        }
        Gpu { standin: self, ordinal }
    }

    /// The ordinal of the GPU whose context is current on this thread.
    pub fn current_gpu(&self) -> Option<u32> {
        self.function::<extern "C" fn() -> i32>("standin_current_gpu")().try_into().ok()
    }

    /// Changes every GPU, as the setting's variable would have.
    pub fn set(&self, setting: Setting) {
        self.set_for(WHOLE_PROCESS, setting);
    }

    /// How often functions whose names start with `prefix` were called. Names have no `_v2`.
    pub fn calls(&self, prefix: &str) -> u64 {
        self.by_prefix("standin_total_calls", prefix)
    }

    /// How long threads have been inside such calls, asleep or not. A call counts once it returns.
    pub fn time_in_calls(&self, prefix: &str) -> Duration {
        Duration::from_nanos(self.by_prefix("standin_call_nanos", prefix))
    }

    /// The processor time that the stand-in has used, in calls and on its streams' threads.
    pub fn cpu_time(&self) -> Duration {
        Duration::from_nanos(self.function::<extern "C" fn() -> u64>("standin_cpu_nanos")())
    }

    /// Legacy handles that are open, and mappings of imported virtual memory.
    pub fn imported_mappings(&self) -> u64 {
        self.gauge("standin_imported_mappings", WHOLE_PROCESS)
    }

    /// The calls of `cuMemRelease` that are owed for created, retained and imported handles.
    pub fn allocation_handles(&self) -> u64 {
        self.function::<extern "C" fn() -> u64>("standin_allocation_handles")()
    }

    /// Unmaps device memory and keeps its addresses reserved, as an elastic allocator does.
    pub fn unmap(&self, address: u64, bytes: u64) {
        self.function::<extern "C" fn(u64, u64, bool)>("standin_map")(address, bytes, false);
    }

    /// Maps new pages, full of `0xEE`, at device addresses.
    pub fn map(&self, address: u64, bytes: u64) {
        self.function::<extern "C" fn(u64, u64, bool)>("standin_map")(address, bytes, true);
    }

    fn set_for(&self, ordinal: u32, setting: Setting) {
        let (name, value) = setting.name_and_value();
        let set = self.function::<extern "C" fn(u32, *const c_char, *const c_char)>("standin_set");
        set(ordinal, c_string(name).as_ptr(), c_string(&value).as_ptr());
    }

    fn gauge(&self, name: &str, ordinal: u32) -> u64 {
        self.function::<extern "C" fn(u32) -> u64>(name)(ordinal)
    }

    fn by_prefix(&self, name: &str, prefix: &str) -> u64 {
        self.function::<extern "C" fn(*const c_char) -> u64>(name)(c_string(prefix).as_ptr())
    }

    fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller in this crate names the type that `driver/control.rs` defines.
        *unsafe { self.0.get(name) }.expect("the stand-in exports its controls")
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("names hold no zero byte")
}
