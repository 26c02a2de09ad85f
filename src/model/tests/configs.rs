//! What is read from presets and configs.

use serde_json::json;

use super::*;

fn changed(name: &str, more: Value) -> Value {
    presets::with(presets::find(name).unwrap().1, more)
}

#[test]
fn presets_have_the_published_sizes() {
    let cases: [(&str, &[&str]); 11] = [
        ("qwen2.5-7b", &["28 x kv 2048"]),
        ("qwen3-0.6b", &["28 x kv 4096"]),
        ("llama-3.1-8b", &["32 x kv 4096"]),
        ("LLAMA_3.1_70B", &["80 x kv 4096"]),
        ("gpt-oss-20b", &["12 x kv 2048 in 128", "12 x kv 2048"]),
        ("gemma-4-26b-a4b", &["25 x kv 8192 in 1024", "5 x kv 4096"]),
        ("deepseek-v3", &["61 x latent 1152"]),
        ("deepseek-v3.2", &["61 x latent 1152", "61 x indexer 132"]),
        (
            "deepseek-v4-flash",
            &[
                "43 x window 584 in 128",
                "21 x latent 584 per 4",
                "21 x compressor 8192 in 8",
                "21 x indexer 132 per 4",
                "21 x indexer.compressor 2048 in 8",
                "20 x latent 584 per 128",
                "20 x compressor 4096 in 128",
            ],
        ),
        ("nemotron-3-nano-30b", &["23 x state 2134016", "6 x kv 1024"]),
        ("qwen3.5-35b-a3b", &["30 x state 2146304", "10 x kv 2048"]),
    ];
    for (name, expected) in cases {
        assert_eq!(census(&preset(name, None)), expected, "{name}");
    }
    assert_eq!(preset("qwen3-0.6b", None).bytes_per_token(), 114_688);
    assert_eq!(preset("llama-3.1-70b", None).bytes_per_token(), 327_680);
}

#[test]
fn the_kv_dtype_changes_attention_and_never_a_state() {
    let in_fp8 = |name| census(&preset(name, Some(KvDtype::Fp8)));
    assert_eq!(in_fp8("deepseek-v3"), ["61 x latent 576"]);
    assert_eq!(in_fp8("deepseek-v3.2"), ["61 x latent 656", "61 x indexer 132"]);
    assert_eq!(in_fp8("nemotron-3-nano-30b"), ["23 x state 2134016", "6 x kv 512"]);
    let plain = census(&preset("deepseek-v4-flash", Some(KvDtype::Bf16)));
    assert_eq!(plain[..2], ["43 x window 1024 in 128", "21 x latent 1024 per 4"]);
}

#[test]
fn the_dtype_is_the_models_and_not_its_quantisation() {
    let dtype = |more| model(small("llama", more)).kv_dtype();
    assert_eq!(dtype(json!({"quantization_config": {"quant_method": "fp8"}})), KvDtype::Bf16);
    assert_eq!(dtype(json!({"torch_dtype": "float8_e4m3fn"})), KvDtype::Bf16);
    assert_eq!(dtype(json!({"torch_dtype": "torch.Float32"})), KvDtype::Fp32);
    let nested = json!({"dtype": "FP16", "text_config": small("llama", json!({}))});
    assert_eq!(model(nested).kv_dtype(), KvDtype::Fp16);
}

#[test]
fn other_models_of_the_families_are_worked_out() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let gemma_3 = json!({"model_type": "gemma3", "text_config": {
        "model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024,
    }});
    let gemma_4 = json!({"layer_types": [sliding, full, sliding, full], "sliding_window": 9});
    let exceptions =
        json!({"per_layer_config": {"01": {"head_dim": 512, "num_key_value_heads": 1}}});
    let gemma_4 = |more| presets::with(small("gemma4_text", gemma_4.clone()), more);
    let qwen_window = json!({"sliding_window": 9, "max_window_layers": 3});
    let used = presets::with(qwen_window.clone(), json!({"use_sliding_window": true}));
    let listed =
        json!({"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": null});
    let cases: [(Value, &[&str]); 13] = [
        (small("llama", json!({"num_key_value_heads": null})), &["4 x kv 2048"]),
        (
            small("", json!({"model_type": null, "architectures": ["LlamaForCausalLM"]})),
            &["4 x kv 512"],
        ),
        (small("Llama", json!({"num_hidden_layers": 4.0, "head_dim": "32"})), &["4 x kv 256"]),
        (small("mistral", json!({"sliding_window": 9})), &["4 x kv 512 in 9"]),
        (small("mistral", json!({"sliding_window": null})), &["4 x kv 512"]),
        (small("qwen2", qwen_window), &["4 x kv 512"]),
        (small("qwen2", used), &["3 x kv 512", "1 x kv 512 in 9"]),
        (gemma_3, &["29 x kv 4096 in 1024", "5 x kv 4096"]),
        (gemma_4(json!({"num_kv_shared_layers": 2})), &["1 x kv 2048 in 9", "1 x kv 4096"]),
        (gemma_4(exceptions), &["2 x kv 2048 in 9", "2 x kv 2048"]),
        (changed("deepseek-v3", json!({"model_type": "kimi_k2"})), &["61 x latent 1152"]),
        (changed("nemotron-3-nano-30b", listed), &["1 x state 2134016", "1 x kv 1024"]),
        (
            changed(
                "qwen3.5-35b-a3b",
                json!({"model_type": "qwen3_next", "mamba_ssm_dtype": null}),
            ),
            &["30 x state 1097728", "10 x kv 2048"],
        ),
    ];
    for (config, expected) in cases {
        assert_eq!(census(&model(config.clone())), expected, "{config}");
    }
}

