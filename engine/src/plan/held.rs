//! The bytes that an offer lets a peer read.

use std::ops::Range;
use std::sync::OnceLock;

use super::Packing;
use crate::layout::{BlockId, Layout};
use crate::transfer::{Axis, Location, Run, Shape, Transfer};

/// The payload of the blocks that hold an offer's tokens, to check peers' reads against.
#[derive(Debug)]
pub struct HeldBytes {
    /// Reads every held block. Its targets mean nothing.
    blocks: Transfer,
    /// Per region: sorted, with a gap between any two. One-sided transports never need them.
    ranges: OnceLock<Vec<Vec<Range<u64>>>>,
}

impl HeldBytes {
    /// What an offer of `tokens` tokens in the tables `blocks` holds of a cache whose layout has
    /// passed [`Layout::check`]. A table that is too short or leaves the pool holds nothing.
    pub fn new(layout: &Layout, tokens: u32, blocks: &[Vec<BlockId>]) -> Self {
        let mut batches = Vec::new();
        for (group, table) in layout.groups.iter().zip(blocks) {
            let entries = group.entries(table, &group.kept(tokens)).unwrap_or_default();
            let real = entries.iter().filter(|&&block| !group.is_null(block));
            let mut pairs: Vec<_> = real.map(|&block| (block, 0)).collect();
            pairs.sort_unstable();
            batches.extend(Packing::of_checked(group).blocks_to_slots(&pairs).batches);
        }
        Self { blocks: Transfer { batches }, ranges: OnceLock::new() }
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
        let (asked, held) = (transfer.bytes(), self.blocks.bytes());
        if asked > held {
            return Err(format!("the read is of {asked} bytes, but the offer holds {held}"));
        }
        for batch in &transfer.batches {
            batch.page_starts().try_for_each(|page| self.check_page(page.source, batch.shape))?;
        }
        Ok(())
    }

    /// Nearly every page lies in one range, gaps and all. Any other is taken apart, axis by axis.
    fn check_page(&self, start: Location, shape: Shape) -> Result<(), String> {
        let Location { region, offset } = start;
        let end = offset.saturating_add(shape.extent().source);
        if self.holds(region, offset..end) {
            return Ok(());
        }
        let (axis, rest) = match shape {
            Shape { outer, .. } if outer.count > 1 => (outer, Shape { outer: Axis::ONCE, ..shape }),
            Shape { inner, .. } if inner.count > 1 => (inner, Shape { inner: Axis::ONCE, ..shape }),
            _ => return Err(format!("bytes {offset}..{end} of region {region} are not offered")),
        };
        (0..axis.count).try_for_each(|index| {
            self.check_page(Location { region, offset: offset + index * axis.stride.source }, rest)
        })
    }

    fn holds(&self, region: u32, bytes: Range<u64>) -> bool {
        let regions = self.ranges.get_or_init(|| source_ranges(&self.blocks));
        let ranges = regions.get(region as usize).map_or(&[][..], Vec::as_slice);
        let next = ranges.partition_point(|range| range.start <= bytes.start);
        ranges[..next].last().is_some_and(|range| bytes.end <= range.end)
    }
}

fn source_ranges(transfer: &Transfer) -> Vec<Vec<Range<u64>>> {
    let mut regions = Vec::<Vec<Range<u64>>>::new();
    transfer.runs().for_each(|Run { source: Location { region, offset }, bytes, .. }| {
        regions.resize_with(regions.len().max(region as usize + 1), Vec::new);
        regions[region as usize].push(offset..offset + bytes);
    });
    for ranges in &mut regions {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
    }
    regions
}
