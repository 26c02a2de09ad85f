//! One rank's share of a pull: reading it, failing over, and fencing every attempt.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Route;
use super::route::Connected;
use crate::config::limits::BLOCKS_PLANNED_AT_ONCE;
use crate::error::{Error, ErrorKind};
use crate::protocol::route::Attempts;
use crate::protocol::session::{Delivery, ReadOrder};
use crate::shared::Basics;
use crate::shared::events::DeviceEvents;
use crate::shared::outlet::{Ending, Stage, Stopwatch};
use crate::shared::planners::Planners;
use crate::transfer::Transfer;
use crate::transport::{Fence, Read, TransportError};

const STALL_CHECKS: u32 = 4;

pub(crate) struct Reads {
    pub basics: Arc<Basics>,
    pub device_events: Arc<DeviceEvents>,
    pub planners: Arc<Planners>,
}

impl Reads {
    /// Returns `None` if the read was stopped, by dropping the sender of `stopped`.
    pub async fn read(
        &self,
        route: &Arc<Route>,
        order: ReadOrder,
        ending: Arc<Ending>,
        stopped: oneshot::Receiver<()>,
    ) -> Option<Result<Delivery, Error>> {
        let mut fence = None;
        let outcome = tokio::select! {
            biased;
            _ = stopped => None,
            _ = self.basics.health.halted() => None,
            outcome = self.attempts(route, order, ending, &mut fence) => Some(outcome),
        };
        // The pull's event waits for the writers by itself. This notices one that never stops.
        self.pass(&mut fence).await.ok().and(outcome)
    }

    async fn attempts(
        &self,
        route: &Arc<Route>,
        order: ReadOrder,
        ending: Arc<Ending>,
        fence: &mut Option<Fence>,
    ) -> Result<Delivery, Error> {
        let mut stopwatch = Stopwatch::new(&ending);
        stopwatch.enter(Stage::Connecting);
        let transfer = Arc::new(self.transfer(&order).await?);
        if let Some(event) = order.request.after.as_ref().filter(|_| order.is_first) {
            stopwatch.enter(Stage::Device);
            self.device_events.completion_of(event).await?;
        }
        let mut attempts = Attempts::default();
        loop {
            stopwatch.enter(Stage::Connecting);
            let connected = route.next(&mut attempts).await?;
            stopwatch.enter(Stage::Reading);
            let moved_before = connected.progress.load(Ordering::Relaxed);
            let guard = (ending.clone(), route.in_use.clone());
            let progress = connected.progress.clone();
            let (read, new_fence) = Read::guarded(order.grant, transfer.clone(), progress, guard);
            *fence = Some(new_fence);
            let reading = async { connected.connection.read(read).await };
            let outcome = tokio::select! {
                biased;
                outcome = self.basics.health.contain(&connected.name, reading) => outcome,
                stalled = self.stall(&connected) => Err(stalled),
            };
            match outcome {
                Ok(()) => {
                    route.delivered(&connected);
                    let (transport, path) = (connected.name.clone(), connected.connection.path());
                    let confirmed = connected.serves_under_grant
                        || fence.as_ref().is_some_and(Fence::is_confirmed);
                    return Ok(Delivery { bytes: transfer.bytes(), transport, path, confirmed });
                }
                Err(TransportError::GrantEnded) => {
                    // The producer's ledger says why, over the control link. Its word is awaited.
                    sleep(self.basics.config.peer_timeout).await;
                    return Err(Error::new(ErrorKind::Expired, "the grant ended during the read"));
                }
                Err(error) => {
                    if moved_before > 0
                        && connected.progress.load(Ordering::Relaxed) == moved_before
                    {
                        attempts.found_stale(connected.choice);
                    }
                    route.broke(&connected, error);
                }
            }
            drop(connected);
            self.pass(fence).await?;
        }
    }

    /// A usual request takes less time to plan than a thread takes to wake.
    async fn transfer(&self, order: &ReadOrder) -> Result<Transfer, Error> {
        if order.block_count() <= BLOCKS_PLANNED_AT_ONCE {
            return order.transfer();
        }
        let order = order.clone();
        self.planners.run_in_turn(move || order.transfer()).await
    }

    /// Watches the connection rather than the read, which may be queued behind others.
    async fn stall(&self, connected: &Connected) -> TransportError {
        let patience = self.basics.config.stall_timeout;
        let (mut seen, mut still) = (connected.progress.load(Ordering::Relaxed), 0);
        while still < STALL_CHECKS {
            sleep(patience / STALL_CHECKS).await;
            let moved = connected.progress.load(Ordering::Relaxed);
            still = if moved == std::mem::replace(&mut seen, moved) { still + 1 } else { 0 };
        }
        TransportError::Failed(format!("it moved no byte for {patience:?}"))
    }

    async fn pass(&self, fence: &mut Option<Fence>) -> Result<(), Error> {
        let (patience, health) = (self.basics.config.fence_timeout, &self.basics.health);
        let Some(waiting) = fence else { return Ok(()) };
        let passed = timeout(patience, waiting.wait()).await.is_ok();
        *fence = None;
        if passed {
            return Ok(());
        }
        health.fail(&format!("a transport did not stop writing within {patience:?}"));
        health.check()
    }
}
