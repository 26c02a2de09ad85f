//! Finds kvferry's connectors in a `--kv-transfer-config`.

use serde_json::Value;

use super::options::Options;
use crate::{Error, config};

pub(super) const KIND: &str = "kv_connector";
pub(super) const OPTIONS: &str = "kv_connector_extra_config";
const NAME: &str = "KvFerryConnector";
const MODULE: &str = "kvferry.vllm";

/// The fields of vLLM 0.35's `KVTransferConfig`.
const VLLMS_KEYS: [&str; 9] = [
    KIND,
    OPTIONS,
    "kv_connector_module_path",
    "kv_role",
    "engine_id",
    "kv_buffer_device",
    "kv_port",
    "enable_permute_local_kv",
    "kv_load_failure_policy",
];

/// The connectors that vLLM would start: the one that is named, or MultiConnector's children.
pub(super) fn entries(config: &mut Value) -> Vec<&mut Value> {
    if config.get(KIND).is_some_and(|kind| kind == "MultiConnector") {
        let children = config.get_mut(OPTIONS).and_then(|options| options.get_mut("connectors"));
        return children
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .flat_map(entries)
            .collect();
    }
    Vec::from_iter(config.get(KIND).is_some().then_some(config))
}

pub(super) fn is_kvferry(entry: &Value) -> bool {
    entry[KIND] == NAME
        || (entry[KIND] == "NixlConnector" && entry["kv_connector_module_path"] == MODULE)
}

/// Leaves of one of kvferry's entries what any host can read, and returns the rest.
pub(super) fn take_options(entry: &mut Value) -> Result<Options, Error> {
    entry[KIND] = NAME.into();
    let keys = entry.get_mut(OPTIONS).and_then(Value::as_object_mut);
    keys.map_or_else(|| Ok(Options::default()), Options::take)
}

/// Refuses what vLLM itself would, before it calls the adapter.
pub(super) fn check_as_vllm_does(entry: &Value) -> Result<(), Error> {
    let mut keys = entry.as_object().into_iter().flat_map(|table| table.keys());
    if let Some(key) = keys.find(|key| !VLLMS_KEYS.contains(&key.as_str())) {
        let unknown = config::unknown("key", key, &VLLMS_KEYS);
        return Err(Error::config(format!("{unknown}; kvferry's own go in `{OPTIONS}`")));
    }
    let one_of = |key: &str, allowed: &[&str]| {
        if allowed.iter().any(|name| entry[key] == *name) {
            return Ok(());
        }
        let (found, allowed) = (entry[key].to_string(), allowed.join(", "));
        Err(Error::config(format!("`{key}` is {found:.80}; vLLM needs one of {allowed}")))
    };
    one_of("kv_role", &["kv_producer", "kv_consumer", "kv_both"])?;
    if entry.get("kv_load_failure_policy").is_some() {
        one_of("kv_load_failure_policy", &["recompute", "fail"])?;
    }
    if entry[KIND] == NAME && !entry["kv_connector_module_path"].is_null() {
        one_of("kv_connector_module_path", &[MODULE, "kvferry.vllm.connector"])?;
    }
    Ok(())
}

/// Says how to have kvferry where vLLM would run another connector.
pub(super) fn how_to_choose_kvferry() -> String {
    format!(
        "`{KIND}` must be {NAME}, or NixlConnector with a `kv_connector_module_path` of {MODULE}, \
         and it needs a `kv_role`"
    )
}
