//! The actor that owns holds: a rank's ledger, or a scheduler's roster of its ranks' holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::expiry_reaper::Timer;
use super::supervision::Behaviour;
use super::{Mailbox, ReplyTo};
use crate::ids::{HoldId, LinkId};
use crate::protocol::ledger::{self, Ledger};
use crate::protocol::roster::{self, Roster};
use crate::runtime::Runtime;
use crate::telemetry::{DROPPED_EVENTS, EARLY_MESSAGES};
use crate::wire::Message;
use crate::{Event, HoldStatus, Role};

#[derive(Clone)]
pub(crate) enum LedgerInput {
    Ledger(ledger::Input),
    Roster(roster::Input),
    LinkLost(LinkId),
    Status(ReplyTo<LedgerStatus>),
    Stop,
}

impl From<ledger::Input> for LedgerInput {
    fn from(input: ledger::Input) -> Self {
        Self::Ledger(input)
    }
}

#[derive(Default)]
pub(crate) struct LedgerStatus {
    pub hold_count: usize,
    pub holds: Vec<HoldStatus>,
    pub early_messages: usize,
}

pub(crate) struct NotificationLedger {
    runtime: Arc<Runtime>,
    /// On a scheduler it has no holds, and refuses whoever asks it for one.
    ledger: Ledger,
    roster: Option<Roster>,
    /// Dropping a sender gives up the wait for that hold's event.
    awaited: HashMap<HoldId, oneshot::Sender<()>>,
}

impl Behaviour for NotificationLedger {
    const NAME: &'static str = "notification_ledger";
    type Args = ();
    type Input = LedgerInput;

    fn new(runtime: Arc<Runtime>, (): ()) -> Self {
        let (config, role, me) = (runtime.config(), runtime.setup.role, runtime.setup.incarnation);
        let roster = (!role.has_memory()).then(|| Roster::new(config, role.ranks(), me));
        Self {
            ledger: Ledger::new(Instant::now(), config, role, me, runtime.address),
            roster,
            awaited: HashMap::new(),
            runtime,
        }
    }

    fn handle(&mut self, input: LedgerInput, me: &Mailbox<Self>) {
        let now = Instant::now();
        let (for_ledger, for_roster) = match input {
            LedgerInput::Ledger(input) => (Some(input), None),
            LedgerInput::Roster(input) => (None, Some(input)),
            LedgerInput::LinkLost(link) => {
                (Some(ledger::Input::LinkLost(link)), Some(roster::Input::LinkLost(link)))
            }
            LedgerInput::Stop => (Some(ledger::Input::Stop), Some(roster::Input::Stop)),
            LedgerInput::Status(reply) => return drop(reply.send(self.status(now))),
        };
        if let Some(input) = for_ledger {
            self.ledger.handle(now, input);
        }
        if let Some((roster, input)) = self.roster.as_mut().zip(for_roster) {
            roster.handle(now, input);
        }
        while let Some(effect) = self.ledger.effects.pop_front() {
            self.for_ledger(now, effect, me);
        }
        while let Some(effect) = self.roster.as_mut().and_then(|it| it.effects.pop_front()) {
            self.for_roster(effect);
        }
    }
}

impl NotificationLedger {
    fn status(&self, now: Instant) -> LedgerStatus {
        let (hold_count, holds) = match &self.roster {
            Some(roster) => (roster.hold_count(), roster.oldest_holds(now)),
            None => (self.ledger.hold_count(), self.ledger.oldest_holds(now)),
        };
        LedgerStatus { hold_count, holds, early_messages: self.ledger.early_count() }
    }

    fn send(&self, link: LinkId, message: &Message) {
        if let Some(entry) = self.runtime.links.get(&link) {
            entry.0.send(message);
        }
    }

    fn for_ledger(&mut self, now: Instant, effect: ledger::Effect, me: &Mailbox<Self>) {
        use ledger::Effect;
        let Runtime { setup, actors, published, outlet, .. } = &*self.runtime;
        match effect {
            Effect::Answer(link, answer) => self.send(link, &Message::Answer(answer)),
            Effect::Report(link, report) => self.send(link, &Message::Report(report)),
            Effect::Alarm(alarm) => actors.reaper.set(alarm, Timer::Ledger),
            Effect::Await(hold, event) => {
                let (runtime, me) = (self.runtime.clone(), me.clone());
                let (waiting, ended) = oneshot::channel();
                self.awaited.insert(hold, waiting);
                self.runtime.spawn(async move {
                    tokio::select! {
                        _ = ended => {}
                        outcome = runtime.device_events.completion_of(&event) => {
                            me.post(ledger::Input::Ready(hold, outcome).into());
                        }
                    }
                });
            }
            // An engine's own offers were entered when it accepted them.
            Effect::Began { .. } if setup.role == Role::Solo => {}
            Effect::Began { hold, request } => {
                if outlet.open_hold(hold, request).is_err() {
                    setup.telemetry.count(DROPPED_EVENTS, &[]);
                }
            }
            Effect::OpenGrant { grant, link, tokens, blocks } => {
                if let Ok(cache) = self.runtime.cache() {
                    published.grants.open(grant, link, tokens, blocks, &cache.card);
                }
            }
            Effect::CloseGrant(grant) if published.grants.close(grant) => {
                self.ledger.handle(now, ledger::Input::Drained(grant));
            }
            Effect::CloseGrant(grant) => {
                let (grants, me) = (published.grants.clone(), me.clone());
                self.runtime.spawn(async move {
                    if grants.drain(grant).await.is_ok() {
                        me.post(ledger::Input::Drained(grant).into());
                    }
                });
            }
            Effect::Ended { hold, request, cause } => {
                self.awaited.remove(&hold);
                outlet.emit(Event::Released { request, hold, cause });
            }
            Effect::VouchedUntil(until) => published.grants.vouch(until),
            Effect::Synced(generation) => {
                published.synced_generation.send_modify(|synced| *synced = generation.max(*synced));
            }
            Effect::Problem(error) => tracing::error!(error = ?error.to_string(), "cannot serve"),
            Effect::Staged { kept } => {
                let outcome = if kept { "kept" } else { "refused" };
                setup.telemetry.count(EARLY_MESSAGES, &[("outcome", outcome)]);
            }
        }
    }

    fn for_roster(&self, effect: roster::Effect) {
        use roster::Effect;
        let Runtime { actors, published, outlet, .. } = &*self.runtime;
        match effect {
            Effect::Order(link, order) => self.send(link, &Message::Order(order)),
            Effect::Alarm(alarm) => actors.reaper.set(alarm, Timer::Roster),
            Effect::Publish(ranks) => _ = published.ranks.send_replace(ranks),
            Effect::Ended { hold, request, cause } => {
                outlet.emit(Event::Released { request, hold, cause });
            }
        }
    }
}
