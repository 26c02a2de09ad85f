//! `kvferry._native`: the Rust half of the Python package.
//!
//! Whatever can wait releases the GIL first, and no thread of an engine ever takes it.

mod cache;
mod checkpoint;
mod config;
mod engine;
mod errors;
mod events;
mod inbox;
mod logs;
mod memory;
mod mock;
mod numbers;
mod resolver;
mod stack;
mod tickets;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::cache::Cache;
    #[pymodule_export]
    use crate::checkpoint::checkpoint_digest;
    #[pymodule_export]
    use crate::config::read_config;
    #[pymodule_export]
    use crate::engine::{Engine, digest};
    #[pymodule_export]
    use crate::logs::Logs;
    #[pymodule_export]
    use crate::memory::CudaEvent;
    #[pymodule_export]
    use crate::mock::{Gate, Mock, Read, Script};
    #[pymodule_export]
    use crate::resolver::Resolver;
    #[pymodule_export]
    use crate::stack::{KeyedStore, SchedulerSide, Stack, WorkerSide, read_vllm_config};
    #[pymodule_export]
    use crate::tickets::{Claim, Ticket};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `kvferry` command. `launcher` is the command line that starts another.
    #[pyfunction]
    fn run(py: Python<'_>, launcher: Vec<OsString>, args: Vec<OsString>) -> u8 {
        py.detach(|| kvferry::cli::run_as(launcher, args))
    }
}
