//! One end of a transfer, as the sequence of bytes that crosses a stream.

use std::mem::take;
use std::sync::Arc;

use kvferry_engine::memory::{Place, Region};
use kvferry_engine::transfer::{Ends, OutOfBounds, Shape, Transfer};
use kvferry_engine::transport::TransportError;

/// Registered host memory.
pub(crate) struct Memory {
    regions: Vec<Region>,
    pub lens: Vec<u64>,
}

impl Memory {
    pub fn new(regions: &[Region]) -> Result<Arc<Self>, TransportError> {
        if regions.iter().any(|region| region.info().place != Place::Host) {
            return Err(TransportError::Unusable("sockets reach only host memory".into()));
        }
        let lens = Region::lens(regions);
        Ok(Arc::new(Self { regions: regions.into(), lens }))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum End {
    Source,
    Target,
}

impl End {
    fn of<T: Copy>(self, ends: &Ends<T>) -> T {
        match self {
            Self::Source => ends.source,
            Self::Target => ends.target,
        }
    }

    /// Folds an axis into the run where its repeats touch at this end, whatever the other does.
    fn merge(self, mut shape: Shape) -> Shape {
        for axis in [&mut shape.inner, &mut shape.outer] {
            if axis.count > 1 && self.of(&axis.stride) != shape.run_bytes {
                break;
            }
            shape.run_bytes *= std::mem::replace(&mut axis.count, 1);
        }
        if shape.inner.count == 1 {
            std::mem::swap(&mut shape.inner, &mut shape.outer);
        }
        shape
    }
}

/// Evenly spaced stretches of `len` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub address: usize,
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Row {
    pub fn starts(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| self.address + index * self.stride)
    }
}

/// The bytes at one end of a transfer, known to lie in memory that this keeps alive.
pub(crate) struct Payload {
    memory: Arc<Memory>,
    transfer: Transfer,
    end: End,
}

impl Payload {
    pub fn new(memory: Arc<Memory>, transfer: Transfer, end: End) -> Result<Self, OutOfBounds> {
        match end {
            End::Source => transfer.check_source(&memory.lens)?,
            End::Target => transfer.check_target(&memory.lens)?,
        }
        Ok(Self { memory, transfer, end })
    }

    pub fn transfer(&self) -> &Transfer {
        &self.transfer
    }

    /// Calls `visit` with each row after the first `skip` bytes, while it returns true. Says whether
    /// it came to the end.
    pub fn walk(&self, mut skip: u64, mut visit: impl FnMut(Row) -> bool) -> bool {
        let end = self.end;
        for batch in &self.transfer.batches {
            if let Some(rest) = skip.checked_sub(batch.bytes()) {
                skip = rest;
                continue;
            }
            let Shape { outer, inner, run_bytes } = end.merge(batch.shape);
            let (outer_stride, inner_stride) = (end.of(&outer.stride), end.of(&inner.stride));
            let mut visit = |address: u64, len: u64, count: u64| {
                let [address, len, count, stride] =
                    [address, len, count, inner_stride].map(|it| it as usize);
                count == 0 || visit(Row { address, len, count, stride })
            };
            // Each of these is where its loop starts the first time round, and 0 from then on.
            let mut digit = |radix: u64| {
                let digit = skip % radix;
                skip /= radix;
                digit
            };
            let [mut byte, mut column, mut row, mut page] =
                [run_bytes, inner.count, outer.count, batch.pages.len() as u64].map(&mut digit);

            for base in &batch.bases[take(&mut skip) as usize..] {
                let base = end.of(base);
                let base = self.memory.regions[base.region as usize].address() + base.offset;
                for page in &batch.pages[take(&mut page) as usize..] {
                    for row in take(&mut row)..outer.count {
                        let row = base + end.of(page) + row * outer_stride;
                        let run = |column| row + column * inner_stride;
                        let (column, byte) = (take(&mut column), take(&mut byte));
                        let whole = column + u64::from(byte > 0);
                        if !visit(run(column) + byte, run_bytes - byte, whole - column)
                            || !visit(run(whole), run_bytes, inner.count - whole)
                        {
                            return false;
                        }
                    }
                }
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use kvferry_engine::testing::conformance::random_transfer;

    use super::*;

    #[test]
    fn a_walk_from_any_byte_visits_the_rest_of_the_runs_in_order() {
        let lens = [1 << 20; 2];
        let regions = lens.map(|len| Region::allocate(len).unwrap());
        for seed in 0..40 {
            let transfer = random_transfer(seed, &lens, &lens).chunks(3000).swap_remove(0);
            for end in [End::Source, End::Target] {
                let mut expected = Vec::new();
                for run in transfer.runs() {
                    let at = end.of(&Ends { source: run.source, target: run.target });
                    let start = (regions[at.region as usize].address() + at.offset) as usize;
                    expected.extend(start..start + run.bytes as usize);
                }
                let memory = Memory::new(&regions).unwrap();
                let payload = Payload::new(memory, transfer.clone(), end).unwrap();
                for skip in (0..=expected.len()).step_by(211) {
                    let mut visited = Vec::new();
                    assert!(payload.walk(skip as u64, |row| {
                        visited.extend(row.starts().flat_map(|start| start..start + row.len));
                        true
                    }));
                    assert_eq!(visited, expected[skip..], "seed {seed}, from byte {skip}");
                }
            }
        }
    }
}
