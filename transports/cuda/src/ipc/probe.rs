//! Random bytes that a consumer reads through its new mapping, before any request depends on it.
#![allow(unsafe_code)]

use std::slice::from_ref;
use std::sync::Arc;

use kvferry_engine::memory::{self, MemoryError, Region};
use kvferry_engine::transfer::{Batch, Ends, Location, Shape, Transfer};
use kvferry_engine::transport::TransportError;
use parking_lot::Mutex;

use super::protocol::random;
use crate::{Device, HandleKind};

pub(super) const PROBE_BYTES: u64 = 1024;
const PIECE_BYTES: u64 = 64;
/// The driver packs smaller allocations together, and a handle would give the neighbours away.
const ALLOCATION_BYTES: u64 = 2 << 20;

pub(super) struct Probe {
    /// Not at the start of its allocation, as most of a cache's regions are not.
    pub region: Region,
    pub bytes: Vec<u8>,
    /// Where other producers' probes are copied to.
    scratch: Mutex<Region>,
}

impl Probe {
    /// In virtual memory with this `kind` of handle, or else in ordinary memory.
    pub fn new(device: &Arc<Device>, kind: Option<HandleKind>) -> Result<Self, TransportError> {
        let allocation = match kind {
            Some(_) => device.allocate_virtual(ALLOCATION_BYTES, ALLOCATION_BYTES, kind),
            None => device.allocate(ALLOCATION_BYTES),
        }?;
        let [region, scratch] = [3, 5].map(|place| {
            let address = allocation.address() + place * PROBE_BYTES;
            // SAFETY: the range lies inside the allocation.
            unsafe { device.borrow(address, PROBE_BYTES, allocation.clone()) }
        });
        let bytes = Vec::from(random::<{ PROBE_BYTES as usize }>()?);
        region.write(0, &bytes).map_err(TransportError::unusable)?;
        Ok(Self { region, bytes, scratch: Mutex::new(scratch) })
    }

    /// Checks a producer's mapped `probe`, and that both ends of each of its `regions` are mapped.
    /// The copy engines go first: the driver checks their addresses, but not a kernel's.
    pub fn check(&self, probe: &Region, expected: &[u8], regions: &[Region]) -> Result<(), String> {
        let holds_expected = |region: &Region, by| {
            let mut found = vec![0; PROBE_BYTES as usize];
            region.read(0, &mut found).map_err(unreadable)?;
            let wrong = || format!("a probe that {by} read through the mapping has wrong bytes");
            (found == expected).then_some(()).ok_or_else(wrong)
        };
        holds_expected(probe, "the driver")?;
        touch_ends(regions).map_err(unreadable)?;

        let scratch = self.scratch.lock();
        scratch.write(0, &[0; PROBE_BYTES as usize]).map_err(unreadable)?;
        let offsets = (0..PROBE_BYTES).step_by(PIECE_BYTES as usize);
        let pages = offsets.map(|at| Ends { source: at, target: at }).collect();
        let batch =
            Batch { bases: vec![Ends::default()], pages, shape: Shape::contiguous(PIECE_BYTES) };
        memory::copy(&Transfer { batches: vec![batch] }, from_ref(probe), from_ref(&scratch))
            .map_err(unreadable)?;
        holds_expected(&scratch, "the copy kernel")
    }
}

fn touch_ends(regions: &[Region]) -> Result<(), MemoryError> {
    let ends = (0..).zip(Region::lens(regions)).filter(|(_, len)| *len > 0);
    let ends =
        ends.flat_map(|(region, len)| [0, len - 1].map(|offset| Location { region, offset }));
    let base = |(offset, source)| Ends { source, target: Location { region: 0, offset } };
    let bases: Vec<_> = (0..).zip(ends).map(base).collect();
    // It is not pinned, so the kernel is not used.
    let target = Region::allocate(bases.len() as u64)?;
    let batch = Batch { bases, pages: vec![Ends::default()], shape: Shape::contiguous(1) };
    memory::copy(&Transfer { batches: vec![batch] }, regions, &[target])
}

fn unreadable(error: MemoryError) -> String {
    format!("the mapping cannot be read: {error}")
}
