//! NVIDIA GPU memory for kvferry.
//!
//! A [`Device`] implements the engine's [`DeviceMemory`](kvferry_engine::memory::DeviceMemory), so
//! a region on it works with every transport. The driver is loaded at run time: where it is
//! missing, [`probe`] and [`Device::open`] say so. [`CudaIpc`] is the transport between the GPUs of
//! one node.
//!
//! ```no_run
//! let device = kvferry_cuda::Device::open(0)?;
//! let region = device.allocate(1 << 20)?;
//! region.write(0, b"on the GPU")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod context;
mod copies;
mod device;
mod driver;
mod error;
mod event;
mod ipc;
mod janitor;
mod kernel;
mod memory;
mod report;
mod settings;

pub use device::Device;
pub use error::CudaError;
pub use ipc::{CudaIpc, fuzz};
pub use memory::HandleKind;
pub use report::{DeviceReport, Report, probe};
