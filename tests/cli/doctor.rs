//! `kvferry doctor`.

use kvferry_cuda_standin::Setting;

use crate::command::{Files, Listener, Outcome, SHORT, assert_mentions, eventually, kvferry};

#[test]
fn every_transport_is_listed_with_a_reason_on_one_screen() {
    let report = kvferry(&["doctor", "--json"]).json();
    let transports = report["transports"].as_array().unwrap();
    let names: Vec<_> = transports.iter().map(|found| found["name"].as_str().unwrap()).collect();
    assert_eq!(names, Vec::from_iter(kvferry::transports().iter().map(|known| known.name())));
    for transport in transports {
        assert!(transport["usable"].is_boolean() && transport["reason"] != "", "{transport}");
    }
    assert_eq!(transports.last().unwrap()["usable"], true, "tcp works everywhere");

    let text = kvferry(&["doctor"]).succeeds();
    assert_mentions(&text, &["memory", "GPUs", "memlock", "Yama", "allocator"]);
    assert!(text.lines().count() <= 24, "{text}");
}

#[test]
fn under_encrypt_only_transports_that_protect_their_payload_are_usable_and_tested() {
    let files = Files::new();
    let config = files.write("encrypt.toml", "encrypt = true\ntransport.shm.allow_ptrace = true");
    let doctor = || kvferry(&["doctor", "--config", &config]);
    assert_mentions(&doctor().is_refused(), &["`encrypt` needs a shared secret"]);

    let mut command = doctor();
    command.env("KVFERRY_SECRET", "a secret of sixteen bytes or more");
    let report = command.args(["--self-test", "host", "--json"]).json();
    for transport in report["transports"].as_array().unwrap() {
        let is_ruled_out = transport["reason"].as_str().unwrap().contains("does not encrypt");
        assert_eq!(is_ruled_out, transport["name"] == "verbs" || transport["name"] == "ucx");
    }
    let last = report["self_test"]["handoffs"].as_array().unwrap().last().unwrap();
    assert_eq!(last["detail"], "every byte verified (encrypted)");
}

#[test]
fn a_peer_is_shown_with_its_transport_and_any_mismatch() {
    let listener = Listener::start(&SHORT);
    let doctor = || kvferry(&["doctor", "--peer", &listener.address]);
    let peer = &doctor().arg("--json").json()["peer"];
    assert_eq!((&peer["ranks"][0]["transport"], peer["error"].is_null()), (&"shm".into(), true));

    let files = Files::new();
    let config = files.write("tcp.toml", "transports = ['tcp']");
    let same = ["--config", &config, "--model", "qwen2.5-7b", "--kv-dtype", "fp8"];
    assert_mentions(&doctor().args(same).succeeds(), &["read over tcp", "would work"]);
    let other_type = ["--model", "qwen2.5-7b", "--kv-dtype", "bf16"];
    assert_mentions(&doctor().args(other_type).is_refused(), &["fp8", "bf16"]);
    let mut stranger = doctor();
    stranger.env("KVFERRY_SECRET", "a secret that the peer does not have");
    assert_mentions(&stranger.is_refused(), &["secret"]);
}

#[test]
fn the_host_self_test_moves_bytes_over_each_usable_transport() {
    let report = kvferry(&["doctor", "--self-test", "host", "--json"]).json();
    let handoffs = report["self_test"]["handoffs"].as_array().unwrap();
    for name in ["shm", "tcp"] {
        assert!(handoffs.iter().any(|trial| trial["transport"] == name && trial["passed"] == true));
    }
}

#[test]
fn two_running_instances_are_compared() {
    let start = |args: &str| {
        let model = ["--model=qwen3-0.6b", "--tokens=16"];
        Listener::start(&[&model[..], &Vec::from_iter(args.split(' '))].concat())
    };
    let (prefill, wider) = (start("--prefill-tp=1"), start("--prefill-tp=2"));
    let doctor = |decode: &Listener| {
        kvferry(&["doctor", "--peer", &prefill.address, "--decode", &decode.address])
    };
    eventually("all ranks joined", || {
        doctor(&wider).output().unwrap().status.success().then_some(())
    });
    assert_mentions(&doctor(&start("--kv-dtype=fp8")).is_refused(), &["fp8", "bf16"]);
}

