//! The thread that drops what the host has lent, since a destructor may call a driver.

use std::sync::{Arc, Weak, mpsc};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::memory::{DeviceEvent, MemoryError};
use crate::transport::Workers;

type Litter = Box<dyn Send>;

pub(crate) struct Janitor {
    workers: Workers,
    /// It holds only what the host has made. Dropping the sender ends the thread.
    queue: Mutex<Option<mpsc::Sender<Litter>>>,
    /// The queue's other end, until the thread starts.
    unstarted: Mutex<Option<mpsc::Receiver<Litter>>>,
    /// The thread keeps a receiver.
    running: watch::Sender<()>,
    /// With the host's address for it, so that a step's offers and pulls still share one event.
    last_event: Mutex<(usize, Weak<LentEvent>)>,
}

impl Janitor {
    pub fn new(workers: Workers) -> Arc<Self> {
        let (queue, unstarted) = mpsc::channel();
        Arc::new(Self {
            workers,
            queue: Mutex::new(Some(queue)),
            unstarted: Mutex::new(Some(unstarted)),
            running: watch::Sender::new(()),
            last_event: Mutex::default(),
        })
    }

    /// Without a thread, as after [`stop`](Self::stop), the caller drops it after all.
    pub fn dispose(&self, litter: impl Send + 'static) {
        let Some(queue) = self.queue.lock().clone() else { return };
        if let Some(queued) = self.unstarted.lock().take() {
            let running = self.running.subscribe();
            let body = move || {
                let _running = &running;
                queued.iter().for_each(drop);
            };
            if let Err(error) = self.workers.spawn("janitor", body) {
                tracing::warn!(%error, "no janitor thread, so the control thread runs destructors");
            }
        }
        let _ = queue.send(Box::new(litter));
    }

    /// Returns when everything that was disposed of so far has been dropped.
    pub async fn catch_up(&self) {
        let (marker, dropped) = oneshot::channel::<()>();
        self.dispose(marker);
        let _ = dropped.await;
    }

    /// The same event, which any thread may be the last to let go of.
    pub fn adopt(self: &Arc<Self>, event: Arc<dyn DeviceEvent>) -> Arc<dyn DeviceEvent> {
        let (address, mut last) = (Arc::as_ptr(&event).addr(), self.last_event.lock());
        if last.0 == address
            && let Some(lent) = last.1.upgrade()
        {
            return lent;
        }
        let lent = Arc::new(LentEvent { event: Some(event), janitor: Arc::downgrade(self) });
        *last = (address, Arc::downgrade(&lent));
        lent
    }

    /// Returns when the thread has ended.
    pub async fn stop(&self) {
        self.queue.lock().take();
        self.running.closed().await;
    }
}

#[derive(Debug)]
struct LentEvent {
    /// Taken only by `drop`.
    event: Option<Arc<dyn DeviceEvent>>,
    janitor: Weak<Janitor>,
}

#[deny(clippy::missing_trait_methods)]
impl DeviceEvent for LentEvent {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        self.event.as_ref().map_or(Ok(true), |event| event.is_complete())
    }

    fn wait(&self) -> Result<(), MemoryError> {
        self.event.as_ref().map_or(Ok(()), |event| event.wait())
    }
}

impl Drop for LentEvent {
    fn drop(&mut self) {
        if let Some(janitor) = self.janitor.upgrade() {
            janitor.dispose(self.event.take());
        }
    }
}
