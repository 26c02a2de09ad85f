//! One rank's side: hands the planned copies to its threads, and tells what became of them.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use kvferry_engine::config::ByteSize;
use kvferry_engine::memory::{Cache, DeviceEvent};
use kvferry_engine::plan::Packing;
use kvferry_engine::{Error, ErrorKind};

use super::copier::{Copier, Done, Job, Lane, Packed, Task};
use super::{Move, Report, Save, SaveId, Step};
use crate::stats::{Meter, metric};
use crate::{Completion, Instance, Message, Outcome, Output, RequestId, Stat, WorkerSide};

pub(super) struct OffloadWorker {
    instance: Instance,
    rank: u32,
    budget_bytes: u64,
    packed: Option<Arc<Packed>>,
    /// The model and bytes per block of the first cache, which is what the slots hold.
    geometry: Option<(String, Vec<u64>)>,
    slab_bytes: u64,
    copier: Copier,
    running_jobs: usize,
    unstarted_loads: Vec<(RequestId, Result<Vec<Move>, Error>)>,
    unstarted_saves: Vec<Save>,
    /// Saves that have not ended, started or not.
    saves: HashMap<SaveId, RequestId>,
    /// How many of those each request has.
    save_counts: HashMap<RequestId, usize>,
    /// Finished requests that complete with their last save.
    held: Vec<RequestId>,
    ended_saves: Vec<(SaveId, bool)>,
    completions: Vec<Completion>,
    meter: Meter,
}

impl OffloadWorker {
    pub fn start(
        name: &str,
        instance: Instance,
        rank: u32,
        budget_bytes: u64,
    ) -> Result<Self, Error> {
        Ok(Self {
            instance,
            rank,
            budget_bytes,
            packed: None,
            geometry: None,
            slab_bytes: 0,
            copier: Copier::start()?,
            running_jobs: 0,
            unstarted_loads: Vec::new(),
            unstarted_saves: Vec::new(),
            saves: HashMap::new(),
            save_counts: HashMap::new(),
            held: Vec::new(),
            ended_saves: Vec::new(),
            completions: Vec::new(),
            meter: Meter::new(name),
        })
    }

    fn check_geometry(&mut self, model: &str, block_bytes: &[u64]) -> Result<(), Error> {
        let largest = block_bytes.iter().copied().max().unwrap_or(0);
        let least_bytes = largest.saturating_mul(block_bytes.len() as u64);
        if self.budget_bytes < least_bytes {
            return Err(Error::config(format!(
                "the offload `size` cannot hold one block of each group; it must be at least {}",
                ByteSize(least_bytes.saturating_mul(self.instance.ranks.into()))
            )));
        }
        let geometry = (model.to_owned(), block_bytes.to_vec());
        let first = self.geometry.get_or_insert_with(|| geometry.clone());
        if *first != geometry {
            return Err(Error::config(format!(
                "the store holds blocks of {first:?}, so a cache of {geometry:?} needs a new one"
            )));
        }
        Ok(())
    }

    fn submit(
        &mut self,
        lane: Lane,
        task: Task,
        moves: Vec<Move>,
        after: Option<Arc<dyn DeviceEvent>>,
    ) {
        let Some(packed) = self.packed.clone() else {
            let error = Error::new(ErrorKind::Cancelled, "no cache is registered");
            return self.ended((task, Err(error)));
        };
        self.running_jobs += 1;
        self.copier.submit(lane, Job { task, packed, moves, slab_bytes: self.slab_bytes, after });
    }

    fn ended(&mut self, (task, result): Done) {
        if let Some(error) = result.as_ref().err().filter(|e| e.kind() != ErrorKind::Cancelled) {
            let work = if matches!(task, Task::Load(_)) { "load" } else { "save" };
            tracing::warn!(rank = self.rank, %error, "an offload {work} failed");
        }
        let bytes = *result.as_ref().unwrap_or(&0);
        match task {
            Task::Load(request) => {
                self.meter.add(metric::LOADED_BYTES, bytes);
                let outcome = result.map_or_else(Outcome::LoadFailed, |_| Outcome::Loaded);
                self.completions.push(Completion::new(request, outcome));
            }
            Task::Save(id) => {
                self.meter.add(metric::SAVED_BYTES, bytes);
                if let Some(request) = self.saves.remove(&id)
                    && let Some(count @ 2..) = self.save_counts.remove(&request)
                {
                    self.save_counts.insert(request, count - 1);
                }
                self.ended_saves.push((id, result.is_ok()));
            }
        }
    }

