//! The producer's slots, and which consumer is reading each.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::packing::fits;
use super::pool::{Pool, Slot};
use crate::config::staging::WINDOW_CHUNKS;
use crate::transfer::Transfer;
use crate::transport::{Board, Features, Grant, GrantId, Grants, TransportError};

/// A window, and as many again for requests that the link has answered out of order.
const LOANS_PER_CONSUMER: usize = 2 * WINDOW_CHUNKS;

type Key = (u64, GrantId);

/// Every consumer's loans.
pub(super) struct Loans {
    pool: Arc<Pool>,
    reclaim_after: Duration,
    /// By consumer and its number for the loan. `None` until the slot has been filled.
    open: Mutex<BTreeMap<Key, Option<Filled>>>,
    consumers: AtomicU64,
}

struct Filled {
    /// A copy out of the slot keeps a clone, so that ending the loan never has to wait.
    slot: Arc<Slot>,
    bytes: u64,
    since: Instant,
}

impl Loans {
    pub fn new(pool: Arc<Pool>, reclaim_after: Duration) -> Arc<Self> {
        Arc::new(Self { pool, reclaim_after, open: Mutex::default(), consumers: AtomicU64::new(0) })
    }

    pub fn new_borrower(self: &Arc<Self>, features: Features) -> Borrower {
        let id = self.consumers.fetch_add(1, Ordering::Relaxed);
        Borrower { loans: self.clone(), id, features }
    }

    fn reclaim_overdue(&self) {
        let overdue = |filled: &Filled| filled.since.elapsed() >= self.reclaim_after;
        let mut open = self.open.lock();
        let reclaimed = open.extract_if(.., |_, loan| loan.as_ref().is_some_and(overdue)).count();
        drop(open);
        if reclaimed > 0 {
            tracing::debug!(reclaimed, "took back staging slots that were left unread");
        }
    }
}

/// One consumer's loans, which are the grants that its transport serves.
pub(super) struct Borrower {
    loans: Arc<Loans>,
    id: u64,
    features: Features,
}

impl Borrower {
    fn keys(&self) -> RangeInclusive<Key> {
        (self.id, GrantId(0))..=(self.id, GrantId(u64::MAX))
    }

    pub fn open(&self, loan: GrantId) -> Result<(), TransportError> {
        let mut open = self.loans.open.lock();
        if open.contains_key(&(self.id, loan)) {
            return Err(TransportError::Failed(format!("staging loan {} is in use", loan.0)));
        }
        if open.range(self.keys()).count() >= LOANS_PER_CONSUMER {
            return Err(TransportError::Failed(format!(
                "a consumer may borrow {LOANS_PER_CONSUMER} staging slots at once"
            )));
        }
        open.insert((self.id, loan), None);
        Ok(())
    }

    /// Waits for a slot, taking overdue ones back meanwhile.
    pub async fn take_slot(&self, loan: GrantId) -> Result<Slot, TransportError> {
        let mut slot = pin!(self.loans.pool.take());
        while self.loans.open.lock().contains_key(&(self.id, loan)) {
            match timeout(self.loans.reclaim_after / 4, &mut slot).await {
                Ok(slot) => return Ok(slot),
                Err(_) => self.loans.reclaim_overdue(),
            }
        }
        Err(freed_early())
    }

    /// Lets the consumer read the first `bytes` of `slot`.
    pub fn fill(&self, loan: GrantId, slot: Slot, bytes: u64) -> Result<(), TransportError> {
        let filled = Filled { slot: Arc::new(slot), bytes, since: Instant::now() };
        *self.loans.open.lock().get_mut(&(self.id, loan)).ok_or_else(freed_early)? = Some(filled);
        Ok(())
    }

    /// Ends the loan, and says whether its slot was still the consumer's.
    pub fn free(&self, loan: GrantId) -> bool {
        self.loans.open.lock().remove(&(self.id, loan)).flatten().is_some()
    }

    pub fn free_all(&self) {
        self.loans.open.lock().extract_if(self.keys(), |_, _| true).for_each(drop);
    }
}

fn freed_early() -> TransportError {
    TransportError::Failed("the staging loan was freed before it was filled".into())
}

impl Grants for Borrower {
    fn get(&self, loan: GrantId) -> Option<Arc<dyn Grant>> {
        let open = self.loans.open.lock();
        let Filled { slot, bytes, .. } = open.get(&(self.id, loan))?.as_ref()?;
        Some(Arc::new(SlotGrant { slot: Arc::downgrade(slot), offset: slot.offset, bytes: *bytes }))
    }

    /// Loans are not on the engine's board, where their numbers would name other grants.
    fn board(&self) -> Option<&Board> {
        None
    }

    fn features(&self) -> Features {
        self.features
    }
}

struct SlotGrant {
    slot: Weak<Slot>,
    offset: u64,
    bytes: u64,
}

impl Grant for SlotGrant {
    fn check(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let (start, end) = (self.offset, self.offset + self.bytes);
        let inside = fits(transfer, self.bytes)
            && transfer.check_source(&[end]).is_ok()
            && transfer.batches.iter().all(|batch| {
                let base = batch.bases.iter().map(|base| base.source.offset).min();
                let page = batch.pages.iter().map(|page| page.source).min();
                base.zip(page).is_none_or(|(base, page)| base + page >= start)
            });
        inside.then_some(()).ok_or_else(|| {
            TransportError::Failed(format!(
                "a read leaves its staging slot, bytes {start} to {end}"
            ))
        })
    }

    fn while_live(&self, copy: &mut dyn FnMut()) -> Result<(), TransportError> {
        let _slot = self.slot.upgrade().ok_or(TransportError::GrantEnded)?;
        copy();
        Ok(())
    }
}
