//! How the command behaves among other processes.

use std::fs;
use std::process::{Command, Stdio};

use crate::command::{Listener, Outcome, SHORT, assert_mentions, eventually, kvferry};

const TWO_RANKS: [&str; 3] = ["--model=qwen3-0.6b", "--prefill-tp=2", "--tokens=16"];

/// The state and the parent of a process that exists.
fn stat(pid: u32) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

fn children(parent: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap();
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|pid| stat(*pid).is_some_and(|(_, its_parent)| its_parent == parent)).collect()
}

fn signal(name: &str, target: &str) {
    Command::new("bash").args(["-c", &format!("kill -{name} -- {target}")]).succeeds();
}

#[test]
fn no_child_outlives_the_command() {
    // A terminal sends Ctrl-C to the whole group; the others reach the parent alone.
    for (name, group) in [("INT", "-"), ("TERM", ""), ("KILL", "")] {
        let listener = Listener::start(&TWO_RANKS);
        let children = children(listener.process.id());
        assert_eq!(children.len(), 3, "a scheduler and two ranks");
        signal(name, &format!("{group}{}", listener.process.id()));
        let has_ended = |pid: &u32| stat(*pid).is_none_or(|(state, _)| state == "Z");
        eventually("the children ended", || children.iter().all(has_ended).then_some(()));
    }
}

#[test]
fn the_death_of_a_child_is_reported() {
    let mut command = kvferry(&["bench", "--rounds=100000"]);
    let bench = command.args(SHORT).stderr(Stdio::piped()).spawn().unwrap();
    let both = eventually("both sides run", || <[_; 2]>::try_from(children(bench.id())).ok());
    both.iter().for_each(|pid| signal("KILL", &format!("{pid} || true")));
    let output = bench.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["error: the ", " process"]);
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    for (args, code) in [("doctor", 0), ("--help", 0), ("plan --model=qwen3-0.6b", 0), ("plan", 2)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = kvferry(&Vec::from_iter(args.split(' ')));
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(code), "{args}");
    }
}

#[test]
fn every_help_has_examples() {
    assert_mentions(&kvferry(&[]).is_refused(), &["Examples:", "Exit codes"]);
    for command in [
        "demo",
        "bench",
        "plan",
        "replay",
        "doctor",
        "status",
        "drain",
        "release",
        "store",
        "fingerprint",
    ] {
        let help = kvferry(&[command, "--help"]).succeeds();
        assert_mentions(&help, &["Examples:", &format!("  kvferry {command}")]);
    }
}

#[test]
fn the_log_level_comes_from_the_environment() {
    assert_mentions(&kvferry(&["doctor"]).env("KVFERRY_LOG", "debgu").is_refused(), &["`debug`"]);
}
