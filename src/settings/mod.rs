//! One config for an instance, and the engines and connectors that it starts.

mod host_port;
mod hosted;
mod keyed;
mod memory;
mod variables;
mod vllm;

use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::hosted::{Hosted, Metrics};
pub use self::keyed::Seat;
pub(crate) use self::memory::{memory_limit, shortage};
use self::vllm::Adapter;
pub(crate) use self::vllm::{Reading, Server};
use crate::connectors::{
    Bidirectional, Connector, ConnectorConfig, ConnectorRegistry, StackConfig, TransferMode,
    TransferRole,
};
use crate::transport::{AllocatorGuard, TransportRegistry};
use crate::{Engine, EngineConfig, Error, Role, config, input, transports};

/// An instance's settings, which its scheduler and its ranks share.
///
/// ```
/// let config: kvferry::Config = r#"
///     transports = ["shm", "tcp"]
///     lease = "45s"
/// "#.parse()?;
/// let engine = config.start(kvferry::Role::Solo)?;
/// assert!(engine.address().ip().is_loopback());
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Config {
    /// Whether the stack's transfer connectors produce, consume or do both.
    pub role: TransferRole,
    /// Whether they offer a prompt when it is whole, or while it is computed.
    pub transfer_mode: TransferMode,
    /// Whether the next turn's prefill loads what decode computed. Its keys stand beside the others.
    #[serde(flatten)]
    pub bidirectional: Bidirectional,
    /// `HOST:PORT` of a Prometheus endpoint. Rank `r` serves `r + 1` ports higher.
    pub metrics_listen: Option<String>,
    /// The cache is never remapped, whatever PyTorch's allocator is set to.
    pub stable_pool: bool,
    /// The engine's settings. In a file, they stand beside the others.
    #[serde(flatten)]
    pub engine: EngineConfig,
    /// The stack, in the order in which connectors supply tokens. Empty for one transfer connector.
    pub connectors: Vec<ConnectorConfig>,
}

/// The keys that neither the engine nor the stack knows.
#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnKeys {
    metrics_listen: Option<String>,
    stable_pool: bool,
}

impl OwnKeys {
    const NAMES: [&str; 2] = ["metrics_listen", "stable_pool"];
}

