//! A producer rank's holds: who keeps them, who reads them, and when they end.

mod early;
mod families;
mod growth;
mod hold;
mod issued;
mod lockstep;
mod membership;
mod readiness;
mod requests;
mod seen;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::early::Early;
use self::families::Families;
pub(crate) use self::growth::Growth;
use self::hold::Hold;
use self::issued::Issued;
use self::membership::Membership;
pub(crate) use self::readiness::Extent;
use self::readiness::Written;
use self::seen::Seen;
use self::steps::Steps;
use super::recent::Recent;
use super::{Alarm, Effects};
use crate::config::limits::STATUS_ROWS;
use crate::config::{EngineConfig, Limits, check_duration};
use crate::error::Error;
use crate::ids::{Digest, HoldId, Incarnation, LinkId};
use crate::layout::Layout;
use crate::memory::DeviceEvent;
use crate::message::{
    Answer, BlockTables, Contents, HoldTerms, Order, Reader, Report, Request, Seating,
};
use crate::ticket::{Seal, Ticket};
use crate::transport::GrantId;
use crate::types::{HoldStatus, ReleaseCause, Role};

#[derive(Clone, Debug)]
pub(crate) enum Input {
    /// An offer by this same engine.
    Offer(HoldTerms, Option<Arc<dyn DeviceEvent>>),
    Advance(HoldId, Growth),
    /// The end of a growing offer by this same engine, or of this rank's share of one in lockstep.
    Complete(HoldId, Contents, Option<Arc<dyn DeviceEvent>>),
    Withdraw(HoldId, ReleaseCause),
    /// The host of a rank wants the blocks of its share back.
    WithdrawShare(HoldId),
    Recall(HoldId),
    /// With the seal of the ticket that names it.
    GiveUp(HoldId, Seal),
    /// Offers that arrive from now on wait for this, and those of these requests for nothing later.
    WaitFor(Vec<Arc<str>>, Arc<dyn DeviceEvent>),
    /// The event that a hold waited for in this turn has completed; or the hold cannot be served.
    Ready(HoldId, Result<u64, Error>),
    /// No copy runs under this closed grant any more.
    Drained(GrantId),
    Registered(Arc<Layout>),
    /// The cache has gone, and the next one has this generation.
    Deregistered(u64),
    Request(LinkId, Request),
    SchedulerLinked(LinkId),
    Order(LinkId, Order),
    LinkLost(LinkId),
    Timer(Timer),
    Stop,
}

#[derive(Clone, Debug)]
pub(crate) enum Effect {
    Answer(LinkId, Answer),
    Report(LinkId, Report),
    Alarm(Alarm<Timer>),
    /// [`Input::Ready`] answers it, naming this turn.
    Await(HoldId, u64, Arc<dyn DeviceEvent>),
    /// A scheduler's offer has reached this rank.
    Began {
        hold: HoldId,
        request: Arc<str>,
    },
    /// A consumer has begun to pull an offer in lockstep.
    Demanded {
        request: Arc<str>,
        ticket: Box<Ticket>,
    },
    /// These tokens are now the ones on offer. The host's own offer has said so already.
    Occupy {
        hold: HoldId,
        tokens: u32,
        blocks: BlockTables,
    },
    /// Opens a grant, or widens one that is open.
    OpenGrant {
        grant: GrantId,
        /// A pass has none, and serves whoever names it.
        link: Option<LinkId>,
        tokens: u32,
        blocks: BlockTables,
    },
    /// No copy starts under the grant once this has been carried out. [`Input::Drained`] answers it.
    CloseGrant(GrantId),
    Ended {
        hold: HoldId,
        request: Arc<str>,
        cause: ReleaseCause,
    },
    /// Grants last no longer than this, unless the scheduler vouches again.
    VouchedUntil(Instant),
    /// No offer will be stamped with a generation before this one.
    Synced(u64),
    /// An offer could not be taken, or the scheduler does not want this rank.
    Problem(Error),
    /// A request has come before its offer.
    EarlyMessage {
        kept: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    Lease(u64),
    Early(u64),
    EarlyAdvances(HoldId),
    Family(Digest),
    Beat,
}

pub(crate) struct Ledger {
    pub effects: Effects<Effect>,
    role: Role,
    seat: Seating,
    started_at: Instant,
    limits: Limits,
    /// How long early messages wait.
    lease: Duration,
    max_lease: Duration,
    beat_interval: Duration,

