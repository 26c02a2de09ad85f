//! Help for tests of transports, connectors and hosts.

pub mod conformance;
#[doc(hidden)]
pub mod fuzz;
mod network;
mod panics;
#[doc(hidden)]
pub mod simulator;
#[doc(hidden)]
pub mod workbench;

pub use network::MemoryNetwork;
pub use panics::Actor;

pub use crate::shared::tripwires::Moment;
