//! The host's handle, and how to get one.

mod builder;
mod engine;
mod metrics;
mod operating;

pub use builder::EngineBuilder;
pub use engine::Engine;
