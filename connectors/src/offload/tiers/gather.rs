//! Finds or makes the slots for a set of blocks, for a request here or for a peer.

use std::sync::Arc;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Error, ErrorKind, Fingerprint};

use super::Core;
use crate::offload::blocks::{Chain, Key};
use crate::offload::memory::Pins;
use crate::offload::slabs::{NULL_BLOCK, Slot};
use crate::offload::store::{State, Store};

/// Pinned slots for some blocks, earliest tokens first, as far as there was room.
pub(in crate::offload) struct Gathered {
    pub pins: Pins,
    /// Those that have yet to be filled.
    pub missing: Vec<(Key, Slot)>,
}

impl Gathered {
    /// Returns whether every record that was tried was sound.
    pub async fn read_from_disk(&self, core: &Arc<Core>, fingerprint: &Fingerprint) -> bool {
        match &core.disk {
            Some(disk) => disk.load(core, fingerprint, &self.missing).await,
            None => true,
        }
    }
}

impl Core {
    /// Lends `look` a test of whether a block is in host memory or on the disk.
    pub fn with_stored<T>(
        &self,
        fingerprint: &Fingerprint,
        look: impl FnOnce(&dyn Fn(&Key) -> bool) -> T,
    ) -> T {
        let disk = self.disk.as_ref().filter(|disk| !disk.is_stalled());
        let library = disk.map(|disk| disk.library(fingerprint));
        let store = self.memory.lock();
        let catalog = library.as_ref().map(|library| library.catalog.lock());
        look(&|key| store.find(key).is_some() || catalog.as_ref().is_some_and(|it| it.has(key)))
    }

    /// Pins those of `keys` that are in host memory, and reserves slots for the others. It first
    /// waits for any that another task is bringing.
    pub async fn gather(
        &self,
        fingerprint: &Fingerprint,
        chain: Chain<'_>,
        mut keys: Vec<Key>,
    ) -> Result<Gathered, Error> {
        keys.sort_by_key(|key| chain.end_token(key.group, key.position));
        self.await_arrivals(&keys).await?;
        self.reserve(fingerprint, chain, &keys, self.pin(fingerprint, &keys)?)
    }

    /// Reserves a slot for each of `keys` that `pins` does not hold, as far as there is room.
    pub fn reserve(
        &self,
        fingerprint: &Fingerprint,
        chain: Chain<'_>,
        keys: &[Key],
        mut pins: Pins,
    ) -> Result<Gathered, Error> {
        let (mut store, mut missing) = (self.memory.lock_as(fingerprint)?, Vec::new());
        let used_at = store.tick();
        for &key in keys {
            if store.find(&key).is_some_and(|slot| pins.has(slot)) {
                continue;
            }
            let recency = chain.recency(&key, used_at);
            store.touch(&key, recency);
            let Some(slot) = store.reserve(key, recency, State::Arriving) else { break };
            pins.adopt(slot);
            missing.push((key, slot));
        }
        drop(store);
        Ok(Gathered { pins, missing })
    }

    /// Pins those of `keys` that are in host memory.
    pub fn pin(&self, fingerprint: &Fingerprint, keys: &[Key]) -> Result<Pins, Error> {
        let mut pins = Pins::new(&self.memory);
        let mut store = self.memory.lock_as(fingerprint)?;
        for key in keys {
            store.find(key).inspect(|&slot| pins.add(&mut store, slot));
        }
        Ok(pins)
    }

    /// Returns at a moment when none of `keys` is arriving.
    pub async fn await_arrivals(&self, keys: &[Key]) -> Result<(), Error> {
        let is_arriving = |store: &Store, key: &Key| store.state(key) == Some(State::Arriving);
        let next = || {
            let store = self.memory.lock();
            keys.iter().find(|key| is_arriving(&store, key))
        };
        while let Some(key) = next() {
            let arrival = async {
                loop {
                    let change = self.memory.next_arrival();
                    if !is_arriving(&self.memory.lock(), key) {
                        break;
                    }
                    change.await;
                }
            };
            let late = |_| Error::new(ErrorKind::Overloaded, "a block is slow to arrive");
            tokio::time::timeout(self.settings.load_timeout, arrival).await.map_err(late)?;
        }
        Ok(())
    }

    /// A table for each group, as far as its last block, in which the arenas are a cache.
    pub fn tables(&self, slots: &[(Key, Slot)]) -> Vec<Vec<BlockId>> {
        let mut tables = vec![Vec::new(); self.strides.len()];
        for (Key { group, position, .. }, slot) in slots {
            let (table, position) = (&mut tables[*group], *position as usize);
            table.resize(table.len().max(position + 1), NULL_BLOCK);
            table[position] = (slot.0 / self.strides[*group]) as BlockId;
        }
        tables
    }
}
