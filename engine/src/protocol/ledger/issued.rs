//! The grants under which a copy may be running: those that are open, and those yet to drain.

use std::collections::HashMap;

use crate::ids::HoldId;
use crate::transport::GrantId;

#[derive(Default)]
pub(super) struct Issued {
    next: u64,
    holds: HashMap<GrantId, HoldId>,
    counts: HashMap<HoldId, usize>,
}

impl Issued {
    pub fn issue(&mut self, hold: HoldId) -> GrantId {
        let grant = GrantId(self.next);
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
