//! A prefix cache in host memory.
//!
//! The scheduler side owns the one index and decides where each block lies. The ranks copy as
//! they are told into equal slabs, so they cannot disagree about hashes or eviction.

mod blocks;
mod copier;
mod saves;
mod scheduler;
mod slabs;
mod store;
mod worker;

use kvferry_engine::Error;
use kvferry_engine::config::ByteSize;
use kvferry_engine::layout::BlockId;
use serde::{Deserialize, Serialize};

use crate::{Connector, Instance, RequestId, SchedulerSide, WorkerSide};
use scheduler::OffloadScheduler;
use worker::OffloadWorker;

/// Keeps computed blocks in host memory by their hash, and loads them for later requests.
///
/// For a cache on a device, a rank pins its whole share when it registers. Otherwise memory is
/// taken as the store fills. Once it is full, the least recently used prefixes are evicted from
/// their ends, and never a block that is being copied or is promised to a request.
pub struct OffloadConnector {
    name: String,
    size: ByteSize,
    allow_fallback: bool,
}

impl OffloadConnector {
    /// A store of at most `size`, which the instance's ranks share evenly.
    pub fn new(size: ByteSize) -> Self {
        Self { name: "offload".into(), size, allow_fallback: true }
    }

    /// The same under another name.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Whether a rank may go on with slower copies if its device's copy kernel does not work or the
    /// store cannot be pinned, as it does by default. Otherwise its registration fails.
    #[must_use]
    pub fn allow_fallback(self, allow_fallback: bool) -> Self {
        Self { allow_fallback, ..self }
    }

    fn bytes_per_rank(&self, instance: &Instance) -> u64 {
        self.size.0 / u64::from(instance.ranks)
    }
}

impl Connector for OffloadConnector {
    fn name(&self) -> &str {
        &self.name
    }

    /// It pins memory of its own, but reaches the cache by plain copies.
    fn pins_memory(&self) -> bool {
        false
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        instance.check()?;
        let budget_bytes = self.bytes_per_rank(instance);
        Ok(Box::new(OffloadScheduler::new(&self.name, instance.clone(), budget_bytes)))
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        instance.check_rank(rank)?;
        Ok(Box::new(OffloadWorker::start(self, instance.clone(), rank)?))
    }
}

/// Where a stored block lies, on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct Slot {
    slab: u32,
    offset: u64,
}

/// One block to copy to or from the store.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Move {
    group: usize,
    block: BlockId,
    slot: Slot,
}

type SaveId = u64;

#[derive(Default, Serialize, Deserialize)]
struct Step {
    /// Set if the step has saves.
    slab_bytes: u64,
    loads: Vec<(RequestId, Result<Vec<Move>, Error>)>,
    saves: Vec<Save>,
    /// Earlier saves out of blocks that this step may overwrite.
    barriers: Vec<SaveId>,
    /// Requests whose blocks are held until their saves have ended.
    finished: Vec<RequestId>,
}

#[derive(Serialize, Deserialize)]
struct Save {
    id: SaveId,
    request: RequestId,
    moves: Vec<Move>,
    /// Whether the blocks go while the request runs, so that a barrier may soon wait for them.
    fleeting: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Report {
    rank: u32,
    /// The bytes of each group's block, in the report of a registration.
    block_bytes: Option<Vec<u64>>,
    /// Saves that have ended, and whether they succeeded.
    saves: Vec<(SaveId, bool)>,
}