    /// Whose holds these are. A rank learns it from its scheduler.
    instance: Option<Incarnation>,
    membership: Option<Membership>,
    layout: Option<Arc<Layout>>,
    generation: u64,
    steps: Steps,
    stopped: bool,

    holds: HashMap<u64, Hold>,
    /// Holds that serve nobody any more, but out of which a copy may still be running.
    ending: BTreeMap<HoldId, (Hold, ReleaseCause)>,
    holds_by_link: HashMap<LinkId, BTreeSet<u64>>,
    seen: Seen,
    early: Early,
    early_advances: HashMap<HoldId, Vec<Growth>>,
    families: Families,
    causes: Recent<HoldId, ReleaseCause>,
    lasted: Recent<(GrantId, Reader), ()>,
    issued: Issued,
}

impl Ledger {
    pub fn new(
        now: Instant,
        config: &EngineConfig,
        role: Role,
        me: Incarnation,
        address: SocketAddr,
    ) -> Self {
        Self {
            effects: Effects::new(),
            role,
            seat: Seating {
                instance_name: config.instance.clone(),
                rank: role.rank(),
                ranks: role.ranks(),
                address,
            },
            started_at: now,
            limits: config.limits,
            lease: config.lease,
            max_lease: config.max_lease,
            beat_interval: config.peer_timeout / 4,
            instance: (role == Role::Solo).then_some(me),
            membership: None,
            layout: None,
            generation: 0,
            steps: Steps::default(),
            stopped: false,
            holds: HashMap::new(),
            ending: BTreeMap::new(),
            holds_by_link: HashMap::new(),
            seen: Seen::default(),
            early: Early::new(config.limits.early_messages),
            early_advances: HashMap::new(),
            families: Families::new(config.limits.holds),
            causes: Recent::default(),
            lasted: Recent::default(),
            issued: Issued::default(),
        }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::Offer(terms, after) => self.offer(now, terms, after),
            Input::Withdraw(hold, cause) if self.owns(hold) => self.end(now, hold.number, cause),
            Input::Ready(hold, outcome) if self.owns(hold) => self.ready(now, hold.number, outcome),
            Input::Recall(hold) if self.owns(hold) => self.recall(now, hold.number),
            Input::GiveUp(hold, seal) if self.owns(hold) => {
                if self.holds.get(&hold.number).is_some_and(|it| it.terms.has_seal(seal)) {
                    self.give_up(now, hold.number);
                }
            }
            Input::Complete(hold, contents, after) if self.owns(hold) => {
                self.host_completes(now, hold.number, contents, after);
            }
            Input::WithdrawShare(hold) if self.owns(hold) => self.withdraw_share(now, hold.number),
            Input::Withdraw(..)
            | Input::WithdrawShare(_)
            | Input::Recall(_)
            | Input::GiveUp(..)
            | Input::Ready(..)
            | Input::Complete(..) => {}
            Input::Advance(hold, growth) => self.advance(now, hold, growth),
            Input::Drained(grant) => self.drained(grant),
            Input::WaitFor(requests, event) => self.steps.push(requests, event),
            Input::Registered(layout) => self.layout = Some(layout),
            Input::Deregistered(generation) => {
                (self.layout, self.steps, self.generation) = (None, Steps::default(), generation);
                self.early_advances.clear();
                self.end_all(now, ReleaseCause::Deregistered);
                self.beat(now);
            }
            Input::Request(link, request) => self.request(now, link, request),
            Input::SchedulerLinked(link) => self.join(now, link),
            Input::Order(link, order) => self.order(now, link, order),
            Input::LinkLost(link) => {
                self.lose_scheduler(now, link);
                self.lose_consumer(now, link);
            }
            Input::Timer(timer) => self.timer(now, timer),
            Input::Stop => {
                (self.stopped, self.steps) = (true, Steps::default());
                self.early_advances.clear();
                self.end_all(now, ReleaseCause::Shutdown);
                self.leave_if_done();
            }
        }
        debug_assert!(!self.stopped || self.holds.is_empty());
        debug_assert!(self.layout.is_some() || self.holds.is_empty());
        debug_assert!(self.ending.keys().next().is_none_or(|hold| self.issued.any_for(*hold)));
    }

    pub fn hold_count(&self) -> usize {
        self.holds.len() + self.ending.len()
    }

    pub fn early_count(&self) -> usize {
        self.early.len()
    }

