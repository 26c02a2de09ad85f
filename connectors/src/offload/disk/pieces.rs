//! A rank's reads and writes of its pieces of records.
//!
//! The drive moves a payload to or from its slot, where it is also hashed. One that is not whole
//! pages, or is laid out otherwise than the slot, is copied through a buffer.

use std::cell::RefCell;
use std::sync::Arc;

use futures_util::future::join_all;
use kvferry_engine::Error;
use kvferry_engine::transfer::Transfer;
use serde::{Deserialize, Serialize};

use super::drive::{Buffer, Drive, Fault};
use super::format::{Flaw, Geometry, Name, PAGE_BYTES, PieceId, SegmentId};
use crate::offload::DiskConfig;
use crate::offload::arena::Arena;
use crate::offload::slabs::Slot;
use crate::offload::tiers::Crew;

/// The most that one system call moves, unless one piece is longer. A drive may end all its calls
/// together, and then rests until a thread has a new one, so a short request should take few.
const STRETCH_BYTES: u64 = 4 << 20;
/// Each thread hashes what it moves, while the others keep the drive busy.
const READERS: u32 = 16;
/// An instance's ranks share these, since a slow drive's reads wait behind all their writes.
const WRITERS: u32 = 16;
const LEAST_WRITERS_PER_RANK: u32 = 2;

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
                    && last.bytes() + piece.extent_bytes() <= STRETCH_BYTES =>
            {
                last.blocks.push(block);
            }
            _ => stretches.push(Self { segment, offset, piece, blocks: vec![block] }),
        }
    }

    fn bytes(&self) -> u64 {
        self.piece.extent_bytes() * self.blocks.len() as u64
    }

    fn slots(&self) -> impl Iterator<Item = Slot> {
        self.blocks.iter().map(|&(_, slot)| slot)
    }

    /// Whether direct I/O can reach its payloads where they lie.
    fn is_paged(&self, arena: &Arena) -> bool {
        self.piece.bytes.is_multiple_of(PAGE_BYTES)
            && self.slots().all(|slot| arena.is_aligned(slot, PAGE_BYTES))
    }

    fn flawed(&self, slot: Slot, flaw: Flaw) -> (Slot, Fault) {
        (slot, self.named(flaw.into()))
    }

    fn all_failed(&self, fault: &Fault) -> Faults {
        self.slots().map(|slot| (slot, self.named(fault.clone()))).collect()
    }

    fn named(&self, Fault { reason, cause }: Fault) -> Fault {
        Fault::new(reason, format!("{}: {cause}", self.segment))
    }
}

/// Stretches, with how each of their pieces is copied to a slot at offset 0.
pub(in crate::offload) type Reads = Vec<(Arc<Transfer>, Vec<Stretch>)>;
pub(in crate::offload) type Faults = Vec<(Slot, Fault)>;

pub(in crate::offload) struct Pieces {
    ends: Arc<Ends>,
    /// They are apart, so that writes that hang delay no read.
    readers: Crew,
    writers: Crew,
}

/// What pieces move between.
struct Ends {
    drive: Drive,
    arena: Arc<Arena>,
}

impl Pieces {
    pub fn new(config: &DiskConfig, arena: Arc<Arena>, ranks: u32) -> Result<Self, Error> {
        // The scheduler side opens each file first, and is the one to report or refuse a fallback.
        let drive = Drive::new(&config.path, config.script.clone(), true);
        Ok(Self {
            ends: Arc::new(Ends { drive, arena }),
            readers: Crew::new("kvferry-read", READERS)?,
            writers: Crew::new("kvferry-write", (WRITERS / ranks).max(LEAST_WRITERS_PER_RANK))?,
        })
    }

    pub async fn write(&self, stretches: Vec<Stretch>) -> Faults {
        let write = |stretch: Stretch| {
            let is_paged = stretch.is_paged(&self.ends.arena);
            let work = if is_paged { Ends::write_in_place } else { Ends::write_by_copy };
            self.start(&self.writers, stretch, work)
        };
        join_all(stretches.into_iter().map(write)).await.concat()
    }

    pub async fn read(&self, reads: Reads) -> Faults {
        let mut running = Vec::new();
        for (transfer, stretches) in reads {
            let keeps_places = transfer.runs().all(|run| run.source == run.target);
            for stretch in stretches {
                let is_in_place = keeps_places
                    && transfer.bytes() == stretch.piece.bytes
                    && stretch.is_paged(&self.ends.arena);
                let transfer = (!is_in_place).then(|| transfer.clone());
                running.push(self.start(&self.readers, stretch, move |ends, stretch, buffer| {
                    match transfer {
                        Some(transfer) => ends.read_by_copy(stretch, &transfer, buffer),
                        None => ends.read_in_place(stretch, buffer),
                    }
                }));
            }
        }
        join_all(running).await.concat()
    }

