//! Gives every token, head and cell byte of a consumer's parts exactly one source.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::ops::Range;

use crate::layout::{Group, GroupKind, Layout, Part, Slice};

// The largest hybrid models, gathered from 64 ranks into one, stay below a quarter of each.
const MAX_PIECES: usize = 1 << 19;
const MAX_COMPARISONS: usize = 1 << 27;

/// A part, and where it was found.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub rank: usize,
    pub group_index: u32,
    /// Among the parts of all groups.
    pub part_index: u32,
    pub group: &'a Group,
    pub part: &'a Part,
}

/// The same heads and cell bytes of every token that two views have in common.
pub(super) struct Piece<'a> {
    pub source: View<'a>,
    pub target: View<'a>,
    pub heads: Range<u32>,
    pub bytes: Range<u32>,
    /// Whether opaque pages are taken apart, by the target's columns.
    pub by_rows: bool,
}

impl<'a> Piece<'a> {
    /// All of two views that hold the same.
    pub fn whole(source: View<'a>, target: View<'a>) -> Self {
        let Part { shard, cell, .. } = source.part;
        Self { source, target, heads: shard.range(), bytes: cell.range(), by_rows: false }
    }
}

pub(super) fn views(rank: usize, layout: &Layout) -> impl Iterator<Item = View<'_>> {
    let groups = (0..).zip(&layout.groups);
    let parts = groups.flat_map(|(index, it)| it.parts.iter().map(move |part| (index, it, part)));
    (0..).zip(parts).map(move |(part_index, (group_index, group, part))| View {
        rank,
        group_index,
        part_index,
        group,
        part,
    })
}

pub(super) fn unlike_names(local: &Layout, remote: &[Layout]) -> Option<String> {
    let mut remote = remote.iter().enumerate();
    remote.find_map(|(rank, layout)| same("model", &local.model, &layout.model, rank).err())
}

/// Cuts `local` into disjoint pieces that leave nothing out, each held by one remote view.
pub(super) fn cover<'a>(
    local: &'a Layout,
    rank: u32,
    remote: &'a [Layout],
) -> Result<Vec<Piece<'a>>, String> {
    let mut by_name = HashMap::<&str, Vec<View>>::new();
    for (source, layout) in remote.iter().enumerate() {
        layout.check_form().map_err(|cause| format!("producer rank {source}: {cause}"))?;
        views(source, layout)
            .for_each(|view| by_name.entry(&view.part.name).or_default().push(view));
    }
    let mut cutter = Cutter { by_name, reader: rank as usize, ..Cutter::default() };
    // The first cut finds the ranks that alone hold something. Those are read in any case, so the
    // second takes replicated parts from them too.
    cutter.cut(local)?;
    cutter.preferred = std::mem::take(&mut cutter.sole_holders);
    cutter.cut(local)
}

#[derive(Default)]
struct Cutter<'a> {
    by_name: HashMap<&'a str, Vec<View<'a>>>,
    reader: usize,
    preferred: BTreeSet<usize>,
    sole_holders: BTreeSet<usize>,
    comparisons: usize,
}

