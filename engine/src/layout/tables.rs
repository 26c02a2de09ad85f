//! Which tokens a request means, and which entries of its block tables hold them.
//!
//! An entry is found by token position alone. Those that no token names (lookahead, scratch,
//! placeholders) are never looked at.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use num_integer::Integer;

use super::{BlockId, Group, GroupKind, Layout, Wanted};
use crate::error::Error;

impl Layout {
    /// Checks that `blocks`, one table per group, can hold a request's first `tokens` tokens.
    ///
    /// Null blocks pass: they fail only a pull that wants their tokens.
    ///
    /// # Errors
    /// [`InvalidRequest`](crate::ErrorKind::InvalidRequest): a table is missing or too short, or
    /// names a block twice or outside the pool.
    #[doc(hidden)]
    pub fn check_offer(&self, tokens: u32, blocks: &[Vec<BlockId>]) -> Result<(), Error> {
        self.check_each_group(blocks, |group, table| {
            if group.parts.is_empty() {
                return Ok(());
            }
            group.check_distinct(group.entries(table, &group.kept(tokens))?)
        })
    }

    /// The entries of `blocks` that hold the first `tokens` tokens of an offer that still grows.
    /// Windows and states have none, since they still change.
    pub(crate) fn final_blocks(
        &self,
        tokens: u32,
        mut blocks: Vec<Vec<BlockId>>,
    ) -> Result<Vec<Vec<BlockId>>, Error> {
        let finished = |group: &Group| match group.kind {
            GroupKind::Full if !group.parts.is_empty() => 0..tokens,
            _ => 0..0,
        };
        self.check_each_group(&blocks, |group, table| {
            group.check_distinct(group.entries(table, &finished(group))?)
        })?;
        for (group, table) in self.groups.iter().zip(&mut blocks) {
            table.truncate(group.positions(&finished(group)).end);
        }
        Ok(blocks)
    }

    /// Checks that `wanted`, one entry per group, can be loaded from an offer of `offered_tokens`.
    ///
    /// # Errors
    /// [`InvalidRequest`](crate::ErrorKind::InvalidRequest): the tokens were not offered or start
    /// inside a cell, or their blocks are missing, null, repeated or outside the pool.
    pub(crate) fn check_wanted(&self, wanted: &[Wanted], offered_tokens: u32) -> Result<(), Error> {
        self.check_each_group(wanted, |group, wanted| {
            group.check_tokens(&wanted.tokens, offered_tokens)?;
            if group.parts.is_empty() || wanted.tokens.is_empty() {
                return Ok(());
            }
            let tokens = group.loaded(wanted);
            group.check_first_cell(tokens.start, wanted.tokens.start)?;
            group.check_distinct(group.real_entries(&wanted.blocks, &tokens)?)
        })
    }

    /// The sets of groups in which equal block ids mean the same memory: each has a part whose
    /// every block starts at the same byte.
    pub(crate) fn overlays(&self) -> BTreeSet<Vec<usize>> {
        let mut tenants = HashMap::<_, BTreeSet<usize>>::new();
        for (index, group) in self.groups.iter().enumerate() {
            for part in &group.parts {
                let start = (part.region, part.offset, part.strides.block);
                tenants.entry(start).or_default().insert(index);
            }
        }
        tenants.into_values().filter(|groups| groups.len() > 1).map(Vec::from_iter).collect()
    }

    fn check_each_group<T>(
        &self,
        items: &[T],
        check: impl Fn(&Group, &T) -> Result<(), String>,
    ) -> Result<(), Error> {
        if items.len() != self.groups.len() {
            return Err(Error::invalid(format!(
                "the request has {} block tables, but the cache has {} groups",
                items.len(),
                self.groups.len()
            )));
        }
        self.groups.iter().zip(items).enumerate().try_for_each(|(index, (group, item))| {
            check(group, item).map_err(|cause| Error::invalid(format!("group {index}: {cause}")))
        })
    }
}

impl Group {
    /// The tokens that the group keeps of a request's first `tokens`. For a state, that is the
    /// last one, whose block holds it.
    pub(crate) fn kept(&self, tokens: u32) -> Range<u32> {
        let depth = match self.kind {
            GroupKind::Full => tokens,
            GroupKind::Window { tokens: window } => window,
            GroupKind::State => 1,
        };
        tokens.saturating_sub(depth)..tokens
    }

