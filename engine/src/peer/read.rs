//! One rank's share of a pull: reading it, failing over, and fencing every attempt.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Route;
use super::route::Connected;
use crate::protocol::session::{Delivery, ReadOrder};
use crate::runtime::Runtime;
use crate::runtime::outlet::Ending;
use crate::transport::{Fence, Read, TransportError};
use crate::{Error, ErrorKind};

const STALL_CHECKS: u32 = 4;

/// Returns `None` if the read was stopped, by dropping the sender of `stopped`.
pub(crate) async fn read(
    runtime: &Arc<Runtime>,
    route: &Arc<Route>,
    order: ReadOrder,
    ending: Arc<Ending>,
    stopped: oneshot::Receiver<()>,
) -> Option<Result<Delivery, Error>> {
    let mut fence = None;
    let outcome = tokio::select! {
        biased;
        _ = stopped => None,
        _ = runtime.setup.health.halted() => None,
        outcome = attempts(runtime, route, order, ending, &mut fence) => Some(outcome),
    };
    // The pull's event waits for the writers by itself. This notices one that never stops.
    pass(runtime, &mut fence).await.ok().and(outcome)
}

async fn attempts(
    runtime: &Arc<Runtime>,
    route: &Arc<Route>,
    order: ReadOrder,
    ending: Arc<Ending>,
    fence: &mut Option<Fence>,
) -> Result<Delivery, Error> {
    if let Some(event) = &order.after {
        runtime.device_events.completion_of(event).await?;
    }
    let (mut tried, mut stale) = (Vec::new(), None);
    loop {
        let connected = match route.next(runtime, &mut tried).await {
            Ok(connected) => connected,
            // A firewall may have dropped a connection while it was idle. A new one has none of
            // its history, so this happens once.
            Err(error) => {
                let choice = stale.take().ok_or(error)?;
                tried.retain(|it| *it != choice);
                continue;
            }
        };
        let moved_before = connected.progress.load(Ordering::Relaxed);
        let guard = (ending.clone(), route.in_use.clone());
        let progress = connected.progress.clone();
        let (read, new_fence) = Read::guarded(order.grant, order.transfer.clone(), progress, guard);
        *fence = Some(new_fence);
        let reading = async { connected.connection.read(read).await };
        let outcome = tokio::select! {
            biased;
            outcome = runtime.contained(&connected.name, reading) => outcome,
            stalled = stall(runtime, &connected) => Err(stalled),
        };
        match outcome {
            Ok(()) => {
                route.delivered(runtime, &connected);
                let (transport, path) = (connected.name.clone(), connected.connection.path());
                let confirmed =
                    connected.serves_under_grant || fence.as_ref().is_some_and(Fence::is_confirmed);
                return Ok(Delivery { transport, path, confirmed });
            }
            Err(TransportError::GrantEnded) => {
                // The producer's ledger says why, over the control link. Its word is awaited.
                sleep(runtime.config().peer_timeout).await;
                return Err(Error::new(ErrorKind::Expired, "the grant ended during the read"));
            }
            Err(error) => {
                if moved_before > 0 && connected.progress.load(Ordering::Relaxed) == moved_before {
                    stale = Some(connected.choice);
                }
                route.broke(runtime, &connected, error);
            }
        }
        drop(connected);
        pass(runtime, fence).await?;
    }
}

/// Watches the connection rather than the read, which may be queued behind others.
async fn stall(runtime: &Runtime, connected: &Connected) -> TransportError {
    let patience = runtime.config().stall_timeout;
    let (mut seen, mut still) = (connected.progress.load(Ordering::Relaxed), 0);
    while still < STALL_CHECKS {
        sleep(patience / STALL_CHECKS).await;
        let moved = connected.progress.load(Ordering::Relaxed);
        still = if moved == std::mem::replace(&mut seen, moved) { still + 1 } else { 0 };
    }
    TransportError::Failed(format!("it moved no byte for {patience:?}"))
}

async fn pass(runtime: &Runtime, fence: &mut Option<Fence>) -> Result<(), Error> {
    let (patience, health) = (runtime.config().fence_timeout, &runtime.setup.health);
    let Some(waiting) = fence else { return Ok(()) };
    let passed = timeout(patience, waiting.wait()).await.is_ok();
    *fence = None;
    if passed {
        return Ok(());
    }
    health.fail(&format!("a transport did not stop writing within {patience:?}"));
    health.check()
}
