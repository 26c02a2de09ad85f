//! The bytes that an offer lets a peer read.
//!
//! All blocks of a group lie alike, so this keeps where block 0 lies and which blocks are held, and
//! works out from an address which block it belongs to.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::Packing;
use super::block_set::{BlockSet, joined};
use crate::layout::{BlockId, Group, Layout};
use crate::transfer::{Axis, Location, Run, Shape, Transfer};

/// The payload of the blocks that hold an offer's tokens, to check peers' reads against.
#[derive(Debug)]
pub struct HeldBytes {
    /// For each group.
    blocks: Vec<BlockSet>,
    map: Arc<PayloadMap>,
    bytes: u64,
}

/// Where a cache's payload lies, which is the same for every offer.
#[derive(Debug, Default)]
pub(crate) struct PayloadMap {
    /// For each region, sorted by their start.
    arrays: Vec<Vec<Array>>,
    /// For each group.
    block_bytes: Vec<u64>,
}

/// Payload that repeats for each block of a group, such as one layer's.
#[derive(Debug)]
struct Array {
    group: usize,
    start: u64,
    stride: u64,
    /// That of block 0, from `start`: sorted, with a gap between any two.
    payload: Vec<Range<u64>>,
    /// Neither this array nor an earlier one of its region has a byte from here on.
    reach: u64,
}

impl PayloadMap {
    /// The layout has passed [`Layout::check`].
    pub fn new(layout: &Layout) -> Arc<Self> {
        let mut map = Self::default();
        layout.groups.iter().for_each(|group| map.add(group));
        for arrays in &mut map.arrays {
            arrays.sort_by_key(|array| array.start);
            let mut reach = 0;
            for array in arrays {
                reach = array.reach.max(reach);
                array.reach = reach;
            }
        }
        Arc::new(map)
    }

    fn add(&mut self, group: &Group) {
        let packing = Packing::of_checked(group);
        let mut payloads = BTreeMap::<_, Vec<_>>::new();
        for (Run { source: Location { region, offset }, bytes, .. }, stride) in packing.runs() {
            // A pool of one block has no stride.
            let stride = if stride == 0 { u64::MAX } else { stride };
            payloads.entry((region as usize, stride)).or_default().push(offset..offset + bytes);
        }
        for ((region, stride), payload) in payloads {
            self.arrays.resize_with(self.arrays.len().max(region + 1), Vec::new);
            let mut rest = &joined(payload)[..];
            while let Some(&Range { start, .. }) = rest.first() {
                let (own, later) =
                    rest.split_at(rest.partition_point(|it| it.start - start < stride));
                self.arrays[region].push(Array {
                    group: self.block_bytes.len(),
                    start,
                    stride,
                    payload: own.iter().map(|it| it.start - start..it.end - start).collect(),
                    reach: start.saturating_add(stride.saturating_mul(group.blocks.into())),
                });
                rest = later;
            }
        }
        self.block_bytes.push(packing.slot_bytes());
    }
}

impl HeldBytes {
    /// What an offer of `tokens` tokens in the tables `blocks` holds of a cache whose layout has
    /// passed [`Layout::check`]. A table that is too short or leaves the pool holds nothing.
    pub fn new(layout: &Layout, tokens: u32, blocks: &[Vec<BlockId>]) -> Self {
        Self::mapped(PayloadMap::new(layout), layout, tokens, blocks)
    }

    pub(crate) fn mapped(
        map: Arc<PayloadMap>,
        layout: &Layout,
        tokens: u32,
        tables: &[Vec<BlockId>],
    ) -> Self {
        let (mut blocks, mut bytes) = (Vec::new(), 0_u64);
        for (index, (group, block_bytes)) in layout.groups.iter().zip(&map.block_bytes).enumerate()
        {
            let table = tables.get(index).map_or(&[][..], Vec::as_slice);
            let entries = group.entries(table, &group.kept(tokens)).unwrap_or_default();
            let real = entries.iter().copied().filter(|&block| !group.is_null(block));
            bytes = bytes.saturating_add(block_bytes.saturating_mul(real.clone().count() as u64));
            blocks.push(BlockSet::new(real));
        }
        Self { blocks, map, bytes }
    }

    /// Checks that `transfer` reads held bytes only, and no more of them than there are. It must
    /// have passed [`Transfer::check_source`].
    ///
    /// # Errors
    /// Names the first bytes that are not held.
    pub fn check(&self, transfer: &Transfer) -> Result<(), String> {
        // With no empty runs, bounding the bytes bounds the work, here and in whoever serves them.
        if transfer.batches.iter().any(|batch| batch.shape.bytes() == 0) {
            return Err("the read has a page of no bytes".into());
        }
        let (asked, held) = (transfer.bytes(), self.bytes);
        if asked > held {
            return Err(format!("the read is of {asked} bytes, but the offer holds {held}"));
        }
        for batch in &transfer.batches {
            batch.page_starts().try_for_each(|page| self.check_page(page.source, batch.shape))?;
        }
        Ok(())
    }

    /// Nearly every page lies in one stretch, gaps and all. Any other is taken apart, axis by axis.
    fn check_page(&self, start: Location, shape: Shape) -> Result<(), String> {
        let Location { region, offset } = start;
        let end = offset.saturating_add(shape.extent().source);
        // Following the gaps too could take a step for each held block, at every page.
        let mut held = self.stretch_end(region, offset, shape.bytes());
        if held.is_some_and(|held| end <= held) {
            return Ok(());
        }
        let (axis, rest) = match shape {
            Shape { outer, .. } if outer.count > 1 => (outer, Shape { outer: Axis::ONCE, ..shape }),
            Shape { inner, .. } if inner.count > 1 => (inner, Shape { inner: Axis::ONCE, ..shape }),
            _ => {
                while let Some(next) = held.filter(|&next| next < end) {
                    held = self.stretch_end(region, next, end - next);
                }
                let refusal =
                    || format!("bytes {offset}..{end} of region {region} are not offered");
                return held.map(drop).ok_or_else(refusal);
            }
        };
        (0..axis.count).try_for_each(|index| {
            self.check_page(Location { region, offset: offset + index * axis.stride.source }, rest)
        })
    }

    /// Where a stretch of held bytes that starts at `offset` ends. Held bytes may follow it.
    fn stretch_end(&self, region: u32, offset: u64, enough_bytes: u64) -> Option<u64> {
        let arrays = self.map.arrays.get(region as usize)?;
        let earlier = arrays[..arrays.partition_point(|array| array.start <= offset)].iter().rev();
        earlier
            .take_while(|array| offset < array.reach)
            .find_map(|array| array.stretch_end(&self.blocks[array.group], offset, enough_bytes))
    }
}

impl Array {
    fn stretch_end(&self, held: &BlockSet, offset: u64, enough_bytes: u64) -> Option<u64> {
        let Self { start, stride, ref payload, .. } = *self;
        let (block, within) = ((offset - start) / stride, (offset - start) % stride);
        let range = payload[..payload.partition_point(|range| range.start <= within)].last();
        let range = range.filter(|range| within < range.end)?;
        // Blocks with nothing between them continue each other.
        let continues = *range == (0..stride) && enough_bytes > stride - within;
        let enough = if continues { (enough_bytes / stride).saturating_add(2) } else { 1 };
        let further = held.streak(block, enough).min(enough).checked_sub(1)?;
        Some(offset - within + further * stride + range.end)
    }
}
