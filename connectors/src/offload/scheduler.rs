//! Answers lookups from the index, and plans each step's copies.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use kvferry_engine::layout::{BlockId, Wanted};
use kvferry_engine::{Digest, Error};

use super::blocks::{Chain, Computed, Key};
use super::saves::{Saves, Stay};
use super::store::Store;
use super::{Move, Report, Slot, Step};
use crate::stats::{Meter, metric};
use crate::step::foreign_message;
use crate::{
    Allocation, Arrival, Blocks, Completion, Finish, Finished, Instance, Message, Outcome, Params,
    Progress, Request, RequestId, SchedulerSide, Source, Stat, Supply,
};

/// Failed loads after which a request is offered nothing more. The first may have been the fault
/// of another connector in the stack.
const MAX_FAILED_LOADS: u32 = 2;

pub(super) struct OffloadScheduler {
    instance: Instance,
    budget_bytes: u64,
    /// Each rank's bytes per block, by group. The store has no room until all are known.
    block_bytes: Vec<Option<Vec<u64>>>,
    store: Store,
    requests: HashMap<RequestId, Tracked>,
    saves: Saves,
    /// Numbers the uses of blocks.
    clock: u64,
    step: Step,
    meter: Meter,
}

#[derive(Default)]
struct Tracked {
    hashes: Vec<Digest>,
    /// When its blocks count as last used.
    used_at: u64,
    /// The last lookup's question and answer.
    have: Vec<u32>,
    supply: Supply,
    /// What that answer promised, or what the load under way reads.
    pinned: Vec<Slot>,
    loading_tokens: Option<u32>,
    failed_loads: u32,
    /// From the first token that it computed to the last, since it got its blocks.
    computed: Option<Range<u32>>,
    /// Tokens whose blocks have been considered for saving.
    considered: u32,
    has_blocks: bool,
    /// Its blocks hold KV from before a reset, which must not be stored again.
    outdated: bool,
    finished: bool,
}

impl OffloadScheduler {
    pub fn new(name: &str, instance: Instance, budget_bytes: u64) -> Self {
        let (block_bytes, meter) = (vec![None; instance.ranks as usize], Meter::new(name));
        let saves = Saves::new(&instance);
        let (store, requests, clock, step) = Default::default();
        Self { instance, budget_bytes, block_bytes, store, requests, saves, clock, step, meter }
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

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn repin(&mut self, tracked: &mut Tracked, slots: Vec<Slot>) {
        slots.iter().for_each(|&slot| self.store.pin(slot));
        mem::replace(&mut tracked.pinned, slots)
            .into_iter()
            .for_each(|slot| self.store.unpin(slot));
    }

    /// The stored blocks for `wanted`, each marked as used; `None` if one is missing.
    fn locate(&mut self, tracked: &Tracked, wanted: &[Wanted]) -> Option<Vec<(Key, Slot)>> {
        let chain = Chain::new(&self.instance, &tracked.hashes);
        let mut found = Vec::new();
        for (group, wanted) in wanted.iter().enumerate() {
            for position in chain.needed(group, wanted.tokens.clone())? {
                let key = chain.key(group, position)?;
                found.push((key, self.store.find(&key)?));
                self.store.touch(&key, chain.recency(&key, tracked.used_at));
            }
        }
        Some(found)
    }

    fn touch_all(&mut self, tracked: &Tracked) {
        let chain = Chain::new(&self.instance, &tracked.hashes);
        for group in 0..self.instance.groups.len() {
            for key in (0..).map_while(|position| chain.key(group, position)) {
                self.store.touch(&key, chain.recency(&key, tracked.used_at));
            }
        }
    }

    /// Every slot that a load of `supply` may read, whether or not it ends the host's load.
    fn promise(&mut self, tracked: &Tracked) -> Vec<Slot> {
        let Supply { tokens, prefix_tokens } = tracked.supply;
        let whole = Allocation::new(&[], tokens);
        let prefix = Allocation { tokens: prefix_tokens, ends_load: false, ..whole };
        let mut wanted = self.instance.wanted(&tracked.have, prefix);
        let trailing = self.instance.wanted(&tracked.have, whole).into_iter().enumerate();
        for (group, trailing) in trailing.filter(|_| tokens > 0) {
            if !self.instance.groups[group].is_full() {
                wanted[group] = trailing;
            }
        }
        self.locate(tracked, &wanted).into_iter().flatten().map(|(_, slot)| slot).collect()
    }

    fn plan_load(
        &mut self,
        tracked: &Tracked,
        allocation: Allocation<'_>,
    ) -> Result<Vec<Move>, Error> {
        let wanted = self.instance.wanted(&tracked.have, allocation);
        let found = self.locate(tracked, &wanted).ok_or_else(|| {
            Error::invalid(format!(
                "{} tokens were asked for and are not stored",
                allocation.tokens
            ))
        })?;
        let mut moves = Vec::with_capacity(found.len());
        for (Key { group, position, .. }, slot) in found {
            let shape = self.instance.groups[group];
            let block = *wanted[group].blocks.get(position as usize).ok_or_else(|| {
                Error::invalid(format!("the table of group {group} has no block {position}"))
            })?;
            // A host whose window is a token shorter leaves its first block out.
            let left_out = shape.is_window() && Some(block) == shape.null_block;
            if !left_out || moves.last().is_some_and(|last: &Move| last.group == group) {
                moves.push(Move { group, block, slot });
            }
        }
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
        let chain = Chain::new(&self.instance, &tracked.hashes);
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
                if !self.store.touch(&key, recency) && !doomed && block.copied() != shape.null_block
                {
                    missing.extend(block.map(|&block| (Reverse(recency), key, block, stay)));
                }
            }
        }
        tracked.considered = chain.hashed(computed.end);

