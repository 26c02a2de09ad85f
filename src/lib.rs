//! Moves a language model's KV cache from prefill workers to decode workers.

pub mod allocator;
pub mod cli;
mod input;
pub mod model;
pub mod pattern;

pub use kvferry_engine::*;
