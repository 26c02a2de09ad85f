//! Splits a load among the children, and joins their answers.

use std::collections::HashMap;
use std::mem;

use kvferry_engine::{Error, Fingerprint};

use super::{Bundle, Children, Step};
use crate::instance::{common_multiple, hit, round_down};
use crate::{
    Allocation, Arrival, Blocks, Completion, Finish, Finished, GroupShape, Instance, Message,
    Outcome, Params, PinChange, Progress, Request, RequestId, SchedulerSide, Snapshot, Source,
    Stat, StoreEvent, Supply,
};

pub(super) struct MultiScheduler {
    instance: Instance,
    /// Children take over from each other at multiples of this, so no two write one block.
    handover_tokens: u32,
    names: Vec<String>,
    children: Vec<Box<dyn SchedulerSide>>,
    /// The children's answers to each request's last lookup.
    shares: HashMap<RequestId, Vec<Share>>,
    /// Requests whose completion the host waits for.
    open: HashMap<RequestId, Open>,
    step: Step,
}

/// What one child can supply, in tokens from the start of the host's hit.
#[derive(Clone, Copy)]
struct Share {
    start: u32,
    supply: Supply,
}

impl Share {
    /// Where the host could compute on from, if this child came last.
    fn end(&self) -> u32 {
        if self.supply.tokens == 0 { 0 } else { self.start + self.supply.tokens }
    }

    fn prefix_end(&self) -> u32 {
        self.start + self.supply.prefix_tokens
    }
}

#[derive(Default)]
struct Open {
    loading: Option<Children>,
    /// Set once the request has finished.
    saving: Option<Children>,
}

impl MultiScheduler {
    pub fn new(
        instance: Instance,
        names: Vec<String>,
        children: Vec<Box<dyn SchedulerSide>>,
    ) -> Self {
        let full = instance.groups.iter().filter(|group| group.is_full());
        let handover_tokens = common_multiple(full.map(|group| group.tokens_per_block));
        let (shares, open, step) = Default::default();
        Self { instance, handover_tokens, names, children, shares, open, step }
    }

    /// Asks a child what it has beyond the host's hit and the `covered` tokens after that.
    fn ask(
        &mut self,
        child: usize,
        request: &dyn Request,
        host_has: &[u32],
        covered: u32,
    ) -> Option<Share> {
        let origin = self.instance.first_token(host_has);
        let covered = round_down(origin + covered, self.handover_tokens);
        let have = |(index, group): (usize, &GroupShape)| {
            hit(host_has, index).max(if group.is_full() { covered } else { 0 })
        };
        let have: Vec<_> = self.instance.groups.iter().enumerate().map(have).collect();
        let supply = self.children[child].lookup(request, &have)?;
        Some(Share { start: self.instance.first_token(&have) - origin, supply })
    }

    /// How many tokens each child loads, and which one loads the last.
    fn split(&self, shares: &[Share], allocation: Allocation<'_>) -> (Vec<u32>, usize) {
        let end = allocation.tokens;
        let last = (shares.iter().position(|share| allocation.ends_load && share.end() == end))
            .or_else(|| shares.iter().position(|share| share.prefix_end() >= end))
            // The host wants more than was offered, and a child will fail the load.
            .unwrap_or(shares.len().saturating_sub(1));
        let boundary = |child: usize| match shares.get(child) {
            _ if child > last => end,
            Some(share) => share.start.min(shares[last].start).min(end),
            None => 0,
        };
        let tokens = (0..self.children.len()).map(|child| boundary(child + 1) - boundary(child));
        (tokens.collect(), last)
    }

    fn merge(&self, answers: Vec<Finished>) -> Result<Params, Error> {
        let mut merged = Params::new();
        let mut authors = HashMap::new();
        for (answer, name) in answers.into_iter().zip(&self.names) {
            for (key, value) in answer.params? {
                let author = *authors.entry(key.clone()).or_insert(name);
                if *merged.entry(&key).or_insert_with(|| value.clone()) != value {
                    return Err(Error::config(format!(
                        "connectors `{author}` and `{name}` return different values for the \
                         transfer param `{key}`; a stack can have only one that sets it"
                    )));
                }
            }
        }
        Ok(merged)
    }
}

impl SchedulerSide for MultiScheduler {
    fn arrived(&mut self, request: &dyn Request, params: &Params) -> Arrival {
        let arrivals = self.children.iter_mut().map(|child| child.arrived(request, params));
        Arrival::withholding(arrivals.map(|a| a.withhold_tokens).max().unwrap_or(0))
    }

    fn lookup(&mut self, request: &dyn Request, host_has: &[u32]) -> Option<Supply> {
        self.shares.remove(request.id());
        let furthest =
            |shares: &[Share], end: fn(&Share) -> u32| shares.iter().map(end).max().unwrap_or(0);
        let mut shares = Vec::with_capacity(self.children.len());
        for child in 0..self.children.len() {
            shares.push(self.ask(
                child,
                request,
                host_has,
                furthest(&shares, Share::prefix_end),
            )?);
        }
        // A prefix without its windows and states must not hide a shorter load that has them.
        let usable = furthest(&shares, Share::end);
        if shares.last().is_some_and(|last| last.supply == Supply::default() && last.start > usable)
        {
            let child = shares.len() - 1;
            shares[child] = self.ask(child, request, host_has, usable)?;
        }
        let end = furthest(&shares, Share::end);
        let last = shares.iter().find(|share| share.end() == end);
        let supply = Supply::new(end)
            .with_prefix(furthest(&shares, Share::prefix_end))
            .needing_rebuild(last.is_some_and(|last| last.supply.needs_rebuild));
        self.shares.insert(request.id().into(), shares);
        Some(supply)
    }

