//! Lets every transport move memory that it cannot reach itself, through a pool of host buffers.
//!
//! [`staged`] wraps a transport. Where that cannot use a cache, it is given the pool instead, and
//! each read is cut into chunks of one slot. A chunk takes up to three steps, and several chunks
//! are under way at once, so the device copies some while others are on the wire:
//!
//! ```text
//! producer's cache --gather--> slot --the transport--> slot --scatter--> consumer's cache
//! ```
//!
//! Each end decides for itself whether it needs its slot. The consumer drives all three steps. It
//! asks for a gather over the control link, which leases it the producer's slot; the transport sees
//! that lease as a grant. A lease can be taken back, so a chunk counts only if it lasted.
#![deny(clippy::missing_trait_methods)]

mod config;
mod connection;
mod copier;
mod endpoint;
#[cfg(feature = "testing")]
mod factory;
mod leases;
mod packing;
mod pool;
mod protocol;
#[cfg(test)]
mod recorded;
mod service;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use config::StagingConfig;

use self::copier::Copier;
use self::endpoint::{Stage, StagedEndpoint};
use crate::memory::Region;
use crate::transport::{Capabilities, Endpoint, Transport, TransportError, Workers, async_trait};

/// `inner`, able to take any cache. Between two that it can reach itself, nothing is added.
///
/// `on_fallback` is told why a cache is staged although `inner` usually reaches such memory, and
/// says whether that is allowed.
pub(crate) fn staged(
    inner: Arc<dyn Transport>,
    workers: Workers,
    options: StagingConfig,
    on_fallback: impl Fn(&str) -> bool + Send + Sync + 'static,
) -> Arc<dyn Transport> {
    let copier = Arc::new(Copier::new(workers));
    Arc::new(Staged { inner, copier, options, on_fallback })
}

struct Staged<F> {
    inner: Arc<dyn Transport>,
    copier: Arc<Copier>,
    options: StagingConfig,
    on_fallback: F,
}

impl<F: Fn(&str) -> bool> Staged<F> {
    /// Registers the cache itself with the transport. `None` if it has to be staged.
    fn register_directly(
        &self,
        regions: &[Region],
    ) -> Result<Option<Arc<dyn Endpoint>>, TransportError> {
        let can = self.inner.capabilities();
        let on_device = regions.iter().any(|region| region.device().is_some());
        if !on_device && !can.host_memory {
            return Err(TransportError::not_applicable("it moves only device memory"));
        }
        if on_device && !can.device_memory {
            return Ok(None);
        }
        let cause = if can.pins_memory && regions.iter().any(|region| region.info().elastic) {
            "the cache is elastic, and this transport pins memory".to_owned()
        } else {
            match self.inner.register(regions) {
                Err(TransportError::Unusable(cause) | TransportError::Failed(cause))
                    if on_device =>
                {
                    format!("device memory cannot be registered: {cause}")
                }
                result => return result.map(Some),
            }
        };
        if (self.on_fallback)(&format!("staging through host memory, because {cause}")) {
            return Ok(None);
        }
        Err(TransportError::Unusable(format!("{cause}; `allow_fallback` would let it be staged")))
    }
}

#[async_trait]
impl<F: Fn(&str) -> bool + Send + Sync> Transport for Staged<F> {
    /// A gather runs under the grant, so staging keeps whatever the transport promises about that.
    fn capabilities(&self) -> Capabilities {
        Capabilities { device_memory: true, ..self.inner.capabilities() }
    }

    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        let (inner, stage) = match self.register_directly(regions)? {
            Some(inner) => (inner, None),
            None => {
                let stage = Stage::new(regions, &self.options, &self.copier)?;
                (self.inner.register(std::slice::from_ref(&stage.memory))?, Some(Arc::new(stage)))
            }
        };
        let may_stage = protocol::may_stage(regions.iter().map(Region::info));
        let serves_under_grant = self.inner.capabilities().serves_under_grant;
        Ok(Arc::new(StagedEndpoint { inner, stage, may_stage, serves_under_grant }))
    }

    async fn drain(&self) {
        self.inner.drain().await;
        self.copier.drain().await;
    }
}
