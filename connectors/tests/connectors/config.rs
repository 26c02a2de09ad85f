//! Stacks from configs.

use std::time::Duration;

use kvferry_connectors::testing::{Prompt, Setup};
use kvferry_connectors::{Connector, ConnectorRegistry, StackConfig, TransferRole, metric};
use kvferry_engine::{Error, ErrorKind};
use kvferry_mock::Mock;
use serde_json::{Value, json};

use crate::scripted::Scripted;
use crate::support::{start, transports};

fn registry() -> ConnectorRegistry {
    let pinning = Mock::new().named("nic").pinning_memory();
    ConnectorRegistry::new(transports(&Mock::new()).with(pinning))
}

fn build(config: &Value) -> Result<Box<dyn Connector>, Error> {
    registry().build(&StackConfig::from_value(config)?)
}

#[test]
fn every_shape_builds_a_stack_that_offloads_and_transfers() {
    let configs = [
        json!({"transports": ["mock"],
               "connectors": [{"kind": "offload", "size": "1MiB"}, {"kind": "transfer"}]}),
        json!({"kv_connector": "KvFerryConnector", "kv_role": "kv_both",
               "engine_id": "x", "kv_rank": null,
               "kv_connector_extra_config": {"transports": ["mock"], "connectors": [
                   {"kind": "multi", "connectors": [{"kind": "offload", "size": 1048576}]},
                   {"kind": "transfer"}]}}),
        json!({"kv_connector": "MultiConnector", "kv_role": "kv_consumer",
               "kv_connector_extra_config": {"connectors": [
            {"kv_connector": "OffloadingConnector",
             "kv_connector_extra_config": {"cpu_bytes_to_use": 1e6}},
            {"kv_connector": "KvFerryConnector", "kv_role": "kv_both",
             "kv_connector_extra_config": {"transports": ["mock"]}}]}}),
    ];
    for config in configs {
        let connector = build(&config).unwrap();
        assert!(!connector.pins_memory(), "{config}");
        let mut host = start(connector, Setup::dense(1));
        let params = host.serve(Prompt::new("a", 0..38).for_remote_decode()).handoff();
        host.wait_for_saves();
        host.serve(Prompt::new("b", 0..38).params(params));
        let tokens = ["offload", "transfer"].map(|name| host.stat(name, metric::LOADED_TOKENS));
        assert_eq!(tokens, [32, 6], "{config}");
        host.settle();

        let parsed = StackConfig::from_value(&config).unwrap();
        assert_eq!(StackConfig::from_value(&serde_json::to_value(&parsed).unwrap()), Ok(parsed));
    }
}

#[test]
fn vllms_plainest_config_is_one_transfer_with_its_role_and_lease() {
    let config = json!({"kv_connector": "KvFerryConnector", "kv_role": "KV_Producer",
                        "kv_connector_extra_config": {"kv_lease_duration": 1.5}});
    let stack = StackConfig::from_value(&config).unwrap();
    assert_eq!(
        (stack.role, stack.engine.lease),
        (TransferRole::Producer, Duration::from_millis(1500))
    );
    let connector = registry().build(&stack).unwrap();
    assert_eq!((connector.name(), connector.pins_memory()), ("transfer", true));
}

#[test]
fn a_transfer_has_its_own_mode_or_else_its_parents() {
    let transfer = |mode: Value| json!({"kind": "transfer", "transfer_mode": mode});
    let nested =
        json!({"kind": "multi", "transfer_mode": "push", "connectors": [transfer(json!(null))]});
    for (config, pushes) in [
        (json!({}), false),
        (json!({"transfer_mode": "Push"}), true),
        (json!({"transfer_mode": "push", "connectors": [transfer(json!("pull"))]}), false),
        (json!({"connectors": [nested]}), true),
        (
            json!({"kv_connector": "KvFerryConnector",
                   "kv_connector_extra_config": {"transfer_mode": "push"}}),
            true,
        ),
    ] {
        let mut host = start(build(&config).unwrap(), Setup::dense(1));
        let served = host.serve(Prompt::new("a", 0..38).for_remote_decode());
        assert_eq!(served.invitation().is_some(), pushes, "{config}");
    }
    let error = build(&json!({"transfer_mode": "shove"})).err().unwrap().to_string();
    assert!(["`transfer_mode`", "pull", "push"].iter().all(|it| error.contains(it)), "{error}");
    let error = build(&json!({"transfer_mod": "push"})).err().unwrap().to_string();
    assert!(error.contains("did you mean `transfer_mode`"), "{error}");
}

#[test]
fn two_connectors_of_a_kind_keep_their_statistics_apart() {
    let sized = |size| json!({"kind": "offload", "size": size});
    let connector = build(&json!({"connectors": [sized("512B"), sized("1MiB")]})).unwrap();
    let mut host = start(connector, Setup::dense(1));
    for id in ["a", "b"] {
        host.serve(Prompt::new(id, 0..80));
        host.settle();
    }
    assert_eq!(
        ["offload", "offload2"].map(|name| host.stat(name, metric::LOADED_TOKENS)),
        [32, 48]
    );
}

