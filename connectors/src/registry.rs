//! Connectors by name.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::config::{self, ByteSize};
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{EngineConfig, Error};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::{canonical, engine_with, take_mode};
use crate::door::Door;
use crate::{
    Bidirectional, Connector, ConnectorConfig, DiskConfig, MultiConnector, OffloadConnector,
    StackConfig, TransferConnector, TransferMode, TransferRole,
};

type Built = Result<Box<dyn Connector>, Error>;
type Factory = dyn Fn(&BuildContext<'_>) -> Built + Send + Sync;

/// The kinds of connector that a config can name.
#[derive(Clone)]
pub struct ConnectorRegistry {
    transports: TransportRegistry,
    factories: BTreeMap<String, Arc<Factory>>,
}

/// What a connector is built from.
pub struct BuildContext<'a> {
    /// The name for its statistics, which no other in the stack has.
    pub name: String,
    /// Its entry in the config.
    pub config: &'a ConnectorConfig,
    /// Its role, stated or inherited.
    pub role: TransferRole,
    /// The mode of its parent.
    pub transfer_mode: TransferMode,
    /// Its parent's settings of the way back from decode.
    pub bidirectional: Bidirectional,
    /// The stack's engine settings.
    pub engine: &'a EngineConfig,
    /// The transports that those settings can name.
    pub transports: &'a TransportRegistry,
    registry: &'a ConnectorRegistry,
    names: &'a RefCell<BTreeSet<String>>,
    members: &'a RefCell<Members>,
}

/// The built-in connectors of a stack, at whatever depth.
#[doc(hidden)]
#[derive(Default)]
pub struct Members {
    /// The settings of each transfer's engines.
    pub transfers: Vec<EngineConfig>,
    /// Whether any transfer is in push mode.
    pub pushes: bool,
    /// Whether any transfer is bidirectional.
    pub is_bidirectional: bool,
    /// The name and size of each offload store.
    pub stores: Vec<(String, ByteSize)>,
    /// The stores themselves.
    pub offloads: Vec<OffloadConnector>,
    /// The disk of each store that has one.
    pub disks: Vec<DiskConfig>,
    /// Whether any store lists peers.
    pub has_peers: bool,
    /// By the port of `listen`, with whether a store is behind it.
    doors: BTreeMap<String, (Arc<Door>, bool)>,
}

impl Members {
    fn door(&mut self, engine: &EngineConfig) -> &mut (Arc<Door>, bool) {
        let port = engine.listen.trim().rsplit(':').next().unwrap_or_default();
        self.doors.entry(port.into()).or_default()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stores.iter().map(|(_, size)| size.0).fold(0, u64::saturating_add)
    }
}

impl ConnectorRegistry {
    /// The built-in kinds, whose transfers choose among `transports`.
    pub fn new(transports: TransportRegistry) -> Self {
        Self { transports, factories: BTreeMap::new() }
            .with("transfer", transfer)
            .with("offload", offload)
            .with("multi", multi)
    }

