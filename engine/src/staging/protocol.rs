//! What the two ends of a staged connection say over the control link.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::memory::{Place, RegionInfo};
use crate::transfer::Transfer;
use crate::transport::{Caller, GrantId, TransportError, async_trait};

/// Whether a producer with these regions may have to stage, and so speaks this protocol. Any other
/// speaks it only between peers with `Features::HOST_PACKING`, and otherwise the transport's own.
pub(super) fn may_stage(mut regions: impl Iterator<Item = RegionInfo>) -> bool {
    regions.any(|region| region.place != Place::Host || region.elastic)
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Answered with an `Option<Terms>`: none if the transport reads the cache itself.
    Describe,
    /// For the transport's own service, whose answer comes back as it is.
    Inner(Vec<u8>),
    /// Packs the chunk's sources into a slot. Answered with the slot's offset.
    ///
    /// The consumer numbers the loan, so that it can free one whose answer it did not wait for.
    Gather { loan: GrantId, grant: GrantId, chunk: Transfer },
    /// Answered with whether the loan lasted until now.
    Free { loan: GrantId },
    /// Answered with whether the producer packs small pieces. Needs `Features::PACKING`.
    Packs,
    /// For the service that does so, which speaks this protocol too.
    Packed(Vec<u8>),
}

/// A producer's staging memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Terms {
    pub memory: RegionInfo,
    pub slot_bytes: u64,
    /// Slots that one consumer may ask for at once.
    pub window_chunks: usize,
}

pub(super) fn encode(message: &impl Serialize) -> Result<Vec<u8>, TransportError> {
    postcard::to_stdvec(message).map_err(malformed)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, TransportError> {
    postcard::from_bytes(bytes).map_err(malformed)
}

pub(super) fn malformed(cause: impl std::fmt::Display) -> TransportError {
    TransportError::Failed(format!("malformed staging message: {cause}"))
}

/// A producer that speaks this protocol.
#[derive(Clone)]
pub(super) struct Peer(pub Arc<dyn Caller>);

impl Peer {
    pub async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, TransportError> {
        decode(&self.0.call(encode(&request)?).await?)
    }

    /// Reaches the service behind the requests that `wrap` makes.
    pub fn nested(&self, wrap: fn(Vec<u8>) -> Request) -> Arc<dyn Caller> {
        Arc::new(Nested { outer: self.0.clone(), wrap })
    }
}

struct Nested {
    outer: Arc<dyn Caller>,
    wrap: fn(Vec<u8>) -> Request,
}

#[async_trait]
impl Caller for Nested {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        self.outer.call(encode(&(self.wrap)(request))?).await
    }
}
