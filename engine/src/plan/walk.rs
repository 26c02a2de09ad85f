//! Walks a token range through two block tables, and lists the pages that both ends hold.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use num_integer::Integer;

use crate::layout::{BlockId, Grid, Slice};
use crate::transfer::Ends;

/// The cells of one page: evenly spaced stretches of neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Comb {
    pub cells: u32,
    pub stretches: u32,
    /// Cells from one stretch to the next, at the source and at the target.
    pub step: [u32; 2],
}

impl Comb {
    fn single(cells: u32) -> Self {
        Self { cells, stretches: 1, step: [0; 2] }
    }
}

/// Where pages start, by what they hold.
pub(super) type Pages = BTreeMap<Comb, Vec<Ends<u64>>>;

/// The cells that hold `tokens`, which both tables must have been checked to have. A page ends
/// wherever either side's kernel block does.
pub(super) fn pages(grids: Ends<Grid>, tokens: &Range<u32>, tables: Ends<&[BlockId]>) -> Pages {
    if grids.source.slice == grids.target.slice {
        in_step(grids, &grids.source.slice.own(tokens), tables)
    } else {
        regrouped(grids, tokens, tables)
    }
}

/// Both ends keep the same tokens, so they number them alike.
fn in_step(grids: Ends<Grid>, own: &Range<u32>, tables: Ends<&[BlockId]>) -> Pages {
    let Ends { source, target } = grids;
    // The two differ only for a state, whose one cell is as long as each side's block.
    let first_source = own.start / source.tokens_per_cell;
    let first_target = own.start / target.tokens_per_cell;
    let cells = own.end.div_ceil(target.tokens_per_cell) - first_target;

    let (mut pages, mut done) = (Pages::new(), 0);
    while done < cells {
        let (from, source_room) = source.locate(tables.source, first_source + done);
        let (to, target_room) = target.locate(tables.target, first_target + done);
        let count = source_room.min(target_room).min(cells - done);
        pages.entry(Comb::single(count)).or_default().push(Ends { source: from, target: to });
        done += count;
    }
    pages
}

/// Each end keeps other tokens. Positions are counted in cells here, and no cell has two owners.
fn regrouped(grids: Ends<Grid>, tokens: &Range<u32>, tables: Ends<&[BlockId]>) -> Pages {
    let size = grids.target.tokens_per_cell;
    let slices = [grids.source, grids.target]
        .map(|grid| grid.slice.in_cells_of(size).expect("the cover has checked it"));
    let period = slices[0].period().lcm(&slices[1].period());
    let mut rest = tokens.start / size..tokens.end.div_ceil(size);

    // Blocks repeat a few patterns, so the work follows blocks even where ranks alternate by token.
    let (mut pages, mut patterns) = (Pages::new(), HashMap::new());
    while let Some(Range { start, .. }) = slices[0].shared_with(slices[1], rest.clone()).next() {
        let own = slices.map(|slice| slice.own_before(start));
        let (from, source_room) = grids.source.locate(tables.source, own[0]);
        let (to, target_room) = grids.target.locate(tables.target, own[1]);
        let page_end = |end: usize, room| slices[end].position(own[end].saturating_add(room));
        let end = page_end(0, source_room).min(page_end(1, target_room)).min(rest.end);

        let pattern = patterns.entry((u64::from(start) % period, end - start));
        for (first, comb) in pattern.or_insert_with(|| combs(slices, start..end)) {
            pages.entry(*comb).or_default().push(Ends {
                source: from + u64::from(first[0]) * grids.source.strides.token,
                target: to + u64::from(first[1]) * grids.target.strides.token,
            });
        }
        rest.start = end;
    }
    pages
}

/// What both slices have of `positions`. Each comb comes with the cells that precede it at each end.
fn combs(slices: [Slice; 2], positions: Range<u32>) -> Vec<([u32; 2], Comb)> {
    let mut combs = Vec::<([u32; 2], Comb)>::new();
    for stretch in slices[0].shared_with(slices[1], positions.clone()) {
        let at = slices.map(|slice| slice.own(&(positions.start..stretch.start)).len() as u32);
        let cells = stretch.len() as u32;
        if let Some((first, comb)) = combs.last_mut().filter(|(_, comb)| comb.cells == cells) {
            let distance = [at[0] - first[0], at[1] - first[1]];
            if comb.stretches == 1 {
                comb.step = distance;
            }
            if distance == comb.step.map(|step| step.saturating_mul(comb.stretches)) {
                comb.stretches += 1;
                continue;
            }
        }
        combs.push((at, Comb::single(cells)));
    }
    combs
}
