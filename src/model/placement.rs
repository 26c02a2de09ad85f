//! Puts one rank's pages into regions. Groups overlay one another: a block belongs to one group at
//! a time, and takes the room that the largest needs.

use std::cmp::Reverse;

use super::AxisOrder;
use super::page::Page;
use crate::layout::Part;

/// Where every page of a rank lies.
pub(super) struct Placement {
    /// For each group.
    pub parts: Vec<Vec<Part>>,
    /// For each region, the bytes that a block takes in it.
    pub block_bytes: Vec<u64>,
}

/// Places the pages of each group in a pool of `blocks`. Strides saturate if the pool is absurd.
pub(super) fn place(mut groups: Vec<Vec<Page>>, order: AxisOrder, blocks: u32) -> Placement {
    // Pages of like size then share a region.
    groups.iter_mut().for_each(|pages| pages.sort_by_key(|page| Reverse(page.bytes())));
    let block_bytes = block_bytes(&groups, order);

    let mut regions_taken = 0;
    let place_group = |pages: Vec<Page>| {
        let head_slab = head_slab_bytes(&pages);
        let (mut parts, mut offset) = (Vec::new(), 0);
        for (nth, page) in pages.into_iter().enumerate() {
            let (region, block, head, room) = match order {
                AxisOrder::Lbhn | AxisOrder::Lbnh => (nth, block_bytes[nth], None, 0),
                AxisOrder::Blhn | AxisOrder::Blnh => (0, block_bytes[0], None, page.bytes()),
                AxisOrder::Bhln => (0, block_bytes[0], Some(head_slab), page.head_bytes),
                AxisOrder::Lhbn => {
                    let head = page.head_bytes.saturating_mul(blocks.into());
                    (regions_taken, page.head_bytes, Some(head), 0)
                }
            };
            for mut part in page.parts {
                (part.region, part.offset) = (region as u32, offset + part.offset);
                part.strides.block = block;
                if let Some(head) = head.filter(|_| page.heads > 1) {
                    part.strides.shard = head;
                }
                parts.push(part);
            }
            offset += room;
            regions_taken += 1;
        }
        parts
    };
    Placement { parts: groups.into_iter().map(place_group).collect(), block_bytes }
}

fn block_bytes(groups: &[Vec<Page>], order: AxisOrder) -> Vec<u64> {
    let largest =
        |size: &dyn Fn(&[Page]) -> u64| groups.iter().map(|pages| size(pages)).max().unwrap_or(0);
    match order {
        AxisOrder::Lbhn | AxisOrder::Lbnh => (0..largest(&|pages| pages.len() as u64) as usize)
            .map(|nth| largest(&|pages| pages.get(nth).map_or(0, Page::bytes)))
            .collect(),
        AxisOrder::Blhn | AxisOrder::Blnh => {
            vec![largest(&|pages| pages.iter().map(Page::bytes).sum())]
        }
        AxisOrder::Bhln => vec![largest(&|pages| {
            let heads = pages.iter().map(|page| page.heads).max().unwrap_or(0);
            heads.saturating_mul(head_slab_bytes(pages))
        })],
        // A block is not one stretch of memory here, so groups of unlike heads cannot share it.
        AxisOrder::Lhbn => groups.iter().flatten().map(Page::bytes).collect(),
    }
}

/// Bytes that one head takes in one block, over all layers.
fn head_slab_bytes(pages: &[Page]) -> u64 {
    pages.iter().map(|page| page.head_bytes).sum()
}
