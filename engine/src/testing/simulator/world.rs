//! The simulated processes, the clock, and the queue of what happens next.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::consumer::Consumer;
use super::host::{Errand, Host, Instance};
use super::network::{Links, Weather};
use super::producer::Rank;
use super::reads::Reading;
use super::{Sabotage, Tally, Violation};
use crate::config::EngineConfig;
use crate::ids::{LinkId, ProducerId};
use crate::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use crate::message::Message;
use crate::protocol::deadlines::Deadlines;
use crate::protocol::keys::{self, Keys};
use crate::protocol::roster::Roster;
use crate::protocol::{Alarm, ledger, roster, session};

pub(super) const HEADS: u32 = 6;
pub(super) const BLOCKS: u32 = 8;
pub(super) const LEASE_MS: u64 = 1000;
pub(super) const PEER_TIMEOUT_MS: u64 = 800;
/// Longer than a retry that queues behind a first attempt keeps a hold, in calm weather.
const MAX_LEASE_MS: u64 = 4500;
/// A long model step. It may outlast a lease and a peer's patience, but not `device_timeout`.
pub(super) const LONG_STEP_MS: u64 = 2500;
/// Requests arrive, and faults strike, within this time.
pub(super) const BUSY_MS: u64 = 2000;
/// The "bounded time" of the second promise.
const HORIZON: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A process's index. One that restarts gets a new one.
pub(super) type Pid = usize;

pub(super) struct Process {
    pub role: Machines,
    /// Made when it first hears of one.
    pub keys: Option<Keys>,
    pub instance: usize,
    pub alive: bool,
    pub paused_until: Duration,
    /// Its clock's reading when the simulation began.
    origin: Instant,
}

