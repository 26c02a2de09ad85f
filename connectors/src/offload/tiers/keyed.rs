//! The tiers, for a caller that waits for them on a thread of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::{Digest, Fingerprint};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::{Core, Fetch, Tiers, Want};
use crate::Tier;
use crate::offload::blocks::{Chain, Key};
use crate::offload::memory::Pins;
use crate::offload::peers;
use crate::stats::metric;

/// A lookup waits for a look at the folder. After a longer one than this, lookups go without for
/// some times the excess, so that a large or distant folder does not limit their rate.
const FREE_LOOK: Duration = Duration::from_millis(20);
const REST_PER_LOOK: u32 = 4;

pub(in crate::offload) struct Waiter {
    core: Arc<Core>,
    handle: Handle,
    next_look: Arc<Mutex<Instant>>,
}

impl Waiter {
    pub fn of(tiers: &Tiers) -> Self {
        let (core, handle) = (tiers.core.clone(), tiers.background.handle.clone());
        Self { core, handle, next_look: Arc::new(Mutex::new(Instant::now())) }
    }

    /// The tokens that host memory and the disk have, once a peer that has more has given
    /// it. The disk is not read, so the hit may be larger than host memory.
    pub fn find(&self, hashes: Vec<Digest>, limit: u32) -> Option<u32> {
        let (core, next_look) = (self.core.clone(), self.next_look.clone());
        let have = vec![0; core.instance.groups.len()];
        let want = Want { fingerprint: core.memory.fingerprint()?, hashes, have, limit };
        self.wait(async move {
            core.peers.keep_fresh(&core);
            if !want.is_met_by(&core, want.hit(&core)) {
                look(&core, &want.fingerprint, &next_look).await;
            }
            let hit = want.hit(&core);
            if !want.is_met_by(&core, hit)
                && peers::have_more(&core, &want, hit).await
                && let Some(fetch) = Fetch::start(&core, want.clone(), false)
            {
                let fetched = fetch.end().await;
                for tier in [Tier::Disk, Tier::Peer] {
                    let brought = fetched.tiers.iter().filter(|(_, from)| **from == tier);
                    count(&core, tier, brought.map(|(key, _)| key));
                }
            }
            want.hit(&core).tokens
        })
    }

    /// Brings the first of `keys` from the disk, as far as it has them and there is room. They stay
    /// in host memory while the result is kept.
    pub fn read(&self, keys: &[Key]) -> Option<Pins> {
        let (core, mut keys) = (self.core.clone(), keys.to_vec());
        let fingerprint = core.memory.fingerprint()?;
        self.wait(async move {
            let is_stored = |has: &dyn Fn(&Key) -> bool| keys.iter().take_while(|k| has(k)).count();
            keys.truncate(core.with_stored(&fingerprint, is_stored));
            // With every slot pinned by the run's end, its start would get none.
            let stride = keys.first().map_or(1, |key| core.strides[key.group].max(1));
            keys.truncate((core.capacity_bytes / stride / 2).max(1) as usize);
            let chain = Chain::new(&core.instance, &[]);
            let gathered = core.gather(&fingerprint, chain, keys).await.ok()?;
            gathered.read_from_disk(&core, &fingerprint).await;
            gathered.pins.forget_unsettled();
            let store = core.memory.lock();
            let read = gathered.missing.iter().map(|(key, _)| key);
            count(&core, Tier::Disk, read.filter(|key| store.find(key).is_some()));
            drop(store);
            Some(gathered.pins)
        })?
    }

    /// The tiers' tasks count on running on one thread.
    fn wait<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Option<T> {
        let (done, result) = oneshot::channel();
        self.handle.spawn(async move { drop(done.send(work.await)) });
        result.blocking_recv().ok()
    }
}

async fn look(core: &Core, fingerprint: &Fingerprint, next_look: &Mutex<Instant>) {
    let Some(disk) = core.disk.as_ref().filter(|disk| !disk.is_stalled()) else { return };
    let began = Instant::now();
    if began < *next_look.lock() {
        return disk.keep_fresh(fingerprint);
    }
    disk.look(fingerprint).await;
    *next_look.lock() = Instant::now() + began.elapsed().saturating_sub(FREE_LOOK) * REST_PER_LOOK;
}

/// The first group stands for the tokens.
fn count<'a>(core: &Core, tier: Tier, keys: impl Iterator<Item = &'a Key>) {
    let blocks = keys.filter(|key| key.group == 0).count() as u64;
    let tokens = blocks * u64::from(core.instance.hash_tokens);
    core.meter.increase(metric::FETCHED_TOKENS, Some(("tier", tier.name())), tokens);
}
