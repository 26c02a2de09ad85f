//! The threads that copy. Reads take turns, a piece each, so a short one overtakes a long one.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use kvferry_engine::transfer::{ChunkSize, Chunks, Transfer};
use kvferry_engine::transport::{Read, TransportError, Workers};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::local::Stores;
use crate::peer::Peer;
use crate::remote::Gather;

/// One turn, which is also how long a cancel takes. The kernel pins each page of a transfer by
/// itself, so a few hundred tiny ones take as long as the bytes do.
const PIECE: ChunkSize = ChunkSize { bytes: 256 << 10, runs: 4096, pages: 256 };
/// A read of up to this many pieces is cut so that each thread gets as many.
const EVEN_PIECES: u64 = 32;

type Verdict = Result<(), TransportError>;

/// One read. It succeeds when the last thread lets go of it and no byte is missing.
struct Job {
    read: Read,
    peer: Arc<Peer>,
    stores: Stores,
    /// Dropped last, so that the fence is already free when the verdict arrives.
    outcome: Outcome,
}

struct Outcome {
    missing_bytes: AtomicU64,
    has_failed: AtomicBool,
    error: Mutex<Option<TransportError>>,
    verdict: Option<oneshot::Sender<Verdict>>,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        let verdict = match (self.error.get_mut().take(), *self.missing_bytes.get_mut()) {
            (Some(error), _) => Err(error),
            (None, 0) => Ok(()),
            (None, _) => Err(TransportError::failed("the read was interrupted")),
        };
        let _ = self.verdict.take().map(|sender| sender.send(verdict));
    }
}

impl Job {
    fn is_wanted(&self) -> bool {
        let is_awaited = self.outcome.verdict.as_ref().is_some_and(|sender| !sender.is_closed());
        is_awaited && !self.outcome.has_failed.load(Ordering::Relaxed)
    }

    fn conclude(&self) -> Verdict {
        if self.peer.shows(self.read.grant()) {
            self.read.confirm();
        }
        self.peer.check_alive()
    }

    fn copy(&self, piece: Transfer, gather: &mut Gather) {
        let bytes = piece.bytes();
        let copied = self.peer.copy(piece, self.stores, gather).and_then(|()| {
            self.read.advance(bytes);
            let is_last = self.outcome.missing_bytes.fetch_sub(bytes, Ordering::AcqRel) == bytes;
            if is_last { self.conclude() } else { Ok(()) }
        });
        if let Err(error) = copied {
            self.outcome.error.lock().get_or_insert(error);
            self.outcome.has_failed.store(true, Ordering::Relaxed);
        }
    }
}

enum Task {
    Copy(Arc<Job>, Chunks<Arc<Job>>),
    Close(Arc<Peer>),
}

/// What a thread does outside the lock.
enum Turn {
    /// With no piece, it only lets go of a read that is no longer wanted.
    Copy(Arc<Job>, Option<Transfer>),
    Close(Arc<Peer>),
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    is_stopping: bool,
}

impl Queue {
    fn push(&self, task: Task, threads: usize) {
        let mut state = self.state.lock();
        if !state.is_stopping {
            state.tasks.push_back(task);
            drop(state);
            (0..threads).take_while(|_| self.changed.notify_one()).count();
        }
    }

    /// The next task; of a read that is still wanted, one piece.
    fn next(&self) -> Option<Turn> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.tasks.is_empty() && !state.is_stopping);
        match state.tasks.pop_front()? {
            Task::Copy(job, mut pieces) if job.is_wanted() => {
                // Cutting costs far less than copying, so it can be done under the lock.
                let piece = pieces.next();
                if !pieces.is_done() {
                    state.tasks.push_back(Task::Copy(job.clone(), pieces));
                }
                Some(Turn::Copy(job, piece))
            }
            Task::Copy(job, _) => Some(Turn::Copy(job, None)),
            Task::Close(peer) => Some(Turn::Close(peer)),
        }
    }

    fn work(&self, gather: &mut Gather) {
        while let Some(turn) = self.next() {
            match turn {
                Turn::Copy(job, Some(piece)) => job.copy(piece, gather),
                Turn::Copy(job, None) => drop(job),
                Turn::Close(peer) => drop(peer),
            }
        }
    }
}

pub(crate) struct Pool {
    workers: Workers,
    size: usize,
    queue: Arc<Queue>,
    /// Each resolves when its thread has ended.
    threads: Mutex<Vec<oneshot::Receiver<()>>>,
}

impl Pool {
    pub fn new(workers: Workers, size: usize) -> Self {
        Self { workers, size, queue: Arc::default(), threads: Mutex::default() }
    }

    /// Starts the threads that are not yet running.
    pub fn start(&self) -> io::Result<()> {
        let mut threads = self.threads.lock();
        for index in threads.len()..self.size {
            let (alive, ended) = oneshot::channel::<()>();
            let (queue, mut gather) = (self.queue.clone(), Gather::default());
            self.workers.spawn(&format!("shm-{index}"), move || {
                let _owned_by_the_thread = &alive;
                queue.work(&mut gather);
            })?;
            threads.push(ended);
        }
        Ok(())
    }

    /// Copies `read`, whose bounds were checked. Dropping the future stops the copy.
    pub async fn copy(&self, peer: Arc<Peer>, read: Read) -> Verdict {
        let bytes = read.transfer().bytes();
        let count = PIECE.fewest_chunks(read.transfer()).max(1);
        let threads = count.min(self.size as u64);
        let mut size = PIECE;
        if count <= EVEN_PIECES {
            size.bytes = bytes.div_ceil(count.next_multiple_of(threads));
        }
        let (sender, verdict) = oneshot::channel();
        let outcome = Outcome {
            missing_bytes: bytes.into(),
            has_failed: false.into(),
            error: Mutex::default(),
            verdict: Some(sender),
        };
        let job = Arc::new(Job { read, peer, stores: Stores::for_read_of(bytes), outcome });
        let pieces = Chunks::new(job.clone(), |job| job.read.transfer(), size);
        self.queue.push(Task::Copy(job, pieces), threads as usize);
        verdict.await.map_err(TransportError::failed)?
    }

    /// Drops `peer` on one of the threads: unmapping gigabytes takes too long for the caller's.
    pub fn close(&self, peer: Arc<Peer>) {
        self.queue.push(Task::Close(peer), 1);
    }

    pub async fn stop(&self) {
        self.tell_to_stop();
        let threads = std::mem::take(&mut *self.threads.lock());
        for ended in threads {
            let _ = ended.await;
        }
    }

    fn tell_to_stop(&self) {
        self.queue.state.lock().is_stopping = true;
        self.queue.changed.notify_all();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.tell_to_stop();
    }
}
