//! The core of kvferry: cache layouts, transfer plans, leases and the `Transport` trait.
//!
//! A host starts one [`Engine`] per process of an instance. On the producer it makes an [`Offer`]
//! and gets a [`Ticket`]; on the consumer it turns that into a [`Claim`] and a [`Pull`]. Results
//! come back as [`Event`]s.

mod actors;
mod api;
pub mod config;
mod error;
mod ids;
pub mod layout;
mod link;
pub mod memory;
mod message;
mod peer;
pub mod plan;
#[doc(hidden)]
pub mod process;
mod protocol;
mod runtime;
mod shared;
mod staging;
pub mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod ticket;
pub mod transfer;
pub mod transport;
mod types;
mod wire;

pub use api::{Engine, EngineBuilder};
pub use config::EngineConfig;
pub use error::{Error, ErrorKind, Remedy};
pub use ids::{ClaimId, Digest, HoldId, PullId};
pub use ticket::Ticket;
pub use types::{
    Claim, Event, HoldStatus, Inspection, Offer, PeerStatus, Pull, PullStatus, RankReport,
    ReleaseCause, Role, Status, TransportReport,
};
