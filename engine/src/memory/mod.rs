//! Memory that holds a cache, on the host or on a device.

mod cache;
mod copy;
mod device;
mod mapping;
mod region;

pub use cache::Cache;
pub use copy::copy;
#[doc(hidden)]
pub use copy::prefetch;
pub use device::{DeviceCopy, DeviceEvent, DeviceMemory};
pub use region::{Place, Region, RegionInfo};

use crate::error::{Error, ErrorKind};
use crate::transfer::OutOfBounds;

/// Memory could not be had, or could not be reached.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The operating system refused an allocation.
    #[error("cannot allocate {bytes} bytes: {cause}")]
    Allocation {
        /// How many bytes were asked for.
        bytes: u64,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A copy reaches outside a region.
    #[error(transparent)]
    OutOfBounds(#[from] OutOfBounds),
    /// The device's driver failed.
    #[error("{0}")]
    Device(String),
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        let kind = match error {
            MemoryError::Allocation { .. } => ErrorKind::Overloaded,
            MemoryError::OutOfBounds(_) => ErrorKind::InvalidRequest,
            MemoryError::Device(_) => ErrorKind::Device,
        };
        Self::new(kind, error)
    }
}
