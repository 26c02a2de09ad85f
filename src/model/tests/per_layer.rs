//! Configs that say in a way of their own what each layer keeps. Sizes follow vLLM 0.35's models.

use super::presets::with;
use super::*;
use crate::layout::Span;

pub(super) const SAMPLES: [fn() -> Value; 7] = [llama_4, glm, kimi, minimax, step, mimo, nemotron];

fn llama_4() -> Value {
    small("llama4_text", json!({"attention_chunk_size": 32, "no_rope_layers": []}))
}

fn glm() -> Value {
    json!({
        "model_type": "glm_moe_dsa", "num_hidden_layers": 8, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "index_topk_freq": 4, "index_skip_topk_offset": 3,
    })
}

pub(super) fn kimi() -> Value {
    json!({"model_type": "kimi_k3", "text_config": {
        "model_type": "kimi_linear", "num_hidden_layers": 4,
        "kv_lora_rank": 96, "qk_rope_head_dim": 32,
        "linear_attn_config": {
            "kda_layers": [1, 2, 4], "full_attn_layers": [3],
            "num_heads": 4, "head_dim": 64, "short_conv_kernel_size": 4,
        },
    }})
}

fn minimax() -> Value {
    let sparse = json!({
        "sparse_attention_freq": [0, 1, 1, 1], "sparse_disable_index_value": [0, 1, 1, 1],
        "sparse_index_dim": 48, "sparse_num_index_heads": 2, "use_sparse_attention": true,
    });
    small("minimax_m3", json!({"sparse_attention_config": sparse}))
}

fn step() -> Value {
    let (full, sliding) = ("full_attention", "sliding_attention");
    json!({
        "model_type": "step3p7", "num_hidden_layers": 4, "sliding_window": 9,
        "num_attention_heads": 8, "num_attention_groups": 2, "att_impl_type": "GQA",
        "layer_types": [full, sliding, sliding, sliding, full],
        "attention_other_setting": {"num_attention_heads": 12, "num_attention_groups": 2},
    })
}

fn mimo() -> Value {
    let more = json!({
        "hybrid_layer_pattern": [0, 1, 1, 1], "head_dim": 48, "v_head_dim": 32,
        "swa_num_key_value_heads": 4, "swa_head_dim": 48, "swa_v_head_dim": 32,
        "sliding_window_size": 9, "sliding_window": 9, "attention_chunk_size": 9,
    });
    small("mimo_v2_flash", more)
}

fn nemotron() -> Value {
    let block = |group: Option<u32>| json!({"attention": {"n_heads_in_group": group, "no_op": group.is_none()}});
    let blocks = [Some(2), None, Some(8), Some(2)].map(block);
    small("nemotron-nas", json!({"block_configs": blocks, "num_key_value_heads": null}))
}

fn set(mut config: Value, pointer: &str, value: Value) -> Value {
    *config.pointer_mut(pointer).unwrap() = value;
    config
}

/// The layers that keep a store of which `chosen` holds.
fn layers_with(config: Value, chosen: fn(&Store) -> bool) -> Vec<usize> {
    let layers = model(config).geometry.layers;
    (0..layers.len()).filter(|layer| layers[*layer].iter().any(chosen)).collect()
}

