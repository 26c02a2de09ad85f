//! The one exchange over the control link: an empty request, and the producer's keys.

mod formats;

use kvferry_engine::memory::{Place, RegionInfo};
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

/// A welcome that UCX may be given.
pub(crate) struct Vetted(Welcome);

impl Vetted {
    pub fn address(&self) -> &[u8] {
        &self.0.worker_address
    }

    pub fn keys(&self) -> &[Option<PackedKey>] {
        &self.0.regions
    }
}

impl Welcome {
    pub fn encode(&self) -> Result<Vec<u8>, TransportError> {
        postcard::to_stdvec(self).map_err(|cause| TransportError::Failed(cause.to_string()))
    }

    /// Checks all but UCX's own two formats, which are for [`vet`](Self::vet).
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

    /// Makes a decoded welcome fit for the UCX whose worker has `own_address`.
    pub fn vet(
        mut self,
        own_address: &[u8],
        regions: &[RegionInfo],
    ) -> Result<Vetted, TransportError> {
        match formats::lanes(own_address) {
            Ok(own) => self.check_formats(&own, regions)?,
            // No peer has a say in this.
            Err(_) => tracing::warn!(
                "a producer's address and keys reach UCX unchecked, because this UCX has another \
                 format, as with UCX_UNIFIED_MODE"
            ),
        }
        formats::pad(&mut self.worker_address);
        self.regions.iter_mut().flatten().for_each(|region| formats::pad(&mut region.key));
        Ok(Vetted(self))
    }

    fn check_formats(
        &self,
        own: &[formats::Lane],
        regions: &[RegionInfo],
    ) -> Result<(), TransportError> {
        let refusal = |what: &str, flaw| {
            TransportError::Failed(format!("the producer's UCX {what} is refused: {flaw}"))
        };
        formats::check_address(&self.worker_address, own)
            .map_err(|flaw| refusal("address", flaw))?;
        for (index, (packed, region)) in self.regions.iter().zip(regions).enumerate() {
            let Some(PackedKey { key, .. }) = packed else { continue };
            formats::check_key(key, region.place)
                .map_err(|flaw| refusal(&format!("key for region {index}"), flaw))?;
        }
        Ok(())
    }
}

pub(crate) fn malformed() -> TransportError {
    TransportError::Failed("the peer's UCX handshake is malformed or of another version".into())
}

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let _ = Welcome::decode(bytes, &[4096, 0]);
    let _ = formats::lanes(bytes).and_then(|own| formats::check_address(bytes, &own));
    let _ = formats::check_key(bytes, Place::Host);
}
