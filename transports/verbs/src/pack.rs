//! Turns a transfer into as few RDMA READ requests as a scatter list allows.
//!
//! A request reads one stretch of the peer's memory and scatters it over several local segments.
//! Runs that follow each other at the source therefore share a request. So do small runs with a
//! short gap between them: the gap is read too, and scattered into a sink.

use kvferry_engine::transfer::{Batch, ChunkSize, Chunks, Location, Run, Shape};
use kvferry_engine::transport::Read;
use serde::{Deserialize, Serialize};

use crate::sys::Segment;

/// From this size on, a card is limited by its wire and not by its request rate.
const SMALL_RUN_BYTES: u64 = 4096;
/// How much of a transfer's list of pages a cursor copies at a time.
const CURSOR_PAGES: ChunkSize = ChunkSize { pages: 4096, ..ChunkSize::ANY };

/// Pinned memory, as a card names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keyed {
    pub address: u64,
    pub key: u32,
}

/// Both ends' memory, and the bounds on a request.
pub(crate) struct Packer {
    pub sources: Vec<Keyed>,
    pub targets: Vec<Keyed>,
    /// At least `max_gap_bytes` of local memory that nothing reads.
    pub sink: Keyed,
    pub max_gap_bytes: u64,
    pub max_segments: usize,
    pub max_chain_bytes: u64,
}

/// One RDMA READ.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub source: Keyed,
    pub bytes: u64,
    /// How many of the chain's segments are its own.
    pub segments: usize,
}

/// Requests that are posted together.
#[derive(Default)]
pub(crate) struct Chain {
    pub requests: Vec<Request>,
    pub segments: Vec<Segment>,
    pub payload_bytes: u64,
    /// The payload and the gaps.
    pub wire_bytes: u64,
}

impl Chain {
    pub const MAX_REQUESTS: usize = 32;
}

/// The runs of a transfer that have not been packed.
pub(crate) struct Cursor {
    next: Option<Run>,
    rest: Box<dyn Iterator<Item = Run> + Send>,
}

impl Cursor {
    /// The transfer must be in bounds at both ends.
    pub fn new(read: Read) -> Self {
        let batches = Chunks::new(read, Read::transfer, CURSOR_PAGES).flat_map(|it| it.batches);
        let mut rest = Box::new(batches.flat_map(runs_in_source_order));
        Self { next: rest.next(), rest }
    }

    pub fn is_done(&self) -> bool {
        self.next.is_none()
    }

    fn skip(&mut self, bytes: u64) {
        match &mut self.next {
            Some(run) if run.bytes > bytes => {
                run.source.offset += bytes;
                run.target.offset += bytes;
                run.bytes -= bytes;
            }
            _ => self.next = self.rest.next(),
        }
    }
}

fn runs_in_source_order(batch: Batch) -> impl Iterator<Item = Run> {
    let Batch { bases, pages, mut shape } = batch;
    if shape.outer.stride.source < shape.inner.stride.source {
        shape = Shape { outer: shape.inner, inner: shape.outer, ..shape };
    }
    (0..bases.len() * pages.len()).flat_map(move |index| {
        let page = bases[index / pages.len()].plus(pages[index % pages.len()]);
        shape.offsets().map(move |offset| page.plus(offset)).map(move |start| Run {
            source: start.source,
            target: start.target,
            bytes: shape.run_bytes,
        })
    })
}

impl Packer {
    /// Refills `chain` from the cursor, with at most `max_requests` requests.
    pub fn fill(&self, chain: &mut Chain, cursor: &mut Cursor, max_requests: usize) {
        chain.requests.clear();
        chain.segments.clear();
        (chain.payload_bytes, chain.wire_bytes) = (0, 0);
        while let Some(run) = cursor.next
            && chain.wire_bytes < self.max_chain_bytes
        {
            let bytes = run.bytes.min(self.max_chain_bytes - chain.wire_bytes);
            let source = locate(&self.sources, run.source);
            match self.gap_before(chain, source, run.bytes, bytes) {
                Some(0) => {}
                Some(gap_bytes) => chain.scatter(self.sink, gap_bytes),
                None if chain.requests.len() == max_requests.min(Chain::MAX_REQUESTS) => break,
                None => chain.requests.push(Request { source, bytes: 0, segments: 0 }),
            }
            chain.scatter(locate(&self.targets, run.target), bytes);
            chain.payload_bytes += bytes;
            cursor.skip(bytes);
        }
    }

