//! How a rank's host memory is cut into slots.

use std::collections::BTreeSet;
use std::ops::Range;

use kvferry_engine::layout::BlockId;
use serde::{Deserialize, Serialize};

/// A rank's share counts up to here, so that it fits the address space.
pub(super) const MAX_BUDGET_BYTES: u64 = 1 << 42;
/// Emptying a larger slab for another group would evict too much at once.
const MAX_SLAB_BYTES: u64 = 64 << 20;
/// Groups take memory from each other in whole slabs, so a small budget is cut finer.
const MIN_SLABS: u64 = 64;
/// No slot has this number.
pub(super) const NULL_BLOCK: BlockId = BlockId::MAX;

/// The offset at which a stored block lies, on every rank. It is a multiple of its group's stride,
/// so to an engine the whole memory is an ordinary cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Slot(pub u64);

/// Slots of one group, handed out in order and then as they come back.
#[derive(Default)]
struct Slab {
    used: u64,
    returned: Vec<Slot>,
}

#[derive(Default)]
pub(super) struct Slabs {
    block_bytes: Vec<u64>,
    strides: Vec<u64>,
    slab_bytes: u64,
    max_slabs: u64,
    slabs: Vec<Slab>,
    empty: Vec<u64>,
    /// For each group, its slabs that have room.
    open: Vec<BTreeSet<u64>>,
    stored_bytes: u64,
}

impl Slabs {
    /// Cuts `budget_bytes` for groups whose blocks take `block_bytes`.
    pub fn new(budget_bytes: u64, block_bytes: &[u64]) -> Self {
        let block_bytes: Vec<_> = block_bytes.iter().map(|&bytes| bytes.max(1)).collect();
        let largest = block_bytes.iter().copied().max().unwrap_or(1);
        let slab_bytes =
            ((budget_bytes / MIN_SLABS).min(MAX_SLAB_BYTES) / largest).max(1) * largest;
        // Every slot needs a block id, and every slab a slot wherever it starts.
        let stride = |&bytes: &u64| match bytes.max(budget_bytes.div_ceil(NULL_BLOCK.into())) {
            stride if stride > slab_bytes / 2 => slab_bytes,
            stride => stride,
        };
        Self {
            strides: block_bytes.iter().map(stride).collect(),
            open: vec![BTreeSet::new(); block_bytes.len()],
            max_slabs: budget_bytes / slab_bytes,
            block_bytes,
            slab_bytes,
            ..Self::default()
        }
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.max_slabs * self.slab_bytes
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    /// The bytes between each group's slots.
    pub fn strides(&self) -> &[u64] {
        &self.strides
    }

    pub fn take(&mut self, group: usize) -> Option<Slot> {
        let index = self.open[group].first().copied().or_else(|| self.take_slab())?;
        let (blocks, stride) = (self.blocks_in(index, group), self.strides[group]);
        let slab = &mut self.slabs[index as usize];
        let slot = slab.returned.pop().unwrap_or(Slot((blocks.start + slab.used) * stride));
        slab.used += 1;
        if blocks.start + slab.used < blocks.end {
            self.open[group].insert(index);
        } else {
            self.open[group].remove(&index);
        }
        self.stored_bytes += self.block_bytes[group];
        Some(slot)
    }

    pub fn put(&mut self, group: usize, slot: Slot) {
        self.stored_bytes -= self.block_bytes[group];
        let index = slot.0 / self.slab_bytes;
        let slab = &mut self.slabs[index as usize];
        slab.used -= 1;
        if slab.used > 0 {
            slab.returned.push(slot);
            self.open[group].insert(index);
        } else {
            *slab = Slab::default();
            self.open[group].remove(&index);
            self.empty.push(index);
        }
    }

    fn blocks_in(&self, slab: u64, group: usize) -> Range<u64> {
        let (start, stride) = (slab * self.slab_bytes, self.strides[group]);
        start.div_ceil(stride)..(start + self.slab_bytes) / stride
    }

    fn take_slab(&mut self) -> Option<u64> {
        self.empty.pop().or_else(|| {
            let next = self.slabs.len() as u64;
            (next < self.max_slabs).then(|| {
                self.slabs.push(Slab::default());
                next
            })
        })
    }
}
