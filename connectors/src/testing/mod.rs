//! For testing connectors: a small host that checks every byte and every completion, a
//! conformance suite and a seeded simulation. All of it reports a fault by panicking.

pub mod conformance;
mod device;
#[doc(hidden)]
pub mod fuzz;
mod host;
mod pool;
mod prompt;
mod setup;
mod simulation;

pub use host::Host;
pub use prompt::Prompt;
pub use setup::{Served, Setup, Stage};
pub use simulation::{Summary, simulate, simulate_sharing};