/// The exit code, and whether each handoff over `transport` passed, with its detail.
fn gpu_self_test(setting: Option<Setting>, transport: &str) -> (Option<i32>, Vec<(bool, String)>) {
    let files = Files::new();
    let config = files.write("no-ucx.toml", "transport.ucx.library = 'libucp-absent.so'");
    let mut command = kvferry(&["doctor", "--self-test", "--json", "--config", &config]);
    command.env("LD_LIBRARY_PATH", kvferry_cuda_standin::library_dir());
    let output = command.envs(setting.map(Setting::variable)).output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let trials = report["self_test"]["handoffs"].as_array().unwrap().iter();
    let trials = trials.filter(|trial| trial["transport"] == transport);
    let outcomes = trials.map(|trial| (trial["passed"] == true, trial["detail"].to_string()));
    (output.status.code(), outcomes.collect())
}

#[test]
fn the_gpu_self_test_reads_both_kinds_of_memory_and_needs_no_ucx() {
    let verified = |path| (true, format!("\"every byte verified ({path})\""));
    let expected = vec![verified("legacy handles"), verified("virtual memory")];
    assert_eq!(gpu_self_test(None, "cuda_ipc"), (Some(0), expected));
}

#[test]
fn the_gpu_self_test_fails_by_name_where_serving_would_fall_back() {
    for (setting, cause) in [
        (Setting::NoPeerAccessAtAll, "no peer access"),
        (Setting::WrongImports(true), "a probe"),
        (Setting::WrongKernels(true), "the copy kernel does not work"),
    ] {
        let (code, trials) = gpu_self_test(Some(setting), "cuda_ipc");
        assert_eq!((code, trials[0].0), (Some(1), false));
        assert_mentions(&trials[0].1, &[cause]);
    }
}

#[test]
fn a_gpu_that_is_too_old_for_the_copy_kernel_is_pointed_out() {
    let mut command = kvferry(&["doctor"]);
    command.env("LD_LIBRARY_PATH", kvferry_cuda_standin::library_dir());
    let text = command.envs([Setting::Capability(7, 0).variable()]).succeeds();
    assert_mentions(&text, &["no copy kernel", "7.5"]);
}

#[test]
fn a_configs_disk_and_peers_are_looked_at_and_nothing_is_left_there() {
    let files = Files::new();
    let doctor = |path: &str, size: &str, peer: &str| {
        let disk = serde_json::json!({ "path": path, "size": size });
        let store =
            serde_json::json!({ "kind": "offload", "size": "1MiB", "disk": disk, "peers": [peer] });
        let config = files.write("c.json", format!(r#"{{"connectors": [{store}]}}"#));
        kvferry(&["doctor", "--config", &config])
    };
    let report = doctor("new/kv", "1MiB", "127.0.0.1:5600").arg("--json").json();
    let disk = &report["disks"][0];
    assert_eq!(disk["path"], files.path("new/kv"));
    assert_eq!([&disk["exists"], &disk["writable"]], [false, true]);
    assert_eq!(report["peers"]["127.0.0.1:5600"][0], "127.0.0.1:5600");
    assert_eq!(std::fs::read_dir(files.path("")).unwrap().count(), 1);

    // No name server is asked about a name with an empty label.
    let warned = doctor(".", "100000TiB", "a..b:5600").succeeds();
    assert_mentions(&warned, &["the drive has room for", "a..b:5600 has no address"]);
    for (path, cause) in [("c.json", "not a folder"), ("c.json/kv", "not a folder"), ("", "empty")]
    {
        assert_mentions(&doctor(path, "1MiB", "127.0.0.1:5600").is_refused(), &[cause]);
    }
}
