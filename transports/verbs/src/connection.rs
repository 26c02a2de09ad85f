//! The consumer's end of one pair of ports: builds a link, and builds another when it breaks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvferry_engine::transfer::{Batch, Ends, Location, Shape, Transfer};
use kvferry_engine::transport::{Connection, GrantId, Producer, Read, TransportError, async_trait};
use tokio::sync::{Mutex, oneshot};

use crate::driver::{Driver, stopped, unblocked};
use crate::link::{Fault, Link, LinkHandle};
use crate::pack::Packer;
use crate::pairs::Pair;
use crate::registered::Registered;
use crate::sys::{Access, Depth, Pinned};
use crate::wire::{self, Hello, Join, Memory, Request, Welcome};

/// Enough requests to fill the default window with 8 KiB runs, and as many segments as cards take.
const DEPTH: Depth = Depth { requests: 256, segments: 32 };
/// What one read posts before the next has its turn.
const CHAIN_BYTES: u64 = 256 << 10;

/// What a link joins.
#[derive(Clone, Copy)]
pub(crate) enum Way {
    /// The two caches, by each side's customary port. A producer of version 1 knows no other.
    FirstPorts,
    Chosen {
        ours: u8,
        theirs: u8,
        memory: Memory,
    },
}

impl Way {
    pub fn new(pair: &Pair, memory: Memory) -> Self {
        Self::Chosen { ours: pair.ours.id, theirs: pair.theirs.id, memory }
    }

    fn our_end(self) -> (u8, Memory) {
        match self {
            Self::FirstPorts => (wire::CUSTOMARY_PORT, Memory::Cache),
            Self::Chosen { ours, memory, .. } => (ours, memory),
        }
    }
}

/// Opens connections to one service of a producer.
pub(crate) struct Dialler {
    pub producer: Producer,
    pub target_lens: Vec<u64>,
    source_lens: Vec<u64>,
    driver: Driver,
    /// The numbers of the links that the producer must keep.
    kept: parking_lot::Mutex<BTreeSet<u64>>,
    opened: AtomicU64,
}

impl Dialler {
    pub fn new(driver: Driver, producer: Producer, target_lens: Vec<u64>) -> Arc<Self> {
        let source_lens = producer.regions.iter().map(|region| region.len).collect();
        let (kept, opened) = Default::default();
        Arc::new(Self { producer, target_lens, source_lens, driver, kept, opened })
    }

    pub async fn open(self: &Arc<Self>, way: Way) -> Result<VerbsConnection, TransportError> {
        let number = self.opened.fetch_add(1, Ordering::Relaxed);
        self.kept.lock().insert(number);
        let line = Line { dialler: self.clone(), way, number };
        let (link, port) = line.build().await?;
        Ok(VerbsConnection { line, port, is_rail: false, link: Mutex::new(link) })
    }
}

/// A connection's place at the producer, which each of its links takes over.
struct Line {
    dialler: Arc<Dialler>,
    way: Way,
    number: u64,
}

impl Drop for Line {
    fn drop(&mut self) {
        self.dialler.kept.lock().remove(&self.number);
    }
}

pub(crate) struct VerbsConnection {
    line: Line,
    port: String,
    is_rail: bool,
    link: Mutex<LinkHandle>,
}

impl VerbsConnection {
    /// A rail's link is never rebuilt here, so that its loss is counted and others take its reads.
    pub fn into_rail(self) -> Self {
        Self { is_rail: true, ..self }
    }

    async fn working_link(&self) -> Result<LinkHandle, TransportError> {
        let mut link = self.link.lock().await;
        if let Some(fault) = link.fault() {
            if self.is_rail {
                return Err(TransportError::Failed(format!("{}: {fault}", self.port)));
            }
            let producer = self.line.dialler.producer.host;
            tracing::warn!(%producer, %fault, "rebuilding the queue pairs");
            (*link, _) = self.line.build().await.map_err(|error| {
                TransportError::Failed(format!("{fault}; on new queue pairs: {error}"))
            })?;
        }
        Ok(link.clone())
    }
}

#[async_trait]
impl Connection for VerbsConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let Dialler { source_lens, target_lens, .. } = &*self.line.dialler;
        let in_bounds = read.transfer().check_bounds(source_lens, target_lens).await;
        in_bounds.map_err(TransportError::failed)?;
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
                return Err(TransportError::Failed(format!("{}: {fault}", self.port)));
            }
        }
    }

    fn path(&self) -> Option<String> {
        (!self.is_rail).then(|| self.port.clone())
    }
}

