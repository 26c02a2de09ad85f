//! The example works, is guarded, and builds as little as it says.

use std::process::Command;

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn it_starts_unless_the_allocator_may_remap_its_cache() {
    let mut example = Command::new(env!("CARGO_BIN_EXE_kvferry-embedded"));
    let mut with = |settings| output(example.env("PYTORCH_CUDA_ALLOC_CONF", settings));
    assert!(with("").unwrap().contains("is ready"));
    assert!(with("expandable_segments:True").unwrap_err().contains("can remap the KV cache"));
}

#[test]
fn it_builds_no_command_line_exporter_or_other_transport() {
    let arguments = "tree --locked --package kvferry-embedded --edges normal --prefix none";
    let tree = output(Command::new(env!("CARGO")).args(arguments.split(' '))).unwrap();
    let has = |name: &str| tree.lines().any(|line| line.split(' ').next() == Some(name));
    assert!(has("kvferry-engine"));
    let unwanted = ["clap", "indicatif", "metrics-exporter-prometheus", "cudarc", "kvferry-ucx"];
    assert_eq!(unwanted.into_iter().find(|name| has(name)), None);
}