    fn job_ended(&mut self, done: Done) {
        self.running_jobs -= 1;
        self.ended(done);
    }

    /// Returns once the save reads the cache no more.
    fn fence(&mut self, id: SaveId) {
        if let Some(index) = self.unstarted_saves.iter().position(|save| save.id == id) {
            self.unstarted_saves.remove(index);
            let error = Error::new(ErrorKind::Cancelled, "its blocks were taken back");
            self.ended((Task::Save(id), Err(error)));
        }
        while self.saves.contains_key(&id) {
            self.job_ended(self.copier.wait());
        }
    }
}

impl WorkerSide for OffloadWorker {
    fn register(&mut self, cache: Cache) -> Result<Message, Error> {
        if self.packed.is_some() {
            return Err(Error::invalid("a cache is registered already; deregister it first"));
        }
        let layout = cache.layout();
        self.instance.check_layout(layout)?;
        let packings = (0..layout.groups.len()).map(|group| Packing::new(layout, group));
        let packings = packings.collect::<Result<Vec<_>, _>>()?;
        let block_bytes: Vec<_> = packings.iter().map(Packing::slot_bytes).collect();
        self.check_geometry(&layout.model, &block_bytes)?;
        self.packed = Some(Arc::new(Packed { cache, packings }));
        Message::encode(&Report { rank: self.rank, block_bytes: Some(block_bytes), saves: vec![] })
    }

    fn deregister(&mut self) -> Result<(), Error> {
        self.packed = None;
        // With no cache these fail at once, and cannot start later on another one.
        self.start_loads(None);
        self.start_saves(None);
        while self.running_jobs > 0 {
            self.job_ended(self.copier.wait());
        }
        Ok(())
    }

    fn begin_step(&mut self, metadata: &Message) -> Result<(), Error> {
        let Step { slab_bytes, loads, saves, fences, finished } = metadata.decode()?;
        self.slab_bytes = self.slab_bytes.max(slab_bytes);
        for Save { id, request, .. } in &saves {
            self.saves.insert(*id, request.clone());
            *self.save_counts.entry(request.clone()).or_default() += 1;
        }
        self.unstarted_loads.extend(loads);
        self.unstarted_saves.extend(saves);
        self.held.extend(finished);
        fences.into_iter().for_each(|id| self.fence(id));
        Ok(())
    }

    fn start_loads(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        for (request, moves) in mem::take(&mut self.unstarted_loads) {
            match moves {
                Ok(moves) => self.submit(Lane::Loads, Task::Load(request), moves, after.clone()),
                Err(error) => self.ended((Task::Load(request), Err(error))),
            }
        }
    }

    fn start_saves(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        for Save { id, moves, fleeting, .. } in mem::take(&mut self.unstarted_saves) {
            let lane = if fleeting { Lane::FleetingSaves } else { Lane::Saves };
            self.submit(lane, Task::Save(id), moves, after.clone());
        }
    }

    fn poll(&mut self) -> Result<Output, Error> {
        while let Some(done) = self.copier.poll() {
            self.job_ended(done);
        }
        let saved = self.held.extract_if(.., |held| !self.save_counts.contains_key(held));
        self.completions.extend(saved.map(|request| Completion::new(request, Outcome::Saved)));
        let report = match mem::take(&mut self.ended_saves) {
            saves if saves.is_empty() => Report::default(),
            saves => Report { rank: self.rank, block_bytes: None, saves },
        };
        Ok(Output {
            completions: mem::take(&mut self.completions),
            report: Message::encode(&report)?,
        })
    }

    fn stats(&self) -> Vec<Stat> {
        self.meter.stats()
    }
}
