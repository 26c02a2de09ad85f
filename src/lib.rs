//! Moves a language model's KV cache from prefill workers to decode workers.

pub use kvferry_engine::*;
