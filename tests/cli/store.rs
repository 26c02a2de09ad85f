//! `kvferry store`, and `kvferry bench --tier disk`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::command::{Files, Outcome, assert_mentions, eventually, kvferry};

/// A folder with 64 blocks in several files, and a file of somebody else's.
fn filled(files: &Files) -> String {
    let trace = files.write("trace", r#"{"input_length": 1024, "hash_ids": [1, 2]}"#);
    let (model, folder) = (files.tiny_model(), files.path("kv"));
    let store = ["--offload", "1MiB", "--disk", &folder, "--disk-size", "2MiB"];
    kvferry(&["replay", &trace, "--model", &model]).args(store).succeeds();
    files.write("kv/notes.txt", "mine");
    folder
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    paths
}

#[test]
fn a_folder_is_shown_by_model() {
    let files = Files::new();
    let folder = filled(&files);
    let survey = kvferry(&["store", &folder, "--verify", "--json"]).json();
    let bytes: u64 = entries(&folder)[..4].iter().map(|it| it.metadata().unwrap().len()).sum();
    for holder in [&survey, &survey["models"][0]] {
        assert_eq!(
            json!([holder["blocks"], holder["files"], holder["bytes"]]),
            json!([64, 4, bytes])
        );
    }
    assert_eq!(json!([survey["verified"], survey["other_entries"]]), json!([true, 1]));
    let fingerprint = survey["models"][0]["fingerprint"].as_str().unwrap();
    let text = kvferry(&["store", &folder]).succeeds();
    assert_mentions(&text, &["64 blocks in 4 files", fingerprint, "left alone: 1"]);
}

#[test]
fn verifying_names_each_damaged_record_and_fails() {
    let files = Files::new();
    let folder = filled(&files);
    let paths = entries(&folder);
    let mut bytes = fs::read(&paths[1]).unwrap();
    let last_record = bytes.len() - 4096;
    bytes[last_record] ^= 1;
    fs::write(&paths[1], bytes).unwrap();
    fs::write(&paths[2], [7; 4096]).unwrap();

    assert_mentions(&kvferry(&["store", &folder]).succeeds(), &["48 blocks", "the whole file"]);
    let output = kvferry(&["store", &folder, "--verify", "--json"]).output().unwrap();
    let survey: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &survey["verified"]), (Some(1), &false.into()));
    let name = |index: usize| paths[index].file_name().unwrap().to_str().unwrap();
    let places = survey["damage"].as_array().unwrap().iter();
    let places = Vec::from_iter(places.map(|it| json!([it["file"], it["record"]])));
    assert_eq!(places, [json!([name(1), 15]), json!([name(2), null])]);
    assert_eq!(survey["blocks"], 47);
}

#[test]
fn trimming_deletes_the_oldest_files_and_only_the_stores() {
    let files = Files::new();
    let folder = filled(&files);
    let before = entries(&folder);
    let survey = kvferry(&["store", &folder, "--trim", "160 KiB", "--json"]).json();
    assert_eq!(json!([survey["deleted_files"], survey["blocks"]]), json!([2, 32]));
    assert_eq!(entries(&folder), before[2..]);
    let text = kvferry(&["store", &folder, "--trim", "0"]).succeeds();
    assert_mentions(&text, &["Deleted 2 files", "holds no files of a store"]);
    assert_eq!(entries(&folder), before[4..]);
}

#[test]
fn what_is_no_store_gets_a_plain_answer() {
    let files = Files::new();
    assert_mentions(&kvferry(&["store", &files.path(""), "--verify"]).succeeds(), &["is empty"]);
    assert_mentions(&kvferry(&["store", &files.path("gone")]).is_refused(), &["gone", "No such"]);
    let file = files.write("file", "");
    assert_mentions(&kvferry(&["store", &file, "--trim", "0"]).is_refused(), &["Not a directory"]);
    assert_mentions(&kvferry(&["store", ".", "--trim", "lots"]).is_refused(), &["not a size"]);
}

fn bench(folder: &str, args: &[&str]) -> Command {
    let mut command = kvferry(&["bench", "--tier", "disk", "--dir", folder, "--json"]);
    command.args(args);
    command
}

#[test]
fn the_benchmark_verifies_in_any_split_and_leaves_its_folder_as_it_was() {
    let files = Files::new();
    let folder = filled(&files);
    let contents = || Vec::from_iter(entries(&folder).iter().map(|path| fs::read(path).unwrap()));
    let before = contents();
    let qwen = "--model qwen2.5-7b --kv-dtype fp8 --tokens 64 --decode-tp 4 --decode-layout lbnh";
    for args in ["--workload short", qwen] {
        let result = bench(&folder, &["--rounds", "2"]).args(args.split(' ')).json();
        assert_eq!(json!([result["verified"], result["bytes"]]), json!([true, 112 * 16_384]));
        let rate = |key: &str| result[key].as_f64().unwrap();
        assert!(rate("gb_per_s") > rate("into_cache_gb_per_s") && rate("save_gb_per_s") > 0.0);
        assert!(contents() == before);
    }
}

#[test]
fn an_interrupted_benchmark_leaves_nothing_behind() {
    for signal in ["-INT", "-KILL"] {
        let files = Files::new();
        let folder = files.path("new/folder");
        let mut command = bench(&folder, &["--workload", "short", "--rounds", "100000"]);
        let mut process = command.stdout(Stdio::null()).process_group(0).spawn().unwrap();
        eventually("it has written a file", || {
            let scratch = fs::read_dir(&folder).ok()?.next()?.ok()?;
            fs::read_dir(scratch.path()).ok()?.next()
        })
        .unwrap();
        Command::new("kill").args([signal, "--", &format!("-{}", process.id())]).succeeds();
        process.wait().unwrap();
        eventually("its folder is gone", || entries(files.path("")).is_empty().then_some(()));
    }
}

#[test]
fn the_benchmark_refuses_what_it_cannot_measure() {
    let files = Files::new();
    assert_mentions(&bench(&files.write("file", ""), &[]).is_refused(), &["cannot make a folder"]);
    assert_mentions(&kvferry(&["bench", "--tier", "disk"]).is_refused(), &["--dir"]);
    assert_mentions(&bench(&files.path(""), &["--stream"]).is_refused(), &["--stream"]);
    let too_few = ["--model", "qwen3-0.6b", "--tokens", "5"];
    assert_mentions(&bench(&files.path(""), &too_few).is_refused(), &["whole blocks"]);
}