impl Config {
    /// Reads a TOML or JSON file. A relative `secret_file` or `disk.path` starts at its folder.
    ///
    /// # Errors
    /// Names the file, and the line or key that is wrong.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let read = Self::from_value(&input::read_document(path)?);
        Ok(read.map_err(|cause| input::in_file(path, cause))?.with_paths_beside(path))
    }

    /// Reads a file as [`load`](Self::load) does, and gives only the keys that it sets. A host can then
    /// add its own, and tell which defaults it may replace.
    ///
    /// # Errors
    /// As for [`load`](Self::load); or the file has vLLM's shape.
    pub fn keys_in(path: impl AsRef<Path>) -> Result<serde_json::Map<String, Value>, Error> {
        let path = path.as_ref();
        let mut document = input::read_document(path)?;
        let read = normalise(&mut document).and_then(|()| Self::from_plain(&document, &[]));
        let config = read.map_err(|cause| input::in_file(path, cause))?.with_paths_beside(path);
        let mut keys: serde_json::Map<_, _> = serde_json::to_value(config)
            .and_then(serde_json::from_value)
            .map_err(|cause| input::in_file(path, Error::config(cause)))?;
        keys.retain(|key, _| document.get(key).is_some());
        Ok(keys)
    }

    /// Reads settings in kvferry's own shape, or in that of vLLM's `--kv-transfer-config`.
    /// `${NAME}` in a string stands for that environment variable.
    ///
    /// # Errors
    /// Names the key that is wrong, and for an unknown one suggests the nearest.
    pub fn from_value(value: &Value) -> Result<Self, Error> {
        let mut value = value.clone();
        normalise(&mut value)?;
        let taken = vllm::strip(&mut value)?;
        Self::from_plain(&value, taken)
    }

    /// Reads one connector of a `--kv-transfer-config` for the vLLM adapter.
    #[doc(hidden)]
    pub fn for_vllm(entry: &Value, server: &Server) -> Result<Adapter, Error> {
        Adapter::read(entry, server)
    }

    /// Checks all that can be checked without starting anything.
    ///
    /// # Errors
    /// A setting is wrong, a transport or connector is unknown, or PyTorch's allocator may remap
    /// memory that would be pinned.
    pub fn check(&self) -> Result<(), Error> {
        Engine::builder(self.engine.clone()).transports(transports()).check()?;
        self.connector().map(drop)
    }

    /// Starts an engine with the built-in [`transports`], and the Prometheus endpoint if asked for.
    /// The stack's fields, such as `role` and `connectors`, play no part.
    ///
    /// # Errors
    /// A setting is wrong, an address cannot be had, or PyTorch's allocator may remap memory that
    /// would be pinned.
    pub fn start(&self, role: Role) -> Result<Engine, Error> {
        self.start_with(role, transports())
    }

    /// As [`start`](Self::start), with transports of the caller's choice.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn start_with(&self, role: Role, transports: TransportRegistry) -> Result<Engine, Error> {
        self.guard().transports(&self.engine, &transports).check()?;
        if let Some(listen) = self.metrics_listen.clone() {
            Metrics::beside(listen, [&self.engine]).serve(role)?;
        }
        Engine::builder(self.engine.clone()).role(role).transports(transports).start()
    }

    /// The stack, built from the built-in connectors. Nothing starts until one of its sides does.
    ///
    /// # Errors
    /// As for [`check`](Self::check).
    pub fn connector(&self) -> Result<Box<dyn Connector>, Error> {
        self.connector_with(&ConnectorRegistry::new(transports()))
    }

    /// As [`connector`](Self::connector), with connectors and transports of the caller's choice.
    ///
    /// # Errors
    /// As for [`check`](Self::check).
    pub fn connector_with(
        &self,
        registry: &ConnectorRegistry,
    ) -> Result<Box<dyn Connector>, Error> {
        let (stack, members) = registry.build_with_members(&self.stack())?;
        self.guard().part(format!("connector `{}`", stack.name()), stack.pins_memory()).check()?;
        let metrics =
            self.metrics_listen.clone().map(|listen| Metrics::beside(listen, &members.transfers));
        metrics.as_ref().map(|metrics| metrics.address(Role::Solo)).transpose()?;
        Ok(Box::new(Hosted { stack, metrics, stored_bytes: members.stored_bytes() }))
    }

    pub(crate) fn stack(&self) -> StackConfig {
        let mut stack = StackConfig::default();
        (stack.engine, stack.role) = (self.engine.clone(), self.role);
        (stack.transfer_mode, stack.bidirectional) = (self.transfer_mode, self.bidirectional);
        stack.connectors.clone_from(&self.connectors);
        stack
    }

    /// Makes each relative `secret_file` and `disk.path` start at the folder of the config's `file`.
    pub(crate) fn with_paths_beside(mut self, file: &Path) -> Self {
        let folder = file.parent().unwrap_or(Path::new(""));
        self.engine.secret_file = self.engine.secret_file.map(|file| folder.join(file));
        start_paths_at(folder, &mut self.connectors);
        self
    }

    /// The keys `taken` are gone from `value`, but an unknown one may be a misspelling of them.
    fn from_plain(value: &Value, taken: &[&str]) -> Result<Self, Error> {
        let (stack, own) =
            StackConfig::from_value_beside(value, &[&OwnKeys::NAMES, taken].concat())?;
        let OwnKeys { metrics_listen, stable_pool } = config::from_value(&own.into())?;
        let StackConfig { mut engine, role, transfer_mode, bidirectional, connectors, .. } = stack;
        engine.transports.iter_mut().for_each(|name| *name = name.trim().to_lowercase());
        Ok(Self {
            role,
            transfer_mode,
            bidirectional,
            metrics_listen,
            stable_pool,
            engine,
            connectors,
        })
    }

    fn guard(&self) -> AllocatorGuard {
        AllocatorGuard::from_env().stable_pool(self.stable_pool)
    }
}

impl FromStr for Config {
    type Err = Error;

    /// Reads JSON if the text opens with a brace, and TOML otherwise.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::from_value(&input::parse_document(text)?)
    }
}

/// Turns values as people write them into those that the settings' types take.
fn normalise(value: &mut Value) -> Result<(), Error> {
    input::restore_integers(value);
    variables::expand(value)
}

fn ports(engine: &EngineConfig) -> Option<RangeInclusive<u16>> {
    engine.ports.map(|[first, last]| first..=last)
}

fn start_paths_at(folder: &Path, connectors: &mut [ConnectorConfig]) {
    for connector in connectors {
        for (key, value) in &mut connector.options {
            let path = match key.as_str() {
                "secret_file" => Some(value),
                // An empty one is refused later.
                "disk" => value.get_mut("path").filter(|path| **path != ""),
                _ => None,
            };
            if let Some(Value::String(path)) = path {
                *path = folder.join(&*path).to_string_lossy().into_owned();
            }
        }
        start_paths_at(folder, &mut connector.connectors);
    }
}
