//! The grants that come with the answers to a claim, so that its pulls wait for no round trip.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ids::{ClaimId, HoldId};
use crate::layout::BlockId;
use crate::types::Fingerprint;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pass {
    /// What it is for, since a host may alter a claim on its way to the ranks.
    pub claim: (ClaimId, HoldId),
    /// By producer rank. All the claim's readers share each.
    pub grants: BTreeMap<u32, u64>,
    pub blocks: Arc<Vec<Vec<BlockId>>>,
    /// The hold's, which each pull compares as it does that of any grant.
    pub fingerprint: Option<Fingerprint>,
}

/// A claim's clones share it, so the pass reaches a claim that the host was given before the
/// producer answered. Claims are equal whatever it holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct PassSlot(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    pass: OnceLock<Pass>,
    /// The standard library's lock keeps a claim `UnwindSafe`.
    takers: Mutex<Vec<u32>>,
}

impl PassSlot {
    pub fn fill(&self, pass: Pass) {
        let _ = self.0.pass.set(pass);
    }

    /// A rank that pulls a claim again must ask the producer, which tells it that this is spent.
    pub fn take(&self, rank: u32) -> Option<&Pass> {
        let mut takers = self.0.takers.lock().ok().filter(|it| !it.contains(&rank))?;
        takers.push(rank);
        self.0.pass.get()
    }
}

impl PartialEq for PassSlot {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for PassSlot {}

impl Serialize for PassSlot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.pass.get().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PassSlot {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let slot = Self::default();
        Option::deserialize(deserializer)?.into_iter().for_each(|pass| slot.fill(pass));
        Ok(slot)
    }
}
