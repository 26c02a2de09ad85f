//! The actor that owns holds: a rank's ledger, or a scheduler's roster of its ranks' holds, and
//! their keys.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{oneshot, watch};

use super::expiry_reaper::Timer;
use super::supervision::{Behaviour, Me};
use super::{ExpiryReaper, Mailbox, ReplyTo};
use crate::ids::{HoldId, Incarnation, LinkId};
use crate::memory::DeviceEvent;
use crate::message::Message;
use crate::peer::{Heard, Peers};
use crate::protocol::Effects;
use crate::protocol::keys::{self, Keys};
use crate::protocol::ledger::{self, Ledger};
use crate::protocol::roster::{self, Roster};
use crate::protocol::supervised::Supervised;
use crate::shared::Basics;
use crate::shared::events::DeviceEvents;
use crate::shared::grants::GrantTable;
use crate::shared::outlet::Outlet;
use crate::shared::transports::CacheSlot;
use crate::telemetry::{DROPPED_EVENTS, EARLY_MESSAGES};
use crate::ticket::Seal;
use crate::transport::GrantId;
use crate::types::{Event, HoldStatus, ReleaseCause, Role};

pub(crate) enum LedgerInput {
    Ledger(ledger::Input),
    Roster(roster::Input),
    Keys(keys::Input),
    Heard(LinkId, Heard),
    /// Of a hold that this engine has offered.
    Withdraw(HoldId),
    Recall(HoldId),
    GiveUp(HoldId, Seal),
    Status(ReplyTo<LedgerStatus>),
    HoldsFor(Arc<str>, ReplyTo<Vec<HoldId>>),
    Stop,
}

impl From<ledger::Input> for LedgerInput {
    fn from(input: ledger::Input) -> Self {
        Self::Ledger(input)
    }
}

#[derive(Clone)]
pub(crate) enum LedgerEffect {
    Ledger(ledger::Effect),
    Roster(roster::Effect),
    Keys(keys::Effect),
    Status(ReplyTo<LedgerStatus>),
    HoldsFor(Arc<str>, ReplyTo<Vec<HoldId>>),
}

#[derive(Default)]
pub(crate) struct LedgerStatus {
    pub hold_count: usize,
    pub holds: Vec<HoldStatus>,
    pub early_messages: usize,
}

/// What this actor publishes for others to wait on.
#[derive(Default)]
pub(crate) struct Bulletin {
    /// A scheduler's ranks, while all of them are there.
    pub ranks: watch::Sender<Option<Vec<SocketAddr>>>,
    /// The generation that this rank's scheduler is known to stamp offers with.
    pub synced_generation: watch::Sender<u64>,
}

pub(crate) struct LedgerHandles {
    pub basics: Arc<Basics>,
    pub peers: Arc<Peers>,
    pub reaper: Mailbox<ExpiryReaper>,
    pub outlet: Arc<Outlet>,
    pub cache: Arc<CacheSlot>,
    pub grants: Arc<GrantTable>,
    pub device_events: Arc<DeviceEvents>,
    pub bulletin: Bulletin,
}

pub(crate) struct NotificationLedger {
    handles: LedgerHandles,
    me: Me<Self>,
    role: Role,
    /// On a scheduler it has no holds, and refuses whoever asks it for one.
    ledger: Ledger,
    roster: Option<Roster>,
    keys: Keys,
    is_in_doubt: bool,
    effects: Effects<LedgerEffect>,
    /// Dropping a sender gives up the wait for that hold's event.
    awaited: HashMap<HoldId, oneshot::Sender<()>>,
}

impl NotificationLedger {
    pub fn start(
        handles: LedgerHandles,
        role: Role,
        incarnation: Incarnation,
        address: SocketAddr,
    ) -> Mailbox<Self> {
        Mailbox::start(&handles.basics.clone(), move |me| {
            let config = &handles.basics.config;
            Self {
                ledger: Ledger::new(Instant::now(), config, role, incarnation, address),
                roster: (!role.has_memory())
                    .then(|| Roster::new(config, role.ranks(), incarnation)),
                keys: Keys::new(config, role),
                is_in_doubt: false,
                effects: Effects::new(),
                awaited: HashMap::new(),
                handles,
                me,
                role,
            }
        })
    }
}

impl Behaviour for NotificationLedger {
    const NAME: &'static str = "notification_ledger";
}

impl Supervised for NotificationLedger {
    type Input = LedgerInput;
    type Effect = LedgerEffect;