    /// The tokens that a pull of `wanted` loads.
    pub(crate) fn loaded(&self, wanted: &Wanted) -> Range<u32> {
        let Range { start, end } = self.kept(wanted.tokens.end);
        let mut tokens = start.max(wanted.tokens.start)..end;
        if let GroupKind::Window { .. } = self.kind {
            // The host has no use for what has already slid out of its own window.
            let is_real =
                |position: &usize| wanted.blocks.get(*position) != self.null_block.as_ref();
            if let Some(position) = self.positions(&tokens).find(is_real) {
                tokens.start = tokens.start.max(position as u32 * self.tokens_per_block);
            }
        }
        tokens
    }

    /// The entries of `table` that hold `tokens`, each null or in the pool.
    pub(crate) fn entries<'a>(
        &self,
        table: &'a [BlockId],
        tokens: &Range<u32>,
    ) -> Result<&'a [BlockId], String> {
        let positions = self.positions(tokens);
        let Some(entries) = table.get(positions.clone()) else {
            return Err(format!(
                "{} tokens need {} blocks of {}, but the table has {}",
                tokens.end,
                positions.end,
                self.tokens_per_block,
                table.len()
            ));
        };
        match entries.iter().find(|&&block| block >= self.blocks && !self.is_null(block)) {
            Some(block) => Err(format!("block {block} is outside the pool of {}", self.blocks)),
            None => Ok(entries),
        }
    }

    /// As [`entries`](Self::entries), and none of them null.
    pub(crate) fn real_entries<'a>(
        &self,
        table: &'a [BlockId],
        tokens: &Range<u32>,
    ) -> Result<&'a [BlockId], String> {
        let entries = self.entries(table, tokens)?;
        match entries.iter().position(|&block| self.is_null(block)) {
            Some(index) => Err(format!(
                "tokens {tokens:?} are wanted, but position {} of the table is the null block",
                self.positions(tokens).start + index
            )),
            None => Ok(entries),
        }
    }

    pub(crate) fn is_null(&self, block: BlockId) -> bool {
        self.null_block == Some(block)
    }

    /// The stretch of a table that holds `tokens`.
    pub(crate) fn positions(&self, tokens: &Range<u32>) -> Range<usize> {
        let size = self.tokens_per_block;
        if tokens.is_empty() || size == 0 {
            return 0..0;
        }
        (tokens.start / size) as usize..tokens.end.div_ceil(size) as usize
    }

    fn check_tokens(&self, tokens: &Range<u32>, offered: u32) -> Result<(), String> {
        if tokens.start > tokens.end {
            Err(format!("the token range {tokens:?} runs backwards"))
        } else if tokens.is_empty() {
            Ok(())
        } else if tokens.end > offered {
            Err(format!("tokens {tokens:?} are wanted, but only {offered} were offered"))
        } else if self.kind == GroupKind::State && tokens.end != offered {
            Err(format!(
                "the state after {} tokens is wanted, but the one after {offered} was offered, \
                 and a state cannot be rewound",
                tokens.end
            ))
        } else {
            Ok(())
        }
    }

    /// Cells move whole, and tokens before `floor` may belong to other requests.
    fn check_first_cell(&self, first_token: u32, floor: u32) -> Result<(), String> {
        if self.kind == GroupKind::State {
            return Ok(());
        }
        let first = self.slice.own_before(first_token);
        for part in &self.parts {
            let size = part.tokens_per_cell;
            if first - first.checked_rem(size).unwrap_or(0) < self.slice.own_before(floor) {
                let unit = if part.opaque.is_some() { "an opaque page" } else { "a cell" };
                let safe = match self.slice.in_cells_of(size) {
                    Some(_) => size.into(),
                    None => self.slice.period().lcm(&(size * self.slice.ranks).into()),
                };
                return Err(format!(
                    "part `{}`: starting at token {floor} would split {unit} of {size} tokens; \
                     start at a multiple of {safe}",
                    part.name
                ));
            }
        }
        Ok(())
    }

    fn check_distinct(&self, entries: &[BlockId]) -> Result<(), String> {
        match repeated(entries.iter().copied().filter(|&block| !self.is_null(block))) {
            Some(block) => Err(format!("block {block} stands at two positions of the table")),
            None => Ok(()),
        }
    }
}

/// A block that occurs more than once.
pub(crate) fn repeated(blocks: impl Iterator<Item = BlockId>) -> Option<BlockId> {
    let mut blocks: Vec<_> = blocks.collect();
    blocks.sort_unstable();
    blocks.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
}
