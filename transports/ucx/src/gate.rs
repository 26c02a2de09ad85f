//! Keeps the closing of endpoints apart from `cuda_ipc` gets, across all threads of the process.
//!
//! UCX keeps one set of mappings for each peer's process. In 1.22.0, closing any endpoint to that
//! process unmaps them all, under the gets of its other endpoints too. A later get maps them anew.
//! UCX does not say which process an endpoint leads to, so one gate serves for all.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::sys::Library;

const UNMAPS_ON_CLOSE: [u32; 3] = [1, 22, 0];

/// Never blocks, since each thread must go on polling for its own gets.
#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<Mutex<Inside>>);

#[derive(Default)]
struct Inside {
    getting: usize,
    closing: usize,
}

/// While it lives, no endpoint is closed.
pub(crate) struct Getting(Gate);

/// While it lives, no get starts.
pub(crate) struct Closing(Gate);

impl Gate {
    /// The gate of everything that uses `library`, if it needs one.
    pub fn of(library: &Library) -> Option<Self> {
        static GATES: Mutex<BTreeMap<usize, Gate>> = Mutex::new(BTreeMap::new());
        (library.version() == UNMAPS_ON_CLOSE)
            .then(|| GATES.lock().entry(library.identity()).or_default().clone())
    }

    pub fn try_get(&self) -> Option<Getting> {
        let mut inside = self.0.lock();
        (inside.closing == 0).then(|| {
            inside.getting += 1;
            Getting(self.clone())
        })
    }

    pub fn ask_to_close(&self) -> Closing {
        self.0.lock().closing += 1;
        Closing(self.clone())
    }
}

impl Closing {
    /// Whether the gets that were under way have ended.
    pub fn may_proceed(&self) -> bool {
        self.0.0.lock().getting == 0
    }
}

impl Drop for Getting {
    fn drop(&mut self) {
        self.0.0.lock().getting -= 1;
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.0.lock().closing -= 1;
    }
}
