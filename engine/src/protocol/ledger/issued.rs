//! The grants under which a copy may be running: those that are open, and those yet to drain.

use std::collections::HashMap;

use crate::ids::HoldId;
use crate::ticket::Seal;
use crate::transport::GrantId;

/// A bit that no counted grant reaches.
const PASS: u64 = 1 << 62;
const COUNTER: u64 = 0xfff;

#[derive(Default)]
pub(super) struct Issued {
    next: u64,
    holds: HashMap<GrantId, HoldId>,
    counts: HashMap<HoldId, usize>,
}

impl Issued {
    pub fn issue(&mut self, hold: HoldId) -> GrantId {
        self.enter(GrantId(self.next), hold)
    }

    /// A pass serves any link, so only who has the ticket may be able to work out its id. Its low
    /// bits still count up, which gives it the next slot of the board.
    pub fn issue_pass(&mut self, hold: HoldId, seal: &Seal) -> GrantId {
        let hash = blake3::keyed_hash(seal, &self.next.to_le_bytes());
        let secret = u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
        self.enter(GrantId(PASS | ((secret % PASS) & !COUNTER) | (self.next & COUNTER)), hold)
    }

    fn enter(&mut self, grant: GrantId, hold: HoldId) -> GrantId {
        self.next += 1;
        self.holds.insert(grant, hold);
        *self.counts.entry(hold).or_default() += 1;
        grant
    }

    /// Returns the grant's hold, the first time.
    pub fn drain(&mut self, grant: GrantId) -> Option<HoldId> {
        let hold = self.holds.remove(&grant)?;
        let count = self.counts.get_mut(&hold)?;
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&hold);
        }
        Some(hold)
    }

    pub fn any_for(&self, hold: HoldId) -> bool {
        self.counts.contains_key(&hold)
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty() && self.counts.is_empty()
    }
}
