//! Simulated producer ranks and schedulers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Sabotage;
use super::supervision::In;
use super::world::{
    BLOCKS, Happening, Machines, Pid, Step, Timer, World, address_of, heads_of, layout,
};
use crate::ids::{HoldId, Incarnation, LinkId, PullId};
use crate::layout::Span;
use crate::message::{Answer, Ask, BlockTables, Message, Report};
use crate::protocol::Effects;
use crate::protocol::ledger::{self, Ledger};
use crate::protocol::roster::{self, Roster};
use crate::protocol::supervised::Supervised;
use crate::transport::{Board, GrantId};
use crate::types::Role;

pub(super) struct Rank {
    ledger: Ledger,
    pub board: Board,
    pub heads: Span,
    pub memory: Vec<u64>,
    pub generation: u64,
    /// A pass has no link.
    open_grants: BTreeMap<GrantId, Option<LinkId>>,
    /// Each grant's blocks, and when the last copy under it leaves.
    copies: BTreeMap<GrantId, (BlockTables, Duration)>,
    vouched_until: Option<Instant>,
    /// The grants that sabotaged consumers never waited for.
    unheard_grants: BTreeMap<(LinkId, PullId), GrantId>,
}

impl Rank {
    pub fn is_empty(&self) -> bool {
        self.ledger.is_empty() && !self.has_grants()
    }

    pub fn has_grants(&self) -> bool {
        !self.open_grants.is_empty()
    }

    /// What [`Grant::while_live`](crate::transport::Grant::while_live) checks.
    pub fn serves(&self, now: Instant, grant: GrantId, link: LinkId) -> bool {
        let is_open = self.open_grants.get(&grant).is_some_and(|to| to.is_none_or(|to| to == link));
        is_open && self.vouched_until.is_none_or(|it| now < it)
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
                board: Board::new_at(now, pid as u64, role != Role::Solo),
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

    pub fn drive_ledger(&mut self, pid: Pid, input: ledger::Input) {
        self.supervise(pid, input, LedgerActor);
    }

    pub fn drive_roster(&mut self, pid: Pid, input: roster::Input) {
        self.supervise(pid, input, RosterActor);
    }

    fn close_grant(&mut self, pid: Pid, grant: GrantId) -> Option<ledger::Input> {
        if self.rank(pid).open_grants.remove(&grant) == Some(None)
            && self.sabotage == Some(Sabotage::NoPassClosure)
        {
            return Some(ledger::Input::Drained(grant));
        }
        if self.sabotage != Some(Sabotage::NoBoardErasure) {
            self.rank(pid).board.close(grant);
        }
        let until = self.rank(pid).copies.get(&grant).map_or(Duration::ZERO, |(_, until)| *until);
        let drained = ledger::Input::Drained(grant);
        if until <= self.time || self.sabotage == Some(Sabotage::NoDrain) {
            return Some(drained);
        }
        self.count("grant", "closed in mid-copy");
        self.at(until, Happening::In(pid, Step::Ledger(drained)));
        None
    }

    fn check_not_copying(&mut self, pid: Pid, hold: HoldId) {
        let Machines::Rank(rank) = &self.processes[pid].role else { unreachable!() };
        let mut running = rank.copies.values().filter(|(_, until)| *until > self.time);
        if running.any(|(blocks, _)| self.host.offers[&hold].has_tables(blocks)) {
            self.violate(2, format_args!("hold {hold} ended while it was being copied"));
        }
    }
}

struct LedgerActor;

impl Supervised for In<'_, '_, LedgerActor> {
    type Input = ledger::Input;
    type Effect = ledger::Effect;

    fn decide(&mut self, mut input: ledger::Input) {
        let (now, no_grant) =
            (self.world.clock(self.pid), self.world.sabotage == Some(Sabotage::NoGrant));
        let rank = self.world.rank(self.pid);
        if no_grant
            && let ledger::Input::Request(link, request) = &mut input
            && let Ask::Done { reader, confirm: Some(grant), .. } = &mut request.ask
        {
            *grant = rank.unheard_grants.get(&(*link, reader.pull)).copied().unwrap_or(*grant);
        }
        rank.ledger.handle(now, input);
    }

