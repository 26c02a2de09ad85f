//! What lies below host memory, and the thread that moves blocks from and to there.
//!
//! None of it waits for a step, since a host that has nothing to compute runs none, and one that
//! has takes long over each. The scheduler side decides here, and gives its ranks orders by calls.

mod background;
mod events;
mod fetch;
mod gather;
mod keyed;
mod orders;
mod porter;
mod sharing;
mod tenure;

use std::mem;
use std::sync::{Arc, Once};

use kvferry_engine::layout::Layout;
use kvferry_engine::{Desk, Digest, Engine, Error, Fingerprint, Role};
use tokio::sync::{Semaphore, watch};

use self::background::Background;
pub(super) use self::background::{Crew, blocking, within};
pub(super) use self::events::{Awaited, Watched};
pub(super) use self::fetch::{Fetch, Fetched, Want};
pub(super) use self::gather::Gathered;
pub(super) use self::keyed::Waiter;
pub(super) use self::orders::{Order, Rank, order_all};
pub(super) use self::porter::Porter;
use self::sharing::Sharing;
use super::blocks::Key;
use super::disk::Disk;
use super::memory::Memory;
use super::peers::{self, Directory};
use super::random;
use super::settings::Settings;
use super::step::Registration;
use super::store::State;
use crate::Instance;
use crate::stats::{Meter, metric};

/// The scheduler side's engine, which is started before the ranks have registered.
pub(super) struct Front {
    engine: Engine,
    desk: Desk,
}

impl Front {
    pub fn start(settings: &Settings, ranks: u32) -> Result<Self, Error> {
        settings.disk.as_ref().map(Disk::check).transpose()?;
        let builder = settings.builder(Role::Scheduler { ranks });
        let desk = settings.door.as_ref().map(|door| door.desk.clone()).unwrap_or_default();
        let builder = match &settings.door {
            Some(door) if !door.has_transfer() => builder.desk(desk.clone()),
            _ => builder.beside(),
        };
        Ok(Self { engine: builder.start()?, desk })
    }
}

/// What every task of the tiers works with.
pub(super) struct Core {
    pub settings: Settings,
    pub instance: Instance,
    pub memory: Arc<Memory>,
    pub meter: Arc<Meter>,
    pub watched: Arc<Watched>,
    pub ranks: Vec<Rank>,
    pub disk: Option<Arc<Disk>>,
    pub peers: Directory,
    /// The bytes between each group's slots, and of all slots, on one rank.
    pub strides: Vec<u64>,
    pub capacity_bytes: u64,
    /// Requests take turns for the store, or a long queue would evict what it had fetched.
    room: Arc<Semaphore>,
    /// How a slot of each group holds its block, by rank.
    pub slots: Vec<Layout>,
    sharing: watch::Sender<Sharing>,
}

pub(super) struct Tiers {
    /// What its ranks know it by.
    pub id: u128,
    core: Arc<Core>,
    has_warmed_up: bool,
    is_retired: bool,
    warning: Once,
    background: Background,
}

impl Tiers {
    /// `memory` has been cut into slots, and has no fingerprint yet.
    pub fn start(
        Front { engine, desk }: Front,
        (settings, instance): (&Settings, &Instance),
        registrations: Vec<Registration>,
        memory: &Arc<Memory>,
        meter: &Arc<Meter>,
    ) -> Result<Self, Error> {
        let id = random()?;
        let rank = |Registration { rank, desk, password, .. }: &Registration| {
            let silent =
                || Error::config(format!("rank {rank} could not listen; its log says why"));
            Ok(Rank::new(engine.line(desk.ok_or_else(silent)?), *password, id))
        };
        let ranks = registrations.iter().map(rank).collect::<Result<_, Error>>()?;
        let slots: Vec<_> = registrations.into_iter().map(|it| it.slots).collect();
        let store = memory.lock();
        let (strides, capacity_bytes) =
            (store.slabs().strides().into(), store.slabs().capacity_bytes());
        let disk = Disk::new(settings, instance, &slots, meter, store.journal.clone())?;
        drop(store);
        let core = Arc::new(Core {
            peers: Directory::new(&settings.peers, id),
            settings: settings.clone(),
            instance: instance.clone(),
            memory: memory.clone(),
            meter: meter.clone(),
            watched: Watched::new(engine),
            ranks,
            disk,
            strides,
            capacity_bytes,
            room: Arc::new(Semaphore::new(fetch::ROOM as usize)),
            slots,
            sharing: watch::Sender::default(),
        });
        let background = Background::start("kvferry-tiers")?;
        background.spawn(core.watched.clone().watch());
        if let Some(disk) = &core.disk {
            background.spawn(disk.clone().write_through(core.clone()));
        }
        if let Some(calls) = settings.listens().then(|| desk.attend()).flatten() {
            background.spawn(peers::answer(core.clone(), calls));
        }
        let warning = Once::new();
        Ok(Self { id, core, has_warmed_up: false, is_retired: false, warning, background })
    }

