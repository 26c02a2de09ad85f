//! A consumer's dealings with one incarnation of one producer instance.

mod absence;
mod claims;
mod pulls;
mod searches;
mod source;
mod telling;
#[cfg(test)]
mod tests;
mod vetting;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::absence::Absence;
use self::claims::OpenClaim;
use self::pulls::OpenPull;
pub(crate) use self::searches::Search;
use self::source::Grant;
use self::vetting::Fitting;
pub(crate) use self::vetting::Readers;
use super::{Alarm, Effects};
use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, PullId};
use crate::message::{Answer, Ask, BlockTables, Request, Seek};
use crate::plan::{Fit, Increment, Plan};
use crate::ticket::Ticket;
use crate::transfer::Transfer;
use crate::transport::GrantId;
use crate::types::{Claim, Event, Pull, PullStatus};

/// Counts the session's connections, so that word from an earlier one is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

#[derive(Clone, Debug)]
pub(crate) enum Input {
    /// With the layouts that it must fit, if the host has given them.
    Claim(Claim, Option<Readers>),
    Search(Search),
    Release(ClaimId),
    /// The id names nothing at the producer; it is how the engine waits for this to be sent.
    GiveUp(ClaimId, Ticket),
    Pull(PullId, Arc<Pull>),
    Cancel(PullId),
    /// This many ranks have been reached.
    Linked(Epoch, u32),
    Planned(Epoch, Result<Arc<Plan>, Error>),
    Fitted(Epoch, Readers, Result<Fit, Error>),
    Answer(Epoch, u32, Answer),
    /// A link could not be made.
    Unreached(Epoch, Error),
    /// A link broke.
    Lost(Epoch, Error),
    ReadDone(PullId, u32, Result<Delivery, Error>),
    Timer(Timer),
    /// Fails everything, and hangs up once the producer has been told.
    Reset(Error),
}

impl Input {
    /// Whether it is work that has ended before it was begun, as when a session is replaced while
    /// more is on its way to it.
    pub fn is_stale(
        &self,
        has_claim: impl Fn(ClaimId) -> bool,
        has_pull: impl Fn(PullId) -> bool,
    ) -> bool {
        match self {
            Self::Claim(claim, _) => !has_claim(claim.id),
            Self::Search(search) => !has_claim(search.seek.claim),
            Self::Pull(pull, _) => !has_pull(*pull),
            _ => false,
        }
    }
}

/// How one rank's bytes arrived.
#[derive(Clone, Debug)]
pub(crate) struct Delivery {
    pub bytes: u64,
    pub transport: Arc<str>,
    pub path: Option<String>,
    /// Whether the grant is known to have lasted, so that the producer need not be asked.
    pub confirmed: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Effect {
    Dial(Epoch),
    /// Plans, taking this turn among the producer's replicas.
    Plan(Epoch, u32),
    /// Works out whether these readers could pull from the producer.
    Fit(Epoch, Readers),
    /// Only one of the two sides has a fingerprint.
    WarnOfNamesAlone,
    /// Drops the links, the plan and the transports' connections, as a unit.
    HangUp,
    Send(u32, Request),
    Seek(Seek),
    /// A search has become this claim, which the session of its ticket's producer takes over.
    Found(Claim, Option<Readers>),
    /// The pull has been waiting for its offer to grow, which is no sign of a slow producer.
    Streams(PullId),
    Read(ReadOrder),
    StopReads(PullId),
    Alarm(Alarm<Timer>),
    Event(Event),
    /// A claim or a give-up has ended, with nothing to tell the host.
    Settled(ClaimId),
}

#[derive(Clone, Debug)]
pub(crate) struct ReadOrder {
    pub pull: PullId,
    pub rank: u32,
    pub grant: GrantId,
    pub request: Arc<Pull>,
    /// Whether the pull has not read from this rank before.
    pub is_first: bool,
    plan: Arc<Plan>,
    offered: BlockTables,
    increment: Increment,
}

impl ReadOrder {
    /// What [`transfer`](Self::transfer) has to walk.
    pub fn block_count(&self) -> usize {
        let wanted = self.request.wanted.iter().map(|wanted| &wanted.blocks);
        wanted.chain(&*self.offered).map(Vec::len).sum()
    }

