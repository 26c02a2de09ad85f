//! The way in for a connector that knows only one block table.
#![deny(clippy::missing_trait_methods)]

use std::ops::Range;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Error, Fingerprint};

use crate::{
    Allocation, Arrival, Completion, Finish, Finished, Instance, Message, Params, PinChange,
    Progress, Request, SchedulerSide, Snapshot, Source, Stat, StoreEvent, Supply, WorkerSide,
};

/// A [`Connector`](crate::Connector) for caches of one full-attention group. It is no connector
/// until it is wrapped in a [`SingleGroup`].
pub trait SingleGroupConnector: Send + Sync {
    /// See [`Connector::name`](crate::Connector::name).
    fn name(&self) -> &str;

    /// See [`Connector::pins_memory`](crate::Connector::pins_memory).
    fn pins_memory(&self) -> bool {
        true
    }

    /// Starts the side that lives in the scheduler.
    ///
    /// # Errors
    /// It cannot serve this instance, or cannot start.
    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SingleGroupScheduler>, Error>;

    /// Starts the side that lives in one rank.
    ///
    /// # Errors
    /// It cannot serve this instance, or cannot start.
    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error>;
}

/// A [`SchedulerSide`] with one flat block table. Each method means what it does there.
pub trait SingleGroupScheduler: Send {
    /// A request has joined the queue.
    fn arrived(&mut self, request: &dyn Request, params: &Params) -> Arrival;

    /// How many tokens it can add to the first `have`, or `None` if it does not know yet.
    fn lookup(&mut self, request: &dyn Request, have: u32) -> Option<u32>;

    /// The request has `blocks`, and wants this many of the tokens that were on offer.
    fn allocated(&mut self, request: &dyn Request, blocks: &[BlockId], tokens: u32);

    /// A running request has lost its blocks.
    fn preempted(&mut self, request: &str);

    /// The step being built computes `tokens` into the table that `blocks` fetches.
    fn computed(
        &mut self,
        request: &dyn Request,
        tokens: Range<u32>,
        blocks: &dyn Fn() -> Vec<BlockId>,
    );

    /// The request is over. It has `settled_tokens` in `blocks`, or `None` if it was aborted.
    fn finished(
        &mut self,
        request: &dyn Request,
        blocks: &[BlockId],
        settled_tokens: Option<u32>,
    ) -> Finished;

    /// What every rank must be given with this step.
    ///
    /// # Errors
    /// The connector has failed for good.
    fn build_step(&mut self) -> Result<Message, Error>;

    /// The pins that have begun and ended since the last call, each with one list of blocks.
    fn take_pins(&mut self) -> Vec<PinChange> {
        Vec::new()
    }

    /// See [`SchedulerSide::take_store_events`].
    fn take_store_events(&mut self) -> Vec<StoreEvent> {
        Vec::new()
    }

    /// See [`SchedulerSide::reclaim`].
    fn reclaim(&mut self, _blocks: u32) -> bool {
        false
    }

    /// Takes one rank's report.
    ///
    /// # Errors
    /// The report is not from this connector's worker side.
    fn absorb(&mut self, report: &Message) -> Result<(), Error>;

    /// Every rank has given this completion.
    fn completed(&mut self, completion: &Completion);

    /// Forgets all KV that has been computed so far.
    fn reset(&mut self);

    /// Says what computes the KV from now on.
    fn identify(&mut self, _fingerprint: &Fingerprint) {}

    /// The host has begun to pause, or has resumed.
    fn set_paused(&mut self, _paused: bool) {}

    /// What it has counted since it started.
    fn stats(&self) -> Vec<Stat>;
}

/// Adapts a [`SingleGroupConnector`], and refuses to start it on a cache that it would get wrong.
pub struct SingleGroup<C>(pub C);

impl<C: SingleGroupConnector> SingleGroup<C> {
    fn check(&self, instance: &Instance) -> Result<(), Error> {
        instance.check()?;
        if matches!(&instance.groups[..], [group] if group.is_full()) {
            return Ok(());
        }
        let kinds: Vec<_> = instance.groups.iter().map(|group| group.kind).collect();
        Err(Error::config(format!(
            "connector `{}` handles a single full-attention group, and this cache has {kinds:?}; \
             take it out of the stack, or turn the host's hybrid memory allocator off",
            self.0.name()
        )))
    }
}

impl<C: SingleGroupConnector> crate::Connector for SingleGroup<C> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn pins_memory(&self) -> bool {
        self.0.pins_memory()
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        self.check(instance)?;
        Ok(Box::new(Adapter { name: self.0.name().into(), inner: self.0.scheduler(instance)? }))
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        self.check(instance)?;
        self.0.worker(instance, rank)
    }
}

struct Adapter {
    name: String,
    inner: Box<dyn SingleGroupScheduler>,
}

fn only(tables: &[Vec<BlockId>]) -> &[BlockId] {
    tables.first().map_or(&[], Vec::as_slice)
}

impl SchedulerSide for Adapter {
    fn arrived(&mut self, request: &dyn Request, params: &Params) -> Arrival {
        self.inner.arrived(request, params)
    }

    fn lookup(&mut self, request: &dyn Request, have: &[u32]) -> Option<Supply> {
        self.inner.lookup(request, crate::instance::hit(have, 0)).map(Supply::new)
    }

    fn allocated(&mut self, request: &dyn Request, allocation: Allocation<'_>) -> Vec<Source> {
        let tokens = allocation.tokens;
        self.inner.allocated(request, only(allocation.blocks), tokens);
        Source::sole(&self.name, tokens)
    }

    fn preempted(&mut self, request: &str) {
        self.inner.preempted(request);
    }

    /// Its one group is not recurrent.
    fn snapshot_taken(&mut self, _: &dyn Request, _: Snapshot) {}

    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>) {
        let blocks = || (progress.blocks)().into_iter().next().unwrap_or_default();
        self.inner.computed(request, progress.tokens.clone(), &blocks);
    }

    fn finished(&mut self, request: &dyn Request, finish: Finish<'_>) -> Finished {
        let settled_tokens = (!finish.aborted).then_some(finish.settled_tokens);
        self.inner.finished(request, only(finish.blocks), settled_tokens)
    }

    fn build_step(&mut self) -> Result<Message, Error> {
        self.inner.build_step()
    }

    fn take_pins(&mut self) -> Vec<PinChange> {
        self.inner.take_pins()
    }

    fn take_store_events(&mut self) -> Vec<StoreEvent> {
        self.inner.take_store_events()
    }

    fn reclaim(&mut self, blocks: u32) -> bool {
        self.inner.reclaim(blocks)
    }

    fn absorb(&mut self, report: &Message) -> Result<(), Error> {
        self.inner.absorb(report)
    }

    fn completed(&mut self, completion: &Completion) {
        self.inner.completed(completion);
    }

    fn reset(&mut self) {
        self.inner.reset();
    }

    fn identify(&mut self, fingerprint: &Fingerprint) {
        self.inner.identify(fingerprint);
    }

    fn set_paused(&mut self, paused: bool) {
        self.inner.set_paused(paused);
    }

    fn stats(&self) -> Vec<Stat> {
        self.inner.stats()
    }
}
