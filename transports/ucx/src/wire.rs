//! The one exchange over the control link: an empty request, and the producer's keys.

use kvferry_engine::transport::TransportError;
use serde::{Deserialize, Serialize};

/// The whole of a request: the version of this exchange.
pub(crate) const HELLO: [u8; 1] = [1];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub worker_address: Vec<u8>,
    /// An empty region has none.
    pub regions: Vec<Option<PackedKey>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PackedKey {
    pub address: u64,
    pub key: Vec<u8>,
}

impl Welcome {
    pub fn encode(&self) -> Result<Vec<u8>, TransportError> {
        postcard::to_stdvec(self).map_err(|cause| TransportError::Failed(cause.to_string()))
    }

    /// Checks all but UCX's own two formats, which it does not publish.
    pub fn decode(bytes: &[u8], region_lens: &[u64]) -> Result<Self, TransportError> {
        let fits = |(region, &len): (&Option<PackedKey>, &u64)| match region {
            Some(PackedKey { address, key }) => {
                !key.is_empty() && address.checked_add(len).is_some()
            }
            None => len == 0,
        };
        let valid = |welcome: &Self| {
            !welcome.worker_address.is_empty()
                && welcome.regions.len() == region_lens.len()
                && welcome.regions.iter().zip(region_lens).all(fits)
        };
        postcard::from_bytes(bytes).ok().filter(valid).ok_or_else(malformed)
    }
}

pub(crate) fn malformed() -> TransportError {
    TransportError::Failed("the peer's UCX handshake is malformed or of another version".into())
}

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let _ = Welcome::decode(bytes, &[4096, 0]);
}
