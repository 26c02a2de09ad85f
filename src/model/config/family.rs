//! The architectures whose caches are known. Anything else is refused, never taken for dense.

use serde_json::Value;

use super::keys::{Keys, quoted, word};
use crate::Error;

/// Architectures that read the same keys in the same way.
#[derive(Clone, Copy)]
pub(super) enum Scheme {
    /// Keys and values for each head, in full or in a window.
    Attention(Windows),
    /// The same, under Step's names for the keys.
    Step,
    /// Llama 4's attention within chunks, with full attention between.
    Chunked,
    /// Attention whose heads `block_configs` states layer by layer.
    Blocks,
    /// Full and windowed attention, each with its own sizes of keys and of values.
    TwoShapes,
    /// Keys and values for each head, and index keys in the layers that are sparse.
    Indexed,
    /// One latent vector a token, and an indexer if attention is sparse.
    Latent,
    /// DeepSeek-V4's compressed latents.
    Compressed,
    /// Mamba2 layers, perhaps with attention between them.
    Mamba2,
    /// Gated delta net layers, with attention between them.
    DeltaNet,
    /// Kimi delta attention layers, with latent attention between them.
    Kda,
}

/// Which layers use `sliding_window` when there is no `layer_types`.
#[derive(Clone, Copy)]
pub(super) enum Windows {
    All,
    /// With `use_sliding_window`: those from `max_window_layers` on.
    Upper,
    /// All but every nth, unless `sliding_window_pattern` has another n.
    AllButEvery(u32),
    /// Only `layer_types` can say.
    Listed,
}

/// A `model_type`, with the values that Transformers assumes for keys that a config leaves out.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub name: &'static str,
    pub scheme: Scheme,
    defaults: Defaults,
}

type Defaults = &'static [(&'static str, u32)];

pub(super) const HEADS: &str = "num_attention_heads";
pub(super) const KV_HEADS: &str = "num_key_value_heads";
pub(super) const HEAD_DIM: &str = "head_dim";
pub(super) const WINDOW: &str = "sliding_window";
pub(super) const CHUNK: &str = "attention_chunk_size";
pub(super) const SPARSE_CONFIG: &str = "sparse_attention_config";

const DENSE: Scheme = Scheme::Attention(Windows::All);

const fn alternating(period: u32) -> Scheme {
    Scheme::Attention(Windows::AllButEvery(period))
}