    pub fn transfer(&self) -> Result<Transfer, Error> {
        let Pull { claim, wanted, .. } = &*self.request;
        let tokens = claim.ticket.tokens();
        if self.is_first {
            self.plan.check_wanted(wanted, tokens)?;
        }
        self.plan.increment(self.rank, tokens, &self.offered, wanted, &self.increment)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    Renew(ClaimId),
    Unanswered(PullId),
    Unfound(ClaimId),
    Idle,
    /// A claim on an absent producer has waited enough.
    Hurry(ClaimId),
    Probe,
    Deferred,
}

enum Links {
    Down,
    Dialling {
        unsent: Vec<Request>,
        give_ups: Vec<ClaimId>,
        /// Whether the links are wanted for nothing but these.
        last_words: bool,
    },
    Up {
        ranks: u32,
        plan: Planning,
        fitting: Option<Fitting>,
    },
}

enum Planning {
    NotAsked,
    Asked,
    Done(Result<Arc<Plan>, Error>),
}

pub(crate) struct Session {
    pub effects: Effects<Effect>,
    producer: SocketAddr,
    rank: u32,
    peer_timeout: Duration,
    device_timeout: Duration,
    idle_timeout: Duration,
    key_timeout: Duration,
    unsent_limit: usize,
    /// The newest that a claim came with.
    readers: Option<Readers>,
    requires_fingerprint: bool,
    has_warned: bool,
    /// Since the producer let a claim time out, until it is heard from.
    absence: Option<Absence>,
    epoch: Epoch,
    links: Links,
    claims: BTreeMap<ClaimId, OpenClaim>,
    pulls: BTreeMap<PullId, OpenPull>,
    /// Each with when it began.
    searches: BTreeMap<ClaimId, (Search, Instant)>,
    /// Pulls that have asked for a grant again, by the claim that the answer names.
    overdue: BTreeSet<(ClaimId, PullId)>,
    /// Requests, each with its rank, that wait for the next one. There is one for each read at most.
    deferred: Vec<(u32, Request)>,
    /// The latest that these links were given. Nothing says that they have arrived.
    farewells: VecDeque<Request>,
    last_used: Instant,
}

impl Session {
    pub fn new(now: Instant, config: &EngineConfig, rank: u32, producer: SocketAddr) -> Self {
        Self {
            effects: Effects::new(),
            producer,
            rank,
            peer_timeout: config.peer_timeout,
            device_timeout: config.device_timeout,
            idle_timeout: config.idle_timeout,
            key_timeout: config.key_timeout,
            unsent_limit: config.limits.pulls,
            requires_fingerprint: config.require_fingerprint,
            readers: None,
            has_warned: false,
            absence: None,
            epoch: Epoch::default(),
            links: Links::Down,
            claims: BTreeMap::new(),
            pulls: BTreeMap::new(),
            searches: BTreeMap::new(),
            overdue: BTreeSet::new(),
            deferred: Vec::new(),
            farewells: VecDeque::new(),
            last_used: now,
        }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        if !matches!(input, Input::Timer(Timer::Idle)) {
            self.last_used = now;
        }
        match input {
            Input::Claim(claim, readers) => self.claim(now, claim, readers),
            Input::Search(search) => self.search(now, search),
            Input::Release(id) => self.release(id),
            Input::GiveUp(id, ticket) => self.give_up(id, &ticket),
            Input::Pull(id, pull) => self.pull(now, id, pull),
            Input::Cancel(id) => {
                self.fail_pull(id, Error::new(ErrorKind::Cancelled, "the pull was cancelled"));
            }
            Input::Linked(epoch, ranks) if epoch == self.epoch => self.linked(now, ranks),
            Input::Planned(epoch, plan) if epoch == self.epoch => self.planned(now, plan),
            Input::Answer(epoch, rank, answer) if epoch == self.epoch => {
                self.answer(now, rank, answer);
            }
            Input::Fitted(epoch, readers, fit) if epoch == self.epoch => self.fitted(&readers, fit),
            Input::Lost(epoch, error) if epoch == self.epoch => self.lost(now, error),
            Input::Unreached(epoch, error) if epoch == self.epoch => _ = self.part(now, error),
            Input::Linked(..)
            | Input::Planned(..)
            | Input::Fitted(..)
            | Input::Answer(..)
            | Input::Unreached(..)
            | Input::Lost(..) => {}
            Input::ReadDone(id, rank, outcome) => self.read_done(now, id, rank, outcome),
            Input::Timer(Timer::Renew(id)) => self.renew(now, id),
            Input::Timer(Timer::Unanswered(id)) => self.check_answered(now, id),
            Input::Timer(Timer::Unfound(id)) => self.unfound(id),
            Input::Timer(Timer::Idle) => self.check_idle(now),
            Input::Timer(Timer::Hurry(id)) => self.fail_if_absent(id),
            Input::Timer(Timer::Probe) => self.probe(now),
            Input::Timer(Timer::Deferred) => self.send_deferred(),
            Input::Reset(error) => self.reset(&error),
        }
        debug_assert!(!self.is_down() || !self.has_work());
        debug_assert!(self.overdue.len() <= self.pulls.len());
    }

