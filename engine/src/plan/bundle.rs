//! Pieces of equal geometry, and the batches that they make of a token range.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::Increment;
use super::cover::{Piece, View};
use super::walk::{self, Comb};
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
        let Piece { source, target, .. } = *piece;
        if !piece.by_rows {
            return self.add_cells(piece);
        }
        let columns = &target.part.columns;
        for (from, to) in source.part.by_columns(columns).zip(target.part.by_columns(columns)) {
            let (source, target) = (View { part: &from, ..source }, View { part: &to, ..target });
            self.add_cells(&Piece::whole(source, target));
        }
    }

    fn add_cells(&mut self, Piece { source, target, heads, bytes, .. }: &Piece) {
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

    /// The source's cell that holds `token`, or else the next token that it has.
    pub fn source_cell(&self, token: u32) -> u32 {
        let Grid { slice, tokens_per_cell, .. } = self.geometry.grids.source;
        slice.own_before(token) / tokens_per_cell
    }

    /// Whether both ends hold one of `tokens`.
    pub fn has_any_of(&self, tokens: &Range<u32>) -> bool {
        let Ends { source, target } = self.geometry.grids;
        source.slice.shared_with(target.slice, tokens.clone()).next().is_some()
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
            .filter(|share| self.has_any_of(&share.tokens))
            .collect()
    }

    /// Copies the cells that hold the share's tokens, which both tables must have been checked to have.
    pub fn batches(
        &self,
        Share { tokens, bases }: &Share,
        tables: Ends<&[BlockId]>,
    ) -> impl Iterator<Item = Batch> {
        walk::pages(self.geometry.grids, tokens, tables).into_iter().map(|(comb, mut pages)| {
            let (shape, unrolled) = self.shape(comb);
            if unrolled.count > 1 {
                let steps = Shape { outer: unrolled, ..Shape::contiguous(0) };
                let repeats = |page: Ends<u64>| {
                    steps.offsets().map(move |step| Ends {
                        source: page.source + step.source,
                        target: page.target + step.target,
                    })
                };
                pages = pages.into_iter().flat_map(repeats).collect();
            }
            Batch { bases: bases.clone(), pages, shape }
        })
    }

    /// A page, walked in the order in which the source lies. A shape has two axes, so of three the
    /// shortest is returned apart.
    fn shape(&self, Comb { cells, stretches, step }: Comb) -> (Shape, Axis) {
        let Geometry { grids, heads, cell_bytes, .. } = self.geometry;
        let (from, to) = (grids.source.strides, grids.target.strides);
        let axis = |count: u32, source, target| match count {
            1 => Axis::ONCE,
            _ => Axis { count: count.into(), stride: Ends { source, target } },
        };
        let mut axes = [
            axis(stretches, u64::from(step[0]) * from.token, u64::from(step[1]) * to.token),
            axis(heads, from.shard, to.shard),
            axis(cells, from.token, to.token),
        ];
        let mut run_bytes = u64::from(cell_bytes);
        let run = Ends { source: run_bytes, target: run_bytes };
        if let Some(dense) = axes.iter_mut().find(|axis| axis.stride == run) {
            run_bytes *= std::mem::replace(dense, Axis::ONCE).count;
        }
        axes.sort_by_key(|axis| axis.count);
        axes[1..].sort_by_key(|axis| axis.stride.source);
        (Shape { outer: axes[2], inner: axes[1], run_bytes }, axes[0])
    }
}
