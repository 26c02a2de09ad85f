//! Answers lookups from the index, and plans each step's copies.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Error, Fingerprint};

use super::blocks::{Chain, Computed, Key};
use super::journal::{Journal, Presence};
use super::memory::Memory;
use super::saves::{Saves, Stay};
use super::settings::Settings;
use super::slabs::Slabs;
use super::step::{Move, Registration, Report, Step};
use super::store::State;
use super::tiers::{Front, Tiers};
use super::tracked::Tracked;
use crate::stats::{Meter, metric};
use crate::step::foreign_message;
use crate::{
    Allocation, Arrival, Blocks, Completion, Finish, Finished, Instance, Message, Outcome, Params,
    Progress, Request, RequestId, SchedulerSide, Source, Stat, StoreEvent, Supply, Tier,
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

    /// Returns whether the lower tiers have brought what they have, and starts them if need be.
    fn has_fetched(&self, tracked: &mut Tracked, limit: u32, have: &[u32]) -> bool {
        let Some(tiers) = &self.tiers else { return true };
        let first = self.instance.first_token(have);
        tracked.fetching.poll(first, || {
            let is_idle = !self.requests.values().any(Tracked::is_running);
            tiers.fetch(&tracked.hashes, have, limit, is_idle)
        })
    }

    /// Pins the longest hit in host memory.
    fn promise(&self, tracked: &mut Tracked, limit: u32, have: &[u32]) {
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        tracked.supply = chain.longest_hit(limit, have, |key| store.find(key).is_some());
        (tracked.have, tracked.used_at) = (have.into(), store.tick());
        let mut slots = Vec::new();
        for key in chain.promised(have, tracked.supply) {
            slots.extend(store.find(&key));
            store.touch(&key, chain.recency(&key, tracked.used_at));
        }
        tracked.repin(&mut store, slots);
        drop(store);
        tracked.fetching.unpin();
    }

    /// Pins what it reads, and returns the copies with each one's block.
    fn plan_load(
        &self,
        tracked: &mut Tracked,
        allocation: Allocation<'_>,
    ) -> Result<Vec<(Key, Move)>, Error> {
        let wanted = self.instance.wanted(&tracked.have, allocation);
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        let missing = || {
            Error::invalid(format!(
                "{} tokens were asked for and are not stored",
                allocation.tokens
            ))
        };
        let mut moves = Vec::new();
        for key in chain.keys(wanted.iter().map(|it| it.tokens.clone())).ok_or_else(missing)? {
            let (Key { group, position, .. }, slot) = (key, store.find(&key).ok_or_else(missing)?);
            let shape = self.instance.groups[group];
            let block = *wanted[group].blocks.get(position as usize).ok_or_else(|| {
                Error::invalid(format!("the table of group {group} has no block {position}"))
            })?;
            // A host whose window is a token shorter leaves its first block out.
            let left_out = shape.is_window() && Some(block) == shape.null_block;
            if !left_out || moves.last().is_some_and(|(last, _): &(Key, _)| last.group == group) {
                moves.push((key, Move { group, block, slot }));
            }
        }
        tracked.repin(&mut store, moves.iter().map(|(_, moved)| moved.slot).collect());
        Ok(moves)
    }

    /// Saves the blocks after `tracked.considered` that are not stored, as far as there is room.
    fn save(
        &mut self,
        id: &RequestId,
        tracked: &mut Tracked,
        computed: Computed,
        tables: &[Vec<BlockId>],
    ) {
        if tracked.outdated {
            return;
        }
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        let mut missing = Vec::new();
        for (group, shape) in self.instance.groups.iter().enumerate() {
            for position in chain.savable(group, tracked.considered, computed) {
                let Some(key) = chain.key(group, position) else { continue };
                let recency = chain.recency(&key, tracked.used_at);
                let block = tables.get(group).and_then(|table| table.get(position as usize));
                let stay = if tracked.finished { Stay::Whole } else { chain.stay(&key) };
                // Such a host takes these back before any rank can say that it has them.
                let doomed = self.instance.zeroes_before_step
                    && matches!(stay, Stay::UntilToken(token) if token <= computed.end);
                if !store.touch(&key, recency) && !doomed && block.copied() != shape.null_block {
                    missing.extend(block.map(|&block| (Reverse(recency), key, block, stay)));
                }
            }
        }
        tracked.considered = chain.hashed(computed.end);

        // Early tokens first, so that what fits of a prefix has no gap.
        missing.sort_by_key(|&(recency, ..)| recency);
        let reserved = missing.into_iter().map_while(|(Reverse(recency), key, block, stay)| {
            let slot = store.reserve(key, recency, State::Saving)?;
            Some((stay, Move { group: key.group, block, slot }))
        });
        self.saves.issue(id, reserved.collect());
    }

    /// The whole request counts as just used.
    fn touch_all(&self, tracked: &mut Tracked) {
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        tracked.used_at = store.tick();
        chain
            .all_keys()
            .for_each(|key| _ = store.touch(&key, chain.recency(&key, tracked.used_at)));
        drop(store);
        if let Some(tiers) = &self.tiers {
            tiers.keep(chain.all_keys());
        }
    }

    fn presence(&self, key: &Key) -> Presence {
        let state = self.memory.lock().state(key).filter(|state| *state != State::Arriving);
        [state.is_some(), self.tiers.as_ref().is_some_and(|it| it.disk_has_or_awaits(key, state))]
    }

    fn announce(&self, request: &dyn Request, id: &RequestId, tracked: &mut Tracked) {
        let Some(journal) = self.journal.as_ref().filter(|_| !tracked.outdated) else { return };
        tracked.fetch_hashes(request);
        let hosts_hashes = request.block_hashes(0);
        let [chain, hosts] =
            [&tracked.hashes, &hosts_hashes].map(|it| Chain::new(&self.instance, it));
        let block =
            |key: Key| Some((key, hosts.key(key.group, key.position)?.hash, self.presence(&key)));
        journal.announce(id, &Vec::from_iter(chain.all_keys().filter_map(block)));
    }

    fn rank_registered(&mut self, registration: Registration) -> Result<(), Error> {
        let (groups, rank, password) =
            (self.instance.groups.len(), registration.rank, registration.password);
        let fits =
            registration.block_bytes.len() == groups && registration.slots.groups.len() == groups;
        let known = self.registrations.get_mut(rank as usize).filter(|_| fits);
        let former = known.ok_or_else(foreign_message)?.replace(registration);
        if self.has_budget && former.is_some_and(|former| former.password != password) {
            tracing::warn!("a rank has started anew: offload is empty, and uses no disk or peer");
            self.reset();
            if let Some(tiers) = &mut self.tiers {
                tiers.retire(rank);
            }
        }
        let all: Option<Vec<_>> = self.registrations.iter().cloned().collect();
        let Some(ranks) = all.filter(|_| !self.has_budget) else { return Ok(()) };
        let largest =
            |group: usize| ranks.iter().map(|rank| rank.block_bytes[group]).max().unwrap_or(0);
        self.memory
            .lock()
            .open(Slabs::new(self.budget_bytes, &Vec::from_iter((0..groups).map(largest))));
        self.has_budget = true;
        if let Some(front) = self.front.take() {
            let Self { settings, instance, memory, meter, .. } = &*self;
            self.tiers = settings
                .start(|| Tiers::start(front, (settings, instance), ranks, memory, meter))?;
            self.identify_tiers();
        }
        Ok(())
    }

    fn identify_tiers(&mut self) {
        if let (Some(tiers), Some(fingerprint)) = (&mut self.tiers, &self.fingerprint) {
            tiers.identify(fingerprint);
            self.take_back_promises();
        }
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

    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>) {
        let (step_start, end) = (progress.tokens.start, progress.tokens.end);
        self.with_request(request.id(), |this, id, tracked| {
            let first = tracked.computed.as_ref().map_or(step_start, |tokens| tokens.start);
            tracked.computed = Some(first..end);
            let may_save = !tracked.finished && !this.instance.elastic && this.has_budget;
            if may_save && end.saturating_sub(tracked.considered) >= this.instance.hash_tokens {
                tracked.fetch_hashes(request);
                if Chain::new(&this.instance, &tracked.hashes).hashed(end) > tracked.considered {
                    let computed = Computed { first, step_start, end, state_settled: true };
                    this.save(id, tracked, computed, &(progress.blocks)());
                }
            }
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
            if !finish.aborted && this.has_budget {
                // It gets back what was evicted as it ran.
                tracked.considered = 0;
                tracked.fetch_hashes(request);
                this.touch_all(tracked);
                let end = finish.settled_tokens;
                let computed = Computed {
                    first: tracked.computed.as_ref().map_or(end, |tokens| tokens.start),
                    step_start: end.saturating_add(finish.in_flight_tokens),
                    end,
                    // After a step with rejected drafts, the state may be in a scratch slot.
                    state_settled: finish.in_flight_tokens == 0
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
        self.saves.fill_step(&mut step, &mut self.memory.lock());
        if let Some(tiers) = self.tiers.as_ref().filter(|_| !self.requests.is_empty()) {
            tiers.look_at_folder_if_due();
        }
        self.update_gauges();
        Message::encode(&step)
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
