//! One read, as the streams that carry its chunks share it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use kvferry_engine::transport::{Read, TransportError};
use parking_lot::Mutex;
use tokio::sync::oneshot;

type Verdict = Result<(), TransportError>;

/// The right to write a read's target. A stream holds it only while it may still do so.
pub(crate) struct Job {
    /// Dropped first, so that the fence is already free when success is reported.
    pub read: Read,
    outcome: Outcome,
}

struct Outcome {
    unconfirmed_bytes: AtomicU64,
    abandoned: Arc<AtomicBool>,
    verdict: Mutex<Option<oneshot::Sender<Verdict>>>,
}

impl Job {
    /// `abandoned` is set by the one who stops waiting for the verdict.
    pub fn new(read: Read, abandoned: Arc<AtomicBool>) -> (Arc<Self>, oneshot::Receiver<Verdict>) {
        let (sender, verdict) = oneshot::channel();
        let unconfirmed_bytes = read.transfer().bytes().into();
        let outcome = Outcome { unconfirmed_bytes, abandoned, verdict: Mutex::new(Some(sender)) };
        (Arc::new(Self { read, outcome }), verdict)
    }

    /// Counts bytes that have landed and that the producer has vouched for.
    pub fn confirm(&self, bytes: u64) {
        self.outcome.unconfirmed_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub fn fail(&self, error: TransportError) {
        self.outcome.report(Err(error));
    }

    pub fn is_abandoned(&self) -> bool {
        self.outcome.abandoned.load(Ordering::Acquire)
    }
}

impl Outcome {
    fn report(&self, verdict: Verdict) {
        if let Some(sender) = self.verdict.lock().take() {
            let _ = sender.send(verdict);
        }
    }
}

/// The only way to success: every stream has let go, and no byte is missing.
impl Drop for Outcome {
    fn drop(&mut self) {
        if *self.unconfirmed_bytes.get_mut() == 0 {
            self.report(Ok(()));
        }
    }
}