    /// The bytes between the chain's last request and `source`, if that request can go on to it.
    fn gap_before(&self, chain: &Chain, source: Keyed, run_bytes: u64, bytes: u64) -> Option<u64> {
        let last = chain.requests.last().filter(|last| last.source.key == source.key)?;
        let gap_bytes = source.address.checked_sub(last.source.address + last.bytes)?;
        let max_gap_bytes = if run_bytes < SMALL_RUN_BYTES { self.max_gap_bytes } else { 0 };
        let fits = gap_bytes <= max_gap_bytes
            && last.segments + 1 + usize::from(gap_bytes > 0) <= self.max_segments
            && chain.wire_bytes + gap_bytes + bytes <= self.max_chain_bytes;
        fits.then_some(gap_bytes)
    }
}

impl Chain {
    /// Lengthens the last request by `bytes`, which land at `target`.
    fn scatter(&mut self, target: Keyed, bytes: u64) {
        let Some(request) = self.requests.last_mut() else { return };
        let own = self.segments.last_mut().filter(|_| request.segments > 0);
        match own {
            Some(last)
                if last.lkey == target.key
                    && last.addr + u64::from(last.length) == target.address =>
            {
                last.length += bytes as u32;
            }
            _ => {
                let length = bytes as u32;
                self.segments.push(Segment { addr: target.address, length, lkey: target.key });
                request.segments += 1;
            }
        }
        request.bytes += bytes;
        self.wire_bytes += bytes;
    }
}

fn locate(regions: &[Keyed], at: Location) -> Keyed {
    let region = regions[at.region as usize];
    Keyed { address: region.address + at.offset, ..region }
}

#[cfg(test)]
mod tests {
    use kvferry_engine::transfer::{Axis, Ends, Transfer};
    use kvferry_engine::transport::GrantId;

    use super::*;

    const SINK: Keyed = Keyed { address: 1 << 40, key: 99 };

    fn packer(max_gap_bytes: u64, max_segments: usize, max_chain_bytes: u64) -> Packer {
        let regions =
            |key| (0..2).map(|n| Keyed { address: n << 30, key: key + n as u32 }).collect();
        let (sources, targets) = (regions(10), regions(20));
        Packer { sources, targets, sink: SINK, max_gap_bytes, max_segments, max_chain_bytes }
    }

    fn chains(packer: &Packer, transfer: &Transfer, max_requests: usize) -> Vec<Chain> {
        let (read, _fence) = Read::new(GrantId(0), transfer.clone());
        let (mut cursor, mut chains) = (Cursor::new(read), Vec::new());
        while !cursor.is_done() {
            let mut chain = Chain::default();
            packer.fill(&mut chain, &mut cursor, max_requests);
            chains.push(chain);
        }
        chains
    }

    fn axis(count: u64, source: u64, target: u64) -> Axis {
        Axis { count, stride: Ends { source, target } }
    }

    /// How many requests and segments one page of this shape takes.
    fn cost(packer: &Packer, outer: Axis, inner: Axis, run_bytes: u64) -> (usize, usize) {
        let shape = Shape { outer, inner, run_bytes };
        let batch = Batch { bases: vec![Ends::default()], pages: vec![Ends::default()], shape };
        let chains = chains(packer, &Transfer { batches: vec![batch] }, Chain::MAX_REQUESTS);
        chains.iter().fold((0, 0), |(requests, segments), chain| {
            (requests + chain.requests.len(), segments + chain.segments.len())
        })
    }

