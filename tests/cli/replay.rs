//! `kvferry replay`, on traces that the tests write.

use std::collections::HashSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::command::{Files, Outcome, assert_mentions, kvferry};

/// Conversations that grow turn by turn from one system prompt.
struct Trace {
    text: String,
    tokens: u64,
    /// Those in whole chunks that an earlier request had.
    repeated: u64,
}

fn conversations(requests: usize) -> Trace {
    let (mut random, mut seen) = (fastrand::Rng::with_seed(5), HashSet::new());
    let mut trace = Trace { text: String::new(), tokens: 0, repeated: 0 };
    let (mut histories, mut new_ids) = (vec![vec![0u64]; 4], 1..);
    for turn in 0..requests {
        let history = &mut histories[random.usize(..4)];
        history.extend(new_ids.by_ref().take(random.usize(..2)));
        let tail = [0, 1, 38, 511][random.usize(..4)];
        let tokens = history.len() as u64 * 512 + tail;
        let ids = [history.clone(), new_ids.by_ref().take((tail > 0).into()).collect()].concat();
        trace.repeated += 512 * history.iter().filter(|id| !seen.insert(**id)).count() as u64;
        trace.tokens += tokens;
        let line = json!({ "timestamp": turn, "input_length": tokens, "hash_ids": ids });
        trace.text += &format!("{line}\n");
    }
    trace
}

fn replay(files: &Files, trace: impl AsRef<[u8]>, args: &[&str]) -> Command {
    let trace = files.write("my trace.jsonl", trace);
    let mut command = kvferry(&["replay", &trace, "--model", &files.tiny_model()]);
    command.args(args);
    command
}

/// The tokens by source of a replay that must be flawless.
fn tokens(command: &mut Command) -> [u64; 3] {
    let result = command.arg("--json").json();
    assert_eq!((&result["failed"], &result["blocks_held_at_end"]), (&0.into(), &0.into()));
    let count = |value: &Value| value.as_u64().unwrap();
    let tokens = ["offload", "transfer", "computed"].map(|source| count(&result["tokens"][source]));
    assert_eq!(tokens.iter().sum::<u64>(), count(&result["input_tokens"]));
    tokens
}

#[test]
fn a_store_that_never_evicts_supplies_every_whole_chunk_seen_before() {
    let (files, trace) = (Files::new(), conversations(30));
    let result = replay(&files, &trace.text, &["--offload", "1TiB", "--json"]).json();
    let transfer = trace.tokens - trace.repeated;
    let tokens = json!({ "offload": trace.repeated, "transfer": transfer, "computed": 0 });
    assert_eq!((&result["tokens"], &result["requests"]), (&tokens, &30.into()));
    assert_eq!((&result["failed"], &result["blocks_held_at_end"]), (&0.into(), &0.into()));
    assert_eq!(result["checked_bytes"], trace.tokens * 128);
    let latencies = ["median_ms", "p90_ms", "p99_ms"].map(|key| result["latency"][key].as_f64());
    assert!(latencies.is_sorted() && latencies[0] > Some(0.0), "{result}");
}

#[test]
fn what_a_small_store_lacks_is_transferred() {
    let (files, trace) = (Files::new(), conversations(30));
    let small = ["--offload", "256KiB", "--transport", "tcp"];
    let [offload, _, computed] = tokens(&mut replay(&files, &trace.text, &small));
    assert!((1..trace.repeated).contains(&offload) && computed == 0, "{offload}, {computed}");
    assert_eq!(tokens(&mut replay(&files, &trace.text, &[])), [0, trace.tokens, 0]);
}

#[test]
fn a_stack_without_transfer_computes_the_rest() {
    let (files, trace) = (Files::new(), conversations(20));
    let config = files.write("stack.toml", "[[connectors]]\nkind = 'offload'\nsize = '64MiB'");
    let counts = tokens(&mut replay(&files, &trace.text, &["--config", &config]));
    assert_eq!(counts, [trace.repeated, 0, trace.tokens - trace.repeated]);
}

#[test]
fn overlapping_requests_leave_nothing_held() {
    let (files, trace) = (Files::new(), conversations(40));
    let args = ["--offload", "512KiB", "--concurrency", "8", "--speed", "10"];
    let [offload, transfer, _] = tokens(&mut replay(&files, &trace.text, &args));
    assert_eq!(offload + transfer, trace.tokens);
}

#[test]
fn a_trace_as_windows_saves_it_gives_the_same_counts() {
    let (files, trace) = (Files::new(), conversations(6));
    let windows = format!("\u{feff}{}", trace.text.replace('\n', "\r\n  \r\n"));
    let args = ["--offload", "1gib", "--requests", "5"];
    let clean = tokens(&mut replay(&files, &trace.text, &args));
    assert_eq!(tokens(&mut replay(&files, windows, &args)), clean);
}

