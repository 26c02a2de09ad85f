//! Bindings to the part of UCX's UCP interface that kvferry uses. They may change in any release.
//!
//! Nothing is linked: `Ucp` resolves the functions from a library that is loaded at run time.
//! They are generated from the headers of UCX 1.22, which document each item. To generate them
//! again, run `transports/ucx-sys/regenerate INCLUDE_DIR`.

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, unsafe_code)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

#[doc(hidden)]
pub use bindings::*;
