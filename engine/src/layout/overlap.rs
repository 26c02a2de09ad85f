//! Finds parts of one group that share bytes, so that loading one would overwrite the other.

use super::check::end_offset;
use super::grid::{Dimension, dimensions};
use super::{Layout, Part};
use crate::error::Error;

/// Views of one tensor are told apart in a few dozen steps. Two that interleave at unrelated
/// strides could take one per block, and are given the benefit of the doubt after this many.
const MAX_STEPS_PER_PAIR: u32 = 1 << 12;

impl Layout {
    /// Checks that no two parts of a group share a byte, given where each region starts: regions
    /// may themselves overlap. The layout must have passed [`check`](Self::check).
    pub(crate) fn check_apart(&self, region_addresses: &[u64]) -> Result<(), Error> {
        for (index, group) in self.groups.iter().enumerate() {
            let place = |part| {
                let &Part { region, offset, .. } = part;
                let region = i128::from(region_addresses[region as usize]);
                let (start, end) = (region + i128::from(offset), region + end_offset(group, part));
                Footprint { part, start, end, dimensions: dimensions(group, part) }
            };
            let mut footprints: Vec<_> = group.parts.iter().map(place).collect();
            footprints.sort_by_key(|footprint| footprint.start);
            for (position, first) in footprints.iter().enumerate() {
                let later = footprints[position + 1..].iter();
                let mut interleaved = later.take_while(|second| second.start < first.end);
                if let Some(second) = interleaved.find(|second| first.collides(second)) {
                    return Err(Error::config(format!(
                        "group {index}: parts `{}` and `{}` share bytes; only parts of different \
                         groups may overlay each other",
                        first.part.name, second.part.name
                    )));
                }
            }
        }
        Ok(())
    }
}

struct Footprint<'a> {
    part: &'a Part,
    start: i128,
    end: i128,
    dimensions: Vec<Dimension>,
}

/// Any multiple of `stride` from `least` to `most` times.
struct Term {
    stride: i128,
    least: i128,
    most: i128,
}

impl Footprint<'_> {
    /// Two views collide if steps forward along one and back along the other can add up to the
    /// distance between their starts.
    fn collides(&self, other: &Self) -> bool {
        let mut terms: Vec<_> = self
            .steps()
            .map(|(stride, steps)| Term { stride, least: 0, most: steps })
            .chain(other.steps().map(|(stride, steps)| Term { stride, least: -steps, most: 0 }))
            .collect();
        terms.sort_by_key(|term| -term.stride);
        terms.dedup_by(|next, kept| {
            let alike = next.stride == kept.stride;
            if alike {
                (kept.least, kept.most) = (kept.least + next.least, kept.most + next.most);
            }
            alike
        });
        adds_up(&terms, other.start - self.start, &mut { MAX_STEPS_PER_PAIR })
    }

    fn steps(&self) -> impl Iterator<Item = (i128, i128)> {
        let axes = self.dimensions.iter().map(|dimension| (dimension.stride, dimension.count));
        axes.chain([(1, self.part.cell.len)])
            .map(|(stride, count)| (stride.into(), i128::from(count) - 1))
    }
}

fn adds_up(terms: &[Term], sum: i128, steps_left: &mut u32) -> bool {
    let [first, rest @ ..] = terms else { return sum == 0 };
    let rest_least: i128 = rest.iter().map(|term| term.least * term.stride).sum();
    let rest_most: i128 = rest.iter().map(|term| term.most * term.stride).sum();
    let least = first.least.max(-(rest_most - sum).div_euclid(first.stride));
    let most = first.most.min((sum - rest_least).div_euclid(first.stride));
    for times in least..=most {
        let Some(fewer) = steps_left.checked_sub(1) else { break };
        *steps_left = fewer;
        if adds_up(rest, sum - times * first.stride, steps_left) {
            return true;
        }
    }
    false
}
