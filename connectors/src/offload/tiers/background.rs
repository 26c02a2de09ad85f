//! Threads for work that goes on between steps, and while the host sleeps.

use std::io;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_util::FutureExt;
use kvferry_engine::{Error, ErrorKind, process};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;
use tokio::task;

pub(super) struct Background {
    pub handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Background {
    pub fn start(name: &str) -> Result<Self, Error> {
        let (runtime, (stop, stopped)) = (process::runtime().map_err(refused)?, oneshot::channel());
        let handle = runtime.handle().clone();
        let work = move || {
            let _ = runtime.block_on(stopped);
            // A drive that hangs must not hold the host's exit up.
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name(name.into()).spawn(work).map_err(refused)?;
        Ok(Self { handle, running: Some((stop, thread)) })
    }

    /// Runs a task that should last as long as the thread.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.handle.spawn(logging_a_panic(task));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Threads that may wait for the drive, and are started as they are needed. Each takes its next job
/// by itself, so the drive does not rest until some other thread gets a core.
pub(in crate::offload) struct Crew(Option<Runtime>);

impl Crew {
    pub fn new(name: &str, threads: u32) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread()
            .max_blocking_threads(threads as usize)
            .thread_name(name)
            .build();
        Ok(Self(Some(runtime.map_err(refused)?)))
    }

    /// Jobs start in the order in which they are given. Callers bound the queue.
    pub fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> {
        end_of(self.0.as_ref().expect("only a drop takes it").spawn_blocking(job))
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        // A job that hangs is not waited for.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn refused(cause: io::Error) -> Error {
    let cause = process::explain(&cause);
    Error::new(ErrorKind::Overloaded, format!("cannot start a thread: {cause}"))
}

/// After a panic it never ends, since nobody knows which slots are still in use. To those who wait
/// for it, the tier is stalled.
pub(super) async fn logging_a_panic<T>(work: impl Future<Output = T>) -> T {
    if let Ok(result) = AssertUnwindSafe(work).catch_unwind().await {
        return result;
    }
    tracing::error!("a task of offload's disk or peers has panicked; serving goes on without it");
    std::future::pending().await
}

/// Runs `work` on a thread that may wait for the drive or for a name.
pub(in crate::offload) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    end_of(task::spawn_blocking(work)).await
}

async fn end_of<T>(job: task::JoinHandle<T>) -> T {
    match job.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The whole thread is stopping.
        Err(_) => std::future::pending().await,
    }
}

/// Starts `work`, and gives its result, or `None` after `patience`. Ranks may be writing slots for
/// it, so it runs to its end whoever waits. What `overdue` returns is kept until then.
pub(in crate::offload) fn within<T: Send + 'static, Kept: Send>(
    patience: Duration,
    work: impl Future<Output = T> + Send + 'static,
    overdue: impl FnOnce() -> Kept + Send + 'static,
) -> impl Future<Output = Option<T>> {
    let (ended, result) = oneshot::channel();
    tokio::spawn(async move {
        let mut work = pin!(work);
        if let Ok(result) = tokio::time::timeout(patience, &mut work).await {
            return drop(ended.send(result));
        }
        let _kept = overdue();
        drop(ended);
        work.await;
    });
    async { result.await.ok() }
}
