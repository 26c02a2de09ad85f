//! Which tokens of a cache are on offer, and which are being pulled into.
//!
//! Any number of offers may share tokens, but a pull shares them with nothing. Otherwise a reader
//! would be told that it has the offered bytes when it has another request's.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Error;
use crate::ids::HoldId;
use crate::layout::{BlockId, Group, GroupKind, Layout};
use crate::message::BlockTables;
use crate::types::Pull;

/// Counts are kept for so many blocks at a time, since a pool may be mostly unused addresses.
const PAGE_BLOCKS: usize = 1024;

pub(crate) struct Occupancy {
    layout: Arc<Layout>,
    /// For each group, the others in which the same block id means the same memory.
    overlaid: Vec<Vec<usize>>,
    groups: Mutex<Vec<Counts>>,
    offers: Mutex<HashMap<HoldId, Request>>,
}

/// A pull's tokens are free again when this is dropped.
pub(crate) struct Occupied(Arc<Occupancy>, Request);

enum Request {
    Offer(u32, BlockTables),
    Pull(Arc<Pull>),
}

/// Entries of one table, of which a request uses the same tokens.
struct Stretch<'a> {
    index: usize,
    group: &'a Group,
    entries: &'a [BlockId],
    /// The tokens within each block, unless it is used whole.
    tokens: Option<Range<u32>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Offer,
    Pull,
}

#[derive(Default)]
struct Counts {
    /// How often each block has each [`Use`].
    pages: Vec<Option<Box<[[u32; 2]; PAGE_BLOCKS]>>>,
    /// Those of the uses that cover only some of a block's tokens.
    partial: HashMap<BlockId, Vec<(Use, Range<u32>)>>,
}

impl Occupancy {
    pub fn new(layout: Arc<Layout>) -> Arc<Self> {
        let overlays = layout.overlays();
        let others = |group| {
            let sets = overlays.iter().filter(|groups| groups.contains(&group));
            let mut others = Vec::from_iter(sets.flatten().copied().filter(|it| *it != group));
            others.sort_unstable();
            others.dedup();
            others
        };
        let overlaid = (0..layout.groups.len()).map(others).collect();
        let groups = Mutex::new(layout.groups.iter().map(|_| Counts::default()).collect());
        Arc::new(Self { layout, overlaid, groups, offers: Mutex::default() })
    }

    /// Lasts until [`end_offer`](Self::end_offer), or until the hold has other tables.
    pub fn offer(&self, hold: HoldId, tokens: u32, blocks: BlockTables) -> Result<(), Error> {
        let (request, mut offers) = (Request::Offer(tokens, blocks), self.offers.lock());
        self.enter(&request)?;
        offers.insert(hold, request).inspect(|former| self.leave(former));
        Ok(())
    }

    pub fn end_offer(&self, hold: HoldId) {
        let request = self.offers.lock().remove(&hold);
        request.inspect(|request| self.leave(request));
    }

    pub fn pull(self: &Arc<Self>, pull: Arc<Pull>) -> Result<Occupied, Error> {
        let request = Request::Pull(pull);
        self.enter(&request).map(|()| Occupied(self.clone(), request))
    }

    fn enter(&self, request: &Request) -> Result<(), Error> {
        let (mut groups, new) = (self.groups.lock(), request.kind());
        for stretch in request.stretches(&self.layout) {
            let group = stretch.index;
            let in_others = || {
                let mut others = self.overlaid[group].iter();
                others.find_map(|other| groups[*other].rival(new, stretch.blocks(), None))
            };
            let in_own = groups[group].rival(new, stretch.blocks(), stretch.tokens.as_ref());
            let Some((block, rival)) = in_own.or_else(in_others) else { continue };
            let (state, event) = match rival {
                Use::Offer => ("are on offer", "that offer's `Released`"),
                Use::Pull => ("are being pulled into", "that pull's event"),
            };
            return Err(Error::invalid(format!(
                "group {group}: these tokens of block {block} {state}; wait for {event}"
            )));
        }
        for stretch in request.stretches(&self.layout) {
            groups[stretch.index].add(new, &stretch);
        }
        Ok(())
    }

    fn leave(&self, request: &Request) {
        let mut groups = self.groups.lock();
        for stretch in request.stretches(&self.layout) {
            groups[stretch.index].remove(request.kind(), &stretch);
        }
    }
}

impl Drop for Occupied {
    fn drop(&mut self) {
        self.0.leave(&self.1);
    }
}

impl Request {
    fn kind(&self) -> Use {
        match self {
            Self::Offer(..) => Use::Offer,
            Self::Pull(_) => Use::Pull,
        }
    }

