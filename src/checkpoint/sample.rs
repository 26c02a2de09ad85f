//! Which bytes a sample takes. Every number here is part of `sample-v1`.

use std::ops::Range;

/// Norms, biases and scales are no larger, and one read costs about the same up to this size.
const WHOLE_BYTES: u64 = 64 << 10;
const PIECE_BYTES: u64 = 1 << 10;
/// Enough that one falls in each of Q, K and V where a tensor fuses them, up to 13 heads a KV head.
const TENSOR_PIECES: u64 = 16;
/// One in each half, where an expert fuses its gate and its up projection.
const EXPERT_PIECES: u64 = 2;
/// A shard of a few gigabytes has fewer large tensors than this.
const FILE_PIECES: u64 = 256;
const FIRST_EXPERTS: u64 = 8;
const EXPERT_STRIDE: u64 = 16;

/// The ranges to hash of a tensor of `bytes`.
pub(super) fn of_tensor(name: &str, bytes: u64) -> Vec<Range<u64>> {
    match expert_number(name) {
        None => spread(bytes, TENSOR_PIECES),
        Some(n) if n < FIRST_EXPERTS || n % EXPERT_STRIDE == 0 => spread(bytes, EXPERT_PIECES),
        Some(_) => Vec::new(),
    }
}

/// The ranges to hash of a file whose format is not known.
pub(super) fn of_file(bytes: u64) -> Vec<Range<u64>> {
    let mut ranges = spread(bytes, FILE_PIECES);
    // PyTorch's files are zip archives, which end with a checksum of each member.
    if bytes > WHOLE_BYTES {
        ranges.push(bytes - WHOLE_BYTES..bytes);
    }
    ranges
}

/// The 17 of `model.layers.3.mlp.experts.17.up_proj.weight`.
fn expert_number(name: &str) -> Option<u64> {
    let mut parts = name.split('.').skip_while(|part| *part != "experts");
    parts.nth(1)?.parse().ok()
}

/// Evenly spaced pieces, from the first byte to the last.
fn spread(bytes: u64, pieces: u64) -> Vec<Range<u64>> {
    if bytes <= WHOLE_BYTES.max(pieces * PIECE_BYTES) {
        return Vec::from_iter(Some(0..bytes));
    }
    let last = u128::from(bytes - PIECE_BYTES);
    let start = |piece| (last * u128::from(piece) / u128::from(pieces - 1)) as u64;
    (0..pieces).map(start).map(|start| start..start + PIECE_BYTES).collect()
}
