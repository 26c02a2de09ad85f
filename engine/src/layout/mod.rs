//! How one rank's cache lies in memory, stated in logical coordinates.

mod check;
mod dense;
mod grid;
mod overlap;
mod slice;
mod tables;
pub mod views;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use self::grid::Grid;
pub use self::slice::Slice;
pub(crate) use self::tables::repeated;
use crate::error::Error;

/// A block's index in its group's pool.
pub type BlockId = u32;

/// One rank's cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    /// Names the weights. Two ranks exchange KV only if this is equal, so it is never a path.
    pub model: String,
    /// The cache groups, in the order in which the host lists its block tables.
    pub groups: Vec<Group>,
    /// Anything but 1 is refused. Each group states its own share, as [`Group::slice`].
    pub context_parallel: u32,
}

impl Layout {
    /// A cache of `model` made of `groups`.
    pub fn new(model: impl Into<String>, groups: Vec<Group>) -> Self {
        Self { model: model.into(), groups, context_parallel: 1 }
    }
}

/// Which of a request's tokens a group keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GroupKind {
    /// Every token.
    Full,
    /// Only the trailing tokens.
    Window {
        /// How many trailing tokens the next step reads.
        tokens: u32,
    },
    /// One recurrent state, in the block at the position of the last token that it has absorbed.
    State,
}

/// Parts that share a block table. Entry `i` of a table holds the request's tokens from
/// `i * tokens_per_block` on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// Which tokens are kept.
    pub kind: GroupKind,
    /// Tokens in one of the scheduler's blocks, over all the ranks that share them.
    pub tokens_per_block: u32,
    /// How many blocks the memory can address, which may be far more than are in use.
    pub blocks: u32,
    /// The id that stands for "no block" in a table, if the host has one.
    pub null_block: Option<BlockId>,
    /// What a block holds on this rank.
    pub parts: Vec<Part>,
    /// Which of a block's tokens are on this rank. Its parts count and place only those.
    #[serde(default)]
    pub slice: Slice,
}

impl Group {
    /// A group without a null block, of which this rank holds every token.
    pub fn new(kind: GroupKind, tokens_per_block: u32, blocks: u32, parts: Vec<Part>) -> Self {
        Self { kind, tokens_per_block, blocks, null_block: None, parts, slice: Slice::WHOLE }
    }

    /// The tokens that this rank holds of one block.
    pub fn own_tokens_per_block(&self) -> u32 {
        self.tokens_per_block.checked_div(self.slice.ranks).unwrap_or(0)
    }
}

/// The stretch of a logical axis that a part holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span {
    /// The first index held.
    pub start: u32,
    /// How many are held.
    pub len: u32,
    /// The length of the whole axis, over all ranks.
    pub total: u32,
}

impl Span {
    /// All of an axis.
    pub fn whole(total: u32) -> Self {
        Self { start: 0, len: total, total }
    }

    /// What tensor-parallel `rank` of `ranks` holds of `total` heads or channels: an equal share,
    /// or, with more ranks than heads, the one head that it and its neighbours replicate.
    ///
    /// # Errors
    /// Neither number divides the other, or there is no such rank.
    pub fn shard(total: u32, rank: u32, ranks: u32) -> Result<Self, Error> {
        if rank >= ranks {
            Err(Error::config(format!("there is no rank {rank} among {ranks} ranks")))
        } else if total.is_multiple_of(ranks) {
            let len = total / ranks;
            Ok(Self { start: rank * len, len, total })
        } else if ranks.is_multiple_of(total) {
            Ok(Self { start: rank / (ranks / total), len: 1, total })
        } else {
            Err(Error::config(format!(
                "a shard does not divide: {total} heads or channels over {ranks} ranks; \
                 one number must be a multiple of the other"
            )))
        }
    }

    /// The indices held.
    pub(crate) fn range(self) -> Range<u32> {
        self.start..self.start.saturating_add(self.len)
    }

    /// Whether the two hold an index in common.
    pub(crate) fn meets(self, other: Self) -> bool {
        self.start < other.range().end && other.start < self.range().end
    }
}

/// Bytes between neighbours along each axis of a part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Strides {
    /// Between the scheduler's blocks.
    pub block: u64,
    /// Between the kernel blocks of one block.
    pub kernel_block: u64,
    /// Between the cells of one kernel block.
    pub token: u64,
    /// Between heads or channels.
    pub shard: u64,
}

