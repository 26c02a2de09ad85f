//! Config files, through `kvferry doctor --config`.

use std::process::Command;

use serde_json::{Value, json};

use crate::command::{Files, Outcome, assert_mentions, kvferry};

const STACK: &str = r#"
role = "consumer"
transports = ["shm", "tcp"]
lease = "45s"
stable_pool = true

[[connectors]]
kind = "offload"
size = "4GiB"

[[connectors]]
kind = "transfer"
"#;

fn doctor(files: &Files, text: impl AsRef<[u8]>) -> Command {
    kvferry(&["doctor", "--config", &files.write("my config", text)])
}

fn filled_in(text: impl AsRef<[u8]>) -> Value {
    doctor(&Files::new(), text).arg("--json").json()["config"].take()
}

#[test]
fn a_printed_config_has_the_defaults_and_reads_back_the_same() {
    let config = filled_in(STACK);
    assert_eq!((&config["lease"], &config["peer_timeout"]), (&"45s".into(), &"10s".into()));
    assert_eq!(filled_in(config.to_string()), config);
    let tcp = &filled_in("[transport.tcp]\nthreads = 3")["transport"]["tcp"];
    assert_eq!((&tcp["threads"], &tcp["window"]), (&3.into(), &"16MiB".into()));
    let text = doctor(&Files::new(), STACK).succeeds();
    assert_eq!(filled_in(text.split_once("filled in\n").unwrap().1), config);
}

#[test]
fn the_shape_of_vllm_gives_the_same_config() {
    let vllm = json!({
        "kv_connector": "KvFerryConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {
            "transports": ["shm", "tcp"], "lease": "45s", "stable_pool": true,
            "connectors": [{ "kind": "offload", "size": "4GiB" }, { "kind": "transfer" }],
        },
    });
    assert_eq!(filled_in(vllm.to_string()), filled_in(STACK));

    let bare = json!({ "kv_connector": "KvFerryConnector", "stable_pool": true });
    assert_eq!(filled_in(bare.to_string())["stable_pool"], true);

    let offload = json!({
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": { "size": "4GiB", "stable_pool": true },
    });
    let config = filled_in(offload.to_string());
    assert_eq!(config["stable_pool"], true);
    assert_eq!(config["connectors"], json!([{ "kind": "OffloadingConnector", "size": "4GiB" }]));
}

#[test]
fn a_config_as_windows_saves_it_is_the_same_config() {
    let windows = format!("\u{feff}{}", STACK.replace('\n', "\r\n\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let clean = filled_in(STACK);
    assert_eq!((filled_in(windows), filled_in(utf16)), (clean.clone(), clean));
    let shouted = STACK.replace("tcp", "TCP").replace("consumer", "Consumer");
    doctor(&Files::new(), shouted.replace("offload", "OFFLOAD")).succeeds();
}

#[test]
fn a_wrong_config_is_refused_with_the_file_the_cause_and_the_nearest_key() {
    let files = Files::new();
    for (text, parts) in [
        ("transprots = ['tcp']", &["transprots", "did you mean `transports`"][..]),
        ("metrics_lisen = ':1'", &["did you mean `metrics_listen`"]),
        ("rol = 'consumer'", &["did you mean `role`"]),
        ("metrics_listen = '9400'", &["metrics_listen", "127.0.0.1:9400"]),
        ("transports = ['tpc']", &["tpc", "tcp"]),
        ("[transport.tcp]\nstraems = 2", &["did you mean `streams`"]),
        ("lease = '0s'", &["lease"]),
        ("lease = 30", &["lease"]),
        ("limits.holds = 0", &["`limits.holds` is 0", "at least 1"]),
        ("limits.pulls = 0", &["`limits.pulls` is 0", "at least 1"]),
        ("limits.peers = 0", &["`limits.peers` is 0", "at least 1"]),
        ("[transport.tcp]\nstreams = 'four'", &["streams", "expected a whole number"]),
        ("listen = '0.0.0.0:5600'", &["secret"]),
        ("[[connectors]]\nkind = 'offload'\nsize = '4 gallons'", &["gallons"]),
        ("lease = '1s'\nlisten = ", &["TOML", "line 2"]),
        ("{\"lease\": \"1s\",}", &["JSON", "line 1"]),
    ] {
        let refusal = doctor(&files, text).is_refused();
        assert_mentions(&refusal, parts);
        assert_mentions(&refusal, &["my config"]);
    }
    assert_mentions(&kvferry(&["doctor", "--config", "absent.toml"]).is_refused(), &["absent"]);
}

#[test]
fn oversized_and_deeply_nested_configs_are_refused_in_a_few_words() {
    let files = Files::new();
    for text in [
        format!("a = {}", "[".repeat(100_000)),
        format!("{} = 1", ["a"; 100_000].join(".")),
        format!("[{}]", ["a"; 100_000].join(".")),
        "{\"a\":".repeat(100_000),
        "#".repeat(17 << 20),
    ] {
        let refusal = doctor(&files, text).is_refused();
        assert!(refusal.len() < 1000, "{} bytes", refusal.len());
    }
}

#[test]
fn a_secret_file_is_looked_for_beside_the_config_at_every_level() {
    let files = Files::new();
    let secret = files.write("secret", "sixteen bytes or more");
    let text = "secret_file = 'secret'\n[[connectors]]\nkind = 'transfer'\nsecret_file = 'secret'";
    let config = doctor(&files, text).arg("--json").json()["config"].take();
    for table in [&config, &config["connectors"][0]] {
        assert_eq!(table["secret_file"], secret);
    }
}

#[test]
fn whole_numbers_may_have_a_point_and_transports_any_case() {
    let config = filled_in(r#"{"limits": {"holds": 5000.0}, "transports": ["TCP"]}"#);
    assert_eq!(
        (&config["limits"]["holds"], &config["transports"]),
        (&json!(5000), &json!(["tcp"]))
    );
}

#[test]
fn expandable_segments_are_refused_only_where_memory_would_be_pinned() {
    let files = Files::new();
    let doctor = |text| {
        let mut command = doctor(&files, text);
        command.env("PYTORCH_ALLOC_CONF", "expandable_segments:True");
        command
    };
    for pinning in ["", "transports = ['verbs', 'tcp']"] {
        assert_mentions(&doctor(pinning).is_refused(), &["PYTORCH_ALLOC_CONF", "stable_pool"]);
    }
    for safe in ["transports = ['shm', 'tcp']", "stable_pool = true"] {
        assert_mentions(&doctor(safe).succeeds(), &["sets expandable_segments:True"]);
    }
}

#[test]
fn the_manuals_configs_are_accepted() {
    let manual = include_str!("../../docs/configuration.md");
    let blocks = manual.split("```").skip(1).step_by(2);
    let configs: Vec<kvferry::Config> =
        blocks.map(|block| block.split_once('\n').unwrap().1.parse().unwrap()).collect();
    assert_eq!(Vec::from_iter(configs.iter().map(|config| config.connectors.len())), [2, 2]);

    let defaults = filled_in("");
    let tables = [&defaults, &defaults["limits"], &defaults["staging"]];
    for key in tables.iter().flat_map(|table| table.as_object().unwrap().keys()) {
        let is_named = [format!("`{key}"), format!("[{key}")].iter().any(|it| manual.contains(it));
        assert!(is_named, "docs/configuration.md lacks `{key}`");
    }
}
