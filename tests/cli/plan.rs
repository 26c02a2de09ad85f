//! `kvferry plan`.

use std::process::Command;

use serde_json::{Value, json};

use crate::command::{Outcome, kvferry};

const CONFIG: &str = r#"{
  "model_type": "llama",
  "torch_dtype": "float16",
  "num_hidden_layers": 3,
  "hidden_size": 384,
  "num_attention_heads": 24,
  "num_key_value_heads": 12
}"#;

fn plan(model: &str, flags: &str) -> Command {
    let mut command = kvferry(&["plan", "--model", model]);
    command.args(flags.split_whitespace());
    command
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

/// For each decode rank, the rank and the bytes of each source.
fn sources(model: &str, flags: &str) -> Value {
    let report = plan(model, flags).arg("--json").json();
    let reader = |(rank, reader): (usize, &Value)| {
        let bytes = list(&reader["sources"]).map(|source| source["bytes"].as_u64().unwrap());
        assert_eq!((&reader["rank"], &reader["bytes"]), (&json!(rank), &json!(bytes.sum::<u64>())));
        list(&reader["sources"]).map(|s| json!([s["rank"], s["bytes"]])).collect::<Value>()
    };
    list(&report["ranks"]).enumerate().map(reader).collect()
}

#[test]
fn each_decode_rank_reads_its_heads_from_the_rank_that_has_them() {
    let quarter = 1000 * 131_072 / 4;
    assert_eq!(
        sources("llama-3.1-8b", "--prefill-tp 2 --decode-tp 4 --tokens 1000"),
        json!([[[0, quarter]], [[0, quarter]], [[1, quarter]], [[1, quarter]]])
    );
}

#[test]
fn tp_sizes_need_not_be_multiples_of_each_other() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), CONFIG).unwrap();
    let head = 3 * 64;
    assert_eq!(
        sources(folder.path().to_str().unwrap(), "--prefill-tp 2 --decode-tp 3 --tokens 1"),
        json!([[[0, 4 * head]], [[0, 2 * head], [1, 2 * head]], [[1, 4 * head]]])
    );
}

#[test]
fn under_context_parallelism_each_rank_reads_its_own_tokens_from_those_that_have_them() {
    let flags = "--prefill-tp 2 --prefill-dcp 2 --prefill-interleave 4 \
                 --decode-tp 2 --decode-dcp 2 --tokens 9";
    let token = 61 * 1152;
    assert_eq!(
        sources("deepseek-v3", flags),
        json!([[[0, 3 * token], [1, 2 * token]], [[0, 2 * token], [1, 2 * token]]])
    );
    assert!(plan("deepseek-v3", flags).succeeds().contains("TP2 PP1 DCP2, interleave 4"));
}

#[test]
fn a_latent_cache_is_read_once_from_each_stage_and_readers_spread() {
    let flags = "--kv-dtype FP8 --prefill-tp 4 --prefill-pp 2 --decode-tp 2 --tokens 100";
    let [first, second] = [31, 30].map(|layers| layers * 100 * (656 + 132));
    assert_eq!(
        sources("deepseek-v3.2", flags),
        json!([[[0, first], [4, second]], [[1, first], [5, second]]])
    );
    assert!(plan("deepseek-v3.2", flags).succeeds().contains("told but not read: 2, 3, 6, 7."));
}

#[test]
fn only_the_window_and_the_states_payload_move_even_for_a_million_tokens() {
    let million = 1_000_000_u64;
    for (model, bytes) in [
        ("gpt-oss-20b", 12 * 2048 * (million + 128)),
        ("gemma-4-26b-a4b", 5 * 4096 * million + 25 * 8192 * 1024),
        ("nemotron-3-nano-30b", 6 * 1024 * million + 23 * (36_864 + 2_097_152)),
        ("qwen3.5-35b-a3b", 10 * 2048 * million + 30 * (49_152 + 2_097_152)),
    ] {
        let report = plan(model, "--prefill-tp 4 --tokens 1000000 --json").json();
        assert_eq!(report["ranks"][0]["bytes"], bytes, "{model}");
    }
}

#[test]
fn runs_follow_the_layouts() {
    for (flags, runs, run_bytes) in [
        ("", 3584, 16_384),
        ("--decode-tp 2", 3584, 8192),
        ("--decode-tp 4 --prefill-layout token-major --decode-layout LBNH", 57_344, 256),
        ("--prefill-kv apart --decode-kv apart", 7168, 8192),
    ] {
        let report = plan("qwen2.5-7b", flags).args(["--kv-dtype", "fp8", "--json"]).json();
        let rank = &report["ranks"][0];
        assert_eq!((&rank["runs"], &rank["bytes"]), (&json!(runs), &json!(runs * run_bytes)));
    }
}

