//! Fills reserved slots from the disk.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use kvferry_engine::Fingerprint;

use super::catalog::Found;
use super::drive::Fault;
use super::pieces::{Reads, Stretch};
use super::{Disk, Library};
use crate::offload::blocks::Key;
use crate::offload::memory::Pins;
use crate::offload::slabs::Slot;
use crate::offload::tiers::{Core, Order, order_all};

/// Over all ranks. A request waits for the drive only as long as a batch may take.
const BATCH_BYTES: u64 = 16 << 20;
const BATCH_BLOCKS: usize = 1024;
/// Keeps the drive's queue full while one is being answered.
const BATCHES_AT_ONCE: usize = 4;

impl Disk {
    /// Returns whether every record that was tried was sound and came in time.
    pub async fn load(
        &self,
        core: &Arc<Core>,
        fingerprint: &Fingerprint,
        mut blocks: &[(Key, Slot)],
    ) -> bool {
        let (library, mut running) = (self.library(fingerprint), VecDeque::new());
        let (block_bytes, mut is_sound) = (Vec::from_iter(self.site.shape.block_bytes()), true);
        loop {
            // What follows a bad record is mostly of no use.
            while is_sound && running.len() < BATCHES_AT_ONCE && !blocks.is_empty() {
                let mut bytes = 0;
                let fits = |(key, _): &&(Key, Slot)| {
                    bytes += block_bytes[key.group];
                    bytes - block_bytes[key.group] < BATCH_BYTES
                };
                let count = blocks.iter().take(BATCH_BLOCKS).take_while(fits).count();
                let batch = blocks.split_off(..count).expect("they were counted").to_vec();
                // The ranks may go on writing after the request has stopped waiting.
                let (mut pins, mut store) = (Pins::new(&core.memory), core.memory.lock());
                batch.iter().for_each(|&(_, slot)| pins.add(&mut store, slot));
                drop(store);
                running.push_back(self.patiently(read(core.clone(), library.clone(), batch, pins)));
            }
            match running.pop_front() {
                Some(batch) => match batch.await {
                    Some(is_good) => is_sound &= is_good,
                    None => return false,
                },
                None => return is_sound,
            }
        }
    }
}

async fn read(core: Arc<Core>, library: Arc<Library>, batch: Vec<(Key, Slot)>, pins: Pins) -> bool {
    let find = |&(key, slot): &(Key, Slot)| Some((key, slot, library.catalog.lock().find(&key)?));
    let found: Vec<_> = batch.iter().filter_map(find).collect();
    let orders = reads_by_rank(core.ranks.len(), &found).into_iter();
    let orders = orders.map(|reads| (!reads.is_empty()).then_some(Order::Read(reads)));
    let faults: HashMap<_, _> = match order_all(&core.ranks, orders.collect::<Vec<_>>()).await {
        Ok(faults) => faults.into_iter().collect(),
        Err(error) => found.iter().map(|(_, slot, _)| (*slot, Fault::other(&error))).collect(),
    };
    let mut written = Vec::new();
    for (key, slot, records) in &found {
        match faults.get(slot) {
            // It is tried once, and written afresh when it has been computed.
            Some(fault) => {
                let was_listed = library.catalog.lock().forget(key, records);
                library.site.lose(was_listed.into(), fault);
            }
            None => written.push(*slot),
        }
    }
    written.sort_unstable();
    pins.settle(|slot| written.binary_search(&slot).is_ok());
    written.len() == batch.len()
}

fn reads_by_rank(ranks: usize, found: &[(Key, Slot, Found)]) -> Vec<Reads> {
    let mut by_copy = BTreeMap::new();
    for (key, slot, Found { edition, records }) in found {
        let copies = edition.recipes[key.group].iter().flat_map(|recipe| &recipe.copies);
        for (index, copy) in copies.enumerate() {
            let (_, place, geometry) =
                records.iter().find(|it| it.0 == copy.group).expect("its recipe lists it");
            let piece = geometry.pieces().nth(copy.piece).expect("they have one description");
            let (_, stretches) = by_copy
                .entry((copy.rank, edition.digest, key.group, index))
                .or_insert_with(|| (copy.transfer.clone(), Vec::new()));
            Stretch::add(
                stretches,
                (place.segment, geometry),
                (piece, place.record),
                (key.name(), *slot),
            );
        }
    }
    let mut reads = Vec::from_iter((0..ranks).map(|_| Reads::new()));
    by_copy.into_iter().for_each(|((rank, ..), read)| reads[rank].push(read));
    reads
}
