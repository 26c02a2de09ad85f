//! Tables and threads that several parts of an engine use. Each part is handed only those it needs.

pub(crate) mod events;
pub(crate) mod grants;
pub(crate) mod health;
pub(crate) mod janitor;
pub(crate) mod occupancy;
pub(crate) mod outlet;
pub(crate) mod planners;
pub(crate) mod standing;
pub(crate) mod transports;
#[cfg(feature = "testing")]
pub(crate) mod tripwires;
mod waker;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use actix::ArbiterHandle;
use futures_util::FutureExt;

use self::health::Health;
use self::standing::Standing;
use crate::config::EngineConfig;
use crate::telemetry::Telemetry;
use crate::transport::Rails;

/// What nearly every part needs. It leads to no mailbox, link or table.
pub(crate) struct Basics {
    pub config: EngineConfig,
    pub telemetry: Arc<Telemetry>,
    pub health: Arc<Health>,
    pub standing: Standing,
    /// Each transport's.
    pub rails: Vec<Rails>,
    pub control_thread: ArbiterHandle,
}

impl Basics {
    /// Runs a task on the control thread. Unlike an actor's own futures, it survives a restart.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.control_thread.spawn(self.watched(task));
    }

    /// The same, from that thread. The task runs before any that is woken after this call.
    pub fn spawn_here(&self, task: impl Future<Output = ()> + 'static) {
        actix::spawn(self.watched(task));
    }

    fn watched<F: Future<Output = ()>>(&self, task: F) -> impl Future<Output = ()> + use<F> {
        let health = self.health.clone();
        async move {
            if AssertUnwindSafe(task).catch_unwind().await.is_err() {
                health.fail("one of its tasks panicked");
            }
        }
    }
}
