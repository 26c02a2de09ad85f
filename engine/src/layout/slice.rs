//! Which of a request's tokens a rank holds.

use std::ops::Range;

use num_integer::Integer;
use serde::{Deserialize, Serialize};

/// A rank's share of the tokens under context parallelism: the ranks take `interleave` tokens each
/// in turn, so position `p` belongs to rank `(p / interleave) % ranks`. A rank keeps its own tokens
/// in order, without gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    /// This rank's place among those that share the tokens.
    pub rank: u32,
    /// How many share them.
    pub ranks: u32,
    /// Tokens in a row that go to one rank.
    pub interleave: u32,
}

impl Default for Slice {
    fn default() -> Self {
        Self::WHOLE
    }
}

// All but the first three need a slice that has been checked.
impl Slice {
    /// Every token.
    pub const WHOLE: Self = Self { rank: 0, ranks: 1, interleave: 1 };

    /// Whether the rank holds every token, in which case the interleave means nothing.
    pub fn is_whole(self) -> bool {
        self.ranks == 1
    }

    /// Equal for slices that hold the same tokens.
    pub(crate) fn simplified(self) -> Self {
        if self.is_whole() { Self::WHOLE } else { self }
    }

    /// Whether the two deal out the tokens alike, whichever share each gets.
    pub(crate) fn deals_like(self, other: Self) -> bool {
        Self { rank: other.rank, ..self }.simplified() == other.simplified()
    }

    /// The same slice counted in cells of `tokens`, unless a cell would then belong to two ranks.
    pub(crate) fn in_cells_of(self, tokens: u32) -> Option<Self> {
        match self.simplified() {
            Self::WHOLE => Some(Self::WHOLE),
            Self { interleave, .. } => (interleave.is_multiple_of(tokens))
                .then_some(Self { interleave: interleave / tokens, ..self }),
        }
    }

    /// Positions from one of the rank's turns to the next.
    pub(crate) fn period(self) -> u64 {
        u64::from(self.ranks) * u64::from(self.interleave)
    }

    fn first(self) -> u64 {
        u64::from(self.rank) * u64::from(self.interleave)
    }

    /// How many positions before `position` are the rank's own.
    pub(crate) fn own_before(self, position: u32) -> u32 {
        if self.is_whole() {
            return position;
        }
        let (turns, rest) = u64::from(position).div_rem(&self.period());
        let interleave = u64::from(self.interleave);
        (turns * interleave + rest.saturating_sub(self.first()).min(interleave)) as u32
    }

    /// The rank's own among `positions`, numbered as it keeps them.
    pub(crate) fn own(self, positions: &Range<u32>) -> Range<u32> {
        self.own_before(positions.start)..self.own_before(positions.end)
    }

    /// The position of what the rank keeps at index `own`, saturating.
    pub(crate) fn position(self, own: u32) -> u32 {
        let (turns, rest) = own.div_rem(&self.interleave);
        let position = u64::from(turns) * self.period() + self.first() + u64::from(rest);
        position.try_into().unwrap_or(u32::MAX)
    }

    /// The rank's next positions in a row, from `position` on.
    fn turn_from(self, position: u32) -> Range<u32> {
        if self.is_whole() {
            return position..u32::MAX;
        }
        let own = self.own_before(position);
        let start = self.position(own);
        start..start.saturating_add(self.interleave - own % self.interleave)
    }

    /// Whether some position belongs to both.
    pub(crate) fn meets(self, other: Self) -> bool {
        // Over all turns, the distance between the two takes every value of one residue class.
        let step = self.period().gcd(&other.period());
        let distance = (other.first() % step + step - self.first() % step) % step;
        distance < self.interleave.into() || step - distance < other.interleave.into()
    }

    /// The stretches of `positions` that belong to both, in order.
    pub(crate) fn shared_with(
        self,
        other: Self,
        mut positions: Range<u32>,
    ) -> impl Iterator<Item = Range<u32>> {
        std::iter::from_fn(move || {
            while !positions.is_empty() {
                let ours = self.turn_from(positions.start);
                let theirs = other.turn_from(ours.start);
                let shared = theirs.start..ours.end.min(theirs.end).min(positions.end);
                positions.start = shared.start.max(shared.end);
                if !shared.is_empty() {
                    return Some(shared);
                }
            }
            None
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn small_slices() -> impl Iterator<Item = Slice> {
        let deals = (1..=4).flat_map(|ranks| (1..=4).map(move |interleave| (ranks, interleave)));
        deals.flat_map(|(ranks, interleave)| {
            (0..ranks).map(move |rank| Slice { rank, ranks, interleave })
        })
    }

    fn owns(slice: Slice, position: u32) -> bool {
        position / slice.interleave % slice.ranks == slice.rank
    }

    #[test]
    fn own_tokens_are_numbered_in_order() {
        for slice in small_slices() {
            let own = Vec::from_iter((0..50).filter(|&position| owns(slice, position)));
            assert_eq!(Vec::from_iter(slice.own(&(0..50)).map(|it| slice.position(it))), own);
        }
    }

    #[test]
    fn two_slices_share_exactly_the_positions_that_both_own() {
        for (a, b) in small_slices().flat_map(|a| small_slices().map(move |b| (a, b))) {
            // The longest common period is 144.
            for positions in [0..150, 7..30, u32::MAX - 20..u32::MAX] {
                let both = Vec::from_iter(positions.clone().filter(|&p| owns(a, p) && owns(b, p)));
                assert_eq!(Vec::from_iter(a.shared_with(b, positions).flatten()), both);
            }
            assert_eq!(a.meets(b), a.shared_with(b, 0..150).next().is_some(), "{a:?}, {b:?}");
        }
    }
}
