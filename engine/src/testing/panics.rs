//! Making an actor panic.

use std::collections::VecDeque;

use dashmap::DashMap;

use crate::Engine;

/// One of an engine's supervised actors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Actor {
    /// Owns the registered cache.
    RegionRegistry,
    /// Owns the dealings with one producer.
    PlanCache,
    /// Owns holds.
    NotificationLedger,
    /// Owns deadlines.
    ExpiryReaper,
}

impl Actor {
    /// Its name, as metrics label it.
    pub fn name(self) -> &'static str {
        match self {
            Self::RegionRegistry => "region_registry",
            Self::PlanCache => "plan_cache",
            Self::NotificationLedger => "notification_ledger",
            Self::ExpiryReaper => "expiry_reaper",
        }
    }
}

/// When, in the handling of one input, an actor panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// Not this time.
    Never,
    /// Before it has done anything.
    Before,
    /// After it has done everything, so that it does it all again.
    After,
}

impl Engine {
    /// Scripts `actor`'s next inputs, one moment each. An input that is delivered again counts too.
    pub fn script_panics(&self, actor: Actor, moments: impl IntoIterator<Item = Moment>) {
        self.runtime.setup.health.tripwires.0.entry(actor.name()).or_default().extend(moments);
    }
}

#[derive(Default)]
pub(crate) struct Tripwires(DashMap<&'static str, VecDeque<Moment>>);

pub(crate) struct TripsWhenDropped;

impl Tripwires {
    pub fn cross(&self, actor: &str) -> Option<TripsWhenDropped> {
        let moment = self.0.get_mut(actor)?.pop_front()?;
        match moment {
            Moment::Never => None,
            Moment::Before => trip(),
            Moment::After => Some(TripsWhenDropped),
        }
    }
}

impl Drop for TripsWhenDropped {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            trip()
        }
    }
}

/// Unwinds without the panic hook, whose report would only be noise.
fn trip() -> ! {
    std::panic::resume_unwind(Box::new("a scripted panic"))
}
