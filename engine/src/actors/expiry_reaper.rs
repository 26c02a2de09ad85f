//! The actor that keeps every deadline, and tells its owner when one has passed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::sync::watch;

use super::supervision::{Behaviour, Me};
use super::{LedgerInput, Mailbox, NotificationLedger, PlanCaches};
use crate::ids::ProducerId;
use crate::protocol::deadlines::Deadlines;
use crate::protocol::supervised::Supervised;
use crate::protocol::{Alarm, Effects, keys, ledger, roster, session};
use crate::shared::Basics;
use crate::shared::health::Health;
use crate::shared::outlet::Outlet;

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    Ledger(ledger::Timer),
    Roster(roster::Timer),
    Keys(keys::Timer),
    Session(ProducerId, session::Timer),
    HoldAge,
}

pub(crate) enum ReaperInput {
    /// Comes first. The owners start after the reaper, since they need its mailbox.
    Serve(Mailbox<NotificationLedger>, Arc<PlanCaches>),
    Set(Alarm<Timer>),
    Wake,
}

pub(crate) struct ExpiryReaper {
    health: Arc<Health>,
    outlet: Arc<Outlet>,
    owners: Option<(Mailbox<NotificationLedger>, Arc<PlanCaches>)>,
    deadlines: Deadlines<Timer>,
    due: Effects<Timer>,
    /// Moved only when a deadline comes earlier, so that a renewal does not touch the clock.
    wake_at: watch::Sender<Option<Instant>>,
    has_woken: bool,
    is_watching_holds: bool,
}

impl ExpiryReaper {
    pub fn start(basics: &Arc<Basics>, outlet: Arc<Outlet>) -> Mailbox<Self> {
        let own = basics.clone();
        Mailbox::start(basics, move |me| {
            let (wake_at, changes) = watch::channel(None);
            own.spawn(ring(changes, me));
            let (owners, deadlines, due, has_woken, is_watching_holds) = Default::default();
            let health = own.health.clone();
            Self { health, outlet, owners, deadlines, due, wake_at, has_woken, is_watching_holds }
        })
    }
}

impl Supervised for ExpiryReaper {
    type Input = ReaperInput;
    type Effect = Timer;

    fn decide(&mut self, input: ReaperInput) {
        match input {
            ReaperInput::Serve(ledger, plan_caches) => self.owners = Some((ledger, plan_caches)),
            ReaperInput::Set(alarm) => self.deadlines.set(alarm),
            ReaperInput::Wake => {
                let now = Instant::now();
                self.due.extend(std::iter::from_fn(|| self.deadlines.pop_due(now)));
                self.has_woken = true;
            }
        }
    }

    fn effects(&mut self) -> &mut Effects<Timer> {
        &mut self.due
    }

    fn carry_out(&mut self, timer: Timer) -> Option<ReaperInput> {
        let (ledger, plan_caches) = self.owners.as_ref()?;
        match timer {
            Timer::Ledger(timer) => ledger.post(ledger::Input::Timer(timer).into()),
            Timer::Roster(timer) => ledger.post(LedgerInput::Roster(roster::Input::Timer(timer))),
            Timer::Keys(timer) => ledger.post(LedgerInput::Keys(keys::Input::Timer(timer))),
            Timer::Session(producer, timer) => {
                plan_caches.post(producer, session::Input::Timer(timer));
            }
            Timer::HoldAge => {
                self.outlet.record_oldest_hold();
                self.is_watching_holds = false;
            }
        }
        None
    }

    fn recover(&mut self) {
        self.health.fail("its expiry_reaper panicked, and may have lost a deadline");
    }
}

impl Behaviour for ExpiryReaper {
    const NAME: &'static str = "expiry_reaper";

    fn rest(&mut self) {
        if !self.is_watching_holds && self.outlet.has_holds_to_record() {
            self.deadlines.set(Alarm(Timer::HoldAge, Some(Instant::now() + GAUGE_INTERVAL)));
            self.is_watching_holds = true;
        }
        let (next, armed) = (self.deadlines.next(), *self.wake_at.borrow());
        if self.has_woken || next.is_some_and(|next| armed.is_none_or(|armed| next < armed)) {
            self.wake_at.send_replace(next);
            self.has_woken = false;
        }
    }
}

impl Mailbox<ExpiryReaper> {
    pub fn serve(&self, ledger: Mailbox<NotificationLedger>, plan_caches: Arc<PlanCaches>) {
        self.post(ReaperInput::Serve(ledger, plan_caches));
    }

    pub(super) fn set<T>(&self, Alarm(timer, due): Alarm<T>, owner: impl FnOnce(T) -> Timer) {
        self.post(ReaperInput::Set(Alarm(owner(timer), due)));
    }
}

async fn ring(mut wake_at: watch::Receiver<Option<Instant>>, reaper: Me<ExpiryReaper>) {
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
