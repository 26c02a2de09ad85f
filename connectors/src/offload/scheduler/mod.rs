//! Answers lookups from the index, and plans each step's copies.

mod keeping;
mod keyed;
mod loading;
mod opening;

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use kvferry_engine::{Error, Fingerprint};

pub use self::keyed::KeyedStore;
use super::blocks::{Chain, Computed};
use super::journal::Journal;
use super::memory::Memory;
use super::saves::Saves;
use super::settings::Settings;
use super::step::{Registration, Report, Step};
use super::tiers::{Front, Tiers};
use super::tracked::Tracked;
use crate::stats::{Meter, metric};
use crate::{
    Allocation, Arrival, Blocks, Completion, Finish, Finished, Instance, Message, Outcome, Params,
    PinChange, Progress, Request, RequestId, SchedulerSide, Snapshot, Source, Stat, StoreEvent,
    Supply, Tier,
};

/// Failed loads after which a request is offered nothing more. The first may have been the fault
/// of another connector in the stack.
const MAX_FAILED_LOADS: u32 = 2;

pub(super) struct OffloadScheduler {
    settings: Settings,
    instance: Instance,
    budget_bytes: u64,
    /// By rank. The store has no room until all are known.
    registrations: Vec<Option<Registration>>,
    has_budget: bool,
    memory: Arc<Memory>,
    requests: HashMap<RequestId, Tracked>,
    saves: Saves,
    step: Step,
    meter: Arc<Meter>,
    fingerprint: Option<Fingerprint>,
    /// Until the ranks have registered, and it becomes part of `tiers`.
    front: Option<Front>,
    tiers: Option<Tiers>,
    /// Once the host has asked for events.
    journal: Option<Arc<Journal>>,
}

impl OffloadScheduler {
    pub fn start(settings: Settings, instance: Instance, budget_bytes: u64) -> Result<Self, Error> {
        Ok(Self {
            front: settings.start(|| Front::start(&settings, instance.ranks))?,
            registrations: vec![None; instance.ranks as usize],
            meter: Arc::new(Meter::new(&settings.name)),
            saves: Saves::new(&instance),
            settings,
            instance,
            budget_bytes,
            has_budget: false,
            memory: Arc::default(),
            requests: HashMap::new(),
            step: Step::default(),
            fingerprint: None,
            tiers: None,
            journal: None,
        })
    }

    /// Works on a known request's state beside the rest of `self`.
    fn with_request<T>(
        &mut self,
        request: &str,
        work: impl FnOnce(&mut Self, &RequestId, &mut Tracked) -> T,
    ) -> Option<T> {
        let (id, mut tracked) = self.requests.remove_entry(request)?;
        let result = work(self, &id, &mut tracked);
        self.requests.insert(id, tracked);
        Some(result)
    }

    /// The store has been emptied, so the next lookup starts afresh.
    fn take_back_promises(&mut self) {
        if let Some(journal) = &self.journal {
            journal.retract_all();
        }
        for tracked in self.requests.values_mut().filter(|it| it.loading.is_none()) {
            tracked.let_go(&self.memory);
        }
    }

    fn update_gauges(&self) {
        let mut store = self.memory.lock();
        let stored_bytes = store.slabs().stored_bytes() * u64::from(self.instance.ranks);
        self.meter.add(metric::EVICTED_BLOCKS, store.take_evicted());
        self.meter.set(metric::STORED_BYTES, stored_bytes);
        self.meter.set(metric::PINNED_BLOCKS, store.pinned_blocks());
        self.meter.set(metric::REQUESTS, self.requests.len() as u64);
        drop(store);
        if let Some(tiers) = &self.tiers {
            tiers.update_gauges();
        }
    }
}

impl SchedulerSide for OffloadScheduler {
    fn arrived(&mut self, request: &dyn Request, _: &Params) -> Arrival {
        self.requests.entry(request.id().into()).or_default().used_at = self.memory.lock().tick();
        Arrival::default()
    }