impl<'a> Cutter<'a> {
    fn cut(&mut self, local: &'a Layout) -> Result<Vec<Piece<'a>>, String> {
        let mut pieces = Vec::new();
        for target in views(self.reader, local) {
            self.cut_view(target, &mut pieces)
                .map_err(|cause| format!("part `{}`: {cause}", target.part.name))?;
        }
        Ok(pieces)
    }

    /// Covers the view's tokens in each of the slices into which the producer divides them.
    fn cut_view(&mut self, target: View<'a>, pieces: &mut Vec<Piece<'a>>) -> Result<(), String> {
        let (deal, mut candidates) = self.candidates(target)?;
        candidates.sort_by_key(|view| view.group.slice.rank);
        self.comparisons += deal.ranks as usize;
        for rank in (0..deal.ranks).filter(|&rank| target.group.slice.meets(Slice { rank, ..deal }))
        {
            let before = |rank| candidates.partition_point(|view| view.group.slice.rank < rank);
            let holders = &candidates[before(rank)..before(rank + 1)];
            self.cut_slice(target, holders, pieces).map_err(|cause| match deal.ranks {
                1 => cause,
                ranks => format!("among the tokens of context rank {rank} of {ranks}: {cause}"),
            })?;
        }
        Ok(())
    }

    /// Takes the largest piece at the first corner of what is uncovered, until nothing is.
    fn cut_slice(
        &mut self,
        target: View<'a>,
        candidates: &[View<'a>],
        pieces: &mut Vec<Piece<'a>>,
    ) -> Result<(), String> {
        let mut uncovered = vec![(target.part.shard.range(), target.part.cell.range())];
        while let Some((heads, bytes)) = uncovered.pop() {
            self.comparisons += candidates.len();
            if pieces.len() >= MAX_PIECES || self.comparisons > MAX_COMPARISONS {
                return Err("the producer's layouts are too fragmented to plan".into());
            }
            let source = self.choose(candidates, heads.start, bytes.start).ok_or_else(|| {
                format!(
                    "no producer rank holds head or channel {} (cell byte {}); this rank needs \
                     {:?} of {}",
                    heads.start,
                    bytes.start,
                    target.part.shard.range(),
                    target.part.shard.total
                )
            })?;
            check_whole_pages(target.part, source)?;
            let last_head = heads.end.min(source.part.shard.range().end);
            let last_byte = bytes.end.min(source.part.cell.range().end);
            let taken = heads.start..last_head;
            let rest =
                [(last_head..heads.end, bytes.clone()), (taken.clone(), last_byte..bytes.end)];
            uncovered.extend(rest.into_iter().filter(|(a, b)| !a.is_empty() && !b.is_empty()));
            let (bytes, by_rows) = (bytes.start..last_byte, moves_by_rows(target, source)?);
            pieces.push(Piece { source, target, heads: taken, bytes, by_rows });
        }
        Ok(())
    }

    /// How the producer deals out the tokens, and its views that hold some of `target`, once all of
    /// its name are known to match it.
    fn candidates(&mut self, target: View) -> Result<(Slice, Vec<View<'a>>), String> {
        let Part { name, shard, cell, .. } = target.part;
        let namesakes =
            self.by_name.get(&name[..]).ok_or("no producer rank has a part so named")?;
        self.comparisons += namesakes.len();
        namesakes.iter().try_for_each(|source| check_alike(target, *source))?;
        let (first, deal) = (namesakes[0].rank, namesakes[0].group.slice);
        if let Some(other) = namesakes.iter().find(|view| !view.group.slice.deals_like(deal)) {
            return Err(format!(
                "producer ranks share out the tokens differently: rank {first} has {deal:?}, and \
                 rank {} has {:?}",
                other.rank, other.group.slice
            ));
        }
        let overlaps = |view: &&View| view.part.shard.meets(*shard) && view.part.cell.meets(*cell);
        Ok((deal, namesakes.iter().filter(overlaps).copied().collect()))
    }

    /// The readers of one head are neighbouring ranks, so taking turns spreads them evenly.
    fn choose(&mut self, candidates: &[View<'a>], head: u32, byte: u32) -> Option<View<'a>> {
        let holds = |view: &&View| {
            view.part.shard.range().contains(&head) && view.part.cell.range().contains(&byte)
        };
        let mut replicas: Vec<_> = candidates.iter().filter(holds).collect();
        if let [only] = replicas[..] {
            self.sole_holders.insert(only.rank);
        }
        if replicas.iter().any(|view| self.preferred.contains(&view.rank)) {
            replicas.retain(|view| self.preferred.contains(&view.rank));
        }
        Some(*replicas[self.reader.checked_rem(replicas.len())?])
    }
}

fn check_alike(target: View, source: View) -> Result<(), String> {
    let (ours, theirs, rank) = (target.part, source.part, source.rank);
    let is_state = |view: View| view.group.kind == GroupKind::State;
    if is_state(target) != is_state(source) {
        return same("the group's kind", target.group.kind, source.group.kind, rank);
    }
    same("dtype", &ours.dtype, &theirs.dtype, rank)?;
    let packing = |part: &Part| part.opaque.clone().unwrap_or_else(|| "not opaque".into());
    if ours.opaque != theirs.opaque {
        return Err(differs("opaque packing", packing(ours), packing(theirs), rank));
    }
    let geometry = || {
        if !is_state(target) {
            same("tokens_per_cell", ours.tokens_per_cell, theirs.tokens_per_cell, rank)?;
        }
        same("head or channel count (shard.total)", ours.shard.total, theirs.shard.total, rank)?;
        same("head size in bytes (cell.total)", ours.cell.total, theirs.cell.total, rank)
    };
    geometry().map_err(|cause| if ours.opaque.is_some() { split_page(cause) } else { cause })
}

fn check_whole_pages(ours: &Part, source: View) -> Result<(), String> {
    if ours.opaque.is_none() {
        return Ok(());
    }
    same("shard", ours.shard.range(), source.part.shard.range(), source.rank)
        .and_then(|()| same("cell", ours.cell.range(), source.part.cell.range(), source.rank))
        .map_err(split_page)
}

/// A cell holds a rank's own tokens, so between unlike slices it may be another cell at each end.
fn moves_by_rows(target: View, source: View) -> Result<bool, String> {
    let (ours, theirs, part) = (target.group.slice, source.group.slice, target.part);
    let keeps_whole = |tokens| ours.in_cells_of(tokens).and(theirs.in_cells_of(tokens)).is_some();
    if ours.deals_like(theirs) || keeps_whole(part.tokens_per_cell) {
        return Ok(false);
    }
    if part.rows(&part.columns).is_some_and(|rows| keeps_whole(part.tokens_per_cell / rows)) {
        return Ok(true);
    }
    let [ours, theirs] = [ours, theirs].map(|Slice { ranks, interleave, .. }| match ranks {
        1 => "one rank holds all tokens".into(),
        _ => format!("{ranks} ranks take {interleave} tokens at a time"),
    });
    Err(format!(
        "{} of {} tokens would have to be split: {ours} here, but {theirs} on the producer; use \
         equal settings, or an interleave that is a multiple of {1}",
        if part.opaque.is_some() { "an opaque page" } else { "a cell" },
        part.tokens_per_cell
    ))
}

fn split_page(cause: String) -> String {
    format!("an opaque page would have to be split: {cause}")
}

fn same<T: Debug + PartialEq>(field: &str, ours: T, theirs: T, rank: usize) -> Result<(), String> {
    if ours == theirs { Ok(()) } else { Err(differs(field, ours, theirs, rank)) }
}

fn differs<T: Debug>(field: &str, ours: T, theirs: T, rank: usize) -> String {
    format!("{field} is {ours:?} here, but {theirs:?} on producer rank {rank}")
}
