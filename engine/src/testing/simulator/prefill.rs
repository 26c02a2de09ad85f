//! A producer's host: it offers prompts, whole or as they grow, and reuses their blocks.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::Sabotage;
use super::decode::Quest;
use super::host::{Errand, Instance, Kernel, RUBBISH, byte_of};
use super::producer::incarnation_of;
use super::world::{Happening, LEASE_MS, LONG_STEP_MS, Machines, Pid, Step, World, address_of};
use crate::ids::{Digest, HoldId};
use crate::layout::BlockId;
use crate::memory::DeviceEvent;
use crate::message::{BlockTables, Contents, HoldTerms};
use crate::plan::Mark;
use crate::protocol::ledger::{Extent, Growth};
use crate::protocol::{keys, ledger, roster};
use crate::ticket::{Seal, Terms, Ticket, TicketKey};
use crate::types::{Fingerprint, ReleaseCause};

/// How far apart a router sends the two halves of a request. It is well within `key_timeout`.
pub(super) const DISPATCH_MS: u64 = 300;
pub(super) const STEP_MS: u64 = 60;

#[derive(Clone, Copy, Debug)]
pub(super) struct Prompt {
    pub id: u64,
    pub instance: usize,
    pub tokens: u32,
    pub family: Option<Digest>,
    pub key: Option<Digest>,
    /// The directory and the room of one that is in lockstep.
    pub room: Option<(Pid, Digest)>,
    pub grows: bool,
    /// Whether somebody will release it, if all goes well.
    pub expected: bool,
    pub first_step_ms: u64,
}

pub(super) struct Offered {
    pub prompt: Prompt,
    seal: Seal,
    pub scheduler: Pid,
    /// The ranks that compute it, each with its cache's generation.
    pub caches: Vec<(Pid, u64)>,
    pub contents: Contents,
    /// The tables and the event of each advance, and when that completes.
    advances: Vec<(BlockTables, Arc<dyn DeviceEvent>, Duration)>,
    pub fingerprint: Option<Fingerprint>,
    /// When the last step that has been queued for it ends.
    written_at: Duration,
    pub ended: bool,
}

impl Offered {
    pub fn has_tables(&self, tables: &BlockTables) -> bool {
        let mut own =
            self.advances.iter().map(|(tables, ..)| tables).chain([&self.contents.blocks]);
        own.any(|own| Arc::ptr_eq(own, tables))
    }
}

pub(super) fn digest_of(prompt_id: u64) -> Digest {
    Digest::of(&prompt_id.to_le_bytes())
}

