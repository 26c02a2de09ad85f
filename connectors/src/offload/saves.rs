//! Saves that some rank has not reported yet, and the steps that must wait for them.

use std::collections::HashMap;
use std::mem;

use super::blocks::Key;
use super::slabs::Slot;
use super::step::{Move, Save, SaveId, Step};
use super::store::Store;
use crate::stats::{Meter, metric};
use crate::{Instance, RequestId};

/// How long a request that is not preempted leaves a block as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stay {
    /// A state, which the next step's forward pass may move on.
    OneStep,
    /// Part of a window, which the host may free once this many tokens are computed.
    UntilToken(u32),
    /// Until the request's blocks are freed, which waits for its completion.
    Whole,
}

struct Pending {
    request: RequestId,
    slots: Vec<Slot>,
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
    zeroes_before_step: bool,
    last_id: SaveId,
    pending: HashMap<SaveId, Pending>,
    /// The pending saves out of blocks that each request still has.
    by_request: HashMap<RequestId, Vec<(SaveId, Stay)>>,
    unsent: Vec<Save>,
    barriers: Vec<Barrier>,
    /// For the step after the one being built.
    next_barriers: Vec<Barrier>,
}

impl Saves {
    pub fn new(instance: &Instance) -> Self {
        let Instance { ranks, zeroes_before_step, .. } = *instance;
        Self { ranks, zeroes_before_step, ..Self::default() }
    }

    /// Starts a save for each kind of stay, since their blocks are reused at different times.
    pub fn issue(&mut self, request: &RequestId, mut blocks: Vec<(Stay, Move)>) {
        blocks.sort_by_key(|&(stay, _)| stay);
        for alike in blocks.chunk_by(|a, b| mem::discriminant(&a.0) == mem::discriminant(&b.0)) {
            self.last_id += 1;
            let (id, stay, ranks_left) = (self.last_id, alike[0].0, self.ranks);
            let moves: Vec<_> = alike.iter().map(|&(_, moved)| moved).collect();
            let slots = moves.iter().map(|moved| moved.slot).collect();
            let request = request.clone();
            self.by_request.entry(request.clone()).or_default().push((id, stay));
            self.pending
                .insert(id, Pending { request: request.clone(), slots, ranks_left, written: true });
            self.unsent.push(Save { id, request, moves, fleeting: stay != Stay::Whole });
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
        let saves = self.by_request.remove(request).into_iter().flatten();
        self.barriers.extend(saves.map(|(save, _)| Barrier { save, freed: true }));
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
        let Some(mut save) = self.pending.remove(&id) else { return hits };
        save.written &= written;
        save.ranks_left -= 1;
        if save.ranks_left > 0 {
            self.pending.insert(id, save);
            return hits;
        }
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
