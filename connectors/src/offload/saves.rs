//! Saves that some rank has not reported yet, and the steps that must wait for them.

use std::collections::HashMap;
use std::mem;

use kvferry_engine::layout::BlockId;

use super::blocks::Key;
use super::slabs::Slot;
use super::step::{Move, Save, SaveId, Step};
use super::store::Store;
use crate::stats::{Meter, metric};
use crate::{Instance, PinChange, RequestId};

/// How long a request that is not preempted leaves a block as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stay {
    /// A state, which the next step's forward pass may move on.
    OneStep,
    /// Part of a window, which the host may free once this many tokens are computed.
    UntilToken(u32),
    /// Until the request's blocks are freed, which waits for its completion.
    Whole,
    /// For as long as the save has a pin on it.
    Pinned,
}

struct Pending {
    request: RequestId,
    slots: Vec<Slot>,
    /// The host's blocks that it has pinned, per group.
    pinned: Option<Vec<Vec<BlockId>>>,
    ranks_left: u32,
    written: bool,
}

/// Makes a step wait for a save out of blocks that it may overwrite.
struct Barrier {
    save: SaveId,
    /// Whether the blocks are back in the host's pool.
    freed: bool,
}

#[derive(Default)]
pub(super) struct Saves {
    ranks: u32,
    groups: usize,
    zeroes_before_step: bool,
    elastic: bool,
    last_id: SaveId,
    pending: HashMap<SaveId, Pending>,
    /// The pending saves out of blocks that each request still has.
    by_request: HashMap<RequestId, Vec<(SaveId, Stay)>>,
    unsent: Vec<Save>,
    barriers: Vec<Barrier>,
    /// For the step after the one being built.
    next_barriers: Vec<Barrier>,
    /// `None` for a host that has never asked for them, and so keeps no pins.
    pin_changes: Option<Vec<PinChange>>,
}

impl Saves {
    pub fn new(instance: &Instance) -> Self {
        let Instance { ranks, zeroes_before_step, elastic, .. } = *instance;
        Self {
            ranks,
            groups: instance.groups.len(),
            zeroes_before_step,
            elastic,
            ..Self::default()
        }
    }

    pub fn can_pin(&self) -> bool {
        self.pin_changes.is_some()
    }

    pub fn take_pins(&mut self) -> Vec<PinChange> {
        mem::take(self.pin_changes.get_or_insert_default())
    }

    fn pin(&mut self, request: &RequestId, moves: &[Move]) -> Vec<Vec<BlockId>> {
        let mut blocks = vec![Vec::new(); self.groups];
        moves.iter().for_each(|moved| blocks[moved.group].push(moved.block));
        let change = PinChange::Pin { request: request.clone(), blocks: blocks.clone() };
        self.pin_changes.get_or_insert_default().push(change);
        blocks
    }

    /// Returns whether the save had any pins.
    fn unpin(&mut self, id: SaveId) -> bool {
        let Some(save) = self.pending.get_mut(&id) else { return false };
        let Some(blocks) = save.pinned.take() else { return false };
        let change = PinChange::Unpin { request: save.request.clone(), blocks };
        self.pin_changes.get_or_insert_default().push(change);
        true
    }

    /// Starts a save for each kind of stay, since their blocks are reused at different times.
    pub fn issue(&mut self, request: &RequestId, mut blocks: Vec<(Stay, Move)>) {
        blocks.sort_by_key(|&(stay, _)| stay);
        for alike in blocks.chunk_by(|a, b| mem::discriminant(&a.0) == mem::discriminant(&b.0)) {
            self.last_id += 1;
            let (id, stay, ranks_left) = (self.last_id, alike[0].0, self.ranks);
            let moves: Vec<_> = alike.iter().map(|&(_, moved)| moved).collect();
            let slots = moves.iter().map(|moved| moved.slot).collect();
            let pinned = (stay == Stay::Pinned).then(|| self.pin(request, &moves));
            let request = request.clone();
            self.by_request.entry(request.clone()).or_default().push((id, stay));
            self.pending.insert(
                id,
                Pending { request: request.clone(), slots, pinned, ranks_left, written: true },
            );
            self.unsent.push(Save { id, request, moves, fleeting: stay < Stay::Whole });
        }
    }

