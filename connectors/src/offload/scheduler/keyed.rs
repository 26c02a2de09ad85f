//! The store without steps and requests, for a host that names blocks and waits for each copy.

use std::sync::Arc;

use kvferry_engine::layout::BlockId;
use kvferry_engine::memory::Cache;
use kvferry_engine::{Digest, Error, Fingerprint};
use parking_lot::Mutex;

use super::OffloadScheduler;
use crate::offload::blocks::{Chain, Key};
use crate::offload::copier::{Job, Packed, Task};
use crate::offload::memory::{Memory, Pins};
use crate::offload::step::Move;
use crate::offload::store::State;
use crate::offload::tiers::Waiter;
use crate::offload::worker::OffloadWorker;
use crate::stats::{Meter, metric};
use crate::{Instance, OffloadConnector, SchedulerSide, Stat, WorkerSide};

/// An offload store for one cache, with its disk and peers, whose calls block until they are done.
///
/// A call names consecutive blocks from anywhere in a sequence, each by a hash that covers all that
/// determines the KV up to its end. Any threads may call at once. Each copies on its own thread, so
/// nothing touches the cache once it has returned.
///
/// The store knows only the heads and layers of its own cache. It uses a block from a disk or a peer
/// if one store has written all of those.
///
/// # Panics
/// Its calls panic on a thread of an asynchronous runtime, which they would hold up.
pub struct KeyedStore {
    instance: Instance,
    memory: Arc<Memory>,
    meter: Arc<Meter>,
    packed: Arc<Packed>,
    waiter: Option<Waiter>,
    keeps_what_it_reads: bool,
    scheduler: Mutex<OffloadScheduler>,
    worker: Mutex<OffloadWorker>,
}

impl KeyedStore {
    /// Starts `connector`'s store for `cache`. `hashing` is as in an [`Instance`].
    ///
    /// # Errors
    /// The cache's groups have blocks of unequal lengths, or the connector cannot start.
    pub fn start(
        connector: &OffloadConnector,
        cache: Cache,
        hashing: &str,
        fingerprint: &Fingerprint,
    ) -> Result<Self, Error> {
        let mut instance = Instance::of(cache.layout(), 1);
        (instance.hashing, instance.tables_float) = (hashing.into(), true);
        instance.check().and_then(|()| connector.check())?;
        if instance.groups.iter().any(|group| group.tokens_per_block != instance.hash_tokens) {
            return Err(Error::config("a keyed store needs one `tokens_per_block` in all groups"));
        }
        let (settings, bytes) = (connector.settings.clone(), connector.bytes_per_rank(&instance));
        let mut scheduler = OffloadScheduler::start(settings, instance.clone(), bytes)?;
        let mut worker = OffloadWorker::start(connector, instance.clone(), 0)?;
        scheduler.absorb(&worker.register(cache)?)?;
        scheduler.identify(fingerprint);
        Ok(Self {
            instance,
            memory: scheduler.memory.clone(),
            meter: scheduler.meter.clone(),
            packed: worker.packed().expect("it has registered"),
            waiter: scheduler.tiers.as_ref().map(Waiter::of),
            keeps_what_it_reads: true,
            scheduler: Mutex::new(scheduler),
            worker: Mutex::new(worker),
        })
    }

    /// For a replica of a store that has the same folder: what it gets is the other's to write there.
    #[must_use]
    pub fn into_replica(self) -> Self {
        Self { keeps_what_it_reads: false, ..self }
    }

    /// How many of these blocks it could restore, for a host that has those before them. That takes
    /// each one of a full-attention group, the last window's, and the last one's state.
    ///
    /// It promises nothing: a block may be evicted before it is got, or turn out to be damaged.
    ///
    /// # Errors
    /// The blocks have more than 2^32 tokens.
    pub fn find(&self, hashes: &[Digest]) -> Result<usize, Error> {
        let limit = self.tokens(hashes)?;
        let tokens = if let Some(waiter) = &self.waiter {
            waiter.find(hashes.into(), limit).unwrap_or(0)
        } else {
            let (chain, store) = (Chain::new(&self.instance, hashes), self.memory.lock());
            chain.longest_hit(limit, &[], |key| store.find(key).is_some()).tokens
        };
        self.update_gauges();
        Ok((tokens / self.instance.hash_tokens) as usize)
    }

