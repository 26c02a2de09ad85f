//! A stack's settings, in kvferry's own shape or in that of vLLM's `--kv-transfer-config`.

mod bidirectional;
mod vllm;

use kvferry_engine::config::{from_value, unknown};
use kvferry_engine::{EngineConfig, Error};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

pub use self::bidirectional::Bidirectional;
use crate::transfer::TRANSFER_MODE_KEY;
use crate::{Params, TransferMode, TransferRole};

/// Stacks within stacks. Real ones have two levels, and each is a level of recursion.
const MAX_DEPTH: usize = 16;

/// A whole stack, and the engine under its transfers.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StackConfig {
    /// The settings of every transfer's engines. Its keys stand at the top level.
    #[serde(flatten)]
    pub engine: EngineConfig,
    /// The role of connectors that state none.
    pub role: TransferRole,
    /// The mode of transfers that state none.
    pub transfer_mode: TransferMode,
    /// The way back from decode, for transfers that state nothing of it.
    #[serde(flatten)]
    pub bidirectional: Bidirectional,
    /// The connectors, the cheapest to load from first. None stands for one transfer.
    pub connectors: Vec<ConnectorConfig>,
}

/// One connector of a stack.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ConnectorConfig {
    /// The name under which it is registered.
    pub kind: String,
    /// Labels its statistics; by default its kind, numbered if that is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Its role and its children's; by default its parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<TransferRole>,
    /// The keys that its kind defines.
    #[serde(flatten)]
    pub options: Params,
    /// Its children, if it is a composer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub connectors: Vec<ConnectorConfig>,
}

impl StackConfig {
    /// Reads parsed TOML or JSON of either shape.
    ///
    /// # Errors
    /// Names the wrong key or value. Kinds and their options are checked when the stack is built.
    pub fn from_value(value: &Value) -> Result<Self, Error> {
        Self::from_value_beside(value, &[]).map(|(stack, _)| stack)
    }

    /// As [`from_value`](Self::from_value), for a config that may also have the caller's
    /// `other_keys`, which it returns.
    #[doc(hidden)]
    pub fn from_value_beside(value: &Value, other_keys: &[&str]) -> Result<(Self, Params), Error> {
        let mut keys = table(value, "the config")?;
        let mut suggestions = other_keys.to_vec();
        let Top { role, connectors, mut keys } = if vllm::has_its_shape(&keys) {
            vllm::top(ConnectorConfig::read(value, 0)?, &mut keys, other_keys)
        } else {
            suggestions.push("role");
            let role = take_word(&mut keys, "role")?.unwrap_or_default();
            Top { role, connectors: take_children(&mut keys, 0)?, keys }
        };
        let others = take_all(&mut keys, other_keys);
        let transfer_mode = take_mode(&mut keys)?.unwrap_or_default();
        let bidirectional = Bidirectional::default().with_taken(&mut keys)?;
        let engine = engine_with(&EngineConfig::default(), keys, &suggestions)?;
        Ok((Self { engine, role, transfer_mode, bidirectional, connectors }, others))
    }
}

/// The top level of a config, whichever shape it had.
struct Top {
    role: TransferRole,
    connectors: Vec<ConnectorConfig>,
    /// The engine's and the caller's.
    keys: Params,
}

impl ConnectorConfig {
    /// A connector of `kind`, with no options.
    pub fn new(kind: impl Into<String>) -> Self {
        let (name, role, options, connectors) = Default::default();
        Self { kind: kind.into(), name, role, options, connectors }
    }

    /// The same with one more option.
    #[must_use]
    pub fn option(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.options.insert(key.into(), value.into());
        self
    }

    /// Whether it is of `kind`, in any of the spellings that a registry takes.
    pub fn is_kind(&self, kind: &str) -> bool {
        canonical(&self.kind) == canonical(kind)
    }

    fn read(value: &Value, depth: usize) -> Result<Self, Error> {
        let mut keys = table(value, "a connector")?;
        let (kind, role, mut options) = if let Some(entry) = vllm::take_connector(&mut keys)? {
            entry
        } else if let Some(kind) = take(&mut keys, "kind")? {
            (kind, take_word(&mut keys, "role")?, keys)
        } else {
            return Err(Error::config("a connector needs a `kind`, such as offload or transfer"));
        };
        let name = take(&mut options, "name")?;
        let connectors = take_children(&mut options, depth)?;
        Ok(Self { kind, name, role, options, connectors })
    }
}

