//! The threads that copy between a rank's cache and its slabs.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use kvferry_engine::memory::{self, Cache, DeviceEvent, Region};
use kvferry_engine::plan::Packing;
use kvferry_engine::{Error, ErrorKind};
use parking_lot::Mutex;

use super::{Move, SaveId};
use crate::RequestId;

/// A registered cache, and how each of its groups' blocks pack into slots.
pub(super) struct Packed {
    pub cache: Cache,
    pub packings: Vec<Packing>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Task {
    Load(RequestId),
    Save(SaveId),
}

/// Each has a thread, so that a load does not queue behind saves that wait for a forward pass, nor
/// a fence behind saves that nobody waits for.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Loads,
    FleetingSaves,
    Saves,
}

pub(super) struct Job {
    pub task: Task,
    pub packed: Arc<Packed>,
    pub moves: Vec<Move>,
    pub slab_bytes: u64,
    pub after: Option<Arc<dyn DeviceEvent>>,
}

/// A task that no longer touches the cache, with the bytes that it copied.
pub(super) type Done = (Task, Result<u64, Error>);

/// Its queues need no limit of their own: a job is of blocks that the host or the budget has lent.
pub(super) struct Copier {
    lanes: Vec<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
    done: Receiver<Done>,
}

impl Copier {
    pub fn start() -> Result<Self, Error> {
        let (report, done) = channel();
        let slabs = Arc::new(Slabs::default());
        let mut copier = Self { lanes: Vec::new(), threads: Vec::new(), done };
        for name in ["kvferry-load", "kvferry-fleeting", "kvferry-save"] {
            let (lane, jobs) = channel::<Job>();
            let (report, slabs) = (report.clone(), slabs.clone());
            let work =
                move || drop(jobs.into_iter().try_for_each(|job| report.send(job.run(&slabs))));
            let thread = thread::Builder::new().name(name.into()).spawn(work).map_err(|cause| {
                Error::new(ErrorKind::Overloaded, format!("cannot start a thread: {cause}"))
            })?;
            copier.lanes.push(lane);
            copier.threads.push(thread);
        }
        Ok(copier)
    }

    pub fn submit(&self, lane: Lane, job: Job) {
        self.lanes[lane as usize].send(job).expect("a lane's thread catches every panic");
    }

    pub fn poll(&self) -> Option<Done> {
        self.done.try_recv().ok()
    }

    /// The next job to end, of which there must be one.
    pub fn wait(&self) -> Done {
        self.done.recv().expect("a lane's thread catches every panic")
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.lanes.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Job {
    /// Lets go of the cache before the result can be seen.
    fn run(self, slabs: &Slabs) -> Done {
        let panicked = |_| Err(Error::new(ErrorKind::Device, "the device's driver panicked"));
        let result = catch_unwind(AssertUnwindSafe(|| self.copy(slabs))).unwrap_or_else(panicked);
        (self.task, result)
    }

    fn copy(&self, slabs: &Slabs) -> Result<u64, Error> {
        if let Some(event) = &self.after {
            event.wait()?;
        }
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for Move { group, block, slot } in &self.moves {
            batches.entry((*group, slot.slab)).or_default().push((*block, slot.offset));
        }
        let (Packed { cache, packings }, mut bytes) = (&*self.packed, 0);
        for ((group, slab), pairs) in batches {
            let packing = packings.get(group).ok_or_else(crate::step::foreign_message)?;
            if packing.slot_bytes() == 0 {
                continue;
            }
            match self.task {
                Task::Load(_) => {
                    memory::copy(&packing.load(&pairs)?, &[slabs.get(slab)?], cache.regions())?;
                }
                Task::Save(_) => {
                    let slab = slabs.get_or_allocate(slab, self.slab_bytes, cache)?;
                    memory::copy(&packing.store(&pairs)?, cache.regions(), &[slab])?;
                }
            }
            bytes += packing.slot_bytes() * pairs.len() as u64;
        }
        Ok(bytes)
    }
}

/// The store's memory, by slab number. It outlives a cache's registration.
#[derive(Default)]
struct Slabs(Mutex<HashMap<u32, Region>>);

impl Slabs {
    fn get(&self, slab: u32) -> Result<Region, Error> {
        let missing = || Error::invalid(format!("slab {slab} was never written on this rank"));
        self.0.lock().get(&slab).cloned().ok_or_else(missing)
    }

    fn get_or_allocate(&self, slab: u32, bytes: u64, cache: &Cache) -> Result<Region, Error> {
        if let Some(region) = self.0.lock().get(&slab) {
            return Ok(region.clone());
        }
        // Pinning is slow, and loads need the lock meanwhile. If two lanes race, one region wins.
        let region = match cache.regions().iter().find_map(Region::device) {
            Some(device) => device.allocate_pinned(bytes),
            None => Region::allocate(bytes),
        }?;
        Ok(self.0.lock().entry(slab).or_insert(region).clone())
    }
}