    /// Fills `blocks` of one `group` up to the first that it lacks, and returns how many.
    ///
    /// # Errors
    /// There is no such group or block, or not one block for each hash.
    pub fn get(&self, group: usize, hashes: &[Digest], blocks: &[BlockId]) -> Result<usize, Error> {
        let (keys, mut done) = (self.keys(group, hashes, blocks)?, 0);
        // In rounds, since they may not all fit in host memory at once.
        while done < keys.len() {
            let _read = self.waiter.as_ref().and_then(|waiter| waiter.read(&keys[done..]));
            let (mut pins, mut store) = (Pins::new(&self.memory), self.memory.lock());
            let (chain, used_at) = (Chain::new(&self.instance, &[]), store.tick());
            let pin = |(key, &block): (&Key, &BlockId)| {
                let slot = store.find(key)?;
                store.touch(key, chain.recency(key, used_at));
                pins.add(&mut store, slot);
                Some(Move { group, block, slot })
            };
            let moves = Vec::from_iter(keys[done..].iter().zip(&blocks[done..]).map_while(pin));
            drop(store);
            let found = &keys[done..][..moves.len()];
            if found.is_empty() {
                break;
            }
            self.meter.add(metric::LOADED_BYTES, self.copy(Task::Load("keyed".into()), moves)?);
            if self.keeps_what_it_reads {
                self.keep(found);
            }
            done += found.len();
        }
        let tokens =
            if group == 0 { done as u64 * u64::from(self.instance.hash_tokens) } else { 0 };
        self.meter.add(metric::LOADED_TOKENS, tokens);
        self.update_gauges();
        Ok(done)
    }

    /// Stores `blocks` of one `group` as far as host memory has room, and returns how many it now
    /// has. The disk gets them afterwards.
    ///
    /// # Errors
    /// There is no such group or block, or not one block for each hash.
    pub fn put(&self, group: usize, hashes: &[Digest], blocks: &[BlockId]) -> Result<usize, Error> {
        let (mut keys, mut moves) = (self.keys(group, hashes, blocks)?, Vec::new());
        let (mut pins, mut store) = (Pins::new(&self.memory), self.memory.lock());
        let (chain, used_at) = (Chain::new(&self.instance, &[]), store.tick());
        let fits = |&(&key, &block): &(&Key, &BlockId)| {
            let recency = chain.recency(&key, used_at);
            if store.touch(&key, recency) {
                return true;
            }
            let Some(slot) = store.reserve(key, recency, State::Saving) else { return false };
            pins.adopt(slot);
            moves.push(Move { group, block, slot });
            true
        };
        let count = keys.iter().zip(blocks).take_while(fits).count();
        drop(store);
        keys.truncate(count);
        let saved = moves.len() as u64;
        self.meter.add(metric::SAVED_BYTES, self.copy(Task::Saves(Vec::new()), moves)?);
        self.meter.add(metric::SAVED_BLOCKS, saved);
        pins.settle(|_| true);
        drop(pins);
        self.keep(&keys);
        self.update_gauges();
        Ok(count)
    }

    /// Says what computes the KV from now on. If that is news, host memory is emptied.
    pub fn identify(&self, fingerprint: &Fingerprint) {
        let mut scheduler = self.scheduler.lock();
        if scheduler.fingerprint.as_ref() != Some(fingerprint) {
            scheduler.reset();
            scheduler.identify(fingerprint);
        }
    }

    /// What it has counted since it started.
    pub fn stats(&self) -> Vec<Stat> {
        [self.scheduler.lock().stats(), self.worker.lock().stats()].concat()
    }

    fn tokens(&self, hashes: &[Digest]) -> Result<u32, Error> {
        let tokens = hashes.len() as u64 * u64::from(self.instance.hash_tokens);
        let wrong = |_| Error::invalid(format!("a call has {tokens} tokens; the limit is 2^32"));
        tokens.try_into().map_err(wrong)
    }

    fn keys(&self, group: usize, hashes: &[Digest], blocks: &[BlockId]) -> Result<Vec<Key>, Error> {
        let (groups, count) = (&self.packed.cache.layout().groups, hashes.len());
        let Some(pool) = groups.get(group).map(|group| group.blocks) else {
            return Err(Error::invalid(format!(
                "there is no group {group} among {}",
                groups.len()
            )));
        };
        if let Some(block) = blocks.iter().find(|&&block| block >= pool) {
            return Err(Error::invalid(format!("there is no block {block} among {pool}")));
        } else if blocks.len() != count {
            let given = blocks.len();
            return Err(Error::invalid(format!("{count} keys need as many blocks, not {given}")));
        }
        self.tokens(hashes)?;
        let chain = Chain::new(&self.instance, hashes);
        Ok((0..count as u32).map_while(|position| chain.key(group, position)).collect())
    }

    fn copy(&self, task: Task, moves: Vec<Move>) -> Result<u64, Error> {
        Job { task, packed: self.packed.clone(), moves, after: None }.run().1
    }

    /// Has the disk keep these.
    fn keep(&self, keys: &[Key]) {
        if let Some(tiers) = &self.scheduler.lock().tiers {
            tiers.keep(keys.iter().copied());
        }
    }

    fn update_gauges(&self) {
        self.scheduler.lock().update_gauges();
    }
}
