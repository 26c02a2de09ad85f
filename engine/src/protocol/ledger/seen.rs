//! Tells a hold that has been offered from one that is yet to come.

use std::collections::BTreeSet;

/// A set of hold numbers that stays small, because they arrive nearly in order.
#[derive(Default)]
pub(super) struct Seen {
    all_below: u64,
    beyond: BTreeSet<u64>,
}

impl Seen {
    pub fn contains(&self, number: u64) -> bool {
        number < self.all_below || self.beyond.contains(&number)
    }

    pub fn insert(&mut self, number: u64) {
        self.beyond.insert(number);
        self.insert_below(0);
    }

    pub fn insert_below(&mut self, floor: u64) {
        self.all_below = self.all_below.max(floor);
        while let Some(&first) = self.beyond.first()
            && first <= self.all_below
        {
            self.beyond.pop_first();
            self.all_below = self.all_below.max(first.saturating_add(1));
        }
    }
}
