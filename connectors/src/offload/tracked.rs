//! What the scheduler side keeps for one request.

use std::mem;
use std::ops::Range;

use kvferry_engine::Digest;

use super::blocks::Key;
use super::memory::Memory;
use super::slabs::Slot;
use super::store::Store;
use super::tiers::{Fetch, Fetched};
use crate::{Request, Supply, Tier};

/// The host's own hit can shrink while a request waits, which may be worth another fetch.
const MAX_FETCHES: u32 = 3;

#[derive(Default)]
pub(super) struct Tracked {
    pub hashes: Vec<Digest>,
    /// When its blocks count as last used.
    pub used_at: u64,
    /// The last lookup's question and answer.
    pub have: Vec<u32>,
    pub supply: Supply,
    /// What that answer promised, or what the load under way reads.
    pub pinned: Vec<Slot>,
    pub fetching: Fetching,
    /// The tokens of the load under way, by where they came from.
    pub loading: Option<Vec<(Tier, u32)>>,
    pub failed_loads: u32,
    /// From the first token that it computed to the last, since it got its blocks.
    pub computed: Option<Range<u32>>,
    /// Whether its latest step had draft tokens.
    pub has_drafted: bool,
    /// Tokens whose blocks have been considered for saving.
    pub considered: u32,
    /// The hits that its snapshots have made possible since it last computed.
    pub snapshot_ends: Vec<u32>,
    pub has_blocks: bool,
    /// Its blocks hold KV from before a reset, which must not be stored again.
    pub outdated: bool,
    pub finished: bool,
}

impl Tracked {
    /// A host's hashes may know an adapter only by its name, which outlives its weights.
    pub fn fetch_hashes(&mut self, request: &dyn Request) {
        let mut hashes = request.block_hashes(self.hashes.len());
        if let Some(facets) = (!hashes.is_empty()).then(|| request.facets()).flatten() {
            let facets = serde_json::to_vec(&facets).expect("its keys are strings");
            let facets = Digest::of(&facets);
            hashes
                .iter_mut()
                .for_each(|hash| *hash = Digest::of([hash.0, facets.0].as_flattened()));
        }
        self.hashes.extend(hashes);
    }

    pub fn is_running(&self) -> bool {
        self.computed.is_some() && !self.finished
    }

    pub fn repin(&mut self, store: &mut Store, slots: Vec<Slot>) {
        slots.iter().for_each(|&slot| store.pin(slot));
        mem::replace(&mut self.pinned, slots).into_iter().for_each(|slot| store.unpin(slot));
    }

    /// Ends all that was kept or begun for its load.
    pub fn let_go(&mut self, memory: &Memory) {
        // Whoever gets its room next must find the slots free.
        self.repin(&mut memory.lock(), Vec::new());
        self.fetching = Fetching::default();
    }
}

/// What the lower tiers do for a request until it has its blocks.
#[derive(Default)]
pub(super) struct Fetching {
    running: Option<Fetch>,
    fetched: Option<Fetched>,
    /// The first token of the latest fetch.
    from: Option<u32>,
    count: u32,
}

impl Fetching {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Returns whether all has come that is to be had from token `first` on.
    pub fn poll(&mut self, first: u32, start: impl FnOnce() -> Option<Fetch>) -> bool {
        if !self.is_running()
            && self.from.is_none_or(|from| first < from)
            && self.count < MAX_FETCHES
        {
            (self.running, self.from, self.count) = (start(), Some(first), self.count + 1);
            // It would wait for the room that it has itself.
            self.fetched.take_if(|_| self.running.is_some());
        }
        if let Some(fetched) = self.running.as_mut().and_then(Fetch::poll) {
            (self.running, self.fetched) = (None, Some(fetched));
        }
        !self.is_running()
    }

    /// The lookup has pinned what it can use.
    pub fn unpin(&mut self) {
        self.fetched.iter_mut().for_each(|fetched| fetched.pins.clear());
    }

    /// Splits a load's `tokens` as its blocks are split among the tiers.
    pub fn shares<'a>(&self, tokens: u32, keys: impl Iterator<Item = &'a Key>) -> Vec<(Tier, u32)> {
        let tiers = Vec::from_iter(keys.map(|key| self.fetched.as_ref()?.tiers.get(key).copied()));
        let [disk, peer] = [Tier::Disk, Tier::Peer].map(|tier| {
            let blocks = tiers.iter().filter(|it| **it == Some(tier)).count() as u64;
            (u64::from(tokens) * blocks / tiers.len().max(1) as u64) as u32
        });
        let shares = [(Tier::Memory, tokens - disk - peer), (Tier::Disk, disk), (Tier::Peer, peer)];
        shares.into_iter().filter(|(_, tokens)| *tokens > 0).collect()
    }
}
