//! A registered cache, with staging memory if the transport cannot reach it.

use std::sync::Arc;

use super::connection::StagedConnection;
use super::host_packer::HostPacker;
use super::packer::Packer;
use super::protocol::{Peer, Request, Terms, malformed, may_stage};
use super::service::{Gatherer, StagedService};
use super::stage::Stage;
use crate::config::staging::SLOT_BYTES;
use crate::transport::{
    Connection, Endpoint, Features, Grants, Producer, Service, TransportError, async_trait,
};

pub(super) struct StagedEndpoint {
    /// Over the stage's memory if there is a stage, otherwise over the cache.
    pub inner: Arc<dyn Endpoint>,
    pub stage: Option<Arc<Stage>>,
    /// Only where there is no stage.
    pub packing: Option<Packing>,
    /// Whether consumers will ask if there is a stage.
    pub may_stage: bool,
    pub serves_under_grant: bool,
}

/// A second way for small pieces.
pub(super) enum Packing {
    OnDevice(Packer),
    OnHost(HostPacker),
}

#[async_trait]
impl Endpoint for StagedEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        let Some(stage) = self.stage.clone() else {
            if !self.may_stage && !grants.features().contains(Features::HOST_PACKING) {
                return self.inner.serve(grants);
            }
            let packer = match &self.packing {
                Some(Packing::OnDevice(it)) => Some(it.endpoint.serve(grants.clone())?),
                Some(Packing::OnHost(it)) => it.slots.as_ref().map(|it| it.serve(grants.clone())),
                None => None,
            };
            let inner = self.inner.serve(grants)?;
            return Ok(Arc::new(StagedService { inner, gatherer: None, packer }));
        };
        let borrower = Arc::new(stage.outgoing.new_borrower(grants.features()));
        let inner = self.inner.serve(borrower.clone())?;
        let gatherer = Some(Gatherer { stage, grants, borrower });
        Ok(Arc::new(StagedService { inner, gatherer, packer: None }))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let may_stage = may_stage(producer.regions.iter().copied());
        let packs_on_host = producer.features.contains(Features::HOST_PACKING);
        let (inner, remote) = if may_stage || packs_on_host {
            connect_within(&*self.inner, producer.clone()).await?
        } else {
            (self.inner.connect(producer.clone()).await?, None)
        };
        match self.packing.as_ref().filter(|_| remote.is_none()) {
            Some(Packing::OnDevice(it)) if may_stage => it.connect_beside(inner, producer).await,
            Some(Packing::OnHost(it)) if packs_on_host => Ok(it.beside(inner, producer)),
            _ => {
                let local = self.stage.clone();
                Ok(StagedConnection::over(inner, remote, local, self.serves_under_grant))
            }
        }
    }
}

/// Connects straight from `endpoint`'s memory to a producer's slots.
pub(super) async fn connect_staged(
    endpoint: &dyn Endpoint,
    producer: Producer,
    serves_under_grant: bool,
) -> Result<Arc<dyn Connection>, TransportError> {
    let (inner, remote) = connect_within(endpoint, producer).await?;
    Ok(StagedConnection::over(inner, remote, None, serves_under_grant))
}

/// Connects to the transport behind a producer's staging: to its slots, if it has any.
async fn connect_within(
    endpoint: &dyn Endpoint,
    mut producer: Producer,
) -> Result<(Arc<dyn Connection>, Option<(Peer, Terms)>), TransportError> {
    let peer = Peer(producer.service);
    producer.service = peer.nested(Request::Inner);
    let terms = peer.ask::<Option<Terms>>(Request::Describe).await?;
    if let Some(terms) = terms {
        if !SLOT_BYTES.contains(&terms.slot_bytes) || terms.window_chunks == 0 {
            return Err(malformed("the producer's slots have no usable size"));
        }
        producer.regions = vec![terms.memory];
    }
    Ok((endpoint.connect(producer).await?, terms.map(|terms| (peer, terms))))
}
