//! Lets every transport move memory that it cannot reach itself, through a pool of buffers.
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
//! asks for a gather over the control link, which lends it the producer's slot; the transport sees
//! that loan as a grant. A loan can be taken back, so a chunk counts only if it lasted.
//!
//! The slots are in host memory, but on the device for a transport that moves nothing else, and
//! for one that has a device's small pieces [packed](packer). They are shared among consumers,
//! unless the transport needs them [private].
#![deny(clippy::missing_trait_methods)]

mod connection;
mod endpoint;
#[cfg(feature = "testing")]
mod factory;
mod host_packer;
mod loans;
mod packer;
mod packing;
mod pool;
mod private;
mod protocol;
#[cfg(test)]
mod recorded;
mod service;
mod stage;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::endpoint::{Packing, StagedEndpoint};
use self::host_packer::{HostPacker, Slots};
use self::packer::Packer;
use self::private::PrivateEndpoint;
use self::stage::Stage;
use crate::config::StagingConfig;
use crate::config::staging::WINDOW_CHUNKS;
use crate::memory::Region;
use crate::transport::{
    Capabilities, Endpoint, JobPool, Transport, TransportError, Workers, async_trait,
};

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
    let copier = Arc::new(JobPool::new(workers, "staging", WINDOW_CHUNKS));
    Arc::new(Staged { inner, copier, options, on_fallback: Arc::new(on_fallback) })
}

type FallBack = Arc<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Clone)]
struct Staged {
    inner: Arc<dyn Transport>,
    copier: Arc<JobPool>,
    options: StagingConfig,
    on_fallback: FallBack,
}

impl Staged {
    fn register_cache(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        let can = self.inner.capabilities();
        match self.register_directly(regions)? {
            Some(inner) => Ok(Arc::new(StagedEndpoint {
                packing: self.packing(regions, &inner)?,
                inner,
                stage: None,
                may_stage: protocol::may_stage(regions.iter().map(Region::info)),
                serves_under_grant: can.serves_under_grant,
            })),
            None if can.host_memory => {
                self.register_staged(Stage::on_host(regions, &self.options, &self.copier)?)
            }
            None => self.register_on_device(regions)?.ok_or_else(|| {
                TransportError::not_applicable("the cache's device has no buffers for staging")
            }),
        }
    }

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
        let is_elastic = regions.iter().any(|region| region.info().elastic);
        let (cause, has_failed) = if can.pins_memory && is_elastic {
            ("the cache is elastic, and this transport pins memory".to_owned(), false)
        } else {
            match self.inner.register(regions) {
                Err(error @ (TransportError::Unusable(_) | TransportError::Failed(_)))
                    if on_device =>
                {
                    let has_failed = matches!(error, TransportError::Failed(_));
                    (format!("device memory cannot be registered: {error}"), has_failed)
                }
                result => return result.map(Some),
            }
        };
        if !can.host_memory && !has_failed {
            // Slots on the device cost little, and are the only way for such a cache.
            tracing::info!(cause, "staging through buffers on the device");
            return Ok(None);
        }
        let buffers = if can.host_memory { "host memory" } else { "buffers on the device" };
        if (self.on_fallback)(&format!("staging through {buffers}, because {cause}")) {
            return Ok(None);
        }
        Err(TransportError::Unusable(format!("{cause}; `allow_fallback` would let it be staged")))
    }

    fn register_staged(&self, stage: Stage) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(self.over_stage(self.inner.register(std::slice::from_ref(&stage.memory))?, stage))
    }

    fn over_stage(&self, inner: Arc<dyn Endpoint>, stage: Stage) -> Arc<dyn Endpoint> {
        Arc::new(StagedEndpoint {
            inner,
            packing: None,
            may_stage: protocol::may_stage(stage.cache.iter().map(Region::info)),
            stage: Some(Arc::new(stage)),
            serves_under_grant: self.inner.capabilities().serves_under_grant,
        })
    }

    fn register_on_device(
        &self,
        regions: &[Region],
    ) -> Result<Option<Arc<dyn Endpoint>>, TransportError> {
        let stage = Stage::on_device(regions, &self.options, &self.copier)?;
        stage.map(|stage| self.register_staged(stage)).transpose()
    }

    fn packing(
        &self,
        regions: &[Region],
        direct: &Arc<dyn Endpoint>,
    ) -> Result<Option<Packing>, TransportError> {
        if regions.iter().any(|region| region.device().is_some()) {
            return Ok(self.packer(regions)?.map(Packing::OnDevice));
        }
        let Capabilities { pack_host_below_bytes: below_bytes, serves_under_grant, .. } =
            self.inner.capabilities();
        if below_bytes == 0 {
            return Ok(None);
        }
        let slots = regions.iter().any(|region| region.shared_file().is_none()).then(|| {
            let (this, regions) = (self.clone(), regions.to_vec());
            Slots::new(self.copier.clone(), move || {
                this.register_staged(Stage::for_packing(&regions, &this.options, &this.copier)?)
            })
        });
        let (direct, on_fallback) = (direct.clone(), self.on_fallback.clone());
        let packer = HostPacker { direct, slots, below_bytes, serves_under_grant, on_fallback };
        Ok(Some(Packing::OnHost(packer)))
    }

    fn packer(&self, regions: &[Region]) -> Result<Option<Packer>, TransportError> {
        let asked_bytes = self.inner.capabilities().pack_below_bytes;
        let below_bytes = self.options.pack_below.map_or(asked_bytes, |size| size.0);
        if asked_bytes == 0 || below_bytes == 0 {
            return Ok(None);
        }
        match self.register_on_device(regions) {
            Ok(endpoint) => Ok(endpoint.map(|endpoint| Packer { endpoint, below_bytes })),
            Err(error) if (self.on_fallback)(&format!("small pieces go unpacked: {error}")) => {
                Ok(None)
            }
            Err(error) => Err(TransportError::Unusable(format!(
                "small pieces cannot be packed: {error}; `staging.pack_below = 0` turns that off"
            ))),
        }
    }
}

#[async_trait]
impl Transport for Staged {
    /// A gather runs under the grant, so staging keeps whatever the transport promises about that.
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            device_memory: true,
            needs_private_slots: false,
            ..self.inner.capabilities()
        }
    }

    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        let endpoint = self.register_cache(regions)?;
        if !self.inner.capabilities().needs_private_slots {
            return Ok(endpoint);
        }
        Ok(Arc::new(PrivateEndpoint::new(self.clone(), endpoint, regions)))
    }

    fn register_slots(
        &self,
        slots: &Region,
        cache: &[Region],
    ) -> Result<Arc<dyn Endpoint>, TransportError> {
        self.inner.register_slots(slots, cache)
    }

    async fn drain(&self) {
        self.inner.drain().await;
        self.copier.drain().await;
    }
}
