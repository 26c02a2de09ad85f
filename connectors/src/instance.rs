//! What both sides know of the cache without seeing it.

use kvferry_engine::Error;
use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Wanted};

use crate::Allocation;

/// A cache group as a scheduler knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupShape {
    /// Which tokens it keeps.
    pub kind: GroupKind,
    /// Tokens in a block.
    pub tokens_per_block: u32,
    /// The id that stands for "no block" in a table, if the host has one.
    pub null_block: Option<BlockId>,
    /// Whether a window is the chunk of the next token, so that it reaches back only to a multiple
    /// of one more than its length.
    pub is_chunked: bool,
    /// Whether the host makes do without it after a prefix hit, as it does with a ring that is empty
    /// at a block's end, or a window that it computes again. A transfer brings it, and no store does.
    pub is_rebuilt: bool,
}

impl GroupShape {
    /// A group with no null block.
    pub fn new(kind: GroupKind, tokens_per_block: u32) -> Self {
        Self { kind, tokens_per_block, null_block: None, is_chunked: false, is_rebuilt: false }
    }

    fn of(group: &Group) -> Self {
        let Group { kind, tokens_per_block, null_block, .. } = *group;
        Self { null_block, ..Self::new(kind, tokens_per_block) }
    }

    /// Whether a layout's group is this one, as far as a layout says.
    fn describes(&self, group: &Group) -> bool {
        Self { is_chunked: false, is_rebuilt: false, ..*self } == Self::of(group)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.kind == GroupKind::Full
    }

    pub(crate) fn is_window(&self) -> bool {
        matches!(self.kind, GroupKind::Window { .. })
    }

    /// The first token whose KV a step that starts at token `at` reads.
    pub(crate) fn first_read(&self, at: u32) -> u32 {
        match self.kind {
            GroupKind::Full => 0,
            GroupKind::Window { tokens } if self.is_chunked => {
                round_down(at, tokens.saturating_add(1))
            }
            GroupKind::Window { tokens } => at.saturating_sub(tokens),
            _ => at.saturating_sub(1),
        }
    }

    /// A table without the blocks, such as speculative ones, that lie past `tokens`.
    pub(crate) fn table_up_to(&self, table: Option<&Vec<BlockId>>, tokens: u32) -> Vec<BlockId> {
        let blocks = tokens.div_ceil(self.tokens_per_block) as usize;
        table.into_iter().flatten().copied().take(blocks).collect()
    }
}

/// A scheduler and its ranks. Every side of a connector is started with the same one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// How many ranks, over tensor and pipeline parallelism.
    pub ranks: u32,
    /// The cache groups, in the order of the block tables.
    pub groups: Vec<GroupShape>,
    /// Tokens under one block hash. By default those of the smallest block.
    pub hash_tokens: u32,
    /// Names the settings by which the host computes block hashes, such as their function and seed.
    /// Stores share blocks only where this is equal, and otherwise log both.
    pub hashing: String,
    /// Tokens at a prompt's end whose KV is never handed over or loaded. A host reruns the last
    /// token to sample the next, which it cannot do on a recurrent state that has absorbed it, so
    /// this is 1 by default if a group is recurrent, and otherwise 0.
    pub withhold_tokens: u32,
    /// Whether freed blocks may be unmapped. They are then read only while their request is held.
    pub elastic: bool,
    /// Whether a step may write reused blocks before [`begin_step`](crate::WorkerSide::begin_step),
    /// as vLLM does to zero them. A save out of a freed block then counts only if every rank
    /// reported it before that step was built.
    pub zeroes_before_step: bool,
    /// Whether block tables start anywhere in a sequence. Every block then has a hash of its own.
    pub(crate) tables_float: bool,
}

impl Instance {
    /// An instance of `ranks` whose cache has these groups.
    pub fn new(ranks: u32, groups: Vec<GroupShape>) -> Self {
        let hash_tokens = groups.iter().map(|group| group.tokens_per_block).min().unwrap_or(1);
        let withhold_tokens = groups.iter().any(|group| group.kind == GroupKind::State).into();
        Self {
            ranks,
            groups,
            hash_tokens,
            hashing: String::new(),
            withhold_tokens,
            elastic: false,
            zeroes_before_step: false,
            tables_float: false,
        }
    }

    /// An instance of `ranks`, one of which has this layout.
    pub fn of(layout: &Layout, ranks: u32) -> Self {
        Self::new(ranks, layout.groups.iter().map(GroupShape::of).collect())
    }

