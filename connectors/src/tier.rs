//! Where an offload store has blocks.

use std::ops::Range;

use kvferry_engine::Digest;

use crate::RequestId;

/// A place that an offload store loads from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// Its host memory.
    Memory,
    /// Its disk.
    Disk,
    /// Another instance's store.
    Peer,
}

impl Tier {
    /// A stable name, as metrics label it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Peer => "peer",
        }
    }
}

/// A change in what a store has, for a host to pass on to its routers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreEvent {
    /// A tier has these blocks of a request that has just finished, or is writing them.
    #[non_exhaustive]
    Stored {
        /// The request.
        request: RequestId,
        /// Host memory or the disk.
        tier: Tier,
        /// The cache group.
        group: usize,
        /// Their places in that group's table.
        positions: Range<u32>,
    },
    /// A tier does not have these blocks, which were announced.
    #[non_exhaustive]
    Removed {
        /// Host memory or the disk.
        tier: Tier,
        /// The cache group.
        group: usize,
        /// For each, the [block hash](crate::Request::block_hashes) that covers its last token.
        hashes: Vec<Digest>,
    },
}