    /// Until this, nothing is fetched, written or shared.
    pub fn identify(&mut self, fingerprint: &Fingerprint) {
        let Core { memory, watched, disk, peers, .. } = &*self.core;
        // Offers are made under the same lock, so each has the fingerprint of its blocks.
        let tell_engine = || _ = watched.engine.set_fingerprint(fingerprint.clone());
        memory.identify((!self.is_retired).then(|| fingerprint.clone()), tell_engine);
        let _inside = self.background.handle.enter();
        if let Some(disk) = disk {
            disk.identify(fingerprint);
        }
        // Later ones can come by the thousand, with no request between them.
        if !mem::replace(&mut self.has_warmed_up, true) {
            self.look_at_folder_if_due();
            peers.keep_fresh(&self.core);
        }
    }

    /// Begins no more work, since `rank` has been replaced. What others do keeps its slots.
    pub fn retire(&mut self, rank: u32) {
        self.core.ranks[rank as usize].dismiss();
        self.is_retired = true;
        self.core.memory.identify(None, || {});
    }

    /// Starts to bring into host memory what a request could use, unless there is no hope.
    /// An idle host loses nothing by waiting for a look at the folder.
    pub fn fetch(
        &self,
        hashes: &[Digest],
        have: &[u32],
        limit: u32,
        is_idle: bool,
    ) -> Option<Fetch> {
        let Some(fingerprint) = self.core.memory.fingerprint() else {
            self.warning
                .call_once(|| tracing::warn!("offload uses no disk or peer without a fingerprint"));
            return None;
        };
        let (_inside, hashes, have) = (self.background.handle.enter(), hashes.into(), have.into());
        Fetch::start(&self.core, Want { fingerprint, hashes, have, limit }, is_idle)
    }

    /// These blocks are in host memory, and have just been computed or used.
    pub fn keep(&self, keys: impl IntoIterator<Item = Key>) {
        if let (Some(disk), Some(fingerprint)) = (&self.core.disk, self.core.memory.fingerprint()) {
            disk.save(&fingerprint, keys, &self.core.memory);
        }
    }

    /// A busy host cannot wait for a look at the folder, so one is taken now and then.
    pub fn look_at_folder_if_due(&self) {
        if let (Some(disk), Some(fingerprint)) = (&self.core.disk, self.core.memory.fingerprint()) {
            let _inside = self.background.handle.enter();
            disk.keep_fresh(&fingerprint);
        }
    }

    pub fn disk_has_or_awaits(&self, key: &Key, state: Option<State>) -> bool {
        let disk = self.core.disk.as_ref().zip(self.core.memory.fingerprint());
        disk.is_some_and(|(disk, fingerprint)| disk.has_or_awaits(&fingerprint, key, state))
    }

    pub fn engine(&self) -> &Engine {
        &self.core.watched.engine
    }

    pub fn update_gauges(&self) {
        let Core { disk, meter, peers, settings, .. } = &*self.core;
        if let Some(disk) = disk {
            meter.set(metric::DISK_UNSAVED_BLOCKS, disk.unsaved_blocks());
        }
        if !settings.peers.is_empty() {
            meter.set(metric::USABLE_PEERS, peers.usable().len() as u64);
        }
    }
}

impl Core {
    pub fn bytes_of<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> u64 {
        keys.into_iter().map(|key| self.strides[key.group]).sum()
    }
}
