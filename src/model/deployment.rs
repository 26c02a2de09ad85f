//! One instance of a model: its ranks, and each one's layout.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::groups::{CacheGroup, groups};
use super::page::{Page, pages};
use super::placement::{Placement, place};
use super::{Arrangement, Model};
use crate::Error;
use crate::layout::{Group, Layout, Slice};
use crate::memory::{Cache, Region};

/// A model's cache, spread over the ranks of a prefill or a decode instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "(Model, Arrangement)", try_from = "(Model, Arrangement)")]
pub struct Deployment {
    model: Model,
    arrangement: Arrangement,
    pub(super) groups: Vec<CacheGroup>,
    /// For each stage, the memory that a block takes on one of its ranks.
    block_bytes: Vec<u64>,
}

impl Deployment {
    /// Spreads `model` as `arrangement` says.
    ///
    /// # Errors
    /// Names the heads that do not divide among the ranks, the block size that does not suit the
    /// model, or the stage that would hold no cache.
    pub fn new(model: &Model, arrangement: Arrangement) -> Result<Self, Error> {
        arrangement.check()?;
        let groups = groups(&model.geometry, &arrangement)?;
        let mut this = Self { model: model.clone(), arrangement, groups, block_bytes: Vec::new() };
        for stage in 0..arrangement.pp {
            let placement = this.place(stage * arrangement.tp, 1)?;
            if placement.parts.iter().all(Vec::is_empty) {
                return Err(Error::config(format!(
                    "stage {stage} of {} would hold no cache of this model's {} layers; \
                     use a smaller PP size",
                    arrangement.pp,
                    model.geometry.layers.len()
                )));
            }
            this.block_bytes.push(placement.block_bytes.iter().sum());
        }
        Ok(this)
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// How it is spread.
    pub fn arrangement(&self) -> Arrangement {
        self.arrangement
    }

    /// How many ranks there are, over all stages.
    pub fn ranks(&self) -> u32 {
        self.arrangement.tp * self.arrangement.pp
    }

    /// Tokens in a block of the first group, which is full attention if the model has any,
    /// over all the ranks that share them.
    pub fn tokens_per_block(&self) -> u32 {
        self.groups[0].tokens_per_entry()
    }

    /// The memory that one block of the pool takes on `rank`, with padding; 0 for no such rank.
    pub fn block_bytes(&self, rank: u32) -> u64 {
        self.block_bytes.get((rank / self.arrangement.tp) as usize).copied().unwrap_or(0)
    }

    /// The layout of `rank` with a pool of `blocks`, and the bytes in each of its regions.
    ///
    /// # Errors
    /// There is no such rank, or no memory could hold such a pool.
    pub fn layout(&self, rank: u32, blocks: u32) -> Result<(Layout, Vec<u64>), Error> {
        if rank >= self.ranks() {
            return Err(Error::config(format!("there is no rank {rank} among {}", self.ranks())));
        }
        if self.usable_blocks(blocks).is_empty() {
            return Err(Error::config(format!("a pool of {blocks} blocks has none to use")));
        }
        if self.block_bytes(rank).checked_mul(blocks.into()).is_none() {
            return Err(Error::config(format!("a pool of {blocks} blocks exceeds any memory")));
        }
        let Placement { parts, block_bytes } = self.place(rank, blocks)?;
        let group = |(group, parts): (&CacheGroup, _)| {
            let slice = Slice { rank: rank % group.slice.ranks, ..group.slice };
            let mut group = Group::new(group.kind, group.tokens_per_entry(), blocks, parts);
            (group.null_block, group.slice) = (self.null_block(), slice);
            group
        };
        let groups = self.groups.iter().zip(parts).map(group).collect();
        let region_bytes = block_bytes.iter().map(|bytes| bytes * u64::from(blocks)).collect();
        Ok((Layout::new(self.model.identity(), groups), region_bytes))
    }

    /// The cache of `rank` with a pool of `blocks`, in host memory that has not been touched yet.
    ///
    /// # Errors
    /// As for [`layout`](Self::layout), or the system refused the memory.
    pub fn allocate(&self, rank: u32, blocks: u32) -> Result<Cache, Error> {
        let (layout, region_bytes) = self.layout(rank, blocks)?;
        Cache::new(
            layout,
            region_bytes.into_iter().map(Region::allocate).collect::<Result<_, _>>()?,
        )
    }

    fn place(&self, rank: u32, blocks: u32) -> Result<Placement, Error> {
        let at = &self.arrangement;
        let layers = stage_layers(self.model.geometry.layers.len(), rank / at.tp, at.pp);
        let pages_of = |group: &CacheGroup| {
            let mut all = Vec::<Page>::new();
            for store in group.stores.iter().filter(|(layer, _)| layers.contains(layer)) {
                all.extend(pages(store, group, at, rank % at.tp)?);
            }
            Ok(all)
        };
        let groups = self.groups.iter().map(pages_of).collect::<Result<_, Error>>()?;
        Ok(place(groups, at.order, blocks))
    }
}

/// Splits evenly. As in vLLM, the layers left over go to the stages just before the last.
fn stage_layers(layers: usize, stage: u32, stages: u32) -> Range<usize> {
    let (stage, stages) = (stage as usize, stages as usize);
    let (each, left_over) = (layers / stages, layers % stages);
    let first_longer = stages - 1 - left_over;
    let start = |stage: usize| stage * each + stage.saturating_sub(first_longer).min(left_over);
    start(stage)..start(stage + 1)
}

impl From<Deployment> for (Model, Arrangement) {
    fn from(deployment: Deployment) -> Self {
        (deployment.model, deployment.arrangement)
    }
}

impl TryFrom<(Model, Arrangement)> for Deployment {
    type Error = Error;

    fn try_from((model, arrangement): (Model, Arrangement)) -> Result<Self, Error> {
        Self::new(&model, arrangement)
    }
}
