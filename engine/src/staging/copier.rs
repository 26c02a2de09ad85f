//! Threads that wait for the device, so that the control thread never does.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::config::WINDOW_CHUNKS;
use crate::transport::{TransportError, Workers};

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Copier {
    workers: Workers,
    /// Every job owns a slot, which bounds the queue. Dropping the sender ends the threads.
    jobs: Mutex<Option<mpsc::Sender<Job>>>,
    /// Each thread keeps a receiver.
    running: watch::Sender<()>,
}

impl Copier {
    pub fn new(workers: Workers) -> Self {
        Self { workers, jobs: Mutex::new(None), running: watch::Sender::new(()) }
    }

    /// Starts the threads, unless they run: one for each chunk of a connection's window.
    pub fn start(&self) -> std::io::Result<()> {
        let mut jobs = self.jobs.lock();
        if jobs.is_some() {
            return Ok(());
        }
        let (sender, receiver) = mpsc::channel::<Job>();
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..WINDOW_CHUNKS {
            let (receiver, running) = (receiver.clone(), self.running.subscribe());
            self.workers.spawn("staging", move || {
                let _running = &running;
                std::iter::from_fn(|| receiver.lock().recv().ok()).for_each(|job| job());
            })?;
        }
        *jobs = Some(sender);
        Ok(())
    }

    /// Runs `job` on a thread. If the future is dropped before the job starts, it never does.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, TransportError> + Send + 'static,
    ) -> Result<T, TransportError> {
        let (done, result) = oneshot::channel();
        if let Some(jobs) = &*self.jobs.lock() {
            // Either failure to send drops `done`, which the receiver reports.
            let _ = jobs.send(Box::new(move || {
                if !done.is_closed() {
                    let _ = done.send(job());
                }
            }));
        }
        result.await.map_err(|_| TransportError::Failed("a staging thread has stopped".into()))?
    }

    pub async fn drain(&self) {
        *self.jobs.lock() = None;
        self.running.closed().await;
    }
}
