//! Pieces of equal geometry, and the batches that they make of a token range.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::Increment;
use super::cover::{Piece, View};
use crate::layout::{BlockId, Grid};
use crate::transfer::{Axis, Batch, Ends, Location, Shape};

/// Everything about a piece but where it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Geometry {
    groups: Ends<usize>,
    grids: Ends<Grid>,
    heads: u32,
    cell_bytes: u32,
}

/// Pieces that differ only in where they start, typically one per layer. A request's blocks are
/// walked once for all of them.
#[derive(Clone, Debug)]
pub(super) struct Bundle {
    geometry: Geometry,
    /// Each with the index of its part at the source.
    bases: Vec<(u32, Ends<Location>)>,
}

/// Those of a bundle's pieces of which a read takes the same tokens.
pub(super) struct Share {
    pub tokens: Range<u32>,
    bases: Vec<Ends<Location>>,
}

/// Sorts pieces into bundles.
#[derive(Default)]
pub(super) struct Bundles {
    bundles: Vec<Bundle>,
    index: HashMap<Geometry, usize>,
}

impl Bundles {
    pub fn add(&mut self, piece: &Piece) {
        let Piece { source, target, heads, bytes } = piece;
        let grid = |view: &View| Grid::new(view.group, view.part);
        let base = |View { part, .. }: &View| Location {
            region: part.region,
            offset: part.offset
                + u64::from(heads.start - part.shard.start) * part.strides.shard
                + u64::from(bytes.start - part.cell.start),
        };
        let geometry = Geometry {
            groups: Ends {
                source: source.group_index as usize,
                target: target.group_index as usize,
            },
            grids: Ends { source: grid(source), target: grid(target) },
            heads: heads.end - heads.start,
            cell_bytes: bytes.end - bytes.start,
        };
        let index = *self.index.entry(geometry).or_insert_with(|| {
            self.bundles.push(Bundle { geometry, bases: Vec::new() });
            self.bundles.len() - 1
        });
        let bases = Ends { source: base(source), target: base(target) };
        self.bundles[index].bases.push((source.part_index, bases));
    }

    /// The bundles, each with its bases in the source's order, where neighbours can be fused.
    pub fn finish(mut self) -> Vec<Bundle> {
        for bundle in &mut self.bundles {
            bundle.bases.sort_by_key(|(_, base)| (base.source.region, base.source.offset));
        }
        self.bundles
    }
}

impl Bundle {
    /// The index of the group at each end.
    pub fn groups(&self) -> Ends<usize> {
        self.geometry.groups
    }

    /// Bytes between the source's blocks.
    pub fn source_block_stride(&self) -> u64 {
        self.geometry.grids.source.strides.block
    }

    /// The source's cell that holds `token`.
    pub fn source_cell(&self, token: u32) -> u32 {
        token / self.geometry.grids.source.tokens_per_cell
    }

    /// What `increment` takes of `tokens`. There are several shares only where layers differ.
    pub fn shares(&self, tokens: &Range<u32>, increment: &Increment) -> Vec<Share> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for (part, base) in &self.bases {
            let Range { start, end } = increment.of(*part as usize, tokens);
            if start < end {
                shares.entry((start, end)).or_default().push(*base);
            }
        }
        shares
            .into_iter()
            .map(|((start, end), bases)| Share { tokens: start..end, bases })
            .collect()
    }

    /// Copies the cells that hold the share's tokens, which both tables must have been checked to have.
    ///
    /// A page ends wherever either side's kernel block does, and pages of one length share a batch.
    pub fn batches(
        &self,
        Share { tokens, bases }: &Share,
        tables: Ends<&[BlockId]>,
    ) -> impl Iterator<Item = Batch> {
        let Ends { source, target } = self.geometry.grids;
        // The two differ only for a state, whose one cell is as long as each side's block.
        let first_source = tokens.start / source.tokens_per_cell;
        let first_target = tokens.start / target.tokens_per_cell;
        let cells = tokens.end.div_ceil(target.tokens_per_cell) - first_target;

        let mut pages = BTreeMap::<u32, Vec<Ends<u64>>>::new();
        let mut done = 0;
        while done < cells {
            let (from, source_room) = source.locate(tables.source, first_source + done);
            let (to, target_room) = target.locate(tables.target, first_target + done);
            let count = source_room.min(target_room).min(cells - done);
            pages.entry(count).or_default().push(Ends { source: from, target: to });
            done += count;
        }
        pages.into_iter().map(|(cells, pages)| Batch {
            bases: bases.clone(),
            pages,
            shape: self.shape(cells),
        })
    }

    /// A page of `cells` cells, walked in the order in which the source lies.
    fn shape(&self, cells: u32) -> Shape {
        let Geometry { grids, heads, cell_bytes, .. } = self.geometry;
        let (from, to) = (grids.source.strides, grids.target.strides);
        let axis = |count: u32, source, target| match count {
            1 => Axis::ONCE,
            _ => Axis { count: count.into(), stride: Ends { source, target } },
        };
        let mut axes = [axis(heads, from.shard, to.shard), axis(cells, from.token, to.token)];
        axes.sort_by_key(|axis| axis.stride.source);
        Shape { outer: axes[1], inner: axes[0], run_bytes: cell_bytes.into() }
    }
}
