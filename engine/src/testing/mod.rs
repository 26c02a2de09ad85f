//! Help for tests of transports, connectors and hosts.

pub mod conformance;
pub mod fuzz;
mod network;
mod panics;
pub mod simulator;

pub use network::MemoryNetwork;
pub(crate) use panics::Tripwires;
pub use panics::{Actor, Moment};
