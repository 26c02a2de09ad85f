//! Transports by name.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Capabilities, Ports, Rails, Transport, TransportError, Workers};
use crate::config;

/// A transport's table in a config.
pub type OptionTable = serde_json::Map<String, serde_json::Value>;

/// The fields of `options` that are set, as a table.
pub fn option_table(options: &impl Serialize) -> OptionTable {
    let Ok(serde_json::Value::Object(table)) = serde_json::to_value(options) else {
        return OptionTable::new();
    };
    table.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

/// What a transport is started with.
#[derive(Clone)]
#[non_exhaustive]
pub struct Context {
    /// The address that the engine listens on. A transport listens on no other.
    pub listen: IpAddr,
    /// The ports that it may listen on there, and how peers know them.
    pub ports: Ports,
    /// Whether the config asks for it by name, rather than for whatever is usable.
    pub named: bool,
    /// Whether the config has `encrypt`. See [`TransportFactory::protects_payload`].
    pub encrypt: bool,
    /// How long a part of a connection may move no byte before the transport should give it up.
    pub stall_timeout: Duration,
    /// Starts its threads.
    pub workers: Workers,
    /// Spreads its reads over several network cards.
    pub rails: Rails,
    /// Its table in the config, `[transport.NAME]`.
    pub options: serde_json::Value,
    pub(crate) fall_back: Arc<dyn Fn(&str) -> bool + Send + Sync>,
}

impl Context {
    /// Whether the config lets the transport take a slower path of its own. If so, that is logged
    /// with its `cause`, and counted.
    pub fn may_fall_back(&self, cause: &str) -> bool {
        (self.fall_back)(cause)
    }

    /// The options as a type of the transport's own.
    ///
    /// # Errors
    /// Names the wrong key or value.
    pub fn parse_options<T: DeserializeOwned>(&self) -> Result<T, TransportError> {
        config::from_value(&self.options).map_err(|error| TransportError::Config(error.to_string()))
    }
}

impl Default for Context {
    fn default() -> Self {
        let options = serde_json::Value::Object(serde_json::Map::new());
        Self {
            listen: Ipv4Addr::LOCALHOST.into(),
            ports: Ports::default(),
            named: true,
            encrypt: false,
            stall_timeout: crate::config::EngineConfig::default().stall_timeout,
            workers: Workers::default(),
            rails: Rails::default(),
            fall_back: Arc::new(|_| true),
            options,
        }
    }
}

/// Starts one kind of transport.
pub trait TransportFactory: Send + Sync {
    /// The name by which a config chooses it, in lower case.
    fn name(&self) -> &str;

    /// Starts it. This should be quick, and leave threads and sockets until they are needed.
    ///
    /// # Errors
    /// [`TransportError::Config`] for wrong options, otherwise why it cannot work here.
    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError>;

    /// The options that it takes where the config gives none, for `kvferry doctor` to print.
    fn default_options(&self) -> OptionTable {
        OptionTable::new()
    }

    /// Whether it pins memory, for checks that run before anything is started.
    fn pins_memory(&self) -> bool {
        Capabilities::default().pins_memory
    }

    /// Whether its payload never leaves the node, or is encrypted and authenticated whenever either
    /// end has [`Context::encrypt`]. Otherwise `encrypt` starts it only with `trusted_fabric`.
    fn protects_payload(&self) -> bool {
        false
    }
}

/// The transports that a config can name, fastest first.
#[derive(Clone, Default)]
pub struct TransportRegistry {
    factories: Vec<Arc<dyn TransportFactory>>,
}

impl TransportRegistry {
    /// Adds a transport after the others, or replaces the one of the same name.
    #[must_use]
    pub fn with(mut self, factory: impl TransportFactory + 'static) -> Self {
        let factory: Arc<dyn TransportFactory> = Arc::new(factory);
        match self.factories.iter_mut().find(|known| known.name() == factory.name()) {
            Some(known) => *known = factory,
            None => self.factories.push(factory),
        }
        self
    }

    /// The transport of this name, in any letter case.
    ///
    /// # Errors
    /// Lists the names that exist.
    pub fn get(&self, name: &str) -> Result<&dyn TransportFactory, crate::error::Error> {
        self.iter().find(|known| known.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let names: Vec<_> = self.iter().map(TransportFactory::name).collect();
            crate::error::Error::config(config::unknown("transport", name, &names))
        })
    }

    /// All of them, in order.
    pub fn iter(&self) -> impl Iterator<Item = &dyn TransportFactory> {
        self.factories.iter().map(Arc::as_ref)
    }
}