#[test]
fn the_manuals_example_is_what_the_command_prints() {
    let flags = "--kv-dtype fp8 --prefill-tp 4 --decode-tp 2 --tokens 5000";
    let printed = plan("nemotron-3-nano-30b", flags).succeeds();
    let example = format!("$ kvferry plan --model nemotron-3-nano-30b {flags}\n{printed}```");
    assert!(include_str!("../../docs/models.md").contains(&example), "{example}");
}

#[test]
fn a_config_as_people_save_it_gives_the_same_plan() {
    let folder = tempfile::tempdir().unwrap();
    let report = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        plan(path.to_str().unwrap(), "--json").json()
    };
    let untidy = CONFIG.replace('\n', "\r\n\r\n").replace("float16", "FP16").replace("lla", "LLa");
    assert_eq!(report("my model.JSON", &format!("\u{feff}{untidy}")), report("a.json", CONFIG));
}

#[test]
fn the_plan_says_where_the_caches_type_came_from() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().to_str().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let check = |model: &str, flags: &str, dtype: &str, source: &str| {
        let report = plan(model, flags).arg("--json").json();
        assert_eq!([&report["kv_dtype"], &report["kv_dtype_source"]], [dtype, source]);
        let printed = plan(model, flags).succeeds();
        assert!(printed.contains(&format!("cache type: {dtype} ({source})")), "{printed}");
    };
    check("llama-3.1-8b", "", "bf16", "default");
    check("deepseek-v4-flash", "", "fp8", "model_type");
    write("config.json", CONFIG);
    check(model, "", "fp16", "torch_dtype");

    let inner = json!({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"});
    let older = json!({"producer": {"name": "modelopt"}, "quantization": inner});
    write("hf_quant_config.json", &older.to_string());
    check(model, "", "fp8", "hf_quant_config.json: quantization.kv_cache_quant_algo");
    write("hf_quant_config.json", "{");
    assert!(plan(model, "").fails().contains("hf_quant_config.json: not valid JSON"));

    let mut config: Value = serde_json::from_str(CONFIG).unwrap();
    config["quantization_config"] = json!({"quant_method": "modelopt", "kv_cache_scheme": "FP8"});
    write("config.json", &config.to_string());
    check(model, "", "fp8", "quantization_config.kv_cache_scheme");
    check(model, "--kv-dtype bf16", "bf16", "--kv-dtype");

    config["quantization_config"]["quant_method"] = Value::Null;
    write("config.json", &config.to_string());
    check(model, "", "fp16", "torch_dtype");
    let warning = String::from_utf8(plan(model, "").output().unwrap().stderr).unwrap();
    assert!(warning.contains("kv_cache_scheme is \"FP8\", but vLLM ignores it"), "{warning}");
}

#[test]
fn index_keys_are_read_once_and_a_row_names_the_heads_beside_them() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "minimax_m3", "num_hidden_layers": 2, "num_attention_heads": 8,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let flags = "--prefill-tp 2 --tokens 10 --json";
    let report = plan(folder.path().to_str().unwrap(), flags).json();
    assert_eq!(report["bytes"], 10 * (2 * 4 * 512 + 256));
    let heads =
        |source: &Value| json!([source["reads"][0]["first_head"], source["reads"][0]["last_head"]]);
    let heads: Value = list(&report["ranks"][0]["sources"]).map(heads).collect();
    assert_eq!(heads, json!([[0, 1], [2, 3]]));
}

#[test]
fn a_wrong_model_or_flag_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    for (model, flags, cause) in [
        ("lama-3.1-8b".into(), "", "the nearest is Llama-3.1-8B"),
        (folder.path().display().to_string(), "", "config.json: No such file"),
        (file("cut.json", &CONFIG[..40]), "", "cut.json: not valid JSON"),
        (file("deep.json", &"[".repeat(100_000)), "", "deep.json: not valid JSON"),
        (file("new.json", &CONFIG.replace("llama", "rwkv7")), "", "model_type is \"rwkv7\""),
        ("llama-3.1-8b".into(), "--decode-tp 3", "decode: TP size 3 does not divide the 8 KV"),
        ("llama-3.1-8b".into(), "--tokens 0", "--tokens"),
        ("llama-3.1-8b".into(), "--kv-dtype int4", "bf16"),
        ("deepseek-v4-flash".into(), "--decode-block-size 512", "opaque"),
    ] {
        let error = plan(&model, flags).fails();
        assert!(error.contains(cause), "{error}");
    }
    assert!(kvferry(&["plan"]).fails().contains("--model"));
}