    /// A table that does not fit the layout has none, and is refused elsewhere.
    fn stretches<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = Stretch<'a>> {
        let stored = layout.groups.iter().enumerate().filter(|(_, group)| !group.parts.is_empty());
        let tables = stored.filter_map(move |(index, group)| {
            let (table, tokens) = match self {
                Self::Offer(tokens, blocks) => (blocks.get(index)?, group.kept(*tokens)),
                Self::Pull(pull) => {
                    pull.wanted.get(index).map(|it| (&it.blocks, group.loaded(it)))?
                }
            };
            Some((index, group, group.entries(table, &tokens).ok()?, tokens))
        });
        tables.flat_map(|(index, group, entries, tokens)| {
            // Only the first block and the last can be used in part.
            let (first, rest) = entries.split_at(entries.len().min(1));
            let (middle, last) = rest.split_at(rest.len().saturating_sub(1));
            let mut position = group.positions(&tokens).start;
            [first, middle, last].into_iter().filter(|it| !it.is_empty()).map(move |entries| {
                let tokens = part_of(group, position, &tokens);
                position += entries.len();
                Stretch { index, group, entries, tokens }
            })
        })
    }
}

impl Stretch<'_> {
    fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.entries.iter().copied().filter(|block| !self.group.is_null(*block))
    }
}

fn part_of(group: &Group, position: usize, tokens: &Range<u32>) -> Option<Range<u32>> {
    let (size, first) = (group.tokens_per_block, position as u32 * group.tokens_per_block);
    let within = tokens.start.saturating_sub(first)..size.min(tokens.end - first);
    if group.kind == GroupKind::State || within == (0..size) {
        return None;
    }
    // Cells move whole.
    let cells = group.parts.iter().map(|part| part.tokens_per_cell.max(1));
    let start = cells.clone().map(|cell| within.start - within.start % cell).min()?;
    Some(start..cells.map(|cell| within.end.next_multiple_of(cell)).max()?)
}

impl Counts {
    /// A block whose present use the `new` one of these `tokens` must wait for.
    fn rival(
        &self,
        new: Use,
        mut blocks: impl Iterator<Item = BlockId>,
        tokens: Option<&Range<u32>>,
    ) -> Option<(BlockId, Use)> {
        blocks.find_map(|block| {
            let page = self.pages.get(block as usize / PAGE_BLOCKS)?.as_ref()?;
            let counts = page[block as usize % PAGE_BLOCKS];
            let is_in_the_way = |old: &Use| {
                let count = counts[*old as usize] as usize;
                count > 0 && count > tokens.map_or(0, |it| self.uses_beside(*old, block, it))
            };
            let rivals: &[Use] =
                if new == Use::Pull { &[Use::Pull, Use::Offer] } else { &[Use::Pull] };
            Some((block, rivals.iter().copied().find(is_in_the_way)?))
        })
    }

    /// How many of the block's uses of this `kind` share none of `tokens`.
    fn uses_beside(&self, kind: Use, block: BlockId, tokens: &Range<u32>) -> usize {
        let is_apart = |old: &Range<u32>| old.end <= tokens.start || tokens.end <= old.start;
        let partial = self.partial.get(&block).into_iter().flatten();
        partial.filter(|old| old.0 == kind && is_apart(&old.1)).count()
    }

    fn count(&mut self, kind: Use, block: BlockId) -> &mut u32 {
        let page = block as usize / PAGE_BLOCKS;
        if self.pages.len() <= page {
            self.pages.resize_with(page + 1, || None);
        }
        let page = self.pages[page].get_or_insert_with(|| Box::new([[0; 2]; PAGE_BLOCKS]));
        &mut page[block as usize % PAGE_BLOCKS][kind as usize]
    }

    fn add(&mut self, kind: Use, stretch: &Stretch) {
        stretch.blocks().for_each(|block| *self.count(kind, block) += 1);
        let Some(tokens) = &stretch.tokens else { return };
        for block in stretch.blocks() {
            self.partial.entry(block).or_default().push((kind, tokens.clone()));
        }
    }

