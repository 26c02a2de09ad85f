//! Whether a layout makes sense and fits its regions. Peers' layouts come through here too.

use std::collections::HashMap;

use super::grid::dimensions;
use super::{Group, GroupKind, Layout, Part, Slice, Span};
use crate::error::Error;

// Each is far beyond any model, and bounds the work that a peer's layout can cause.
const MAX_GROUPS: usize = 1 << 10;
const MAX_PARTS: usize = 1 << 16;
const MAX_VIEWS_PER_NAME: usize = 1 << 8;
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_SLICES: usize = 1 << 10;
const MAX_COLUMNS: usize = 1 << 4;
/// Leaves room to add any two offsets.
const MAX_OFFSET: i128 = 1 << 62;

impl Layout {
    /// Checks that the layout is well formed and lies within regions of these lengths.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config), naming the part and the field.
    pub fn check(&self, region_lens: &[u64]) -> Result<(), Error> {
        self.check_form().map_err(Error::config)?;
        for (group, part) in self.views() {
            let Part { name, region, .. } = part;
            let Some(&len) = region_lens.get(*region as usize) else {
                return Err(Error::config(format!(
                    "part `{name}` lies in region {region}, but there are {} regions",
                    region_lens.len()
                )));
            };
            let end = end_offset(group, part);
            if end > len.into() {
                return Err(Error::config(format!(
                    "part `{name}` with {} blocks reaches byte {end} of region {region}, \
                     which has {len} bytes",
                    group.blocks
                )));
            }
        }
        Ok(())
    }

    /// Every check that needs no regions. After it, no offset within the layout overflows.
    pub(crate) fn check_form(&self) -> Result<(), String> {
        if self.context_parallel != 1 {
            return Err(format!(
                "context_parallel is {}, and must be 1; for context parallelism, give each group \
                 its slice",
                self.context_parallel
            ));
        }
        at_most("bytes in the model's name", self.model.len(), MAX_NAME_BYTES)?;
        at_most("groups", self.groups.len(), MAX_GROUPS)?;
        at_most("parts", self.views().count(), MAX_PARTS)?;
        for (index, group) in self.groups.iter().enumerate() {
            check_group(group).map_err(|cause| format!("group {index}: {cause}"))?;
        }
        let mut namesakes = HashMap::<&str, Vec<&Part>>::new();
        for (group, part) in self.views() {
            at_most("bytes in a part's name", part.name.len(), MAX_NAME_BYTES)?;
            let earlier = namesakes.entry(&part.name).or_default();
            check_part(group, part)
                .and_then(|()| check_namesakes(part, earlier))
                .map_err(|cause| format!("part `{}`: {cause}", part.name))?;
            earlier.push(part);
        }
        Ok(())
    }

    /// Every part, with its group.
    pub(super) fn views(&self) -> impl Iterator<Item = (&Group, &Part)> {
        self.groups.iter().flat_map(|group| group.parts.iter().map(move |part| (group, part)))
    }
}

fn check_group(group: &Group) -> Result<(), String> {
    positive("tokens_per_block", group.tokens_per_block)?;
    if let GroupKind::Window { tokens } = group.kind {
        positive("the window", tokens)?;
    }
    check_slice(group)?;
    if group.parts.is_empty() { Ok(()) } else { positive("blocks", group.blocks) }
}

fn check_slice(&Group { kind, tokens_per_block, slice, .. }: &Group) -> Result<(), String> {
    let Slice { rank, ranks, interleave } = slice;
    at_most("ranks that share the tokens", ranks as usize, MAX_SLICES)?;
    positive("the slice's interleave", interleave)?;
    if rank >= ranks {
        Err(format!("the slice is that of rank {rank}, but {ranks} ranks share the tokens"))
    } else if slice.is_whole() {
        Ok(())
    } else if kind == GroupKind::State {
        Err(format!("{ranks} ranks share the tokens, but a state is not split by position"))
    } else if !u64::from(tokens_per_block).is_multiple_of(slice.period()) {
        Err(format!(
            "tokens_per_block, {tokens_per_block}, does not divide among {ranks} ranks that take \
             {interleave} tokens at a time"
        ))
    } else {
        Ok(())
    }
}

