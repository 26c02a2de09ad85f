//! The index of stored blocks: where each lies, who uses it, and which goes next.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::Slot;
use super::blocks::Key;

/// Emptying a larger slab for another group would evict too much at once.
const MAX_SLAB_BYTES: u64 = 64 << 20;
/// Groups take memory from each other in whole slabs, so a small budget is cut finer.
const MIN_SLABS: u64 = 64;

/// Orders entries for eviction, least first. The blocks of one use go from the last token
/// backwards, since a prefix is of use without its tail but not without its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recency {
    clock: u64,
    end_token: Reverse<u32>,
}

impl Recency {
    pub fn new(clock: u64, end_token: u32) -> Self {
        Self { clock, end_token: Reverse(end_token) }
    }
}

struct Entry {
    key: Key,
    recency: Recency,
    pins: u32,
    /// Whether every rank has written it.
    ready: bool,
}

/// Equal slots of one group, handed out in order and then as they come back.
#[derive(Default)]
struct Slab {
    used: u64,
    returned: Vec<u64>,
}

/// One rank's memory as the scheduler accounts for it. Every rank's is alike.
#[derive(Default)]
pub(super) struct Store {
    slot_bytes: Vec<u64>,
    slab_bytes: u64,
    max_slabs: u64,
    slabs: Vec<Slab>,
    empty_slabs: Vec<u32>,
    /// For each group, its slabs that have room.
    open_slabs: Vec<BTreeSet<u32>>,
    /// An entry that is missing from here has been forgotten, and goes with its last pin.
    index: HashMap<Key, Slot>,
    entries: HashMap<Slot, Entry>,
    unpinned: BTreeSet<(Recency, Slot)>,
    stored_bytes: u64,
    evicted: u64,
}

impl Store {
    /// A store of `budget_bytes` for groups whose blocks take `slot_bytes`. The default has none.
    pub fn new(budget_bytes: u64, slot_bytes: impl Iterator<Item = u64>) -> Self {
        let slot_bytes: Vec<_> = slot_bytes.map(|bytes| bytes.max(1)).collect();
        let largest = slot_bytes.iter().copied().max().unwrap_or(1);
        let slab_bytes =
            ((budget_bytes / MIN_SLABS).min(MAX_SLAB_BYTES) / largest).max(1) * largest;
        let max_slabs = (budget_bytes / slab_bytes).min(u32::MAX.into());
        let open_slabs = vec![BTreeSet::new(); slot_bytes.len()];
        Self { slot_bytes, slab_bytes, max_slabs, open_slabs, ..Self::default() }
    }

    pub fn has_budget(&self) -> bool {
        self.max_slabs > 0
    }

    pub fn slab_bytes(&self) -> u64 {
        self.slab_bytes
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    pub fn pinned_blocks(&self) -> u64 {
        (self.entries.len() - self.unpinned.len()) as u64
    }

    /// Blocks evicted since the last call.
    pub fn take_evicted(&mut self) -> u64 {
        std::mem::take(&mut self.evicted)
    }

    /// Where a block can be loaded from.
    pub fn find(&self, key: &Key) -> Option<Slot> {
        self.index.get(key).copied().filter(|slot| self.entries[slot].ready)
    }

    /// Notes a use of the block, and says whether it is stored or on its way.
    pub fn touch(&mut self, key: &Key, recency: Recency) -> bool {
        let Some(&slot) = self.index.get(key) else { return false };
        if let Some(entry) = self.entries.get_mut(&slot).filter(|entry| entry.recency < recency) {
            if self.unpinned.remove(&(entry.recency, slot)) {
                self.unpinned.insert((recency, slot));
            }
            entry.recency = recency;
        }
        true
    }

    /// A pinned slot for a new block, unless all that could make room is in use or more recent.
    pub fn reserve(&mut self, key: Key, recency: Recency) -> Option<Slot> {
        let slot = loop {
            if let Some(slot) = self.take_slot(key.group) {
                break slot;
            }
            let &(_, victim) = self.unpinned.first().filter(|(oldest, _)| *oldest < recency)?;
            self.forget(victim);
            self.evicted += 1;
        };
        self.index.insert(key, slot);
        self.entries.insert(slot, Entry { key, recency, pins: 1, ready: false });
        Some(slot)
    }

    /// Ends the save into a reserved slot.
    pub fn commit(&mut self, slot: Slot, written: bool) {
        match self.entries.get_mut(&slot) {
            Some(entry) if written => entry.ready = true,
            _ => self.forget(slot),
        }
        self.unpin(slot);
    }

    pub fn pin(&mut self, slot: Slot) {
        if let Some(entry) = self.entries.get_mut(&slot) {
            entry.pins += 1;
            self.unpinned.remove(&(entry.recency, slot));
        }
    }

    pub fn unpin(&mut self, slot: Slot) {
        let Some(entry) = self.entries.get_mut(&slot) else { return };
        entry.pins -= 1;
        if entry.pins > 0 {
            return;
        }
        if self.index.get(&entry.key) == Some(&slot) {
            self.unpinned.insert((entry.recency, slot));
        } else {
            self.free(slot);
        }
    }

    /// Forgets every block. Those in use keep their slots until they are let go.
    pub fn clear(&mut self) {
        self.index.clear();
        while let Some((_, slot)) = self.unpinned.pop_first() {
            self.free(slot);
        }
    }

    /// Makes a block no hit any more. If it is in use, it keeps its slot until it is let go.
    pub fn forget(&mut self, slot: Slot) {
        let Some(entry) = self.entries.get(&slot) else { return };
        if self.index.get(&entry.key) == Some(&slot) {
            self.index.remove(&entry.key);
        }
        if self.unpinned.remove(&(entry.recency, slot)) {
            self.free(slot);
        }
    }

    fn take_slot(&mut self, group: usize) -> Option<Slot> {
        let index = self.open_slabs[group].first().copied().or_else(|| self.take_slab())?;
        let (slab, bytes) = (&mut self.slabs[index as usize], self.slot_bytes[group]);
        let offset = slab.returned.pop().unwrap_or(slab.used * bytes);
        slab.used += 1;
        if slab.used < self.slab_bytes / bytes {
            self.open_slabs[group].insert(index);
        } else {
            self.open_slabs[group].remove(&index);
        }
        self.stored_bytes += bytes;
        Some(Slot { slab: index, offset })
    }

    fn take_slab(&mut self) -> Option<u32> {
        self.empty_slabs.pop().or_else(|| {
            let next = self.slabs.len() as u64;
            (next < self.max_slabs).then(|| {
                self.slabs.push(Slab::default());
                next as u32
            })
        })
    }

    fn free(&mut self, slot: Slot) {
        let Some(Entry { key: Key { group, .. }, .. }) = self.entries.remove(&slot) else { return };
        self.stored_bytes -= self.slot_bytes[group];
        let slab = &mut self.slabs[slot.slab as usize];
        slab.used -= 1;
        if slab.used > 0 {
            slab.returned.push(slot.offset);
            self.open_slabs[group].insert(slot.slab);
        } else {
            *slab = Slab::default();
            self.open_slabs[group].remove(&slot.slab);
            self.empty_slabs.push(slot.slab);
        }
    }
}

#[cfg(test)]
mod tests {
    use kvferry_engine::Digest;

