//! The threads that copy. Reads take turns, a piece each, so a short one overtakes a long one.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use kvferry_engine::transfer::Transfer;
use kvferry_engine::transport::{Read, TransportError, Workers};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::local::Stores;
use crate::peer::Peer;
use crate::remote::Gather;

/// One turn: some tens of microseconds, which is also how long a cancel takes.
const PIECE_BYTES: u64 = 256 << 10;
/// The control thread cuts a read only this fine, and leaves the rest to the pool's threads.
const FIRST_CUT: u64 = 32;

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
    /// Pieces of a read, last first.
    Copy(Arc<Job>, Vec<Transfer>),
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
    fn next(&self) -> Option<Task> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.tasks.is_empty() && !state.is_stopping);
        match state.tasks.pop_front()? {
            Task::Copy(job, mut pieces) if job.is_wanted() => {
                // Cutting costs under a thousandth of copying, so it can be done under the lock.
                if let Some(long) = pieces.pop_if(|piece| piece.bytes() > PIECE_BYTES) {
                    pieces.extend(long.chunks(PIECE_BYTES).into_iter().rev());
                }
                let piece = pieces.pop().into_iter().collect();
                if !pieces.is_empty() {
                    state.tasks.push_back(Task::Copy(job.clone(), pieces));
                }
                Some(Task::Copy(job, piece))
            }
            Task::Copy(job, _) => Some(Task::Copy(job, Vec::new())),
            close => Some(close),
        }
    }

    fn work(&self, gather: &mut Gather) {
        while let Some(task) = self.next() {
            match task {
                Task::Copy(job, pieces) => pieces.into_iter().for_each(|p| job.copy(p, gather)),
                Task::Close(peer) => drop(peer),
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
        let threads = bytes.div_ceil(PIECE_BYTES).clamp(1, self.size as u64);
        // As many pieces for each thread, so that none finishes a short read alone.
        let count = bytes.div_ceil(PIECE_BYTES).clamp(1, FIRST_CUT).next_multiple_of(threads);
        let mut pieces = read.transfer().chunks(bytes.div_ceil(count).max(1));
        pieces.reverse();
        let (sender, verdict) = oneshot::channel();
        let outcome = Outcome {
            missing_bytes: bytes.into(),
            has_failed: false.into(),
            error: Mutex::default(),
            verdict: Some(sender),
        };
        let job = Arc::new(Job { read, peer, stores: Stores::for_read_of(bytes), outcome });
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