impl Line {
    /// Relays the handshake between the producer and a new task, and tries the link with one byte.
    /// Also gives the local port's name.
    async fn build(&self) -> Result<(LinkHandle, String), TransportError> {
        let (port, memory) = self.way.our_end();
        let (source_lens, targets) = match memory {
            Memory::Cache => (&self.dialler.source_lens[..], self.dialler.target_lens.len()),
            Memory::Beacon => (&[Memory::BEACON_BYTES][..], 1),
        };
        let (hello_sender, hello) = oneshot::channel();
        let (welcome_sender, welcome) = oneshot::channel();
        let (ready_sender, ready) = oneshot::channel();
        self.dialler.driver.spawn(move |registered| async move {
            let name = registered.ports[registered.index(port)].port.to_string();
            match join(registered, port, memory, hello_sender, welcome).await {
                Ok((link, handle)) => {
                    let _ = ready_sender.send(Ok((handle, name)));
                    link.run().await;
                }
                Err(error) => drop(ready_sender.send(Err(error))),
            }
        });
        // If there is no hello, `ready` says why.
        if let Ok(hello) = hello.await {
            let queue_pairs = hello.address.queue_pairs.len();
            let welcome = self.greet(hello).await?;
            welcome.check(queue_pairs, source_lens)?;
            let _ = welcome_sender.send(welcome);
        }
        let (link, port) = ready.await.map_err(|_| stopped())??;
        let (probe, _fence) = Read::new(GrantId(0), probe(source_lens, targets));
        link.read(probe).await.map_err(|fault| {
            TransportError::Failed(format!(
                "{port}: the first read failed: {fault}; check `device` and `gid_index` on both sides"
            ))
        })?;
        Ok((link, port))
    }

    async fn greet(&self, hello: Hello) -> Result<Welcome, TransportError> {
        let producer = &self.dialler.producer;
        let Way::Chosen { theirs: port, memory, .. } = self.way else {
            return wire::call(producer, &hello).await;
        };
        let kept = self.dialler.kept.lock().iter().copied().collect();
        let join = Join { port, memory, link: self.number, kept, hello };
        wire::call(producer, &Request::Join(join)).await
    }
}

/// Reads the producer's first byte into the sink, which follows this side's regions.
fn probe(source_lens: &[u64], targets: usize) -> Transfer {
    let start = |region: usize| Location { region: region as u32, offset: 0 };
    let target = start(targets);
    let source = source_lens.iter().position(|&len| len > 0);
    let bases = source.map(|source| Ends { source: start(source), target }).into_iter().collect();
    let batch = Batch { bases, pages: vec![Ends::default()], shape: Shape::contiguous(1) };
    Transfer { batches: vec![batch] }
}

async fn join(
    registered: Arc<Registered>,
    port: u8,
    memory: Memory,
    hello: oneshot::Sender<Hello>,
    welcome: oneshot::Receiver<Welcome>,
) -> Result<(Link, LinkHandle), TransportError> {
    let (card, port, queues) = unblocked(move || {
        let card = registered.card(port, memory)?;
        let port = card.current_port()?;
        let queues = match memory {
            Memory::Cache => card.create_queues(card.setup.options.queue_pairs, DEPTH),
            Memory::Beacon => card.create_queues(1, Depth::UNUSED),
        }?;
        Ok((card, port, queues))
    })
    .await?;
    let first_packet = fastrand::u32(..wire::NUMBERS);
    let _ = hello.send(Hello { address: card.address(&port, &queues), first_packet });
    let Welcome { address, regions } = welcome.await.map_err(|_| stopped())?;

    let (local, max_message_bytes) = (card.clone(), u64::from(port.info.max_message_bytes).max(1));
    let queues = unblocked(move || {
        local.join(&port, &queues, &address, first_packet, Access::Private).map(|()| queues)
    })
    .await?;

    let (options, sink) = (&card.setup.options, card.sink());
    let packer = Packer {
        sources: regions,
        targets: [card.keyed(Pinned::local_key), vec![sink]].concat(),
        sink,
        max_gap_bytes: options.max_gap.0,
        max_segments: queues.depth().segments,
        max_chain_bytes: CHAIN_BYTES.min(options.window.0 / 2).min(max_message_bytes),
    };
    Link::new(queues, packer, options.window.0, card.gpu.clone())
        .map_err(|cause| TransportError::Failed(format!("cannot watch for completions: {cause}")))
}