    fn allocated(&mut self, request: &dyn Request, allocation: Allocation<'_>) -> Vec<Source> {
        let shares = self.shares.remove(request.id()).unwrap_or_default();
        let (tokens, last) = self.split(&shares, allocation);
        let mut sources = Vec::new();
        for (index, (child, &tokens)) in self.children.iter_mut().zip(&tokens).enumerate() {
            let ends_load = allocation.ends_load && index == last;
            let share = Allocation { tokens, ends_load, ..allocation };
            sources.extend(child.allocated(request, share));
        }
        if allocation.tokens > 0 {
            let id = RequestId::from(request.id());
            let loading: Children = (0..tokens.len()).filter(|&child| tokens[child] > 0).collect();
            self.step.loads.push((id.clone(), loading.clone()));
            self.open.insert(id, Open { loading: Some(loading), saving: None });
        }
        sources
    }

    fn preempted(&mut self, request: &str) {
        self.children.iter_mut().for_each(|child| child.preempted(request));
    }

    fn snapshot_taken(&mut self, request: &dyn Request, snapshot: Snapshot) {
        self.children.iter_mut().for_each(|child| child.snapshot_taken(request, snapshot));
    }

    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>) {
        self.children.iter_mut().for_each(|child| child.computed(request, progress.clone()));
    }

    fn finished(&mut self, request: &dyn Request, finish: Finish<'_>) -> Finished {
        let id = RequestId::from(request.id());
        self.shares.remove(&id);
        let mut open = self.open.remove(&id).unwrap_or_default();
        let loading = open.loading.is_some();
        // Blocks that are still being loaded hold nothing that is worth keeping.
        let finish = if loading { Finish::aborted() } else { finish };
        let repeated = open.saving.is_some();
        let answers = self.children.iter_mut().enumerate().map(|(index, child)| {
            if repeated && !open.waits_for(index) {
                return Finished::new(Blocks::Free);
            }
            child.finished(request, finish)
        });
        let answers: Vec<_> = answers.collect();

        let saving = open.saving.get_or_insert_with(|| {
            (0..answers.len()).filter(|&child| answers[child].blocks == Blocks::AfterSave).collect()
        });
        if !repeated && !saving.is_empty() {
            let saves =
                if loading { &mut self.step.saves_within_loads } else { &mut self.step.saves };
            saves.push((id.clone(), saving.clone()));
        }
        let blocks = match (loading, saving.is_empty()) {
            (true, _) => Blocks::AfterLoad,
            (false, false) => Blocks::AfterSave,
            (false, true) => Blocks::Free,
        };
        if blocks != Blocks::Free {
            self.open.insert(id, open);
        }
        Finished { blocks, params: self.merge(answers) }
    }

    fn build_step(&mut self) -> Result<Message, Error> {
        let children = self.children.iter_mut().map(|child| child.build_step());
        let children = Bundle::new(children.collect::<Result<_, _>>()?);
        Message::encode(&Step { children, ..mem::take(&mut self.step) })
    }

    fn take_pins(&mut self) -> Vec<PinChange> {
        self.children.iter_mut().flat_map(|child| child.take_pins()).collect()
    }

    fn reclaim(&mut self, blocks: u32) -> bool {
        self.children.iter_mut().any(|child| child.reclaim(blocks))
    }

    fn take_store_events(&mut self) -> Vec<StoreEvent> {
        self.children.iter_mut().flat_map(|child| child.take_store_events()).collect()
    }

    fn absorb(&mut self, report: &Message) -> Result<(), Error> {
        let reports = report.decode::<Bundle>()?.open(self.children.len())?;
        let mut reports = self.children.iter_mut().zip(reports);
        reports.try_for_each(|(child, report)| child.absorb(&report))
    }

    fn completed(&mut self, completion: &Completion) {
        let is_load = completion.outcome != Outcome::Saved;
        if self.open.get(&completion.request).is_none_or(|open| open.loading.is_some() != is_load) {
            return;
        }
        let Open { loading, saving } = self.open.remove(&completion.request).unwrap_or_default();
        for child in loading.into_iter().flatten() {
            self.children[child].completed(completion);
        }
        let saved = Completion::new(completion.request.clone(), Outcome::Saved);
        for child in saving.into_iter().flatten() {
            self.children[child].completed(&saved);
        }
    }

    fn reset(&mut self) {
        self.children.iter_mut().for_each(|child| child.reset());
    }

    fn identify(&mut self, fingerprint: &Fingerprint) {
        self.children.iter_mut().for_each(|child| child.identify(fingerprint));
    }

    fn set_paused(&mut self, paused: bool) {
        self.children.iter_mut().for_each(|child| child.set_paused(paused));
    }

    fn stats(&self) -> Vec<Stat> {
        self.children.iter().flat_map(|child| child.stats()).collect()
    }
}

impl Open {
    fn waits_for(&self, child: usize) -> bool {
        self.loading.iter().chain(&self.saving).any(|children| children.contains(&child))
    }
}
