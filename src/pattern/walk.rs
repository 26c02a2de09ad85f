//! Finds a request's cells in memory, from the layout's definition alone.

use std::ops::Range;

use super::PatternError;
use crate::Error;
use crate::layout::{BlockId, Group, GroupKind, Part, Slice, Wanted};
use crate::memory::{Cache, Region};

/// A stretch ends once it is this long, so that its buffers stay in the processor's cache.
const STRETCH_BYTES: usize = 128 << 10;

/// How much of a window group to visit.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// All that has a block.
    Held,
    /// The window alone.
    Pulled,
}

#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub head: u32,
    pub token: u32,
    pub block: BlockId,
}

/// Cells of one part that follow one another in memory.
pub(super) struct Stretch<'a> {
    pub part: &'a Part,
    pub region: &'a Region,
    pub offset: u64,
    pub cells: Vec<Cell>,
}

impl Stretch<'_> {
    pub fn bytes(&self) -> usize {
        self.cells.len() * self.part.cell.len as usize
    }
}

/// Visits the cells of `request`, and returns how many bytes they have.
pub(super) fn walk(
    cache: &Cache,
    request: &[Wanted],
    reach: Reach,
    mut visit: impl FnMut(&Stretch) -> Result<(), PatternError>,
) -> Result<u64, PatternError> {
    let groups = &cache.layout().groups;
    if request.len() != groups.len() {
        let (tables, groups) = (request.len(), groups.len());
        return Err(Error::invalid(format!("{tables} block tables for {groups} groups")).into());
    }
    let mut bytes = 0;
    let mut flush = |stretch: &mut Stretch| -> Result<(), PatternError> {
        if !stretch.cells.is_empty() {
            visit(stretch)?;
            bytes += stretch.bytes() as u64;
            stretch.cells.clear();
        }
        Ok(())
    };
    for (group, wanted) in groups.iter().zip(request) {
        let blocks = blocks(group, wanted, reach)?;
        for part in &group.parts {
            let region = &cache.regions()[part.region as usize];
            let mut stretch = Stretch { part, region, offset: 0, cells: Vec::new() };
            for (block, tokens) in &blocks {
                cells(group, part, *block, tokens, |offset, cell| {
                    let len = stretch.bytes();
                    if offset != stretch.offset + len as u64 || len >= STRETCH_BYTES {
                        flush(&mut stretch)?;
                        stretch.offset = offset;
                    }
                    stretch.cells.push(cell);
                    Ok(())
                })?;
            }
            flush(&mut stretch)?;
        }
    }
    Ok(bytes)
}

/// The blocks to visit, each with those of the request's tokens that it holds.
fn blocks(
    group: &Group,
    wanted: &Wanted,
    reach: Reach,
) -> Result<Vec<(BlockId, Range<u32>)>, Error> {
    let Range { start, end } = wanted.tokens;
    if start >= end {
        return Ok(Vec::new());
    }
    let start = match (group.kind, reach) {
        (GroupKind::State, _) => end - 1,
        (GroupKind::Window { tokens }, Reach::Pulled) => start.max(end.saturating_sub(tokens)),
        _ => start,
    };
    let size = group.tokens_per_block;
    let mut blocks = Vec::new();
    for position in start / size..end.div_ceil(size) {
        let first = position * size;
        let &block = wanted.blocks.get(position as usize).ok_or_else(|| {
            let listed = wanted.blocks.len();
            Error::invalid(format!("a table of {listed} blocks does not reach token {first}"))
        })?;
        if Some(block) == group.null_block {
            continue;
        }
        if block >= group.blocks {
            return Err(Error::invalid(format!("no block {block} in a pool of {}", group.blocks)));
        }
        blocks.push((block, start.max(first)..end.min(first.saturating_add(size))));
    }
    Ok(blocks)
}

/// Gives `each` the offset of every cell of `part` that has some of `tokens`, all in `block`.
fn cells(
    group: &Group,
    part: &Part,
    block: BlockId,
    tokens: &Range<u32>,
    mut each: impl FnMut(u64, Cell) -> Result<(), PatternError>,
) -> Result<(), PatternError> {
    let strides = part.strides;
    let mut at = |offset: u64, head: u32, token| {
        let offset = part.offset + u64::from(block) * strides.block + offset;
        let cell = Cell { head: part.shard.start + head, token, block };
        each(offset + u64::from(head) * strides.shard, cell)
    };
    let heads = 0..part.shard.len;
    if group.kind == GroupKind::State {
        return heads.into_iter().try_for_each(|head| at(0, head, tokens.end - 1));
    }

    // From here on, tokens are numbered as the rank keeps them.
    let (slice, cell_tokens) = (group.slice, part.tokens_per_cell);
    let tokens = own_before(slice, tokens.start)..own_before(slice, tokens.end);
    if tokens.is_empty() {
        return Ok(());
    }
    let kernel_tokens = group.own_tokens_per_block() / part.kernel_blocks;
    for kernel in tokens.start / kernel_tokens..tokens.end.div_ceil(kernel_tokens) {
        let first = kernel * kernel_tokens;
        let cells = tokens.start.saturating_sub(first) / cell_tokens
            ..(tokens.end - first).min(kernel_tokens).div_ceil(cell_tokens);
        let kernel_offset = u64::from(kernel % part.kernel_blocks) * strides.kernel_block;
        let mut at = |head, cell: u32| {
            let token = position(slice, first + cell * cell_tokens);
            at(kernel_offset + u64::from(cell) * strides.token, head, token)
        };
        // In the order of memory, which makes long stretches.
        if strides.token < strides.shard {
            heads.clone().try_for_each(|head| cells.clone().try_for_each(|cell| at(head, cell)))?;
        } else {
            cells
                .into_iter()
                .try_for_each(|cell| heads.clone().try_for_each(|head| at(head, cell)))?;
        }
    }
    Ok(())
}

/// How many of the tokens before `position` the rank holds.
fn own_before(Slice { rank, ranks, interleave }: Slice, position: u32) -> u32 {
    let turn = position / interleave;
    let begun = if turn % ranks == rank { position % interleave } else { 0 };
    turn.saturating_sub(rank).div_ceil(ranks) * interleave + begun
}

/// Where in the request the rank's token number `own` stands.
fn position(Slice { rank, ranks, interleave }: Slice, own: u32) -> u32 {
    (own / interleave * ranks + rank) * interleave + own % interleave
}
