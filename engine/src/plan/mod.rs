//! From two layouts to the bytes that move between them.
//!
//! A [`Plan`] is built once per producer, and says which rank supplies each of this rank's heads.
//! With a request's block tables it gives a [`Transfer`].

mod cover;
mod fuse;
mod held;
mod packing;
mod route;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

#[doc(hidden)]
pub use self::held::HeldBytes;
pub use self::packing::Packing;
use self::route::{Route, Routes};
use crate::layout::{BlockId, Group, Layout, Wanted, repeated};
use crate::transfer::{Ends, Transfer};
use crate::{Error, ErrorKind};

/// Bases and pages in one transfer. A million tokens in blocks of one need an eighth of it; only a
/// peer whose layout shreds every block comes near.
const MAX_TRANSFER_ENTRIES: usize = 1 << 23;

/// What one consumer rank reads from each rank of one producer. Its size follows the number of
/// parts, whatever the number of blocks.
#[derive(Clone, Debug)]
pub struct Plan {
    local: Layout,
    /// Sets of local groups in which equal block ids mean the same memory.
    overlays: BTreeSet<Vec<usize>>,
    sources: Vec<Source>,
}

/// One producer rank.
#[derive(Clone, Debug)]
struct Source {
    /// Its groups, without their parts.
    groups: Vec<Group>,
    routes: Vec<Route>,
}

impl Plan {
    /// Plans for consumer `rank` of `ranks`, whose cache is `local`, against a producer whose
    /// ranks have the layouts `remote`. Every local byte gets exactly one source, and consumer
    /// ranks spread over replicas.
    ///
    /// # Errors
    /// [`ErrorKind::Incompatible`], naming the field and both values, or what no rank holds.
    /// [`ErrorKind::Config`] if `local` is malformed or there is no such rank.
    pub fn new(local: &Layout, rank: u32, ranks: u32, remote: &[Layout]) -> Result<Self, Error> {
        if rank >= ranks {
            return Err(Error::config(format!("there is no rank {rank} among {ranks} ranks")));
        }
        Self::taking_turn(local, rank, remote)
    }

    /// Where there are replicas, consecutive turns read different ones.
    pub(crate) fn taking_turn(local: &Layout, turn: u32, remote: &[Layout]) -> Result<Self, Error> {
        local.check_form().map_err(Error::config)?;
        let mut routes: Vec<_> = remote.iter().map(|_| Routes::default()).collect();
        for piece in cover::cover(local, turn, remote).map_err(incompatible)? {
            routes[piece.source.rank].add(&piece);
        }
        let source = |(layout, routes): (&Layout, Routes)| Source {
            groups: layout
                .groups
                .iter()
                .map(|group| Group { parts: Vec::new(), ..*group })
                .collect(),
            routes: routes.finish(),
        };
        let sources = remote.iter().zip(routes).map(source).collect();
        Ok(Self { local: local.clone(), overlays: overlays(local), sources })
    }

    /// The producer ranks that a pull of `wanted` reads, in order.
    pub fn sources(&self, wanted: &[Wanted]) -> Vec<u32> {
        let is_used = |route: &Route| {
            wanted.get(route.groups().target).is_some_and(|wanted| !wanted.tokens.is_empty())
        };
        let ranks = (0..).zip(&self.sources);
        ranks
            .filter(|(_, source)| source.routes.iter().any(is_used))
            .map(|(rank, _)| rank)
            .collect()
    }

