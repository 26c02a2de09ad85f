//! The consumer's end: builds a link to the producer, and builds another when it breaks.

use std::sync::Arc;

use kvferry_engine::transfer::{Batch, Ends, Location, Shape, Transfer};
use kvferry_engine::transport::{Connection, GrantId, Producer, Read, TransportError, async_trait};
use tokio::sync::{Mutex, oneshot};

use crate::driver::{Driver, stopped, unblocked};
use crate::endpoint::Registered;
use crate::link::{Fault, Link, LinkHandle};
use crate::pack::Packer;
use crate::sys::{Access, Depth, Pinned};
use crate::wire::{self, Hello, Welcome};

/// Enough requests to fill the default window with 8 KiB runs, and as many segments as cards take.
const DEPTH: Depth = Depth { requests: 256, segments: 32 };
/// What one read posts before the next has its turn.
const CHAIN_BYTES: u64 = 256 << 10;

pub(crate) struct VerbsConnection {
    driver: Driver,
    producer: Producer,
    source_lens: Vec<u64>,
    local: Local,
    link: Mutex<LinkHandle>,
}

/// What a connection knows of its own side.
struct Local {
    port: String,
    region_lens: Vec<u64>,
}

impl VerbsConnection {
    pub async fn open(driver: Driver, producer: Producer) -> Result<Self, TransportError> {
        let source_lens: Vec<_> = producer.regions.iter().map(|region| region.len).collect();
        let (link, local) = build(&driver, &producer, &source_lens).await?;
        Ok(Self { driver, producer, source_lens, local, link: Mutex::new(link) })
    }

    async fn working_link(&self) -> Result<LinkHandle, TransportError> {
        let mut link = self.link.lock().await;
        if let Some(fault) = link.fault() {
            tracing::warn!(producer = %self.producer.host, %fault, "rebuilding the queue pairs");
            (*link, _) =
                build(&self.driver, &self.producer, &self.source_lens).await.map_err(|error| {
                    TransportError::Failed(format!("{fault}; on new queue pairs: {error}"))
                })?;
        }
        Ok(link.clone())
    }
}

#[async_trait]
impl Connection for VerbsConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        read.transfer()
            .check_bounds(&self.source_lens, &self.local.region_lens)
            .await
            .map_err(|error| TransportError::Failed(error.to_string()))?;
        let mut second_chance = true;
        loop {
            let Err(fault) = self.working_link().await?.read(read.clone()).await else {
                return Ok(());
            };
            let again = match fault {
                Fault::Fenced => true,
                Fault::Lost(_) => std::mem::take(&mut second_chance),
                Fault::Refused(_) | Fault::Cancelled => false,
            };
            if !again {
                return Err(TransportError::Failed(format!("{}: {fault}", self.local.port)));
            }
        }
    }

    fn path(&self) -> Option<String> {
        Some(self.local.port.clone())
    }
}

/// Relays the handshake between the producer and a new task, and tries the link with one byte.
async fn build(
    driver: &Driver,
    producer: &Producer,
    source_lens: &[u64],
) -> Result<(LinkHandle, Local), TransportError> {
    let (hello_sender, hello) = oneshot::channel();
    let (welcome_sender, welcome) = oneshot::channel();
    let (ready_sender, ready) = oneshot::channel();
    driver.spawn(|registered| async move {
        let port = registered.port.to_string();
        let local = Local { port, region_lens: registered.region_lens.clone() };
        match join(registered, hello_sender, welcome).await {
            Ok((link, handle)) => {
                let _ = ready_sender.send(Ok((handle, local)));
                link.run().await;
            }
            Err(error) => drop(ready_sender.send(Err(error))),
        }
    });
    // If there is no hello, `ready` says why.
    if let Ok(hello) = hello.await {
        let welcome: Welcome = wire::decode(&producer.service.call(wire::encode(&hello)?).await?)?;
        welcome.check(hello.address.queue_pairs.len(), source_lens)?;
        let _ = welcome_sender.send(welcome);
    }
    let (link, local) = ready.await.map_err(|_| stopped())??;
    let (probe, _fence) = Read::new(GrantId(0), probe(source_lens, &local));
    link.read(probe).await.map_err(|fault| {
        TransportError::Failed(format!(
            "{}: the first read failed: {fault}; check `device` and `gid_index` on both sides",
            local.port
        ))
    })?;
    Ok((link, local))
}

/// Reads the producer's first byte into the sink, which follows the regions among the targets.
fn probe(source_lens: &[u64], local: &Local) -> Transfer {
    let start = |region: usize| Location { region: region as u32, offset: 0 };
    let target = start(local.region_lens.len());
    let source = source_lens.iter().position(|&len| len > 0);
    let bases = source.map(|source| Ends { source: start(source), target }).into_iter().collect();
    let batch = Batch { bases, pages: vec![Ends::default()], shape: Shape::contiguous(1) };
    Transfer { batches: vec![batch] }
}

async fn join(
    registered: Arc<Registered>,
    hello: oneshot::Sender<Hello>,
    welcome: oneshot::Receiver<Welcome>,
) -> Result<(Link, LinkHandle), TransportError> {
    let local = registered.clone();
    let queues = unblocked(move || local.create_queues(local.options.queue_pairs, DEPTH)).await?;
    let first_packet = fastrand::u32(..wire::NUMBERS);
    let _ = hello.send(Hello { address: registered.address(&queues), first_packet });
    let Welcome { address, regions } = welcome.await.map_err(|_| stopped())?;

    let local = registered.clone();
    let queues = unblocked(move || {
        local.join(&queues, &address, first_packet, Access::Private).map(|()| queues)
    })
    .await?;

    let (options, sink) = (&registered.options, registered.sink());
    let max_message_bytes = u64::from(registered.port.info.max_message_bytes).max(1);
    let packer = Packer {
        sources: regions,
        targets: [registered.keyed(Pinned::local_key), vec![sink]].concat(),
        sink,
        max_gap_bytes: options.max_gap.0,
        max_segments: queues.depth().segments,
        max_chain_bytes: CHAIN_BYTES.min(options.window.0 / 2).min(max_message_bytes),
    };
    Link::new(queues, packer, options.window.0, registered.gpu.clone())
        .map_err(|cause| TransportError::Failed(format!("cannot watch for completions: {cause}")))
}
