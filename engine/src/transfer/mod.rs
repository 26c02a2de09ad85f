//! The strided form in which transports are told what to copy.

mod chunks;

use serde::{Deserialize, Serialize};

pub use self::chunks::{ChunkSize, Chunks};

/// Pages whose bounds are checked between two yields, which takes some tens of microseconds.
const PAGES_CHECKED_AT_ONCE: usize = 16 << 10;

/// No allocation is longer.
const LONGEST_REGION: u64 = i64::MAX as u64;

/// A byte in a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// Index of the region.
    pub region: u32,
    /// Bytes from its start.
    pub offset: u64,
}

/// A value for each end of a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ends<T> {
    /// The end that is read.
    pub source: T,
    /// The end that is written.
    pub target: T,
}

/// Evenly spaced repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Axis {
    /// How many.
    pub count: u64,
    /// Bytes from one to the next.
    pub stride: Ends<u64>,
}

impl Axis {
    /// No repetition.
    pub const ONCE: Self = Self { count: 1, stride: Ends { source: 0, target: 0 } };
}

/// The runs within one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// The slower axis.
    pub outer: Axis,
    /// The faster axis.
    pub inner: Axis,
    /// Bytes that are contiguous at both ends.
    pub run_bytes: u64,
}

impl Shape {
    /// A single run.
    pub fn contiguous(run_bytes: u64) -> Self {
        Self { outer: Axis::ONCE, inner: Axis::ONCE, run_bytes }
    }

    /// Runs in a page.
    pub fn run_count(&self) -> u64 {
        self.outer.count.saturating_mul(self.inner.count)
    }

    /// Payload bytes in a page.
    pub fn bytes(&self) -> u64 {
        self.run_count().saturating_mul(self.run_bytes)
    }

    /// Bytes from a page's first byte to past its last, saturating.
    pub fn extent(&self) -> Ends<u64> {
        let reach = |axis: Axis, stride: u64| axis.count.saturating_sub(1).saturating_mul(stride);
        let extent = |outer, inner| {
            reach(self.outer, outer)
                .saturating_add(reach(self.inner, inner))
                .saturating_add(self.run_bytes)
        };
        let (outer, inner) = (self.outer.stride, self.inner.stride);
        Ends {
            source: extent(outer.source, inner.source),
            target: extent(outer.target, inner.target),
        }
    }

    /// Where each run starts, from the start of its page.
    pub fn offsets(self) -> impl Iterator<Item = Ends<u64>> {
        let Self { outer, inner, .. } = self;
        (0..outer.count).flat_map(move |o| {
            (0..inner.count).map(move |i| Ends {
                source: o * outer.stride.source + i * inner.stride.source,
                target: o * outer.stride.target + i * inner.stride.target,
            })
        })
    }
}

/// One shape, repeated at every page of every base.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// Typically one per layer.
    pub bases: Vec<Ends<Location>>,
    /// Offsets from a base; typically one per block.
    pub pages: Vec<Ends<u64>>,
    /// The runs at each page.
    pub shape: Shape,
}

impl Batch {
    /// Payload bytes, saturating.
    pub fn bytes(&self) -> u64 {
        self.page_count().saturating_mul(self.shape.bytes())
    }

    fn page_count(&self) -> u64 {
        (self.bases.len() as u64).saturating_mul(self.pages.len() as u64)
    }

    /// Where each page of each base starts.
    pub fn page_starts(&self) -> impl Iterator<Item = Ends<Location>> {
        self.bases.iter().flat_map(|base| self.pages.iter().map(|page| base.plus(*page)))
    }

    /// Every run, in order: bases, pages, the outer axis, the inner one.
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        let shape = self.shape;
        self.page_starts().flat_map(move |page| {
            shape.offsets().map(move |offset| {
                let Ends { source, target } = page.plus(offset);
                Run { source, target, bytes: shape.run_bytes }
            })
        })
    }

    /// Checks `pages`, which are some of the batch's. Every walk computes both ends, so the offsets
    /// of an end whose regions are unknown must still not wrap.
    fn check(&self, pages: &[Ends<u64>], lens: Ends<Option<&[u64]>>) -> Result<(), OutOfBounds> {
        self.check_end(pages, lens.source, |it| it.source, |it| it.source)?;
        self.check_end(pages, lens.target, |it| it.target, |it| it.target)
    }

    fn check_end(
        &self,
        pages: &[Ends<u64>],
        region_lens: Option<&[u64]>,
        base_of: impl Fn(&Ends<Location>) -> Location,
        offset_of: impl Fn(&Ends<u64>) -> u64,
    ) -> Result<(), OutOfBounds> {
        let Some(last_page) = pages.iter().map(&offset_of).max() else { return Ok(()) };
        let reach = last_page.saturating_add(offset_of(&self.shape.extent()));
        for Location { region, offset } in self.bases.iter().map(base_of) {
            let end = offset.saturating_add(reach);
            let len = match region_lens {
                Some(lens) => lens.get(region as usize).copied(),
                None => Some(LONGEST_REGION),
            };
            if len.is_none_or(|len| end > len) || end == u64::MAX {
                return Err(OutOfBounds { region, end, len: len.unwrap_or(0) });
            }
        }
        Ok(())
    }
}

