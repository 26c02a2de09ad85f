//! A set of blocks that takes no more memory than twice their table.

use std::ops::Range;

use crate::layout::BlockId;

const WORD_BITS: u64 = u64::BITS as u64;

#[derive(Debug)]
pub(super) enum BlockSet {
    /// A bit for each block from `first` on. A long table needs no sorting and no search this way.
    Dense { first: u64, words: Vec<u64> },
    /// Sorted, with a gap between any two.
    Sparse(Vec<Range<BlockId>>),
}

impl BlockSet {
    /// The blocks lie in a pool, so none is `BlockId::MAX`.
    pub fn new(blocks: impl Iterator<Item = BlockId> + Clone) -> Self {
        let widen = |(first, last, count): (u64, u64, u64), block: BlockId| {
            (first.min(block.into()), last.max(block.into()), count + 1)
        };
        let (first, last, count) = blocks.clone().fold((u64::MAX, 0, 0), widen);
        let word_count = last.saturating_sub(first) / WORD_BITS + 1;
        if word_count <= count {
            let mut words = vec![0; word_count as usize];
            for bit in blocks.map(|block| u64::from(block) - first) {
                words[(bit / WORD_BITS) as usize] |= 1 << (bit % WORD_BITS);
            }
            return Self::Dense { first, words };
        }
        Self::Sparse(joined(blocks.map(|block| block..block + 1).collect()))
    }

    /// How many blocks in a row it has from `block` on. It may stop counting at `enough`, which is
    /// not 0.
    pub fn streak(&self, block: u64, enough: u64) -> u64 {
        match self {
            Self::Dense { first, words } => {
                let Some(start) = block.checked_sub(*first) else { return 0 };
                let mut bit = start;
                while bit - start < enough
                    && let Some(word) = words.get((bit / WORD_BITS) as usize)
                    && let ones @ 1.. = (word >> (bit % WORD_BITS)).trailing_ones()
                {
                    bit += u64::from(ones);
                }
                bit - start
            }
            Self::Sparse(ranges) => {
                let next = ranges.partition_point(|range| u64::from(range.start) <= block);
                ranges[..next].last().map_or(0, |range| u64::from(range.end).saturating_sub(block))
            }
        }
    }
}

/// Sorted, with those that touch made one.
pub(super) fn joined<T: Copy + Ord>(mut ranges: Vec<Range<T>>) -> Vec<Range<T>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_form_counts_the_blocks_in_a_row() {
        for far in [400, 90_000] {
            let blocks: Vec<_> = (60..260).rev().chain([3, 5, 6, far]).collect();
            let set = BlockSet::new(blocks.iter().copied());
            assert_eq!(matches!(set, BlockSet::Dense { .. }), far == 400);
            for block in (0..500).chain(far - 1..far + 70) {
                let streak = (block..).take_while(|block| blocks.contains(block)).count() as u64;
                assert_eq!(set.streak(block.into(), u64::MAX), streak, "from {block}");
                assert!((streak.min(2)..=streak).contains(&set.streak(block.into(), 2)));
            }
        }
        assert_eq!(BlockSet::new([].into_iter()).streak(0, 1), 0);
    }
}
