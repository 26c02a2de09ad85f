//! Requests that beat their offer to this rank.

use std::collections::{BTreeMap, HashMap};

use crate::ids::LinkId;
use crate::message::{Ask, Request};

/// Stands in for a link that has closed. Answers to it go nowhere.
pub(super) const NO_LINK: LinkId = LinkId(u64::MAX);

/// Each link has a quota and nothing is ever evicted, so a flood hurts only its sender.
pub(super) struct Early {
    by_hold: BTreeMap<u64, Vec<(LinkId, Request)>>,
    counts: HashMap<LinkId, usize>,
    quota: usize,
}

impl Early {
    pub fn new(quota: usize) -> Self {
        Self { by_hold: BTreeMap::new(), counts: HashMap::new(), quota }
    }

    pub fn len(&self) -> usize {
        self.counts.values().sum()
    }

    pub fn waits_for(&self, hold: u64) -> bool {
        self.by_hold.contains_key(&hold)
    }

    pub fn lowest_hold(&self) -> Option<u64> {
        self.by_hold.keys().next().copied()
    }

    /// Returns whether there was room.
    pub fn keep(&mut self, link: LinkId, request: Request) -> bool {
        // Renewals repeat a claim for as long as it goes unanswered.
        if self.by_hold.get(&request.hold.number).is_some_and(|it| it.contains(&(link, request))) {
            return true;
        }
        if self.counts.get(&link).copied().unwrap_or(0) >= self.quota {
            return false;
        }
        *self.counts.entry(link).or_default() += 1;
        self.by_hold.entry(request.hold.number).or_default().push((link, request));
        true
    }

    pub fn take(&mut self, hold: u64) -> Vec<(LinkId, Request)> {
        let requests = self.by_hold.remove(&hold).unwrap_or_default();
        for (link, _) in &requests {
            if let Some(count) = self.counts.get_mut(link) {
                *count -= 1;
            }
        }
        requests
    }

    /// A closed link's notifications still count, and what it had claimed is let go.
    pub fn orphan(&mut self, lost: LinkId) {
        if self.counts.remove(&lost).unwrap_or(0) == 0 {
            return;
        }
        let mut orphans = Vec::new();
        self.by_hold.retain(|_, requests| {
            orphans.extend(requests.extract_if(.., |(link, _)| *link == lost));
            !requests.is_empty()
        });
        for (_, request) in orphans {
            let ask = match request.ask {
                Ask::Claim(attempt) | Ask::Reserve(attempt) => Ask::Release(Some(attempt)),
                Ask::Read(reader) | Ask::Follow(reader) | Ask::Use(reader, _) => {
                    Ask::Release(Some(reader.attempt))
                }
                notification @ (Ask::Done { .. } | Ask::Release(_)) => notification,
            };
            self.keep(NO_LINK, Request { ask, ..request });
        }
    }
}