    /// The producer ranks that some pull could read.
    pub(crate) fn possible_sources(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.sources).filter(|(_, it)| !it.routes.is_empty()).map(|(rank, _)| rank)
    }

    /// What a pull of `wanted` copies from producer rank `source`, which holds `offered_tokens`
    /// tokens in the block tables `offered`. It lies within both layouts, whatever the arguments.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidRequest`]: `wanted` does not fit the local layout, or the producer's
    /// tables do not hold those tokens.
    pub fn transfer(
        &self,
        source: u32,
        offered_tokens: u32,
        offered: &[Vec<BlockId>],
        wanted: &[Wanted],
    ) -> Result<Transfer, Error> {
        self.local.check_wanted(wanted, offered_tokens)?;
        self.check_overlays(wanted)?;
        self.check_tables(source, offered)?;
        let Source { groups, routes } = &self.sources[source as usize];
        let refuse = |cause| refusal(source, cause);

        let (mut batches, mut entries) = (Vec::new(), 0);
        for route in routes {
            let Ends { source: from, target: to } = route.groups();
            let tokens = self.local.groups[to].loaded(&wanted[to]);
            if tokens.is_empty() {
                continue;
            }
            check_offered(&groups[from], route, offered_tokens, &offered[from], &tokens)
                .map_err(|cause| refuse(format!("group {from}: {cause}")))?;
            let tables = Ends { source: &offered[from][..], target: &wanted[to].blocks[..] };
            for batch in route.batches(&tokens, tables) {
                entries += batch.bases.len() + batch.pages.len();
                if entries > MAX_TRANSFER_ENTRIES {
                    return Err(refuse(format!(
                        "its layout cuts the request into more than {MAX_TRANSFER_ENTRIES} pieces"
                    )));
                }
                fuse::fuse(batch, &mut batches);
            }
        }
        Ok(Transfer { batches })
    }

    /// Whether producer rank `source` exists, and `offered` has a table for each of its groups.
    pub(crate) fn check_tables(&self, source: u32, offered: &[Vec<BlockId>]) -> Result<(), Error> {
        let cause = match self.sources.get(source as usize).map(|it| it.groups.len()) {
            Some(groups) if groups == offered.len() => return Ok(()),
            Some(groups) => format!("it offers {} block tables for {groups} groups", offered.len()),
            None => format!("there are only {} ranks", self.sources.len()),
        };
        Err(refusal(source, cause))
    }

    fn check_overlays(&self, wanted: &[Wanted]) -> Result<(), Error> {
        let written = |&index: &usize| {
            let (group, wanted) = (&self.local.groups[index], &wanted[index]);
            wanted.blocks[group.positions(&group.loaded(wanted))].iter().copied()
        };
        for groups in &self.overlays {
            if let Some(block) = repeated(groups.iter().flat_map(written)) {
                return Err(Error::invalid(format!(
                    "block {block} is wanted by two of the groups {groups:?}, which overlay the \
                     same memory"
                )));
            }
        }
        Ok(())
    }
}

fn refusal(source: u32, cause: String) -> Error {
    Error::invalid(format!("producer rank {source}: {cause}"))
}

/// Checks that a producer's group still holds `tokens`.
fn check_offered(
    group: &Group,
    route: &Route,
    offered_tokens: u32,
    table: &[BlockId],
    tokens: &Range<u32>,
) -> Result<(), String> {
    // A window's first block may hold older tokens too, or, if a pull filled it, anything.
    let kept = group.kept(offered_tokens);
    if route.source_cell(tokens.start) < route.source_cell(kept.start) {
        return Err(format!("tokens {tokens:?} are wanted, but its window keeps only {kept:?}"));
    }
    group.real_entries(table, tokens).map(drop)
}

/// The sets of groups that have a part whose every block starts at the same byte.
fn overlays(layout: &Layout) -> BTreeSet<Vec<usize>> {
    let mut tenants = HashMap::<_, BTreeSet<usize>>::new();
    for (index, group) in layout.groups.iter().enumerate() {
        for part in &group.parts {
            tenants
                .entry((part.region, part.offset, part.strides.block))
                .or_default()
                .insert(index);
        }
    }
    tenants.into_values().filter(|groups| groups.len() > 1).map(Vec::from_iter).collect()
}

fn incompatible(cause: String) -> Error {
    Error::new(ErrorKind::Incompatible, cause)
}
