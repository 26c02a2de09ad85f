//! The blocks of growing offers, which the host must keep even if their requests lose them.

use std::collections::HashMap;
use std::mem;

use kvferry_engine::HoldId;
use kvferry_engine::layout::BlockId;

use crate::{PinChange, RequestId};

#[derive(Default)]
pub(super) struct Pins {
    /// Whether the host has ever asked for them. One that does not cannot stream.
    are_kept: bool,
    held: HashMap<HoldId, Vec<Vec<BlockId>>>,
    block_count: Option<u64>,
    changes: Vec<PinChange>,
}

impl Pins {
    pub fn are_kept(&self) -> bool {
        self.are_kept
    }

    /// Pins what `tables` have beyond those that `hold` had before.
    pub fn extend(&mut self, request: &RequestId, hold: HoldId, tables: &[Vec<BlockId>]) {
        let held = self.held.entry(hold).or_insert_with(|| vec![Vec::new(); tables.len()]);
        let grow = |(held, table): (&mut Vec<BlockId>, &Vec<BlockId>)| {
            let new = table.get(held.len()..).unwrap_or_default().to_vec();
            held.extend(&new);
            new
        };
        let blocks: Vec<_> = held.iter_mut().zip(tables).map(grow).collect();
        *self.block_count.get_or_insert(0) += count(&blocks);
        self.changes.push(PinChange::Pin { request: request.clone(), blocks });
    }

    pub fn released(&mut self, request: &RequestId, hold: HoldId) {
        if let Some(blocks) = self.held.remove(&hold) {
            *self.block_count.get_or_insert(0) -= count(&blocks);
            self.changes.push(PinChange::Unpin { request: request.clone(), blocks });
        }
    }

    pub fn take_changes(&mut self) -> Vec<PinChange> {
        self.are_kept = true;
        mem::take(&mut self.changes)
    }

    /// `None` until there has been a pin, so that an instance that never streams has no such gauge.
    pub fn block_count(&self) -> Option<u64> {
        self.block_count
    }
}

fn count(tables: &[Vec<BlockId>]) -> u64 {
    tables.iter().map(|table| table.len() as u64).sum()
}