    fn effects(&mut self) -> &mut Effects<ledger::Effect> {
        &mut self.world.rank(self.pid).ledger.effects
    }

    fn carry_out(&mut self, effect: ledger::Effect) -> Option<ledger::Input> {
        use ledger::Effect;
        let (world, pid) = (&mut *self.world, self.pid);
        if let Effect::Ended { hold, .. } | Effect::Report(_, Report::Ended(hold, _)) = effect {
            world.check_not_copying(pid, hold);
        }
        match effect {
            Effect::Answer(
                link,
                Answer::Granted { pull, grant, .. } | Answer::Grown { pull, grant, .. },
            ) if world.sabotage == Some(Sabotage::NoGrant) => {
                world.rank(pid).unheard_grants.insert((link, pull), grant);
            }
            Effect::Answer(LinkId(u64::MAX), _) => {}
            Effect::Answer(link, answer) => world.send(pid, link, Message::Answer(answer)),
            Effect::Report(link, report) => world.send(pid, link, Message::Report(report)),
            Effect::Alarm(alarm) => world.set(pid, alarm, Timer::Ledger),
            Effect::Await(hold, turn, event) => world.await_kv(pid, hold, turn, &event),
            Effect::OpenGrant { grant, link, blocks, .. } => {
                let rank = world.rank(pid);
                rank.copies.entry(grant).or_default().0 = blocks;
                rank.open_grants.insert(grant, link);
                rank.board.open(grant);
            }
            Effect::CloseGrant(grant) => return world.close_grant(pid, grant),
            Effect::Ended { hold, cause, .. }
                if hold.instance == incarnation_of(pid) && !self.is_repeat =>
            {
                world.released(hold, cause);
            }
            Effect::Ended { hold, .. } if !self.is_repeat => world.share_ended(pid, hold),
            Effect::Demanded { ticket, .. } if !self.is_repeat => {
                world.demanded(pid, ticket.hold())
            }
            Effect::VouchedUntil(until) => {
                world.rank(pid).vouched_until = Some(until);
                world.rank(pid).board.vouch(until);
            }
            Effect::EarlyMessage { .. } => world.count("message", "early"),
            Effect::Synced(generation) => world.synced(pid, generation),
            Effect::Began { .. }
            | Effect::Demanded { .. }
            | Effect::Occupy { .. }
            | Effect::Ended { .. }
            | Effect::Problem(_) => {}
        }
        None
    }

    fn recover(&mut self) {
        self.effects().clear();
        self.world.crash(self.pid);
    }
}

struct RosterActor;

impl In<'_, '_, RosterActor> {
    fn roster(&mut self) -> &mut Roster {
        let Machines::Scheduler(roster) = &mut self.world.processes[self.pid].role else {
            unreachable!()
        };
        roster
    }
}

impl Supervised for In<'_, '_, RosterActor> {
    type Input = roster::Input;
    type Effect = roster::Effect;

    fn decide(&mut self, input: roster::Input) {
        let input = match input {
            roster::Input::LinkLost(link) if self.world.sabotage == Some(Sabotage::NoRankFence) => {
                roster::Input::Report(link, Report::Leave)
            }
            input => input,
        };
        let now = self.world.clock(self.pid);
        self.roster().handle(now, input);
    }

    fn effects(&mut self) -> &mut Effects<roster::Effect> {
        &mut self.roster().effects
    }

    fn carry_out(&mut self, effect: roster::Effect) -> Option<roster::Input> {
        use roster::Effect;
        let (world, pid) = (&mut *self.world, self.pid);
        match effect {
            Effect::Order(link, order) => world.send(pid, link, Message::Order(order)),
            Effect::Alarm(alarm) => world.set(pid, alarm, Timer::Roster),
            Effect::Publish(addresses) => {
                let pids = addresses.map(|it| it.iter().map(|at| at.port().into()).collect());
                world.instances[world.processes[pid].instance].published = pids;
            }
            Effect::Ended { .. } if self.is_repeat => {}
            Effect::Ended { hold, cause, .. } => world.released(hold, cause),
        }
        None
    }

    fn recover(&mut self) {
        self.effects().clear();
        self.world.crash(self.pid);
    }
}
