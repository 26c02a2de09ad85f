//! Cuts a transfer into steps, each of which is one burst of gets.

use kvferry_engine::transfer::{
    Axis, Batch, ChunkSize, Chunks, Ends, Location, Run, Shape, Transfer,
};
use kvferry_engine::transport::Read;

/// What one step moves, and so the size of a staging slot.
pub(crate) const STEP_BYTES: u64 = 1 << 20;
/// Gets in one step.
const STEP_GETS: u64 = 512;
/// Runs in one step, which the thread may have to scatter before it does anything else.
const STEP_RUNS: u64 = 32 << 10;
/// How much of a transfer's list of pages is copied at a time, to be cut into steps.
const PAGES_AHEAD: ChunkSize = ChunkSize { pages: 8 * STEP_GETS, ..ChunkSize::ANY };
/// Below this size, a get costs more than copying its bytes a second time.
const SMALL_RUN_BYTES: u64 = 4096;
/// How many times its payload a page of small runs may span, and still be fetched whole.
const MAX_SPREAD: u64 = 8;

pub(crate) struct Step {
    /// With a `scatter`, their targets are offsets in a staging slot.
    pub gets: Vec<Run>,
    /// From the slot, as source region 0, to the caller's blocks.
    pub scatter: Option<Transfer>,
    pub payload_bytes: u64,
}

/// The steps of a read that is in bounds. Unless `direct`, no get writes the caller's blocks.
pub(crate) fn steps(read: Read, direct: bool) -> impl Iterator<Item = Step> {
    let batches = Chunks::new(read, Read::transfer, PAGES_AHEAD).flat_map(|chunk| chunk.batches);
    batches.flat_map(pieces).map(move |piece| {
        if is_dense(&piece.shape) && page_count(&piece) * piece.shape.extent().source <= STEP_BYTES
        {
            whole_pages(&piece)
        } else if direct {
            Step { gets: merged(piece.runs()), scatter: None, payload_bytes: piece.bytes() }
        } else {
            packed(&piece)
        }
    })
}

fn page_count(batch: &Batch) -> u64 {
    (batch.bases.len() * batch.pages.len()) as u64
}

/// Whether a page is many small runs that lie close together at the source.
fn is_dense(shape: &Shape) -> bool {
    shape.run_bytes < SMALL_RUN_BYTES
        && shape.run_count() > 1
        && shape.extent().source <= shape.bytes().saturating_mul(MAX_SPREAD)
}

fn pieces(mut batch: Batch) -> impl Iterator<Item = Batch> {
    let shape = &mut batch.shape;
    // A page that is too large is cut along its outer axis, which should leave the parts dense.
    if shape.outer.stride.source < shape.inner.stride.source {
        std::mem::swap(&mut shape.outer, &mut shape.inner);
    }
    let (bytes_per_get, spread) = if is_dense(shape) {
        (shape.bytes(), shape.extent().source.div_ceil(shape.bytes()))
    } else {
        (shape.run_bytes, 1)
    };
    let bytes = (STEP_BYTES / spread).min(bytes_per_get.saturating_mul(STEP_GETS));
    let size = ChunkSize { bytes, runs: STEP_RUNS, ..ChunkSize::ANY };
    Chunks::new(Transfer { batches: vec![batch] }, |it| it, size).flat_map(|chunk| chunk.batches)
}

/// One get for each page, gaps included.
fn whole_pages(piece: &Batch) -> Step {
    let bytes = piece.shape.extent().source;
    let get = |(page, index): (Ends<Location>, u64)| Run {
        source: page.source,
        target: in_slot(index * bytes),
        bytes,
    };
    staged(piece, piece.page_starts().zip(0..).map(get), piece.shape, bytes)
}

/// One get for each run, one after another in the slot.
fn packed(piece: &Batch) -> Step {
    let Shape { outer, inner, run_bytes } = piece.shape;
    let every = |axis: Axis, source| Axis { stride: Ends { source, ..axis.stride }, ..axis };
    let (outer, inner) = (every(outer, inner.count * run_bytes), every(inner, run_bytes));
    let get = |(run, index): (Run, u64)| Run { target: in_slot(index * run_bytes), ..run };
    let shape = Shape { outer, inner, run_bytes };
    staged(piece, piece.runs().zip(0..).map(get), shape, shape.bytes())
}

/// `gets` leave each page in the slot in this `shape`, `page_bytes` after the one before.
fn staged(piece: &Batch, gets: impl Iterator<Item = Run>, shape: Shape, page_bytes: u64) -> Step {
    let base_bytes = page_bytes * piece.pages.len() as u64;
    let base =
        |(base, n): (&Ends<Location>, u64)| Ends { source: in_slot(n * base_bytes), ..*base };
    let page = |(page, n): (&Ends<u64>, u64)| Ends { source: n * page_bytes, ..*page };
    let bases = piece.bases.iter().zip(0..).map(base).collect();
    let pages = piece.pages.iter().zip(0..).map(page).collect();
    let scatter = Transfer { batches: vec![Batch { bases, pages, shape }] };
    Step { gets: merged(gets), scatter: Some(scatter), payload_bytes: piece.bytes() }
}

