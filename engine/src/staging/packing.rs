//! How a chunk lies in a slot: its runs in order, with no gaps. Both ends work this out alike.

use crate::transfer::{Batch, Ends, Location, Shape, Transfer};

/// One end of a copy.
#[derive(Clone, Copy)]
pub(super) enum End {
    Source,
    Target,
}

impl End {
    fn of<T>(self, ends: &mut Ends<T>) -> &mut T {
        match self {
            Self::Source => &mut ends.source,
            Self::Target => &mut ends.target,
        }
    }
}

/// `chunk` with one end moved to the slot at `offset` of the staging memory, which is region 0.
///
/// The chunk passes [`fits`], so nothing overflows.
pub(super) fn packed(chunk: &Transfer, end: End, mut offset: u64) -> Transfer {
    let mut chunk = chunk.clone();
    for Batch { bases, pages, shape } in &mut chunk.batches {
        *end.of(&mut shape.inner.stride) = shape.run_bytes;
        *end.of(&mut shape.outer.stride) = shape.run_bytes * shape.inner.count;
        for (index, page) in (0..).zip(pages.iter_mut()) {
            *end.of(page) = index * shape.bytes();
        }
        for base in bases {
            *end.of(base) = Location { region: 0, offset };
            offset += pages.len() as u64 * shape.bytes();
        }
    }
    chunk
}

/// All of a chunk of `bytes`, from one slot to another.
pub(super) fn between_slots(offsets: Ends<u64>, bytes: u64) -> Transfer {
    let (bases, pages) = (vec![Ends::default()], vec![offsets]);
    Transfer { batches: vec![Batch { bases, pages, shape: Shape::contiguous(bytes) }] }
}

/// Whether a peer's chunk has at most `bytes`, and no empty runs, which would cost time for free.
pub(super) fn fits(chunk: &Transfer, bytes: u64) -> bool {
    chunk.bytes() <= bytes && chunk.batches.iter().all(|batch| batch.bytes() > 0)
}