#[test]
fn a_cache_that_cannot_be_worked_out_is_refused_by_name() {
    let llama = |more| small("llama", more);
    let cases = [
        (json!([1]), "a JSON object, not [1]"),
        (json!({"num_hidden_layers": 2}), "model_type is missing"),
        (small("jamba", json!({})), "model_type is \"jamba\""),
        (json!({"text_config": small("mllama_text", json!({}))}), "text_config.model_type is"),
        (llama(json!({"kv_lora_rank": 512})), "kv_lora_rank is set"),
        (llama(json!({"attention_chunk_size": 8192})), "attention_chunk_size is set"),
        (llama(json!({"layer_types": vec!["conv"; 4]})), "layer_types[0] is \"conv\""),
        (llama(json!({"layer_types": ["full_attention"]})), "1 entries, but there are 4 layers"),
        (llama(json!({"layer_types": vec!["sliding_attention"; 4]})), "sliding_window is missing"),
        (llama(json!({"per_layer_config": {"0": {"skip": true}}})), "per_layer_config must"),
        (llama(json!({"num_hidden_layers": 0})), "num_hidden_layers is 0"),
        (llama(json!({"num_key_value_heads": 3})), "num_key_value_heads is 3"),
        (llama(json!({"hidden_size": 100})), "hidden_size is 100"),
        (llama(json!({"torch_dtype": "int3"})), "torch_dtype is \"int3\""),
        (changed("deepseek-v3", json!({"kv_lora_rank": null})), "kv_lora_rank is missing"),
        (changed("deepseek-v4-flash", json!({"compress_ratios": vec![2; 43]})), "ratios[0] is 2"),
        (
            changed("nemotron-3-nano-30b", json!({"hybrid_override_pattern": "X".repeat(52)})),
            "hybrid_override_pattern has 'X'",
        ),
    ];
    for (config, cause) in cases {
        let error = refusal(config);
        assert!(error.contains(cause), "{error}");
    }
}

/// Of every key at any depth, and of each list's first entry.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(&str, &Value)> = match value {
        Value::Object(keys) => keys.iter().map(|(key, value)| (key.as_str(), value)).collect(),
        _ => value.get(0).map(|first| ("0", first)).into_iter().collect(),
    };
    let below = |(key, child): (&str, &Value)| {
        let tails = pointers(child).into_iter().chain([String::new()]);
        tails.map(|tail| format!("/{key}{tail}")).collect::<Vec<_>>()
    };
    children.into_iter().flat_map(below).collect()
}

#[test]
fn no_value_of_any_key_panics() {
    let values = [json!(null), json!(0), json!(1), json!(-1), json!(1.5), json!("x"), json!([])];
    let large = [json!(1 << 14), json!(u32::MAX), json!(u64::MAX)];
    let mut deployed = 0;
    let presets = presets::PRESETS.map(|(_, config)| config());
    for config in presets.into_iter().chain(per_layer::SAMPLES.map(|sample| sample())) {
        for pointer in pointers(&config) {
            for value in values.iter().chain(&large) {
                let mut config = config.clone();
                *config.pointer_mut(&pointer).unwrap() = value.clone();
                let layout = Model::from_config(config, None)
                    .and_then(|model| Deployment::new(&model, Arrangement::tp(2)))
                    .and_then(|deployment| deployment.layout(1, u32::MAX));
                deployed += u32::from(layout.is_ok());
            }
        }
    }
    assert!(deployed > 0);
}

#[test]
fn a_deployment_survives_a_trip_to_another_process_and_is_checked_there() {
    let model = preset("nemotron-3-nano-30b", Some(KvDtype::Fp8));
    let sent = Deployment::new(&model, Arrangement::tp(4)).unwrap();
    let text = serde_json::to_string(&sent).unwrap();
    let received: Deployment = serde_json::from_str(&text).unwrap();
    assert_eq!(received.layout(3, 9), sent.layout(3, 9));
    assert!(serde_json::from_str::<Deployment>(&text.replace("\"tp\":4", "\"tp\":0")).is_err());
}
