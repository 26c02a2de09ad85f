//! The consumer's end: takes each chunk through its steps.

use std::pin::pin;
use std::slice::from_ref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::packing::{End, between_slots, packed};
use super::pool::Slot;
use super::protocol::{Peer, Request, Terms, malformed};
use super::stage::Stage;
use crate::config::limits::SHORTEST_PING_INTERVAL;
use crate::config::staging::WINDOW_CHUNKS;
use crate::memory;
use crate::transfer::{ChunkSize, Chunks, Ends, Transfer};
use crate::transport::{Connection, GrantId, Read, TransportError, async_trait};

/// Times that a chunk is gathered before the connection counts as too slow for the producer.
const ATTEMPTS: usize = 3;
/// The control threads encode and decode a chunk's pages, and a cancel waits for a copy of its runs.
/// Pieces of 256 bytes still fill a slot of the default size.
pub(super) const CHUNK_PAGES: u64 = 8 << 10;
const CHUNK_RUNS: u64 = 64 << 10;

/// A place in the connection's window, kept until the chunk has left both ends' slots.
type Turn = Arc<OwnedSemaphorePermit>;

pub(super) struct StagedConnection {
    inner: Arc<dyn Connection>,
    /// The producer's slots, if it stages.
    remote: Option<(Peer, Terms)>,
    /// This end's, likewise.
    local: Option<Arc<Stage>>,
    serves_under_grant: bool,
    chunk_bytes: u64,
    /// Shared by all reads, first come, first served, so a short one is not left behind a long one.
    window: Arc<Semaphore>,
    loans: AtomicU64,
    /// Cloned into each of this end's slots that the connection has.
    slots_held: Arc<()>,
}

struct LocalSlot {
    slot: Slot,
    _held: Arc<()>,
}

enum Attempt {
    Landed,
    /// The producer took its slot back, so the bytes that were read may be another's.
    Reclaimed,
}

impl StagedConnection {
    /// `inner` itself, if neither end stages.
    pub fn over(
        inner: Arc<dyn Connection>,
        remote: Option<(Peer, Terms)>,
        local: Option<Arc<Stage>>,
        serves_under_grant: bool,
    ) -> Arc<dyn Connection> {
        let ends = [remote.as_ref().map(|(_, terms)| *terms), local.as_deref().map(Stage::terms)];
        let ends = ends.iter().flatten();
        let Some(chunk_bytes) = ends.clone().map(|terms| terms.slot_bytes).min() else {
            return inner;
        };
        let window = ends.map(|terms| terms.window_chunks).fold(WINDOW_CHUNKS, usize::min);
        Arc::new(Self {
            inner,
            remote,
            local,
            serves_under_grant,
            chunk_bytes,
            window: Arc::new(Semaphore::new(window)),
            loans: AtomicU64::new(0),
            slots_held: Arc::default(),
        })
    }

    async fn read_chunk(&self, read: &Read, chunk: Transfer) -> Result<(), TransportError> {
        for _ in 0..ATTEMPTS {
            if let Attempt::Landed = self.attempt(read, &chunk).await? {
                read.advance(chunk.bytes());
                return Ok(());
            }
        }
        Err(TransportError::Failed(format!(
            "the producer took its staging slot back {ATTEMPTS} times before it had been read; \
             raise its `staging.reclaim_after` or `staging.slots`"
        )))
    }

    async fn attempt(&self, read: &Read, chunk: &Transfer) -> Result<Attempt, TransportError> {
        let turn = self.window.clone().acquire_owned().await;
        let turn = Arc::new(turn.expect("the semaphore is never closed"));
        let loan = match &self.remote {
            Some((peer, terms)) => Some(self.gather(peer, terms, read, chunk, &turn).await?),
            None => None,
        };
        // Only now, so that a producer that does not answer holds none of this end's slots.
        let slot = match &self.local {
            Some(stage) => Some(Arc::new(self.local_slot(stage, read).await)),
            None => None,
        };

        let wire = match (&loan, slot.as_deref()) {
            (Some(loan), Some(LocalSlot { slot, .. })) => {
                between_slots(Ends { source: loan.offset, target: slot.offset }, chunk.bytes())
            }
            (Some(loan), None) => packed(chunk, End::Source, loan.offset),
            (None, Some(LocalSlot { slot, .. })) => packed(chunk, End::Target, slot.offset),
            (None, None) => chunk.clone(),
        };
        let grant = loan.as_ref().map_or(read.grant(), |loan| loan.id);
        let target = slot.clone().map_or_else(|| Target::Cache(read.clone()), Target::Slot);
        let (wire, mut fence) = Read::guarded(grant, Arc::new(wire), Arc::default(), target);
        let outcome = self.inner.read(wire).await;
        if matches!(outcome, Ok(()) | Err(TransportError::GrantEnded)) {
            fence.wait().await;
        }
        let lasted = match (outcome, loan) {
            (Err(TransportError::GrantEnded), Some(_)) => false,
            (Ok(()), Some(loan)) if !self.serves_under_grant => loan.confirm().await?,
            (outcome, _) => outcome.map(|()| true)?,
        };
        if !lasted {
            return Ok(Attempt::Reclaimed);
        }

        if let Some((stage, slot)) = self.local.as_ref().zip(slot) {
            scatter(stage, slot, chunk, read.clone()).await?;
        }
        Ok(Attempt::Landed)
    }