    use super::*;

    fn key(group: usize, position: u32) -> Key {
        Key { hash: Digest::of(&position.to_le_bytes()), group, position }
    }

    fn save(store: &mut Store, key: Key, clock: u64) -> Option<Slot> {
        let slot = store.reserve(key, Recency::new(clock, key.position))?;
        store.commit(slot, true);
        Some(slot)
    }

    #[test]
    fn a_prefix_is_evicted_from_its_end_and_never_for_its_own_tail() {
        let mut store = Store::new(300, [100].into_iter());
        let saved: Vec<_> = (0..4).map(|at| save(&mut store, key(0, at), 1).is_some()).collect();
        assert_eq!(saved, [true, true, true, false]);
        save(&mut store, key(0, 9), 2).unwrap();
        let found: Vec<_> = (0..3).map(|at| store.find(&key(0, at)).is_some()).collect();
        assert_eq!(found, [true, true, false]);
    }

    #[test]
    fn a_forgotten_block_keeps_its_slot_while_it_is_read() {
        let mut store = Store::new(100, [100].into_iter());
        let slot = save(&mut store, key(0, 0), 1).unwrap();
        store.pin(slot);
        store.clear();
        assert_eq!((store.find(&key(0, 0)), save(&mut store, key(0, 1), 2)), (None, None));
        store.unpin(slot);
        assert_eq!(save(&mut store, key(0, 1), 3), Some(slot));
    }

    #[test]
    fn slots_of_unequal_groups_never_overlap_or_pass_the_budget() {
        let (budget, sizes) = (20_000, [24, 100, 7]);
        let mut store = Store::new(budget, sizes.into_iter());
        let mut random = fastrand::Rng::with_seed(5);
        for round in 0..4000 {
            // Demand moves from group to group, so slabs must change hands.
            let group = if random.u8(..4) > 0 { round as usize / 1400 } else { random.usize(..3) };
            save(&mut store, key(group, round), round.into()).expect("nothing is pinned");
            store.touch(&key(group, random.u32(..=round)), Recency::new(round.into(), 0));
            if round % 100 > 0 {
                continue;
            }
            let entries = store.entries.iter();
            let spans: BTreeSet<_> = entries.map(|(slot, e)| (*slot, sizes[e.key.group])).collect();
            let mut end = 0;
            for (slot, bytes) in spans {
                let start = u64::from(slot.slab) * store.slab_bytes + slot.offset;
                assert!(start >= end && slot.offset + bytes <= store.slab_bytes);
                end = start + bytes;
            }
            assert!(end <= budget);
        }
        assert!(store.take_evicted() > 0 && store.stored_bytes() > budget / 2);
    }
}
