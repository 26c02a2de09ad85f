use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, json};
use tempfile::TempDir;

use super::Coverage::{Full, Sample};
use super::*;

const LARGE: usize = 200_000;
const QKV: &str = "layers.0.qkv_proj.weight";
const NORM: &str = "layers.0.norm.weight";

type Tensors = Vec<(String, Vec<u8>)>;

fn bytes(count: usize, seed: usize) -> Vec<u8> {
    (0..count).map(|index| ((index + seed) % 251) as u8).collect()
}

fn expert(number: usize) -> String {
    format!("layers.0.mlp.experts.{number}.up_proj.weight")
}

fn model() -> Tensors {
    let sizes = [(QKV.into(), LARGE), (NORM.into(), 64 << 10), ("empty".into(), 0)];
    let sizes = sizes.into_iter().chain([7, 8, 16].map(|number| (expert(number), LARGE)));
    sizes.enumerate().map(|(seed, (name, size))| (name, bytes(size, seed))).collect()
}

fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn safetensors(tensors: &[(String, Vec<u8>)]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        let shape = [2, bytes.len() / 4];
        header
            .insert(name.into(), json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    header.insert("__metadata__".into(), json!({"tensors": tensors.len().to_string()}));
    with_header(&json!(header).to_string(), &data)
}

fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

fn of_files(files: &[(&str, Vec<u8>)], coverage: Coverage) -> String {
    digest([&folder(files)], coverage).unwrap().to_string()
}

fn of(tensors: &Tensors, coverage: Coverage) -> String {
    of_files(&[("model.safetensors", safetensors(tensors))], coverage)
}

fn changed(name: &str, range: std::ops::Range<usize>) -> Tensors {
    let mut tensors = model();
    let (_, bytes) = tensors.iter_mut().find(|(each, _)| each == name).unwrap();
    bytes[range].iter_mut().for_each(|byte| *byte ^= 1);
    tensors
}

fn refusal(path: impl AsRef<Path>) -> String {
    digest([&path], Sample).unwrap_err().to_string()
}

/// Stored KV and other releases rely on these. A change of definition needs a new version.
#[test]
fn version_1_has_these_answers() {
    let plain = [("model.bin", bytes(3 << 20, 0))];
    let answers =
        [Sample, Full].map(|coverage| [of(&model(), coverage), of_files(&plain, coverage)]);
    assert_eq!(
        answers,
        [
            [
                "sample-v1:b2cfc637540cd0b8645aa7926def0332",
                "sample-v1:f17ab5779d9a495dababa0482b5ab165"
            ],
            [
                "full-v1:1cbf22f72fd37e809dc79a03e4fa68c0",
                "full-v1:ec556d427500657c6cffc470d0831173"
            ]
        ]
    );
}

#[test]
fn names_order_and_sharding_of_files_play_no_part() {
    let mut tensors = model();
    tensors.reverse();
    let (first, second) = tensors.split_at(2);
    let shards = [("z.safetensors", safetensors(first)), ("a.safetensors", safetensors(second))];
    for coverage in [Sample, Full] {
        assert_eq!(of_files(&shards, coverage), of(&model(), coverage));
    }
    let (one, other) = (bytes(LARGE, 1), bytes(LARGE, 2));
    assert_eq!(
        of_files(&[("a.bin", one.clone()), ("b.bin", other.clone())], Sample),
        of_files(&[("a.pt", other), ("b.pt", one)], Sample),
    );
}

#[test]
fn a_sample_sees_one_fused_projection_any_byte_of_a_small_tensor_and_some_experts() {
    let original = of(&model(), Sample);
    let fifteenth = LARGE / 15;
    for part in 0..15 {
        let tensors = changed(QKV, part * fifteenth..(part + 1) * fifteenth);
        assert_ne!(of(&tensors, Sample), original, "part {part}");
    }
    assert_ne!(of(&changed(NORM, 2000..2001), Sample), original);
    for number in [7, 16] {
        assert_ne!(of(&changed(&expert(number), LARGE / 2..LARGE), Sample), original);
    }
}

#[test]
fn only_the_full_hash_sees_between_pieces_and_into_every_expert() {
    for tensors in [changed(QKV, 2000..2001), changed(&expert(8), 0..LARGE)] {
        assert_eq!(of(&tensors, Sample), of(&model(), Sample));
        assert_ne!(of(&tensors, Full), of(&model(), Full));
    }
}

#[test]
fn name_type_and_shape_count_even_for_an_expert_that_is_not_read() {
    let variants =
        [(9, "F16", [2, 2]), (10, "F16", [2, 2]), (9, "BF16", [2, 2]), (9, "F16", [4, 1])];
    let digests = variants.map(|(number, dtype, shape)| {
        let header =
            json!({expert(number): {"dtype": dtype, "shape": shape, "data_offsets": [0, 8]}});
        of_files(&[("a.safetensors", with_header(&header.to_string(), &[0; 8]))], Sample)
    });
    assert_eq!(std::collections::BTreeSet::from(digests).len(), variants.len());
}

#[test]
fn a_plain_file_is_sampled_throughout_and_read_whole_at_its_end() {
    let original = bytes(3 << 20, 0);
    for range in [1_000_000..1_020_000, original.len() - 2000..original.len() - 1999] {
        let mut other = original.clone();
        other[range].fill(255);
        let [ours, theirs] = [original.clone(), other].map(|it| of_files(&[("a.bin", it)], Sample));
        assert_ne!(ours, theirs);
    }
}

#[test]
fn a_folder_yields_the_files_that_a_loader_would_take() {
    let weights = || safetensors(&model());
    let other = || safetensors(&changed(NORM, 0..1));
    let index = |file: &str| json!({"weight_map": {"a": file, "b": file}}).to_string().into_bytes();
    let marked = |text: Vec<u8>| ["\u{feff}".into(), text].concat();
    const INDEX: &str = "model.safetensors.index.json";
    let folders = [
        vec![("a.safetensors", weights()), ("a.bin", other()), ("._a.safetensors", vec![0])],
        vec![
            ("a.safetensors", weights()),
            ("b.safetensors", other()),
            (INDEX, index("a.safetensors")),
        ],
        vec![("below/a.safetensors", weights()), (INDEX, marked(index("below/a.safetensors")))],
        vec![("consolidated.safetensors", weights()), ("model.safetensors", other())],
    ];
    for files in folders {
        assert_eq!(of_files(&files, Sample), of(&model(), Sample));
    }
    let trained = [("a.bin", weights()), ("training_args.bin", other()), (INDEX, index("gone"))];
    assert_eq!(of_files(&trained, Sample), of_files(&trained[..1], Sample));
}

#[test]
fn a_bad_file_is_refused_with_its_name_and_the_cause() {
    let whole = safetensors(&model());
    let tensor = |shape: &str, offsets: &str| {
        let header =
            format!(r#"{{"a":{{"dtype":"U8","shape":{shape},"data_offsets":{offsets}}}}}"#);
        with_header(&header, &[0; 4])
    };
    let (most, huge) = (u64::MAX, u64::MAX / 8);
    let cases = [
        (Vec::new(), "cut short in its header, at 0 bytes"),
        (whole[..100].to_vec(), "cut short in its header, at 100 bytes"),
        (whole[..whole.len() - 1].to_vec(), "cut short: its header lists 865536 bytes"),
        ([&whole[..], &[0]].concat(), "too long"),
        (vec![255; 64], "its header would have 18446744073709551615 bytes"),
        (b"version 1\noid sha256:0\n".to_vec(), "a Git LFS pointer"),
        (with_header("[1", &[]), "malformed"),
        (with_header(&format!(r#"{{"a":{}"#, "[".repeat(100_000)), &[]), "malformed"),
        (tensor("[5]", "[0,4]"), "malformed"),
        (tensor("[4]", "[4,0]"), "malformed"),
        (tensor(&format!("[{most},{most}]"), "[0,4]"), "malformed"),
        (tensor(&format!("[{huge}]"), &format!("[0,{huge}]")), "cut short"),
    ];
    for (bytes, cause) in cases {
        let error =
            refusal(folder(&[("good.safetensors", whole.clone()), ("bad.safetensors", bytes)]));
        assert!(error.contains("bad.safetensors: ") && error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn no_damage_to_a_header_panics_or_passes_for_other_tensors() {
    let whole = safetensors(&[("a".into(), bytes(8, 0)), ("b".into(), bytes(4, 1))]);
    let files = folder(&[]);
    let path = files.path().join("a.safetensors");
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 1;
        fs::write(&path, damaged).unwrap();
        if let Ok(checksum) = digest([&path], Sample) {
            assert_eq!((checksum.tensors, checksum.bytes), (2, 12));
        }
    }
}

#[test]
fn what_holds_no_weights_is_refused() {
    let index = br#"{"weight_map":{"a":"a.safetensors","b":"b.safetensors"}}"#.to_vec();
    let with_index = |index| {
        folder(&[("a.safetensors", safetensors(&model())), ("model.safetensors.index.json", index)])
    };
    assert!(refusal(with_index(index)).contains("b.safetensors: No such file"));
    assert!(refusal(with_index(b"{}".into())).contains("a malformed index"));
    assert!(refusal(folder(&[("config.json", Vec::new())])).contains("no .safetensors"));
    assert_eq!(refusal("/dev/zero"), "/dev/zero: not a regular file");
    assert!(digest(Vec::<PathBuf>::new(), Sample).is_err());
}
