//! Threads for work on layouts and block tables, which may be large enough to silence every link.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::Basics;
use crate::config::limits::PLANS_AT_ONCE;
use crate::error::{Error, ErrorKind};
use crate::transport::Workers;

pub(crate) struct Planners {
    workers: Workers,
    patience: Duration,
    /// Each thread has a permit.
    turns: Arc<Semaphore>,
    #[cfg(feature = "testing")]
    pub prelude: parking_lot::Mutex<Option<Arc<dyn Fn() + Send + Sync>>>,
}

impl Planners {
    pub fn new(basics: &Basics) -> Self {
        Self {
            workers: basics.health.workers("plans"),
            patience: basics.config.peer_timeout,
            turns: Arc::new(Semaphore::new(PLANS_AT_ONCE as usize)),
            #[cfg(feature = "testing")]
            prelude: parking_lot::Mutex::default(),
        }
    }

    /// Waits for at most `peer_timeout`. A job that is given up before its turn never runs.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        #[cfg(feature = "testing")]
        let job = {
            let prelude = self.prelude.lock().clone();
            move || {
                prelude.inspect(|prelude| prelude());
                job()
            }
        };
        let patience = self.patience;
        timeout(patience, self.run_in_turn(job)).await.unwrap_or_else(|_| {
            let message =
                format!("planning for a producer took over {patience:?} (`peer_timeout`)");
            Err(Error::new(ErrorKind::Overloaded, message))
        })
    }

    /// Waits without a deadline. Each job has a thread of its own, which takes less time to start
    /// than any job that is sent here.
    pub async fn run_in_turn<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.turns.clone().acquire_owned().await;
        let (done, outcome) = oneshot::channel();
        // Taken, so that a thread restarted after its panic finds nothing left to do.
        let mut work = Some((job, done));
        let body = move || {
            let _turn = &turn;
            if let Some((job, done)) = work.take() {
                let _ = done.send(job());
            }
        };
        self.workers.spawn("plans", body).map_err(|error| {
            Error::new(ErrorKind::Overloaded, format!("cannot start a thread to plan on: {error}"))
        })?;
        outcome.await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Incompatible, "planning for the producer's layouts panicked"))
        })
    }

    /// Returns when no job is running.
    pub async fn drain(&self) {
        let _ = self.turns.acquire_many(PLANS_AT_ONCE).await;
    }
}