    fn lookup(&mut self, request: &dyn Request, have: &[u32]) -> Option<Supply> {
        let supply = self.with_request(request.id(), |this, _, tracked| {
            if tracked.loading.is_some() || tracked.failed_loads >= MAX_FAILED_LOADS {
                return Some(Supply::default());
            }
            // A request that waits for blocks is asked about at every step.
            if tracked.pinned.is_empty() || tracked.have != have || tracked.fetching.is_running() {
                tracked.fetch_hashes(request);
                let limit = this.instance.loadable(request.tokens());
                this.has_fetched(tracked, limit, have)
                    .then(|| this.promise(tracked, limit, have))?;
            }
            Some(tracked.supply)
        });
        supply.unwrap_or(Some(Supply::default()))
    }

    fn allocated(&mut self, request: &dyn Request, allocation: Allocation<'_>) -> Vec<Source> {
        if allocation.tokens > 0 {
            // Even a request that never arrived is owed its failure.
            self.requests.entry(request.id().into()).or_default();
        }
        let sources = self.with_request(request.id(), |this, id, tracked| {
            tracked.has_blocks = true;
            if allocation.tokens == 0 {
                if tracked.loading.is_none() {
                    tracked.let_go(&this.memory);
                }
                return Vec::new();
            }
            let moves = this.plan_load(tracked, allocation);
            let keys = moves.iter().flatten().map(|(key, _)| key);
            let shares = tracked.fetching.shares(allocation.tokens, keys);
            let moves = moves.map(|moves| moves.into_iter().map(|(_, moved)| moved).collect());
            this.step.loads.push((id.clone(), moves));
            let source = |&(tier, tokens)| Source::from_tier(&this.settings.name, tier, tokens);
            tracked.loading.insert(shares).iter().map(source).collect()
        });
        sources.unwrap_or_default()
    }

    fn preempted(&mut self, request: &str) {
        self.saves.preempted(request);
        if let Some(tracked) = self.requests.get_mut(request) {
            (tracked.computed, tracked.considered) = (None, 0);
            tracked.has_blocks = false;
            if mem::take(&mut tracked.outdated) {
                tracked.hashes.clear();
            }
        }
    }