    fn start(
        &self,
        crew: &Crew,
        stretch: Stretch,
        work: impl FnOnce(&Ends, &Stretch, &mut Buffer) -> Result<Faults, Fault> + Send + 'static,
    ) -> impl Future<Output = Faults> {
        let ends = self.ends.clone();
        crew.start(move || {
            BUFFER
                .with_borrow_mut(|buffer| work(&ends, &stretch, buffer))
                .unwrap_or_else(|fault| stretch.all_failed(&fault))
        })
    }
}

impl Ends {
    fn write_in_place(&self, stretch: &Stretch, buffer: &mut Buffer) -> Result<Faults, Fault> {
        let (Stretch { piece, blocks, .. }, mut tails) = (stretch, tails(stretch, buffer));
        let file = self.drive.open(stretch.segment, true)?;
        let write = |payloads: Vec<&[u8]>| {
            let mut spans = Vec::new();
            for (((name, _), payload), tail) in blocks.iter().zip(payloads).zip(&mut tails) {
                piece.seal(name, payload, tail);
                spans.extend([payload, tail]);
            }
            self.drive.write(&file, stretch.offset, &spans)
        };
        self.arena.with_stored(stretch.slots(), piece.bytes, write).map_err(Fault::other)??;
        Ok(Faults::new())
    }

    fn write_by_copy(&self, stretch: &Stretch, buffer: &mut Buffer) -> Result<Faults, Fault> {
        let (Stretch { piece, .. }, bytes) = (stretch, buffer.first(stretch.bytes()));
        let arena = self.arena.source().map_err(Fault::other)?;
        for ((name, slot), extent) in
            stretch.blocks.iter().zip(bytes.chunks_mut(piece.extent_bytes() as usize))
        {
            let (payload, tail) = extent.split_at_mut(piece.bytes as usize);
            arena.read(slot.0, payload).map_err(Fault::other)?;
            piece.seal(name, payload, tail);
        }
        self.drive.write(&self.drive.open(stretch.segment, true)?, stretch.offset, &[bytes])?;
        Ok(Faults::new())
    }

    /// A slot whose record is bad is left with those bytes, and never becomes a hit.
    fn read_in_place(&self, stretch: &Stretch, buffer: &mut Buffer) -> Result<Faults, Fault> {
        let (Stretch { piece, blocks, .. }, tails) = (stretch, tails(stretch, buffer));
        let file = self.drive.open(stretch.segment, false)?;
        let read = |payloads: Vec<&mut [u8]>| {
            let mut spans = Vec::new();
            for (payload, tail) in payloads.into_iter().zip(tails) {
                spans.extend([payload, tail]);
            }
            let whole =
                self.drive.read_into(&file, stretch.offset, &mut spans)? / piece.extent_bytes();
            let (mut extents, mut faults) = (spans.chunks(2).take(whole as usize), Faults::new());
            for (name, slot) in blocks {
                let (payload, tail) =
                    extents.next().map(|it| (&*it[0], &*it[1])).unwrap_or_default();
                faults.extend(
                    piece.check(name, payload, tail).err().map(|it| stretch.flawed(*slot, it)),
                );
            }
            Ok(faults)
        };
        self.arena.with_reserved(stretch.slots(), piece.bytes, read).map_err(Fault::other)?
    }

    fn read_by_copy(
        &self,
        stretch: &Stretch,
        transfer: &Transfer,
        buffer: &mut Buffer,
    ) -> Result<Faults, Fault> {
        let (file, mut faults) = (self.drive.open(stretch.segment, false)?, Faults::new());
        let bytes = self.drive.read(&file, stretch.offset, stretch.bytes(), buffer)?;
        let mut extents = bytes.chunks(stretch.piece.extent_bytes() as usize);
        let (mut transfer, mut target) = (transfer.clone(), Slot(0));
        for &(name, slot) in &stretch.blocks {
            match stretch.piece.open(&name, extents.next().unwrap_or_default()) {
                Ok(payload) => {
                    for base in transfer.batches.iter_mut().flat_map(|batch| &mut batch.bases) {
                        base.target.offset = base.target.offset - target.0 + slot.0;
                    }
                    target = slot;
                    self.arena.target().scatter(&transfer, payload).map_err(Fault::other)?;
                }
                Err(flaw) => faults.push(stretch.flawed(slot, flaw)),
            }
        }
        Ok(faults)
    }
}

/// What follows each payload of whole pages: a page that ends with its trailer.
fn tails<'a>(stretch: &Stretch, buffer: &'a mut Buffer) -> impl Iterator<Item = &'a mut [u8]> {
    buffer.first(stretch.blocks.len() as u64 * PAGE_BYTES).chunks_mut(PAGE_BYTES as usize)
}
