//! The host memory in which a rank keeps its stored blocks.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, slice};

use kvferry_engine::Error;
use kvferry_engine::memory::{Place, Region};
use parking_lot::Mutex;

use super::slabs::Slot;

/// It outlives a cache's registration.
pub(super) struct Arena {
    region: Region,
    is_written: AtomicBool,
    /// The start and end of each range that is lent out.
    lent: Mutex<BTreeMap<u64, u64>>,
}

impl Arena {
    pub fn new(region: Region) -> Self {
        Self { region, is_written: false.into(), lent: Mutex::default() }
    }

    pub fn is_pinned(&self) -> bool {
        !self.region.info().elastic
    }

    /// Refuses a rank that was started anew under a scheduler that has yet to hear of it.
    pub fn source(&self) -> Result<&Region, Error> {
        let never = || Error::invalid("the blocks to load were never stored on this rank");
        self.is_written.load(Ordering::Acquire).then_some(&self.region).ok_or_else(never)
    }

    pub fn target(&self) -> &Region {
        self.is_written.store(true, Ordering::Release);
        &self.region
    }

    /// Whether a slot starts at a multiple of `bytes` in memory that the CPU can reach.
    pub fn is_aligned(&self, slot: Slot, bytes: u64) -> bool {
        let address = self.region.address().wrapping_add(slot.0);
        self.region.info().place == Place::Host && address.is_multiple_of(bytes)
    }

    /// Lends `work` the first `bytes` of each slot. They must be stored blocks that an order pins.
    pub fn with_stored<T>(
        &self,
        slots: impl IntoIterator<Item = Slot>,
        bytes: u64,
        work: impl FnOnce(Vec<&[u8]>) -> T,
    ) -> Result<T, Error> {
        let loan = self.source().and_then(|_| self.lend(slots, bytes))?;
        // SAFETY: the range is mapped and in no other loan. A stored block is never written, and
        // its slot is not reused while an order pins it.
        let view = |start: *mut u8| unsafe { slice::from_raw_parts(start, bytes as usize) };
        Ok(work(loan.starts().map(view).collect()))
    }

    /// Lends `work` the first `bytes` of each slot. They must be reserved for an order to fill.
    pub fn with_reserved<T>(
        &self,
        slots: impl IntoIterator<Item = Slot>,
        bytes: u64,
        work: impl FnOnce(Vec<&mut [u8]>) -> T,
    ) -> Result<T, Error> {
        let loan = self.lend(slots, bytes)?;
        self.target();
        // SAFETY: the range is mapped and in no other loan. Until the order has been answered,
        // its block is no hit, so nothing copies it, and its slot is not reused.
        let view = |start| unsafe { slice::from_raw_parts_mut(start, bytes as usize) };
        Ok(work(loan.starts().map(view).collect()))
    }

    fn lend(&self, slots: impl IntoIterator<Item = Slot>, bytes: u64) -> Result<Loan<'_>, Error> {
        let (mut loan, info) = (Loan { arena: self, offsets: Vec::new() }, self.region.info());
        let mut lent = self.lent.lock();
        let result = slots.into_iter().try_for_each(|Slot(start)| {
            let end = start.saturating_add(bytes.max(1));
            if end > info.len || info.place != Place::Host {
                return Err(Error::invalid(format!("the slot at {start} is outside host memory")));
            } else if lent.range(..end).next_back().is_some_and(|(_, &other)| other > start) {
                return Err(Error::invalid(format!("the slot at {start} is in use by the drive")));
            }
            lent.insert(start, end);
            loan.offsets.push(start);
            Ok(())
        });
        drop(lent);
        result.map(|()| loan)
    }
}

struct Loan<'a> {
    arena: &'a Arena,
    offsets: Vec<u64>,
}

impl Loan<'_> {
    fn starts(&self) -> impl Iterator<Item = *mut u8> {
        let base = self.arena.region.address();
        self.offsets.iter().map(move |at| ptr::with_exposed_provenance_mut((base + at) as usize))
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut lent = self.arena.lent.lock();
        self.offsets.iter().for_each(|offset| _ = lent.remove(offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_byte_is_lent_twice_at_once_or_from_beyond_the_arena() {
        let arena = Arena::new(Region::allocate(400).unwrap());
        let refusal = |slots: &[u64]| {
            let slots = slots.iter().map(|&at| Slot(at));
            arena.with_reserved(slots, 100, |_| {}).err().map(|error| error.to_string())
        };
        assert!(arena.with_stored([Slot(0)], 100, |_| {}).is_err(), "nothing was stored yet");
        let while_lent = |mut slots: Vec<&mut [u8]>| {
            slots[0].fill(7);
            for slots in [&[100][..], &[1], &[199], &[0, 300, 300]] {
                assert!(refusal(slots).unwrap().contains("in use"), "{slots:?}");
            }
            assert_eq!(refusal(&[0, 200, 300]), None);
        };
        arena.with_reserved([Slot(100)], 100, while_lent).unwrap();
        assert!([301, u64::MAX].iter().all(|&at| refusal(&[at]).unwrap().contains("outside")));
        arena.with_stored([Slot(100)], 100, |slots| assert_eq!(slots, [[7; 100]])).unwrap();
    }
}
