//! Models in which some layers keep a state of fixed size.

use super::keys::Keys;
use super::{Layers, Reader};
use crate::Error;
use crate::model::KvDtype;
use crate::model::store::{Projection, State, Store, Units};

const MAX_CONV_KERNEL: u32 = 64;

#[derive(Clone, Copy)]
enum Mixer {
    Attention,
    Recurrent,
    FeedForward,
}

const MIXERS: &[(&str, Mixer)] = &[
    ("full_attention", Mixer::Attention),
    ("attention", Mixer::Attention),
    ("linear_attention", Mixer::Recurrent),
    ("mamba", Mixer::Recurrent),
    ("mlp", Mixer::FeedForward),
    ("moe", Mixer::FeedForward),
];

impl Reader<'_> {
    pub(super) fn mamba2(&self) -> Result<Layers, Error> {
        let (keys, pure) = (self.keys, self.family.name == "mamba2");
        let count = keys.dimension(&["mamba_num_heads", "mamba_n_heads", "num_heads"])?;
        let head_dim =
            keys.dimension(if pure { &["head_dim"] } else { &["mamba_head_dim", "mamba_d_head"] })?;
        let state_size = keys.dimension(&["ssm_state_size", "mamba_d_state", "state_size"])?;
        let groups = keys.dimension(&["n_groups", "mamba_n_groups"])?;
        let assumed =
            if self.family.name == "nemotron_h" { KvDtype::Fp32 } else { self.model_dtype };
        let dtype = keys.dtype("mamba_ssm_cache_dtype")?.unwrap_or(assumed);

        let heads = Units { noun: "Mamba heads", count, replicate: false };
        // B and C belong to a group of heads, and go to every rank that has one of those heads.
        let groups = Units { noun: "Mamba groups", count: groups, replicate: true };
        let state = State {
            projections: [
                Projection { name: "x", units: heads, channels_per_unit: head_dim },
                Projection { name: "b", units: groups, channels_per_unit: state_size },
                Projection { name: "c", units: groups, channels_per_unit: state_size },
            ],
            conv_rows: conv_rows(keys, &["conv_kernel", "mamba_d_conv"])?,
            conv_dtype: self.model_dtype,
            heads,
            head_bytes: head_dim * state_size * dtype.bytes(),
            dtype,
        };
        let mixers = if pure { vec![Mixer::Recurrent; self.layers] } else { self.mamba_mixers()? };
        self.interleave(mixers, &state)
    }

    pub(super) fn delta_net(&self) -> Result<Layers, Error> {
        let units = |noun, key| {
            Ok::<_, Error>(Units { noun, count: self.keys.dimension(&[key])?, replicate: false })
        };
        let key_heads = units("linear attention key heads", "linear_num_key_heads")?;
        let heads = units("linear attention value heads", "linear_num_value_heads")?;
        let key_dim = self.keys.dimension(&["linear_key_head_dim"])?;
        let value_dim = self.keys.dimension(&["linear_value_head_dim"])?;
        let dtype = self.keys.dtype("mamba_ssm_dtype")?.unwrap_or(self.model_dtype);
        let state = State {
            projections: [
                Projection { name: "q", units: key_heads, channels_per_unit: key_dim },
                Projection { name: "k", units: key_heads, channels_per_unit: key_dim },
                Projection { name: "v", units: heads, channels_per_unit: value_dim },
            ],
            conv_rows: conv_rows(self.keys, &["linear_conv_kernel_dim"])?,
            conv_dtype: self.model_dtype,
            heads,
            head_bytes: key_dim * value_dim * dtype.bytes(),
            dtype,
        };
        let interval = self.assumed(&["full_attention_interval"])?.unwrap_or(4) as usize;
        let periodic = |ordinal: usize| match ordinal % interval {
            0 => Mixer::Attention,
            _ => Mixer::Recurrent,
        };
        let listed = self.layer_types("layer_types", MIXERS)?;
        self.interleave(listed.unwrap_or_else(|| (1..=self.layers).map(periodic).collect()), &state)
    }

    /// Kimi-K3 and Kimi-Linear. vLLM keeps their states in fp32.
    pub(super) fn kda(&self) -> Result<Layers, Error> {
        let key = "linear_attn_config";
        let linear = self.keys.object(key)?.ok_or_else(|| self.keys.missing(key))?;
        let count = linear.dimension(&["num_heads"])?;
        let heads = Units { noun: "linear attention heads", count, replicate: false };
        let head_dim = linear.dimension(&["head_dim"])?;
        let projection = |name| Projection { name, units: heads, channels_per_unit: head_dim };
        let state = State {
            projections: ["q", "k", "v"].map(projection),
            conv_rows: conv_rows(linear, &["short_conv_kernel_size"])?,
            conv_dtype: self.model_dtype,
            heads,
            head_bytes: head_dim * head_dim * KvDtype::Fp32.bytes(),
            dtype: KvDtype::Fp32,
        };
        let recurrent = linear.layer_set("kda_layers", self.layers)?;
        let full = linear.layer_set("full_attn_layers", self.layers)?;
        let layer = |layer: usize| match (recurrent[layer], full[layer]) {
            (true, false) => Ok(vec![Store::state(state.clone())]),
            (false, true) => Ok(vec![self.latent_layer()?]),
            (twice, _) => {
                let lists = if twice { "both list" } else { "both leave out" };
                let complaint = format!("and full_attn_layers {lists} layer {}", layer + 1);
                Err(linear.wrong("kda_layers", complaint))
            }
        };
        (0..self.layers).map(layer).collect()
    }

    fn mamba_mixers(&self) -> Result<Vec<Mixer>, Error> {
        for key in ["layers_block_type", "layer_types"] {
            if let Some(listed) = self.layer_types(key, MIXERS)? {
                return Ok(listed);
            }
        }
        let key = "hybrid_override_pattern";
        let pattern = self.keys.word(key)?.ok_or_else(|| self.keys.missing(key))?;
        let letters = pattern.chars().count();
        if letters != self.layers {
            let complaint = format!("has {letters} letters, but there are {} layers", self.layers);
            return Err(self.keys.wrong(key, complaint));
        }
        let mixer = |letter: char| match letter.to_ascii_uppercase() {
            '*' => Ok(Mixer::Attention),
            'M' => Ok(Mixer::Recurrent),
            '-' | 'E' => Ok(Mixer::FeedForward),
            other => Err(self.keys.wrong(key, format!("has {other:?}; expected M, *, - or E"))),
        };
        pattern.chars().map(mixer).collect()
    }

    fn interleave(&self, mixers: Vec<Mixer>, state: &State) -> Result<Layers, Error> {
        let layer = |mixer| match mixer {
            Mixer::Attention => Ok(vec![self.full_layer()?]),
            Mixer::Recurrent => Ok(vec![Store::state(state.clone())]),
            Mixer::FeedForward => Ok(vec![]),
        };
        mixers.into_iter().map(layer).collect()
    }
}

/// A convolution keeps all of its inputs but the one to come.
fn conv_rows(keys: Keys, names: &[&str]) -> Result<u32, Error> {
    match keys.positive(names, MAX_CONV_KERNEL)? {
        None => Err(keys.missing(names[0])),
        Some(1) => Err(keys.wrong(names[0], "is 1; expected 2 or more")),
        Some(kernel) => Ok(kernel - 1),
    }
}
