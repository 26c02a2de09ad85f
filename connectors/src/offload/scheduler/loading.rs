//! From a lookup to the copies of a load.

use kvferry_engine::Error;

use super::OffloadScheduler;
use crate::Allocation;
use crate::offload::blocks::{Chain, Key};
use crate::offload::step::Move;
use crate::offload::tracked::Tracked;

impl OffloadScheduler {
    /// Returns whether the lower tiers have brought what they have, and starts them if need be.
    pub(super) fn has_fetched(&self, tracked: &mut Tracked, limit: u32, have: &[u32]) -> bool {
        let Some(tiers) = &self.tiers else { return true };
        let first = self.instance.first_token(have);
        tracked.fetching.poll(first, || {
            let is_idle = !self.requests.values().any(Tracked::is_running);
            tiers.fetch(&tracked.hashes, have, limit, is_idle)
        })
    }

    /// Pins the longest hit in host memory.
    pub(super) fn promise(&self, tracked: &mut Tracked, limit: u32, have: &[u32]) {
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        tracked.supply = chain.longest_hit(limit, have, |key| store.find(key).is_some());
        (tracked.have, tracked.used_at) = (have.into(), store.tick());
        let mut slots = Vec::new();
        for key in chain.promised(have, tracked.supply) {
            slots.extend(store.find(&key));
            store.touch(&key, chain.recency(&key, tracked.used_at));
        }
        tracked.repin(&mut store, slots);
        drop(store);
        tracked.fetching.unpin();
    }

    /// Pins what it reads, and returns the copies with each one's block.
    pub(super) fn plan_load(
        &self,
        tracked: &mut Tracked,
        allocation: Allocation<'_>,
    ) -> Result<Vec<(Key, Move)>, Error> {
        let wanted = self.instance.wanted(&tracked.have, allocation);
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        let missing = || {
            Error::invalid(format!(
                "{} tokens were asked for and are not stored",
                allocation.tokens
            ))
        };
        let mut moves = Vec::new();
        for key in chain.keys(wanted.iter().map(|it| it.tokens.clone())).ok_or_else(missing)? {
            let (Key { group, position, .. }, slot) = (key, store.find(&key).ok_or_else(missing)?);
            let shape = self.instance.groups[group];
            let block = *wanted[group].blocks.get(position as usize).ok_or_else(|| {
                Error::invalid(format!("the table of group {group} has no block {position}"))
            })?;
            // A host whose window is a token shorter leaves its first block out.
            let left_out = shape.is_window() && Some(block) == shape.null_block;
            if !left_out || moves.last().is_some_and(|(last, _): &(Key, _)| last.group == group) {
                moves.push((key, Move { group, block, slot }));
            }
        }
        tracked.repin(&mut store, moves.iter().map(|(_, moved)| moved.slot).collect());
        Ok(moves)
    }
}