/// A strided view of a region: a layer's KV, an indexer cache, one projection of a conv state.
///
/// A *cell* is the contiguous bytes that one head keeps for `tokens_per_cell` tokens. Byte `c` of
/// cell `t` of kernel block `k` of block `b`, for this rank's head `h`, lies at
/// `offset + b * block + k * kernel_block + t * token + h * shard + c`. A state has one cell per
/// block and channel.
///
/// Ranks match parts by name, whatever group they are in. Several views may share a name if their
/// spans are disjoint: that is how K and V lie apart, or the rows of a conv state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Part {
    /// The same on every rank that holds some of this part.
    pub name: String,
    /// The element type, compared between ranks and otherwise not interpreted.
    pub dtype: String,
    /// Index of the region that holds it.
    pub region: u32,
    /// Where block 0 starts in that region, in bytes.
    pub offset: u64,
    /// The heads or channels on this rank. Ranks whose spans overlap are replicas.
    pub shard: Span,
    /// The bytes of each cell that this view holds.
    pub cell: Span,
    /// Kernel blocks in one of the scheduler's blocks.
    pub kernel_blocks: u32,
    /// 1, but for compressed caches, and for opaque parts, whose cell is a whole kernel block.
    pub tokens_per_cell: u32,
    /// Names the packing of a page that strides cannot state. Such a page is never split.
    pub opaque: Option<String>,
    /// How an opaque page lies, if that is known: for each of these widths in turn, so many bytes
    /// of every row. A consumer can then take rows from ranks with other [`Slice`]s.
    #[serde(default)]
    pub columns: Vec<u32>,
    /// Bytes between neighbours.
    pub strides: Strides,
}

impl Part {
    /// A part at the start of region 0, with one kernel block per block and one token per cell.
    pub fn new(
        name: impl Into<String>,
        dtype: impl Into<String>,
        shard: Span,
        cell: Span,
        strides: Strides,
    ) -> Self {
        Self {
            name: name.into(),
            dtype: dtype.into(),
            region: 0,
            offset: 0,
            shard,
            cell,
            kernel_blocks: 1,
            tokens_per_cell: 1,
            opaque: None,
            columns: Vec::new(),
            strides,
        }
    }

    /// Places block 0 at byte `offset` of `region`.
    #[must_use]
    pub fn at(self, region: u32, offset: u64) -> Self {
        Self { region, offset, ..self }
    }

    /// The rows in a page, if `columns` divide it and its tokens evenly.
    pub(crate) fn rows(&self, columns: &[u32]) -> Option<u32> {
        let row_bytes = columns.iter().try_fold(0_u32, |sum, width| sum.checked_add(*width))?;
        let rows = self.cell.total.checked_div(row_bytes)?;
        let is_even =
            self.cell == Span::whole(rows * row_bytes) && self.tokens_per_cell.is_multiple_of(rows);
        (is_even && !columns.contains(&0)).then_some(rows)
    }

    /// An opaque page as a plain view for each of `columns`, which divide it.
    pub(crate) fn by_columns(&self, columns: &[u32]) -> impl Iterator<Item = Self> {
        let rows = self.rows(columns).expect("the columns have been checked");
        columns.iter().scan(self.offset, move |next, &width| {
            let offset = std::mem::replace(next, *next + u64::from(rows * width));
            let strides = Strides { token: width.into(), ..self.strides };
            let plain = Self::new("", "", self.shard, Span::whole(width), strides);
            let (kernel_blocks, tokens_per_cell) =
                (self.kernel_blocks, self.tokens_per_cell / rows);
            Some(Self { kernel_blocks, tokens_per_cell, ..plain.at(self.region, offset) })
        })
    }
}

/// What a request wants of one group, and where it goes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wanted {
    /// The tokens to load; empty for none. A window group loads no more than its window before
    /// the end. A state group loads the whole state as of the end.
    pub tokens: Range<u32>,
    /// The request's block table, from token 0 on.
    pub blocks: Vec<BlockId>,
}

impl Wanted {
    /// These tokens, into the blocks of this table.
    pub fn new(tokens: Range<u32>, blocks: Vec<BlockId>) -> Self {
        Self { tokens, blocks }
    }
}
