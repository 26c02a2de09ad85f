//! The shape of a model's cache, from its published configuration.
