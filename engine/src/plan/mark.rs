//! How far a growing offer has been computed on one producer rank.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Error;
use crate::layout::{Group, GroupKind, Layout, Part};

/// For each part of the rank's layout, in order, how many tokens are final. Missing parts have none.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Mark(pub Arc<[u32]>);

/// What one read takes of an offer. The default is all of it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Increment {
    pub since: Mark,
    /// `None` for the offer's end.
    pub until: Option<Mark>,
}

impl Mark {
    /// The whole blocks among `tokens` of `offered_tokens`, in the named `layers` or else in all.
    /// Windows and states still change, and so have none.
    pub fn of(
        layout: &Layout,
        tokens: u32,
        offered_tokens: u32,
        layers: Option<&BTreeSet<String>>,
    ) -> Result<Self, Error> {
        let parts =
            layout.groups.iter().flat_map(|group| group.parts.iter().map(move |it| (group, it)));
        // A layer of several states has a part for each, named after it, a dot and the state.
        let is_of = |layer: &str, (group, part): (&Group, &Part)| {
            let state = part.name.rsplit_once('.').filter(|_| group.kind == GroupKind::State);
            part.name == layer || state.is_some_and(|(owner, _)| owner == layer)
        };
        let is_unknown = |layer: &&String| !parts.clone().any(|part| is_of(layer, part));
        if let Some(name) = layers.into_iter().flatten().find(is_unknown) {
            return Err(Error::invalid(format!("this rank's cache has no layer {name:?}")));
        }
        let marks = parts.map(|(group, part)| match group.kind {
            _ if layers.is_some_and(|names| !names.contains(&part.name)) => 0,
            GroupKind::Full if tokens == offered_tokens => tokens,
            GroupKind::Full => tokens - tokens % group.tokens_per_block,
            GroupKind::Window { .. } | GroupKind::State => 0,
        });
        Ok(Self(marks.collect()))
    }

    fn tokens(&self, part: usize) -> u32 {
        self.0.get(part).copied().unwrap_or(0)
    }

    /// The further of the two, part by part.
    pub fn join(&self, other: &Self) -> Self {
        let parts = 0..self.0.len().max(other.0.len());
        Self(parts.map(|part| self.tokens(part).max(other.tokens(part))).collect())
    }

    /// Whether some part has come further than in `other`.
    pub fn exceeds(&self, other: &Self) -> bool {
        self.0.iter().enumerate().any(|(part, tokens)| *tokens > other.tokens(part))
    }

    pub fn furthest(&self) -> u32 {
        self.0.iter().copied().max().unwrap_or(0)
    }
}

impl Increment {
    /// Those of `tokens` that it takes of one part.
    pub(super) fn of(&self, part: usize, tokens: &Range<u32>) -> Range<u32> {
        let end = self.until.as_ref().map_or(u32::MAX, |mark| mark.tokens(part));
        tokens.start.max(self.since.tokens(part))..tokens.end.min(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::{BlockId, Span, Strides, Wanted};
    use crate::plan::Plan;
    use crate::transfer::Transfer;

    const LAYERS: [&str; 5] = ["a", "b", "c", "window", "mixer"];
    const POOL: u32 = 64;

    fn layout(tokens_per_block: u32, heads: Span) -> Layout {
        let mut regions = 0..;
        let mut group = |kind, names: &[&str]| {
            let token = u64::from(heads.len);
            let block = token * u64::from(tokens_per_block);
            let strides = Strides { block, kernel_block: block, token, shard: 1 };
            let part = |name: &&str| {
                Part::new(*name, "u8", heads, Span::whole(1), strides)
                    .at(regions.next().unwrap(), 0)
            };
            Group::new(kind, tokens_per_block, POOL, names.iter().map(part).collect())
        };
        let groups = vec![
            group(GroupKind::Window { tokens: 8 }, &["window"]),
            group(GroupKind::Full, &["a", "b", "c"]),
            group(GroupKind::State, &["mixer.conv"]),
        ];
        Layout::new("toy", groups)
    }

    fn tables(rng: &mut fastrand::Rng) -> Vec<Vec<BlockId>> {
        let table = |_| {
            let mut blocks = Vec::from_iter(0..POOL);
            rng.shuffle(&mut blocks);
            blocks
        };
        (0..3).map(table).collect()
    }

    /// The region, the source and the target of each byte.
    fn bytes(transfer: &Transfer) -> impl Iterator<Item = (u32, u64, u64)> {
        transfer.runs().flat_map(|run| {
            (0..run.bytes)
                .map(move |n| (run.source.region, run.source.offset + n, run.target.offset + n))
        })
    }

    #[test]
    fn increments_copy_what_the_whole_does_once_and_only_what_is_final() {
        let (mut rng, mut early_bytes) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let (block, tokens) = (rng.u32(1..=6), rng.u32(1..=POOL));
            let remote = layout(block, Span::whole(2));
            let local = layout(rng.u32(1..=6), Span { start: 1, len: 1, total: 2 });
            let plan = Plan::new(&local, 1, 2, std::slice::from_ref(&remote)).unwrap();
            let (offered, hit) = (tables(&mut rng), rng.u32(..tokens));
            let wanted = tables(&mut rng).into_iter().map(|it| Wanted::new(hit..tokens, it));
            let wanted = Vec::from_iter(wanted);

            let (mut since, mut computed, mut copied) = (Mark::default(), [0; 5], Vec::new());
            for _ in 0..rng.u32(..8) {
                let (step, layer) = (rng.u32(..=tokens), rng.usize(..=LAYERS.len()));
                let layers = LAYERS.get(layer).map(|name| BTreeSet::from([name.to_string()]));
                for at in (0..LAYERS.len()).filter(|at| layers.is_none() || *at == layer) {
                    computed[at] = step.max(computed[at]);
                }
                let until = Mark::of(&remote, step, tokens, layers.as_ref()).unwrap().join(&since);
                let known = remote.final_blocks(until.furthest(), offered.clone()).unwrap();
                let increment = Increment { since, until: Some(until.clone()) };
                let transfer = plan.increment(0, tokens, &known, &wanted, &increment).unwrap();
                assert_eq!(plan.moves_any(0, &wanted, &increment), transfer.bytes() > 0);
                for (region, source, _) in bytes(&transfer) {
                    assert!((1..=3).contains(&region), "a window or a state moved early");
                    let (id, within) = (source as u32 / 2 / block, source as u32 / 2 % block);
                    let position = offered[1].iter().position(|it| *it == id).unwrap() as u32;
                    assert!(position * block + within < computed[region as usize - 1]);
                }
                copied.extend(bytes(&transfer));
                since = until;
            }
            early_bytes += copied.len();
            let rest = Increment { since, until: None };
            copied.extend(bytes(&plan.increment(0, tokens, &offered, &wanted, &rest).unwrap()));
            let mut whole =
                Vec::from_iter(bytes(&plan.transfer(0, tokens, &offered, &wanted).unwrap()));
            whole.sort_unstable();
            copied.sort_unstable();
            assert_eq!(copied, whole);
        }
        assert!(early_bytes > 1000, "{early_bytes}");
    }

    #[test]
    fn a_mark_beyond_the_offer_or_the_layout_is_refused() {
        let layout = layout(4, Span::whole(2));
        let plan = Plan::new(&layout, 0, 1, std::slice::from_ref(&layout)).unwrap();
        let fits = |mark: &[u32]| plan.check_mark(0, &Mark(mark.into()), 10).is_ok();
        assert_eq!([&[10; 5][..], &[10; 6], &[0, 11]].map(fits), [true, false, false]);
    }
}
