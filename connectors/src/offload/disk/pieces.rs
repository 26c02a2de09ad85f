//! A rank's reads and writes of its pieces of records.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread::available_parallelism;

use futures_util::future::join_all;
use kvferry_engine::transfer::Transfer;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::drive::{Buffer, Drive, Fault, Reason};
use super::format::{Geometry, Name, PieceId, SegmentId};
use crate::offload::DiskConfig;
use crate::offload::arena::Arena;
use crate::offload::slabs::Slot;
use crate::offload::tiers::blocking;

/// One system call moves about this much: long enough for the drive, short enough for the CPU's cache.
const STRETCH_BYTES: u64 = 2 << 20;
/// Calls under way at once. They are counted apart, so that writes that hang delay no read.
/// A reader also checks and copies what it has read, so more of them than cores are slower.
const READERS: RangeInclusive<usize> = 2..=16;
const WRITERS: usize = 8;

thread_local! {
    static BUFFER: RefCell<Buffer> = RefCell::default();
}

/// One piece of some records that are neighbours.
#[derive(Serialize, Deserialize)]
pub(in crate::offload) struct Stretch {
    segment: SegmentId,
    offset: u64,
    piece: PieceId,
    blocks: Vec<(Name, Slot)>,
}

impl Stretch {
    /// Adds `piece` of a segment's `record` to the last of `stretches` if it goes on from there.
    pub(super) fn add(
        stretches: &mut Vec<Self>,
        (segment, geometry): (SegmentId, &Geometry),
        (piece, record): (PieceId, u32),
        block: (Name, Slot),
    ) {
        let offset = geometry.offset(piece.piece, record);
        match stretches.last_mut() {
            Some(last)
                if (last.segment, last.piece, last.offset + last.bytes())
                    == (segment, piece, offset)
                    && last.bytes() < STRETCH_BYTES =>
            {
                last.blocks.push(block);
            }
            _ => stretches.push(Self { segment, offset, piece, blocks: vec![block] }),
        }
    }

    fn bytes(&self) -> u64 {
        self.piece.extent_bytes() * self.blocks.len() as u64
    }

    fn all_failed(&self, fault: &Fault) -> Faults {
        self.blocks.iter().map(|&(_, slot)| (slot, self.named(fault.clone()))).collect()
    }

    fn named(&self, Fault { reason, cause }: Fault) -> Fault {
        Fault::new(reason, format!("{}: {cause}", self.segment))
    }
}

/// Stretches, with how each of their pieces is copied to a slot at offset 0.
pub(in crate::offload) type Reads = Vec<(Arc<Transfer>, Vec<Stretch>)>;
pub(in crate::offload) type Faults = Vec<(Slot, Fault)>;

pub(in crate::offload) struct Pieces {
    drive: Drive,
    arena: Arc<Arena>,
    readers: Semaphore,
    writers: Semaphore,
}

impl Pieces {
    pub fn new(config: &DiskConfig, arena: Arc<Arena>) -> Arc<Self> {
        // The scheduler side opens each file first, and is the one to report or refuse a fallback.
        let drive = Drive::new(&config.path, config.script.clone(), true);
        let cores = available_parallelism().map_or(usize::MAX, usize::from);
        let [readers, writers] =
            [cores.clamp(*READERS.start(), *READERS.end()), WRITERS].map(Semaphore::new);
        Arc::new(Self { drive, arena, readers, writers })
    }

    pub async fn write(self: &Arc<Self>, stretches: Vec<Stretch>) -> Faults {
        let write = |stretch| self.run(&self.writers, stretch, Self::write_stretch);
        join_all(stretches.into_iter().map(write)).await.concat()
    }

    pub async fn read(self: &Arc<Self>, reads: Reads) -> Faults {
        let mut running = Vec::new();
        for (transfer, stretches) in reads {
            for stretch in stretches {
                let transfer = transfer.clone();
                running.push(self.run(&self.readers, stretch, move |pieces, stretch, buffer| {
                    pieces.read_stretch(stretch, &transfer, buffer)
                }));
            }
        }
        join_all(running).await.concat()
    }

    async fn run(
        self: &Arc<Self>,
        turns: &Semaphore,
        stretch: Stretch,
        work: impl FnOnce(&Self, &Stretch, &mut Buffer) -> Result<Faults, Fault> + Send + 'static,
    ) -> Faults {
        let (_turn, pieces) = (turns.acquire().await, self.clone());
        blocking(move || {
            BUFFER
                .with_borrow_mut(|buffer| work(&pieces, &stretch, buffer))
                .unwrap_or_else(|fault| stretch.all_failed(&fault))
        })
        .await
    }

    fn write_stretch(&self, stretch: &Stretch, buffer: &mut Buffer) -> Result<Faults, Fault> {
        let (Stretch { piece, .. }, bytes) = (stretch, buffer.first(stretch.bytes()));
        let arena = self.arena.source().map_err(other)?;
        for ((name, slot), extent) in
            stretch.blocks.iter().zip(bytes.chunks_mut(piece.extent_bytes() as usize))
        {
            arena.read(slot.0, &mut extent[..piece.bytes as usize]).map_err(other)?;
            piece.seal(name, extent);
        }
        self.drive.write(&self.drive.open(stretch.segment, true)?, stretch.offset, bytes)?;
        Ok(Faults::new())
    }

    fn read_stretch(
        &self,
        stretch: &Stretch,
        transfer: &Transfer,
        buffer: &mut Buffer,
    ) -> Result<Faults, Fault> {
        let (file, mut faults) = (self.drive.open(stretch.segment, false)?, Faults::new());
        let bytes = self.drive.read(&file, stretch.offset, stretch.bytes(), buffer)?;
        let mut extents = bytes.chunks(stretch.piece.extent_bytes() as usize);
        for (name, slot) in &stretch.blocks {
            match stretch.piece.open(name, extents.next().unwrap_or_default()) {
                Ok(payload) => {
                    let mut transfer = transfer.clone();
                    let bases = transfer.batches.iter_mut().flat_map(|batch| &mut batch.bases);
                    bases.for_each(|base| base.target.offset += slot.0);
                    self.arena.target().scatter(&transfer, payload).map_err(other)?;
                }
                Err(flaw) => faults.push((*slot, stretch.named(flaw.into()))),
            }
        }
        Ok(faults)
    }
}

fn other(cause: impl ToString) -> Fault {
    Fault::new(Reason::Io, cause)
}
