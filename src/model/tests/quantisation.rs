//! The cache type that a quantisation config declares. Outcomes follow vLLM 0.35.

use super::presets::with;
use super::*;

fn quantised(quantisation: Value) -> Value {
    small("llama", json!({"dtype": "float16", "quantization_config": quantisation}))
}

fn scheme(bits: u32, dynamic: bool) -> Value {
    json!({"type": "float", "num_bits": bits, "dynamic": dynamic})
}

fn modelopt(more: Value) -> Value {
    with(json!({"quant_method": "modelopt"}), more)
}

fn compressed(scheme: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "kv_cache_scheme": scheme})
}

fn outcome(config: Value) -> (KvDtype, DtypeSource) {
    let model = model(config);
    (model.kv_dtype(), model.kv_dtype_source().clone())
}

#[test]
fn a_declared_fp8_cache_is_taken_and_its_key_named() {
    let inner = json!({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"});
    let older = json!({"producer": {"name": "modelopt"}, "quantization": inner});
    let both = json!({"kv_cache_scheme": scheme(8, false), "kv_cache_quant_algo": "NVFP4"});
    for (quantisation, key) in [
        (modelopt(json!({"kv_cache_quant_algo": "FP8"})), "kv_cache_quant_algo"),
        (
            modelopt(json!({"kv_cache_scheme": {}, "kv_cache_quant_algo": "fp8"})),
            "kv_cache_quant_algo",
        ),
        (json!({"quant_method": "modelopt_fp4", "kv_cache_scheme": "FP8"}), "kv_cache_scheme"),
        (modelopt(both), "kv_cache_scheme"),
        (older, "quantization.kv_cache_quant_algo"),
        (compressed(scheme(8, false)), "kv_cache_scheme"),
    ] {
        let source = DtypeSource::Key(format!("quantization_config.{key}"));
        assert_eq!(outcome(quantised(quantisation)), (KvDtype::Fp8, source));
    }
}

#[test]
fn what_vllm_ignores_leaves_the_models_type() {
    for quantisation in [
        json!({"quant_method": "fp8", "kv_cache_quant_algo": "FP8"}),
        modelopt(json!({"quant_algo": "FP8", "kv_cache_quant_algo": null})),
        modelopt(json!({"kv_cache_quant_algo": "INT8"})),
        modelopt(json!({"kv_cache_scheme": scheme(8, true)})),
        modelopt(json!({"kv_cache_scheme": {"type": "float", "num_bits": 8}})),
        compressed(json!(null)),
    ] {
        let expected = (KvDtype::Fp16, DtypeSource::Key("dtype".into()));
        assert_eq!(outcome(quantised(quantisation.clone())), expected, "{quantisation}");
    }
}

#[test]
fn where_a_declaration_counts_depends_on_the_model() {
    let by_modelopt = json!({"quantization_config": modelopt(json!({"kv_cache_scheme": "FP8"}))});
    let by_compressor = json!({"quantization_config": compressed(scheme(8, false))});
    let dtype = |config: &Value, more: &Value| outcome(with(config.clone(), more.clone())).0;
    let latent = presets::find("deepseek-v3").unwrap().1;
    assert_eq!(dtype(&latent, &by_modelopt), KvDtype::Fp8);
    assert_eq!(dtype(&latent, &by_compressor), KvDtype::Bf16);

    let nested = |text: &Value, more: &Value| {
        outcome(json!({"text_config": with(text.clone(), more.clone())})).0
    };
    let llama = small("llama", json!({}));
    assert_eq!(dtype(&json!({"text_config": llama}), &by_modelopt), KvDtype::Fp8);
    assert_eq!(nested(&llama, &by_modelopt), KvDtype::Bf16);
    assert_eq!(nested(&llama, &by_compressor), KvDtype::Fp8);
    assert_eq!(nested(&per_layer::kimi()["text_config"], &by_modelopt), KvDtype::Fp8);
}

#[test]
fn a_declaration_that_cannot_be_followed_is_refused_unless_a_type_is_given() {
    for (quantisation, cause) in [
        (json!("fp8"), "quantization_config is \"fp8\"; expected an object"),
        (modelopt(json!({"kv_cache_quant_algo": "NVFP4"})), "algo declares an NVFP4 cache"),
        (modelopt(json!({"kv_cache_scheme": scheme(4, true)})), "scheme declares an NVFP4 cache"),
        (modelopt(json!({"kv_cache_quant_algo": 8})), "config.kv_cache_quant_algo is 8"),
        (modelopt(json!({"kv_cache_scheme": {"num_bits": "x"}})), "kv_cache_scheme.num_bits is"),
        (compressed(json!({"type": "int", "num_bits": 8})), "kv_cache_scheme is not of 8-bit"),
    ] {
        let error = refusal(quantised(quantisation.clone()));
        assert!(error.contains(cause), "{error}");
        let given = Model::from_config(quantised(quantisation), Some(KvDtype::Bf16)).unwrap();
        assert_eq!(given.kv_dtype(), KvDtype::Bf16);
    }
}

#[test]
fn a_declared_type_survives_a_trip_to_another_process() {
    let sent = model(quantised(modelopt(json!({"kv_cache_quant_algo": "FP8"}))));
    let received: Model = serde_json::from_value(json!(sent)).unwrap();
    assert_eq!(census(&received), ["4 x kv 256"]);
}
