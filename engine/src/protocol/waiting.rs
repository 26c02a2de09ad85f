//! Peers' messages that wait for something which is yet to come.

use std::collections::{BTreeMap, HashMap};

use crate::ids::LinkId;

/// Each link has a quota and nothing is ever evicted, so a flood hurts only its sender.
pub(super) struct Waiting<K, T> {
    by_key: BTreeMap<K, Vec<(LinkId, T)>>,
    /// Of the links that have any.
    counts: HashMap<LinkId, usize>,
    pub quota: usize,
}

impl<K: Copy + Ord, T> Waiting<K, T> {
    pub fn new(quota: usize) -> Self {
        Self { by_key: BTreeMap::new(), counts: HashMap::new(), quota }
    }

    pub fn len(&self) -> usize {
        self.counts.values().sum()
    }

    pub fn lowest_key(&self) -> Option<K> {
        self.by_key.keys().next().copied()
    }

    /// In the order in which they came.
    pub fn get(&self, key: K) -> &[(LinkId, T)] {
        self.by_key.get(&key).map_or(&[], Vec::as_slice)
    }

    /// Returns whether there was room.
    pub fn keep(&mut self, key: K, link: LinkId, message: T) -> bool {
        if self.counts.get(&link).copied().unwrap_or(0) >= self.quota {
            return false;
        }
        *self.counts.entry(link).or_default() += 1;
        self.by_key.entry(key).or_default().push((link, message));
        true
    }

    pub fn take(&mut self, key: K, is_meant: impl Fn(LinkId, &T) -> bool) -> Vec<(LinkId, T)> {
        let Some(messages) = self.by_key.get_mut(&key) else { return Vec::new() };
        let taken = Vec::from_iter(messages.extract_if(.., |(link, it)| is_meant(*link, it)));
        if messages.is_empty() {
            self.by_key.remove(&key);
        }
        for (link, _) in &taken {
            match self.counts.get_mut(link) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.counts.remove(link),
            }
        }
        taken
    }

    /// All that came over the links that are meant.
    pub fn take_all(&mut self, is_meant: impl Fn(LinkId) -> bool) -> Vec<(LinkId, T)> {
        if !self.counts.keys().any(|link| is_meant(*link)) {
            return Vec::new();
        }
        let keys = Vec::from_iter(self.by_key.keys().copied());
        keys.into_iter().flat_map(|key| self.take(key, |link, _| is_meant(link))).collect()
    }
}
