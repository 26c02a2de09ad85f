//! The producer's end: hands out handles, and keeps the cache while a consumer has it mapped.

use std::os::fd::AsFd;
use std::sync::Arc;

use kvferry_engine::transport::{Service, TransportError, async_trait};
use tokio::sync::Semaphore;

use super::IpcTransport;
use super::export::Exported;
use super::protocol::{Request, Span, Whereabouts, decode, encode};
use super::tether::{Invitation, Tether};
use crate::memory::Physical;

/// Each takes a thread and a descriptor. A node has far fewer ranks.
pub(super) const MOST_IMPORTERS: usize = 256;

#[derive(Clone)]
pub(super) struct IpcService {
    pub transport: IpcTransport,
    pub endpoint: u128,
    pub exported: Arc<Exported>,
    pub importers: Arc<Semaphore>,
}

#[async_trait]
impl Service for IpcService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        match decode(&request)? {
            Request::Locate { .. } => encode(&Whereabouts::of(self.endpoint)),
            Request::Export(invitation) => {
                self.admit(invitation).await?;
                encode(&self.exported.exports)
            }
        }
    }
}

impl IpcService {
    async fn admit(&self, invitation: Invitation) -> Result<(), TransportError> {
        let place = self.importers.clone().try_acquire_owned().map_err(|_| {
            TransportError::Failed(format!("the producer is mapped {MOST_IMPORTERS} times already"))
        })?;
        let tether = Tether::tie(&self.transport.socket_dir, invitation).await?;
        let exported = self.exported.clone();
        self.transport.spawn("cuda-export", move || {
            if let Err(error) = send_descriptors(&exported, &tether) {
                tracing::debug!(%error, "a consumer did not get the cache's descriptors");
            }
            // The driver keeps virtual memory for whoever has it mapped.
            let is_legacy = |span: &Span| matches!(span, Span::Legacy(_));
            let exported = Some(exported).filter(|it| it.exports.spans.iter().any(is_legacy));
            tether.wait_until_cut();
            drop((exported, place));
        })
    }
}

fn send_descriptors(exported: &Exported, tether: &Tether) -> Result<(), TransportError> {
    exported.by_descriptor.iter().try_for_each(|address| {
        let export = || Physical::behind(*address)?.export_descriptor();
        tether.send(exported.device.context.run(export)?.as_fd()).map_err(TransportError::failed)
    })
}