        // Early tokens first, so that what fits of a prefix has no gap.
        missing.sort_by_key(|&(recency, ..)| recency);
        let reserved = missing.into_iter().map_while(|(Reverse(recency), key, block, stay)| {
            Some((stay, Move { group: key.group, block, slot: self.store.reserve(key, recency)? }))
        });
        self.saves.issue(id, reserved.collect());
    }

    fn rank_registered(&mut self, rank: u32, block_bytes: Vec<u64>) -> Result<(), Error> {
        let groups = self.instance.groups.len();
        let known = self.block_bytes.get_mut(rank as usize).filter(|_| block_bytes.len() == groups);
        *known.ok_or_else(foreign_message)? = Some(block_bytes);
        if !self.store.has_budget() && self.block_bytes.iter().all(Option::is_some) {
            let ranks = self.block_bytes.iter().flatten();
            let largest = |group: usize| ranks.clone().map(|rank| rank[group]).max().unwrap_or(0);
            self.store = Store::new(self.budget_bytes, (0..groups).map(largest));
        }
        Ok(())
    }

    fn update_gauges(&mut self) {
        let stored_bytes = self.store.stored_bytes() * u64::from(self.instance.ranks);
        self.meter.add(metric::EVICTED_BLOCKS, self.store.take_evicted());
        self.meter.set(metric::STORED_BYTES, stored_bytes);
        self.meter.set(metric::PINNED_BLOCKS, self.store.pinned_blocks());
        self.meter.set(metric::REQUESTS, self.requests.len() as u64);
    }
}

impl Tracked {
    fn fetch_hashes(&mut self, request: &dyn Request) {
        self.hashes.extend(request.block_hashes(self.hashes.len()));
    }
}

impl SchedulerSide for OffloadScheduler {
    fn arrived(&mut self, request: &dyn Request, _: &Params) -> Arrival {
        let used_at = self.tick();
        self.requests.entry(request.id().into()).or_default().used_at = used_at;
        Arrival::default()
    }