fn in_slot(offset: u64) -> Location {
    Location { region: 0, offset }
}

fn merged(runs: impl Iterator<Item = Run>) -> Vec<Run> {
    let mut merged = Vec::<Run>::new();
    for run in runs {
        let after = |at: Location, bytes| Location { offset: at.offset + bytes, ..at };
        match merged.last_mut() {
            Some(last)
                if after(last.source, last.bytes) == run.source
                    && after(last.target, last.bytes) == run.target =>
            {
                last.bytes += run.bytes;
            }
            _ => merged.push(run),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use kvferry_engine::memory::{Region, copy};
    use kvferry_engine::transport::GrantId;

    use super::*;

    fn axis(count: u64, source: u64, target: u64) -> Axis {
        Axis { count, stride: Ends { source, target } }
    }

    /// Two layers of three pages, which are neighbours nowhere.
    fn paged(shape: Shape) -> Transfer {
        let extent = shape.extent();
        let page = |source, target| Ends {
            source: source * (extent.source + 8),
            target: target * (extent.target + 8),
        };
        let base = |region| Location { region, offset: 3 };
        let bases = (0..2).map(|n| Ends { source: base(n), target: base(1 - n) }).collect();
        let pages = vec![page(2, 0), page(0, 1), page(1, 2)];
        Transfer { batches: vec![Batch { bases, pages, shape }] }
    }

    fn regions(bytes: u64, fill: impl Fn(&mut [u8])) -> [Region; 2] {
        [(); 2].map(|()| {
            let (region, mut contents) =
                (Region::allocate(bytes).unwrap(), vec![0; bytes as usize]);
            fill(&mut contents);
            region.write(0, &contents).unwrap();
            region
        })
    }

    fn contents(region: &Region) -> Vec<u8> {
        let mut bytes = vec![0; region.info().len as usize];
        region.read(0, &mut bytes).unwrap();
        bytes
    }

    /// Carries out the steps, checks them against a plain copy, and counts the gets.
    fn gets(shape: Shape, direct: bool) -> usize {
        let (transfer, extent) = (paged(shape), shape.extent());
        let rng = std::cell::RefCell::new(fastrand::Rng::with_seed(7));
        let source = regions(3 * extent.source + 32, |bytes| rng.borrow_mut().fill(bytes));
        let [expected, target] = [(); 2].map(|()| regions(3 * extent.target + 32, |_| ()));
        copy(&transfer, &source, &expected).unwrap();

        let slot = [Region::allocate(STEP_BYTES).unwrap()];
        let (mut count, mut payload_bytes) = (0, 0);
        for step in steps(Read::new(GrantId(0), transfer.clone()).0, direct) {
            assert!(direct || step.scatter.is_some());
            let get = |run: &Run| Batch {
                bases: vec![Ends { source: run.source, target: run.target }],
                pages: vec![Ends::default()],
                shape: Shape::contiguous(run.bytes),
            };
            let gets = Transfer { batches: step.gets.iter().map(get).collect() };
            copy(&gets, &source, if step.scatter.is_some() { &slot } else { &target }).unwrap();
            step.scatter.inspect(|scatter| copy(scatter, &slot, &target).unwrap());
            count += step.gets.len();
            payload_bytes += step.payload_bytes;
        }
        assert_eq!(payload_bytes, transfer.bytes());
        assert!(target.iter().map(contents).eq(expected.iter().map(contents)), "{shape:?}");
        count
    }

    #[test]
    fn a_long_list_of_pages_is_fetched_in_order_in_bounded_steps() {
        let mut transfer = paged(Shape::contiguous(4));
        let pages = (0..2 * PAGES_AHEAD.pages + 1).map(|n| Ends { source: 9 * n, target: 5 * n });
        transfer.batches[0].pages = pages.collect();
        let steps: Vec<_> = steps(Read::new(GrantId(0), transfer.clone()).0, true).collect();
        assert!(steps.iter().all(|step| step.gets.len() as u64 <= STEP_GETS));
        assert!(steps.into_iter().flat_map(|step| step.gets).eq(transfer.runs()));
    }

    #[test]
    fn small_runs_cost_one_get_a_page_and_land_exactly() {
        for direct in [true, false] {
            let gets = |outer, inner, run_bytes| gets(Shape { outer, inner, run_bytes }, direct);
            assert_eq!(gets(Axis::ONCE, axis(16, 1024, 256), 256), 6, "a slice of each token");
            assert_eq!(gets(Axis::ONCE, axis(16, 256, 1024), 256), 6, "into a slice of each token");
            assert_eq!(gets(axis(4, 64, 448), axis(7, 256, 64), 64), 6, "transposed");
            assert_eq!(gets(Axis::ONCE, axis(700, 2048, 256), 256), 12, "more than a slot");
            assert_eq!(gets(axis(2, 9000, 70), axis(3, 900, 20), 16), 36, "too far apart");
            assert_eq!(gets(Axis::ONCE, axis(2, 8192, 8192), 8192), 6, "neighbours");
            assert_eq!(gets(Axis::ONCE, Axis::ONCE, STEP_BYTES + 1), 12, "one long run");
        }
    }
}