    fn decide(&mut self, input: LedgerInput) {
        use ledger::Input as ToLedger;
        use roster::Input as ToRoster;
        let is_solo = self.role == Role::Solo;
        let (for_ledger, for_roster) = match input {
            _ if self.is_in_doubt => return,
            LedgerInput::Ledger(input) => (Some(input), None),
            LedgerInput::Roster(input) => (None, Some(input)),
            // The hold has ended while its key was on the way.
            LedgerInput::Keys(keys::Input::Offer(_, ticket))
                if !self.handles.outlet.has_hold(ticket.hold()) =>
            {
                return;
            }
            LedgerInput::Keys(input) => return self.decide_of_keys(input),
            LedgerInput::Heard(link, heard) => match heard {
                Heard::Seek(seek) => {
                    self.decide_of_keys(keys::Input::Seek(link, seek));
                    if self.handles.basics.standing.is_draining() {
                        self.decide_of_keys(keys::Input::Drain);
                    }
                    return;
                }
                Heard::Listing(listing) => {
                    return self.decide_of_keys(keys::Input::List(link, listing));
                }
                Heard::Request(request) => (Some(ToLedger::Request(link, request)), None),
                Heard::Scheduler => (Some(ToLedger::SchedulerLinked(link)), None),
                Heard::Order(order) => (Some(ToLedger::Order(link, order)), None),
                Heard::Report(report) => (None, Some(ToRoster::Report(link, report))),
                Heard::Lost => {
                    self.decide_of_keys(keys::Input::LinkLost(link));
                    (Some(ToLedger::LinkLost(link)), Some(ToRoster::LinkLost(link)))
                }
            },
            LedgerInput::Withdraw(hold) => {
                let withdrawal = match is_solo {
                    true => ToLedger::Withdraw(hold, ReleaseCause::Withdrawn),
                    false => ToLedger::WithdrawShare(hold),
                };
                (Some(withdrawal), Some(ToRoster::Withdraw(hold)))
            }
            LedgerInput::Recall(hold) => {
                (is_solo.then_some(ToLedger::Recall(hold)), Some(ToRoster::Recall(hold)))
            }
            LedgerInput::GiveUp(hold, seal) => (
                is_solo.then_some(ToLedger::GiveUp(hold, seal)),
                Some(ToRoster::GiveUp(hold, seal)),
            ),
            LedgerInput::HoldsFor(request, reply) => {
                return self.effects.push_back(LedgerEffect::HoldsFor(request, reply));
            }
            LedgerInput::Stop => (Some(ToLedger::Stop), Some(ToRoster::Stop)),
            LedgerInput::Status(reply) => {
                return self.effects.push_back(LedgerEffect::Status(reply));
            }
        };
        let now = Instant::now();
        if let Some(input) = for_ledger {
            self.ledger.handle(now, input);
            self.effects.extend(self.ledger.effects.drain(..).map(LedgerEffect::Ledger));
        }
        if let Some((roster, input)) = self.roster.as_mut().zip(for_roster) {
            roster.handle(now, input);
            self.effects.extend(roster.effects.drain(..).map(LedgerEffect::Roster));
        }
    }

    fn effects(&mut self) -> &mut Effects<LedgerEffect> {
        &mut self.effects
    }

    fn carry_out(&mut self, effect: LedgerEffect) -> Option<LedgerInput> {
        match effect {
            LedgerEffect::Ledger(effect) => return self.for_ledger(effect),
            LedgerEffect::Roster(effect) => return self.for_roster(effect),
            LedgerEffect::Keys(keys::Effect::Answer(link, answer)) => {
                self.handles.peers.send(link, Message::Answer(answer));
            }
            LedgerEffect::Keys(keys::Effect::GiveUp(link, request)) => {
                self.handles.peers.send(link, Message::Request(request));
            }
            LedgerEffect::Keys(keys::Effect::Alarm(alarm)) => {
                self.handles.reaper.set(alarm, Timer::Keys);
            }
            LedgerEffect::Status(reply) => _ = reply.send(self.status()),
            LedgerEffect::HoldsFor(request, reply) => {
                let from_roster = self.roster.as_ref().map(|roster| roster.holds_for(&request));
                let _ = reply.send(from_roster.unwrap_or_else(|| self.ledger.holds_for(&request)));
            }
        }
        None
    }

    /// Nobody knows any more which holds may end, so all of them end with the engine.
    fn recover(&mut self) {
        self.is_in_doubt = true;
        self.effects.clear();
        self.handles.basics.health.fail("its notification_ledger panicked while deciding");
    }
}