#[test]
fn an_outside_connector_is_built_by_name_and_presumed_to_pin() {
    #[derive(serde::Deserialize)]
    struct Options {
        tokens: u32,
    }
    let registry = registry().with("DiskConnector", |context| {
        assert_eq!((&*context.name, context.role), ("ssd", TransferRole::Consumer));
        Ok(Box::new(Scripted::loading(context.parse_options::<Options>()?.tokens)))
    });
    let config = json!({"role": "consumer", "connectors": [
        {"kind": "offload", "size": "1MiB"}, {"kind": "disk", "name": "ssd", "tokens": 16}]});
    let connector = registry.build(&StackConfig::from_value(&config).unwrap()).unwrap();
    assert!(connector.pins_memory());
    let mut scheduler = connector.scheduler(&Setup::dense(1).instance).unwrap();
    assert_eq!(scheduler.lookup(&Prompt::new("a", 0..40), &[0]).unwrap().tokens, 16);
}

#[test]
fn a_wrong_config_is_refused_with_what_would_be_right() {
    let only = |connector| json!({"connectors": [connector]});
    let nested = (0..40).fold(
        json!({"kind": "transfer"}),
        |inner, _| json!({"kind": "multi", "connectors": [inner]}),
    );
    let cases = [
        (json!([]), "must be a table"),
        (json!({"role": "consumr"}), "did you mean `consumer`"),
        (
            json!({"kv_connector": "MultiConnector",
                   "kv_connector_extra_config": {"conectors": []}}),
            "did you mean `connectors`",
        ),
        (only(json!({"kind": "transfer", "encrypt": true})), "set it at the top level"),
        (only(json!({"kind": "multi", "trusted_fabric": true})), "`trusted_fabric` holds for"),
        (json!({"lisen": "x"}), "did you mean `listen`"),
        (json!({"transports": ["mok"]}), "did you mean `mock`"),
        (json!({"connectors": {"kind": "offload"}}), "`connectors`: invalid type"),
        (only(json!({"size": 1})), "`connectors[0]`: a connector needs a `kind`"),
        (only(json!({"kind": "ofload"})), "did you mean `offload`"),
        (only(json!({"kind": "offload"})), "connector `offload`: missing field `size`"),
        (only(json!({"kind": "offload", "size": "4 gallons"})), "is not a size"),
        (
            only(json!({"kind": "offload", "size": 1, "disk": {"path": "a"}})),
            "missing field `size`",
        ),
        (only(json!({"kind": "offload", "size": 1, "disk": {"pth": "a"}})), "did you mean `path`"),
        (only(json!({"kind": "offload", "size": 1, "peers": "a:1"})), "`peers`"),
        (only(json!({"kind": "offload", "size": 1, "peers": ["a"]})), "not a HOST:PORT"),
        (only(json!({"kind": "offload", "size": 1, "peers": ["http://a:1"]})), "not a HOST:PORT"),
        (only(json!({"kind": "offload", "size": 1, "ask_timeout": "0s"})), "between 1ms and 1h"),
        (
            only(json!({"kind": "transfer", "connectors": [{"kind": "transfer"}]})),
            "put them in a multi",
        ),
        (
            json!({"kv_connector": "TransferConnector",
                   "kv_connector_extra_config": {"connectors": [{"kind": "transfer"}]}}),
            "put them in a multi",
        ),
        (only(nested), "nest deeper than 16"),
        (json!({"kv_connector": "NixlConnector"}), "unknown connector `NixlConnector`"),
        (json!({"kv_connector": "KvFerryConnector", "kv_role": "kv_prod"}), "`kv_role`"),
        (json!({"kv_lease_duration": -1}), "-1 is not seconds"),
    ];
    for (config, expected) in cases {
        let error = build(&config).err().unwrap_or_else(|| panic!("{config} was taken"));
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(expected), "{config}: {error}");
    }
}

#[test]
fn a_message_of_another_stack_is_refused() {
    let instance = Setup::dense(1).instance;
    let offload = json!({"kind": "offload", "size": "1MiB"});
    let connector = build(&json!({"connectors": [offload, offload]})).unwrap();
    let (mut scheduler, mut worker) =
        (connector.scheduler(&instance).unwrap(), connector.worker(&instance, 0).unwrap());
    for bytes in [vec![0xff; 40], vec![3, 0, 0, 0], vec![3, 0, 0, 0, 0, 0, 0]] {
        assert!(scheduler.absorb(&bytes.clone().into()).is_err());
        assert!(worker.begin_step(&bytes.into()).is_err());
    }
}
