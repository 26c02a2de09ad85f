//! Bounds what peers can keep pinned.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::config::ByteSize;
use kvferry_engine::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::offload::tiers::Core;

/// Over all ranks. The asker waits only so long for an offer to be read from the disk and pulled.
const OFFER_BYTES: u64 = 256 << 20;
const OFFERS_PER_QUOTA: u64 = 8;
/// Even an offer of nothing keeps its tables.
const HOLDS_PER_QUOTA: u64 = 32;

/// The bytes of one rank that peers keep pinned.
pub(super) struct Quotas {
    per_peer: u64,
    /// Whatever they call themselves.
    in_all: u64,
    ranks: u64,
    patience: Duration,
    used: Mutex<HashMap<u128, u64>>,
    freed: Notify,
}

/// A share of a quota, until it is dropped.
pub(super) struct Allowance {
    quotas: Arc<Quotas>,
    asker: u128,
    bytes: u64,
}

impl Quotas {
    pub fn new(core: &Core) -> Arc<Self> {
        let ranks = core.ranks.len() as u64;
        let stated = core.settings.peer_quota.map(|quota| quota.0 / ranks);
        let per_peer = stated.unwrap_or(core.capacity_bytes / 4).min(core.capacity_bytes);
        Arc::new(Self {
            per_peer,
            in_all: per_peer.max(core.capacity_bytes / 2),
            ranks,
            patience: core.settings.ask_timeout,
            used: Mutex::default(),
            freed: Notify::new(),
        })
    }

    /// The most that an offer should have of the full-attention groups.
    pub fn offer_bytes(&self) -> u64 {
        (OFFER_BYTES / self.ranks).min(self.per_peer / OFFERS_PER_QUOTA)
    }

    /// It waits a little, since an asker that has read one offer may ask for the next before the
    /// first has ended here.
    pub async fn take(self: &Arc<Self>, asker: u128, bytes: u64) -> Result<Allowance, Error> {
        let bytes = bytes.max(self.per_peer / HOLDS_PER_QUOTA).max(1);
        let turn = async {
            loop {
                let freed = self.freed.notified();
                match self.try_take(asker, bytes) {
                    None if bytes <= self.per_peer => freed.await,
                    outcome => break outcome,
                }
            }
        };
        timeout(self.patience, turn).await.ok().flatten().ok_or_else(|| {
            let bytes = ByteSize(bytes * self.ranks);
            Error::new(ErrorKind::Overloaded, format!("{bytes} more are beyond its `peer_quota`"))
        })
    }

    fn try_take(self: &Arc<Self>, asker: u128, bytes: u64) -> Option<Allowance> {
        let mut used = self.used.lock();
        let (own, all) = (used.get(&asker).copied().unwrap_or(0), used.values().sum::<u64>());
        (own + bytes <= self.per_peer && all + bytes <= self.in_all).then(|| {
            used.insert(asker, own + bytes);
            Allowance { quotas: self.clone(), asker, bytes }
        })
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut used = self.quotas.used.lock();
        if let Some(rest @ 1..) = used.remove(&self.asker).map(|own| own - self.bytes) {
            used.insert(self.asker, rest);
        }
        self.quotas.freed.notify_waiters();
    }
}