fn check_part(group: &Group, part: &Part) -> Result<(), String> {
    at_most("bytes in its dtype", part.dtype.len(), MAX_NAME_BYTES)?;
    at_most("bytes in its packing", part.opaque.as_ref().map_or(0, String::len), MAX_NAME_BYTES)?;
    check_span("shard", part.shard)?;
    check_span("cell", part.cell)?;
    check_counts(group, part)?;
    check_columns(part)?;

    let mut extent = i128::from(part.cell.len);
    for dimension in dimensions(group, part) {
        if extent > dimension.stride.into() {
            return Err(format!(
                "it overlaps itself: strides.{} is {}, but each step covers {extent} bytes",
                dimension.name, dimension.stride
            ));
        }
        extent += dimension.reach();
    }
    match end_offset(group, part) {
        end if end > MAX_OFFSET => Err(format!("it reaches byte {end}, beyond any memory")),
        _ => Ok(()),
    }
}

fn check_span(field: &str, Span { start, len, total }: Span) -> Result<(), String> {
    if len == 0 || start.checked_add(len).is_none_or(|end| end > total) {
        return Err(format!(
            "{field} has start {start} and len {len}; it must be a non-empty stretch of its \
             total, {total}"
        ));
    }
    Ok(())
}

fn check_counts(group: &Group, part: &Part) -> Result<(), String> {
    let (&Part { kernel_blocks, tokens_per_cell, .. }, tokens) =
        (part, group.own_tokens_per_block());
    let share = if group.slice.is_whole() { "" } else { "this rank's share of " };
    positive("kernel_blocks", kernel_blocks)?;
    positive("tokens_per_cell", tokens_per_cell)?;
    let one_cell_each = u64::from(kernel_blocks) * u64::from(tokens_per_cell);
    match group.kind {
        GroupKind::State if kernel_blocks == 1 => Ok(()),
        GroupKind::State => Err(format!("kernel_blocks is {kernel_blocks}, but a state has 1")),
        _ if !u64::from(tokens).is_multiple_of(one_cell_each) => Err(format!(
            "{share}tokens_per_block, {tokens}, does not divide into {kernel_blocks} kernel blocks \
             of cells of {tokens_per_cell} tokens"
        )),
        _ if part.opaque.is_some() && one_cell_each != u64::from(tokens) => Err(format!(
            "tokens_per_cell is {tokens_per_cell}, but an opaque part's cell is a whole kernel \
             block of {} tokens",
            tokens / kernel_blocks
        )),
        _ => Ok(()),
    }
}

fn check_columns(part: &Part) -> Result<(), String> {
    let Part { columns, cell, tokens_per_cell, .. } = part;
    at_most("columns", columns.len(), MAX_COLUMNS)?;
    if columns.is_empty() || part.opaque.is_some() && part.rows(columns).is_some() {
        return Ok(());
    }
    Err(format!(
        "columns of {columns:?} bytes must make up rows of a whole opaque page, but a cell has {} \
         bytes and {tokens_per_cell} tokens",
        cell.len
    ))
}

fn check_namesakes(part: &Part, earlier: &[&Part]) -> Result<(), String> {
    at_most("views of this name", earlier.len() + 1, MAX_VIEWS_PER_NAME)?;
    match earlier.iter().find(|other| other.shard.meets(part.shard) && other.cell.meets(part.cell))
    {
        Some(other) => Err(format!(
            "it is listed twice: two views hold head {}, cell byte {}; views that share a name \
             need disjoint spans",
            part.shard.start.max(other.shard.start),
            part.cell.start.max(other.cell.start)
        )),
        None => Ok(()),
    }
}

/// The offset just past the last byte of the last block.
pub(super) fn end_offset(group: &Group, part: &Part) -> i128 {
    let reach: i128 = dimensions(group, part).iter().map(|dimension| dimension.reach()).sum();
    i128::from(part.offset) + reach + i128::from(part.cell.len)
}

fn positive(field: &str, value: u32) -> Result<(), String> {
    if value == 0 { Err(format!("{field} is 0, and must be at least 1")) } else { Ok(()) }
}

fn at_most(what: &str, count: usize, limit: usize) -> Result<(), String> {
    if count > limit { Err(format!("{count} {what} exceed the limit of {limit}")) } else { Ok(()) }
}
