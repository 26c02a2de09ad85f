//! Why the GPU could not be used.

use kvferry_engine::memory::MemoryError;
use kvferry_engine::transport::TransportError;
use kvferry_engine::{Error, ErrorKind};

/// Why the GPU could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver's library was not found.
    #[error(
        "libcuda.so.1 cannot be loaded; install NVIDIA's driver, or give the container access to \
         the GPU"
    )]
    NoDriver,
    /// The library lacks a function that kvferry needs.
    #[error("libcuda has no {0}; it is too old, or is not NVIDIA's driver")]
    MissingSymbol(&'static str),
    /// No GPU has this index.
    #[error("there is no GPU {ordinal}: this process sees {count}; check CUDA_VISIBLE_DEVICES")]
    #[non_exhaustive]
    NoSuchDevice {
        /// The index that was asked for.
        ordinal: u32,
        /// How many there are.
        count: u32,
    },
    /// An environment variable has a wrong value.
    #[error("{0}")]
    Setting(String),
    /// The operating system refused something.
    #[error("{0}")]
    Host(String),
    /// The driver returned an error.
    #[error("{call} failed: {description}")]
    #[non_exhaustive]
    Call {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's words for it.
        description: String,
    },
}

impl From<CudaError> for MemoryError {
    fn from(error: CudaError) -> Self {
        Self::Device(error.to_string())
    }
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        match error {
            CudaError::Call { .. } | CudaError::Host(_) => Self::new(ErrorKind::Device, error),
            _ => Self::config(error),
        }
    }
}

impl From<CudaError> for TransportError {
    fn from(error: CudaError) -> Self {
        Self::unusable(error)
    }
}
