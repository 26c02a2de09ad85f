//! One config for an instance, and the engines and connectors that it starts.

use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::connectors::{
    Connector, ConnectorConfig, ConnectorRegistry, Instance, SchedulerSide, StackConfig,
    TransferRole, WorkerSide,
};
use crate::transport::{AllocatorGuard, TransportRegistry};
use crate::{Engine, EngineConfig, Error, Role, config, input, prometheus, transports};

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
    /// Reads a TOML or JSON file. A relative `secret_file` is looked for beside it.
    ///
    /// # Errors
    /// Names the file, and the line or key that is wrong.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = input::read_text(path, input::DOCUMENT_BYTES)?;
        let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
        let parsed = if is_json { Self::from_json(&text) } else { text.parse() };
        let mut config = parsed.map_err(|cause| input::in_file(path, cause))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        config.engine.secret_file = config.engine.secret_file.map(|file| folder.join(file));
        look_for_secrets_in(folder, &mut config.connectors);
        Ok(config)
    }

    /// Reads settings in kvferry's own shape, or in that of vLLM's `--kv-transfer-config`.
    ///
    /// # Errors
    /// Names the key that is wrong, and for an unknown one suggests the nearest.
    pub fn from_value(value: &Value) -> Result<Self, Error> {
        let mut value = value.clone();
        input::restore_integers(&mut value);
        let (stack, own) = StackConfig::from_value_beside(&value, &OwnKeys::NAMES)?;
        let OwnKeys { metrics_listen, stable_pool } = config::from_value(&own.into())?;
        let StackConfig { mut engine, role, connectors, .. } = stack;
        engine.transports.iter_mut().for_each(|name| *name = name.trim().to_lowercase());
        Ok(Self { role, metrics_listen, stable_pool, engine, connectors })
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
    /// The fields `role` and `connectors` are the stack's, and play no part.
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
        serve_metrics(self.metrics_listen.as_deref(), role)?;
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
        let mut stack = StackConfig::default();
        (stack.engine, stack.role) = (self.engine.clone(), self.role);
        stack.connectors.clone_from(&self.connectors);
        let stack = registry.build(&stack)?;
        self.guard().part(format!("connector `{}`", stack.name()), stack.pins_memory()).check()?;
        let Some(listen) = self.metrics_listen.clone() else { return Ok(stack) };
        prometheus::address(&listen, Role::Solo)?;
        Ok(Box::new(WithEndpoint { stack, listen }))
    }

    fn from_json(text: &str) -> Result<Self, Error> {
        let wrong = |cause| Error::config(format!("not valid JSON: {cause}"));
        Self::from_value(&serde_json::from_str(text).map_err(wrong)?)
    }

    fn from_toml(text: &str) -> Result<Self, Error> {
        // The parser's own message quotes the whole line, however long that is.
        let wrong = |cause: toml::de::Error| {
            let before = text.bytes().take(cause.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            Error::config(format!("not valid TOML: {} at line {line}", cause.message()))
        };
        Self::from_value(&toml::from_str(text).map_err(wrong)?)
    }

    fn guard(&self) -> AllocatorGuard {
        AllocatorGuard::from_env().stable_pool(self.stable_pool)
    }
}

impl FromStr for Config {
    type Err = Error;

    /// Reads JSON if the text opens with a brace, and TOML otherwise.
    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}');
        if text.trim_start().starts_with('{') {
            Self::from_json(text)
        } else {
            Self::from_toml(text)
        }
    }
}

fn look_for_secrets_in(folder: &Path, connectors: &mut [ConnectorConfig]) {
    for connector in connectors {
        if let Some(Value::String(file)) = connector.options.get_mut("secret_file") {
            *file = folder.join(&*file).to_string_lossy().into_owned();
        }
        look_for_secrets_in(folder, &mut connector.connectors);
    }
}

fn serve_metrics(listen: Option<&str>, role: Role) -> Result<(), Error> {
    listen.map_or(Ok(()), |listen| prometheus::serve(prometheus::address(listen, role)?))
}

/// A stack whose sides also start the Prometheus endpoint.
struct WithEndpoint {
    stack: Box<dyn Connector>,
    listen: String,
}

#[deny(clippy::missing_trait_methods)]
impl Connector for WithEndpoint {
    fn name(&self) -> &str {
        self.stack.name()
    }

    fn pins_memory(&self) -> bool {
        self.stack.pins_memory()
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        serve_metrics(Some(&self.listen), Role::Scheduler { ranks: instance.ranks })?;
        self.stack.scheduler(instance)
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        serve_metrics(Some(&self.listen), Role::Rank { rank, ranks: instance.ranks })?;
        self.stack.worker(instance, rank)
    }
}