    /// Adds a kind, or replaces the one of that name. Letter case and a trailing `Connector` do
    /// not count.
    #[must_use]
    pub fn with(
        mut self,
        kind: &str,
        factory: impl Fn(&BuildContext<'_>) -> Built + Send + Sync + 'static,
    ) -> Self {
        self.factories.insert(canonical(kind), Arc::new(factory));
        self
    }

    /// Builds a stack, and starts nothing.
    ///
    /// # Errors
    /// Names the connector, and its unknown kind or wrong option.
    pub fn build(&self, stack: &StackConfig) -> Built {
        self.build_with_members(stack).map(|(connector, _)| connector)
    }

    /// As [`build`](Self::build), and says what the stack is made of.
    #[doc(hidden)]
    pub fn build_with_members(
        &self,
        stack: &StackConfig,
    ) -> Result<(Box<dyn Connector>, Members), Error> {
        let root = match &stack.connectors[..] {
            [only] => only.clone(),
            all => ConnectorConfig { connectors: all.into(), ..ConnectorConfig::new("kvferry") },
        };
        let context = BuildContext {
            name: String::new(),
            config: &root,
            role: stack.role,
            transfer_mode: stack.transfer_mode,
            bidirectional: stack.bidirectional,
            engine: &stack.engine,
            transports: &self.transports,
            registry: self,
            names: &RefCell::default(),
            members: &RefCell::default(),
        };
        Ok((context.build(&root)?, context.members.take()))
    }
}

impl BuildContext<'_> {
    /// The options of a connector that has no children, as a type of its own.
    ///
    /// # Errors
    /// Names the wrong key or value.
    pub fn parse_options<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.refuse_children()?;
        config::from_value(&self.config.options.clone().into())
    }

    /// Builds the children of a composer. Its options are their transfers' settings.
    ///
    /// # Errors
    /// Names the child, and its unknown kind or wrong option.
    pub fn build_children(&self) -> Result<Vec<Box<dyn Connector>>, Error> {
        let (engine, transfer_mode, bidirectional) = self.transfer_settings()?;
        let context = BuildContext {
            name: String::new(),
            engine: &engine,
            transfer_mode,
            bidirectional,
            ..*self
        };
        self.config.connectors.iter().map(|child| context.build(child)).collect()
    }

    /// Those that it inherits, with its options in their place.
    fn transfer_settings(&self) -> Result<(EngineConfig, TransferMode, Bidirectional), Error> {
        let mut keys = self.config.options.clone();
        let mode = take_mode(&mut keys)?.unwrap_or(self.transfer_mode);
        let bidirectional = self.bidirectional.with_taken(&mut keys)?;
        Ok((engine_with(self.engine, keys, &[])?, mode, bidirectional))
    }

    fn build(&self, config: &ConnectorConfig) -> Built {
        let kind = match canonical(&config.kind) {
            kind if kind != "kvferry" => kind,
            _ if config.connectors.is_empty() => "transfer".into(),
            _ => "multi".into(),
        };
        let factory = self.registry.factories.get(&kind).ok_or_else(|| {
            let known: Vec<_> = self.registry.factories.keys().map(String::as_str).collect();
            Error::config(config::unknown("connector", &config.kind, &known))
        })?;
        let name = self.unique_name(config.name.as_deref().unwrap_or(&kind));
        let context =
            BuildContext { name, config, role: config.role.unwrap_or(self.role), ..*self };
        if !["transfer", "offload", "multi"].contains(&kind.as_str()) {
            self.members.borrow_mut().door(self.engine).0.show_to_stranger();
        }
        factory(&context).map_err(|error| match config.connectors[..] {
            [] => Error::new(error.kind(), format!("connector `{}`: {error}", context.name)),
            _ => error,
        })
    }

    fn unique_name(&self, wished: &str) -> String {
        let mut name = wished.to_owned();
        let mut number = 1;
        while !self.names.borrow_mut().insert(name.clone()) {
            number += 1;
            name = format!("{wished}{number}");
        }
        name
    }

    fn refuse_children(&self) -> Result<(), Error> {
        if self.config.connectors.is_empty() {
            return Ok(());
        }
        let name = &self.name;
        Err(Error::config(format!("connector `{name}` takes no `connectors`; put them in a multi")))
    }
}

fn transfer(context: &BuildContext<'_>) -> Built {
    context.refuse_children()?;
    let (engine, mode, bidirectional) = context.transfer_settings()?;
    engine.transports.iter().try_for_each(|name| context.transports.get(name).map(drop))?;
    let mut members = context.members.borrow_mut();
    let door = members.door(&engine).0.clone();
    members.transfers.push(engine.clone());
    members.pushes |= mode == TransferMode::Push;
    members.is_bidirectional |= bidirectional.enabled;
    let connector = TransferConnector::new(engine, context.transports.clone(), context.role);
    let connector = connector.at(&door);
    Ok(Box::new(connector.mode(mode).bidirectional(bidirectional).named(&context.name)))
}

fn offload(context: &BuildContext<'_>) -> Built {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        #[serde(alias = "cpu_bytes_to_use")]
        size: ByteSize,
        disk: Option<DiskConfig>,
        peers: Option<Vec<String>>,
        peer_quota: Option<ByteSize>,
        #[serde(default, with = "humantime_serde")]
        ask_timeout: Option<Duration>,
        #[serde(default, with = "humantime_serde")]
        load_timeout: Option<Duration>,
    }
    let Options { size, disk, peers, peer_quota, ask_timeout, load_timeout } =
        context.parse_options()?;
    let (engine, peers, mut members) =
        (context.engine, peers.unwrap_or_default(), context.members.borrow_mut());
    members.stores.push((context.name.clone(), size));
    members.disks.extend(disk.clone());
    members.has_peers |= !peers.is_empty();
    let (door, has_store) = members.door(engine);
    let mut store = OffloadConnector::new(size)
        .named(&context.name)
        .allow_fallback(engine.allow_fallback)
        .engine(engine.clone(), context.transports.clone())
        .behind((!mem::replace(has_store, true)).then(|| door.clone()))
        .peers(peers);
    if let Some(disk) = disk {
        store = store.disk(disk);
    }
    if let Some(peer_quota) = peer_quota {
        store = store.peer_quota(peer_quota);
    }
    if let Some(ask_timeout) = ask_timeout {
        store = store.ask_timeout(ask_timeout);
    }
    if let Some(load_timeout) = load_timeout {
        store = store.load_timeout(load_timeout);
    }
    store.check()?;
    members.offloads.push(store.clone());
    Ok(Box::new(store))
}

fn multi(context: &BuildContext<'_>) -> Built {
    Ok(Box::new(MultiConnector::new(context.build_children()?)))
}