    fn lookup(&mut self, request: &dyn Request, have: &[u32]) -> Option<Supply> {
        let supply = self.with_request(request.id(), |this, _, tracked| {
            if tracked.loading_tokens.is_some() || tracked.failed_loads >= MAX_FAILED_LOADS {
                return Supply::default();
            }
            // A request that waits for blocks is asked about at every step.
            if tracked.pinned.is_empty() || tracked.have != have {
                tracked.fetch_hashes(request);
                let chain = Chain::new(&this.instance, &tracked.hashes);
                let stored = |key: &Key| this.store.find(key).is_some();
                tracked.supply = chain.longest_hit(request.tokens(), have, stored);
                tracked.have = have.into();
                tracked.used_at = this.tick();
                let promised = this.promise(tracked);
                this.repin(tracked, promised);
            }
            tracked.supply
        });
        Some(supply.unwrap_or_default())
    }

    fn allocated(&mut self, request: &dyn Request, allocation: Allocation<'_>) -> Vec<Source> {
        if allocation.tokens > 0 {
            // Even a request that never arrived is owed its failure.
            self.requests.entry(request.id().into()).or_default();
        }
        self.with_request(request.id(), |this, id, tracked| {
            tracked.has_blocks = true;
            if allocation.tokens > 0 {
                let moves = this.plan_load(tracked, allocation);
                this.repin(tracked, moves.iter().flatten().map(|moved| moved.slot).collect());
                this.step.loads.push((id.clone(), moves));
                tracked.loading_tokens = Some(allocation.tokens);
            } else if tracked.loading_tokens.is_none() {
                this.repin(tracked, Vec::new());
            }
        });
        self.meter.sources(allocation.tokens)
    }

    fn preempted(&mut self, request: &str) {
        self.saves.preempted(request);
        if let Some(tracked) = self.requests.get_mut(request) {
            (tracked.computed, tracked.considered) = (None, 0);
            (tracked.has_blocks, tracked.outdated) = (false, false);
        }
    }

    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>) {
        let (step_start, end) = (progress.tokens.start, progress.tokens.end);
        self.with_request(request.id(), |this, id, tracked| {
            let first = tracked.computed.as_ref().map_or(step_start, |tokens| tokens.start);
            tracked.computed = Some(first..end);
            let may_save = !tracked.finished && !this.instance.elastic && this.store.has_budget();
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
            if tracked.loading_tokens.is_some() {
                return Blocks::AfterLoad;
            } else if repeated {
                return Blocks::AfterSave;
            }
            this.repin(tracked, Vec::new());
            if !finish.aborted && this.store.has_budget() {
                // The whole request counts as just used, and gets back what was evicted as it ran.
                (tracked.used_at, tracked.considered) = (this.tick(), 0);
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
        self.saves.fill_step(&mut step, &mut self.store);
        self.update_gauges();
        Message::encode(&step)
    }

    fn absorb(&mut self, report: &Message) -> Result<(), Error> {
        let Report { rank, block_bytes, saves } = report.decode()?;
        for (id, written) in saves {
            self.saves.reported(id, written, &mut self.store, &mut self.meter);
        }
        self.update_gauges();
        block_bytes.map_or(Ok(()), |bytes| self.rank_registered(rank, bytes))
    }

    fn completed(&mut self, completion: &Completion) {
        let Some((id, mut tracked)) = self.requests.remove_entry(&completion.request) else {
            return;
        };
        let is_load = completion.outcome != Outcome::Saved;
        let awaited = if is_load { tracked.loading_tokens.is_some() } else { tracked.finished };
        if let Some(tokens) = tracked.loading_tokens.take_if(|_| is_load) {
            self.repin(&mut tracked, Vec::new());
            self.meter.count_load(tokens, &completion.outcome);
            tracked.failed_loads += u32::from(completion.outcome != Outcome::Loaded);
        }
        if !(awaited && tracked.finished) || tracked.loading_tokens.is_some() {
            self.requests.insert(id, tracked);
        }
        self.update_gauges();
    }

    fn reset(&mut self) {
        self.requests.values_mut().for_each(|tracked| tracked.outdated = tracked.has_blocks);
        for tracked in self.requests.values_mut().filter(|t| t.loading_tokens.is_none()) {
            tracked.pinned.drain(..).for_each(|slot| self.store.unpin(slot));
        }
        self.store.clear();
        self.update_gauges();
    }

    fn stats(&self) -> Vec<Stat> {
        self.meter.stats()
    }
}
