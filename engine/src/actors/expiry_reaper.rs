//! The actor that keeps every deadline, and tells its owner when one has passed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::sync::watch;

use super::supervision::Behaviour;
use super::{LedgerInput, Mailbox, ProducerId};
use crate::protocol::deadlines::Deadlines;
use crate::protocol::{Alarm, ledger, roster, session};
use crate::runtime::Runtime;
use crate::telemetry::OLDEST_HOLD_SECONDS;

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    Ledger(ledger::Timer),
    Roster(roster::Timer),
    Session(ProducerId, session::Timer),
    HoldAge,
}

#[derive(Clone)]
pub(crate) enum ReaperInput {
    Set(Alarm<Timer>),
    Wake,
}

pub(crate) struct ExpiryReaper {
    runtime: Arc<Runtime>,
    deadlines: Deadlines<Timer>,
    /// Moved only when a deadline comes earlier, so that a renewal does not touch the clock.
    wake_at: watch::Sender<Option<Instant>>,
    watching_holds: bool,
}

impl Behaviour for ExpiryReaper {
    const NAME: &'static str = "expiry_reaper";
    type Args = ();
    type Input = ReaperInput;

    fn new(runtime: Arc<Runtime>, (): ()) -> Self {
        let (wake_at, changes) = watch::channel(None);
        runtime.spawn(ring(changes, runtime.actors.reaper.clone()));
        Self { runtime, deadlines: Deadlines::default(), wake_at, watching_holds: false }
    }

    fn handle(&mut self, input: ReaperInput, _: &Mailbox<Self>) {
        let now = Instant::now();
        let woken = matches!(input, ReaperInput::Wake);
        match input {
            ReaperInput::Set(alarm) => self.deadlines.set(alarm),
            ReaperInput::Wake => {
                while let Some(timer) = self.deadlines.pop_due(now) {
                    self.fire(timer);
                }
            }
        }
        let Runtime { setup, outlet, .. } = &*self.runtime;
        if !self.watching_holds && setup.role.schedules() && outlet.oldest_hold().is_some() {
            self.watching_holds = true;
            self.deadlines.set(Alarm(Timer::HoldAge, Some(now + GAUGE_INTERVAL)));
        }
        let (next, armed) = (self.deadlines.next(), *self.wake_at.borrow());
        if woken || next.is_some_and(|next| armed.is_none_or(|armed| next < armed)) {
            self.wake_at.send_replace(next);
        }
    }
}

impl ExpiryReaper {
    fn fire(&mut self, timer: Timer) {
        let Runtime { actors, outlet, .. } = &*self.runtime;
        match timer {
            Timer::Ledger(timer) => actors.ledger.post(ledger::Input::Timer(timer).into()),
            Timer::Roster(timer) => {
                actors.ledger.post(LedgerInput::Roster(roster::Input::Timer(timer)));
            }
            Timer::Session(producer, timer) => {
                actors.plan_caches.post(producer, session::Input::Timer(timer));
            }
            Timer::HoldAge => {
                let age = outlet.oldest_hold().map(|since| since.elapsed());
                metrics::gauge!(OLDEST_HOLD_SECONDS).set(age.unwrap_or_default());
                self.watching_holds = false;
            }
        }
    }
}

impl Mailbox<ExpiryReaper> {
    pub(super) fn set<T>(&self, Alarm(timer, due): Alarm<T>, owner: impl FnOnce(T) -> Timer) {
        self.post(ReaperInput::Set(Alarm(owner(timer), due)));
    }
}

async fn ring(mut wake_at: watch::Receiver<Option<Instant>>, reaper: Mailbox<ExpiryReaper>) {
    let mut due = None;
    loop {
        let alarm =
            OptionFuture::from(due.map(|due: Instant| tokio::time::sleep_until(due.into())));
        tokio::select! {
            Ok(()) = wake_at.changed() => due = *wake_at.borrow(),
            Some(()) = alarm => {
                due = None;
                reaper.post(ReaperInput::Wake);
            }
            else => return,
        }
    }
}