    fn remove(&mut self, kind: Use, stretch: &Stretch) {
        stretch.blocks().for_each(|block| *self.count(kind, block) -= 1);
        let Some(tokens) = &stretch.tokens else { return };
        for block in stretch.blocks() {
            let Some(uses) = self.partial.get_mut(&block) else { continue };
            if let Some(at) = uses.iter().rposition(|it| it.0 == kind && it.1 == *tokens) {
                uses.swap_remove(at);
            }
            if uses.is_empty() {
                self.partial.remove(&block);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Incarnation;
    use crate::layout::{Part, Span, Strides, Wanted};
    use crate::testing::fuzz::sample_claim;

    /// They lie on both sides of a page's end.
    const BLOCKS: [BlockId; 4] = [0, 1023, 1024, 2049];
    const NULL: BlockId = 7;

    /// Blocks of four tokens. The first two groups overlay each other.
    fn layout() -> Arc<Layout> {
        let strides = Strides { block: 4, token: 1, ..Strides::default() };
        let group = |(name, region)| {
            let part = Part::new(name, "u8", Span::whole(1), Span::whole(1), strides);
            let group = Group::new(GroupKind::Full, 4, 2050, vec![part.at(region, 0)]);
            Group { null_block: Some(NULL), ..group }
        };
        Arc::new(Layout::new("toy", [("a", 0), ("b", 0), ("c", 1)].map(group).into()))
    }

    /// A use, with each of its tokens as a group, a block and a place in that block.
    type Tokens = (Use, Vec<(usize, BlockId, u32)>);

    fn collide((one, ones): &Tokens, (other, others): &Tokens) -> bool {
        let meet = |a: &(usize, BlockId, u32), b: &(usize, BlockId, u32)| {
            a == b || (a.0 + b.0 == 1 && a.1 == b.1)
        };
        [one, other].contains(&&Use::Pull) && ones.iter().any(|a| others.iter().any(|b| meet(a, b)))
    }

    #[test]
    fn a_request_is_refused_exactly_when_a_pull_would_share_a_token() {
        let (occupancy, mut rng) = (Occupancy::new(layout()), fastrand::Rng::with_seed(1));
        let (mut live, mut outcomes) = (Vec::<(Tokens, HoldId, Option<Occupied>)>::new(), [0; 3]);
        for number in 0..20_000 {
            let (kind, end) = (if rng.bool() { Use::Offer } else { Use::Pull }, rng.u32(1..=16));
            let mut table = || {
                let first = if kind == Use::Pull { rng.u32(0..=end) } else { 0 };
                let mut blocks = BLOCKS;
                rng.shuffle(&mut blocks);
                // With full tables, nearly every pull would collide with anything.
                Wanted::new(
                    first..end,
                    blocks.map(|it| if rng.u8(..4) == 0 { it } else { NULL }).into(),
                )
            };
            let wanted = vec![table(), table(), table()];
            let tokens =
                wanted.iter().enumerate().flat_map(|(group, Wanted { tokens, blocks })| {
                    tokens.clone().map(move |token| (group, blocks[token as usize / 4], token % 4))
                });
            let tokens = tokens.filter(|(_, block, _)| *block != NULL);
            let (tokens, hold) =
                ((kind, tokens.collect()), HoldId { instance: Incarnation(1), number });
            let outcome = match kind {
                Use::Pull => occupancy.pull(Arc::new(Pull::new(&sample_claim(), wanted))).map(Some),
                Use::Offer => {
                    let tables = Arc::new(Vec::from_iter(wanted.into_iter().map(|it| it.blocks)));
                    let offer = || occupancy.offer(hold, end, tables.clone());
                    offer().and(offer()).map(|()| None)
                }
            };
            let collides = live.iter().any(|(other, ..)| collide(&tokens, other));
            assert_eq!(outcome.is_err(), collides, "request {number}");
            let starts = |(kind, tokens): &Tokens| -> Tokens {
                (*kind, tokens.iter().map(|(group, block, _)| (*group, *block, 0)).collect())
            };
            let shares_a_block = live.iter().any(|it| collide(&starts(&tokens), &starts(&it.0)));
            outcomes[usize::from(shares_a_block) + usize::from(collides)] += 1;
            live.extend(outcome.map(|occupied| (tokens, hold, occupied)));
            if live.len() > rng.usize(..12) {
                occupancy.end_offer(live.swap_remove(rng.usize(..live.len())).1);
            }
        }
        let [apart, beside, refused] = outcomes;
        assert!(apart > 500 && beside > 100 && refused > 500, "{outcomes:?}");
        live.into_iter().for_each(|(_, hold, _)| occupancy.end_offer(hold));
        assert!(occupancy.groups.lock().iter().all(|counts| counts.partial.is_empty()));
    }

    #[test]
    fn a_use_covers_every_cell_that_it_touches() {
        let mut part = Part::new("kv", "u8", Span::whole(1), Span::whole(1), Strides::default());
        part.tokens_per_cell = 4;
        let group = Group::new(GroupKind::Window { tokens: 6 }, 16, 1, vec![part]);
        assert_eq!(part_of(&group, 1, &(22..25)), Some(4..12));
        assert_eq!(part_of(&group, 1, &(17..19)), Some(0..4));
        assert_eq!(part_of(&group, 1, &(29..40)), Some(12..16));
        assert_eq!(part_of(&group, 1, &(3..40)), None);
    }
}
