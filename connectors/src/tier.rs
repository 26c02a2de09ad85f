//! Where an offload store had a block.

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