    /// Forgets everything, for a session whose state is in doubt, and hangs up. Returns the error
    /// that the caller must end its claims and pulls with.
    pub fn replace(&mut self, now: Instant, config: &EngineConfig) -> Error {
        *self = Self { epoch: self.epoch, ..Self::new(now, config, self.rank, self.producer) };
        self.hang_up();
        Error::new(ErrorKind::PeerLost, format!("hung up on {} after a panic", self.producer))
    }

    /// Whether it has neither links nor work, and can be dropped.
    pub fn is_down(&self) -> bool {
        matches!(self.links, Links::Down) && self.absence.is_none()
    }

    pub fn claim_count(&self) -> usize {
        self.claims.len() + self.searches.len()
    }

    fn has_work(&self) -> bool {
        self.claim_count() > 0 || !self.pulls.is_empty()
    }

    pub fn pulls(&self, now: Instant) -> Vec<PullStatus> {
        self.pulls.values().map(|pull| pull.status(now, self.producer)).collect()
    }

    fn ranks(&self) -> Option<u32> {
        if let Links::Up { ranks, .. } = self.links { Some(ranks) } else { None }
    }

    fn dial(&mut self) {
        match &mut self.links {
            Links::Down => {
                let (unsent, give_ups) = Default::default();
                self.links = Links::Dialling { unsent, give_ups, last_words: false };
                self.effects.push_back(Effect::Dial(self.epoch));
            }
            Links::Dialling { last_words, .. } => *last_words = false,
            Links::Up { .. } => {}
        }
    }

    fn give_up(&mut self, id: ClaimId, ticket: &Ticket) {
        self.dial();
        self.tell_all(Request::new(ticket, Ask::Release(None)));
        match &mut self.links {
            Links::Dialling { give_ups, .. } => give_ups.push(id),
            Links::Up { .. } | Links::Down => self.effects.push_back(Effect::Settled(id)),
        }
    }

