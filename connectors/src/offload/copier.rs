//! The threads that copy between a rank's cache and its arena.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use kvferry_engine::memory::{self, Cache, DeviceEvent};
use kvferry_engine::plan::Packing;
use kvferry_engine::transfer::Transfer;
use kvferry_engine::{Error, ErrorKind};

use super::arena::Arena;
use super::step::{Move, SaveId};
use crate::RequestId;

/// A registered cache, how each of its groups' blocks pack into slots, and where those are.
pub(super) struct Packed {
    pub cache: Cache,
    pub packings: Vec<Packing>,
    pub arena: Arc<Arena>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Task {
    Load(RequestId),
    /// All that one step gives a queue, so that many small saves make one copy.
    Saves(Vec<SaveId>),
}

/// Each has a thread, so that a load does not queue behind saves that wait for a forward pass, nor
/// a barrier behind saves that nobody waits for.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    Loads,
    FleetingSaves,
    Saves,
}

pub(super) struct Job {
    pub task: Task,
    pub packed: Arc<Packed>,
    pub moves: Vec<Move>,
    pub after: Option<Arc<dyn DeviceEvent>>,
}

/// A task that no longer touches the cache, with the bytes that it copied.
pub(super) type Done = (Task, Result<u64, Error>);

/// Its queues need no limit of their own: a job is of blocks that the host or the budget has lent.
pub(super) struct Copier {
    queues: Vec<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
    done: Receiver<Done>,
}

impl Copier {
    pub fn start() -> Result<Self, Error> {
        let (report, done) = channel();
        let mut copier = Self { queues: Vec::new(), threads: Vec::new(), done };
        for name in ["kvferry-load", "kvferry-fleeting", "kvferry-save"] {
            let (queue, jobs) = channel::<Job>();
            let report = report.clone();
            let work = move || drop(jobs.into_iter().try_for_each(|job| report.send(job.run())));
            let thread = thread::Builder::new().name(name.into()).spawn(work).map_err(|cause| {
                Error::new(ErrorKind::Overloaded, format!("cannot start a thread: {cause}"))
            })?;
            copier.queues.push(queue);
            copier.threads.push(thread);
        }
        Ok(copier)
    }

    pub fn submit(&self, queue: Queue, job: Job) {
        self.queues[queue as usize].send(job).expect("a queue's thread catches every panic");
    }

    pub fn poll(&self) -> Option<Done> {
        self.done.try_recv().ok()
    }

    /// The next job to end, of which there must be one.
    pub fn wait(&self) -> Done {
        self.done.recv().expect("a queue's thread catches every panic")
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.queues.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Job {
    /// Lets go of the cache before the result can be seen.
    pub fn run(self) -> Done {
        let panicked = |_| Err(Error::new(ErrorKind::Device, "the device's driver panicked"));
        let result = catch_unwind(AssertUnwindSafe(|| self.copy())).unwrap_or_else(panicked);
        (self.task, result)
    }

    fn copy(&self) -> Result<u64, Error> {
        let (Packed { cache, packings, arena }, mut bytes) = (&*self.packed, 0);
        let mut pairs = BTreeMap::<_, Vec<_>>::new();
        for &Move { group, block, slot } in &self.moves {
            pairs.entry(group).or_default().push((block, slot.0));
        }
        let mut transfer = Transfer::default();
        for (group, pairs) in pairs {
            let packing = packings.get(group).ok_or_else(crate::step::foreign_message)?;
            let Transfer { batches } = match self.task {
                Task::Load(_) => packing.load(&pairs),
                Task::Saves(_) => packing.store(&pairs),
            }?;
            transfer.batches.extend(batches);
            bytes += packing.slot_bytes() * pairs.len() as u64;
        }

        if let Some(event) = &self.after {
            event.wait()?;
        }
        match self.task {
            _ if bytes == 0 => {}
            Task::Load(_) => memory::copy(&transfer, &[arena.source()?.clone()], cache.regions())?,
            Task::Saves(_) => memory::copy(&transfer, cache.regions(), &[arena.target().clone()])?,
        }
        Ok(bytes)
    }
}