    #[test]
    fn neighbours_and_small_runs_share_requests() {
        let card = packer(2048, 30, 1 << 20);
        assert_eq!(cost(&card, Axis::ONCE, axis(60, 256, 256), 256), (1, 1), "contiguous");
        assert_eq!(cost(&card, Axis::ONCE, axis(60, 256, 1024), 256), (2, 60), "scattered");
        assert_eq!(cost(&card, Axis::ONCE, axis(60, 1024, 256), 256), (4, 116), "with gaps");
        assert_eq!(cost(&card, axis(4, 64, 448), axis(7, 256, 64), 64), (1, 28), "transposed");
        assert_eq!(cost(&card, Axis::ONCE, axis(8, 9000, 8192), 8192), (8, 8), "large");
        let no_gaps = packer(0, 30, 1 << 20);
        assert_eq!(cost(&no_gaps, Axis::ONCE, axis(60, 1024, 256), 256), (60, 60));
    }

    #[test]
    fn a_cursor_walks_more_pages_than_it_keeps_in_their_order() {
        let pages = (0..2 * CURSOR_PAGES.pages + 1).map(|n| Ends { source: 9 * n, target: 5 * n });
        let (bases, shape) = (vec![Ends::default(); 2], Shape::contiguous(4));
        let transfer = Transfer { batches: vec![Batch { bases, pages: pages.collect(), shape }] };
        let Cursor { next, rest } = Cursor::new(Read::new(GrantId(0), transfer.clone()).0);
        assert!(next.into_iter().chain(rest).eq(transfer.runs()));
    }

    fn random_batch(rng: &mut fastrand::Rng) -> Batch {
        let mut at = || Location { region: rng.u32(..2), offset: rng.u64(..64) };
        let bases = (0..3).map(|_| Ends { source: at(), target: at() }).collect();
        let run_bytes = rng.u64(..12);
        let mut stride = || if rng.bool() { run_bytes } else { rng.u64(..40) };
        let (outer, inner) = (axis(3, stride(), stride()), axis(4, stride(), stride()));
        let pages =
            (0..rng.usize(..4)).map(|_| Ends { source: rng.u64(..99), target: rng.u64(..99) });
        Batch { bases, pages: pages.collect(), shape: Shape { outer, inner, run_bytes } }
    }

    #[test]
    fn any_transfer_is_packed_byte_for_byte_within_the_limits() {
        let bytes = |from: Keyed, to: Keyed, len| {
            (0..len).map(move |n| (from.key, from.address + n, to.key, to.address + n))
        };
        for seed in 0..300 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let transfer = Transfer { batches: vec![random_batch(rng), random_batch(rng)] };
            let packer = packer(rng.u64(..24), rng.usize(1..8), rng.u64(1..200));
            let max_requests = rng.usize(1..6);

            let mut moved = Vec::new();
            for chain in chains(&packer, &transfer, max_requests) {
                assert!((1..=max_requests).contains(&chain.requests.len()), "seed {seed}");
                assert!(chain.wire_bytes <= packer.max_chain_bytes, "seed {seed}");
                let (mut segments, before) = (chain.segments.iter(), moved.len());
                for Request { mut source, segments: count, .. } in chain.requests {
                    assert!((1..=packer.max_segments).contains(&count), "seed {seed}");
                    for segment in segments.by_ref().take(count) {
                        let target = Keyed { address: segment.addr, key: segment.lkey };
                        let len = u64::from(segment.length);
                        assert!(len > 0, "seed {seed}: a card takes 0 for 2 GiB");
                        if target == SINK {
                            assert!(len <= packer.max_gap_bytes, "seed {seed}");
                        } else {
                            moved.extend(bytes(source, target, len));
                        }
                        source.address += len;
                    }
                }
                assert_eq!(chain.payload_bytes, (moved.len() - before) as u64, "seed {seed}");
            }
            let expand = |run: Run| {
                let source = locate(&packer.sources, run.source);
                bytes(source, locate(&packer.targets, run.target), run.bytes)
            };
            let mut expected: Vec<_> = transfer.runs().flat_map(expand).collect();
            expected.sort_unstable();
            moved.sort_unstable();
            assert_eq!(moved, expected, "seed {seed}");
        }
    }
}
