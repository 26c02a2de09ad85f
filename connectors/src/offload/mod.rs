//! A prefix cache in host memory, with a disk and peers below it.
//!
//! The scheduler side owns the one index and decides where each block lies. The ranks copy as
//! they are told into equal arenas, so they cannot disagree about hashes or eviction. A request
//! only ever loads from host memory: the lower [`tiers`] fill that first.

mod arena;
mod blocks;
mod copier;
pub(crate) mod disk;
mod journal;
mod memory;
mod peers;
mod saves;
mod scheduler;
mod settings;
mod slabs;
mod step;
mod store;
mod tiers;
mod tracked;
mod worker;

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::config::ByteSize;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{EngineConfig, Error};

use crate::door::Door;
use crate::{Connector, Instance, SchedulerSide, WorkerSide};
pub use scheduler::KeyedStore;
use scheduler::OffloadScheduler;
pub use settings::DiskConfig;
use settings::Settings;
use slabs::MAX_BUDGET_BYTES;
use worker::OffloadWorker;

/// Keeps computed blocks in host memory by their hash, and loads them for later requests.
///
/// For a cache on a device, a rank pins its whole share when it registers. Otherwise memory is
/// taken as the store fills. Once it is full, the least recently used prefixes are evicted from
/// their ends, and never a block that is being copied or is promised to a request.
///
/// The [disk](Self::disk) and [peers](Self::peers) know KV by what computed it, so they take part
/// only once the host has given its [fingerprint](SchedulerSide::identify).
#[derive(Clone)]
pub struct OffloadConnector {
    size: ByteSize,
    settings: Settings,
}

// Callers rely on these, which the transports' factories would take away. No method changes it
// through a reference, so a panic cannot leave it half changed.
impl UnwindSafe for OffloadConnector {}
impl RefUnwindSafe for OffloadConnector {}

impl OffloadConnector {
    /// A store of at most `size`, which the instance's ranks share evenly.
    pub fn new(size: ByteSize) -> Self {
        Self { size, settings: Settings::default() }
    }

    /// The same under another name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// Whether it may go on more slowly if a device's copy kernel does not work, the store cannot
    /// be pinned or the disk has no direct I/O, as it does by default.
    #[must_use]
    pub fn allow_fallback(mut self, allow_fallback: bool) -> Self {
        self.settings.allow_fallback = allow_fallback;
        self
    }

    /// Writes every block through to a folder, and finds it there later.
    #[must_use]
    pub fn disk(mut self, disk: DiskConfig) -> Self {
        self.settings.disk = Some(disk);
        self
    }

    /// Sets how it reaches peers and its own ranks. If `listen` has a port other than 0, it shares
    /// its blocks with the peers that ask there.
    #[must_use]
    pub fn engine(mut self, config: EngineConfig, transports: TransportRegistry) -> Self {
        (self.settings.engine, self.settings.transports) = (config, transports);
        self
    }

    /// Shares `listen` with a stack's other connectors. With no door, another store has it.
    pub(crate) fn behind(mut self, door: Option<Arc<Door>>) -> Self {
        self.settings.door = door;
        self
    }

    /// Loads from the instances at these `HOST:PORT`s. A name stands for all its addresses.
    #[must_use]
    pub fn peers(mut self, peers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.peers = peers.into_iter().map(Into::into).collect();
        self
    }

    /// How much of the store one peer may keep pinned. The default is a quarter.
    #[must_use]
    pub fn peer_quota(mut self, quota: ByteSize) -> Self {
        self.settings.peer_quota = Some(quota);
        self
    }

    /// How long a request waits for a peer to say what it has. The default is 250 ms.
    #[must_use]
    pub fn ask_timeout(mut self, timeout: Duration) -> Self {
        self.settings.ask_timeout = timeout;
        self
    }

    /// How long a request waits for the next blocks from the disk or a peer. The default is 2 s.
    #[must_use]
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.settings.load_timeout = timeout;
        self
    }

    /// Names the setting that is wrong.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.settings.check()
    }

    fn bytes_per_rank(&self, instance: &Instance) -> u64 {
        (self.size.0 / u64::from(instance.ranks)).min(MAX_BUDGET_BYTES)
    }
}

impl Connector for OffloadConnector {
    fn name(&self) -> &str {
        &self.settings.name
    }

    /// It pins memory of its own, but reaches the cache by plain copies.
    fn pins_memory(&self) -> bool {
        false
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        instance.check().and_then(|()| self.check())?;
        let (settings, budget_bytes) = (self.settings.clone(), self.bytes_per_rank(instance));
        Ok(Box::new(OffloadScheduler::start(settings, instance.clone(), budget_bytes)?))
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        instance.check_rank(rank).and_then(|()| self.check())?;
        Ok(Box::new(OffloadWorker::start(self, instance.clone(), rank)?))
    }
}

fn random() -> Result<u128, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map(|()| u128::from_le_bytes(bytes))
        .map_err(|error| Error::config(format!("the system has no random numbers: {error}")))
}
