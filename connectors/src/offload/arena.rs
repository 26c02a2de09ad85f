//! The host memory in which a rank keeps its stored blocks.

use std::sync::atomic::{AtomicBool, Ordering};

use kvferry_engine::Error;
use kvferry_engine::memory::Region;

/// It outlives a cache's registration.
pub(super) struct Arena {
    region: Region,
    is_written: AtomicBool,
}

impl Arena {
    pub fn new(region: Region) -> Self {
        Self { region, is_written: false.into() }
    }

    pub fn is_pinned(&self) -> bool {
        !self.region.info().elastic
    }

    /// Refuses a rank that was started anew under a scheduler that has yet to hear of it.
    pub fn source(&self) -> Result<&Region, Error> {
        let never = || Error::invalid("the blocks to load were never stored on this rank");
        self.is_written.load(Ordering::Acquire).then_some(&self.region).ok_or_else(never)
    }

    pub fn target(&self) -> &Region {
        self.is_written.store(true, Ordering::Release);
        &self.region
    }
}
