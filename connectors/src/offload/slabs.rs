//! The host memory in which a rank keeps its stored blocks.

use std::collections::hash_map::{Entry, HashMap};

use kvferry_engine::Error;
use kvferry_engine::memory::Region;
use parking_lot::Mutex;

use super::Slot;

/// It outlives a cache's registration.
pub(super) enum Slabs {
    /// Every slab, one after another, pinned before the first save so that none waits for that.
    Pinned(Region),
    /// A region for each slab that has been written, so that an unused budget costs nothing.
    Pageable(Mutex<HashMap<u32, Region>>),
}

impl Slabs {
    pub fn pageable() -> Self {
        Self::Pageable(Mutex::default())
    }

    /// The number of the region that `slot` lies in, and its offset there.
    pub fn locate(&self, slot: Slot, slab_bytes: u64) -> (u32, u64) {
        match self {
            Self::Pinned(_) => {
                (0, u64::from(slot.slab).saturating_mul(slab_bytes).saturating_add(slot.offset))
            }
            Self::Pageable(_) => (slot.slab, slot.offset),
        }
    }

    pub fn source(&self, number: u32, slab_bytes: u64) -> Result<Region, Error> {
        let region = match self {
            // The slabs' size comes with the first save.
            Self::Pinned(region) => (slab_bytes > 0).then(|| region.clone()),
            Self::Pageable(regions) => regions.lock().get(&number).cloned(),
        };
        region.ok_or_else(|| Error::invalid("the blocks to load were never stored on this rank"))
    }

    pub fn target(&self, number: u32, slab_bytes: u64) -> Result<Region, Error> {
        match self {
            Self::Pinned(region) => Ok(region.clone()),
            Self::Pageable(regions) => match regions.lock().entry(number) {
                Entry::Occupied(entry) => Ok(entry.get().clone()),
                Entry::Vacant(entry) => Ok(entry.insert(Region::allocate(slab_bytes)?).clone()),
            },
        }
    }
}
