//! The producer's end: queue pairs that the card serves by itself.

use kvferry_engine::transport::{Service, TransportError, async_trait};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::driver::{Driver, stopped, unblocked};
use crate::endpoint::Registered;
use crate::sys::{Access, Depth, Pinned, Queues};
use crate::wire::{self, Hello, Welcome};

pub(crate) struct VerbsService {
    driver: Driver,
    /// Dropping it destroys the consumer's queue pairs, without which its keys are useless.
    current: Mutex<Option<oneshot::Sender<()>>>,
}

impl VerbsService {
    pub fn new(driver: Driver) -> Self {
        Self { driver, current: Mutex::new(None) }
    }
}

#[async_trait]
impl Service for VerbsService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let hello: Hello = wire::decode(&request)?;
        hello.address.check()?;
        let (keep, ended) = oneshot::channel();
        *self.current.lock() = Some(keep);
        let (reply, answer) = oneshot::channel();
        self.driver.spawn(|registered| async move {
            match unblocked(move || accept(&registered, &hello)).await {
                Ok((_queues, welcome)) => {
                    let _ = reply.send(wire::encode(&welcome));
                    let _ = ended.await;
                }
                Err(error) => drop(reply.send(Err(error))),
            }
        });
        answer.await.map_err(|_| stopped())?
    }
}

fn accept(registered: &Registered, hello: &Hello) -> Result<(Queues, Welcome), TransportError> {
    let queues = registered.create_queues(hello.address.queue_pairs.len(), Depth::UNUSED)?;
    let first_packet = hello.first_packet % wire::NUMBERS;
    registered.join(&queues, &hello.address, first_packet, Access::RemoteRead)?;
    let (address, regions) = (registered.address(&queues), registered.keyed(Pinned::remote_key));
    Ok((queues, Welcome { address, regions }))
}
