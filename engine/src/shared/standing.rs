//! What a host or an operator has said of the instance as a whole.

use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(crate) struct Standing {
    draining: AtomicBool,
}

impl Standing {
    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }
}
