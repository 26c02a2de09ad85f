//! A `listen` address that several connectors of a stack have in common.

use std::sync::atomic::{AtomicBool, Ordering};

use kvferry_engine::Desk;

/// Only one engine can listen there, and a transfer's must. Whichever does passes peers' questions
/// on to the offload store.
#[derive(Debug, Default)]
pub(crate) struct Door {
    pub desk: Desk,
    has_transfer: AtomicBool,
    has_stranger: AtomicBool,
}

impl Door {
    /// Said while the stack is built, so before any side starts.
    pub fn give_to_transfer(&self) {
        self.has_transfer.store(true, Ordering::Relaxed);
    }

    /// Likewise, for a connector that is not built in, and may listen there by itself.
    pub fn show_to_stranger(&self) {
        self.has_stranger.store(true, Ordering::Relaxed);
    }

    pub fn may_be_anothers(&self) -> bool {
        self.has_stranger.load(Ordering::Relaxed) && !self.has_transfer()
    }

    pub fn has_transfer(&self) -> bool {
        self.has_transfer.load(Ordering::Relaxed)
    }
}
