//! Hands an engine's events to the tasks that wait for them.

use std::collections::HashMap;
use std::sync::Arc;

use kvferry_engine::{ClaimId, Engine, Error, ErrorKind, Event, HoldId, PullId, ReleaseCause};
use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(PartialEq, Eq, Hash)]
pub(in crate::offload) enum Awaited {
    Claim(ClaimId),
    Pull(PullId),
    /// It succeeds if it was read.
    Hold(HoldId),
}

/// An engine whose events a task on this thread takes.
pub(in crate::offload) struct Watched {
    pub engine: Engine,
    waiting: Mutex<HashMap<Awaited, oneshot::Sender<Result<(), Error>>>>,
}

impl Watched {
    pub fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self { engine, waiting: Mutex::default() })
    }

    pub async fn watch(self: Arc<Self>) {
        while let Some(event) = self.engine.next_event().await {
            let (awaited, result) = match event {
                Event::Claimed { claim, .. } => (Awaited::Claim(claim), Ok(())),
                Event::ClaimFailed { claim, error, .. } => (Awaited::Claim(claim), Err(error)),
                Event::Pulled { pull, .. } => (Awaited::Pull(pull), Ok(())),
                Event::Failed { pull, error, .. } => (Awaited::Pull(pull), Err(error)),
                Event::Released { hold, cause: ReleaseCause::Read, .. } => {
                    (Awaited::Hold(hold), Ok(()))
                }
                Event::Released { hold, cause, .. } => {
                    (Awaited::Hold(hold), Err(Error::new(ErrorKind::Withdrawn, cause.name())))
                }
                _ => continue,
            };
            self.waiting.lock().remove(&awaited).map(|waiter| waiter.send(result));
        }
    }

    /// Call it before the task that began the work next yields. If the engine fails and gives no
    /// event, the slots may still be written, and so this never ends.
    pub fn end_of(&self, awaited: Awaited) -> impl Future<Output = Result<(), Error>> + use<> {
        let (waiter, result) = oneshot::channel();
        self.waiting.lock().insert(awaited, waiter);
        async {
            match result.await {
                Ok(result) => result,
                Err(_) => std::future::pending().await,
            }
        }
    }
}