#[test]
fn each_family_has_vllms_sizes() {
    let mimo_7b = json!({"sliding_window": 9, "max_window_layers": 3});
    let mimo_7b = |more| with(small("mimo", mimo_7b.clone()), more);
    let by_class =
        |config, class| with(config, json!({"model_type": null, "architectures": [class]}));
    let minimax_vl = json!({
        "model_type": "minimax_m3_vl",
        "text_config": by_class(minimax(), "MiniMaxM3SparseForCausalLM"),
    });
    let resaved = json!({"layer_types": vec!["minimax_m3_sparse"; 4], "index_head_dim": 16});
    let step_vl = json!({"text_config": with(step(), json!({"model_type": "step3p5"}))});
    let cases: [(Value, &[&str]); 16] = [
        (llama_4(), &["3 x kv 1024 in 31", "1 x kv 1024"]),
        (small("llama4", json!({})), &["3 x kv 1024 in 8191", "1 x kv 1024"]),
        (small("llama4", json!({"attention_chunk_size": null})), &["4 x kv 1024"]),
        (glm(), &["8 x latent 1152", "4 x indexer 132"]),
        // 3 rows of 3 x 256 bf16 channels, and 4 heads of 64 x 64 in fp32.
        (kimi(), &["3 x state 70144", "1 x latent 256"]),
        (minimax(), &["4 x kv 1024", "3 x indexer 96"]),
        (minimax_vl, &["4 x kv 1024", "3 x indexer 96"]),
        (small("minimax_m3_vl_text", resaved), &["4 x kv 1024", "4 x indexer 32"]),
        (step(), &["1 x kv 1024", "3 x kv 1024 in 9"]),
        (step_vl, &["1 x kv 1024", "3 x kv 1024 in 9"]),
        (mimo(), &["1 x kv 320", "3 x kv 640 in 9"]),
        (set(mimo(), "/swa_v_head_dim", json!(null)), &["1 x kv 320", "3 x kv 768 in 9"]),
        (mimo_7b(json!({})), &["4 x kv 512"]),
        (mimo_7b(json!({"use_sliding_window": true})), &["3 x kv 512", "1 x kv 512 in 9"]),
        (nemotron(), &["2 x kv 1024", "1 x kv 256"]),
        (by_class(nemotron(), "DeciLMForCausalLM"), &["2 x kv 1024", "1 x kv 256"]),
    ];
    for (config, expected) in cases {
        assert_eq!(census(&model(config.clone())), expected, "{config}");
    }
}

#[test]
fn fp8_leaves_states_and_index_keys_as_they_are() {
    let in_fp8 = |config| census(&Model::from_config(config, Some(KvDtype::Fp8)).unwrap());
    assert_eq!(in_fp8(glm()), ["8 x latent 656", "4 x indexer 132"]);
    assert_eq!(in_fp8(kimi()), ["3 x state 70144", "1 x latent 128"]);
    assert_eq!(in_fp8(minimax()), ["4 x kv 512", "3 x indexer 96"]);
}

#[test]
fn the_right_layers_keep_each_store() {
    let indexers = |more| layers_with(with(glm(), more), |store| store.name == "indexer");
    assert_eq!(indexers(json!({})), [0, 1, 2, 6]);
    assert_eq!(indexers(json!({"index_skip_topk_offset": null})), [0, 1, 5]);
    assert_eq!(indexers(json!({"index_topk_pattern": "FSSFSSSF"})), [0, 3, 7]);
    assert_eq!(indexers(json!({"index_topk_pattern": (["F", "S"].repeat(4))})), [0, 2, 4, 6]);
    let types = ["full", "shared", "shared", "shared"].repeat(2);
    assert_eq!(indexers(json!({"indexer_types": types, "index_topk_pattern": "FFFFFFFF"})), [0, 4]);

    let full = |config| layers_with(config, |store| store.kind == GroupKind::Full);
    assert_eq!(full(llama_4()), [3]);
    assert_eq!(full(with(llama_4(), json!({"no_rope_layers": [0, 1, 0, 1]}))), [0, 2]);
    assert_eq!(full(with(llama_4(), json!({"no_rope_layer_interval": 2}))), [1, 3]);
    assert_eq!(full(kimi()), [2]);
    assert_eq!(full(nemotron()), [0, 2, 3]);
}

#[test]
fn blocks_are_sized_as_in_vllm() {
    let block = |config, tp| {
        Deployment::new(&model(config), Arrangement::tp(tp)).unwrap().tokens_per_block()
    };
    // A state is as large as 274, 137 and 68.5 tokens, and a block a multiple of 128.
    assert_eq!([1, 2, 4].map(|tp| block(kimi(), tp)), [384, 256, 128]);
    assert_eq!(block(minimax(), 1), 128);
    // A full layer has half the heads of a windowed one, until ranks hold one head of each.
    assert_eq!([1, 4].map(|tp| block(mimo(), tp)), [32, 16]);
}

