//! The bytes at a logical coordinate.

use serde::{Deserialize, Serialize};

use super::walk::Stretch;

/// Stands for a request's tokens: equal content has equal bytes at equal positions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    tokens_per_chunk: u32,
    seeds: Vec<u64>,
}

impl Content {
    /// One seed for every token.
    pub fn uniform(seed: u64) -> Self {
        Self::chunked(u32::MAX, vec![seed])
    }

    /// A seed for each chunk of tokens, so that requests with a common prefix share its bytes. The
    /// last seed also serves any tokens beyond. A state takes the seed of its last token.
    pub fn chunked(tokens_per_chunk: u32, seeds: Vec<u64>) -> Self {
        Self { tokens_per_chunk, seeds }
    }

    fn seed(&self, token: u32) -> u64 {
        let chunk = token.checked_div(self.tokens_per_chunk).unwrap_or(0);
        self.seeds.get(chunk as usize).or(self.seeds.last()).copied().unwrap_or(0)
    }

    /// Replaces `buffer` with what `stretch` should hold.
    pub(super) fn render(&self, stretch: &Stretch, buffer: &mut Vec<u8>) {
        let part = stretch.part;
        let name = part.name.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte)));
        buffer.resize(stretch.bytes(), 0);
        for (cell, bytes) in stretch.cells.iter().zip(buffer.chunks_mut(part.cell.len as usize)) {
            let position = u64::from(cell.head) << 32 | u64::from(cell.token);
            render_cell(mix(mix(name ^ self.seed(cell.token)) ^ position), part.cell.start, bytes);
        }
    }
}

/// A cell is a sequence of 64-bit words with a start and an odd step of its own, so no two of its
/// words are equal, and writing it costs little more than a copy. `bytes` begin at byte `first`.
fn render_cell(start: u64, first: u32, bytes: &mut [u8]) {
    let step = mix(start) | 1;
    let mut word = start.wrapping_add(step.wrapping_mul((first / 8).into()));
    let mut next = || {
        word = word.wrapping_add(step);
        word.to_le_bytes()
    };
    let skipped = first as usize % 8;
    let (head, rest) = bytes.split_at_mut(((8 - skipped) % 8).min(bytes.len()));
    if !head.is_empty() {
        head.copy_from_slice(&next()[skipped..][..head.len()]);
    }
    let (words, tail) = rest.as_chunks_mut();
    words.fill_with(&mut next);
    tail.copy_from_slice(&next()[..tail.len()]);
}

/// The SplitMix64 step.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
