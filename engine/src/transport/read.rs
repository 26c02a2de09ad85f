//! The right to write a pull's blocks, and the fence that waits for it to be given back.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tokio::sync::oneshot;

use super::GrantId;
use crate::transfer::Transfer;

/// One transfer to carry out, and the right to write its target.
///
/// The pull is reported only after the last clone has been dropped. So every thread or device
/// queue that may write keeps a clone, and drops it promptly once the read is cancelled. A
/// transport that cannot stop its writes keeps its clone; the engine then fails, visibly.
#[derive(Clone, Debug)]
pub struct Read(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    grant: GrantId,
    transfer: Arc<Transfer>,
    flags: Arc<Flags>,
    progress: Arc<AtomicU64>,
    /// Whatever else must wait for the last writer.
    _guard: Box<dyn Any + Send + Sync>,
    _released: oneshot::Sender<()>,
}

#[derive(Debug, Default)]
struct Flags {
    cancelled: AtomicBool,
    confirmed: AtomicBool,
}

/// Cancels a read when dropped, and tells when nothing can write its target any more.
#[derive(Debug)]
pub struct Fence {
    flags: Arc<Flags>,
    released: Option<oneshot::Receiver<()>>,
}

impl Read {
    /// A read and its fence, for a wrapper or a test that drives a transport. The caller has checked
    /// the transfer's bounds at both ends; a transport that dereferences them checks again.
    pub fn new(grant: GrantId, transfer: Transfer) -> (Self, Fence) {
        Self::counted(grant, transfer, Arc::default())
    }

    pub(crate) fn counted(
        grant: GrantId,
        transfer: Transfer,
        progress: Arc<AtomicU64>,
    ) -> (Self, Fence) {
        Self::guarded(grant, Arc::new(transfer), progress, ())
    }

    pub(crate) fn guarded(
        grant: GrantId,
        transfer: Arc<Transfer>,
        progress: Arc<AtomicU64>,
        guard: impl Any + Send + Sync,
    ) -> (Self, Fence) {
        let (_released, released) = oneshot::channel();
        let fence = Fence { flags: Arc::default(), released: Some(released) };
        let flags = fence.flags.clone();
        let _guard = Box::new(guard);
        (Self(Arc::new(Shared { grant, transfer, flags, progress, _guard, _released })), fence)
    }

    /// The producer's permission for this read.
    pub fn grant(&self) -> GrantId {
        self.0.grant
    }

    /// What to copy.
    pub fn transfer(&self) -> &Transfer {
        &self.0.transfer
    }

    /// Whether the engine has stopped waiting, after an error too.
    pub fn is_cancelled(&self) -> bool {
        self.0.flags.cancelled.load(Ordering::Acquire)
    }

    /// Reports that the producer's grant was seen to be open after the last byte had been read, so
    /// that the engine need not ask. Call it before the read succeeds.
    pub fn confirm(&self) {
        self.0.flags.confirmed.store(true, Ordering::Release);
    }

    /// Reports that more bytes have landed. A connection that reports none for the stall timeout,
    /// while it has reads, is given up.
    pub fn advance(&self, bytes: u64) {
        self.0.progress.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Fence {
    /// Whether the transport has [confirmed](Read::confirm) the read.
    pub fn is_confirmed(&self) -> bool {
        self.flags.confirmed.load(Ordering::Acquire)
    }

    /// Cancels the read and waits until its last clone is gone. Safe to drop and call again.
    pub async fn wait(&mut self) {
        self.flags.cancelled.store(true, Ordering::Release);
        if let Some(released) = &mut self.released {
            // Nothing is ever sent: the sender's drop is the signal.
            let _ = released.await;
            self.released = None;
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.flags.cancelled.store(true, Ordering::Release);
    }
}
