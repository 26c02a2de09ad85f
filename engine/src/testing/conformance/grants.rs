//! Grants that a test opens and ends by hand.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::transfer::Transfer;
use crate::transport::{Grant, GrantId, Grants, TransportError};

/// A producer's grants, with no engine behind them.
#[derive(Default)]
pub struct TestGrants(Mutex<HashMap<GrantId, Arc<TestGrant>>>);

struct TestGrant {
    held_lens: Vec<u64>,
    /// `None` once it has ended.
    copies_left: Mutex<Option<u64>>,
}

impl TestGrants {
    /// Opens a grant on the first `held_lens` bytes of each region. After `copies` calls of
    /// [`Grant::while_live`] it ends during the next, which copies and then reports the end.
    pub fn open(&self, held_lens: &[u64], copies: u64) -> GrantId {
        let mut grants = self.0.lock();
        let id = GrantId(grants.len() as u64 + 1);
        let grant =
            TestGrant { held_lens: held_lens.into(), copies_left: Mutex::new(Some(copies)) };
        grants.insert(id, Arc::new(grant));
        id
    }
}

impl Grants for TestGrants {
    fn get(&self, id: GrantId) -> Option<Arc<dyn Grant>> {
        Some(self.0.lock().get(&id)?.clone())
    }
}

impl Grant for TestGrant {
    fn check(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let held = transfer.check_source(&self.held_lens);
        held.map_err(|cause| TransportError::Failed(cause.to_string()))
    }

    fn while_live(&self, copy: &mut dyn FnMut()) -> Result<(), TransportError> {
        let mut copies_left = self.copies_left.lock();
        *copies_left = copies_left.ok_or(TransportError::GrantEnded)?.checked_sub(1);
        let lasts = copies_left.is_some();
        drop(copies_left);
        copy();
        lasts.then_some(()).ok_or(TransportError::GrantEnded)
    }
}
