//! The thread that owns a registered cache's device objects.
//!
//! Creating and destroying them takes system calls that the control thread must not wait for. So
//! each lives in a task on this thread, and ends when the channel to that task is closed.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;

use kvferry_engine::transport::{TransportError, Workers};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::registered::Registered;

type Task = Box<dyn FnOnce(Arc<Registered>) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send>;

/// A transport's threads.
pub(crate) struct Drivers {
    workers: Workers,
    /// Each thread holds a receiver.
    running: watch::Sender<()>,
}

/// Starts tasks on one thread, which ends when they and all clones of this are gone.
#[derive(Clone)]
pub(crate) struct Driver(mpsc::UnboundedSender<Task>);

impl Drivers {
    pub fn new(workers: Workers) -> Self {
        Self { workers, running: watch::Sender::new(()) }
    }

    pub fn start(&self, registered: Arc<Registered>) -> Result<Driver, TransportError> {
        let failed = |cause| TransportError::Failed(format!("cannot start a thread: {cause}"));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("kvf-verbs-setup")
            .max_blocking_threads(16)
            .build()
            .map_err(failed)?;
        // The engine bounds connections and calls, and with them this queue.
        let (sender, inbox) = mpsc::unbounded_channel();
        let tasks = JoinSet::new();
        let mut thread =
            Thread { tasks, inbox, runtime, registered, _running: self.running.subscribe() };
        self.workers.spawn("verbs", move || thread.run()).map_err(failed)?;
        Ok(Driver(sender))
    }

    pub async fn ended(&self) {
        self.running.closed().await;
    }
}

/// In the order of teardown.
struct Thread {
    tasks: JoinSet<()>,
    inbox: mpsc::UnboundedReceiver<Task>,
    runtime: tokio::runtime::Runtime,
    registered: Arc<Registered>,
    _running: watch::Receiver<()>,
}

impl Thread {
    fn run(&mut self) {
        self.runtime.block_on(async {
            loop {
                tokio::select! {
                    Some(task) = self.inbox.recv() => {
                        self.tasks.spawn(task(self.registered.clone()));
                    }
                    Some(ended) = self.tasks.join_next() => {
                        // The supervisor counts it and calls again; the other tasks live on.
                        if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                            std::panic::resume_unwind(panic);
                        }
                    }
                    else => break,
                }
            }
        });
    }
}

impl Driver {
    /// If the thread has died, the task is dropped, which closes its channels.
    pub fn spawn<F>(&self, task: impl FnOnce(Arc<Registered>) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let _ = self.0.send(Box::new(|registered| Box::pin(task(registered))));
    }
}

/// Runs a call that may wait for the network, without holding up the thread's other peers.
pub(crate) async fn unblocked<T: Send + 'static>(
    call: impl FnOnce() -> Result<T, TransportError> + Send + 'static,
) -> Result<T, TransportError> {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|_| Err(stopped()))
}

/// A task ended without an answer.
pub(crate) fn stopped() -> TransportError {
    TransportError::Failed("the verbs thread stopped".into())
}
