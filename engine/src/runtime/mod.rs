//! What the actors, the links and the host's handle share, and the thread that they run on.

mod events;
pub(crate) mod grants;
pub(crate) mod health;
mod janitor;
pub(crate) mod lifecycle;
pub(crate) mod outlet;
mod planners;
pub(crate) mod transports;
mod waker;

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use actix::ArbiterHandle;
use dashmap::DashMap;
use futures_util::FutureExt;
use parking_lot::RwLock;
use tokio::sync::watch;

use self::events::DeviceEvents;
use self::grants::GrantTable;
use self::health::Health;
use self::janitor::Janitor;
use self::outlet::Outlet;
use self::planners::Planners;
use self::transports::{Registered, Transports};
use crate::actors::{ExpiryReaper, Mailbox, NotificationLedger, PlanCaches, RegionRegistry};
use crate::ids::{Incarnation, LinkId};
use crate::link::Link;
use crate::link::network::Network;
use crate::link::trust::Trust;
use crate::telemetry::Telemetry;
use crate::{EngineConfig, Error, Role};

/// Everything that is settled before an engine's thread starts.
pub(crate) struct Setup {
    pub config: EngineConfig,
    pub role: Role,
    pub incarnation: Incarnation,
    pub trust: Trust,
    pub network: Arc<dyn Network>,
    pub transports: Transports,
    pub telemetry: Arc<Telemetry>,
    pub health: Arc<Health>,
}

pub(crate) struct Actors {
    pub arbiter: ArbiterHandle,
    pub registry: Mailbox<RegionRegistry>,
    pub ledger: Mailbox<NotificationLedger>,
    pub reaper: Mailbox<ExpiryReaper>,
    pub plan_caches: PlanCaches,
}

/// What actors publish for other threads and tasks to read.
pub(crate) struct Published {
    pub cache: RwLock<Option<Arc<Registered>>>,
    pub grants: Arc<GrantTable>,
    /// A scheduler's ranks, while all of them are there.
    pub ranks: watch::Sender<Option<Vec<SocketAddr>>>,
    /// The generation that this rank's scheduler is known to stamp offers with.
    pub synced_generation: watch::Sender<u64>,
}

pub(crate) struct Runtime {
    pub setup: Setup,
    pub address: SocketAddr,
    pub actors: Actors,
    pub published: Published,
    pub outlet: Outlet,
    pub device_events: DeviceEvents,
    pub planners: Planners,
    pub janitor: Arc<Janitor>,
    /// Every open link, and whether the peer dialled it.
    pub links: DashMap<LinkId, (Link, bool)>,
    next_number: AtomicU64,
}

impl Runtime {
    pub fn config(&self) -> &EngineConfig {
        &self.setup.config
    }

    /// A number that nothing else in this engine has.
    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub fn cache(&self) -> Result<Arc<Registered>, Error> {
        self.published.cache.read().clone().ok_or_else(no_cache)
    }

    /// Runs a task on the engine's thread. Unlike an actor's own futures, it survives a restart.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let health = self.setup.health.clone();
        let guarded = async move {
            if AssertUnwindSafe(task).catch_unwind().await.is_err() {
                health.fail("one of its tasks panicked");
            }
        };
        self.actors.arbiter.spawn(guarded);
    }

    pub fn close_inbound_links(&self) {
        self.links.iter().filter(|entry| entry.1).for_each(|entry| entry.0.close());
    }
}

pub(crate) fn no_cache() -> Error {
    Error::invalid("no cache is registered; call `register` first")
}