    /// Whether a save still reads blocks that the request has.
    pub fn reads_from(&self, request: &str) -> bool {
        self.by_request.contains_key(request)
    }

    /// The step being built takes the request to token `end`.
    pub fn advanced(&mut self, request: &str, end: u32) {
        for (save, stay) in self.by_request.get_mut(request).into_iter().flatten() {
            if *stay <= Stay::UntilToken(end) {
                let freed = mem::replace(stay, Stay::Whole) != Stay::OneStep;
                self.next_barriers.push(Barrier { save: *save, freed });
            }
        }
    }

    pub fn preempted(&mut self, request: &str) {
        self.give_pins_back(request);
        let saves = self.by_request.remove(request).into_iter().flatten();
        let unpinned = saves.filter(|&(_, stay)| stay != Stay::Pinned);
        self.barriers.extend(unpinned.map(|(save, _)| Barrier { save, freed: true }));
    }

    /// The host may need every block before it runs another step, as for a reset. Only blocks that
    /// it could unmap stay pinned, since no barrier comes in time for that.
    pub fn give_pins_back(&mut self, request: &str) {
        let saves = self.by_request.get(request).filter(|_| !self.elastic);
        for (save, _) in saves.cloned().unwrap_or_default() {
            if self.unpin(save) {
                self.barriers.push(Barrier { save, freed: true });
            }
        }
    }

    /// Makes way for another save of a block, if the step being built will drop the first. That step
    /// may compute a preempted request again, and its snapshot is not offered a third time.
    pub fn forget_if_overtaken(&self, key: &Key, store: &mut Store) {
        let freed = self.barriers.iter().filter(|it| it.freed && self.zeroes_before_step);
        let mut slots = freed.filter_map(|it| self.pending.get(&it.save)).flat_map(|it| &it.slots);
        if let Some(slot) = store.slot(key).filter(|slot| slots.any(|it| it == slot)) {
            store.forget(slot);
        }
    }

    pub fn fill_step(&mut self, step: &mut Step, store: &mut Store) {
        for Barrier { save, freed } in
            mem::replace(&mut self.barriers, mem::take(&mut self.next_barriers))
        {
            let Some(pending) = self.pending.get_mut(&save) else { continue };
            step.barriers.push(save);
            if freed && self.zeroes_before_step {
                // The barrier comes too late: the ranks may be copying zeros.
                pending.written = false;
                pending.slots.iter().for_each(|&slot| store.forget(slot));
            }
        }
        step.saves = mem::take(&mut self.unsent);
    }

    /// One rank has ended a save. With the last, its blocks become hits or are dropped.
    /// Returns the new hits.
    pub fn reported(
        &mut self,
        id: SaveId,
        written: bool,
        store: &mut Store,
        meter: &Meter,
    ) -> Vec<Key> {
        let mut hits = Vec::new();
        let Some(save) = self.pending.get_mut(&id) else { return hits };
        save.written &= written;
        save.ranks_left -= 1;
        if save.ranks_left > 0 {
            return hits;
        }
        self.unpin(id);
        let Some(save) = self.pending.remove(&id) else { return hits };
        for &slot in &save.slots {
            hits.extend(store.settle(slot, save.written));
            store.unpin(slot);
        }
        if save.written {
            meter.add(metric::SAVED_BLOCKS, save.slots.len() as u64);
        } else {
            meter.add(metric::FAILED_SAVES, 1);
        }
        if let Some(saves) = self.by_request.get_mut(&save.request) {
            saves.retain(|&(other, _)| other != id);
            if saves.is_empty() {
                self.by_request.remove(&save.request);
            }
        }
        hits
    }
}
