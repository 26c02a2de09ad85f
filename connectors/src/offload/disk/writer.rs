//! Writes blocks through from host memory, as fast as the drive takes them.
//!
//! A block that waits has no pin, so a slow drive costs no memory: what is evicted first is skipped.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use futures_util::future::{OptionFuture, join};
use kvferry_engine::Fingerprint;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::drive::{Fault, Reason};
use super::folder::Folder;
use super::format::{ENTRY_BYTES, Geometry, Name, PAGE_BYTES, SegmentId};
use super::pieces::Stretch;
use super::{Disk, Library};
use crate::offload::blocks::Key;
use crate::offload::memory::{Memory, Pins};
use crate::offload::slabs::Slot;
use crate::offload::store::State;
use crate::offload::tiers::{Core, Order, blocking, order_all};
use crate::stats::metric;

/// One rank's bytes in a batch. The drive rests while a batch is being listed, so it is large.
const BATCH_BYTES: u64 = 128 << 20;
const BATCH_BLOCKS: usize = 4096;
/// A drive that hangs keeps at most this share of host memory pinned.
const SHARE_OF_MEMORY: u64 = 4;

#[derive(Default)]
pub(super) struct Backlog {
    queue: Mutex<Queue>,
    grew: Notify,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Key>,
    /// Those, and the batch that is being written.
    unsaved: HashSet<Key>,
}

/// A file that this instance is filling.
struct Open {
    id: SegmentId,
    geometry: Arc<Geometry>,
    /// Its entries so far. Those of records that failed are zeros.
    table: Vec<u8>,
}

impl Disk {
    /// Queues those of `keys` that are in host memory, and not safe on the disk.
    pub fn save(
        &self,
        fingerprint: &Fingerprint,
        keys: impl IntoIterator<Item = Key>,
        memory: &Memory,
    ) {
        let library = self.library(fingerprint);
        let (store, catalog) = (memory.lock(), library.catalog.lock());
        let Queue { waiting, unsaved } = &mut *self.backlog.queue.lock();
        let is_due = |key: &Key| store.find(key).is_some() && !catalog.will_keep(key);
        waiting.extend(keys.into_iter().filter(is_due).filter(|key| unsaved.insert(*key)));
        if waiting.len() > 2 * store.blocks() + BATCH_BLOCKS {
            let before = waiting.len();
            waiting.retain(|key| store.find(key).is_some() || !unsaved.remove(key));
            self.site.meter.add(metric::DISK_SKIPPED_BLOCKS, (before - waiting.len()) as u64);
        }
        if !waiting.is_empty() {
            self.backlog.grew.notify_one();
        }
    }

    /// Whether the disk has a block, or will be given it. `state` is that of host memory.
    pub fn has_or_awaits(
        &self,
        fingerprint: &Fingerprint,
        key: &Key,
        state: Option<State>,
    ) -> bool {
        // In this order, since a block is listed before it leaves the queue.
        let is_queued = state.is_some() && self.backlog.queue.lock().unsaved.contains(key);
        is_queued
            || state == Some(State::Saving)
            || self.library(fingerprint).catalog.lock().has(key)
    }

    pub fn unsaved_blocks(&self) -> u64 {
        self.backlog.queue.lock().unsaved.len() as u64
    }

    pub async fn write_through(self: Arc<Self>, core: Arc<Core>) {
        let mut open = BTreeMap::new();
        loop {
            let fingerprint = core.memory.fingerprint();
            let is_empty = self.backlog.queue.lock().waiting.is_empty();
            let Some(fingerprint) = fingerprint.filter(|_| !is_empty) else {
                self.backlog.grew.notified().await;
                continue;
            };
            let library = self.library(&fingerprint);
            library.clone().look(None).await;
            let (batch, pins) = self.take_batch(&core, &library);
            for blocks in batch.chunk_by(|a, b| a.0.group == b.0.group) {
                let saved = append(&core, &library, &mut open, blocks).await;
                self.site.meter.add(metric::DISK_SAVED_BLOCKS, saved);
                self.site.meter.add(metric::DISK_SKIPPED_BLOCKS, blocks.len() as u64 - saved);
            }
            drop(pins);
            let mut queue = self.backlog.queue.lock();
            for (key, _) in batch {
                queue.unsaved.remove(&key);
                self.site.journal.doubt(key.short_name());
            }
        }
    }

    /// In order of group.
    fn take_batch(&self, core: &Core, library: &Library) -> (Vec<(Key, Slot)>, Pins) {
        let (mut batch, mut pins) = (Vec::new(), Pins::new(&core.memory));
        let Ok(mut store) = core.memory.lock_as(&library.fingerprint) else { return (batch, pins) };
        let (catalog, mut queue) = (library.catalog.lock(), self.backlog.queue.lock());
        let mut room = BATCH_BYTES.min(core.capacity_bytes / SHARE_OF_MEMORY).max(1);
        for _ in 0..BATCH_BLOCKS {
            let Some(key) = (room > 0).then(|| queue.waiting.pop_front()).flatten() else { break };
            match (catalog.will_keep(&key), store.find(&key)) {
                (false, Some(slot)) => {
                    pins.add(&mut store, slot);
                    batch.push((key, slot));
                    room = room.saturating_sub(core.strides[key.group]);
                }
                (is_kept, _) => {
                    queue.unsaved.remove(&key);
                    self.site.meter.add(metric::DISK_SKIPPED_BLOCKS, (!is_kept).into());
                }
            }
        }
        batch.sort_by_key(|(key, _)| key.group);
        (batch, pins)
    }
}

