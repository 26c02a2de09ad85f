//! The steps from an engine's halt to its last event.

use std::time::Duration;

use futures_util::future::join3;
use tokio::time::{sleep, timeout};

use super::Runtime;
use crate::actors::{LedgerInput, RegistryInput};
use crate::config::limits::LINGER;
use crate::protocol::roster::Roster;
use crate::shared::Basics;
use crate::shared::health::Halt;
use crate::types::Event;

/// How often a stopping engine looks whether what it waits for has happened.
const STOP_POLL: Duration = Duration::from_millis(1);

impl Runtime {
    /// Shutting down and failing take the same steps. Each asks the actors first, but none relies
    /// on them, since they may be what failed.
    pub(super) async fn stop_when_told(&self) {
        let Self { outlet, grants, peers, .. } = self;
        let Basics { config, health, .. } = &*self.basics;
        let halt = health.halted().await;
        let mut has_told = false;
        let mut tell_of_failure = || {
            if let Some(Halt { error, failed: true }) = health.halt()
                && !std::mem::replace(&mut has_told, true)
            {
                outlet.emit(Event::EngineFailed { error });
            }
        };
        tell_of_failure();

        self.ledger.post(LedgerInput::Stop);
        self.plan_caches.reset(&halt.error);
        // A producer that is still being dialled has yet to hear that its holds are not needed.
        until(LINGER, || self.plan_caches.is_empty()).await;
        // Holds are released only once no rank can confirm a read of them.
        until(Roster::grace_time(config.peer_timeout), || outlet.oldest_hold().is_none()).await;
        grants.close_all();
        if grants.drain_all().await.is_err() {
            tell_of_failure();
        }

        let (reply, mut deregistered) = tokio::sync::mpsc::unbounded_channel();
        self.registry.post(RegistryInput::Deregister(halt.error.clone(), reply));
        let _ = timeout(config.fence_timeout + LINGER, deregistered.recv()).await;
        self.cache.set(None);
        peers.close_all();
        outlet.close(&halt.error);

        until(LINGER, || peers.is_empty()).await;
        let threads = async {
            let planners = &self.planner.threads;
            join3(self.transports.drain(), self.device_events.stop(), planners.drain()).await;
            self.janitor.stop().await;
            self.secret_watch.stop().await;
        };
        let _ = timeout(config.fence_timeout, threads).await;
        tell_of_failure();
        outlet.finish();
    }
}

async fn until(patience: Duration, done: impl Fn() -> bool) {
    let waiting = async {
        while !done() {
            sleep(STOP_POLL).await;
        }
    };
    let _ = timeout(patience, waiting).await;
}
