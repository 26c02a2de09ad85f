//! Whole blocks to and from dense slots.

use super::Increment;
use super::bundle::Bundles;
use super::cover::{Piece, View};
use super::fuse::fuse;
use crate::error::Error;
use crate::layout::{BlockId, Group, Layout, repeated};
use crate::transfer::{Batch, Ends, Run, Transfer};

/// Copies whole blocks of one group to and from slots that hold their payload and no padding.
///
/// Slots lie in one region, which is region 0 at their end of a transfer. The order of the bytes
/// in a slot follows the layout, and [`slots`](Self::slots) states it.
#[derive(Clone, Debug)]
pub struct Packing {
    group: Group,
    /// From block 0 to a slot at offset 0, each batch with the bytes between its blocks.
    first_block: Vec<(Batch, u64)>,
    slot_bytes: u64,
}

impl Packing {
    /// The packing of the group at index `group`.
    ///
    /// # Errors
    /// The layout is malformed, or has no such group.
    pub fn new(layout: &Layout, group: usize) -> Result<Self, Error> {
        layout.check_form().map_err(Error::config)?;
        layout.groups.get(group).map(Self::of_checked).ok_or_else(|| {
            Error::invalid(format!("there is no group {group} among {}", layout.groups.len()))
        })
    }

    pub(super) fn of_checked(group: &Group) -> Self {
        let ((dense, slot_bytes), mut bundles) = (group.dense(), Bundles::default());
        for (part, packed) in group.parts.iter().zip(&dense.parts) {
            let source = View { rank: 0, group_index: 0, part_index: 0, group, part };
            bundles.add(&Piece::whole(source, View { group: &dense, part: packed, ..source }));
        }
        let mut first_block = Vec::new();
        for bundle in bundles.finish() {
            let mut batches = Vec::new();
            for share in bundle.shares(&(0..group.tokens_per_block), &Increment::default()) {
                bundle
                    .batches(&share, Ends { source: &[0], target: &[0] })
                    .for_each(|batch| fuse(batch, &mut batches));
            }
            first_block.extend(batches.into_iter().map(|it| (it, bundle.source_block_stride())));
        }
        Self { group: dense, first_block, slot_bytes }
    }

    /// The group as it lies in slots that follow each other from byte 0 on.
    pub fn slots(&self) -> &Group {
        &self.group
    }

    /// Payload bytes in one block; 0 if the group has no parts on this rank.
    pub fn slot_bytes(&self) -> u64 {
        self.slot_bytes
    }

    /// Copies each block from the cache to the slot at the byte offset paired with it.
    ///
    /// # Errors
    /// A block is null or outside the pool, or two slots overlap.
    pub fn store(&self, pairs: &[(BlockId, u64)]) -> Result<Transfer, Error> {
        self.check(pairs)?;
        let mut slots: Vec<_> = pairs.iter().map(|&(_, slot)| slot).collect();
        slots.sort_unstable();
        if let Some([a, b]) = slots.windows(2).find(|pair| pair[1] - pair[0] < self.slot_bytes) {
            let bytes = self.slot_bytes;
            return Err(Error::invalid(format!("slots of {bytes} bytes at {a} and {b} overlap")));
        }
        Ok(self.blocks_to_slots(pairs))
    }

    /// Fills each block of the cache from the slot at the byte offset paired with it.
    ///
    /// # Errors
    /// A block is null, outside the pool or named twice.
    pub fn load(&self, pairs: &[(BlockId, u64)]) -> Result<Transfer, Error> {
        self.check(pairs)?;
        if let Some(block) = repeated(pairs.iter().map(|&(block, _)| block)) {
            return Err(Error::invalid(format!("block {block} would be loaded twice")));
        }
        let mut transfer = self.blocks_to_slots(pairs);
        transfer.batches.iter_mut().for_each(reverse);
        Ok(transfer)
    }

    fn check(&self, pairs: &[(BlockId, u64)]) -> Result<(), Error> {
        let pool = self.group.blocks;
        for &(block, slot) in pairs.iter().filter(|_| self.slot_bytes > 0) {
            if self.group.is_null(block) {
                return Err(Error::invalid(format!("block {block} is the null block")));
            } else if block >= pool {
                return Err(Error::invalid(format!("block {block} is outside the pool of {pool}")));
            } else if slot.saturating_add(self.slot_bytes) > i64::MAX as u64 {
                return Err(Error::invalid(format!("a slot at {slot} is beyond any memory")));
            }
        }
        Ok(())
    }

    /// The runs of block 0, each with the bytes from there to the same run of the next block.
    pub(super) fn runs(&self) -> impl Iterator<Item = (Run, u64)> {
        self.first_block.iter().flat_map(|(batch, stride)| batch.runs().map(|run| (run, *stride)))
    }

    fn blocks_to_slots(&self, pairs: &[(BlockId, u64)]) -> Transfer {
        let mut batches = Vec::new();
        for (batch, block_stride) in &self.first_block {
            let pages_of = |&(block, slot): &(BlockId, u64)| {
                batch.pages.iter().map(move |page| Ends {
                    source: page.source + u64::from(block) * block_stride,
                    target: page.target + slot,
                })
            };
            let pages = pairs.iter().flat_map(pages_of).collect();
            fuse(Batch { bases: batch.bases.clone(), pages, shape: batch.shape }, &mut batches);
        }
        Transfer { batches }
    }
}

fn reverse(batch: &mut Batch) {
    fn swap<T>(ends: &mut Ends<T>) {
        std::mem::swap(&mut ends.source, &mut ends.target);
    }
    batch.bases.iter_mut().for_each(swap);
    batch.pages.iter_mut().for_each(swap);
    swap(&mut batch.shape.outer.stride);
    swap(&mut batch.shape.inner.stride);
}