pub(super) enum Machines {
    Scheduler(Box<Roster>),
    Rank(Box<Rank>),
    Consumer(Box<Consumer>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    Ledger(ledger::Timer),
    Roster(roster::Timer),
    Keys(keys::Timer),
    Session(ProducerId, session::Timer),
}

/// Something that one process does, unless it is dead, and not while it is paused.
#[derive(Debug)]
pub(super) enum Step {
    Ledger(ledger::Input),
    Roster(roster::Input),
    Keys(keys::Input),
    Session(ProducerId, session::Input),
    Receive(LinkId, Message),
    NoticeLoss(LinkId),
    Join,
    Dial(ProducerId, session::Epoch),
    Read(Box<Reading>),
}

#[derive(Debug)]
pub(super) enum Happening {
    In(Pid, Step),
    Errand(Errand),
}

pub(super) struct World<'a> {
    pub rng: fastrand::Rng,
    pub sabotage: Option<Sabotage>,
    pub config: EngineConfig,
    pub weather: Weather,
    pub time: Duration,
    pub processes: Vec<Process>,
    pub instances: Vec<Instance>,
    pub links: Links,
    pub host: Host,
    seed: u64,
    start: Instant,
    queue: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
    timers: Deadlines<(Pid, Timer)>,
    tally: &'a mut Tally,
    violation: Option<Violation>,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, sabotage: Option<Sabotage>, tally: &'a mut Tally) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut config = EngineConfig {
            lease: Duration::from_millis(LEASE_MS),
            max_lease: Duration::from_millis(MAX_LEASE_MS),
            peer_timeout: Duration::from_millis(PEER_TIMEOUT_MS),
            device_timeout: Duration::from_millis(LONG_STEP_MS + PEER_TIMEOUT_MS),
            key_timeout: Duration::from_millis(LEASE_MS),
            idle_timeout: Duration::from_millis(rng.u64(200..5000)),
            ..EngineConfig::default()
        };
        if sabotage == Some(Sabotage::NoEarlyStaging) {
            config.limits.early_messages = 0;
        }
        Self {
            weather: Weather::draw(&mut rng),
            rng,
            sabotage,
            config,
            time: Duration::ZERO,
            processes: Vec::new(),
            instances: Vec::new(),
            links: Links::default(),
            host: Host::default(),
            seed,
            start: Instant::now(),
            queue: BTreeMap::new(),
            scheduled: 0,
            timers: Deadlines::default(),
            tally,
            violation: None,
        }
    }

    pub fn run(mut self) -> Result<(), Violation> {
        self.populate();
        let mut check_at = Duration::from_millis(BUSY_MS);
        while self.violation.is_none() {
            if self.advance(check_at) {
                continue;
            }
            self.time = check_at;
            check_at += CHECK_INTERVAL;
            match self.unfinished() {
                None => break,
                Some((promise, what)) if self.time > HORIZON => self.violate(promise, what),
                Some(_) => {}
            }
        }
        self.violation.map_or(Ok(()), Err)
    }

    /// Does the next thing, if it is due by `limit`.
    fn advance(&mut self, limit: Duration) -> bool {
        let queued = self.queue.first_key_value().map(|((at, _), _)| *at);
        let horizon = self.start + queued.unwrap_or(limit).min(limit);
        if let Some(due) = self.timers.next().filter(|due| *due <= horizon)
            && let Some((pid, timer)) = self.timers.pop_due(due)
        {
            self.time = self.time.max(due - self.start);
            let step = match timer {
                Timer::Ledger(timer) => Step::Ledger(ledger::Input::Timer(timer)),
                Timer::Roster(timer) => Step::Roster(roster::Input::Timer(timer)),
                Timer::Keys(timer) => Step::Keys(keys::Input::Timer(timer)),
                Timer::Session(from, timer) => Step::Session(from, session::Input::Timer(timer)),
            };
            self.step(pid, step);
            return true;
        }
        let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= limit) else {
            return false;
        };
        self.time = next.key().0;
        match next.remove() {
            Happening::In(pid, step) => self.step(pid, step),
            Happening::Errand(errand) => self.run_errand(errand),
        }
        true
    }

    pub fn step(&mut self, pid: Pid, step: Step) {
        let Process { alive, paused_until, .. } = self.processes[pid];
        if !alive {
            return;
        }
        if paused_until > self.time {
            return self.at(paused_until, Happening::In(pid, step));
        }
        tracing::trace!(time = ?self.time, pid, ?step);
        match step {
            Step::Ledger(input) => self.drive_ledger(pid, input),
            Step::Roster(input) => self.drive_roster(pid, input),
            Step::Keys(input) => self.drive_keys(pid, input),
            Step::Session(producer, input) => self.drive_session(pid, producer, input),
            Step::Receive(link, message) => self.receive(pid, link, message),
            Step::NoticeLoss(link) => self.notice_loss(pid, link),
            Step::Join => self.join(pid),
            Step::Dial(producer, epoch) => self.dial(pid, producer, epoch),
            Step::Read(reading) => self.read(pid, *reading),
        }
    }

    pub fn at(&mut self, time: Duration, happening: Happening) {
        self.scheduled += 1;
        self.queue.insert((time, self.scheduled), happening);
    }

    /// A time from now until `ms` from now.
    pub fn within(&mut self, ms: u64) -> Duration {
        self.time + Duration::from_micros(self.rng.u64(..=ms * 1000))
    }

    pub fn later(&mut self, ms: u64, pid: Pid, step: Step) {
        let time = self.within(ms);
        self.at(time, Happening::In(pid, step));
    }

    /// Whether faults may still strike.
    pub fn is_busy(&self) -> bool {
        self.time < Duration::from_millis(BUSY_MS)
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    /// Starts a process whose clock is up to two hours off the others'.
    pub fn spawn(&mut self, instance: usize, role: impl FnOnce(Instant, Pid) -> Machines) -> Pid {
        let (origin, pid) =
            (self.start + Duration::from_secs(self.rng.u64(..7200)), self.processes.len());
        let role = role(origin + self.time, pid);
        self.processes.push(Process {
            role,
            keys: None,
            instance,
            alive: true,
            paused_until: self.time,
            origin,
        });
        pid
    }

    pub fn clock(&self, pid: Pid) -> Instant {
        self.processes[pid].origin + self.time
    }

    pub fn set<T>(
        &mut self,
        pid: Pid,
        Alarm(timer, due): Alarm<T>,
        owner: impl FnOnce(T) -> Timer,
    ) {
        let due = due.map(|due| self.start + (due - self.processes[pid].origin));
        self.timers.set(Alarm((pid, owner(timer)), due));
    }

    pub fn count(&mut self, what: &'static str, kind: &'static str) {
        *self.tally.entry((what, kind)).or_default() += 1;
    }

    pub fn violate(&mut self, promise: u8, what: impl std::fmt::Display) {
        let what = format!("{what}, at {:?}", self.time);
        self.violation.get_or_insert(Violation { seed: self.seed, promise, what });
    }

    fn unfinished(&self) -> Option<(u8, String)> {
        let leftover = |(pid, process): (Pid, &Process)| {
            let empty = match &process.role {
                Machines::Scheduler(roster) => roster.hold_count() == 0,
                Machines::Rank(rank) => rank.is_empty(),
                Machines::Consumer(consumer) => consumer.is_empty(self.clock(pid)),
            };
            let empty = empty && process.keys.as_ref().is_none_or(Keys::is_empty);
            (process.alive && !empty).then(|| (3, format!("process {pid} still holds something")))
        };
        let errand = self.queue.values().any(|it| matches!(it, Happening::Errand(_)));
        (self.unended().map(|what| (2, what)))
            .or_else(|| self.processes.iter().enumerate().find_map(leftover))
            .or_else(|| errand.then(|| (2, "the hosts are still busy".into())))
    }
}

pub(super) fn address_of(pid: Pid) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], pid as u16))
}

pub(super) fn heads_of(rank: u32, ranks: u32) -> Span {
    Span { start: rank * HEADS / ranks, len: HEADS / ranks, total: HEADS }
}

/// A block holds one token, and a head one "byte" of it, which the simulation stores as a `u64`.
pub(crate) fn layout(rank: u32, ranks: u32) -> Arc<Layout> {
    let heads = heads_of(rank, ranks);
    let block = heads.len.into();
    let strides = Strides { block, kernel_block: block, token: 1, shard: 1 };
    let part = Part::new("layer", "u8", heads, Span::whole(1), strides);
    Arc::new(Layout::new("simulated", vec![Group::new(GroupKind::Full, 1, BLOCKS, vec![part])]))
}
