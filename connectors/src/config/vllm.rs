//! Translates the shape of vLLM's `--kv-transfer-config`.

use std::time::Duration;

use kvferry_engine::Error;

use super::{ConnectorConfig, Top, canonical, take, take_all, take_word};
use crate::{Params, TransferRole};

const KIND: &str = "kv_connector";
const OPTIONS: &str = "kv_connector_extra_config";

pub(super) fn has_its_shape(keys: &Params) -> bool {
    keys.contains_key(KIND)
}

/// A connector's kind, role and options. The other keys beside them are vLLM's own business.
pub(super) fn take_connector(
    keys: &mut Params,
) -> Result<Option<(String, Option<TransferRole>, Params)>, Error> {
    let Some(kind) = take(keys, KIND)? else { return Ok(None) };
    let options = take(keys, OPTIONS)?.unwrap_or_default();
    Ok(Some((kind, take_word(keys, "kv_role")?, options)))
}

/// vLLM names one connector, which stands either for the whole stack or for its only member.
/// The caller's `other_keys` are among its options, or among the outer `keys` if it has none.
pub(super) fn top(mut root: ConnectorConfig, keys: &mut Params, other_keys: &[&str]) -> Top {
    if !keys.contains_key(OPTIONS) {
        root.options = take_all(keys, other_keys);
    }
    let role = root.role.take().unwrap_or_default();
    let is_whole_stack = match canonical(&root.kind).as_str() {
        "kvferry" => true,
        "multi" => !root.connectors.is_empty(),
        "transfer" => root.connectors.is_empty(),
        _ => false,
    };
    if is_whole_stack {
        return Top { role, connectors: root.connectors, keys: root.options };
    }
    Top { role, keys: take_all(&mut root.options, other_keys), connectors: vec![root] }
}

/// The lease as NixlConnector's option gives it, in seconds.
pub(super) fn take_lease(keys: &mut Params) -> Result<Option<Duration>, Error> {
    let lease = take::<f64>(keys, "kv_lease_duration")?.map(|seconds| {
        Duration::try_from_secs_f64(seconds)
            .map_err(|_| Error::config(format!("`kv_lease_duration`: {seconds} is not seconds")))
    });
    lease.transpose()
}
