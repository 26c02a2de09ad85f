//! Cuts a transfer into chunks, one at a time, so that its page list is never held twice.

use super::{Batch, Ends, Shape, Transfer};

/// The most that one chunk has. A limit of 0 counts as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkSize {
    /// Payload bytes.
    pub bytes: u64,
    /// Runs, which bound the time that a chunk of tiny pieces takes.
    pub runs: u64,
    /// Pages, counted once for each base. They bound the chunk's own memory, and its encoding.
    pub pages: u64,
}

impl ChunkSize {
    /// No limit.
    pub const ANY: Self = Self { bytes: u64::MAX, runs: u64::MAX, pages: u64::MAX };

    /// How many chunks `transfer` needs at least.
    pub fn fewest_chunks(self, transfer: &Transfer) -> u64 {
        let pages = transfer.batches.iter().map(Batch::page_count).fold(0, u64::saturating_add);
        let needed = |amount: u64, limit: u64| amount.div_ceil(limit.max(1));
        needed(transfer.bytes(), self.bytes)
            .max(needed(transfer.run_count(), self.runs))
            .max(needed(pages, self.pages))
    }

    fn less(self, used: Self) -> Option<Self> {
        Some(Self {
            bytes: self.bytes.checked_sub(used.bytes)?,
            runs: self.runs.checked_sub(used.runs)?,
            pages: self.pages.checked_sub(used.pages)?,
        })
    }
}

/// The bytes of a transfer in their order, as strided transfers of bounded size. The transfer must
/// be in bounds.
///
/// It owns whatever holds the transfer, so it can wait in a queue or move to another thread.
///
/// ```
/// use kvferry_engine::transfer::{Batch, ChunkSize, Chunks, Ends, Shape, Transfer};
///
/// let pages = [0, 700, 300].map(|source| Ends { source, target: source }).into();
/// let batch = Batch { bases: vec![Ends::default()], pages, shape: Shape::contiguous(100) };
/// let transfer = Transfer { batches: vec![batch] };
/// let chunks = Chunks::of(&transfer, ChunkSize { bytes: 250, ..ChunkSize::ANY });
/// assert_eq!(chunks.map(|chunk| chunk.bytes()).collect::<Vec<_>>(), [200, 100]);
/// ```
#[derive(Debug)]
pub struct Chunks<T> {
    owner: T,
    transfer_of: fn(&T) -> &Transfer,
    cursor: Cursor,
}

impl<'a> Chunks<&'a Transfer> {
    /// The chunks of a borrowed transfer.
    pub fn of(transfer: &'a Transfer, size: ChunkSize) -> Self {
        Self::new(transfer, |transfer| transfer, size)
    }
}

impl<T> Chunks<T> {
    /// The chunks of the transfer in `owner`, as in `Chunks::new(read, Read::transfer, size)`.
    pub fn new(owner: T, transfer_of: fn(&T) -> &Transfer, size: ChunkSize) -> Self {
        let [bytes, runs, pages] = [size.bytes, size.runs, size.pages].map(|limit| limit.max(1));
        let mut cursor = Cursor { size: ChunkSize { bytes, runs, pages }, batch: 0, at: [0; AXES] };
        cursor.skip_empty_batches(transfer_of(&owner));
        Self { owner, transfer_of, cursor }
    }

    /// Whether no chunk is left.
    pub fn is_done(&self) -> bool {
        self.cursor.batch == (self.transfer_of)(&self.owner).batches.len()
    }

    /// Passes over the next chunk without making it, and returns its bytes.
    pub fn pass(&mut self) -> Option<u64> {
        self.cursor.advance((self.transfer_of)(&self.owner), |_, _| ())
    }
}

impl<T> Iterator for Chunks<T> {
    type Item = Transfer;

    fn next(&mut self) -> Option<Transfer> {
        let (transfer, mut batches) = ((self.transfer_of)(&self.owner), Vec::new());
        self.cursor.advance(transfer, |batch, cut| batches.push(cut.out_of(batch)))?;
        Some(Transfer { batches })
    }
}

