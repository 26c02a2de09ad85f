//! What an operator is told of this machine's GPUs.

use std::fmt;

use serde::Serialize;

use crate::CudaError;
use crate::copies::Batching;
use crate::driver::Driver;
use crate::kernel::Tuning;

/// The driver, and the GPUs that this process sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The newest CUDA that the driver supports, such as `12.8`.
    pub driver_version: String,
    /// Whether one driver call starts many copies. That needs CUDA 12.8.
    pub batched_copies: bool,
    /// In the order of their ordinals.
    pub devices: Vec<DeviceReport>,
}

/// One GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// What [`Device::open`](crate::Device::open) takes.
    pub ordinal: u32,
    /// The model.
    pub name: String,
    /// All of its memory, used or not.
    pub memory_bytes: u64,
    /// Such as `0000:3b:00.0`.
    pub pci_address: String,
    /// Whether a network card can register its memory by dmabuf.
    pub dmabuf: bool,
    /// Why the copy kernel is not meant to run on it, if it is not.
    pub no_copy_kernel: Option<&'static str>,
}

/// Lists the GPUs, without creating a context on any.
///
/// # Errors
/// Says why no GPU can be used.
pub fn probe() -> Result<Report, CudaError> {
    let driver = Driver::get()?;
    let describe = |ordinal| {
        let gpu = driver.gpu(ordinal)?;
        Ok(DeviceReport {
            ordinal,
            name: gpu.name()?,
            memory_bytes: gpu.memory_bytes()?,
            pci_address: gpu.pci_address()?,
            dmabuf: gpu.exports_dmabuf(),
            no_copy_kernel: Tuning::from_environment()?.exclusion(gpu)?,
        })
    };
    Ok(Report {
        driver_version: format!("{}.{}", driver.version / 1000, driver.version % 1000 / 10),
        batched_copies: Batching::of(driver)?.is_some(),
        devices: (0..driver.device_count()?).map(describe).collect::<Result<_, CudaError>>()?,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let copies = if self.batched_copies { "batched copies" } else { "one call for each copy" };
        write!(f, "CUDA {}, {copies}", self.driver_version)?;
        self.devices.iter().try_for_each(|device| write!(f, "; {device}"))
    }
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ordinal, name, memory_bytes, pci_address, dmabuf, no_copy_kernel } = self;
        let dmabuf = if *dmabuf { "dmabuf" } else { "no dmabuf" };
        write!(f, "GPU {ordinal}: {name}, {} GiB, {pci_address}, {dmabuf}", memory_bytes >> 30)?;
        no_copy_kernel.iter().try_for_each(|cause| write!(f, ", no copy kernel ({cause})"))
    }
}
