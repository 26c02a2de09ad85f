//! Threads that wait for the device, so that the control thread never does.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::{TransportError, Workers};

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs that block, first come, first served. Its callers bound the queue.
pub struct JobPool {
    workers: Workers,
    name: &'static str,
    threads: usize,
    /// Dropping the sender ends the threads.
    jobs: Mutex<Option<mpsc::Sender<Job>>>,
    /// Each thread keeps a receiver.
    running: watch::Sender<()>,
}

impl JobPool {
    /// A pool that has yet to [`start`](Self::start).
    pub fn new(workers: Workers, name: &'static str, threads: usize) -> Self {
        Self { workers, name, threads, jobs: Mutex::new(None), running: watch::Sender::new(()) }
    }

    /// Starts the threads, unless they run.
    ///
    /// # Errors
    /// The system could not start a thread.
    pub fn start(&self) -> std::io::Result<()> {
        let mut jobs = self.jobs.lock();
        if jobs.is_some() {
            return Ok(());
        }
        let (sender, receiver) = mpsc::channel::<Job>();
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..self.threads {
            let (receiver, running) = (receiver.clone(), self.running.subscribe());
            self.workers.spawn(self.name, move || {
                let _running = &running;
                std::iter::from_fn(|| receiver.lock().recv().ok()).for_each(|job| job());
            })?;
        }
        *jobs = Some(sender);
        Ok(())
    }

    /// Runs `job` on a thread. If the future is dropped before the job starts, it never does.
    ///
    /// # Errors
    /// The job's, or that it panicked or the pool does not run.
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
        result
            .await
            .map_err(|_| TransportError::Failed(format!("a {} thread has stopped", self.name)))?
    }

    /// Waits until the threads have finished their jobs and ended.
    pub async fn drain(&self) {
        *self.jobs.lock() = None;
        self.running.closed().await;
    }
}
