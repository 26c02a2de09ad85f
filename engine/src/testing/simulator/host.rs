//! The serving engines around the machines: they make requests, reuse blocks the moment that they
//! may, suffer faults, and check what they are told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::decode::{Pulling, Quest};
use super::prefill::{Offered, Prompt};
use super::world::{BLOCKS, BUSY_MS, HEADS, Happening, Pid, World};
use crate::ids::{ClaimId, Digest, HoldId, LinkId, PullId};
use crate::layout::{BlockId, Wanted};
use crate::memory::{DeviceEvent, MemoryError};
use crate::telemetry::Telemetry;
use crate::ticket::Ticket;
use crate::types::{Claim, Fingerprint, Role};

/// What freed and remapped memory holds. No offered byte has this value.
pub(super) const RUBBISH: u64 = u64::MAX;

pub(super) struct Instance {
    /// In an instance of one process, its only rank.
    pub scheduler: Pid,
    pub ranks: Vec<Pid>,
    pub published: Option<Vec<Pid>>,
    pub free: Vec<BlockId>,
    pub next_hold: u64,
    /// A rank that is between two caches, and the generation that it waits to have acknowledged.
    pub remapping: Option<(Pid, u64)>,
}

#[derive(Default)]
pub(super) struct Host {
    pub telemetry: Arc<Telemetry>,
    pub producers: usize,
    pub offers: BTreeMap<HoldId, Offered>,
    /// The prompt that each claim by key is for.
    pub searches: BTreeMap<ClaimId, u64>,
    pub pulls: BTreeMap<PullId, Pulling>,
    pub directory_links: BTreeSet<LinkId>,
    /// The party of each claim in a room, and the hold that each has found.
    pub parties: BTreeMap<ClaimId, Digest>,
    pub findings: Vec<(Digest, HoldId)>,
    pub ended_shares: BTreeSet<(Pid, HoldId)>,
    next_id: u64,
}

#[derive(Debug)]
pub(super) enum Errand {
    Prefill,
    Offer(Prompt),
    /// Queues the step that computes this token of a growing offer.
    Grow(HoldId, u32),
    /// Writes the tokens from this one up to that.
    WriteKv(HoldId, u32, u32),
    /// One rank computes this token of an offer in lockstep.
    ComputeShare(Pid, HoldId, u32),
    Withdraw(HoldId),
    Decode(Ticket),
    Search(Quest),
    Abandon(ClaimId),
    Pull(Pid, Claim, Vec<Wanted>),
    Fault,
    Restart(Pid),
}

/// The machines only pass events on; the simulation knows when the KV is written.
#[derive(Debug)]
pub(crate) struct Kernel;

impl DeviceEvent for Kernel {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        Ok(false)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        Ok(())
    }
}

impl Host {
    pub fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

pub(super) fn byte_of(offer: u64, token: u32, head: u32) -> u64 {
    (offer << 16) | u64::from(token * HEADS + head)
}

impl World<'_> {
    pub fn populate(&mut self) {
        self.host.producers = self.rng.usize(1..=2);
        for index in 0..self.host.producers + self.rng.usize(1..=2) {
            let (count, solo) = match self.rng.u32(..4) {
                0 => (1, true),
                count => (count, false),
            };
            let start = |world: &mut Self, rank| match (index < world.host.producers, solo) {
                (true, true) => world.start_rank(index, Role::Solo),
                (true, false) => world.start_rank(index, Role::Rank { rank, ranks: count }),
                (false, _) => world.start_consumer(index, rank, count),
            };
            let ranks: Vec<_> = (0..count).map(|rank| start(self, rank)).collect();
            let scheduler = match (solo, index < self.host.producers) {
                (true, _) => ranks[0],
                (false, true) => self.start_scheduler(index, count),
                (false, false) => self.start_consumer(index, 0, count),
            };
            let (published, free) = (solo.then(|| ranks.clone()), (0..BLOCKS).collect());
            let instance =
                Instance { scheduler, ranks, published, free, next_hold: 0, remapping: None };
            self.instances.push(instance);
        }
        (0..self.rng.u32(1..=10)).for_each(|_| self.plan_errand(BUSY_MS, Errand::Prefill));
        if !self.weather.calm {
            (0..self.rng.u32(..=4)).for_each(|_| self.plan_errand(BUSY_MS, Errand::Fault));
        }
    }

    pub fn plan_errand(&mut self, within_ms: u64, errand: Errand) {
        let time = self.within(within_ms);
        self.at(time, Happening::Errand(errand));
    }

    pub fn run_errand(&mut self, errand: Errand) {
        tracing::trace!(time = ?self.time, ?errand);
        match errand {
            Errand::Prefill => self.prefill(),
            Errand::Offer(prompt) => _ = self.offer(prompt),
            Errand::Grow(hold, token) => self.grow(hold, token),
            Errand::WriteKv(hold, first, end) => self.write_kv(hold, first..end),
            Errand::ComputeShare(pid, hold, token) => self.compute_share(pid, hold, token),
            Errand::Withdraw(hold) => self.withdraw(hold),
            Errand::Decode(ticket) => self.decode(ticket),
            Errand::Search(quest) => self.search(quest),
            Errand::Abandon(claim) => self.abandon(claim),
            Errand::Pull(pid, claim, wanted) => self.pull(pid, claim, wanted),
            Errand::Fault => self.fault(),
            Errand::Restart(pid) => self.restart(pid),
        }
    }

    pub fn is_running(&self, pid: Pid) -> bool {
        self.processes[pid].alive && self.processes[pid].paused_until <= self.time
    }

    /// Mostly the usual one. Some hosts have none, and some have other weights.
    pub fn some_fingerprint(&mut self) -> Option<Fingerprint> {
        let weights = if self.chance(4) { "other" } else { "usual" };
        Fingerprint::new([("weights", weights)]).ok().filter(|_| self.chance(90))
    }

    /// An offer or a pull, of a process that still runs, which has had no event.
    pub fn unended(&self) -> Option<String> {
        let alive = |pid: Pid| self.processes[pid].alive;
        let offer = self.host.offers.iter().find(|(_, it)| !it.ended && alive(it.scheduler));
        let pull = self.host.pulls.iter().find(|(_, it)| !it.ended && alive(it.pid));
        (offer.map(|(hold, _)| format!("hold {hold} never ended")))
            .or(pull.map(|(pull, _)| format!("{pull:?} never ended")))
    }
}
