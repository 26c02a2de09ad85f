//! From two layouts to the bytes that move between them.
//!
//! A [`Plan`] is built once per producer, and says which rank supplies each of this rank's heads
//! and tokens. With a request's block tables it gives a [`Transfer`].

mod block_set;
mod bundle;
mod cover;
mod fit;
mod fuse;
mod held;
mod mark;
mod packing;
mod walk;

use std::collections::BTreeSet;
use std::ops::Range;

use self::bundle::{Bundle, Bundles, Share};
pub(crate) use self::fit::Fit;
#[doc(hidden)]
pub use self::held::HeldBytes;
pub(crate) use self::held::PayloadMap;
pub(crate) use self::mark::{Increment, Mark};
pub use self::packing::Packing;
use crate::error::{Error, ErrorKind};
use crate::layout::{BlockId, Group, Layout, Wanted, repeated};
use crate::transfer::{Ends, Transfer};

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
    pub(crate) fit: Fit,
}

/// One producer rank.
#[derive(Clone, Debug)]
struct Source {
    /// Its groups, without their parts.
    groups: Vec<Group>,
    part_count: usize,
    bundles: Vec<Bundle>,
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
        let plan = Self::taking_turn(local, rank, remote)?;
        plan.fit.check_names().map(|()| plan)
    }

    /// Where there are replicas, consecutive turns read different ones. Whether the models' names
    /// matter is the caller's to say.
    pub(crate) fn taking_turn(local: &Layout, turn: u32, remote: &[Layout]) -> Result<Self, Error> {
        local.check_form().map_err(Error::config)?;
        let mut bundles: Vec<_> = remote.iter().map(|_| Bundles::default()).collect();
        let names = cover::unlike_names(local, remote);
        let pieces = cover::cover(local, turn, remote).map_err(|cause| match &names {
            Some(names) => incompatible(format!("{names}; and {cause}")),
            None => incompatible(cause),
        })?;
        pieces.iter().for_each(|piece| bundles[piece.source.rank].add(piece));
        let source = |(layout, bundles): (&Layout, Bundles)| Source {
            groups: layout
                .groups
                .iter()
                .map(|group| Group { parts: Vec::new(), ..*group })
                .collect(),
            part_count: layout.groups.iter().map(|group| group.parts.len()).sum(),
            bundles: bundles.finish(),
        };
        let sources = remote.iter().zip(bundles).map(source).collect();
        Ok(Self {
            local: local.clone(),
            overlays: local.overlays(),
            sources,
            fit: Fit::new(names, &pieces),
        })
    }

    /// The producer ranks that a pull of `wanted` reads, in order.
    pub fn sources(&self, wanted: &[Wanted]) -> Vec<u32> {
        let is_used = |bundle: &Bundle| bundle.has_any_of(&self.loaded(bundle, wanted));
        let ranks = (0..).zip(&self.sources);
        ranks
            .filter(|(_, source)| source.bundles.iter().any(is_used))
            .map(|(rank, _)| rank)
            .collect()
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
        self.check_wanted(wanted, offered_tokens)?;
        self.increment(source, offered_tokens, offered, wanted, &Increment::default())
    }

    /// As [`transfer`](Self::transfer), for some of an offer. `wanted` has passed
    /// [`check_wanted`](Self::check_wanted).
    pub(crate) fn increment(
        &self,
        source: u32,
        offered_tokens: u32,
        offered: &[Vec<BlockId>],
        wanted: &[Wanted],
        increment: &Increment,
    ) -> Result<Transfer, Error> {
        self.check_tables(source, offered)?;
        let groups = &self.sources[source as usize].groups;
        let refuse = |cause| refusal(source, cause);

        let (mut batches, mut entries) = (Vec::new(), 0);
        for (bundle, share) in self.shares(source, wanted, increment) {
            let Ends { source: from, target: to } = bundle.groups();
            check_offered(&groups[from], bundle, offered_tokens, &offered[from], &share.tokens)
                .map_err(|cause| refuse(format!("group {from}: {cause}")))?;
            let tables = Ends { source: &offered[from][..], target: &wanted[to].blocks[..] };
            for batch in bundle.batches(&share, tables) {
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

    /// Whether a pull of `wanted` has anything to read in this increment.
    pub(crate) fn moves_any(&self, source: u32, wanted: &[Wanted], increment: &Increment) -> bool {
        self.shares(source, wanted, increment).next().is_some()
    }

    fn shares(
        &self,
        source: u32,
        wanted: &[Wanted],
        increment: &Increment,
    ) -> impl Iterator<Item = (&Bundle, Share)> {
        let bundles = self.sources.get(source as usize).into_iter().flat_map(|it| &it.bundles);
        bundles.flat_map(|bundle| {
            let shares = bundle.shares(&self.loaded(bundle, wanted), increment);
            shares.into_iter().map(move |share| (bundle, share))
        })
    }

    fn loaded(&self, bundle: &Bundle, wanted: &[Wanted]) -> Range<u32> {
        let to = bundle.groups().target;
        wanted.get(to).map_or(0..0, |it| self.local.groups[to].loaded(it))
    }

    /// A mark that could grow without end would keep its pull without end.
    pub(crate) fn check_mark(&self, source: u32, mark: &Mark, tokens: u32) -> Result<(), Error> {
        let parts = self.sources.get(source as usize).map_or(0, |it| it.part_count);
        if mark.0.len() <= parts && mark.furthest() <= tokens {
            return Ok(());
        }
        let cause = format!("it has advanced beyond its {parts} parts of {tokens} tokens");
        Err(refusal(source, cause))
    }

    /// Whether producer rank `source` exists, and `offered` has a table for each of its groups.
    fn check_tables(&self, source: u32, offered: &[Vec<BlockId>]) -> Result<(), Error> {
        let cause = match self.sources.get(source as usize).map(|it| it.groups.len()) {
            Some(groups) if groups == offered.len() => return Ok(()),
            Some(groups) => format!("it offers {} block tables for {groups} groups", offered.len()),
            None => format!("there are only {} ranks", self.sources.len()),
        };
        Err(refusal(source, cause))
    }

    pub(crate) fn check_wanted(&self, wanted: &[Wanted], offered_tokens: u32) -> Result<(), Error> {
        self.local.check_wanted(wanted, offered_tokens)?;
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
    bundle: &Bundle,
    offered_tokens: u32,
    table: &[BlockId],
    tokens: &Range<u32>,
) -> Result<(), String> {
    // A window's first block may hold older tokens too, or, if a pull filled it, anything.
    let kept = group.kept(offered_tokens);
    if bundle.source_cell(tokens.start) < bundle.source_cell(kept.start) {
        return Err(format!("tokens {tokens:?} are wanted, but its window keeps only {kept:?}"));
    }
    group.real_entries(table, tokens).map(drop)
}

fn incompatible(cause: String) -> Error {
    Error::new(ErrorKind::Incompatible, cause)
}