impl Ends<Location> {
    /// Both ends moved forward.
    #[must_use]
    pub fn plus(self, bytes: Ends<u64>) -> Self {
        Self {
            source: Location { offset: self.source.offset + bytes.source, ..self.source },
            target: Location { offset: self.target.offset + bytes.target, ..self.target },
        }
    }
}

/// Bytes that are contiguous at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first byte read.
    pub source: Location,
    /// The first byte written.
    pub target: Location,
    /// How many.
    pub bytes: u64,
}

/// Everything that one rank copies from one other rank for one request.
///
/// One that came from a peer must pass [`check_source`](Self::check_source) before it is walked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// No two of them write the same byte.
    pub batches: Vec<Batch>,
}

/// A transfer reaches outside the registered memory.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a copy reaches byte {end} of region {region}, which has {len} bytes")]
pub struct OutOfBounds {
    region: u32,
    end: u64,
    len: u64,
}

impl Transfer {
    /// Payload bytes, saturating.
    pub fn bytes(&self) -> u64 {
        self.batches.iter().map(Batch::bytes).fold(0, u64::saturating_add)
    }

    /// How many runs there are, saturating.
    pub fn run_count(&self) -> u64 {
        let runs = |batch: &Batch| batch.page_count().saturating_mul(batch.shape.run_count());
        self.batches.iter().map(runs).fold(0, u64::saturating_add)
    }

