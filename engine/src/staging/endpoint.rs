//! A registered cache, with staging memory if the transport cannot reach it.

use std::sync::Arc;

use super::StagingConfig;
use super::config::SLOT_BYTES;
use super::connection::StagedConnection;
use super::copier::Copier;
use super::leases::Leases;
use super::pool::Pool;
use super::protocol::{Peer, Request, Terms, malformed, may_stage};
use super::service::{Gatherer, StagedService};
use crate::memory::Region;
use crate::transport::{
    Connection, Endpoint, Grants, Producer, Service, TransportError, async_trait,
};

/// A cache, and the host memory that stands in for it.
///
/// Sending and receiving have slots of their own. Otherwise two engines that pull from each other
/// could each fill their pool with chunks that wait for the other's.
pub(super) struct Stage {
    pub cache: Vec<Region>,
    pub memory: Region,
    pub slot_bytes: u64,
    pub window_chunks: usize,
    pub outgoing: Arc<Leases>,
    pub incoming: Arc<Pool>,
    pub copier: Arc<Copier>,
}

impl Stage {
    pub fn new(
        cache: &[Region],
        options: &StagingConfig,
        copier: &Arc<Copier>,
    ) -> Result<Self, TransportError> {
        let (slots, slot_bytes) = (options.slots, options.slot_size.0);
        let half_bytes = slots as u64 * slot_bytes;
        let memory = match cache.iter().find_map(Region::device) {
            Some(device) => device.allocate_pinned_shared(2 * half_bytes),
            None => Region::allocate_shared(2 * half_bytes),
        }
        .map_err(|error| {
            TransportError::Unusable(format!(
                "no memory for staging: {error}; lower `staging.slots` or `staging.slot_size`"
            ))
        })?;
        copier.start().map_err(|error| {
            TransportError::Unusable(format!("cannot start a thread for staging: {error}"))
        })?;
        Ok(Self {
            cache: cache.to_vec(),
            memory,
            slot_bytes,
            window_chunks: options.window_chunks(),
            outgoing: Leases::new(Pool::new(0, slots, slot_bytes), options.reclaim_after),
            incoming: Pool::new(half_bytes, slots, slot_bytes),
            copier: copier.clone(),
        })
    }

    pub fn terms(&self) -> Terms {
        let Self { slot_bytes, window_chunks, .. } = *self;
        Terms { memory: self.memory.info(), slot_bytes, window_chunks }
    }
}

pub(super) struct StagedEndpoint {
    /// Over the stage's memory if there is a stage, otherwise over the cache.
    pub inner: Arc<dyn Endpoint>,
    pub stage: Option<Arc<Stage>>,
    /// Whether consumers will ask if there is a stage.
    pub may_stage: bool,
    pub serves_under_grant: bool,
}

#[async_trait]
impl Endpoint for StagedEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        let Some(stage) = self.stage.clone() else {
            let inner = self.inner.serve(grants)?;
            let wrapped = |inner| Arc::new(StagedService { inner, gatherer: None });
            return Ok(if self.may_stage { wrapped(inner) } else { inner });
        };
        let lessee = Arc::new(stage.outgoing.new_lessee());
        let inner = self.inner.serve(lessee.clone())?;
        Ok(Arc::new(StagedService { inner, gatherer: Some(Gatherer { stage, grants, lessee }) }))
    }

    async fn connect(&self, mut producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let mut remote = None;
        if may_stage(producer.regions.iter().copied()) {
            let peer = Peer(producer.service);
            producer.service = Arc::new(peer.clone());
            if let Some(terms) = peer.ask::<Option<Terms>>(Request::Describe).await? {
                if !SLOT_BYTES.contains(&terms.slot_bytes) || terms.window_chunks == 0 {
                    return Err(malformed("the producer's slots have no usable size"));
                }
                producer.regions = vec![terms.memory];
                remote = Some((peer, terms));
            }
        }
        let inner = self.inner.connect(producer).await?;
        Ok(StagedConnection::over(inner, remote, self.stage.clone(), self.serves_under_grant))
    }
}
