//! The host's handle, and how to get one.

mod builder;
mod consuming;
mod engine;
mod metrics;
mod operating;
mod producing;

pub use builder::EngineBuilder;
pub use engine::Engine;
