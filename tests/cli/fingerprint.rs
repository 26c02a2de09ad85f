use std::path::Path;

use crate::command::{Files, Outcome, assert_mentions, kvferry};

fn safetensors(bytes: usize) -> Vec<u8> {
    let header =
        format!(r#"{{"a":{{"dtype":"U8","shape":[{bytes}],"data_offsets":[0,{bytes}]}}}}"#);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![7; bytes]].concat()
}

#[test]
fn a_folder_and_its_file_have_one_digest_which_names_its_coverage() {
    let files = Files::new();
    let file = files.write("model.safetensors", safetensors(1_000_000));
    let folder = Path::new(&file).parent().unwrap().to_str().unwrap();

    let sample = kvferry(&["fingerprint", &file, "--json"]).json();
    let digest = sample["weights"].as_str().unwrap();
    assert!(digest.starts_with("sample-v1:"), "{digest}");
    let text = kvferry(&["fingerprint", folder]).succeeds();
    assert_eq!(text.lines().next(), Some(digest));
    assert_mentions(&text, &["1 file, 1 tensor: hashed 16.38 kB of 1.00 MB"]);

    let full = kvferry(&["fingerprint", folder, "--full", "--json"]).json();
    assert!(full["weights"].as_str().unwrap().starts_with("full-v1:"), "{full}");
    assert_eq!(full["hashed_bytes"], 1_000_000);
}

#[test]
fn a_download_that_stopped_is_refused_by_name() {
    let files = Files::new();
    let file = files.write("model.safetensors", &safetensors(1000)[..500]);
    assert_mentions(&kvferry(&["fingerprint", &file]).is_refused(), &[&file, "cut short"]);
    assert_mentions(&kvferry(&["fingerprint"]).is_refused(), &["<PATH>"]);
}
