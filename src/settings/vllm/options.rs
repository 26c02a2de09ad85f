//! The keys of `kv_connector_extra_config` that are the adapter's own.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::connectors::Params;
use crate::{Error, config};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Options {
    pub model_name: Option<String>,
    pub hash_all_weights: bool,
    pub elastic: bool,
    pub export_fd: bool,
    pub stream_layers: bool,
}

impl Options {
    pub const NAMES: [&str; 7] = [
        "model_name",
        "hash_all_weights",
        "elastic",
        "export_fd",
        "stream_layers",
        "engine_ttl",
        "push_registration_timeout",
    ];

    /// Takes the adapter's keys and NixlConnector's out of `keys`, and leaves the stack's.
    pub fn take(keys: &mut Params) -> Result<Self, Error> {
        take_nixls(keys)?;
        let own = Self::NAMES.iter().filter_map(|name| keys.remove_entry(*name));
        let own = Value::Object(own.filter(|(_, value)| !value.is_null()).collect());
        for (nixls, ours) in
            [("engine_ttl", "idle_timeout"), ("push_registration_timeout", "key_timeout")]
        {
            let Some(seconds) = own.get(nixls).filter(|_| !keys.contains_key(ours)) else {
                continue;
            };
            let time = seconds.as_f64().and_then(|it| Duration::try_from_secs_f64(it).ok());
            let time = time.filter(|time| !time.is_zero()).ok_or_else(|| {
                let seconds = seconds.to_string();
                Error::config(format!("`{nixls}` is {seconds:.80}; it must be seconds, above 0"))
            })?;
            keys.insert(ours.into(), format!("{}ms", time.as_millis()).into());
        }
        config::from_value(&own)
    }
}

/// NixlConnector's options that kvferry lacks are accepted only where they ask for nothing.
fn take_nixls(keys: &mut Params) -> Result<(), Error> {
    for (name, harmless, advice) in [
        ("mamba_checkpoint_backoff", json!(false), "hands a state over one token early"),
        ("enforce_handshake_compat", json!(true), "always checks; see `model_name`"),
        ("backends", json!(["UCX"]), "chooses by `transports`"),
        ("num_threads", Value::Null, "keeps a transport's options under `transport`"),
        ("ucx_backend_params", Value::Null, "reads UCX's environment and `transport.ucx`"),
    ] {
        let asks = |value: &Value| {
            let as_flag = harmless.as_bool().map(|flag| json!(u8::from(flag)));
            !value.is_null() && *value != harmless && Some(value) != as_flag.as_ref()
        };
        if let Some(value) = keys.remove(name).filter(asks).map(|value| value.to_string()) {
            return Err(Error::config(format!("`{name}` is {value:.80}, but kvferry {advice}")));
        }
    }
    Ok(())
}
