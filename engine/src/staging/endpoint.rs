//! A registered cache, with staging memory if the transport cannot reach it.

use std::sync::Arc;

use super::connection::StagedConnection;
use super::packer::Packer;
use super::protocol::{Peer, Request, Terms, malformed, may_stage};
use super::service::{Gatherer, StagedService};
use super::stage::Stage;
use crate::config::staging::SLOT_BYTES;
use crate::transport::{
    Connection, Endpoint, Grants, Producer, Service, TransportError, async_trait,
};

pub(super) struct StagedEndpoint {
    /// Over the stage's memory if there is a stage, otherwise over the cache.
    pub inner: Arc<dyn Endpoint>,
    pub stage: Option<Arc<Stage>>,
    /// Only where there is no stage.
    pub packer: Option<Packer>,
    /// Whether consumers will ask if there is a stage.
    pub may_stage: bool,
    pub serves_under_grant: bool,
}

#[async_trait]
impl Endpoint for StagedEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        let Some(stage) = self.stage.clone() else {
            let packer = self.packer.as_ref().map(|it| it.endpoint.serve(grants.clone()));
            let (packer, inner) = (packer.transpose()?, self.inner.serve(grants)?);
            let wrapped = |inner| Arc::new(StagedService { inner, gatherer: None, packer });
            return Ok(if self.may_stage { wrapped(inner) } else { inner });
        };
        let borrower = Arc::new(stage.outgoing.new_borrower());
        let inner = self.inner.serve(borrower.clone())?;
        let gatherer = Some(Gatherer { stage, grants, borrower });
        Ok(Arc::new(StagedService { inner, gatherer, packer: None }))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let (mut seen_by_inner, mut remote) = (producer.clone(), None);
        let may_stage = may_stage(producer.regions.iter().copied());
        if may_stage {
            let peer = Peer(producer.service.clone());
            seen_by_inner.service = peer.nested(Request::Inner);
            if let Some(terms) = peer.ask::<Option<Terms>>(Request::Describe).await? {
                if !SLOT_BYTES.contains(&terms.slot_bytes) || terms.window_chunks == 0 {
                    return Err(malformed("the producer's slots have no usable size"));
                }
                seen_by_inner.regions = vec![terms.memory];
                remote = Some((peer, terms));
            }
        }
        let inner = self.inner.connect(seen_by_inner).await?;
        if let Some(packer) = self.packer.as_ref().filter(|_| may_stage && remote.is_none()) {
            return packer.connect_beside(inner, producer).await;
        }
        Ok(StagedConnection::over(inner, remote, self.stage.clone(), self.serves_under_grant))
    }
}
