//! The producer's end: gathers chunks into slots for one consumer.

use std::slice::from_ref;
use std::sync::Arc;

use super::loans::Borrower;
use super::packing::{End, fits, packed};
use super::protocol::{Request, decode, encode, malformed};
use super::stage::Stage;
use crate::memory;
use crate::transfer::Transfer;
use crate::transport::{GrantId, Grants, Service, TransportError, async_trait};

pub(super) struct StagedService {
    pub inner: Arc<dyn Service>,
    /// `None` where the transport reads the cache itself.
    pub gatherer: Option<Gatherer>,
    /// Serves small pieces through slots on the device.
    pub packer: Option<Arc<dyn Service>>,
}

#[async_trait]
impl Service for StagedService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        match (decode(&request)?, &self.gatherer) {
            (Request::Inner(request), _) => self.inner.answer(request).await,
            (Request::Packs, _) => encode(&self.packer.is_some()),
            (Request::Packed(request), _) => {
                let unable = || malformed("this producer packs nothing");
                self.packer.as_ref().ok_or_else(unable)?.answer(request).await
            }
            (Request::Describe, gatherer) => {
                encode(&gatherer.as_ref().map(|gatherer| gatherer.stage.terms()))
            }
            (Request::Gather { loan, grant, chunk }, Some(gatherer)) => {
                gatherer.borrower.open(loan)?;
                let offset = gatherer.gather(loan, grant, chunk).await.inspect_err(|_| {
                    gatherer.borrower.free(loan);
                })?;
                encode(&offset)
            }
            (Request::Free { loan }, Some(gatherer)) => encode(&gatherer.borrower.free(loan)),
            (_, None) => Err(malformed("this producer has no slots")),
        }
    }
}

pub(super) struct Gatherer {
    pub stage: Arc<Stage>,
    pub grants: Arc<dyn Grants>,
    pub borrower: Arc<Borrower>,
}

impl Gatherer {
    /// Fills a slot for the open `loan`, and returns where it is.
    async fn gather(
        &self,
        loan: GrantId,
        grant: GrantId,
        chunk: Transfer,
    ) -> Result<u64, TransportError> {
        if !fits(&chunk, self.stage.slot_bytes) {
            return Err(malformed("a chunk has an empty run, or is larger than a slot"));
        }
        let grant = self.grants.get(grant).ok_or(TransportError::GrantEnded)?;
        let slot = self.borrower.take_slot(loan).await?;
        let (stage, offset, bytes) = (self.stage.clone(), slot.offset, chunk.bytes());
        let gather = move || {
            grant.check(&chunk)?;
            let transfer = packed(&chunk, End::Target, offset);
            let mut copied = None;
            // The wait for the device is inside too: once the hold ends, elastic pages may go.
            let lasted = grant.while_live(&mut || {
                copied = Some(memory::copy(&transfer, &stage.cache, from_ref(&stage.memory)));
            });
            if lasted.is_err() && copied.is_some() {
                // They may be another request's by now, and some transports need no loan to read.
                let _ = stage.memory.write(offset, &vec![0; bytes as usize]);
            }
            lasted?;
            copied.transpose().map(|_| slot).map_err(|error| {
                TransportError::Failed(format!("the producer cannot stage its cache: {error}"))
            })
        };
        self.borrower.fill(loan, self.stage.copier.run(gather).await?, bytes)?;
        Ok(offset)
    }
}

impl Drop for Gatherer {
    fn drop(&mut self) {
        self.borrower.free_all();
    }
}
