//! A `listen` address that several connectors of a stack have in common.

use std::sync::atomic::{AtomicBool, Ordering};

use kvferry_engine::Desk;

/// Only one engine can listen there, and a transfer's must. Whichever does passes peers' questions
/// on to the offload store.
#[derive(Debug, Default)]
pub(crate) struct Door {
    pub desk: Desk,
    has_transfer: AtomicBool,
}

impl Door {
    /// Said while the stack is built, so before any side starts.
    pub fn give_to_transfer(&self) {
        self.has_transfer.store(true, Ordering::Relaxed);
    }

    pub fn has_transfer(&self) -> bool {
        self.has_transfer.load(Ordering::Relaxed)
    }
}
