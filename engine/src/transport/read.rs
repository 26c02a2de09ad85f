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
///
/// ```
/// use kvferry_engine::transfer::Transfer;
/// use kvferry_engine::transport::{GrantId, Read};
///
/// # tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
/// let (read, mut fence) = Read::new(GrantId(1), Transfer::default());
/// std::thread::spawn(move || {
///     while !read.is_cancelled() {
///         // Copy a little, and report it with `read.advance`.
///     }
/// });
/// fence.wait().await; // Only now may the target be used for something else.
/// # });
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Read(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    grant: GrantId,
    transfer: Arc<Transfer>,
    flags: Arc<Flags>,
    progress: Arc<AtomicU64>,
    /// The read that this one is a part of.
    whole: Option<Read>,
    /// Whatever else must wait for the last writer.
    _guard: Box<dyn Any + Send + Sync>,
    _released: oneshot::Sender<()>,
}

#[derive(Debug, Default)]
struct Flags {
    cancelled: AtomicBool,
    confirmed: AtomicBool,
    condemned: AtomicBool,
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
        Self::fenced(grant, transfer, progress, None, Box::new(guard))
    }

    /// A read of `transfer`, which is some of this one's bytes, with a fence of its own. A part that
    /// has failed can so be stopped, and then repeated on another path.
    ///
    /// A part has this read's grant, adds to its progress, is cancelled with it, and counts as a
    /// clone of it. Confirming a part does not confirm this read.
    pub fn part(&self, transfer: Transfer) -> (Self, Fence) {
        let (progress, whole) = (self.0.progress.clone(), Some(self.clone()));
        Self::fenced(self.grant(), Arc::new(transfer), progress, whole, Box::new(()))
    }

    fn fenced(
        grant: GrantId,
        transfer: Arc<Transfer>,
        progress: Arc<AtomicU64>,
        whole: Option<Self>,
        _guard: Box<dyn Any + Send + Sync>,
    ) -> (Self, Fence) {
        let (_released, released) = oneshot::channel();
        let fence = Fence { flags: Arc::default(), released: Some(released) };
        let flags = fence.flags.clone();
        let shared = Shared { grant, transfer, flags, progress, whole, _guard, _released };
        (Self(Arc::new(shared)), fence)
    }

    /// The producer's permission for this read.
    pub fn grant(&self) -> GrantId {
        self.0.grant
    }

    /// What to copy.
    pub fn transfer(&self) -> &Transfer {
        &self.0.transfer
    }

    pub(crate) fn shared_transfer(&self) -> Arc<Transfer> {
        self.0.transfer.clone()
    }

    /// The payload of the read that this is a part of, or else its own.
    pub fn whole_bytes(&self) -> u64 {
        self.0.whole.as_ref().map_or_else(|| self.transfer().bytes(), Self::whole_bytes)
    }

    /// Whether the engine has stopped waiting, after an error too.
    pub fn is_cancelled(&self) -> bool {
        self.0.flags.cancelled.load(Ordering::Acquire)
            || self.0.whole.as_ref().is_some_and(Self::is_cancelled)
    }

    /// Reports that the producer's grant was seen to be open after the last byte had been read, so
    /// that the engine need not ask. Call it before the read succeeds.
    pub fn confirm(&self) {
        self.0.flags.confirmed.store(true, Ordering::Release);
    }

    /// Reports that the failure to come must not be hidden by repeating the read on another rail:
    /// the producer has refused it, or somebody has tampered with it.
    pub fn condemn(&self) {
        self.0.flags.condemned.store(true, Ordering::Release);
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

    /// Whether the transport has [condemned](Read::condemn) the read.
    pub fn is_condemned(&self) -> bool {
        self.flags.condemned.load(Ordering::Acquire)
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn passes(fence: &mut Fence) -> bool {
        fence.wait().now_or_never().is_some()
    }

    #[test]
    fn a_part_is_cancelled_with_its_whole_and_holds_back_that_fence() {
        let progress = Arc::<AtomicU64>::default();
        let (whole, mut fence) = Read::counted(GrantId(7), Transfer::default(), progress.clone());
        let (part, part_fence) = whole.part(Transfer::default());
        drop(whole);
        part.advance(5);
        part.confirm();
        assert_eq!((part.grant(), progress.load(Ordering::Relaxed)), (GrantId(7), 5));
        assert!(part_fence.is_confirmed() && !fence.is_confirmed() && !part.is_cancelled());
        assert!(!passes(&mut fence) && part.is_cancelled());
        drop(part);
        assert!(passes(&mut fence));
    }

    #[test]
    fn a_part_can_be_stopped_alone() {
        let (whole, fence) = Read::new(GrantId(7), Transfer::default());
        let [(one, mut one_fence), (other, _other_fence)] =
            [(); 2].map(|()| whole.part(Transfer::default()));
        assert!(!passes(&mut one_fence) && one.is_cancelled());
        drop(one);
        assert!(passes(&mut one_fence) && !whole.is_cancelled() && !other.is_cancelled());
        drop(fence);
        assert!(whole.is_cancelled() && other.is_cancelled());
    }
}
