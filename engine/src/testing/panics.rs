//! Making an actor panic.

use crate::api::Engine;
use crate::shared::tripwires::Moment;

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

impl Engine {
    /// Scripts `actor`'s next inputs, one moment each. Going on after a panic counts as one too.
    pub fn script_panics(&self, actor: Actor, moments: impl IntoIterator<Item = Moment>) {
        self.runtime.basics.health.tripwires.script(actor.name(), moments);
    }
}