impl<'de> Deserialize<'de> for StackConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_value(&Value::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for ConnectorConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(&Value::deserialize(deserializer)?, 0).map_err(de::Error::custom)
    }
}

/// A kind as the registry keeps it: `OffloadConnector` and `offload` are one.
pub(crate) fn canonical(kind: &str) -> String {
    let kind = kind.trim().to_lowercase();
    match kind.strip_suffix("connector").unwrap_or(&kind) {
        "offloading" => "offload".into(),
        kind => kind.into(),
    }
}

/// `base`, with each of `keys` in place of its own. The keys `beside` were taken out before, and
/// may be what an unknown one was meant to be.
pub(crate) fn engine_with(
    base: &EngineConfig,
    mut keys: Params,
    beside: &[&str],
) -> Result<EngineConfig, Error> {
    let lease = vllm::take_lease(&mut keys)?;
    let mut merged = table(&serde_json::to_value(base).map_err(Error::config)?, "the config")?;
    if let Some(key) = keys.keys().find(|key| !merged.contains_key(*key)) {
        let mut known: Vec<_> = merged.keys().map(String::as_str).collect();
        known.extend(
            ["connectors", TRANSFER_MODE_KEY].iter().chain(&Bidirectional::KEYS).chain(beside),
        );
        return Err(Error::config(unknown("key", key, &known)));
    }
    merged.extend(keys);
    let mut engine: EngineConfig = from_value(&merged.into())?;
    engine.secret.clone_from(&base.secret);
    engine.lease = lease.unwrap_or(engine.lease);
    Ok(engine)
}

fn table(value: &Value, what: &str) -> Result<Params, Error> {
    let wrong = || Error::config(format!("{what} must be a table of keys and values"));
    value.as_object().cloned().ok_or_else(wrong)
}

/// Removes and reads a key. Null is as good as absent, since that is how vLLM writes an unset one.
fn take<T: de::DeserializeOwned>(keys: &mut Params, key: &str) -> Result<Option<T>, Error> {
    let value = keys.remove(key).unwrap_or_default();
    from_value(&value).map_err(|error| Error::config(format!("`{key}`: {error}")))
}

fn take_all(keys: &mut Params, names: &[&str]) -> Params {
    names.iter().filter_map(|name| keys.remove_entry(*name)).collect()
}

/// As [`take`], for a word whose letter case does not count.
fn take_word<T: de::DeserializeOwned>(keys: &mut Params, key: &str) -> Result<Option<T>, Error> {
    if let Some(Value::String(word)) = keys.get_mut(key) {
        *word = word.trim().to_lowercase();
    }
    take(keys, key)
}

pub(crate) fn take_mode(keys: &mut Params) -> Result<Option<TransferMode>, Error> {
    take_word(keys, TRANSFER_MODE_KEY)
}

fn take_children(keys: &mut Params, depth: usize) -> Result<Vec<ConnectorConfig>, Error> {
    if depth > MAX_DEPTH {
        return Err(Error::config(format!("connectors nest deeper than {MAX_DEPTH} levels")));
    }
    let children: Vec<Value> = take(keys, "connectors")?.unwrap_or_default();
    let read = |(index, child)| {
        ConnectorConfig::read(child, depth + 1)
            .and_then(without_protection_keys)
            .map_err(|error| Error::config(format!("`connectors[{index}]`: {error}")))
    };
    children.iter().enumerate().map(read).collect()
}

/// On one connector, these keys would leave the instance's other payload in the clear.
fn without_protection_keys(connector: ConnectorConfig) -> Result<ConnectorConfig, Error> {
    match ["encrypt", "trusted_fabric"].into_iter().find(|key| connector.options.contains_key(*key))
    {
        Some(key) => Err(Error::config(format!(
            "`{key}` holds for a whole instance, so set it at the top level, beside `connectors`"
        ))),
        None => Ok(connector),
    }
}