/// From the slowest: bases, pages, the outer axis, the inner one, and the bytes of a run.
const AXES: usize = 5;

fn lengths(batch: &Batch) -> [u64; AXES] {
    let Shape { outer, inner, run_bytes } = batch.shape;
    [batch.bases.len() as u64, batch.pages.len() as u64, outer.count, inner.count, run_bytes]
}

#[derive(Debug)]
struct Cursor {
    size: ChunkSize,
    batch: usize,
    at: [u64; AXES],
}

impl Cursor {
    /// Moves past one chunk, showing each of its cuts, and returns its bytes.
    fn advance(&mut self, transfer: &Transfer, mut show: impl FnMut(&Batch, &Cut)) -> Option<u64> {
        let mut room = self.size;
        while let Some(batch) = transfer.batches.get(self.batch) {
            let cut = self.next_cut(lengths(batch));
            let Some(left) = room.less(measure(cut.counts)) else { break };
            room = left;
            show(batch, &cut);
            if !self.step_over(&cut, lengths(batch)) {
                self.batch += 1;
                self.skip_empty_batches(transfer);
            }
        }
        Some(self.size.bytes - room.bytes).filter(|&bytes| bytes > 0)
    }

    /// Cuts along the slowest axis of which one step fits in a chunk.
    fn next_cut(&self, mut counts: [u64; AXES]) -> Cut {
        let ChunkSize { bytes, runs, pages } = self.size;
        for axis in 0..AXES {
            let left = std::mem::replace(&mut counts[axis], 1) - self.at[axis];
            let step = measure(counts);
            let fitting = match axis {
                0 | 1 => (bytes / step.bytes).min(runs / step.runs).min(pages / step.pages),
                2 | 3 => (bytes / step.bytes).min(runs / step.runs),
                _ => bytes,
            };
            if fitting > 0 {
                counts[axis] = fitting.min(left);
                return Cut { axis, first: self.at, counts };
            }
        }
        unreachable!("a chunk has room for one byte")
    }

    /// Returns whether any of the batch is left.
    fn step_over(&mut self, cut: &Cut, lengths: [u64; AXES]) -> bool {
        (0..=cut.axis).rev().any(|axis| {
            self.at[axis] = (self.at[axis] + cut.counts[axis]) % lengths[axis];
            self.at[axis] > 0
        })
    }

    fn skip_empty_batches(&mut self, transfer: &Transfer) {
        self.batch +=
            transfer.batches[self.batch..].iter().take_while(|it| it.bytes() == 0).count();
    }
}

/// A stretch of one axis of a batch, with one step of each slower axis and all of each faster one.
struct Cut {
    axis: usize,
    first: [u64; AXES],
    counts: [u64; AXES],
}

impl Cut {
    fn out_of(&self, batch: &Batch) -> Batch {
        let stretch = |axis: usize| {
            self.first[axis] as usize..(self.first[axis] + self.counts[axis]) as usize
        };
        let ([.., row, column, byte], mut shape) = (self.first, batch.shape);
        let (outer, inner) = (shape.outer.stride, shape.inner.stride);
        let shifted = |page: &Ends<u64>| Ends {
            source: page.source + row * outer.source + column * inner.source + byte,
            target: page.target + row * outer.target + column * inner.target + byte,
        };
        [_, _, shape.outer.count, shape.inner.count, shape.run_bytes] = self.counts;
        let pages = batch.pages[stretch(1)].iter().map(shifted).collect();
        Batch { bases: batch.bases[stretch(0)].into(), pages, shape }
    }
}

fn measure([bases, pages, outer, inner, run_bytes]: [u64; AXES]) -> ChunkSize {
    let pages = bases.saturating_mul(pages);
    let runs = pages.saturating_mul(outer).saturating_mul(inner);
    ChunkSize { bytes: runs.saturating_mul(run_bytes), runs, pages }
}