#[test]
fn keys_and_narrower_values_part_where_the_key_ends() {
    let apart = Arrangement { kv: KvPlacement::Apart, ..Arrangement::tp(1) };
    let (layout, _) = Deployment::new(&model(mimo()), apart).unwrap().layout(0, 4).unwrap();
    let cells: Vec<_> = layout.groups[0].parts.iter().map(|part| part.cell).collect();
    assert_eq!(cells, [(0, 96), (96, 64)].map(|(start, len)| Span { start, len, total: 160 }));
}

#[test]
fn a_malformed_or_ambiguous_config_is_refused_by_its_key() {
    let linear = |key, value| set(kimi(), &format!("/text_config/linear_attn_config{key}"), value);
    let sparse = |key, value| set(minimax(), &format!("/sparse_attention_config/{key}"), value);
    let attention = |value| set(nemotron(), "/block_configs/2/attention", value);
    let dsa =
        json!({"text_config": with(kimi()["text_config"].clone(), json!({"dsa_config": {}}))});
    let cases = [
        (with(llama_4(), json!({"attention_chunk_size": 1})), "attention_chunk_size is 1"),
        (with(llama_4(), json!({"no_rope_layers": [1, 2, 1, 0]})), "no_rope_layers[1] is 2"),
        (
            with(llama_4(), json!({"layer_types": vec!["chunked_attention"; 4]})),
            "layer_types[3] contradicts no_rope_layers",
        ),
        (with(glm(), json!({"index_topk_freq": 0})), "index_topk_freq is 0"),
        (with(glm(), json!({"index_topk_pattern": "FSS"})), "index_topk_pattern must have"),
        (with(glm(), json!({"indexer_types": vec!["half"; 8]})), "indexer_types[0] is \"half\""),
        (linear("", json!(3)), "text_config.linear_attn_config is 3; expected an object"),
        (linear("/head_dim", json!(null)), "text_config.linear_attn_config.head_dim is missing"),
        (linear("/kda_layers", json!([0, 1, 3])), "kda_layers[0] is 0"),
        (linear("/kda_layers", json!([1, 2, 3, 4])), "full_attn_layers both list layer 3"),
        (linear("/kda_layers", json!([1, 2])), "full_attn_layers both leave out layer 4"),
        (dsa, "text_config.dsa_config is set"),
        (sparse("sparse_attention_freq", json!([1])), "config.sparse_attention_freq has 1 entries"),
        (sparse("use_sparse_attention", json!(false)), "use_sparse_attention is false"),
        (sparse("sparse_disable_index_value/2", json!(0)), "sparse_disable_index_value[2] is 0"),
        (with(step(), json!({"num_key_value_heads": 4})), "num_key_value_heads is 4, but"),
        (with(step(), json!({"num_attention_groups": 3})), "num_attention_groups is 3"),
        (with(step(), json!({"att_impl_type": "MFA"})), "att_impl_type is"),
        (
            with(step(), json!({"attention_other_setting": {"head_dim": 64}})),
            "attention_other_setting.head_dim is 64",
        ),
        (with(mimo(), json!({"hybrid_layer_pattern": null})), "hybrid_layer_pattern is missing"),
        (with(mimo(), json!({"swa_head_dim": null})), "swa_head_dim is missing"),
        (attention(json!(null)), "block_configs[2].attention is missing"),
        (attention(json!({"n_heads_in_group": 3})), "[2].attention.n_heads_in_group is 3"),
        (attention(json!({"window_length": 9})), "[2].attention.window_length is set"),
        (with(mimo(), json!({"model_type": "llama"})), "attention_chunk_size is set"),
        (with(minimax(), json!({"model_type": "llama"})), "sparse_attention_config is set"),
    ];
    for (config, cause) in cases {
        let error = refusal(config);
        assert!(error.contains(cause), "{cause}: {error}");
    }
}