#[test]
fn a_malformed_line_is_named_by_its_number() {
    let (files, good) = (Files::new(), conversations(2).text);
    for (line, cause) in [
        (r#"{"input_length": 600, "hash_ids": [0, 1"#, "column"),
        (r#"{"input_length": 600}"#, "hash_ids"),
        (r#"{"input_length": -1, "hash_ids": []}"#, "input_length"),
        (r#"{"input_length": 0, "hash_ids": []}"#, "input_length"),
        (r#"{"input_length": 600, "hash_ids": [0, 1, 2]}"#, "--chunk-tokens"),
        (r#"{"input_length": 6, "hash_ids": [0], "timestamp": -5}"#, "timestamp"),
        (r#"{"input_length": 6, "hash_ids": [null]}"#, "hash_ids[0]"),
        ("7", "an object"),
        (&"[".repeat(100_000), "recursion"),
    ] {
        let refusal = replay(&files, format!("{good}\n{line}\n{good}"), &[]).is_refused();
        assert_mentions(&refusal, &["my trace.jsonl: line 4: ", cause]);
    }
    assert_mentions(&replay(&files, "\n", &[]).is_refused(), &["no requests"]);
}

#[test]
fn numbers_may_have_a_point_and_hashes_may_be_text() {
    let trace = r#"{"input_length": 1024.0, "hash_ids": [5.0, "0xbeef"]}
                   {"input_length": 1100, "hash_ids": [5, "0xbeef"]}
                   {"input_length": 1024, "hash_ids": [6, "0xbeef"]}"#;
    let counts = tokens(&mut replay(&Files::new(), trace, &["--offload", "1MiB"]));
    assert_eq!(counts, [1024, 1024 + 76 + 1024, 0]);
}

#[test]
fn a_cache_with_a_sliding_window_is_replayed_too() {
    let (files, trace) = (Files::new(), conversations(12));
    let model = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "head_dim": 32, "hidden_size": 32,
        "num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"],
    });
    let (model, path) =
        (files.write("hybrid.json", model.to_string()), files.write("t", trace.text));
    let mut command = kvferry(&["replay", &path, "--model", &model, "--offload", "64MiB"]);
    let [offload, transfer, _] = tokens(&mut command);
    assert!(offload > 0 && offload + transfer == trace.tokens, "{offload}, {transfer}");
}

#[test]
fn requests_whose_holds_expire_are_computed_and_fail_the_run() {
    let (files, trace) = (Files::new(), conversations(5));
    // Shorter than the first handshake alone.
    let config = files.write("hasty.toml", "lease = '1ms'\nmax_lease = '1ms'");
    let output = replay(&files, &trace.text, &["--config", &config, "--json"]).output().unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let count = |value: &Value| value.as_u64().unwrap();
    let [transfer, computed] = ["transfer", "computed"].map(|name| count(&result["tokens"][name]));
    assert!((1..=5).contains(&count(&result["failed"])) && computed > 0, "{result}");
    assert_eq!((transfer + computed, count(&result["blocks_held_at_end"])), (trace.tokens, 0));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_disk_has_what_a_small_store_lacks_and_a_later_run_finds_it() {
    let (files, trace) = (Files::new(), conversations(20));
    let args = ["--offload", "1MiB", "--disk", &files.path("kv"), "--wait-for-saves", "--json"];
    let first = replay(&files, &trace.text, &args).json();
    assert_eq!([&first["reused_tokens"], &first["reusable_tokens"]], [trace.repeated; 2]);
    assert_eq!(first["tokens"]["transfer"], trace.tokens - trace.repeated);
    let second = replay(&files, &trace.text, &args).json();
    let whole = |line| {
        let request: Value = serde_json::from_str(line).unwrap();
        request["input_length"].as_u64().unwrap() / 512 * 512
    };
    assert_eq!(second["reused_tokens"], trace.text.lines().map(whole).sum::<u64>());
    assert!(second["tokens"]["disk"].as_u64() > first["tokens"]["disk"].as_u64(), "{second}");
}

#[test]
fn instances_that_share_reuse_what_one_unlimited_cache_would() {
    let trace = conversations(60);
    for share in ["peers", "disk", "nothing"] {
        let files = Files::new();
        // On a busy machine, the default deadlines may pass.
        let stack = "[[connectors]]\nkind = 'offload'\nsize = '1MiB'\nask_timeout = '40s'\n\
                     load_timeout = '40s'\ndisk = { path = 'kv', size = '64MiB' }";
        let config = files.write("stack.toml", stack);
        let mut command = replay(&files, &trace.text, &["--config", &config, "--share", share]);
        command.args(["--instances", "3", "--block-size", "512", "--wait-for-saves", "--json"]);
        let result = command.json();
        let [memory, disk, peer, computed] = ["offload", "disk", "peer", "computed"]
            .map(|source| result["tokens"][source].as_u64().unwrap());
        let reused = memory + disk + peer;
        assert_eq!((reused + computed, &result["reused_tokens"]), (trace.tokens, &reused.into()));
        assert_eq!(reused == trace.repeated, share != "nothing", "{share}: {result}");
        assert!(disk > 0 && (peer > 0) == (share == "peers"), "{share}: {result}");
        assert_eq!(result["decode_tokens"], json!({ "transfer": trace.tokens, "computed": 0 }));
        assert_eq!(result["checked_bytes"], (trace.tokens + reused) * 128);
        assert_eq!(std::fs::exists(files.path("kv/instance-2")).unwrap(), share != "disk");
    }
}

#[test]
fn flags_of_the_tiers_that_cannot_work_are_refused() {
    let (files, trace) = (Files::new(), conversations(2));
    let (file, folder) = (files.write("file", ""), files.path("kv"));
    for (args, cause) in [
        (&["--disk", &folder][..], "--offload"),
        (&["--offload", "0", "--disk", &folder], "`size`"),
        (&["--offload", "1MiB", "--disk", &file], "not a folder"),
        (&["--offload", "1MiB", "--disk", &file, "--instances", "2"], "not a folder"),
        (&["--offload", "1MiB", "--disk", &folder, "--disk-size", "1KiB"], "`disk.size`"),
        (&["--offload", "1MiB", "--instances", "2", "--share", "disk"], "add --disk"),
        (&["--instances", "0"], "--instances"),
    ] {
        assert_mentions(&replay(&files, &trace.text, args).is_refused(), &[cause]);
    }
}
