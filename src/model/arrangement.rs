//! The choices that an instance makes about its cache.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Error;

const MAX_RANKS: u32 = 256;
pub(super) const MAX_BLOCK_TOKENS: u32 = 1 << 20;

/// How one instance shards a model's cache and lays it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Arrangement {
    /// Tensor-parallel size.
    pub tp: u32,
    /// Pipeline stages. Rank `r` is rank `r % tp` of stage `r / tp`.
    pub pp: u32,
    /// Decode context-parallel size, as in vLLM: each run of this many of a stage's ranks shares
    /// out the tokens of full attention, which they would otherwise all hold.
    #[serde(default = "one")]
    pub dcp: u32,
    /// Tokens in a row that go to one of those ranks.
    #[serde(default = "one")]
    pub interleave: u32,
    /// Tokens that a rank keeps in a scheduler's block. By default 16, or what the model needs.
    pub tokens_per_block: Option<u32>,
    /// Tokens in a kernel's block, where a scheduler's block holds several.
    pub tokens_per_kernel_block: Option<u32>,
    /// The order of the attention cache's axes.
    pub order: AxisOrder,
    /// Where keys and values lie.
    pub kv: KvPlacement,
    /// The order of a conv state's axes.
    pub conv: ConvOrder,
}

fn one() -> u32 {
    1
}

/// Layer, block, head and token (`n`), from the slowest axis to the fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AxisOrder {
    /// Layer, block, head, token (head-major)
    #[default]
    #[value(aliases = ["lbhnc", "hnd", "head-major"])]
    Lbhn,
    /// Layer, block, token, head (token-major)
    #[value(aliases = ["lbnhc", "nhd", "token-major"])]
    Lbnh,
    /// Layer, head, block, token
    #[value(alias = "lhbnc")]
    Lhbn,
    /// Block, layer, head, token
    #[value(alias = "blhnc")]
    Blhn,
    /// Block, layer, token, head
    #[value(alias = "blnhc")]
    Blnh,
    /// Block, head, layer, token
    #[value(alias = "bhlnc")]
    Bhln,
}

/// Where a layer's keys and values lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvPlacement {
    /// Each value follows its key
    #[default]
    Together,
    /// Keys and values lie as if they were two layers
    Apart,
}

/// The axes of a conv state, the slower first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ConvOrder {
    /// A row of channels for each past input (vLLM's SD)
    #[default]
    #[value(alias = "sd")]
    RowsFirst,
    /// The past inputs of each channel together (vLLM's DS)
    #[value(alias = "ds")]
    ChannelsFirst,
}

impl Default for Arrangement {
    fn default() -> Self {
        Self::tp(1)
    }
}

impl Arrangement {
    /// One stage of `tp` ranks, with every other choice at its default.
    pub fn tp(tp: u32) -> Self {
        Self {
            tp,
            pp: 1,
            dcp: 1,
            interleave: 1,
            tokens_per_block: None,
            tokens_per_kernel_block: None,
            order: AxisOrder::default(),
            kv: KvPlacement::default(),
            conv: ConvOrder::default(),
        }
    }

    /// The same with its axes in `order`.
    #[must_use]
    pub fn order(self, order: AxisOrder) -> Self {
        Self { order, ..self }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let Self { tp, pp, dcp, interleave, .. } = *self;
        if !(1..=MAX_RANKS).contains(&tp.saturating_mul(pp)) {
            return Err(Error::config(format!(
                "TP size {tp} and PP size {pp} must make from 1 to {MAX_RANKS} ranks"
            )));
        }
        if !tp.is_multiple_of(dcp) {
            return Err(Error::config(format!(
                "DCP size {dcp} does not divide TP size {tp}; it shares out the tokens among the \
                 TP ranks, and adds none"
            )));
        }
        if interleave == 0 {
            return Err(Error::config("the interleave is 0, and must be at least 1"));
        }
        let sizes = [self.tokens_per_block, self.tokens_per_kernel_block];
        match sizes.into_iter().flatten().find(|size| !(1..=MAX_BLOCK_TOKENS).contains(size)) {
            Some(size) => Err(Error::config(format!(
                "a block holds from 1 to {MAX_BLOCK_TOKENS} tokens, not {size}"
            ))),
            None => Ok(()),
        }
    }
}