/// Writes blocks of one group, and returns how many can now be found.
async fn append(
    core: &Core,
    library: &Arc<Library>,
    files: &mut BTreeMap<usize, Open>,
    mut blocks: &[(Key, Slot)],
) -> u64 {
    let (group, mut saved) = (blocks[0].0.group, 0);
    while !blocks.is_empty() {
        let is_usable = |open: &Open| {
            open.room() > 0 && library.catalog.lock().may_fill(open.id, &open.geometry)
        };
        let (mut open, is_new) = match files.remove(&group).filter(is_usable) {
            Some(open) => (open, false),
            None => match library.in_folder(move |folder| folder.create(group)).await {
                Ok((id, geometry)) => (Open { id, geometry, table: Vec::new() }, true),
                Err(_) => break,
            },
        };
        let (now, later) = blocks.split_at(open.room().min(blocks.len()));
        let refresh = OptionFuture::from(is_new.then(|| library.in_folder(Folder::refresh)));
        let ((listed, fault), _) = join(open.write(core, library, now), refresh).await;
        saved += listed;
        match fault {
            // Another server has evicted it.
            Some(Fault { reason: Reason::Missing, .. }) if !is_new && listed == 0 => continue,
            Some(Fault { reason: Reason::Missing, cause }) => {
                let advice = "the scheduler and every rank must see the same folder";
                library.site.complain(&Fault::new(Reason::Missing, format!("{cause}; {advice}")));
                // Files that no rank can write would otherwise evict good ones.
                let site = library.site.clone();
                let _ = blocking(move || site.drive.remove(open.id)).await;
                break;
            }
            Some(fault) => library.site.complain(&fault),
            None => {}
        }
        files.insert(group, open);
        blocks = later;
    }
    saved
}

impl Open {
    fn records(&self) -> u32 {
        (self.table.len() / ENTRY_BYTES) as u32
    }

    fn room(&self) -> usize {
        (self.geometry.header.capacity - self.records()) as usize
    }

    /// Returns how many of the blocks it has listed, and why not the others.
    async fn write(
        &mut self,
        core: &Core,
        library: &Library,
        blocks: &[(Key, Slot)],
    ) -> (u64, Option<Fault>) {
        let (first, group) = (self.records(), self.geometry.header.group as usize);
        let mut by_rank = Vec::from_iter(core.ranks.iter().map(|_| Vec::new()));
        for piece in self.geometry.pieces() {
            let stretches = &mut by_rank[library.site.shape.writer_of(group, piece.piece)];
            for (record, (key, slot)) in (first..).zip(blocks) {
                Stretch::add(
                    stretches,
                    (self.id, &self.geometry),
                    (piece, record),
                    (key.name(), *slot),
                );
            }
        }
        let orders = by_rank.into_iter().map(|it| (!it.is_empty()).then_some(Order::Write(it)));
        let mut faults = match order_all(&core.ranks, orders.collect::<Vec<_>>()).await {
            Ok(faults) => faults,
            Err(error) => return (0, Some(Fault::other(error))),
        };
        let (failed, mut written) =
            (HashSet::<Slot>::from_iter(faults.iter().map(|it| it.0)), Vec::<(u32, Name)>::new());
        let fault = faults.pop().map(|(_, fault)| fault);
        if failed.len() == blocks.len() {
            return (0, fault);
        }
        for (record, (key, slot)) in (first..).zip(blocks) {
            let is_written = !failed.contains(slot);
            self.table.extend(if is_written { key.name().entry() } else { [0; ENTRY_BYTES] });
            written.extend(is_written.then(|| (record, key.name())));
        }
        if let Err(fault) = self.list(library, first).await {
            // Some of the entries may be on the drive, so their records' places are not used again.
            return (0, Some(fault));
        }
        let count = written.len() as u64;
        library.catalog.lock().add(self.id, written);
        (count, fault)
    }

    /// Writes the pages of the table that have entries from record `first` on.
    async fn list(&self, library: &Library, first: u32) -> Result<(), Fault> {
        let start = u64::from(first) * ENTRY_BYTES as u64 / PAGE_BYTES * PAGE_BYTES;
        let (site, id, offset) =
            (library.site.clone(), self.id, self.geometry.table().start + start);
        let entries = self.table[start as usize..].to_vec();
        blocking(move || {
            Ok(site.drive.write_padded(&site.drive.open(id, true)?, offset, &entries)?)
        })
        .await
    }
}
