//! Simulated producer ranks and schedulers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Sabotage;
use super::world::{
    BLOCKS, Happening, Machines, Pid, Step, Timer, World, address_of, heads_of, layout,
};
use crate::Role;
use crate::ids::{HoldId, Incarnation, LinkId, PullId};
use crate::layout::Span;
use crate::protocol::ledger::{self, Ledger};
use crate::protocol::roster::{self, Roster};
use crate::transport::GrantId;
use crate::wire::{Answer, Ask, BlockTables, Message, Report};

pub(super) struct Rank {
    ledger: Ledger,
    pub heads: Span,
    pub memory: Vec<u64>,
    pub generation: u64,
    open_grants: BTreeMap<GrantId, LinkId>,
    /// Each grant's blocks, and when the last copy under it leaves.
    copies: BTreeMap<GrantId, (BlockTables, Duration)>,
    vouched_until: Option<Instant>,
    /// The grants that sabotaged consumers never waited for.
    unheard_grants: BTreeMap<(LinkId, PullId), GrantId>,
}

impl Rank {
    pub fn is_empty(&self) -> bool {
        self.ledger.is_empty() && self.open_grants.is_empty()
    }

    /// What [`Grant::while_live`](crate::transport::Grant::while_live) checks.
    pub fn serves(&self, now: Instant, grant: GrantId, link: LinkId) -> bool {
        self.open_grants.get(&grant) == Some(&link) && self.vouched_until.is_none_or(|it| now < it)
    }

    pub fn copy_until(&mut self, grant: GrantId, time: Duration) {
        self.copies.entry(grant).and_modify(|(_, until)| *until = time.max(*until));
    }
}

pub(super) fn incarnation_of(pid: Pid) -> Incarnation {
    Incarnation(pid as u64)
}

impl World<'_> {
    pub fn start_scheduler(&mut self, instance: usize, ranks: u32) -> Pid {
        let config = self.config.clone();
        self.spawn(instance, |_, pid| {
            Machines::Scheduler(Box::new(Roster::new(&config, ranks, incarnation_of(pid))))
        })
    }

    pub fn start_rank(&mut self, instance: usize, role: Role) -> Pid {
        let (config, heads) = (self.config.clone(), heads_of(role.rank(), role.ranks()));
        let pid = self.spawn(instance, |now, pid| {
            Machines::Rank(Box::new(Rank {
                ledger: Ledger::new(now, &config, role, incarnation_of(pid), address_of(pid)),
                heads,
                memory: vec![0; (BLOCKS * heads.len) as usize],
                generation: 0,
                open_grants: BTreeMap::new(),
                copies: BTreeMap::new(),
                vouched_until: None,
                unheard_grants: BTreeMap::new(),
            }))
        });
        self.drive_ledger(pid, ledger::Input::Registered(layout(role.rank(), role.ranks())));
        if role != Role::Solo {
            self.later(100, pid, Step::Join);
        }
        pid
    }

    pub fn rank(&mut self, pid: Pid) -> &mut Rank {
        let Machines::Rank(rank) = &mut self.processes[pid].role else { unreachable!() };
        rank
    }

    pub fn join(&mut self, pid: Pid) {
        let scheduler = self.instances[self.processes[pid].instance].scheduler;
        if !self.processes[scheduler].alive {
            return self.later(250, pid, Step::Join);
        }
        let link = self.links.open(pid, scheduler);
        self.drive_ledger(pid, ledger::Input::SchedulerLinked(link));
    }

    pub fn drive_ledger(&mut self, pid: Pid, mut input: ledger::Input) {
        let (now, no_grant) = (self.clock(pid), self.sabotage == Some(Sabotage::NoGrant));
        let rank = self.rank(pid);
        if no_grant
            && let ledger::Input::Request(link, request) = &mut input
            && let Ask::Done { reader, confirm: Some(grant), .. } = &mut request.ask
        {
            *grant = rank.unheard_grants.get(&(*link, reader.pull)).copied().unwrap_or(*grant);
        }
        rank.ledger.handle(now, input);
        while let Some(effect) = self.rank(pid).ledger.effects.pop_front() {
            use ledger::Effect;
            match effect {
                Effect::Ended { hold, .. } | Effect::Report(_, Report::Ended(hold, _)) => {
                    self.check_not_copying(pid, hold);
                }
                _ => {}
            }
            match effect {
                Effect::Answer(link, Answer::Granted { pull, grant, .. }) if no_grant => {
                    self.rank(pid).unheard_grants.insert((link, pull), grant);
                }
                Effect::Answer(LinkId(u64::MAX), _) => {}
                Effect::Answer(link, answer) => self.send(pid, link, Message::Answer(answer)),
                Effect::Report(link, report) => self.send(pid, link, Message::Report(report)),
                Effect::Alarm(alarm) => self.set(pid, alarm, Timer::Ledger),
                Effect::Await(hold, _) => self.await_kv(pid, hold),
                Effect::OpenGrant { grant, link, blocks, .. } => {
                    self.rank(pid).copies.insert(grant, (blocks, Duration::ZERO));
                    self.rank(pid).open_grants.insert(grant, link);
                }
                Effect::CloseGrant(grant) => self.close_grant(pid, grant),
                Effect::Ended { hold, cause, .. } if hold.instance == incarnation_of(pid) => {
                    self.released(hold, cause);
                }
                Effect::VouchedUntil(until) => self.rank(pid).vouched_until = Some(until),
                Effect::Staged { .. } => self.count("message", "early"),
                Effect::Synced(generation) => self.synced(pid, generation),
                Effect::Began { .. } | Effect::Ended { .. } | Effect::Problem(_) => {}
            }
        }
    }

    fn close_grant(&mut self, pid: Pid, grant: GrantId) {
        self.rank(pid).open_grants.remove(&grant);
        let (now, until) = (self.clock(pid), self.rank(pid).copies[&grant].1);
        let drained = ledger::Input::Drained(grant);
        if until <= self.time || self.sabotage == Some(Sabotage::NoDrain) {
            return self.rank(pid).ledger.handle(now, drained);
        }
        self.count("grant", "closed in mid-copy");
        self.at(until, Happening::In(pid, Step::Ledger(drained)));
    }

    fn check_not_copying(&mut self, pid: Pid, hold: HoldId) {
        let (time, held) = (self.time, self.host.blocks_of(hold));
        let mut copies = self.rank(pid).copies.values();
        if copies.any(|(blocks, until)| Arc::ptr_eq(blocks, &held) && *until > time) {
            self.violate(2, format_args!("hold {hold} ended while it was being copied"));
        }
    }

    pub fn drive_roster(&mut self, pid: Pid, input: roster::Input) {
        let now = self.clock(pid);
        let Machines::Scheduler(roster) = &mut self.processes[pid].role else { unreachable!() };
        match input {
            roster::Input::LinkLost(link) if self.sabotage == Some(Sabotage::NoRankFence) => {
                roster.handle(now, roster::Input::Report(link, Report::Leave));
            }
            input => roster.handle(now, input),
        }
        for effect in std::mem::take(&mut roster.effects) {
            use roster::Effect;
            match effect {
                Effect::Order(link, order) => self.send(pid, link, Message::Order(order)),
                Effect::Alarm(alarm) => self.set(pid, alarm, Timer::Roster),
                Effect::Publish(addresses) => {
                    let pids = addresses.map(|it| it.iter().map(|at| at.port().into()).collect());
                    self.instances[self.processes[pid].instance].published = pids;
                }
                Effect::Ended { hold, cause, .. } => self.released(hold, cause),
            }
        }
    }
}
