//! Whether the engine is running, and how many panics it will still put up with.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::{Error, ErrorKind};
use crate::telemetry::{RESTARTS, Telemetry};
use crate::transport::{TransportError, Workers};

const RESTART_WINDOW: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Halt {
    pub error: Error,
    pub failed: bool,
}

pub(crate) struct Health {
    halt: watch::Sender<Option<Halt>>,
    recent_panics: Mutex<VecDeque<Instant>>,
    restart_limit: usize,
    telemetry: Arc<Telemetry>,
    #[cfg(feature = "testing")]
    pub tripwires: super::tripwires::Tripwires,
}

impl Health {
    pub fn new(restart_limit: usize, telemetry: Arc<Telemetry>) -> Self {
        Self {
            halt: watch::Sender::default(),
            recent_panics: Mutex::default(),
            restart_limit,
            telemetry,
            #[cfg(feature = "testing")]
            tripwires: Default::default(),
        }
    }

    /// Counts a panic, and says whether to restart.
    pub fn panicked(&self, actor: &str) -> bool {
        let mut recent = self.recent_panics.lock();
        recent.retain(|at| at.elapsed() < RESTART_WINDOW);
        if recent.len() >= self.restart_limit {
            let count = recent.len() + 1;
            self.fail(&format!("{count} panics within {RESTART_WINDOW:?}, the last in {actor}"));
            return false;
        }
        recent.push_back(Instant::now());
        tracing::error!(actor, "restarting after a panic");
        self.telemetry.count(RESTARTS, &[("actor", actor)]);
        true
    }

    /// Starts threads whose panics count as `actor`'s.
    pub fn workers(self: &Arc<Self>, actor: &'static str) -> Workers {
        let health = self.clone();
        Workers::new(move || health.panicked(actor))
    }

    /// Runs a transport's code, so that its panic fails one call.
    pub async fn contain<T>(
        &self,
        transport: &str,
        work: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(self.blame(transport)))
    }

    /// Counts a transport's panic, and returns the error of the call that it was in.
    pub fn blame(&self, transport: &str) -> TransportError {
        self.panicked(transport);
        TransportError::Failed("it panicked".into())
    }

    pub fn fail(&self, why: &str) {
        tracing::error!(why, "the engine has failed");
        self.begin_halt(format!("the engine has failed: {why}"), true);
    }

    pub fn shut_down(&self) {
        self.begin_halt("the engine has shut down".into(), false);
    }

    fn begin_halt(&self, message: String, failed: bool) {
        let halt = Halt { error: Error::new(ErrorKind::EngineStopped, message), failed };
        // The first cause stands, but a failure during a shutdown must still be seen.
        self.halt.send_modify(|state| {
            if state.as_ref().is_none_or(|first| failed && !first.failed) {
                *state = Some(halt);
            }
        });
    }

    pub fn halt(&self) -> Option<Halt> {
        self.halt.borrow().clone()
    }

    pub fn check(&self) -> Result<(), Error> {
        self.halt().map_or(Ok(()), |halt| Err(halt.error))
    }

    pub async fn halted(&self) -> Halt {
        let mut changes = self.halt.subscribe();
        loop {
            if let Some(halt) = self.halt() {
                return halt;
            }
            let _ = changes.changed().await;
        }
    }
}
