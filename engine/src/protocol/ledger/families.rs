//! Siblings from parallel sampling, of which only one is pulled.

use std::collections::{BTreeSet, HashMap};

use crate::ids::Digest;

#[derive(Default)]
struct Family {
    live: BTreeSet<u64>,
    /// Those that a claim or a read keeps.
    kept: BTreeSet<u64>,
    released: bool,
}

pub(super) struct Families {
    families: HashMap<Digest, Family>,
    limit: usize,
}

impl Families {
    pub fn new(limit: usize) -> Self {
        Self { families: HashMap::new(), limit }
    }

    /// Returns whether the family has been released already.
    pub fn join(&mut self, family: Digest, hold: u64) -> bool {
        let family = self.families.entry(family).or_default();
        family.live.insert(hold);
        family.released
    }

    pub fn note(&mut self, family: Digest, hold: u64, is_kept: bool) {
        if let Some(Family { kept, .. }) = self.families.get_mut(&family) {
            _ = if is_kept { kept.insert(hold) } else { kept.remove(&hold) };
        }
    }

    pub fn is_kept(&self, family: Digest) -> bool {
        self.families.get(&family).is_some_and(|family| !family.kept.is_empty())
    }

    /// Returns the members, the first time.
    pub fn release(&mut self, family: Digest) -> Vec<u64> {
        let Some(family) = self.families.get_mut(&family).filter(|family| !family.released) else {
            return Vec::new();
        };
        family.released = true;
        family.live.iter().copied().collect()
    }

    /// Returns whether the family is now remembered only for siblings yet to come.
    pub fn leave(&mut self, name: Digest, hold: u64) -> bool {
        let crowded = self.families.len() > self.limit;
        let Some(family) = self.families.get_mut(&name) else { return false };
        family.live.remove(&hold);
        family.kept.remove(&hold);
        let remembered = family.live.is_empty() && family.released && !crowded;
        if !remembered {
            self.forget_if_empty(name);
        }
        remembered
    }

    pub fn forget_if_empty(&mut self, family: Digest) {
        if self.families.get(&family).is_some_and(|family| family.live.is_empty()) {
            self.families.remove(&family);
        }
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn is_empty(&self) -> bool {
        self.families.is_empty()
    }
}
