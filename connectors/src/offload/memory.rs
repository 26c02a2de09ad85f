//! The index of host memory, as the host's thread and the tiers share it.

use std::collections::HashSet;
use std::sync::Arc;

use kvferry_engine::{Error, ErrorKind, Fingerprint};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::slabs::Slot;
use super::store::Store;

/// Nobody keeps it locked across I/O.
#[derive(Default)]
pub(super) struct Memory {
    /// With what computed all that the store holds.
    store: Mutex<(Store, Option<Fingerprint>)>,
    settled: Notify,
}

impl Memory {
    pub fn lock(&self) -> MappedMutexGuard<'_, Store> {
        MutexGuard::map(self.store.lock(), |(store, _)| store)
    }

    /// For work that began under `fingerprint`, and must not touch what came after.
    pub fn lock_as(&self, fingerprint: &Fingerprint) -> Result<MappedMutexGuard<'_, Store>, Error> {
        let store = MutexGuard::try_map(self.store.lock(), |(store, current)| {
            (current.as_ref() == Some(fingerprint)).then_some(store)
        });
        store.map_err(|_| Error::new(ErrorKind::Cancelled, "the weights have changed"))
    }

    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.store.lock().1.clone()
    }

    /// Empties the store, whose blocks are known only by the former one.
    pub fn identify(&self, fingerprint: Option<Fingerprint>, also: impl FnOnce()) {
        let mut guard = self.store.lock();
        guard.0.clear();
        guard.1 = fingerprint;
        also();
    }

    /// Ends when some block that was arriving no longer is. Take it before looking.
    pub fn next_arrival(&self) -> Notified<'_> {
        self.settled.notified()
    }
}

/// Slots that are neither evicted nor reused until this is dropped, which needs the lock. One that
/// was reserved and has not been settled then goes.
pub(super) struct Pins {
    memory: Arc<Memory>,
    slots: HashSet<Slot>,
}

impl Pins {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self { memory: memory.clone(), slots: HashSet::new() }
    }

    pub fn add(&mut self, store: &mut Store, slot: Slot) {
        if self.slots.insert(slot) {
            store.pin(slot);
        }
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.slots.contains(&slot)
    }

    /// Takes over the pin of a new reservation.
    pub fn adopt(&mut self, slot: Slot) {
        self.slots.insert(slot);
    }

    /// Gives up on those that have not arrived, so that nobody waits for them.
    pub fn forget_unsettled(&self) {
        let mut store = self.memory.lock();
        self.slots.iter().for_each(|&slot| store.forget_unless_ready(slot));
        self.memory.settled.notify_waiters();
    }

    /// Makes those that have been written hits, and forgets the others.
    pub fn settle(&self, is_written: impl Fn(Slot) -> bool) {
        let mut store = self.memory.lock();
        self.slots.iter().for_each(|&slot| _ = store.settle(slot, is_written(slot)));
        self.memory.settled.notify_waiters();
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            let mut store = self.memory.lock();
            self.slots.iter().for_each(|&slot| store.unpin(slot));
            self.memory.settled.notify_waiters();
        }
    }
}
