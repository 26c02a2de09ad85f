//! The flags by which commands are told a model and the two sides of a handoff.

use super::{Arrangement, AxisOrder, ConvOrder, Deployment, KvDtype, KvPlacement, Model};
use crate::Error;

const DEFAULT_TOKENS: u32 = 2048;

/// Beyond any model's context, and still planned at once.
const MAX_TOKENS: i64 = 1 << 24;

/// Flags that name a model.
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct ModelArgs {
    /// A preset such as llama-3.1-8b, a Hugging Face config.json, or its folder
    #[arg(long)]
    pub model: Option<String>,
    /// The cache's element type [default: the one that the config declares, else the model's, else bf16]
    #[arg(long, value_name = "TYPE", ignore_case = true, alias = "kv-cache-dtype")]
    pub kv_dtype: Option<KvDtype>,
}

impl ModelArgs {
    /// Loads the model.
    ///
    /// # Errors
    /// None was named, or as for [`Model::load`].
    pub fn load(&self) -> Result<Model, Error> {
        let model = self.model.as_deref().ok_or_else(|| {
            Error::config("--model is needed: a preset such as llama-3.1-8b, or a config.json")
        })?;
        Model::load(model, self.kv_dtype)
    }
}

/// Flags that describe a request and the two instances that it passes between.
#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
pub(crate) struct HandoffArgs {
    /// Prefill's tensor-parallel size [default: 1]
    #[arg(long, value_name = "N")]
    prefill_tp: Option<u32>,
    /// Decode's tensor-parallel size [default: 1]
    #[arg(long, value_name = "N")]
    decode_tp: Option<u32>,
    /// Tokens in the request [default: 2048]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_TOKENS))]
    tokens: Option<u32>,

    /// Prefill's pipeline stages [default: 1]
    #[arg(long, value_name = "N")]
    prefill_pp: Option<u32>,
    /// How many of prefill's TP ranks share out the tokens, as vLLM's -dcp [default: 1]
    #[arg(long, value_name = "N")]
    prefill_dcp: Option<u32>,
    /// Tokens in a row that go to one of those ranks [default: 1]
    #[arg(long, value_name = "TOKENS")]
    prefill_interleave: Option<u32>,
    /// Prefill's order of layer, block, head and token [default: lbhn]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    prefill_layout: Option<AxisOrder>,
    /// Where prefill keeps keys and values [default: together]
    #[arg(long, value_name = "WHERE", ignore_case = true)]
    prefill_kv: Option<KvPlacement>,
    /// Prefill's order of a conv state's axes [default: rows-first]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    prefill_conv: Option<ConvOrder>,
    /// Tokens in a block of prefill's [default: 16, or what the model needs]
    #[arg(long, value_name = "TOKENS")]
    prefill_block_size: Option<u32>,
    /// Tokens in a kernel block of prefill's, if a block holds several
    #[arg(long, value_name = "TOKENS")]
    prefill_kernel_block_size: Option<u32>,

    /// Decode's pipeline stages [default: 1]
    #[arg(long, value_name = "N")]
    decode_pp: Option<u32>,
    /// How many of decode's TP ranks share out the tokens, as vLLM's -dcp [default: 1]
    #[arg(long, value_name = "N")]
    decode_dcp: Option<u32>,
    /// Tokens in a row that go to one of those ranks [default: 1]
    #[arg(long, value_name = "TOKENS")]
    decode_interleave: Option<u32>,
    /// Decode's order of layer, block, head and token [default: lbhn]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    decode_layout: Option<AxisOrder>,
    /// Where decode keeps keys and values [default: together]
    #[arg(long, value_name = "WHERE", ignore_case = true)]
    decode_kv: Option<KvPlacement>,
    /// Decode's order of a conv state's axes [default: rows-first]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    decode_conv: Option<ConvOrder>,
    /// Tokens in a block of decode's [default: 16, or what the model needs]
    #[arg(long, value_name = "TOKENS")]
    decode_block_size: Option<u32>,
    /// Tokens in a kernel block of decode's, if a block holds several
    #[arg(long, value_name = "TOKENS")]
    decode_kernel_block_size: Option<u32>,
}

impl HandoffArgs {
    /// Whether none of these flags was given.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Tokens in the request.
    pub fn tokens(&self) -> u32 {
        self.tokens.unwrap_or(DEFAULT_TOKENS)
    }

    /// How prefill is arranged.
    pub fn prefill(&self) -> Arrangement {
        Arrangement {
            tp: self.prefill_tp.unwrap_or(1),
            pp: self.prefill_pp.unwrap_or(1),
            dcp: self.prefill_dcp.unwrap_or(1),
            interleave: self.prefill_interleave.unwrap_or(1),
            tokens_per_block: self.prefill_block_size,
            tokens_per_kernel_block: self.prefill_kernel_block_size,
            order: self.prefill_layout.unwrap_or_default(),
            kv: self.prefill_kv.unwrap_or_default(),
            conv: self.prefill_conv.unwrap_or_default(),
        }
    }

    /// How decode is arranged.
    pub fn decode(&self) -> Arrangement {
        Arrangement {
            tp: self.decode_tp.unwrap_or(1),
            pp: self.decode_pp.unwrap_or(1),
            dcp: self.decode_dcp.unwrap_or(1),
            interleave: self.decode_interleave.unwrap_or(1),
            tokens_per_block: self.decode_block_size,
            tokens_per_kernel_block: self.decode_kernel_block_size,
            order: self.decode_layout.unwrap_or_default(),
            kv: self.decode_kv.unwrap_or_default(),
            conv: self.decode_conv.unwrap_or_default(),
        }
    }

    /// The prefill and the decode instance of `model`.
    ///
    /// # Errors
    /// As for [`Deployment::new`], with the name of the side.
    pub fn deployments(&self, model: &Model) -> Result<(Deployment, Deployment), Error> {
        let deploy = |side, arrangement| {
            Deployment::new(model, arrangement)
                .map_err(|cause| Error::config(format!("{side}: {cause}")))
        };
        Ok((deploy("prefill", self.prefill())?, deploy("decode", self.decode())?))
    }
}