const FAMILIES: &[(&[&str], Scheme, Defaults)] = &[
    (&["llama", "phi", "phi3", "granite", "granitemoe", "olmo", "olmo2", "olmoe"], DENSE, &[]),
    (&["cohere", "internlm2", "nemotron", "apertus", "arcee"], DENSE, &[]),
    (&["gpt2", "gptj", "gpt_neox", "opt", "bloom"], DENSE, &[]),
    (&["stablelm"], DENSE, &[(KV_HEADS, 32)]),
    (&["starcoder2"], DENSE, &[(KV_HEADS, 2)]),
    (&["mistral", "ministral"], DENSE, &[(KV_HEADS, 8), (WINDOW, 4096)]),
    (&["mixtral", "phimoe", "glm4_moe"], DENSE, &[(KV_HEADS, 8)]),
    (&["ministral3", "minimax_m2", "seed_oss"], DENSE, &[(KV_HEADS, 8), (HEAD_DIM, 128)]),
    (&["glm", "glm4"], DENSE, &[(KV_HEADS, 2), (HEAD_DIM, 128)]),
    (&["qwen2", "mimo"], Scheme::Attention(Windows::Upper), &[(KV_HEADS, 32)]),
    (&["qwen2_vl", "qwen2_5_vl"], Scheme::Attention(Windows::Upper), &[(KV_HEADS, 8)]),
    (&["qwen3", "qwen3_vl"], Scheme::Attention(Windows::Upper), &[(KV_HEADS, 32), (HEAD_DIM, 128)]),
    (&["qwen2_moe", "qwen3_vl_moe"], Scheme::Attention(Windows::Listed), &[(KV_HEADS, 16)]),
    (&["qwen3_moe"], DENSE, &[(KV_HEADS, 4)]),
    (&["smollm3"], Scheme::Attention(Windows::Listed), &[(KV_HEADS, 4)]),
    (&["cohere2", "olmo3"], alternating(4), &[(WINDOW, 4096)]),
    (&["gpt_oss"], alternating(2), &[(KV_HEADS, 8), (HEAD_DIM, 64), (WINDOW, 128)]),
    (&["gemma"], DENSE, &[(KV_HEADS, 16), (HEAD_DIM, 256)]),
    (&["gemma2"], alternating(2), &[(KV_HEADS, 4), (HEAD_DIM, 256), (WINDOW, 4096)]),
    (&["gemma3"], alternating(6), &[(HEADS, 8), (KV_HEADS, 4), (HEAD_DIM, 256), (WINDOW, 4096)]),
    (
        &["gemma3n"],
        alternating(5),
        &[(KV_HEADS, 2), (HEAD_DIM, 256), (WINDOW, 512), ("num_kv_shared_layers", 15)],
    ),
    (
        &["gemma4"],
        Scheme::Attention(Windows::Listed),
        &[(KV_HEADS, 4), (HEAD_DIM, 256), (WINDOW, 512), ("global_head_dim", 512)],
    ),
    (&["step3p5", "step3p7"], Scheme::Step, &[(KV_HEADS, 8), (HEAD_DIM, 128)]),
    (&["llama4"], Scheme::Chunked, &[(KV_HEADS, 8), (HEAD_DIM, 128), (CHUNK, 8192)]),
    (&["nemotron-nas"], Scheme::Blocks, &[]),
    (&["mimo_v2_flash", "mimo_v2"], Scheme::TwoShapes, &[]),
    (
        &["minimax_m3", "minimax_m3_vl"],
        Scheme::Indexed,
        &[(KV_HEADS, 4), (HEAD_DIM, 128), ("index_head_dim", 128)],
    ),
    (&["deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "minicpm3"], Scheme::Latent, &[]),
    (&["deepseek_v32", "glm_moe_dsa"], Scheme::Latent, &[("index_head_dim", 128)]),
    (&["deepseek_v4"], Scheme::Compressed, &[]),
    (&["nemotron_h"], Scheme::Mamba2, &[(KV_HEADS, 8), (HEAD_DIM, 128)]),
    (&["mamba2", "granitemoehybrid"], Scheme::Mamba2, &[]),
    (&["qwen3_next", "qwen3_5_moe"], Scheme::DeltaNet, &[(KV_HEADS, 2), (HEAD_DIM, 256)]),
    (&["qwen3_5"], Scheme::DeltaNet, &[(KV_HEADS, 4), (HEAD_DIM, 256)]),
    (&["kimi_linear", "kimi_k3"], Scheme::Kda, &[]),
];

impl Family {
    /// The family that `text`, the language model within `root`, says it is of.
    pub fn of(root: Keys, text: Keys) -> Result<Self, Error> {
        let stated = |keys: Keys<'_>| {
            let class = || Some(("architectures", keys.get("architectures")?.get(0)?.clone()));
            keys.get("model_type").map(|value| ("model_type", value.clone())).or_else(class)
        };
        let (keys, (key, value)) = [text, root]
            .into_iter()
            .find_map(|keys| Some((keys, stated(keys)?)))
            .ok_or_else(|| root.missing("model_type"))?;
        Self::named(&value).ok_or_else(|| {
            let complaint = format!(
                "is {}, an architecture whose cache is not known. docs/models.md lists those that \
                 are; if every layer keeps plain keys and values, set model_type to \"llama\" in a \
                 copy of the file",
                quoted(&value)
            );
            keys.wrong(key, complaint)
        })
    }

    /// By `model_type`, such as `gemma3_text`, or by class, such as `Gemma3ForCausalLM`.
    fn named(value: &Value) -> Option<Self> {
        let squashed = |name: &str| name.replace(['_', '-'], "");
        let stated = squashed(&word(value)?);
        let suffixes = ["text", "forcausallm", "forconditionalgeneration"];
        let stem = suffixes.iter().find_map(|end| stated.strip_suffix(end)).unwrap_or(&stated);
        let stem = match stem {
            "decilm" if stem != stated => "nemotronnas",
            "minimaxm3sparse" => "minimaxm3",
            stem => stem,
        };
        FAMILIES.iter().find_map(|&(names, scheme, defaults)| {
            let name = names.iter().find(|name| squashed(name) == stem)?;
            Some(Self { name, scheme, defaults })
        })
    }

    pub fn default(&self, key: &str) -> Option<u32> {
        self.defaults.iter().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }

    /// Refuses keys that would change the cache in a way that this family's reader does not see.
    pub fn refuse_foreign_keys(&self, keys: Keys) -> Result<(), Error> {
        const UNREAD: &[&str] =
            &["cla_share_factor", "cross_attention_layers", "dsa_config", "is_encoder_decoder"];
        let scheme = self.scheme;
        let read_elsewhere = [
            // MiMo-V2 repeats its window under this name.
            (CHUNK, matches!(scheme, Scheme::Chunked | Scheme::TwoShapes)),
            ("block_configs", matches!(scheme, Scheme::Blocks)),
            ("hybrid_layer_pattern", matches!(scheme, Scheme::TwoShapes)),
            (SPARSE_CONFIG, matches!(scheme, Scheme::Indexed)),
            ("linear_attn_config", matches!(scheme, Scheme::Kda)),
            ("index_topk_freq", matches!(scheme, Scheme::Latent)),
            ("index_topk_pattern", matches!(scheme, Scheme::Latent)),
            ("kv_lora_rank", matches!(scheme, Scheme::Latent | Scheme::Compressed | Scheme::Kda)),
            ("index_topk", matches!(scheme, Scheme::Latent | Scheme::Compressed)),
            ("compress_ratios", matches!(scheme, Scheme::Compressed)),
            ("hybrid_override_pattern", matches!(scheme, Scheme::Mamba2)),
            ("layers_block_type", matches!(scheme, Scheme::Mamba2)),
            ("mamba_d_state", matches!(scheme, Scheme::Mamba2)),
            ("ssm_state_size", matches!(scheme, Scheme::Mamba2)),
            ("linear_conv_kernel_dim", matches!(scheme, Scheme::DeltaNet)),
            ("per_layer_config", matches!(scheme, Scheme::Attention(_) | Scheme::Step)),
            (
                WINDOW,
                matches!(
                    scheme,
                    Scheme::Attention(_) | Scheme::Step | Scheme::TwoShapes | Scheme::Compressed
                ),
            ),
        ];
        let foreign = read_elsewhere.into_iter().filter(|(_, read)| !read).map(|(key, _)| key);
        self.refuse(keys, UNREAD.iter().copied().chain(foreign))
    }

    /// Refuses the first of `unread` that is set.
    pub fn refuse(
        &self,
        keys: Keys,
        unread: impl IntoIterator<Item = &'static str>,
    ) -> Result<(), Error> {
        let set = |key: &&str| keys.get(key).is_some_and(|value| *value != Value::Bool(false));
        match unread.into_iter().find(set) {
            Some(key) => Err(keys.wrong(
                key,
                format!("is set, and the cache of a {} model with it is not known", self.name),
            )),
            None => Ok(()),
        }
    }
}
