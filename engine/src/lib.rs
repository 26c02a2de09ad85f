//! The core of kvferry: cache layouts, transfer plans, leases and the `Transport` trait.

pub mod config;
mod error;
pub mod layout;
pub mod memory;
pub mod plan;
mod staging;
#[cfg(feature = "testing")]
pub mod testing;
pub mod transfer;
pub mod transport;

pub use config::EngineConfig;
pub use error::{Error, ErrorKind, Remedy};