    fn linked(&mut self, now: Instant, ranks: u32) {
        let Links::Dialling { unsent, give_ups, last_words } = &mut self.links else { return };
        let (unsent, give_ups, last_words) =
            (std::mem::take(unsent), std::mem::take(give_ups), *last_words);
        self.links = Links::Up { ranks, plan: Planning::NotAsked, fitting: None };
        self.absence = None;
        // Claims go first, so that a sibling's release cannot end the hold before they keep it.
        for id in self.claims.keys().copied().collect::<Vec<_>>() {
            self.renew(now, id);
        }
        unsent.into_iter().for_each(|request| self.tell_all(request));
        self.effects.extend(give_ups.into_iter().map(Effect::Settled));
        if last_words {
            return self.hang_up();
        }
        self.send_searches(now);
        self.start_pulls(now);
        self.check_idle(now);
    }

    fn planned(&mut self, now: Instant, outcome: Result<Arc<Plan>, Error>) {
        let Links::Up { plan, .. } = &mut self.links else { return };
        let passing = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Incompatible);
        *plan = Planning::Done(outcome);
        self.start_pulls(now);
        if passing && let Links::Up { plan, .. } = &mut self.links {
            *plan = Planning::NotAsked;
        }
    }

    fn answer(&mut self, now: Instant, rank: u32, answer: Answer) {
        self.absence = None;
        match answer {
            Answer::Kept(id, fingerprint) => {
                self.claim_kept(id, rank, fingerprint.as_ref());
                self.still_computing(now, id, rank);
            }
            Answer::Reserved { claim, grant, blocks, fingerprint } => {
                self.claim_reserved(claim, (rank, grant), blocks, fingerprint.clone());
                self.claim_kept(claim, rank, fingerprint.as_ref());
            }
            Answer::Over(id) => self.claim_over(id, rank),
            Answer::ClaimRefused(id, error) => self.claim_refused(id, rank, error),
            Answer::Granted { pull, grant, blocks, fingerprint, attachment } => {
                let grant = Grant { id: grant, blocks, mark: None, attachment };
                self.granted(now, pull, rank, grant, fingerprint.as_ref());
            }
            Answer::Grown { pull, grant, blocks, mark, fingerprint } => {
                let grant = Grant { id: grant, blocks, mark: Some(mark), attachment: None };
                self.granted(now, pull, rank, grant, fingerprint.as_ref());
            }
            Answer::Lasted(pull) => self.lasted(now, pull, rank),
            Answer::PullRefused(pull, error) => self.fail_pull(pull, error),
            Answer::Found(id, ticket) => self.found(id, ticket),
        }
    }

    fn check_idle(&mut self, now: Instant) {
        if self.ranks().is_none() {
            return;
        }
        if self.has_work() {
            self.last_used = now;
        }
        let due = self.last_used + self.idle_timeout;
        if due <= now {
            return self.hang_up();
        }
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Idle, Some(due))));
    }

    fn reset(&mut self, error: &Error) {
        self.absence = None;
        self.fail_all(error);
        match &mut self.links {
            // Otherwise the holds would stay until their leases end.
            Links::Dialling { unsent, last_words, .. } if !unsent.is_empty() => *last_words = true,
            _ => self.hang_up(),
        }
    }

    fn fail_all(&mut self, error: &Error) {
        while let Some(&id) = self.pulls.keys().next() {
            self.fail_pull(id, error.clone());
        }
        while let Some(&id) = self.claims.keys().chain(self.searches.keys()).next() {
            self.fail_claim(id, error.clone());
        }
    }

    fn hang_up(&mut self) {
        if let Links::Dialling { give_ups, .. } = std::mem::replace(&mut self.links, Links::Down) {
            self.effects.extend(give_ups.into_iter().map(Effect::Settled));
        }
        self.absence = None;
        (self.deferred, self.farewells) = Default::default();
        self.epoch.0 += 1;
        self.effects.extend([Effect::Alarm(Alarm(Timer::Idle, None)), Effect::HangUp]);
    }

    fn unanswered(&self, what: &str) -> Error {
        let Self { producer, peer_timeout, .. } = self;
        let message = format!("{producer} did not answer a {what} within {peer_timeout:?}");
        Error::new(ErrorKind::PeerLost, message)
    }
}