    pub fn oldest_holds(&self, now: Instant) -> Vec<HoldStatus> {
        let ending = self.ending.values().map(|(hold, _)| hold);
        let mut holds: Vec<_> = self.holds.values().chain(ending).collect();
        holds.sort_unstable_by_key(|hold| hold.terms.hold);
        holds.into_iter().take(STATUS_ROWS).map(|hold| hold.status(now)).collect()
    }

    pub fn holds_for(&self, request: &str) -> Vec<HoldId> {
        let terms = self.holds.values().map(|hold| &hold.terms);
        terms.filter(|terms| *terms.request == *request).map(|terms| terms.hold).collect()
    }

    fn owns(&self, hold: HoldId) -> bool {
        self.instance == Some(hold.instance)
    }

    fn live_numbers(&self) -> BTreeSet<u64> {
        self.holds.keys().copied().collect()
    }

    fn offer(&mut self, now: Instant, terms: HoldTerms, after: Option<Arc<dyn DeviceEvent>>) {
        let (id, number) = (terms.hold, terms.hold.number);
        if self.seen.contains(number) {
            return self.offer_again(now, terms);
        }
        if !terms.is_growing && (terms.lockstep.is_some() || self.early_advances.contains_key(&id))
        {
            // It became whole before this rank heard of it, and still waits for this rank's share, or
            // for its advances' events.
            let growing =
                HoldTerms { contents: Contents::default(), is_growing: true, ..terms.clone() };
            self.offer(now, growing, after);
            return self.scheduler_completes(now, number, terms.contents);
        }
        let admission = self.admit(&terms);
        if self.role != Role::Solo {
            let (request, blocks) = (terms.request.clone(), terms.contents.blocks.clone());
            let occupy = Effect::Occupy { hold: id, tokens: terms.tokens, blocks };
            self.effects.extend([Effect::Began { hold: id, request }, occupy]);
        }
        let (written, after) = match terms.is_growing {
            true => (Written::Some(Extent::default()), after),
            false => (Written::All, after.or_else(|| self.steps.event_for(&terms.request))),
        };
        let sibling_released =
            terms.family.is_some_and(|family| self.families.join(family, number));
        let mut hold = Hold::new(now, terms, self.max_lease);
        hold.release = sibling_released.then_some(ReleaseCause::Sibling);
        let news = hold.readiness.expect(written, after);
        hold.renew(now, &mut self.effects);
        self.holds.insert(number, hold);
        self.seen.insert(number);

        match admission {
            Ok(()) => self.effects.extend(news.awaited_by(id)),
            Err(cause) => self.end(now, number, cause),
        }
        self.replay_early_advances(now, id);
        self.replay_early(now, number);
        self.settle(now, number);
    }

    /// A scheduler repeats an offer that has become whole, and one whose end it has not heard of.
    fn offer_again(&mut self, now: Instant, terms: HoldTerms) {
        let id = terms.hold;
        if !self.holds.contains_key(&id.number) && !self.ending.contains_key(&id) {
            let cause = self.causes.get(&id).copied().unwrap_or(ReleaseCause::Expired);
            self.report(Report::Ended(id, cause));
        } else if !terms.is_growing {
            self.scheduler_completes(now, id.number, terms.contents);
        }
    }

    fn admit(&mut self, terms: &HoldTerms) -> Result<(), ReleaseCause> {
        if self.stopped {
            return Err(ReleaseCause::Shutdown);
        }
        if terms.generation != self.generation {
            return Err(ReleaseCause::Deregistered);
        }
        let checked = match &self.layout {
            None => Err(Error::invalid("no cache is registered")),
            Some(_) if self.hold_count() >= self.limits.holds => {
                Err(Error::invalid(format!("`limits.holds` ({}) is reached", self.limits.holds)))
            }
            Some(_) if terms.is_growing => Ok(()),
            Some(layout) => layout.check_offer(terms.tokens, &terms.contents.blocks),
        };
        checked.and(check_duration("lease", terms.lease).map_err(Error::invalid)).map_err(|error| {
            self.effects.push_back(cannot_take(terms, &error));
            ReleaseCause::Refused
        })
    }

    fn ready(&mut self, now: Instant, number: u64, outcome: Result<u64, Error>) {
        let Some(hold) = self.holds.get_mut(&number) else { return };
        match outcome {
            Ok(turn) => {
                let news = hold.readiness.event_completed(turn);
                hold.spread(now, news, &mut self.issued, &mut self.effects);
            }
            Err(error) => self.refuse_hold(now, number, &error),
        }
    }