    fn snapshot_taken(&mut self, request: &dyn Request, snapshot: Snapshot) {
        self.with_request(request.id(), |this, id, tracked| {
            let is_current = !tracked.finished && !tracked.outdated && tracked.loading.is_none();
            if is_current && this.has_budget && this.saves.can_pin() {
                tracked.fetch_hashes(request);
                this.save_snapshot(id, tracked, snapshot);
            }
        });
    }

    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>) {
        let (step_start, end) = (progress.tokens.start, progress.tokens.end);
        self.with_request(request.id(), |this, id, tracked| {
            let first = tracked.computed.as_ref().map_or(step_start, |tokens| tokens.start);
            tracked.computed = Some(first..end);
            tracked.has_drafted = end > request.tokens().max(step_start.saturating_add(1));
            let may_save = !tracked.finished && !this.instance.elastic && this.has_budget;
            if may_save && end.saturating_sub(tracked.considered) >= this.instance.hash_tokens {
                tracked.fetch_hashes(request);
                if Chain::new(&this.instance, &tracked.hashes).hashed(end) > tracked.considered {
                    let computed = Computed { first, step_start, end, state_settled: true };
                    this.save(id, tracked, computed, &(progress.blocks)());
                }
            }
            tracked.snapshot_ends.clear();
            this.saves.advanced(id, end);
        });
    }

    fn finished(&mut self, request: &dyn Request, finish: Finish<'_>) -> Finished {
        let blocks = self.with_request(request.id(), |this, id, tracked| {
            let repeated = mem::replace(&mut tracked.finished, true);
            if tracked.loading.is_some() {
                return Blocks::AfterLoad;
            } else if repeated {
                return Blocks::AfterSave;
            }
            tracked.let_go(&this.memory);
            if finish.aborted {
                this.saves.give_pins_back(id);
            } else if this.has_budget {
                // It gets back what was evicted as it ran.
                tracked.considered = 0;
                tracked.fetch_hashes(request);
                this.touch_all(tracked);
                let end = finish.settled_tokens;
                let computed = Computed {
                    first: tracked.computed.as_ref().map_or(end, |tokens| tokens.start),
                    step_start: end.saturating_add(finish.in_flight_tokens),
                    end,
                    // After a step with drafts, the state may be in a scratch slot.
                    state_settled: finish.in_flight_tokens == 0
                        && !tracked.has_drafted
                        && tracked.computed.as_ref().is_none_or(|tokens| tokens.end == end),
                };
                this.save(id, tracked, computed, finish.blocks);
            }
            if tracked.has_blocks {
                this.announce(request, id, tracked);
            }
            if !this.saves.reads_from(id) {
                return Blocks::Free;
            }
            this.step.finished.push(id.clone());
            Blocks::AfterSave
        });
        let blocks = blocks.unwrap_or(Blocks::Free);
        if blocks == Blocks::Free {
            self.requests.remove(request.id());
        }
        self.update_gauges();
        Finished::new(blocks)
    }

    fn build_step(&mut self) -> Result<Message, Error> {
        let mut step = mem::take(&mut self.step);
        step.scheduler = self.tiers.as_ref().map_or(0, |tiers| tiers.id);
        self.saves.fill_step(&mut step, &mut self.memory.lock());
        if let Some(tiers) = self.tiers.as_ref().filter(|_| !self.requests.is_empty()) {
            tiers.look_at_folder_if_due();
        }
        self.update_gauges();
        Message::encode(&step)
    }

    fn take_pins(&mut self) -> Vec<PinChange> {
        self.saves.take_pins()
    }

    fn take_store_events(&mut self) -> Vec<StoreEvent> {
        let journal =
            self.journal.get_or_insert_with(|| self.memory.lock().journal.clone()).clone();
        journal.review(|key| self.presence(key));
        journal.take_events()
    }

    fn absorb(&mut self, report: &Message) -> Result<(), Error> {
        let Report { registration, saves } = report.decode()?;
        for (id, written) in saves {
            let hits = self.saves.reported(id, written, &mut self.memory.lock(), &self.meter);
            if let Some(tiers) = self.tiers.as_ref().filter(|_| !hits.is_empty()) {
                tiers.keep(hits);
            }
        }
        self.update_gauges();
        registration.map_or(Ok(()), |registration| self.rank_registered(registration))
    }

    fn completed(&mut self, completion: &Completion) {
        let Some((id, mut tracked)) = self.requests.remove_entry(&completion.request) else {
            return;
        };
        let is_load = completion.outcome != Outcome::Saved;
        let awaited = if is_load { tracked.loading.is_some() } else { tracked.finished };
        if let Some(shares) = tracked.loading.take_if(|_| is_load) {
            tracked.let_go(&self.memory);
            self.meter
                .count_load(shares.iter().map(|(_, tokens)| tokens).sum(), &completion.outcome);
            for (tier, tokens) in shares {
                if completion.outcome == Outcome::Loaded && tier != Tier::Memory {
                    self.meter.increase(
                        metric::FETCHED_TOKENS,
                        Some(("tier", tier.name())),
                        tokens.into(),
                    );
                }
            }
            tracked.failed_loads += u32::from(completion.outcome != Outcome::Loaded);
        }
        if !(awaited && tracked.finished) || tracked.loading.is_some() {
            self.requests.insert(id, tracked);
        }
        self.update_gauges();
    }

    fn reset(&mut self) {
        for tracked in self.requests.values_mut() {
            tracked.outdated = tracked.has_blocks;
            // They have its former facets mixed in, under which the disk and peers still have KV.
            tracked.hashes.clear();
        }
        self.take_back_promises();
        // The weights may be others now, so the disk and peers wait until the host has said.
        self.fingerprint = None;
        self.memory.identify(None, || {});
        self.update_gauges();
    }

    fn identify(&mut self, fingerprint: &Fingerprint) {
        if self.fingerprint.replace(fingerprint.clone()).as_ref() != Some(fingerprint) {
            self.identify_tiers();
        }
    }

    fn stats(&self) -> Vec<Stat> {
        let Some(tiers) = &self.tiers else { return self.meter.stats() };
        // The tiers work between steps too.
        self.update_gauges();
        self.meter.stats_with(tiers.engine())
    }
}
