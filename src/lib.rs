//! Moves a language model's KV cache from prefill workers to decode workers.
//!
//! A [`Config`] starts either an [`Engine`], which offers and pulls blocks, or a stack of
//! [`connectors`], which a serving engine drives step by step.
//!
//! | To | See |
//! |---|---|
//! | Describe a cache | [`layout`] and [`memory`]; or [`model`], for a published model |
//! | Hand a request over | [`Engine::offer`], [`Engine::claim`], [`Engine::pull`], [`Event`] |
//! | Tell one model's weights from another's | [`checkpoint`] |
//! | Check the bytes in a test | [`pattern`] |
//! | Add a transport | [`transport`], [`Config::start_with`] |

pub mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod input;
pub mod model;
pub mod pattern;
mod prometheus;
mod settings;

pub use kvferry_connectors as connectors;
pub use kvferry_cuda as cuda;
pub use kvferry_engine::{
    Advance, Claim, ClaimId, Digest, Engine, EngineBuilder, EngineConfig, Error, ErrorKind, Event,
    Fingerprint, HoldId, HoldStatus, Inspection, Meeting, Offer, PeerStatus, Pull, PullId,
    PullStatus, RankReport, ReleaseCause, Remedy, Role, Status, Ticket, TransportReport, Whole,
    config, layout, memory, plan, telemetry, transfer, transport,
};
#[cfg(feature = "testing")]
pub use kvferry_engine::{conformance, testing};
pub use settings::{Config, Seat};

/// The built-in transports, fastest first. Add others with [`with`].
///
/// [`with`]: transport::TransportRegistry::with
pub fn transports() -> transport::TransportRegistry {
    transport::TransportRegistry::default()
        .with(kvferry_cuda::CudaIpc)
        .with(kvferry_shm::Shm)
        .with(kvferry_verbs::Verbs)
        .with(kvferry_ucx::Ucx)
        .with(kvferry_tcp::Tcp)
}

#[cfg(doctest)]
#[doc = include_str!("../docs/layouts.md")]
struct LayoutsPage;
