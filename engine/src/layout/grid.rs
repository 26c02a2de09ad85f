//! Where a part's cells lie: the arithmetic that checks and plans share.

use super::{BlockId, Group, GroupKind, Part, Slice, Strides};

/// A part's geometry in its simplest form, so that parts which lie alike compare equal.
///
/// Cells are numbered along the rank's own tokens. A state is one cell as long as its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grid {
    pub slice: Slice,
    pub tokens_per_cell: u32,
    pub cells_per_block: u32,
    /// How many cells in a row are `strides.token` apart.
    pub cells_per_kernel_block: u32,
    /// Zero along every axis of length 1, where a host may state anything.
    pub strides: Strides,
}

impl Grid {
    /// The part's counts must have been checked.
    pub fn new(group: &Group, part: &Part) -> Self {
        let tokens_per_cell = match group.kind {
            GroupKind::State => group.tokens_per_block,
            GroupKind::Full | GroupKind::Window { .. } => part.tokens_per_cell,
        };
        let cells_per_block = group.own_tokens_per_block() / tokens_per_cell;
        let mut cells_per_kernel_block = cells_per_block / part.kernel_blocks;
        let used = |count: u32, stride: u64| if count > 1 { stride } else { 0 };
        let mut strides = Strides {
            block: used(group.blocks, part.strides.block),
            kernel_block: used(part.kernel_blocks, part.strides.kernel_block),
            token: used(cells_per_kernel_block, part.strides.token),
            shard: used(part.shard.len, part.strides.shard),
        };
        if cells_per_kernel_block == 1 {
            strides.token = strides.kernel_block;
        }
        if strides.token.checked_mul(cells_per_kernel_block.into()) == Some(strides.kernel_block) {
            (cells_per_kernel_block, strides.kernel_block) = (cells_per_block, 0);
        }
        let slice = group.slice.simplified();
        Self { slice, tokens_per_cell, cells_per_block, cells_per_kernel_block, strides }
    }

    /// Where `cell` of a request lies from the part's start, and how many evenly spaced cells
    /// begin with it.
    pub fn locate(&self, table: &[BlockId], cell: u32) -> (u64, u32) {
        let block = table[(cell / self.cells_per_block) as usize];
        let in_block = cell % self.cells_per_block;
        let in_kernel_block = in_block % self.cells_per_kernel_block;
        let offset = u64::from(block) * self.strides.block
            + u64::from(in_block / self.cells_per_kernel_block) * self.strides.kernel_block
            + u64::from(in_kernel_block) * self.strides.token;
        (offset, self.cells_per_kernel_block - in_kernel_block)
    }
}

/// One axis of a part.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dimension {
    pub name: &'static str,
    pub count: u32,
    pub stride: u64,
}

/// The axes of `part` that are longer than 1, from the shortest stride to the longest.
pub(super) fn dimensions(group: &Group, part: &Part) -> Vec<Dimension> {
    let cells = Grid::new(group, part).cells_per_block / part.kernel_blocks;
    let Strides { block, kernel_block, token, shard } = part.strides;
    let mut dimensions = vec![
        Dimension { name: "shard", count: part.shard.len, stride: shard },
        Dimension { name: "token", count: cells, stride: token },
        Dimension { name: "kernel_block", count: part.kernel_blocks, stride: kernel_block },
        Dimension { name: "block", count: group.blocks, stride: block },
    ];
    dimensions.retain(|dimension| dimension.count > 1);
    dimensions.sort_by_key(|dimension| dimension.stride);
    dimensions
}

impl Dimension {
    /// Bytes from the first element to the last. Wide enough for any count and stride.
    pub fn reach(&self) -> i128 {
        i128::from(self.count - 1) * i128::from(self.stride)
    }
}
