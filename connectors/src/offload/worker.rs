//! One rank's side: hands the planned copies to its threads, and tells what became of them.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use kvferry_engine::config::ByteSize;
use kvferry_engine::layout::Layout;
use kvferry_engine::memory::{Cache, DeviceEvent, Region};
use kvferry_engine::plan::Packing;
use kvferry_engine::{Error, ErrorKind, Role, telemetry};

use super::arena::Arena;
use super::copier::{Copier, Done, Job, Packed, Queue, Task};
use super::step::{Move, Registration, Report, Save, SaveId, Step};
use super::tiers::Porter;
use super::{OffloadConnector, Settings, random};
use crate::stats::{Meter, metric};
use crate::{Completion, Instance, Message, Outcome, Output, RequestId, Stat, WorkerSide};

pub(super) struct OffloadWorker {
    instance: Instance,
    rank: u32,
    budget_bytes: u64,
    settings: Settings,
    password: u128,
    /// The fast paths that it has reported going without.
    fallbacks: Vec<&'static str>,
    packed: Option<Arc<Packed>>,
    arena: Option<Arc<Arena>>,
    porter: Option<Porter>,
    /// The model and bytes per block of the first cache, and the order of those bytes in a slot.
    geometry: Option<((String, Vec<u64>), Layout)>,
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
        connector: &OffloadConnector,
        instance: Instance,
        rank: u32,
    ) -> Result<Self, Error> {
        Ok(Self {
            budget_bytes: connector.bytes_per_rank(&instance),
            instance,
            rank,
            settings: connector.settings.clone(),
            password: random()?,
            fallbacks: Vec::new(),
            packed: None,
            arena: None,
            porter: None,
            geometry: None,
            copier: Copier::start()?,
            running_jobs: 0,
            unstarted_loads: Vec::new(),
            unstarted_saves: Vec::new(),
            saves: HashMap::new(),
            save_counts: HashMap::new(),
            held: Vec::new(),
            ended_saves: Vec::new(),
            completions: Vec::new(),
            meter: Meter::new(&connector.settings.name),
        })
    }

    pub fn packed(&self) -> Option<Arc<Packed>> {
        self.packed.clone()
    }

    fn check_geometry(&mut self, slots: &Layout, block_bytes: &[u64]) -> Result<(), Error> {
        let largest = block_bytes.iter().copied().max().unwrap_or(0);
        let least_bytes = largest.saturating_mul(block_bytes.len() as u64);
        if self.budget_bytes < least_bytes {
            return Err(Error::config(format!(
                "the offload `size` cannot hold one block of each group; it must be at least {}",
                ByteSize(least_bytes.saturating_mul(self.instance.ranks.into()))
            )));
        }
        let geometry = (slots.model.clone(), block_bytes.to_vec());
        let (first, order) = self.geometry.get_or_insert_with(|| (geometry.clone(), slots.clone()));
        if *first != geometry {
            return Err(Error::config(format!(
                "the store holds blocks of {first:?}, so a cache of {geometry:?} needs a new one"
            )));
        } else if order.groups.iter().zip(&slots.groups).any(|(a, b)| a.parts != b.parts) {
            let message = "the store holds blocks of another layout, so this cache needs a new one";
            return Err(Error::config(message));
        }
        Ok(())
    }

    /// Does now whatever would make a first copy slow, since a barrier may wait for any save.
    fn prepare(&mut self, cache: &Cache) -> Result<Arc<Arena>, Error> {
        let device = cache.regions().iter().find_map(Region::device);
        if let Some(Err(error)) = device.map(|device| device.prepare()) {
            self.fall_back("copy_kernel", &error.to_string())?;
        }
        if let Some(arena) = self.arena.clone() {
            if device.is_some() && !arena.is_pinned() {
                self.fall_back("pinned_store", "the store was begun for a cache on the host")?;
            }
            return Ok(arena);
        }
        let region = match device.map(|device| device.allocate_pinned(self.budget_bytes)) {
            Some(Ok(region)) => region,
            Some(Err(error)) => {
                let cause = format!("cannot pin this rank's share of the offload `size`: {error}");
                self.fall_back("pinned_store", &cause)?;
                Region::allocate_sparse(self.budget_bytes)?
            }
            None => Region::allocate_sparse(self.budget_bytes)?,
        };
        let arena = Arc::new(Arena::new(region));
        let role = Role::Rank { rank: self.rank, ranks: self.instance.ranks };
        self.porter =
            self.settings.start(|| Porter::start(&self.settings, role, &arena, self.password))?;
        Ok(self.arena.insert(arena).clone())
    }

    fn fall_back(&mut self, path: &'static str, cause: &str) -> Result<(), Error> {
        if !self.settings.allow_fallback {
            let message = format!("{cause}; `allow_fallback` would let offload copy more slowly");
            return Err(Error::new(ErrorKind::Device, message));
        }
        if !self.fallbacks.contains(&path) {
            self.fallbacks.push(path);
            tracing::warn!(transport = path, cause, "offload is falling back to a slower path");
            self.meter.count(telemetry::FALLBACKS, ("transport", path));
        }
        Ok(())
    }

    fn submit(
        &mut self,
        queue: Queue,
        task: Task,
        moves: Vec<Move>,
        after: Option<Arc<dyn DeviceEvent>>,
    ) {
        let Some(packed) = self.packed.clone() else {
            let error = Error::new(ErrorKind::Cancelled, "no cache is registered");
            return self.ended((task, Err(error)));
        };
        self.running_jobs += 1;
        self.copier.submit(queue, Job { task, packed, moves, after });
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
            Task::Saves(ids) => {
                self.meter.add(metric::SAVED_BYTES, bytes);
                for id in ids {
                    if let Some(request) = self.saves.remove(&id)
                        && let Some(count @ 2..) = self.save_counts.remove(&request)
                    {
                        self.save_counts.insert(request, count - 1);
                    }
                    self.ended_saves.push((id, result.is_ok()));
                }
            }
        }
    }

    fn job_ended(&mut self, done: Done) {
        self.running_jobs -= 1;
        self.ended(done);
    }

    /// Returns once the save reads the cache no more.
    fn wait_for_save(&mut self, id: SaveId) {
        if let Some(index) = self.unstarted_saves.iter().position(|save| save.id == id) {
            self.unstarted_saves.remove(index);
            let error = Error::new(ErrorKind::Cancelled, "its blocks were taken back");
            self.ended((Task::Saves(vec![id]), Err(error)));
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
        let mut layout = Layout::clone(cache.layout());
        self.instance.check_layout(&layout)?;
        // What no store keeps takes no room, and need not be alike on a disk or at a peer.
        let groups = layout.groups.iter_mut().zip(&self.instance.groups);
        groups.filter(|(_, shape)| shape.is_rebuilt).for_each(|(group, _)| group.parts.clear());
        let packings = (0..layout.groups.len()).map(|group| Packing::new(&layout, group));
        let packings = packings.collect::<Result<Vec<_>, _>>()?;
        let block_bytes: Vec<_> = packings.iter().map(Packing::slot_bytes).collect();
        let slots = packings.iter().map(|packing| packing.slots().clone());
        let slots = Layout::new(&layout.model, slots.collect());
        self.check_geometry(&slots, &block_bytes)?;
        let arena = self.prepare(&cache)?;
        self.packed = Some(Arc::new(Packed { cache, packings, arena }));
        let (rank, password, desk) =
            (self.rank, self.password, self.porter.as_ref().map(Porter::desk));
        let registration = Some(Registration { rank, slots, block_bytes, password, desk });
        Message::encode(&Report { registration, saves: Vec::new() })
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
        let Step { scheduler, loads, saves, barriers, finished } = metadata.decode()?;
        for Save { id, request, .. } in &saves {
            self.saves.insert(*id, request.clone());
            *self.save_counts.entry(request.clone()).or_default() += 1;
        }
        self.unstarted_loads.extend(loads);
        if saves.is_empty() || self.porter.as_ref().is_none_or(|it| it.lets_save(scheduler)) {
            self.unstarted_saves.extend(saves);
        } else {
            let cause = "the rank's store is an earlier scheduler's; restart the rank";
            let ids = saves.iter().map(|save| save.id).collect();
            self.ended((Task::Saves(ids), Err(Error::invalid(cause))));
        }
        self.held.extend(finished);
        barriers.into_iter().for_each(|id| self.wait_for_save(id));
        Ok(())
    }

    fn start_loads(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        for (request, moves) in mem::take(&mut self.unstarted_loads) {
            match moves {
                Ok(moves) => self.submit(Queue::Loads, Task::Load(request), moves, after.clone()),
                Err(error) => self.ended((Task::Load(request), Err(error))),
            }
        }
    }

    fn start_saves(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        let (fleeting, lasting): (Vec<_>, Vec<_>) =
            self.unstarted_saves.drain(..).partition(|save| save.fleeting);
        for (queue, saves) in [(Queue::FleetingSaves, fleeting), (Queue::Saves, lasting)] {
            if !saves.is_empty() {
                let task = Task::Saves(saves.iter().map(|save| save.id).collect());
                let moves = saves.into_iter().flat_map(|save| save.moves).collect();
                self.submit(queue, task, moves, after.clone());
            }
        }
    }

    fn poll(&mut self) -> Result<Output, Error> {
        while let Some(done) = self.copier.poll() {
            self.job_ended(done);
        }
        let saved = self.held.extract_if(.., |held| !self.save_counts.contains_key(held));
        self.completions.extend(saved.map(|request| Completion::new(request, Outcome::Saved)));
        let report = Report { registration: None, saves: mem::take(&mut self.ended_saves) };
        Ok(Output {
            completions: mem::take(&mut self.completions),
            report: Message::encode(&report)?,
        })
    }

    fn stats(&self) -> Vec<Stat> {
        match self.porter.as_ref().and_then(Porter::engine) {
            Some(engine) => self.meter.stats_with(engine),
            None => self.meter.stats(),
        }
    }
}
