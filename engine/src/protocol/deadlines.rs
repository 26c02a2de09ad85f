//! Named timers.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::time::Instant;

use super::Alarm;

/// Timers in the order in which they fall due. Only those that are due are ever visited.
pub(crate) struct Deadlines<T> {
    by_time: BTreeSet<(Instant, T)>,
    by_name: HashMap<T, Instant>,
}

impl<T> Default for Deadlines<T> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_name: HashMap::new() }
    }
}

impl<T: Copy + Ord + Hash> Deadlines<T> {
    pub fn set(&mut self, Alarm(timer, due): Alarm<T>) {
        if let Some(old) = self.by_name.remove(&timer) {
            self.by_time.remove(&(old, timer));
        }
        if let Some(due) = due {
            self.by_name.insert(timer, due);
            self.by_time.insert((due, timer));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(due, _)| *due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        let &(_, timer) = self.by_time.first().filter(|(due, _)| *due <= now)?;
        self.set(Alarm(timer, None));
        Some(timer)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn mixed_lifetimes_fall_due_on_time_and_in_order() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut deadlines = Deadlines::default();
        for (name, seconds) in [("long", 480), ("short", 1), ("moved", 2), ("cleared", 3)] {
            deadlines.set(Alarm(name, Some(at(seconds))));
        }
        deadlines.set(Alarm("moved", Some(at(30))));
        deadlines.set(Alarm("cleared", None));

        assert_eq!(deadlines.pop_due(at(29)), Some("short"));
        assert_eq!(deadlines.pop_due(at(29)), None);
        assert_eq!(deadlines.next(), Some(at(30)));
        assert_eq!(deadlines.pop_due(at(480)), Some("moved"));
        assert_eq!(deadlines.pop_due(at(480)), Some("long"));
        assert_eq!(deadlines.next(), None);
    }
}
