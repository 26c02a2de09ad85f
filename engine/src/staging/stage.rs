//! The memory that stands in for a cache.

use std::sync::Arc;

use super::loans::Loans;
use super::pool::Pool;
use super::protocol::Terms;
use crate::config::StagingConfig;
use crate::memory::{MemoryError, Region};
use crate::transport::{JobPool, TransportError};

/// A cache, and the slots that its chunks pass through.
///
/// Sending and receiving have slots of their own. Otherwise two engines that pull from each other
/// could each fill their pool with chunks that wait for the other's.
pub(super) struct Stage {
    pub cache: Vec<Region>,
    pub memory: Region,
    pub slot_bytes: u64,
    pub window_chunks: usize,
    pub outgoing: Arc<Loans>,
    pub incoming: Arc<Pool>,
    pub copier: Arc<JobPool>,
}

impl Stage {
    pub fn on_host(
        cache: &[Region],
        options: &StagingConfig,
        copier: &Arc<JobPool>,
    ) -> Result<Self, TransportError> {
        Self::new(cache, host_memory(cache, options.memory_bytes())?, options, copier)
    }

    /// For a host cache's small pieces, which only the producer packs.
    pub fn for_packing(
        cache: &[Region],
        options: &StagingConfig,
        copier: &Arc<JobPool>,
    ) -> Result<Self, TransportError> {
        let options = options.with_larger_slots();
        let memory = Region::allocate_shared(options.sending_bytes()).map_err(no_memory)?;
        Self::new(cache, memory, &options, copier)
    }

    /// As many slots as one connection uses, holding nothing but zeros.
    pub fn for_one_consumer(
        cache: &[Region],
        options: &StagingConfig,
        copier: &Arc<JobPool>,
    ) -> Result<Self, TransportError> {
        let options = StagingConfig { slots: options.window_chunks(), ..options.clone() };
        let memory = host_memory(cache, options.sending_bytes())?;
        // A device's allocator may hand out what it has used before.
        let zeros = vec![0; options.slot_size.0 as usize];
        for offset in (0..options.sending_bytes()).step_by(zeros.len()) {
            memory.write(offset, &zeros).map_err(no_memory)?;
        }
        Ok(Self { window_chunks: options.slots, ..Self::new(cache, memory, &options, copier)? })
    }

    /// `None` if the cache's device has no buffers to give.
    pub fn on_device(
        cache: &[Region],
        options: &StagingConfig,
        copier: &Arc<JobPool>,
    ) -> Result<Option<Self>, TransportError> {
        let Some(device) = cache.iter().find_map(Region::device) else { return Ok(None) };
        let memory = device.allocate_buffer(options.memory_bytes()).map_err(no_memory)?;
        memory.map(|memory| Self::new(cache, memory, options, copier)).transpose()
    }

    fn new(
        cache: &[Region],
        memory: Region,
        options: &StagingConfig,
        copier: &Arc<JobPool>,
    ) -> Result<Self, TransportError> {
        let (slots, slot_bytes) = (options.slots, options.slot_size.0);
        start(copier)?;
        let receiving = (memory.info().len - options.sending_bytes()) / slot_bytes;
        Ok(Self {
            cache: cache.to_vec(),
            memory,
            slot_bytes,
            window_chunks: options.window_chunks(),
            outgoing: Loans::new(Pool::new(0, slots, slot_bytes), options.reclaim_after),
            incoming: Pool::new(options.sending_bytes(), receiving as usize, slot_bytes),
            copier: copier.clone(),
        })
    }

    pub fn terms(&self) -> Terms {
        let Self { slot_bytes, window_chunks, .. } = *self;
        Terms { memory: self.memory.info(), slot_bytes, window_chunks }
    }
}

pub(super) fn start(copier: &JobPool) -> Result<(), TransportError> {
    copier.start().map_err(|error| {
        TransportError::Unusable(format!("cannot start a thread for staging: {error}"))
    })
}

fn host_memory(cache: &[Region], bytes: u64) -> Result<Region, TransportError> {
    let memory = match cache.iter().find_map(Region::device) {
        Some(device) => device.allocate_pinned_shared(bytes),
        None => Region::allocate_shared(bytes),
    };
    memory.map_err(no_memory)
}

fn no_memory(error: MemoryError) -> TransportError {
    TransportError::Unusable(format!(
        "no memory for staging: {error}; lower `staging.slots` or `staging.slot_size`"
    ))
}
