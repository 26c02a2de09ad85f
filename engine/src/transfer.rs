//! The strided form in which transports are told what to copy.

use serde::{Deserialize, Serialize};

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

    /// Cuts along the slowest axis that leaves pieces of at most `max_bytes`.
    fn split(&self, max_bytes: u64, pieces: &mut Vec<Self>) {
        let shape = self.shape;
        let fitting = |each: u64| (max_bytes / each).max(1);
        if self.bytes() <= max_bytes {
            pieces.extend((self.bytes() > 0).then(|| self.clone()));
        } else if self.bases.len() > 1 {
            let each = shape.bytes().saturating_mul(self.pages.len() as u64);
            for bases in self.bases.chunks(fitting(each) as usize) {
                Self { bases: bases.into(), pages: self.pages.clone(), shape }
                    .split(max_bytes, pieces);
            }
        } else if self.pages.len() > 1 {
            for pages in self.pages.chunks(fitting(shape.bytes()) as usize) {
                Self { bases: self.bases.clone(), pages: pages.into(), shape }
                    .split(max_bytes, pieces);
            }
        } else {
            self.split_page(max_bytes, pieces);
        }
    }

    fn split_page(&self, max_bytes: u64, pieces: &mut Vec<Self>) {
        let (shape, page) = (self.shape, self.pages[0]);
        let bytes = Axis { count: shape.run_bytes, stride: Ends { source: 1, target: 1 } };
        let (axis, resize): (Axis, fn(&mut Shape, u64)) = match shape {
            Shape { outer, .. } if outer.count > 1 => (outer, |shape, n| shape.outer.count = n),
            Shape { inner, .. } if inner.count > 1 => (inner, |shape, n| shape.inner.count = n),
            _ => (bytes, |shape, n| shape.run_bytes = n),
        };
        let step = (max_bytes / (shape.bytes() / axis.count)).max(1);
        for first in (0..axis.count).step_by(step as usize) {
            let start = Ends {
                source: page.source + first * axis.stride.source,
                target: page.target + first * axis.stride.target,
            };
            let mut piece = Self { bases: self.bases.clone(), pages: vec![start], shape };
            resize(&mut piece.shape, step.min(axis.count - first));
            piece.split(max_bytes, pieces);
        }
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
    pub fn chunks(&self, max_bytes: u64) -> Vec<Self> {
        let max_bytes = max_bytes.max(1);
        let mut pieces = Vec::new();
        self.batches.iter().for_each(|batch| batch.split(max_bytes, &mut pieces));
        let (mut chunks, mut room) = (Vec::<Self>::new(), 0);
        for piece in pieces {
            let bytes = piece.bytes();
            match chunks.last_mut() {
                Some(chunk) if bytes <= room => chunk.batches.push(piece),
                _ => {
                    chunks.push(Self { batches: vec![piece] });
                    room = max_bytes;
                }
            }
            room -= bytes;
        }
        chunks
    }

    /// Checks that every byte read lies in regions of these lengths.
    ///
    /// # Errors
    /// Names the first region that is overrun or missing.
    pub fn check_source(&self, region_lens: &[u64]) -> Result<(), OutOfBounds> {
        self.check(region_lens, |base| base.source, |offset| offset.source)
    }

    /// Checks that every byte written lies in regions of these lengths.
    ///
    /// # Errors
    /// Names the first region that is overrun or missing.
    pub fn check_target(&self, region_lens: &[u64]) -> Result<(), OutOfBounds> {
        self.check(region_lens, |base| base.target, |offset| offset.target)
    }

    fn check(
        &self,
        region_lens: &[u64],
        base_of: fn(&Ends<Location>) -> Location,
        offset_of: fn(&Ends<u64>) -> u64,
    ) -> Result<(), OutOfBounds> {
        for batch in &self.batches {
            let Some(last_page) = batch.pages.iter().map(offset_of).max() else { continue };
            let reach = last_page.saturating_add(offset_of(&batch.shape.extent()));
            for Location { region, offset } in batch.bases.iter().map(base_of) {
                let len = region_lens.get(region as usize).copied();
                let end = offset.saturating_add(reach);
                if len.is_none_or(|len| end > len) || end == u64::MAX {
                    return Err(OutOfBounds { region, end, len: len.unwrap_or(0) });
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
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
    fn one_byte_past_a_region_or_a_wrapping_offset_is_out_of_bounds() {
        let mut transfer = sample();
        assert_eq!(transfer.check_source(&[642; 3]), Ok(()));
        assert!(transfer.check_source(&[642, 641, 642]).is_err());
        assert!(transfer.check_source(&[642; 2]).is_err());
        transfer.batches[0].pages[0].source = u64::MAX - 3;
        assert!(transfer.check_source(&[u64::MAX; 3]).is_err());
    }
}
