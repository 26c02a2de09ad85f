//! A request's block tables. All groups draw their ids from one pool.

use std::ops::Range;

use super::Deployment;
use super::groups::CacheGroup;
use crate::Error;
use crate::layout::{BlockId, GroupKind, Wanted};

const NULL_BLOCK: BlockId = 0;

impl Deployment {
    /// How many blocks a request of `tokens` holds, over all groups.
    pub fn blocks_for(&self, tokens: u32) -> u32 {
        let held = self.groups.iter().map(|group| group.held_positions(tokens).len() as u32);
        held.fold(0, u32::saturating_add)
    }

    /// The smallest pool that holds one request of `tokens`.
    pub fn pool_for(&self, tokens: u32) -> u32 {
        self.blocks_for(tokens).saturating_add(self.null_block().is_some().into())
    }

    /// The ids that requests may take from a pool of `blocks`: all but the null block.
    pub fn usable_blocks(&self, blocks: u32) -> Range<BlockId> {
        self.null_block().map_or(0, |null| null + 1)..blocks
    }

    /// Each group's table for a request of `tokens`, with [`blocks_for`](Self::blocks_for) of
    /// `ids`. Null blocks stand before a window or a state.
    ///
    /// # Errors
    /// There are too few ids.
    pub fn tables(
        &self,
        tokens: u32,
        ids: impl IntoIterator<Item = BlockId>,
    ) -> Result<Vec<Vec<BlockId>>, Error> {
        let mut ids = ids.into_iter();
        let table = |group: &CacheGroup| {
            let held = group.held_positions(tokens);
            let mut table = vec![NULL_BLOCK; held.start as usize];
            table.extend(ids.by_ref().take(held.len()));
            (table.len() == held.end as usize).then_some(table)
        };
        self.groups.iter().map(table).collect::<Option<_>>().ok_or_else(|| {
            let blocks = self.blocks_for(tokens);
            Error::invalid(format!("{tokens} tokens need {blocks} blocks, and fewer are free"))
        })
    }

    pub(super) fn null_block(&self) -> Option<BlockId> {
        self.groups.iter().any(|group| group.kind != GroupKind::Full).then_some(NULL_BLOCK)
    }
}

impl CacheGroup {
    fn held_positions(&self, tokens: u32) -> Range<u32> {
        let kept = match self.kind {
            GroupKind::Window { tokens } => tokens,
            GroupKind::State => 1,
            _ => tokens,
        };
        let size = self.tokens_per_entry();
        tokens.saturating_sub(kept) / size..tokens.div_ceil(size)
    }
}

/// Wants the same `tokens` of every group, in the blocks of `tables`.
pub fn wanted(tables: &[Vec<BlockId>], tokens: Range<u32>) -> Vec<Wanted> {
    tables.iter().map(|table| Wanted::new(tokens.clone(), table.clone())).collect()
}