    async fn gather(
        &self,
        peer: &Peer,
        terms: &Terms,
        read: &Read,
        chunk: &Transfer,
        turn: &Turn,
    ) -> Result<Loan, TransportError> {
        let id = GrantId(self.loans.fetch_add(1, Ordering::Relaxed));
        let mut loan = Loan { id, offset: 0, unfreed: Some((peer.clone(), turn.clone())) };
        let request = Request::Gather { loan: id, grant: read.grant(), chunk: chunk.clone() };
        loan.offset = peer.ask(request).await?;
        match loan.offset.checked_add(chunk.bytes()) {
            Some(end) if end <= terms.memory.len => Ok(loan),
            _ => Err(malformed("a slot lies outside the producer's staging memory")),
        }
    }

    /// Waiting for slots that other connections have is no stall of this one. But once it has a
    /// slot itself, only real bytes count, or stuck connections would wait for each other unseen.
    async fn local_slot(&self, stage: &Stage, read: &Read) -> LocalSlot {
        let mut slot = pin!(stage.incoming.take());
        loop {
            match timeout(SHORTEST_PING_INTERVAL, &mut slot).await {
                Ok(slot) => return LocalSlot { slot, _held: self.slots_held.clone() },
                Err(_) if Arc::strong_count(&self.slots_held) == 1 => read.advance(1),
                Err(_) => {}
            }
        }
    }
}

async fn scatter(
    stage: &Arc<Stage>,
    slot: Arc<LocalSlot>,
    chunk: &Transfer,
    read: Read,
) -> Result<(), TransportError> {
    let (transfer, owned) = (packed(chunk, End::Source, slot.slot.offset), stage.clone());
    let scatter = move || {
        let _kept_while_the_device_copies = (slot, read);
        memory::copy(&transfer, from_ref(&owned.memory), &owned.cache).map_err(|error| {
            TransportError::Failed(format!("staged bytes cannot be copied to the cache: {error}"))
        })
    };
    stage.copier.run(scatter).await
}

#[async_trait]
impl Connection for StagedConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let size = ChunkSize { bytes: self.chunk_bytes, runs: CHUNK_RUNS, pages: CHUNK_PAGES };
        stream::iter(Chunks::new(read.clone(), Read::transfer, size))
            .map(Ok)
            .try_for_each_concurrent(WINDOW_CHUNKS, |chunk| self.read_chunk(&read, chunk))
            .await
    }

    fn path(&self) -> Option<String> {
        let staged = match (&self.remote, &self.local) {
            (Some(_), Some(_)) => "staged at both ends",
            (Some(_), None) => "staged at the producer",
            (None, _) => "staged at the consumer",
        };
        Some(self.inner.path().map_or_else(|| staged.into(), |path| format!("{path}, {staged}")))
    }
}

/// A slot of the producer's. Dropping it frees the slot in the background.
struct Loan {
    id: GrantId,
    offset: u64,
    unfreed: Option<(Peer, Turn)>,
}

impl Loan {
    /// Frees the slot, and says whether it was this chunk's all along.
    async fn confirm(mut self) -> Result<bool, TransportError> {
        let Some((peer, _)) = &self.unfreed else { return Ok(false) };
        let lasted = peer.ask(Request::Free { loan: self.id }).await;
        self.unfreed = None;
        lasted
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (Some((peer, turn)), loan) = (self.unfreed.take(), self.id) {
            in_background(async move {
                // If the link is gone, so are the producer's service and its loans.
                let _ = peer.ask::<bool>(Request::Free { loan }).await;
                drop(turn);
            });
        }
    }
}

/// What the transport writes, kept until it has stopped. A slot can be abandoned to it, and then
/// the pull need not wait.
#[expect(dead_code, reason = "held, not read")]
enum Target {
    Slot(Arc<LocalSlot>),
    Cache(Read),
}

/// Outside a runtime the engine has stopped, and nobody is left to wait for the task.
fn in_background(task: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(task);
    }
}
