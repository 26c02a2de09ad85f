//! The serving engines around the machines: they make requests, reuse blocks the moment that they
//! may, suffer faults, and check what they are told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::producer::incarnation_of;
use super::world::{
    BLOCKS, BUSY_MS, HEADS, Happening, LEASE_MS, LONG_STEP_MS, Machines, Pid, Step, World,
    address_of, heads_of, layout,
};
use crate::error::ErrorKind;
use crate::ids::{ClaimId, Digest, HoldId, PullId};
use crate::layout::{BlockId, Wanted};
use crate::memory::{DeviceEvent, MemoryError};
use crate::message::{BlockTables, HoldTerms};
use crate::protocol::{ledger, roster, session};
use crate::telemetry::Telemetry;
use crate::ticket::{Terms, Ticket, TicketKey};
use crate::types::{Claim, Event, Fingerprint, Pull, ReleaseCause, Role};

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
    offers: BTreeMap<HoldId, Offered>,
    pulls: BTreeMap<PullId, Pulling>,
    next_id: u64,
}

struct Offered {
    id: u64,
    scheduler: Pid,
    blocks: BlockTables,
    fingerprint: Option<Fingerprint>,
    written_at: Duration,
    /// Whether somebody will release it, if all goes well.
    expected: bool,
    ended: bool,
}

struct Pulling {
    pid: Pid,
    claim: Claim,
    expected: BTreeMap<u64, u64>,
    written: BTreeMap<u64, u64>,
    ended: bool,
}

#[derive(Debug)]
pub(super) enum Errand {
    Prefill,
    WriteKv(HoldId, Vec<(Pid, u64)>),
    Withdraw(HoldId),
    Decode(Ticket),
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
    pub fn blocks_of(&self, hold: HoldId) -> BlockTables {
        self.offers[&hold].blocks.clone()
    }

    fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

fn byte_of(offer: u64, token: u32, head: u32) -> u64 {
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

    fn plan_errand(&mut self, within_ms: u64, errand: Errand) {
        let time = self.within(within_ms);
        self.at(time, Happening::Errand(errand));
    }

    pub fn run_errand(&mut self, errand: Errand) {
        tracing::trace!(time = ?self.time, ?errand);
        match errand {
            Errand::Prefill => self.prefill(),
            Errand::WriteKv(hold, caches) => self.write_kv(hold, &caches),
            Errand::Withdraw(hold) => self.withdraw(hold),
            Errand::Decode(ticket) => self.decode(ticket),
            Errand::Pull(pid, claim, wanted) => self.pull(pid, claim, wanted),
            Errand::Fault => self.fault(),
            Errand::Restart(pid) => self.restart(pid),
        }
    }

    pub fn is_running(&self, pid: Pid) -> bool {
        self.processes[pid].alive && self.processes[pid].paused_until <= self.time
    }

    /// One request: a single offer, or a family of which one ticket is passed on, several times.
    fn prefill(&mut self) {
        let index = self.rng.usize(..self.host.producers);
        let siblings = if self.chance(25) { self.rng.u32(2..=3) } else { 1 };
        let family = (siblings > 1).then(|| Digest::of(&self.host.next_id().to_le_bytes()));
        let (tokens, delivered) = (self.rng.u32(1..=2), self.chance(90));
        let step_ms = if self.chance(10) { LONG_STEP_MS } else { 60 };
        let offer = |_| self.offer(index, tokens, family, delivered, step_ms);
        let tickets: Vec<_> = (0..siblings).filter_map(offer).collect();
        let Some(ticket) = self.rng.choice(tickets).filter(|_| delivered) else { return };
        (0..siblings).for_each(|_| self.plan_errand(20, Errand::Decode(ticket.clone())));
        if self.chance(20) {
            self.plan_errand(2 * LEASE_MS, Errand::Decode(ticket.clone()));
        }
        if !self.weather.calm && self.chance(10) {
            self.plan_errand(200, Errand::Withdraw(ticket.hold()));
        }
    }

    fn offer(
        &mut self,
        index: usize,
        tokens: u32,
        family: Option<Digest>,
        expected: bool,
        step_ms: u64,
    ) -> Option<Ticket> {
        let Instance { scheduler, ref ranks, ref free, remapping, .. } = self.instances[index];
        let able = self.is_running(scheduler) && ranks.iter().all(|&pid| self.is_running(pid));
        if !able || remapping.is_some() || free.len() < tokens as usize {
            return None;
        }
        let (ranks, instance) = (ranks.clone(), &mut self.instances[index]);
        let blocks = Arc::new(vec![instance.free.split_off(instance.free.len() - tokens as usize)]);
        let hold = HoldId { instance: incarnation_of(scheduler), number: instance.next_hold };
        instance.next_hold += 1;

        let (id, lease, written_at) =
            (self.host.next_id(), self.config.lease, self.within(step_ms));
        let digest = Digest::of(&id.to_le_bytes());
        let address = address_of(scheduler);
        let ticket = TicketKey([0; 32]).mint(Terms { address, hold, tokens, digest, lease });
        let fingerprint = self.some_fingerprint();
        let offered = Offered {
            id,
            scheduler,
            blocks: blocks.clone(),
            fingerprint: fingerprint.clone(),
            written_at,
            expected,
            ended: false,
        };
        self.host.offers.insert(hold, offered);
        let caches: Vec<_> = ranks.iter().map(|&pid| (pid, self.rank(pid).generation)).collect();
        let (seal, request, generation) = (ticket.seal(), "prefill".into(), caches[0].1);
        self.at(written_at, Happening::Errand(Errand::WriteKv(hold, caches)));
        for &pid in &ranks {
            self.step(pid, Step::Ledger(ledger::Input::WaitFor(Vec::new(), Arc::new(Kernel))));
        }

        let terms = HoldTerms {
            hold,
            seal,
            request,
            tokens,
            blocks,
            family,
            lease,
            generation,
            fingerprint,
        };
        match self.processes[scheduler].role {
            Machines::Scheduler(_) => self.drive_roster(scheduler, roster::Input::Offer(terms)),
            _ => self.drive_ledger(scheduler, ledger::Input::Offer(terms, None)),
        }
        Some(ticket)
    }

    /// Mostly the usual one. Some hosts have none, and some have other weights.
    fn some_fingerprint(&mut self) -> Option<Fingerprint> {
        let weights = if self.chance(4) { "other" } else { "usual" };
        Fingerprint::new([("weights", weights)]).ok().filter(|_| self.chance(90))
    }

    fn write_kv(&mut self, hold: HoldId, caches: &[(Pid, u64)]) {
        let Offered { id, scheduler, ref blocks, ended, .. } = self.host.offers[&hold];
        let blocks = blocks[0].clone();
        // A device runs its steps in order, so this one cannot land after those of a block's next owner.
        let is_reused =
            ended || self.instances[self.processes[scheduler].instance].scheduler != scheduler;
        for &(pid, generation) in caches {
            if !is_reused && self.rank(pid).generation == generation {
                self.fill(pid, &blocks, |token, head| byte_of(id, token, head));
            }
        }
    }

    fn fill(&mut self, pid: Pid, blocks: &[BlockId], byte: impl Fn(u32, u32) -> u64) {
        let rank = self.rank(pid);
        for (token, block) in (0..).zip(blocks) {
            for head in 0..rank.heads.len {
                let at = (block * rank.heads.len + head) as usize;
                rank.memory[at] = byte(token, rank.heads.start + head);
            }
        }
    }

    pub fn await_kv(&mut self, pid: Pid, hold: HoldId) {
        let written_at = self.host.offers[&hold].written_at;
        if written_at > self.time + self.config.lease {
            self.count("step", "long");
        }
        let ready = Step::Ledger(ledger::Input::Ready(hold, Ok(())));
        self.at(written_at.max(self.time), Happening::In(pid, ready));
    }

    fn withdraw(&mut self, hold: HoldId) {
        let scheduler = self.host.offers[&hold].scheduler;
        let has_ranks = matches!(self.processes[scheduler].role, Machines::Scheduler(_));
        let step = match (has_ranks, self.chance(50)) {
            (true, true) => Step::Roster(roster::Input::Recall(hold)),
            (true, false) => Step::Roster(roster::Input::Withdraw(hold)),
            (false, true) => Step::Ledger(ledger::Input::Recall(hold)),
            (false, false) => Step::Ledger(ledger::Input::Withdraw(hold, ReleaseCause::Withdrawn)),
        };
        self.step(scheduler, step);
    }

    pub fn released(&mut self, hold: HoldId, cause: ReleaseCause) {
        self.count("released", cause.name());
        let Some(offered) = self.host.offers.get_mut(&hold) else { return };
        let (blocks, expected) = (offered.blocks[0].clone(), offered.expected);
        let index = self.processes[offered.scheduler].instance;
        if std::mem::replace(&mut offered.ended, true) {
            return self.violate(2, format_args!("hold {hold} ended twice"));
        }
        if cause == ReleaseCause::Expired && expected && self.weather.calm {
            self.violate(3, format_args!("hold {hold} stayed until its lease ran out"));
        }
        for pid in self.instances[index].ranks.clone() {
            self.fill(pid, &blocks, |_, _| RUBBISH);
        }
        self.instances[index].free.extend(blocks);
    }

    fn decode(&mut self, ticket: Ticket) {
        let index = self.rng.usize(self.host.producers..self.instances.len());
        let (scheduler, ranks) =
            (self.instances[index].scheduler, self.instances[index].ranks.clone());
        let id = ClaimId { instance: incarnation_of(scheduler), number: self.host.next_id() };
        let (producer, tokens) = (ticket.producer(), ticket.tokens());
        let tell = |input| Step::Session(producer, input);
        if self.chance(10) {
            return self.step(scheduler, tell(session::Input::GiveUp(id, ticket)));
        }
        let (readers, fingerprint) = (ranks.len() as u32, self.some_fingerprint());
        let claim = Claim { id, request: "decode".into(), ticket, readers, fingerprint };
        let layouts = (0..readers).map(|rank| (*layout(rank, readers)).clone());
        let layouts = self.chance(50).then(|| layouts.collect());
        let _ =
            self.consumer(scheduler).outlet.open_claim(id, Some(claim.request.clone()), producer);
        self.step(scheduler, tell(session::Input::Claim(claim.clone(), layouts)));

        let queueing_ms = [0, 30, 2 * LEASE_MS][self.rng.usize(..3)];
        if self.chance(15) {
            return self.later(queueing_ms, scheduler, tell(session::Input::Release(claim)));
        }
        let hit = self.rng.u32(..=tokens).min(self.rng.u32(..=tokens));
        let wanted = vec![Wanted { tokens: hit..tokens, blocks: (0..tokens).rev().collect() }];
        for pid in ranks {
            self.plan_errand(queueing_ms, Errand::Pull(pid, claim.clone(), wanted.clone()));
        }
    }

    fn pull(&mut self, pid: Pid, claim: Claim, wanted: Vec<Wanted>) {
        let (id, producer) = (PullId(self.host.next_id()), claim.ticket.producer());
        let offer = self.host.offers[&claim.ticket.hold()].id;
        let consumer = self.consumer(pid);
        let heads = heads_of(consumer.rank, consumer.ranks);
        let _ = consumer.outlet.open_pull(id, claim.request.clone(), producer, None);
        let Wanted { tokens, blocks } = &wanted[0];
        let bytes = tokens.clone().flat_map(|token| {
            let at = move |head| u64::from(blocks[token as usize] * heads.len + head);
            (0..heads.len).map(move |head| (at(head), byte_of(offer, token, heads.start + head)))
        });
        let (expected, written) = (bytes.collect(), BTreeMap::new());
        let pull = Arc::new(Pull::new(&claim, wanted));
        self.host.pulls.insert(id, Pulling { pid, claim, expected, written, ended: false });
        self.step(pid, Step::Session(producer, session::Input::Pull(id, pull)));
        if self.chance(10) {
            self.later(100, pid, Step::Session(producer, session::Input::Cancel(id)));
        }
    }

    pub fn write(&mut self, pull: PullId, at: u64, byte: u64) {
        let Some(pulling) = self.host.pulls.get_mut(&pull) else { return };
        pulling.written.insert(at, byte);
        if pulling.ended {
            self.violate(2, format_args!("{pull:?} was written after its event"));
        }
    }

    pub fn take_events(&mut self, pid: Pid) {
        while let Some(event) = self.consumer(pid).outlet.poll() {
            let (pull, error) = match event {
                Event::Pulled { pull, .. } => (pull, None),
                Event::Failed { pull, error, .. } => (pull, Some(error)),
                Event::ClaimFailed { error, .. } => {
                    self.count("claim", error.kind().name());
                    continue;
                }
                _ => continue,
            };
            self.count("pull", error.as_ref().map_or("pulled", |error| error.kind().name()));
            if let Some(error) = error.as_ref().filter(|_| self.weather.calm)
                && matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Device)
            {
                self.violate(
                    3,
                    format_args!("{pull:?} gave up although nothing was lost: {error}"),
                );
            }
            let Some(pulling) = self.host.pulls.get_mut(&pull) else { continue };
            pulling.ended = true;
            if error.is_some() {
                let (claim, producer) = (pulling.claim.clone(), pulling.claim.ticket.producer());
                let release = Step::Session(producer, session::Input::Release(claim.clone()));
                self.later(20, claim.id.instance.0 as Pid, release);
            } else if pulling.written != pulling.expected {
                self.violate(1, format_args!("{pull:?} succeeded with wrong bytes"));
            } else if !pulling.written.is_empty()
                && let Some(ours) = &pulling.claim.fingerprint
                && let Some(theirs) = &self.host.offers[&pulling.claim.ticket.hold()].fingerprint
                && ours != theirs
            {
                self.violate(7, format_args!("{pull:?} loaded another model's KV"));
            }
        }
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