    /// Every run, in order.
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.batches.iter().flat_map(Batch::runs)
    }

    /// The same bytes in the same order, as transfers of at most `max_bytes` each.
    ///
    /// Together they may list every page once for each base. [`Chunks`] makes one at a time.
    pub fn chunks(&self, max_bytes: u64) -> Vec<Self> {
        Chunks::of(self, ChunkSize { bytes: max_bytes, ..ChunkSize::ANY }).collect()
    }

    /// Checks that every byte read lies in regions of these lengths, and that no target wraps.
    ///
    /// # Errors
    /// Names the first region that is overrun or missing.
    pub fn check_source(&self, region_lens: &[u64]) -> Result<(), OutOfBounds> {
        let lens = Ends { source: Some(region_lens), target: None };
        self.batches.iter().try_for_each(|batch| batch.check(&batch.pages, lens))
    }

    /// Checks that every byte written lies in regions of these lengths, and that no source wraps.
    ///
    /// # Errors
    /// Names the first region that is overrun or missing.
    pub fn check_target(&self, region_lens: &[u64]) -> Result<(), OutOfBounds> {
        let lens = Ends { source: None, target: Some(region_lens) };
        self.batches.iter().try_for_each(|batch| batch.check(&batch.pages, lens))
    }

    /// Checks both ends, and lets the thread's other tasks run now and then if there are many pages.
    ///
    /// # Errors
    /// Names a region that is overrun or missing.
    pub async fn check_bounds(
        &self,
        source_lens: &[u64],
        target_lens: &[u64],
    ) -> Result<(), OutOfBounds> {
        let mut checked = 0;
        for batch in &self.batches {
            for pages in batch.pages.chunks(PAGES_CHECKED_AT_ONCE) {
                if checked >= PAGES_CHECKED_AT_ONCE {
                    tokio::task::yield_now().await;
                    checked = 0;
                }
                batch
                    .check(pages, Ends { source: Some(source_lens), target: Some(target_lens) })?;
                checked += pages.len();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn sample() -> Transfer {
        let at = |region, offset| Location { region, offset };
        let axis = |count, source, target| Axis { count, stride: Ends { source, target } };
        let batch = Batch {
            bases: (0..3)
                .map(|n| Ends { source: at(n, 7), target: at(0, 900 * n as u64) })
                .collect(),
            pages: vec![Ends { source: 400, target: 0 }, Ends { source: 0, target: 300 }],
            shape: Shape { outer: axis(3, 100, 5), inner: axis(4, 10, 15), run_bytes: 5 },
        };
        Transfer { batches: vec![batch.clone(), Batch { shape: Shape::contiguous(9), ..batch }] }
    }

    fn byte_pairs(transfer: &Transfer) -> Vec<(u32, u64, u64)> {
        let bytes = |run: Run| {
            (0..run.bytes)
                .map(move |n| (run.source.region, run.source.offset + n, run.target.offset + n))
        };
        transfer.runs().flat_map(bytes).collect()
    }

    #[test]
    fn chunks_of_any_size_copy_the_same_bytes_in_order() {
        let whole = sample();
        for max_bytes in 1..=whole.bytes() + 1 {
            let chunks = whole.chunks(max_bytes);
            assert!(chunks.iter().all(|chunk| (1..=max_bytes).contains(&chunk.bytes())));
            assert_eq!(chunks.iter().flat_map(byte_pairs).collect::<Vec<_>>(), byte_pairs(&whole));
        }
    }

    #[test]
    fn chunks_keep_within_every_limit_and_can_be_passed_over() {
        let mut whole = sample();
        let empty = Batch { pages: Vec::new(), ..whole.batches[0].clone() };
        [2, 1, 0].into_iter().for_each(|index| whole.batches.insert(index, empty.clone()));
        for bytes in [0, 3, 5, 21, 70, 130, u64::MAX] {
            for (runs, pages) in (0..80).flat_map(|runs| [0, 2, 3, 5, 99].map(|it| (runs, it))) {
                let size = ChunkSize { bytes, runs, pages };
                let (mut passing, mut copied) = (Chunks::of(&whole, size), Vec::new());
                for chunk in Chunks::of(&whole, size) {
                    assert_eq!(size.fewest_chunks(&chunk), 1, "{size:?}");
                    assert!(!passing.is_done() && passing.pass() == Some(chunk.bytes()));
                    copied.extend(byte_pairs(&chunk));
                }
                assert!(passing.is_done() && passing.pass().is_none());
                assert_eq!(copied, byte_pairs(&whole), "{size:?}");
            }
        }
    }

    #[test]
    fn checking_many_pages_yields_and_misses_none() {
        let polls_and_outcome = |transfer: &Transfer| {
            let mut check = std::pin::pin!(transfer.check_bounds(&[642; 3], &[9000]));
            let context = &mut Context::from_waker(Waker::noop());
            (1..9).find_map(|polls| match check.as_mut().poll(context) {
                Poll::Ready(outcome) => Some((polls, outcome.is_ok())),
                Poll::Pending => None,
            })
        };
        let mut transfer = sample();
        assert_eq!(polls_and_outcome(&transfer), Some((1, true)));
        for (source, target, fits) in [(0, 0, true), (642, 0, false), (0, 9000, false)] {
            transfer.batches[1].pages = vec![Ends::default(); 2 * PAGES_CHECKED_AT_ONCE];
            transfer.batches[1].pages.push(Ends { source, target });
            assert_eq!(polls_and_outcome(&transfer), Some((3, fits)));
        }
    }

    #[test]
    fn one_byte_past_a_region_or_a_wrapping_offset_is_out_of_bounds() {
        let mut transfer = sample();
        assert_eq!(transfer.check_source(&[642; 3]), Ok(()));
        assert!(transfer.check_source(&[642, 641, 642]).is_err());
        assert!(transfer.check_source(&[642; 2]).is_err());
        transfer.batches[0].pages[0].source = u64::MAX - 3;
        assert!(transfer.check_source(&[u64::MAX; 3]).is_err());
        assert!(transfer.check_target(&[9000]).is_err());
    }

    #[test]
    fn a_peer_whose_targets_wrap_is_refused_by_a_producer_that_checks_only_sources() {
        let spoilers: [fn(&mut Batch); 4] = [
            |batch| batch.bases[1].target.offset = u64::MAX,
            |batch| batch.pages[1].target = u64::MAX,
            |batch| batch.shape.outer.stride.target = u64::MAX / 2 + 1,
            |batch| batch.shape.inner.stride.target = u64::MAX / 2,
        ];
        for spoil in spoilers {
            let mut transfer = sample();
            spoil(&mut transfer.batches[0]);
            assert!(transfer.check_source(&[642; 3]).is_err(), "{transfer:?}");
        }
    }
}
