//! Brings a request's prefix into host memory, from the disk first and then from peers.

use std::collections::HashMap;
use std::sync::Arc;

use kvferry_engine::{Digest, Error, Fingerprint};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::Core;
use crate::offload::blocks::{Chain, Key};
use crate::offload::memory::Pins;
use crate::offload::peers;
use crate::{Supply, Tier};

/// The shares in which requests take half the store. The rest is for saves and for peers.
pub(super) const ROOM: u32 = 1 << 24;
/// The whole of a fetch may take so many `load_timeout`s, however steadily its blocks come.
const TIMEOUTS_PER_FETCH: u32 = 15;
/// A bad record can leave a shorter hit that needs other blocks, which may be bad too.
const DISK_ATTEMPTS: usize = 4;

/// A request's hashes, and the tokens of it that are of use.
#[derive(Clone)]
pub(in crate::offload) struct Want {
    pub fingerprint: Fingerprint,
    pub hashes: Vec<Digest>,
    /// The host's own hit.
    pub have: Vec<u32>,
    pub limit: u32,
}

/// What has been brought. It stays while this is kept.
#[derive(Default)]
pub(in crate::offload) struct Fetched {
    pub pins: Vec<Pins>,
    pub tiers: HashMap<Key, Tier>,
    room: Option<OwnedSemaphorePermit>,
}

/// Dropping it ends the fetch, but for what the ranks are moving at that moment.
pub(in crate::offload) struct Fetch {
    task: AbortHandle,
    result: oneshot::Receiver<Fetched>,
}

impl Fetch {
    pub(super) fn start(core: &Arc<Core>, want: Want, is_idle: bool) -> Option<Self> {
        let in_memory = want.hit_in_memory(core);
        if want.is_met_by(core, in_memory) {
            return None;
        }
        core.peers.keep_fresh(core);
        let disk = core.disk.as_ref().filter(|disk| !disk.is_stalled());
        let looks_first = is_idle && disk.is_some();
        if !looks_first
            && core.peers.usable().is_empty()
            && want.hit(core).tokens <= in_memory.tokens
        {
            return None;
        }
        let (core, (done, result)) = (core.clone(), oneshot::channel());
        let task = tokio::spawn(async move {
            if let Some(disk) = core.disk.as_ref().filter(|_| looks_first) {
                disk.look(&want.fingerprint).await;
            }
            let mut fetched = Fetched::default();
            // Each source counts its own failures, and the request goes on with what it has.
            let (want, patience) =
                (Arc::new(want), core.settings.load_timeout * TIMEOUTS_PER_FETCH);
            let _ = timeout(patience, fetched.fill(&core, &want)).await;
            fetched.keep_only_its_hit(&core, &want);
            let _ = done.send(fetched);
        });
        Some(Self { task: task.abort_handle(), result })
    }

    pub(super) async fn end(mut self) -> Fetched {
        (&mut self.result).await.unwrap_or_default()
    }

    /// `None` while it runs.
    pub fn poll(&mut self) -> Option<Fetched> {
        match self.result.try_recv() {
            Err(oneshot::error::TryRecvError::Empty) => None,
            ended => Some(ended.unwrap_or_default()),
        }
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Fetched {
    async fn fill(&mut self, core: &Arc<Core>, want: &Arc<Want>) -> Result<(), Error> {
        loop {
            self.load_from_disk(core, want).await?;
            let before = want.hit_in_memory(core);
            if want.is_met_by(core, before) {
                return Ok(());
            }
            // The disk or another peer may go on from where this one stops.
            peers::load(core, want, self).await?;
            if want.hit_in_memory(core).tokens <= before.tokens {
                return Ok(());
            }
        }
    }

    async fn load_from_disk(&mut self, core: &Arc<Core>, want: &Want) -> Result<(), Error> {
        for _ in 0..DISK_ATTEMPTS {
            if want.hit(core).tokens <= want.hit_in_memory(core).tokens {
                break;
            }
            self.wait_for_room(core, want).await;
            let chain = Chain::new(&core.instance, &want.hashes);
            let keys = chain.promised(&want.have, Supply::new(want.hit(core).tokens));
            let gathered = core.gather(&want.fingerprint, chain, keys).await?;
            let is_sound = gathered.read_from_disk(core, &want.fingerprint).await;
            self.take(gathered.pins, gathered.missing.into_iter().map(|it| it.0), Tier::Disk);
            if is_sound {
                break;
            }
        }
        Ok(())
    }

    /// Whoever waits has no pins, so those who are ahead of it can always go on.
    pub async fn wait_for_room(&mut self, core: &Core, want: &Want) {
        if self.room.is_none() {
            let chain = Chain::new(&core.instance, &want.hashes);
            let most = chain.furthest_end(want.limit).saturating_sub(want.first_token(core));
            let share = want.share_of_room(core, Supply::new(most));
            self.room = core.room.clone().acquire_many_owned(share).await.ok();
        }
    }

    /// The request may wait long for blocks of the host's.
    fn keep_only_its_hit(&mut self, core: &Core, want: &Want) {
        if let Some(room) = &mut self.room {
            let share = want.share_of_room(core, want.hit_in_memory(core));
            room.split(room.num_permits().saturating_sub(share as usize));
        }
    }

    pub fn take(&mut self, pins: Pins, keys: impl IntoIterator<Item = Key>, tier: Tier) {
        pins.forget_unsettled();
        self.tiers.extend(keys.into_iter().map(|key| (key, tier)));
        self.pins.push(pins);
    }
}

impl Want {
    pub fn first_token(&self, core: &Core) -> u32 {
        core.instance.first_token(&self.have)
    }

    pub fn hit_in_memory(&self, core: &Core) -> Supply {
        let (chain, store) = (Chain::new(&core.instance, &self.hashes), core.memory.lock());
        chain.longest_hit(self.limit, &self.have, |key| store.find(key).is_some())
    }

    /// In host memory and on the disk together.
    pub(super) fn hit(&self, core: &Core) -> Supply {
        let chain = Chain::new(&core.instance, &self.hashes);
        core.with_stored(&self.fingerprint, |has| chain.longest_hit(self.limit, &self.have, has))
    }

    fn share_of_room(&self, core: &Core, supply: Supply) -> u32 {
        let keys = Chain::new(&core.instance, &self.hashes).promised(&self.have, supply);
        let share = u128::from(core.bytes_of(&keys)) * u128::from(2 * ROOM);
        share.div_ceil(core.capacity_bytes.into()).min(ROOM.into()) as u32
    }

    pub fn is_met_by(&self, core: &Core, supply: Supply) -> bool {
        let furthest = Chain::new(&core.instance, &self.hashes).furthest_end(self.limit);
        self.first_token(core).saturating_add(supply.tokens) >= furthest
    }
}
