//! What routers have been told that the store has, so that they can be told when it no longer does.
//!
//! A host can describe a block only while it has the request, and publishes only after a step. So
//! blocks are announced when their request finishes, even those that are still being written.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::{Range, RangeInclusive};

use kvferry_engine::Digest;
use parking_lot::Mutex;

use super::blocks::Key;
use crate::{RequestId, StoreEvent, Tier};

const TIERS: [Tier; 2] = [Tier::Memory, Tier::Disk];

/// Whether each of [`TIERS`] has a block, or is about to.
pub(super) type Presence = [bool; 2];

/// Its lock is taken last. It is empty for a host that takes no events.
#[derive(Default)]
pub(super) struct Journal(Mutex<Pages>);

#[derive(Default)]
struct Pages {
    /// By the short form of the block's name, which is all that the disk's index keeps, and group.
    announced: BTreeMap<(u64, usize), Announced>,
    doubted: BTreeSet<u64>,
    events: Vec<StoreEvent>,
}

struct Announced {
    key: Key,
    /// Where the key has a request's facets mixed in.
    hosts_hash: Option<Box<Digest>>,
    presence: Presence,
}

impl Journal {
    /// A block of this [short name](Key::short_name) may have left a tier.
    pub fn doubt(&self, name: u64) {
        let mut pages = self.0.lock();
        if pages.announced.range(all_groups(name)).next().is_some() {
            pages.doubted.insert(name);
        }
    }

    /// Takes back what is no longer so of the blocks in doubt.
    pub fn review(&self, presence_of: impl Fn(&Key) -> Presence) {
        let mut pages = self.0.lock();
        let names = mem::take(&mut pages.doubted);
        let doubted = names.into_iter().flat_map(|name| pages.announced.range(all_groups(name)));
        let doubted = Vec::from_iter(doubted.map(|(id, announced)| (*id, announced.key)));
        drop(pages);
        let found = Vec::from_iter(doubted.into_iter().map(|(id, key)| (id, presence_of(&key))));
        self.0.lock().retract(found);
    }

    pub fn retract_all(&self) {
        let mut pages = self.0.lock();
        let all = Vec::from_iter(pages.announced.keys().map(|id| (*id, [false; 2])));
        pages.retract(all);
    }

    /// Takes a request's blocks in order of group and position, each with the host's hash of it.
    pub fn announce(&self, request: &RequestId, blocks: &[(Key, Digest, Presence)]) {
        let Pages { announced, events, .. } = &mut *self.0.lock();
        for (index, tier) in TIERS.into_iter().enumerate() {
            let mut runs = Vec::<(usize, Range<u32>)>::new();
            for &(key, hash, _) in blocks.iter().filter(|(.., presence)| presence[index]) {
                let hosts_hash = (hash != key.hash).then(|| hash.into());
                let new = Announced { key, hosts_hash, presence: [false; 2] };
                let known = announced.entry((key.short_name(), key.group)).or_insert(new);
                if mem::replace(&mut known.presence[index], true) {
                    continue;
                }
                match runs.last_mut() {
                    Some((group, run)) if (*group, run.end) == (key.group, key.position) => {
                        run.end += 1
                    }
                    _ => runs.push((key.group, key.position..key.position + 1)),
                }
            }
            let stored = |(group, positions)| StoreEvent::Stored {
                request: request.clone(),
                tier,
                group,
                positions,
            };
            events.extend(runs.into_iter().map(stored));
        }
    }

    pub fn take_events(&self) -> Vec<StoreEvent> {
        mem::take(&mut self.0.lock().events)
    }
}

impl Pages {
    fn retract(&mut self, found: Vec<((u64, usize), Presence)>) {
        let mut gone = BTreeMap::<_, Vec<_>>::new();
        for (id, now) in found {
            let Some(Announced { key, hosts_hash, presence }) = self.announced.get_mut(&id) else {
                continue;
            };
            for (index, tier) in TIERS.into_iter().enumerate() {
                if !now[index] && mem::take(&mut presence[index]) {
                    let hash = hosts_hash.as_deref().copied().unwrap_or(key.hash);
                    gone.entry((tier, key.group)).or_default().push((key.position, hash));
                }
            }
            if *presence == [false; 2] {
                self.announced.remove(&id);
            }
        }
        for ((tier, group), mut blocks) in gone {
            // A router keeps a tree, whose leaves must go first.
            blocks.sort_unstable();
            let hashes = blocks.into_iter().rev().map(|(_, hash)| hash).collect();
            self.events.push(StoreEvent::Removed { tier, group, hashes });
        }
    }
}

fn all_groups(name: u64) -> RangeInclusive<(u64, usize)> {
    (name, 0)..=(name, usize::MAX)
}
