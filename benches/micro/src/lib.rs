//! What kvferry's micro-benchmarks work on: Qwen2.5-7B in fp8, as in the `chat` workload.

use fastrand::Rng;
use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides, Wanted};

/// Tokens in a `chat` request.
pub const CHAT_TOKENS: u32 = 2048;
/// Layers, each in a region of its own.
pub const LAYERS: u32 = 28;
/// Bytes of one block in one layer.
pub const PAGE_BYTES: u64 = (HEADS * BLOCK_TOKENS * CELL_BYTES) as u64;

const HEADS: u32 = 4;
const BLOCK_TOKENS: u32 = 16;
const CELL_BYTES: u32 = 2 * 128;

/// The head-major cache of a single rank.
pub fn layout(pool_blocks: u32) -> Layout {
    let token = u64::from(CELL_BYTES);
    let shard = token * u64::from(BLOCK_TOKENS);
    let strides = Strides { block: PAGE_BYTES, kernel_block: 0, token, shard };
    let (heads, cell) = (Span::whole(HEADS), Span::whole(CELL_BYTES));
    let part = |layer| Part::new(format!("{layer}.kv"), "fp8", heads, cell, strides).at(layer, 0);
    let parts = (0..LAYERS).map(part).collect();
    Layout::new("Qwen2.5-7B", vec![Group::new(GroupKind::Full, BLOCK_TOKENS, pool_blocks, parts)])
}

/// The producer's tables and the consumer's wishes for `tokens` tokens, in shuffled blocks.
///
/// # Panics
/// The tokens do not fit the pool.
pub fn request(tokens: u32, pool_blocks: u32) -> (Vec<Vec<BlockId>>, Vec<Wanted>) {
    let table = |seed| {
        let mut pool: Vec<_> = (0..pool_blocks).collect();
        Rng::with_seed(seed).shuffle(&mut pool);
        pool[..tokens.div_ceil(BLOCK_TOKENS) as usize].to_vec()
    };
    (vec![table(1)], vec![Wanted::new(0..tokens, table(2))])
}
