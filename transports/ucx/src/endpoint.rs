//! The objects that the engine holds. Each only sends commands to the cache's thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvferry_engine::transport::{
    Connection, Endpoint, Grants, Producer, Read, Service, TransportError, async_trait,
};

use crate::inbox::{Command, LinkId, Sender};
use crate::wire::{self, Welcome};

pub(crate) struct UcxEndpoint {
    thread: Sender,
    links: AtomicU64,
}

impl UcxEndpoint {
    pub fn new(thread: Sender) -> Self {
        Self { thread, links: AtomicU64::new(0) }
    }
}

#[async_trait]
impl Endpoint for UcxEndpoint {
    /// UCX serves gets without asking, so grants are for the engine to confirm afterwards.
    fn serve(&self, _: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        Ok(Arc::new(UcxService(self.thread.clone())))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let source_lens: Vec<_> = producer.regions.iter().map(|region| region.len).collect();
        let answer = producer.service.call(wire::HELLO.into()).await?;
        let welcome = Welcome::decode(&answer, &source_lens)?;
        let link = LinkId(self.links.fetch_add(1, Ordering::Relaxed));
        // Made first, so that dropping this future closes the link.
        let mut connection =
            UcxConnection { thread: self.thread.clone(), link, path: String::new() };
        let open = |reply| Command::Open { link, welcome, regions: producer.regions, reply };
        connection.path = self.thread.ask(open).await?;
        Ok(Arc::new(connection))
    }
}

struct UcxService(Sender);

#[async_trait]
impl Service for UcxService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        if request != wire::HELLO {
            return Err(wire::malformed());
        }
        self.0.ask(Command::Welcome).await?.encode()
    }
}

struct UcxConnection {
    thread: Sender,
    link: LinkId,
    path: String,
}

#[async_trait]
impl Connection for UcxConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        self.thread.ask(|reply| Command::Read { link: self.link, read, reply }).await
    }

    fn path(&self) -> Option<String> {
        Some(self.path.clone())
    }
}

impl Drop for UcxConnection {
    fn drop(&mut self) {
        self.thread.send(Command::Close(self.link));
    }
}