    fn refuse_hold(&mut self, now: Instant, number: u64, error: &Error) {
        self.effects.extend(self.holds.get(&number).map(|hold| cannot_take(&hold.terms, error)));
        self.end(now, number, ReleaseCause::Refused);
    }

    fn recall(&mut self, now: Instant, number: u64) {
        if let Some(hold) = self.holds.get_mut(&number) {
            hold.recall(now, &mut self.effects);
            self.settle(now, number);
        }
    }

    fn give_up(&mut self, now: Instant, number: u64) {
        if let Some(hold) = self.holds.get_mut(&number) {
            hold.give_up();
            self.settle(now, number);
        }
    }

    fn timer(&mut self, now: Instant, timer: Timer) {
        match timer {
            Timer::Lease(number) => self.expire(now, number),
            Timer::Early(number) => self.expire_early(number),
            Timer::EarlyAdvances(hold) => _ = self.early_advances.remove(&hold),
            Timer::Family(family) => self.families.forget_if_empty(family),
            Timer::Beat => self.beat(now),
        }
    }

    /// Nobody renews the siblings of a hold whose request is queueing, so they live on its claim.
    fn expire(&mut self, now: Instant, number: u64) {
        let Some(hold) = self.holds.get(&number).filter(|hold| hold.expires <= now) else { return };
        let waits_for_sibling = !hold.is_kept()
            && hold.terms.family.is_some_and(|family| self.families.is_kept(family));
        if waits_for_sibling && let Some(hold) = self.holds.get_mut(&number) {
            hold.renew(now, &mut self.effects);
            if hold.expires > now {
                return;
            }
        }
        self.end(now, number, ReleaseCause::Expired);
    }

    /// Follows every change to who keeps a hold. Passes a release on to the hold's siblings, and
    /// ends those of them that nothing keeps.
    fn settle(&mut self, now: Instant, number: u64) {
        let Some(hold) = self.holds.get(&number) else { return };
        if let Some(family) = hold.terms.family {
            self.families.note(family, number, hold.is_kept());
        }
        if hold.release.is_none() {
            return;
        }
        let siblings = hold.terms.family.map(|family| self.families.release(family));
        for number in siblings.into_iter().flatten().chain([number]) {
            let Some(hold) = self.holds.get_mut(&number) else { continue };
            let cause = *hold.release.get_or_insert(ReleaseCause::Sibling);
            if !hold.is_kept() {
                self.end(now, number, cause);
            }
        }
    }

    /// The one place where a hold ends. Its blocks are reported free once its grants have drained.
    fn end(&mut self, now: Instant, number: u64, cause: ReleaseCause) {
        let Some(hold) = self.holds.remove(&number) else { return };
        hold.turn_away(cause, &mut self.effects);
        let HoldTerms { hold: id, family, lease, .. } = hold.terms;
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Lease(number), None)));
        self.causes.insert(id, cause);
        for link in &hold.links {
            self.holds_by_link.get_mut(link).map(|holds| holds.remove(&number));
        }
        if let Some(family) = family
            && self.families.leave(family, number)
        {
            let forget_at = now + lease.min(self.max_lease);
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Family(family), Some(forget_at))));
        }
        self.ending.insert(id, (hold, cause));
        self.free_if_drained(id);
    }

    fn drained(&mut self, grant: GrantId) {
        if let Some(hold) = self.issued.drain(grant) {
            self.free_if_drained(hold);
            self.leave_if_done();
        }
    }

    fn free_if_drained(&mut self, id: HoldId) {
        if !self.issued.any_for(id)
            && let Some((hold, cause)) = self.ending.remove(&id)
        {
            self.effects.push_back(Effect::Ended { hold: id, request: hold.terms.request, cause });
            self.report(Report::Ended(id, cause));
        }
    }

    fn leave_if_done(&mut self) {
        if self.stopped && self.ending.is_empty() {
            self.report(Report::Leave);
        }
    }

    fn end_all(&mut self, now: Instant, cause: ReleaseCause) {
        self.live_numbers().into_iter().for_each(|number| self.end(now, number, cause));
    }
}

fn cannot_take(terms: &HoldTerms, error: &Error) -> Effect {
    let message = format!("cannot take the offer of {:?}: {error}", terms.request);
    Effect::Problem(Error::new(error.kind(), message))
}
