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
        ("[[connectors]]\nkind = 'transfer'\nlease = '0s'", &["lease"]),
        (
            "ports = [9390, 9400]\nmetrics_listen = '127.0.0.1:9400'",
            &["`metrics_listen`", "`ports`"],
        ),
        ("scheduler = 'nowhere'", &["`scheduler`", "HOST:PORT"]),
        ("model_name = 'only for vLLM'", &["unknown key `model_name`"]),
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
fn a_value_may_name_environment_variables_in_every_shape() {
    let files = Files::new();
    let keys = json!({"listen": "${POD_IP}:5600", "instance": "$HOME-$${POD_IP}"});
    let vllm = server("kv_producer", &keys);
    for text in [toml::to_string(&keys).unwrap(), keys.to_string(), vllm.to_string()] {
        let config =
            &doctor(&files, &text).arg("--json").env("POD_IP", "127.0.0.2").json()["config"];
        assert_eq!(config["listen"], "127.0.0.2:5600");
        assert_eq!(config["instance"], "$HOME-${POD_IP}");
        let refusal = doctor(&files, &text).env_remove("POD_IP").is_refused();
        assert_mentions(&refusal, &["my config", "`listen`", "POD_IP", "not set"]);
    }
}

fn server(role: &str, options: &Value) -> Value {
    json!({"kv_connector": "KvFerryConnector", "kv_role": role, "kv_connector_extra_config": options})
}

/// `tests/vllm/test_doctor.py` compares the verdicts with a server's.
#[test]
fn a_servers_config_is_shown_as_the_server_would_run_it() {
    let options =
        json!({"model_name": "llama", "elastic": true, "engine_ttl": 60, "backends": ["UCX"]});
    let mut nixl = server("kv_producer", &options);
    nixl["kv_connector"] = "NixlConnector".into();
    let files = Files::new();
    let refusal = doctor(&files, nixl.to_string()).is_refused();
    assert_mentions(&refusal, &["`kv_connector_module_path` of kvferry.vllm"]);

    nixl["kv_connector_module_path"] = "kvferry.vllm".into();
    let theirs = json!({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"});
    let mut multi = server("kv_both", &json!({"connectors": [theirs, nixl]}));
    multi["kv_connector"] = "MultiConnector".into();
    for (config, warnings) in [(nixl, 0), (multi, 1)] {
        let mut command = doctor(&files, config.to_string());
        let report = command.arg("--json").env("VLLM_NIXL_SIDE_CHANNEL_PORT", "5700").json();
        assert_eq!(report["config"]["listen"], "127.0.0.1:5700");
        assert_eq!(report["config"]["idle_timeout"], "1m");
        assert_eq!(report["vllm"]["model_name"], "llama");
        assert_eq!(report["vllm"]["cache_access"], json!(["IN_PROCESS"]));
        assert_eq!(report["warnings"].as_array().unwrap().len(), warnings);
        // The other commands take the same file.
        config.to_string().parse::<kvferry::Config>().unwrap();
    }
}

#[test]
fn stores_that_cannot_fit_in_memory_together_are_warned_of() {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let kibibytes: u64 = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    let report = |size: u64| {
        let store = json!({"kind": "offload", "size": format!("{size}KiB")});
        let config = json!({"connectors": [store, {"kind": "multi", "connectors": [store]}]});
        doctor(&Files::new(), config.to_string()).succeeds()
    };
    assert_mentions(&report(kibibytes / 2 + 1), &["warning: the offload `size`", "is more than"]);
    assert!(!report(1024).contains("warning"));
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
