//! Help for tests of transports, connectors and hosts.

pub mod conformance;
mod network;
mod panics;

pub use network::MemoryNetwork;
pub(crate) use panics::Tripwires;
pub use panics::{Actor, Moment};
