//! The index of stored blocks: where each lies, who uses it, and which goes next.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::blocks::Key;
use super::journal::Journal;
use super::slabs::{Slabs, Slot};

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
    state: State,
}

/// How far a block has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A step copies it out of the cache.
    Saving,
    /// It is on its way from the disk or a peer, which needs no step.
    Arriving,
    /// Every rank has written it.
    Ready,
}

/// One rank's memory as the scheduler accounts for it. Every rank's is alike.
#[derive(Default)]
pub(super) struct Store {
    slabs: Slabs,
    /// An entry that is missing from here has been forgotten, and goes with its last pin.
    index: HashMap<Key, Slot>,
    entries: HashMap<Slot, Entry>,
    unpinned: BTreeSet<(Recency, Slot)>,
    /// Numbers the uses of blocks.
    clock: u64,
    evicted: u64,
    pub journal: Arc<Journal>,
}

impl Store {
    /// Until then it has no room.
    pub fn open(&mut self, slabs: Slabs) {
        self.slabs = slabs;
    }

    pub fn slabs(&self) -> &Slabs {
        &self.slabs
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn blocks(&self) -> usize {
        self.entries.len()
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
        self.index.get(key).copied().filter(|slot| self.entries[slot].state == State::Ready)
    }

    /// Where a block is, or is going.
    pub fn slot(&self, key: &Key) -> Option<Slot> {
        self.index.get(key).copied()
    }

    pub fn state(&self, key: &Key) -> Option<State> {
        self.index.get(key).map(|slot| self.entries[slot].state)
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
    /// For a block that has one already, it is scratch that goes with its last pin.
    pub fn reserve(&mut self, key: Key, recency: Recency, state: State) -> Option<Slot> {
        let slot = loop {
            if let Some(slot) = self.slabs.take(key.group) {
                break slot;
            }
            let &(_, victim) = self.unpinned.first().filter(|(oldest, _)| *oldest < recency)?;
            self.forget(victim);
            self.evicted += 1;
        };
        self.index.entry(key).or_insert(slot);
        self.entries.insert(slot, Entry { key, recency, pins: 1, state });
        Some(slot)
    }

    /// Ends the writing of a reserved slot, and returns its block if that is a hit now.
    pub fn settle(&mut self, slot: Slot, written: bool) -> Option<Key> {
        match self.entries.get_mut(&slot) {
            Some(entry) if written => entry.state = State::Ready,
            _ => self.forget(slot),
        }
        self.entries.get(&slot).map(|entry| entry.key).filter(|key| self.find(key) == Some(slot))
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
        if self.index.get(&entry.key) == Some(&slot) && entry.state == State::Ready {
            self.unpinned.insert((entry.recency, slot));
        } else {
            self.forget(slot);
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
            self.journal.doubt(entry.key.short_name());
        }
        if self.unpinned.remove(&(entry.recency, slot)) {
            self.free(slot);
        }
    }

    pub fn forget_unless_ready(&mut self, slot: Slot) {
        if self.entries.get(&slot).is_some_and(|entry| entry.state != State::Ready) {
            self.forget(slot);
        }
    }

    fn free(&mut self, slot: Slot) {
        if let Some(entry) = self.entries.remove(&slot) {
            self.slabs.put(entry.key.group, slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use kvferry_engine::Digest;

    use super::*;

    fn key(group: usize, position: u32) -> Key {
        Key { hash: Digest::of(&position.to_le_bytes()), group, position, floats: false }
    }

    fn store(budget_bytes: u64, block_bytes: &[u64]) -> Store {
        Store { slabs: Slabs::new(budget_bytes, block_bytes), ..Store::default() }
    }

    fn save(store: &mut Store, key: Key, clock: u64) -> Option<Slot> {
        let slot = store.reserve(key, Recency::new(clock, key.position), State::Saving)?;
        store.settle(slot, true);
        store.unpin(slot);
        Some(slot)
    }

    #[test]
    fn a_prefix_is_evicted_from_its_end_and_never_for_its_own_tail() {
        let mut store = store(300, &[100]);
        let saved: Vec<_> = (0..4).map(|at| save(&mut store, key(0, at), 1).is_some()).collect();
        assert_eq!(saved, [true, true, true, false]);
        save(&mut store, key(0, 9), 2).unwrap();
        let found: Vec<_> = (0..3).map(|at| store.find(&key(0, at)).is_some()).collect();
        assert_eq!(found, [true, true, false]);
    }

    #[test]
    fn a_forgotten_block_keeps_its_slot_while_it_is_read() {
        let mut store = store(100, &[100]);
        let slot = save(&mut store, key(0, 0), 1).unwrap();
        store.pin(slot);
        store.clear();
        assert_eq!((store.find(&key(0, 0)), save(&mut store, key(0, 1), 2)), (None, None));
        store.unpin(slot);
        assert_eq!(save(&mut store, key(0, 1), 3), Some(slot));
    }

    #[test]
    fn a_block_that_never_arrives_or_arrives_twice_leaves_no_slot_behind() {
        let mut store = store(200, &[100]);
        let first = save(&mut store, key(0, 0), 1);
        for (position, written) in [(0, true), (1, false)] {
            let slot =
                store.reserve(key(0, position), Recency::new(2, 0), State::Arriving).unwrap();
            if written {
                assert_eq!(store.settle(slot, true), None);
            }
            store.unpin(slot);
            assert_eq!(store.slabs.stored_bytes(), 100);
        }
        assert_eq!((store.find(&key(0, 0)), store.state(&key(0, 1))), (first, None));
    }

    #[test]
    fn slots_of_unequal_groups_never_overlap_or_pass_the_budget() {
        let (budget, sizes) = (20_000, [24, 100, 7, 170]);
        let mut store = store(budget, &sizes);
        let mut random = fastrand::Rng::with_seed(5);
        for round in 0..4000 {
            // Demand moves from group to group, so slabs must change hands.
            let group = if random.u8(..4) > 0 { round as usize / 1000 } else { random.usize(..4) };
            save(&mut store, key(group, round), round.into()).expect("nothing is pinned");
            store.touch(&key(group, random.u32(..=round)), Recency::new(round.into(), 0));
            if round % 100 > 0 {
                continue;
            }
            let entries = store.entries.iter();
            let spans: BTreeSet<_> = entries.map(|(slot, e)| (*slot, e.key.group)).collect();
            let mut end = 0;
            for (slot, group) in spans {
                let stride = store.slabs.strides()[group];
                assert!(slot.0 >= end && slot.0.is_multiple_of(stride) && stride >= sizes[group]);
                end = slot.0 + stride;
            }
            assert!(end <= budget);
        }
        assert!(store.take_evicted() > 0 && store.slabs.stored_bytes() > budget / 2);
    }
}
