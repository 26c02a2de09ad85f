//! `kvferry demo` and `kvferry bench`.

use std::process::Stdio;

use kvferry::model::{Arrangement, Deployment, KvDtype, Model, wanted};
use kvferry::pattern::{self, Content};
use kvferry::{Config, Digest, Event, Offer, Role};
use serde_json::{Value, json};

use crate::command::{Files, Listener, Outcome, SHORT, assert_mentions, eventually, kvferry};

#[test]
fn the_demo_needs_no_set_up_and_says_nothing_else_in_a_pipe() {
    let output = kvferry(&["demo"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let summary = String::from_utf8(output.stdout).unwrap();
    assert_mentions(&summary, &["TP2 -> decode TP4", "8 processes", "58.72 MB", "verified"]);
    assert!(output.status.success());
}

#[test]
fn each_transport_and_kind_of_host_memory_is_named_and_verified() {
    for (transport, memory) in [("shm", "host"), ("shm", "shared"), ("TCP", "Host")] {
        let mut command = kvferry(&["bench", "--transport", transport, "--memory", memory]);
        let result = command.args(SHORT).args(["--rounds", "3", "--check-all", "--json"]).json();
        assert_eq!(result["transport"], transport.to_lowercase());
        assert_eq!(result["bytes"], 112 * 16_384);
        assert_eq!((&result["verified"], &result["checked_pulls"]), (&true.into(), &5.into()));
        let number = |key: &str| result[key].as_f64().unwrap();
        assert!(number("min_ms") <= number("median_ms") && number("median_ms") <= number("max_ms"));
        assert!((number("gb_per_s") * number("median_ms") * 1e6 - number("bytes")).abs() < 1.0);
    }
}

#[test]
fn an_encrypted_pull_is_named_and_needs_a_given_secret_only_between_commands() {
    for (transport, path) in [("tcp", json!("encrypted")), ("shm", Value::Null)] {
        let mut command = kvferry(&["bench", "--encrypt", "--transport", transport]);
        let result = command.args(SHORT).args(["--rounds=1", "--json"]).json();
        assert_eq!((&result["path"], &result["verified"]), (&path, &true.into()));
    }
    let mut listener = kvferry(&["bench", "--encrypt", "--listen=127.0.0.1:0"]);
    assert_mentions(&listener.args(SHORT).is_refused(), &["`encrypt` needs a shared secret"]);
    let mut clear = kvferry(&["bench", "--encrypt", "--transport=verbs"]);
    assert_mentions(&clear.args(SHORT).is_refused(), &["(verbs)", "`trusted_fabric`"]);
}

#[test]
fn one_rank_of_a_wider_decode_pulls_only_its_heads() {
    for (workload, bytes) in [("split", 3584 * 8192), ("shreds", 57_344 * 256)] {
        let args = ["bench", "--workload", workload, "--pool-blocks=128", "--rounds=1", "--json"];
        let result = kvferry(&args).json();
        assert_eq!((&result["bytes"], &result["verified"]), (&bytes.into(), &true.into()));
    }
}

#[test]
fn any_model_moves_between_unlike_instances() {
    let args = "bench --model qwen3-0.6b --prefill-tp 2 --prefill-pp 2 --decode-tp 4 \
                --decode-layout lbnh --decode-block-size 32 --tokens 38 --rounds 1 --json";
    let result = kvferry(&Vec::from_iter(args.split_whitespace())).json();
    assert_eq!((&result["bytes"], &result["verified"]), (&(38 * 114_688).into(), &true.into()));
}

#[test]
fn tokens_are_shared_out_anew_on_each_transport_also_when_streamed() {
    for flags in ["--transport=shm --tokens=2", "--transport=tcp --tokens=70 --stream"] {
        let args = "bench --model deepseek-v3 --prefill-tp 2 --prefill-dcp 2 \
                    --prefill-interleave 8 --decode-tp 3 --decode-dcp 3 --rounds 1 --json";
        let result =
            kvferry(&Vec::from_iter(args.split_whitespace())).args(flags.split(' ')).json();
        let bytes = result["tokens"].as_u64().unwrap() * 61 * 1152;
        assert_eq!((&result["bytes"], &result["verified"]), (&bytes.into(), &true.into()));
    }
}

#[test]
fn a_streamed_pull_is_verified_and_reported_beside_the_whole() {
    for flags in [
        "--workload=short --pool-blocks=16 --transport=tcp",
        "--model=gpt-oss-20b --prefill-tp=2 --decode-block-size=32 --tokens=300 --by-layers",
    ] {
        let mut command = kvferry(&["bench", "--stream", "--rounds=2", "--check-all", "--json"]);
        let result = command.args(flags.split(' ')).json();
        assert_eq!((&result["verified"], &result["checked_pulls"]), (&true.into(), &7.into()));
        let number = |key: &str| result[key].as_f64().unwrap();
        assert!((number("prefill_ms") - 2.0 * number("median_ms")).abs() < 1e-3);
        assert!(
            number("exposed_ms") > 0.0 && result["exposed_ms"] == result["exposed"]["median_ms"]
        );
    }
}

#[test]
fn window_recurrent_and_compressed_caches_move_as_planned() {
    for model in ["gpt-oss-20b", "nemotron-3-nano-30b", "deepseek-v4-flash"] {
        let handoff = ["--model", model, "--decode-tp=2", "--tokens=150", "--json"];
        let planned = kvferry(&["plan"]).args(handoff).json();
        let planned = planned["ranks"].as_array().unwrap().iter();
        let bytes: u64 = planned.map(|rank| rank["bytes"].as_u64().unwrap()).sum();
        let result = kvferry(&["bench", "--rounds=1"]).args(handoff).json();
        assert_eq!((&result["bytes"], &result["verified"]), (&bytes.into(), &true.into()));
    }
}

#[test]
fn a_listener_serves_one_run_after_another() {
    let listener = Listener::start(&SHORT);
    for transport in ["tcp", "shm"] {
        let mut command = kvferry(&["bench", "--connect", &listener.address, "--rounds=2"]);
        let result = command.args(SHORT).args(["--transport", transport, "--json"]).json();
        assert_eq!((&result["transport"], &result["verified"]), (&transport.into(), &true.into()));
    }
    let other = ["bench", "--connect", &listener.address, "--workload=split", "--pool-blocks=128"];
    assert_mentions(&kvferry(&other).is_refused(), &["short", "split", "same flags"]);
}

#[test]
fn a_listener_with_a_secret_serves_only_those_who_have_it() {
    let files = Files::new();
    let secret = "correct horse battery staple, twice over";
    files.write("secret", format!("{secret}\n"));
    let config = files.write("kvferry.toml", "secret_file = 'secret'");
    let listener = Listener::start(&[&SHORT[..], &["--config", &config]].concat());
    let connect = |secret| {
        let mut command = kvferry(&["bench", "--connect", &listener.address, "--rounds=1"]);
        command.args(SHORT).env("KVFERRY_SECRET", secret);
        command
    };
    assert_mentions(&connect("another secret that is just as long").is_refused(), &["secret"]);
    assert_mentions(&connect(secret).succeeds(), &["verified"]);
}

#[test]
fn wrong_flags_are_refused_with_what_would_be_right() {
    for (args, parts) in [
        ("--workload chatty", &["chat"][..]),
        ("--transport tpc", &["tpc", "shm", "tcp"]),
        ("--workload chat --tokens 5", &["either --workload"]),
        ("--prefill-tp 2", &["--model"]),
        ("--workload chat --pool-blocks 100", &["needs 128"]),
        ("--model llama-3.1-70b --pool-blocks 4000000000", &["of memory", "--pool-blocks"]),
        ("--rounds 0", &["--rounds"]),
        ("--workload short --pool-blocks 8 --listen nowhere", &["nowhere"]),
    ] {
        assert_mentions(&kvferry(&["bench"]).args(args.split(' ')).is_refused(), parts);
    }
}

#[test]
fn gpu_memory_works_on_the_stand_in_driver() {
    for (chosen, used) in [(&["--transport", "tcp"][..], "tcp"), (&[], "cuda_ipc")] {
        let mut command = kvferry(&["bench", "--memory", "cuda", "--rounds=1", "--json"]);
        command.env("LD_LIBRARY_PATH", kvferry_cuda_standin::library_dir());
        let result = command.args(SHORT).args(chosen).json();
        assert_eq!((&result["memory"], &result["verified"]), (&"cuda".into(), &true.into()));
        assert_eq!(result["transport"], used);
    }
}

#[test]
fn one_flipped_byte_fails_the_run() {
    // The test is the listener, and posts its tickets as `bench --listen` does.
    let model = Model::load("qwen2.5-7b", Some(KvDtype::Fp8)).unwrap();
    let cache = Deployment::new(&model, Arrangement::default()).unwrap().allocate(0, 4).unwrap();
    let engine = Config::default().start(Role::Solo).unwrap();
    engine.register(cache.clone()).unwrap();
    let mut command = kvferry(&["bench", "--connect", &engine.address().to_string(), "--json"]);
    command.args(SHORT).arg("--rounds=1").stdout(Stdio::piped()).stderr(Stdio::piped());
    let bench = command.spawn().unwrap();

    let (tables, last_pull) = (vec![vec![0, 1, 2, 3]], 3);
    for seed in 1..=last_pull + 1 {
        pattern::fill(&cache, &Content::uniform(seed), &wanted(&tables, 0..64)).unwrap();
        if seed == last_pull {
            let (region, mut byte) = (&cache.regions()[27], [0]);
            region.read(40_000, &mut byte).unwrap();
            region.write(40_000, &[!byte[0]]).unwrap();
        }
        let offer = |name| {
            let offer = Offer::new(name, 64, Digest::of(&seed.to_le_bytes()), tables.clone());
            engine.offer(offer).unwrap()
        };
        let ticket = offer("request".to_owned());
        let (title, prompt) =
            ("short: Qwen2.5-7B (fp8), 64 tokens", json!({ "seed": seed, "tokens": 64 }));
        let notice =
            offer(json!({ "bench": title, "prompt": prompt, "ticket": ticket }).to_string());
        if seed <= last_pull {
            let is_read =
                |event| matches!(event, Event::Released { hold, .. } if hold == ticket.hold());
            eventually("it was read", || engine.poll().is_some_and(is_read).then_some(()));
            engine.withdraw(&notice);
        }
    }
    let output = bench.wait_with_output().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["verified"], false);
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["wrong bytes", "27", "should be"]);
    assert_eq!(output.status.code(), Some(1));
}
