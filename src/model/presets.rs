//! Well-known models, each stated by the few config keys that shape its cache.

use serde_json::{Value, json};

use crate::Error;

type Preset = (&'static str, fn() -> Value);

pub(super) const PRESETS: [Preset; 11] = [
    ("Qwen2.5-7B", || attention("qwen2", 28, [28, 4], 128)),
    ("Qwen3-0.6B", || attention("qwen3", 28, [16, 8], 128)),
    ("Llama-3.1-8B", || attention("llama", 32, [32, 8], 128)),
    ("Llama-3.1-70B", || attention("llama", 80, [64, 8], 128)),
    ("gpt-oss-20b", || with(attention("gpt_oss", 24, [64, 8], 64), json!({"sliding_window": 128}))),
    ("Gemma-4-26B-A4B", gemma_4),
    ("DeepSeek-V3", || latent("deepseek_v3")),
    ("DeepSeek-V3.2", || latent("deepseek_v32")),
    ("DeepSeek-V4-Flash", deepseek_v4_flash),
    ("Nemotron-3-Nano-30B", nemotron_3_nano),
    ("Qwen3.5-35B-A3B", qwen_3_5),
];

/// Finds a preset by its name in any letter case, with any punctuation.
pub(super) fn find(name: &str) -> Option<(&'static str, Value)> {
    let (name, config) = PRESETS.iter().find(|(preset, _)| squashed(preset) == squashed(name))?;
    Some((name, config()))
}

pub(super) fn not_found(name: &str) -> Error {
    let names = PRESETS.map(|(preset, _)| preset);
    let likeness = |preset: &str| strsim::sorensen_dice(&squashed(preset), &squashed(name));
    let nearest = names.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = nearest.filter(|preset| likeness(preset) > 0.6);
    Error::config(format!(
        "model {name:?} is not a file, a folder or a preset{}. Give a config.json, its folder, \
         or one of: {}",
        hint.map(|preset| format!(" (the nearest is {preset})")).unwrap_or_default(),
        names.join(", ")
    ))
}

fn squashed(name: &str) -> String {
    name.to_lowercase().replace(['-', '_', '.', ' '], "")
}

pub(super) fn with(mut config: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    config
}

fn attention(model_type: &str, layers: u32, [heads, kv_heads]: [u32; 2], head_dim: u32) -> Value {
    json!({
        "model_type": model_type, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim,
    })
}

fn latent(model_type: &str) -> Value {
    json!({
        "model_type": model_type, "num_hidden_layers": 61,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    })
}

fn gemma_4() -> Value {
    let period = [&["sliding_attention"; 5][..], &["full_attention"]].concat();
    let more = json!({
        "layer_types": period.repeat(5), "sliding_window": 1024,
        "num_global_key_value_heads": 2, "global_head_dim": 512,
    });
    with(attention("gemma4", 30, [16, 8], 256), more)
}

fn deepseek_v4_flash() -> Value {
    let ratios = [vec![0, 0], [4, 128].repeat(20), vec![4]].concat();
    json!({
        "model_type": "deepseek_v4", "num_hidden_layers": 43, "compress_ratios": ratios,
        "head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "sliding_window": 128,
    })
}

fn nemotron_3_nano() -> Value {
    let pattern = ["MEMEM*E".repeat(5), "MEMEMEM*E".into(), "ME".repeat(4)].concat();
    let more = json!({
        "hybrid_override_pattern": pattern, "conv_kernel": 4,
        "mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128,
    });
    with(attention("nemotron_h", 52, [32, 2], 128), more)
}

fn qwen_3_5() -> Value {
    let more = json!({
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32",
        "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128,
    });
    with(attention("qwen3_5_moe", 40, [16, 2], 256), more)
}