    /// The token from which a [`Supply`](crate::Supply) counts, given a hit per group: the
    /// shortest among the full-attention groups, or else among all that are not rebuilt.
    pub fn first_token(&self, have: &[u32]) -> u32 {
        let shortest = |only_full: bool| {
            let groups = self.groups.iter().enumerate();
            groups
                .filter(|(_, group)| if only_full { group.is_full() } else { !group.is_rebuilt })
                .map(|(i, _)| hit(have, i))
                .min()
        };
        shortest(true).or_else(|| shortest(false)).unwrap_or(0)
    }

    /// What a connector must load into each group, given the hit that it was last asked about.
    pub fn wanted(&self, have: &[u32], allocation: Allocation<'_>) -> Vec<Wanted> {
        let end = self.first_token(have).saturating_add(allocation.tokens);
        let wanted = |(index, group): (usize, &GroupShape)| {
            let have = hit(have, index);
            let tokens = match group.kind {
                GroupKind::Full => have.min(end)..end,
                _ if !allocation.ends_load => end..end,
                // No hit has any of it.
                _ if group.is_rebuilt => 0..if allocation.tokens > 0 { end } else { 0 },
                // What a deeper hit holds of a window or a state is of no use at `end`.
                _ if have > end => 0..end,
                _ => have..end,
            };
            let blocks = group.table_up_to(allocation.blocks.get(index), end);
            // Chunked attention looks back at nothing from a chunk's start, and has no block there.
            let unused = group.is_window()
                && blocks.last().is_some_and(|last| Some(*last) == group.null_block);
            if tokens.is_empty() || unused {
                return Wanted::default();
            }
            Wanted::new(tokens, blocks)
        };
        self.groups.iter().enumerate().map(wanted).collect()
    }

    /// How much of a sequence of `tokens` may come from elsewhere.
    pub(crate) fn loadable(&self, tokens: u32) -> u32 {
        tokens.saturating_sub(self.withhold_tokens)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for (index, group) in self.groups.iter().enumerate() {
            if group.is_chunked && !group.is_window() {
                return Err(Error::config(format!(
                    "group {index} is chunked, so it needs a window"
                )));
            } else if group.is_rebuilt && group.is_full() {
                return Err(Error::config(format!(
                    "group {index} is rebuilt after a hit, so it must be a window or a state"
                )));
            }
        }
        let wrong = if self.ranks == 0 {
            "has no ranks"
        } else if self.groups.is_empty() {
            "has no cache groups"
        } else if self.groups.iter().all(|group| group.is_rebuilt) {
            "has no group that a prefix hit restores"
        } else if self.groups.iter().any(|group| group.tokens_per_block == 0) {
            "has a group with blocks of 0 tokens"
        } else if self.hash_tokens == 0 {
            "has block hashes of 0 tokens"
        } else {
            return Ok(());
        };
        Err(Error::config(format!("the instance {wrong}; it needs at least one")))
    }

    pub(crate) fn check_rank(&self, rank: u32) -> Result<(), Error> {
        self.check()?;
        if rank >= self.ranks {
            return Err(Error::config(format!("rank {rank} is not one of {} ranks", self.ranks)));
        }
        Ok(())
    }

    pub(crate) fn check_layout(&self, layout: &Layout) -> Result<(), Error> {
        let mut pairs = self.groups.iter().zip(&layout.groups);
        if self.groups.len() == layout.groups.len() && pairs.all(|(ours, it)| ours.describes(it)) {
            return Ok(());
        }
        let groups: Vec<_> = layout.groups.iter().map(GroupShape::of).collect();
        Err(Error::config(format!(
            "the cache has the groups {groups:?}, but the connector was started for {:?}",
            self.groups
        )))
    }
}

pub(crate) fn hit(have: &[u32], group: usize) -> u32 {
    have.get(group).copied().unwrap_or(0)
}

/// The least common multiple, or one past any token if that is larger.
pub(crate) fn common_multiple(sizes: impl IntoIterator<Item = u32>) -> u32 {
    sizes.into_iter().fold(1, |multiple: u32, size| {
        let (mut divisor, mut rest) = (multiple, size);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        (multiple / divisor).saturating_mul(size)
    })
}

pub(crate) fn round_down(tokens: u32, multiple: u32) -> u32 {
    tokens - tokens % multiple
}