impl NotificationLedger {
    fn decide_of_keys(&mut self, input: keys::Input) {
        self.keys.handle(Instant::now(), input);
        self.effects.extend(self.keys.effects.drain(..).map(LedgerEffect::Keys));
    }

    fn status(&self) -> LedgerStatus {
        let now = Instant::now();
        let (hold_count, holds) = match &self.roster {
            Some(roster) => (roster.hold_count(), roster.oldest_holds(now)),
            None => (self.ledger.hold_count(), self.ledger.oldest_holds(now)),
        };
        let early_messages = self.ledger.early_count() + self.keys.parked_count();
        LedgerStatus { hold_count, holds, early_messages }
    }

    fn for_ledger(&mut self, effect: ledger::Effect) -> Option<LedgerInput> {
        use ledger::Effect;
        let LedgerHandles { basics, peers, reaper, outlet, cache, grants, bulletin, .. } =
            &self.handles;
        match effect {
            Effect::Answer(link, answer) => peers.send(link, Message::Answer(answer)),
            Effect::Report(link, report) => peers.send(link, Message::Report(report)),
            Effect::Alarm(alarm) => reaper.set(alarm, Timer::Ledger),
            Effect::Await(hold, turn, event) => self.await_event(hold, turn, event),
            Effect::Began { hold, request } => {
                if outlet.open_hold(hold, request, None).is_err() {
                    basics.telemetry.count(DROPPED_EVENTS, &[]);
                }
            }
            Effect::Demanded { request, ticket } => {
                outlet.emit(Event::Demanded { request, ticket })
            }
            Effect::Occupy { hold, tokens, blocks } => {
                let refusal = cache.get().ok()?.occupancy.offer(hold, tokens, blocks).err()?;
                return Some(ledger::Input::Ready(hold, Err(refusal)).into());
            }
            Effect::OpenGrant { grant, link, tokens, blocks } => {
                let cache = cache.get().ok()?;
                grants.open(grant, link, tokens, blocks, &cache.card, &cache.payload);
            }
            Effect::CloseGrant(grant) if grants.close(grant) => {
                return Some(ledger::Input::Drained(grant).into());
            }
            Effect::CloseGrant(grant) => self.await_copies(grant),
            Effect::Ended { hold, request, cause } => {
                self.awaited.remove(&hold);
                cache.get().iter().for_each(|cache| cache.occupancy.end_offer(hold));
                return Some(self.release(request, hold, cause));
            }
            Effect::VouchedUntil(until) => grants.vouch(until),
            Effect::Synced(generation) => {
                bulletin.synced_generation.send_modify(|synced| *synced = generation.max(*synced));
            }
            Effect::Problem(error) => tracing::error!(error = ?error.to_string(), "cannot serve"),
            Effect::EarlyMessage { kept } => {
                let outcome = if kept { "kept" } else { "refused" };
                basics.telemetry.count(EARLY_MESSAGES, &[("outcome", outcome)]);
            }
        }
        None
    }

    fn release(&self, request: Arc<str>, hold: HoldId, cause: ReleaseCause) -> LedgerInput {
        self.handles.outlet.emit(Event::Released { request, hold, cause });
        LedgerInput::Keys(keys::Input::Ended(hold, cause))
    }

    fn await_event(&mut self, hold: HoldId, turn: u64, event: Arc<dyn DeviceEvent>) {
        let (events, me) = (self.handles.device_events.clone(), self.me.clone());
        let (waiting, ended) = oneshot::channel();
        self.awaited.insert(hold, waiting);
        self.handles.basics.spawn(async move {
            tokio::select! {
                _ = ended => {}
                outcome = events.completion_of(&event) => {
                    me.post(ledger::Input::Ready(hold, outcome.map(|()| turn)).into());
                }
            }
        });
    }

    fn await_copies(&self, grant: GrantId) {
        let (grants, me) = (self.handles.grants.clone(), self.me.clone());
        self.handles.basics.spawn(async move {
            if grants.drain(grant).await.is_ok() {
                me.post(ledger::Input::Drained(grant).into());
            }
        });
    }

    fn for_roster(&self, effect: roster::Effect) -> Option<LedgerInput> {
        use roster::Effect;
        let LedgerHandles { peers, reaper, bulletin, .. } = &self.handles;
        match effect {
            Effect::Order(link, order) => peers.send(link, Message::Order(order)),
            Effect::Alarm(alarm) => reaper.set(alarm, Timer::Roster),
            Effect::Publish(ranks) => _ = bulletin.ranks.send_replace(ranks),
            Effect::Ended { hold, request, cause } => {
                return Some(self.release(request, hold, cause));
            }
        }
        None
    }
}
