//! Equal slots of the staging memory, handed out first come, first served.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(super) struct Pool {
    /// The offsets of free slots. The last one freed is used first, while it is still in cache.
    free: Mutex<Vec<u64>>,
    available: Semaphore,
}

/// The right to a slot, which goes back on drop. Whatever may still touch its bytes keeps it.
pub(super) struct Slot {
    pool: Arc<Pool>,
    /// Where it starts in the staging memory.
    pub offset: u64,
}

impl Pool {
    pub fn new(start: u64, slots: usize, slot_bytes: u64) -> Arc<Self> {
        let free = (0..slots as u64).rev().map(|slot| start + slot * slot_bytes).collect();
        Arc::new(Self { free: Mutex::new(free), available: Semaphore::new(slots) })
    }

    /// Waits for a slot. Dropping the future gives up its place in the queue.
    pub async fn take(self: &Arc<Self>) -> Slot {
        self.available.acquire().await.expect("the semaphore is never closed").forget();
        let offset = self.free.lock().pop().expect("there is a free slot for each permit");
        Slot { pool: self.clone(), offset }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.free.lock().push(self.offset);
        self.pool.available.add_permits(1);
    }
}