impl World<'_> {
    /// One request: a single offer, or a family of which one ticket is passed on, several times.
    pub fn prefill(&mut self) {
        let siblings = if self.chance(25) { self.rng.u32(2..=3) } else { 1 };
        let (id, grows) = (self.host.next_id(), self.chance(40));
        let prompt = Prompt {
            id,
            instance: self.rng.usize(..self.host.producers),
            tokens: self.rng.u32(1..=2) + u32::from(grows),
            family: (siblings > 1).then(|| digest_of(id)),
            key: None,
            room: None,
            grows,
            expected: self.chance(90),
            first_step_ms: if self.chance(10) { LONG_STEP_MS } else { STEP_MS },
        };
        if self.chance(20) {
            return self.dispatch_to_room(prompt);
        }
        if siblings == 1 && self.chance(35) {
            return self.dispatch_at_once(prompt);
        }
        let offer = |_| {
            let id = self.host.next_id();
            self.offer(Prompt { id, ..prompt })
        };
        let tickets: Vec<_> = (0..siblings).filter_map(offer).collect();
        let Some(ticket) = self.rng.choice(tickets).filter(|_| prompt.expected) else { return };
        (0..siblings).for_each(|_| self.plan_errand(20, Errand::Decode(ticket.clone())));
        if self.chance(20) {
            self.plan_errand(2 * LEASE_MS, Errand::Decode(ticket.clone()));
        }
    }

    /// Either side may come first. Some clients use a key twice, for the same prompt or another.
    fn dispatch_at_once(&mut self, prompt: Prompt) {
        let (key, scheduler) = (digest_of(prompt.id), self.instances[prompt.instance].scheduler);
        let quest = Quest { scheduler, key, prompt_id: prompt.id, party: None };
        self.plan_errand(DISPATCH_MS, Errand::Offer(Prompt { key: Some(key), ..prompt }));
        if prompt.expected {
            self.plan_errand(DISPATCH_MS, Errand::Search(quest));
        }
        if self.chance(25) {
            let prompt_id = if self.rng.bool() { prompt.id } else { self.host.next_id() };
            self.plan_errand(DISPATCH_MS, Errand::Search(Quest { prompt_id, ..quest }));
        }
    }

    pub fn offer(&mut self, prompt: Prompt) -> Option<Ticket> {
        let Prompt { id, instance: index, tokens, family, grows, .. } = prompt;
        let Instance { scheduler, ref ranks, ref free, remapping, .. } = self.instances[index];
        let able = self.is_running(scheduler) && ranks.iter().all(|&pid| self.is_running(pid));
        if !able || remapping.is_some() || free.len() < tokens as usize {
            return None;
        }
        let (ranks, instance) = (ranks.clone(), &mut self.instances[index]);
        let blocks = Arc::new(vec![instance.free.split_off(instance.free.len() - tokens as usize)]);
        let hold = HoldId { instance: incarnation_of(scheduler), number: instance.next_hold };
        instance.next_hold += 1;

        let (address, digest, lease) = (address_of(scheduler), digest_of(id), self.config.lease);
        let ticket = TicketKey([0; 32]).mint(Terms { address, hold, tokens, digest, lease });
        let contents = Contents { blocks, attachment: self.chance(20).then(|| digest.0.into()) };
        let caches: Vec<_> = ranks.iter().map(|&pid| (pid, self.rank(pid).generation)).collect();
        let terms = HoldTerms {
            hold,
            seal: ticket.seal(),
            request: "prefill".into(),
            tokens,
            contents: if grows { Contents::default() } else { contents.clone() },
            is_growing: grows,
            family,
            lease,
            generation: caches[0].1,
            fingerprint: self.some_fingerprint(),
            lockstep: prompt.room.map(|_| ticket.clone().into()),
        };
        let (fingerprint, written_at) = (terms.fingerprint.clone(), self.time);
        let (advances, ended) = Default::default();
        let offered = Offered {
            prompt,
            seal: ticket.seal(),
            scheduler,
            caches,
            contents,
            advances,
            fingerprint,
            written_at,
            ended,
        };
        self.host.offers.insert(hold, offered);
        match grows {
            true if prompt.room.is_some() => {}
            true => self.plan_errand(20, Errand::Grow(hold, 0)),
            false => self.queue_last_step(hold, 0),
        }
        if !self.weather.calm && self.chance(15) {
            self.plan_errand(200, Errand::Withdraw(hold));
        }

        if let Some(key) = prompt.key {
            self.drive_keys(scheduler, keys::Input::Offer(key, ticket.clone()));
        }
        match self.processes[scheduler].role {
            Machines::Scheduler(_) => self.drive_roster(scheduler, roster::Input::Offer(terms)),
            _ => self.drive_ledger(scheduler, ledger::Input::Offer(terms, None)),
        }
        prompt.room.inspect(|room| self.list(scheduler, *room, ticket.clone()));
        Some(ticket)
    }

    /// Returns when the step ends. A device runs its steps in order.
    fn queue_step(&mut self, hold: HoldId, tokens: Range<u32>) -> Duration {
        let Offered { prompt, written_at, .. } = self.host.offers[&hold];
        let step_ms = if tokens.start == 0 { prompt.first_step_ms } else { STEP_MS };
        let ends_at = self.within(step_ms).max(written_at);
        self.host.offers.entry(hold).and_modify(|offered| offered.written_at = ends_at);
        self.at(ends_at, Happening::Errand(Errand::WriteKv(hold, tokens.start, tokens.end)));
        ends_at
    }

    fn queue_last_step(&mut self, hold: HoldId, first_token: u32) {
        self.queue_step(hold, first_token..self.host.offers[&hold].prompt.tokens);
        for (pid, _) in self.host.offers[&hold].caches.clone() {
            self.step(pid, Step::Ledger(ledger::Input::WaitFor(Vec::new(), Arc::new(Kernel))));
        }
    }

    pub fn grow(&mut self, hold: HoldId, token: u32) {
        let Offered { prompt, scheduler, ref contents, ref caches, .. } = self.host.offers[&hold];
        let (contents, caches, tokens) = (contents.clone(), caches.clone(), token + 1);
        if !self.weather.calm && self.chance(3) {
            return self.count("step", "stalled");
        }
        // A host need not advance before it completes.
        if token == prompt.tokens || self.chance(15) {
            self.queue_last_step(hold, token);
            let step = match self.processes[scheduler].role {
                Machines::Scheduler(_) => Step::Roster(roster::Input::Complete(hold, contents)),
                _ => Step::Ledger(ledger::Input::Complete(hold, contents, None)),
            };
            return self.step(scheduler, step);
        }
        let blocks = Arc::new(vec![contents.blocks[0][..tokens as usize].to_vec()]);
        let (event, ends_at): (Arc<dyn DeviceEvent>, _) =
            (Arc::new(Kernel), self.queue_step(hold, token..tokens));
        let advance = (blocks.clone(), event.clone(), ends_at);
        self.host.offers.entry(hold).and_modify(|offered| offered.advances.push(advance));
        let extent = Extent { tokens, blocks, mark: Mark([tokens].into()) };
        let after = Some(event).filter(|_| self.sabotage != Some(Sabotage::NoAdvanceEvent));
        for (pid, generation) in caches {
            let growth = Growth { generation, extent: extent.clone(), after: after.clone() };
            self.later(10, pid, Step::Ledger(ledger::Input::Advance(hold, growth)));
        }
        self.plan_errand(STEP_MS, Errand::Grow(hold, tokens));
    }

    pub fn write_kv(&mut self, hold: HoldId, tokens: Range<u32>) {
        let Offered { prompt, scheduler, ref contents, ref caches, ended, .. } =
            self.host.offers[&hold];
        let blocks = contents.blocks[0][tokens.start as usize..tokens.end as usize].to_vec();
        // A device runs its steps in order, so this one cannot land after those of a block's next owner.
        let is_reused = ended || self.instances[prompt.instance].scheduler != scheduler;
        for (pid, generation) in caches.clone() {
            if !is_reused && self.rank(pid).generation == generation {
                self.fill(pid, &blocks, |at, head| byte_of(prompt.id, tokens.start + at, head));
            }
        }
    }

    pub fn fill(&mut self, pid: Pid, blocks: &[BlockId], byte: impl Fn(u32, u32) -> u64) {
        let rank = self.rank(pid);
        for (token, block) in (0..).zip(blocks) {
            for head in 0..rank.heads.len {
                let at = (block * rank.heads.len + head) as usize;
                rank.memory[at] = byte(token, rank.heads.start + head);
            }
        }
    }

    pub fn await_kv(&mut self, pid: Pid, hold: HoldId, turn: u64, event: &Arc<dyn DeviceEvent>) {
        let Offered { advances, written_at, .. } = &self.host.offers[&hold];
        let advance = advances.iter().find(|(_, own, _)| Arc::ptr_eq(own, event));
        let written_at = advance.map_or(*written_at, |(.., ends_at)| *ends_at);
        if written_at > self.time + self.config.lease {
            self.count("step", "long");
        }
        let ready = Step::Ledger(ledger::Input::Ready(hold, Ok(turn)));
        self.at(written_at.max(self.time), Happening::In(pid, ready));
    }

    pub fn withdraw(&mut self, hold: HoldId) {
        let scheduler = self.host.offers[&hold].scheduler;
        let has_ranks = matches!(self.processes[scheduler].role, Machines::Scheduler(_));
        let step = match (has_ranks, self.chance(50)) {
            (_, true) if self.chance(30) => return self.give_up(hold),
            (true, true) => Step::Roster(roster::Input::Recall(hold)),
            (true, false) => Step::Roster(roster::Input::Withdraw(hold)),
            (false, true) => Step::Ledger(ledger::Input::Recall(hold)),
            (false, false) => Step::Ledger(ledger::Input::Withdraw(hold, ReleaseCause::Withdrawn)),
        };
        self.step(scheduler, step);
    }

    pub fn give_up(&mut self, hold: HoldId) {
        let Offered { scheduler, seal, .. } = self.host.offers[&hold];
        let step = match self.processes[scheduler].role {
            Machines::Scheduler(_) => Step::Roster(roster::Input::GiveUp(hold, seal)),
            _ => Step::Ledger(ledger::Input::GiveUp(hold, seal)),
        };
        self.later(0, scheduler, step);
    }

    pub fn released(&mut self, hold: HoldId, cause: ReleaseCause) {
        self.count("released", cause.name());
        let Some(offered) = self.host.offers.get_mut(&hold) else { return };
        let (blocks, scheduler) = (offered.contents.blocks[0].clone(), offered.scheduler);
        let Prompt { instance: index, expected, .. } = offered.prompt;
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
        self.drive_keys(scheduler, keys::Input::Ended(hold, cause));
    }
}
