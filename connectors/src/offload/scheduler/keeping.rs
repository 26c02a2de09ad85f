//! What the store keeps of a request, and what it tells routers of that.

use std::cmp::Reverse;

use kvferry_engine::layout::BlockId;

use super::OffloadScheduler;
use crate::offload::blocks::{Chain, Computed, Key};
use crate::offload::journal::Presence;
use crate::offload::saves::Stay;
use crate::offload::step::Move;
use crate::offload::store::State;
use crate::offload::tracked::Tracked;
use crate::{Request, RequestId, Snapshot};

impl OffloadScheduler {
    /// Saves the blocks after `tracked.considered` that are not stored, as far as there is room.
    pub(super) fn save(
        &mut self,
        id: &RequestId,
        tracked: &mut Tracked,
        computed: Computed,
        tables: &[Vec<BlockId>],
    ) {
        if tracked.outdated {
            return;
        }
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        let mut missing = Vec::new();
        for (group, shape) in self.instance.groups.iter().enumerate() {
            for position in chain.savable(group, tracked.considered, computed) {
                let Some(key) = chain.key(group, position) else { continue };
                let recency = chain.recency(&key, tracked.used_at);
                let block = tables.get(group).and_then(|table| table.get(position as usize));
                let stay = match tracked.finished {
                    true => Stay::Whole,
                    // A snapshot is of no use without its window, which the step has moved past.
                    _ if tracked.snapshot_ends.iter().any(|&end| chain.is_in_window(&key, end)) => {
                        Stay::Pinned
                    }
                    _ => chain.stay(&key),
                };
                if stay == Stay::Pinned {
                    self.saves.forget_if_overtaken(&key, &mut store);
                }
                // Such a host takes these back before any rank can say that it has them.
                let doomed = self.instance.zeroes_before_step
                    && matches!(stay, Stay::UntilToken(token) if token <= computed.end);
                if !store.touch(&key, recency) && !doomed && block.copied() != shape.null_block {
                    missing.extend(block.map(|&block| (Reverse(recency), key, block, stay)));
                }
            }
        }
        tracked.considered = chain.hashed(computed.end);

        // Early tokens first, so that what fits of a prefix has no gap.
        missing.sort_by_key(|&(recency, ..)| recency);
        let reserved = missing.into_iter().map_while(|(Reverse(recency), key, block, stay)| {
            let slot = store.reserve(key, recency, State::Saving)?;
            Some((stay, Move { group: key.group, block, slot }))
        });
        self.saves.issue(id, reserved.collect());
    }

    /// A host frees a snapshot as soon as the next step, even if its request is held.
    pub(super) fn save_snapshot(
        &mut self,
        id: &RequestId,
        tracked: &mut Tracked,
        snapshot: Snapshot,
    ) {
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        let Some(key) = chain.key_of(snapshot) else { return };
        tracked.snapshot_ends.push(snapshot.tokens);
        self.saves.forget_if_overtaken(&key, &mut store);
        let recency = chain.recency(&key, tracked.used_at);
        if !store.touch(&key, recency)
            && let Some(slot) = store.reserve(key, recency, State::Saving)
        {
            let moved = Move { group: key.group, block: snapshot.block, slot };
            self.saves.issue(id, vec![(Stay::Pinned, moved)]);
        }
    }

    /// The whole request counts as just used.
    pub(super) fn touch_all(&self, tracked: &mut Tracked) {
        let (chain, mut store) = (Chain::new(&self.instance, &tracked.hashes), self.memory.lock());
        tracked.used_at = store.tick();
        chain
            .all_keys()
            .for_each(|key| _ = store.touch(&key, chain.recency(&key, tracked.used_at)));
        drop(store);
        if let Some(tiers) = &self.tiers {
            tiers.keep(chain.all_keys());
        }
    }

    pub(super) fn presence(&self, key: &Key) -> Presence {
        let state = self.memory.lock().state(key).filter(|state| *state != State::Arriving);
        [state.is_some(), self.tiers.as_ref().is_some_and(|it| it.disk_has_or_awaits(key, state))]
    }

    pub(super) fn announce(&self, request: &dyn Request, id: &RequestId, tracked: &mut Tracked) {
        let Some(journal) = self.journal.as_ref().filter(|_| !tracked.outdated) else { return };
        tracked.fetch_hashes(request);
        let hosts_hashes = request.block_hashes(0);
        let [chain, hosts] =
            [&tracked.hashes, &hosts_hashes].map(|it| Chain::new(&self.instance, it));
        let block =
            |key: Key| Some((key, hosts.key(key.group, key.position)?.hash, self.presence(&key)));
        journal.announce(id, &Vec::from_iter(chain.all_keys().filter_map(block)));
    }
}
