//! What an offload store is told, beside its size.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::config::ByteSize;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Engine, EngineBuilder, EngineConfig, Error, Role};
use serde::Deserialize;

use super::disk::Script;
use crate::door::Door;

/// Longer ones would overflow a clock, or be a slip of the unit.
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(3600);

/// Where an offload store keeps its blocks beyond host memory.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DiskConfig {
    /// The folder, which the scheduler and every rank must see. Other servers may share it.
    pub path: PathBuf,
    /// The most that the store's files there may take, whoever wrote them.
    pub size: ByteSize,
    /// Stands between the store and the drive, to play its faults.
    #[doc(hidden)]
    #[serde(skip)]
    pub script: Option<Script>,
}

impl DiskConfig {
    /// At most `size` in the folder `path`, which is made if it is missing.
    pub fn new(path: impl Into<PathBuf>, size: ByteSize) -> Self {
        Self { path: path.into(), size, script: None }
    }
}

#[derive(Clone)]
pub(super) struct Settings {
    pub name: String,
    pub allow_fallback: bool,
    pub disk: Option<DiskConfig>,
    pub engine: EngineConfig,
    pub transports: TransportRegistry,
    pub door: Option<Arc<Door>>,
    pub peers: Vec<String>,
    pub peer_quota: Option<ByteSize>,
    pub ask_timeout: Duration,
    pub load_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: "offload".into(),
            allow_fallback: true,
            disk: None,
            engine: EngineConfig::default(),
            transports: TransportRegistry::default(),
            door: Some(Arc::default()),
            peers: Vec::new(),
            peer_quota: None,
            ask_timeout: Duration::from_millis(250),
            load_timeout: Duration::from_secs(2),
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), Error> {
        let timeouts = [("ask_timeout", self.ask_timeout), ("load_timeout", self.load_timeout)];
        let wrong = if let Some((key, value)) = timeouts.iter().find(|it| !TIMEOUTS.contains(&it.1))
        {
            format!("`{key}` is {value:?}; it must lie between 1ms and 1h")
        } else if let Some(peer) = self.peers.iter().find(|peer| !is_host_and_port(peer)) {
            format!("`peers` has \"{peer:.80}\", which is not a HOST:PORT such as prefill-1:5600")
        } else if self.disk.as_ref().is_some_and(|disk| disk.path.as_os_str().is_empty()) {
            "`disk.path` is empty; it must name a folder".into()
        } else {
            return Ok(());
        };
        Err(Error::config(wrong))
    }

    pub fn builder(&self, role: Role) -> EngineBuilder {
        Engine::builder(self.engine.clone()).role(role).transports(self.transports.clone())
    }

    /// Whether peers know where to ask this store.
    pub fn listens(&self) -> bool {
        self.door.is_some() && !self.engine.listen.trim().ends_with(":0")
    }

    /// Starts something that the disk and peers need, if there is a use for it. A store that lists
    /// neither only does others a favour, and goes on without.
    pub fn start<T>(&self, start: impl FnOnce() -> Result<T, Error>) -> Result<Option<T>, Error> {
        if self.disk.is_some() || !self.peers.is_empty() {
            return start().map(Some);
        } else if self.door.as_ref().is_some_and(|door| door.may_be_anothers()) {
            return Ok(None);
        }
        let warn = |error| tracing::warn!(%error, "the offload store is not shared with peers");
        Ok(self.listens().then(start).and_then(|started| started.map_err(warn).ok()))
    }
}

fn is_host_and_port(text: &str) -> bool {
    text.trim().rsplit_once(':').is_some_and(|(host, port)| {
        let is_host = !host.is_empty() && !host.contains(['/', ' ', ',']);
        is_host && matches!(port.parse::<u16>(), Ok(1..))
    })
}
