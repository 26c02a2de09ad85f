//! The one interface behind which payload moves.
//!
//! The engine authenticates peers, plans, grants and confirms; a transport only copies. Its objects
//! nest, and dropping one tears it down:
//!
//! - a [`Transport`] per engine;
//! - an [`Endpoint`] per registered cache;
//! - per peer, a [`Service`] on the producer and a [`Connection`] on the consumer.
//!
//! Async methods run on the engine's one control thread, inside a tokio runtime, and must not
//! block it. Neither may `drop`. Bytes move on threads that the transport starts with [`Workers`].

mod allocator;
mod board;
mod features;
mod grant;
mod jobs;
mod ports;
mod rails;
mod read;
mod registry;
mod workers;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

pub use allocator::AllocatorGuard;
pub use async_trait::async_trait;
#[doc(hidden)]
pub use board::{Board, BoardNotice, BoardView};
pub use features::Features;
pub use grant::{Grant, GrantId, Grants};
#[doc(hidden)]
pub use jobs::JobPool;
pub use ports::Ports;
pub use rails::{Fabric, Rail, Rails, Spread};
pub use read::{Fence, Read};
pub use registry::{Context, OptionTable, TransportFactory, TransportRegistry, option_table};
pub use workers::Workers;

use crate::error::Printable;
use crate::memory::{Region, RegionInfo};

/// What a transport can do. The default claims the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// It reads and writes host memory. Otherwise it does not apply to a cache on the host.
    pub host_memory: bool,
    /// It reads and writes device memory itself. Otherwise the engine stages through the host.
    pub device_memory: bool,
    /// It copies between this machine's devices directly, so it is tried first for a cache on one.
    pub device_links: bool,
    /// It pins memory at registration, so it is never given memory that can be remapped.
    pub pins_memory: bool,
    /// The producer copies every byte inside [`Grant::while_live`], so a read that succeeds needs
    /// no confirmation afterwards.
    pub serves_under_grant: bool,
    /// It is slow on pieces of device memory that are smaller than this, so the engine packs those
    /// into buffers on the device, which it then moves whole.
    pub pack_below_bytes: u64,
    /// It is slow on stretches of the producer's host memory that are shorter than this, so the
    /// producer packs those into buffers, which are registered when they are first needed.
    pub pack_host_below_bytes: u64,
    /// Peers can read all the memory that it serves, and are to see only what they were granted.
    /// The engine then never serves the cache, but [slots](Transport::register_slots) that each
    /// consumer has to itself.
    pub needs_private_slots: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            host_memory: true,
            device_memory: false,
            device_links: false,
            pins_memory: true,
            serves_under_grant: false,
            pack_below_bytes: 0,
            pack_host_below_bytes: 0,
            needs_private_slots: false,
        }
    }
}

/// Why a transport did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum TransportError {
    /// Its options are wrong. The engine does not start.
    #[error("{}", Printable(.0))]
    Config(String),
    /// It cannot work on this machine, memory or peer. Says why, and what would help.
    #[error("{}", Printable(.0))]
    Unusable(String),
    /// It broke. The engine drops the connection and tries the next transport.
    #[error("{}", Printable(.0))]
    Failed(String),
    /// The grant is unknown or has ended. No other transport would do better.
    #[error("the grant has ended")]
    GrantEnded,
    /// It is not meant for this peer or this memory, as a transport within one node is not for a
    /// peer on another. The engine goes on to the next without counting a fallback, and does not
    /// ask again. What an operator could mend is [`Unusable`](Self::Unusable) instead.
    #[error("{}", Printable(.0))]
    NotApplicable(String),
}

impl TransportError {
    /// [`Failed`](Self::Failed), for `cause`.
    pub fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }

    /// [`Unusable`](Self::Unusable), for `cause`.
    pub fn unusable(cause: impl ToString) -> Self {
        Self::Unusable(cause.to_string())
    }

    /// [`NotApplicable`](Self::NotApplicable), for `cause`.
    pub fn not_applicable(cause: impl ToString) -> Self {
        Self::NotApplicable(cause.to_string())
    }
}

/// A way to move bytes between engines.
#[async_trait]
pub trait Transport: Send + Sync {
    /// What it can do.
    fn capabilities(&self) -> Capabilities;

    /// One line for an operator: the library, its version, the device.
    fn describe(&self) -> String;

    /// Makes `regions` readable by peers and writable by reads. Runs off the control thread, and
    /// may block.
    ///
    /// Deregistration waits until every clone of these regions has been dropped.
    ///
    /// # Errors
    /// The engine goes on without this transport, as a fallback unless it does not apply.
    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError>;

    /// Like [`register`](Self::register), for the host memory through which one consumer is served
    /// from `cache`. That consumer must reach no other memory, and no other consumer this. Only a
    /// transport that [needs private slots](Capabilities::needs_private_slots) is asked.
    ///
    /// # Errors
    /// That consumer falls back to its next transport.
    fn register_slots(
        &self,
        slots: &Region,
        cache: &[Region],
    ) -> Result<Arc<dyn Endpoint>, TransportError> {
        let _ = cache;
        self.register(std::slice::from_ref(slots))
    }

    /// Stops the transport's threads. Called once, at shutdown, after its endpoints were dropped.
    async fn drain(&self);
}

/// A transport's hold on one registered cache.
#[async_trait]
pub trait Endpoint: Send + Sync {
    /// Starts serving one authenticated consumer, until the result is dropped.
    ///
    /// # Errors
    /// The consumer falls back to its next transport.
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError>;

    /// Connects to a producer. The future may be dropped at any point.
    ///
    /// # Errors
    /// The engine falls back to the next transport, and logs this as the cause.
    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError>;
}

/// The producer's end of one connection.
#[async_trait]
pub trait Service: Send + Sync {
    /// Answers [`Caller::call`]. The request is a peer's input: authenticated, but not trusted.
    ///
    /// # Errors
    /// The error is returned to the caller.
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError>;
}

/// Reaches the producer's [`Service`] over the authenticated, encrypted control link.
#[async_trait]
pub trait Caller: Send + Sync {
    /// One round trip. Several may be in flight, and the future may be dropped at any point.
    ///
    /// # Errors
    /// The service's error, or that the link is gone.
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError>;
}

/// The rank that a connection reads from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Producer {
    /// The address at which its control link was reached.
    pub host: IpAddr,
    /// Its regions, as a transfer's sources index them.
    pub regions: Vec<RegionInfo>,
    /// Its service. The first call creates one that belongs to this connection alone.
    pub service: Arc<dyn Caller>,
    /// What its release can do.
    pub features: Features,
    /// When to stop connecting, and say what did not answer. Just after, the engine gives up itself.
    pub deadline: Option<Instant>,
}

impl Producer {
    /// A producer at `host`, of this release.
    pub fn new(host: IpAddr, regions: Vec<RegionInfo>, service: Arc<dyn Caller>) -> Self {
        Self { host, regions, service, features: Features::ALL, deadline: None }
    }
}

/// The consumer's end of one connection.
#[async_trait]
pub trait Connection: Send + Sync {
    /// Copies the read's transfer into the endpoint's regions, and succeeds once every byte has
    /// landed. Many reads run at once, and a short one should not wait behind a long one.
    ///
    /// The engine cancels a read by dropping this future. Whatever may still write the target
    /// keeps a clone of `read`: see [`Read`].
    ///
    /// # Errors
    /// The target's bytes are then undefined.
    async fn read(&self, read: Read) -> Result<(), TransportError>;

    /// The path that the bytes take, where the transport's name does not say it all.
    fn path(&self) -> Option<String> {
        None
    }
}
