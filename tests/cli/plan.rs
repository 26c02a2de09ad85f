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
