//! What this process has at each address.

use std::ops::Range;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::addresses::Addresses;
use super::pages::Pages;
use super::*;

#[derive(Default)]
pub struct Memory {
    pub addresses: Addresses,
    /// By device address.
    pub mappings: BTreeMap<u64, Mapping>,
    /// Lengths, by device address.
    pub reservations: BTreeMap<u64, u64>,
    /// By host address.
    pub pins: BTreeMap<u64, Pin>,
    pub handles: HashMap<usize, Handle>,
}

pub struct Mapping {
    pub len: u64,
    pub kind: Kind,
    /// What a test has unmapped.
    pub holes: Vec<Range<u64>>,
}

/// GPUs are given by number.
pub enum Kind {
    Allocated(Pages),
    Opened {
        pages: Pages,
        by: u32,
        opens: u64,
    },
    /// `access` has each GPU's `CUmemAccess_flags`.
    Virtual {
        pages: Arc<Pages>,
        handle: usize,
        access: HashMap<u32, u32>,
    },
    Pinned {
        host: u64,
    },
}

pub struct Pin {
    pub len: u64,
    pub gpu: u32,
    pub is_portable: bool,
    pub device_address: Option<u64>,
}

/// A `CUmemGenericAllocationHandle` that has not been released as often as it was obtained.
pub struct Handle {
    pub pages: Arc<Pages>,
    pub references: u64,
}

static MEMORY: LazyLock<RwLock<Memory>> = LazyLock::new(RwLock::default);

pub fn memory() -> RwLockReadGuard<'static, Memory> {
    MEMORY.read().unwrap()
}

pub fn memory_mut() -> RwLockWriteGuard<'static, Memory> {
    MEMORY.write().unwrap()
}

/// The entry that `address` falls in, and where that starts.
pub fn containing<T>(
    entries: &BTreeMap<u64, T>,
    address: u64,
    len: impl Fn(&T) -> u64,
) -> Option<(u64, &T)> {
    let (start, entry) = entries.range(..=address).next_back()?;
    (address - start < len(entry)).then_some((*start, entry))
}

pub fn overlaps<T>(entries: &BTreeMap<u64, T>, range: Range<u64>, len: impl Fn(&T) -> u64) -> bool {
    let last = entries.range(..range.end).next_back();
    last.is_some_and(|(start, entry)| start + len(entry) > range.start)
}

impl Memory {
    pub fn mapping(&self, address: u64) -> Option<(u64, &Mapping)> {
        containing(&self.mappings, address, |mapping| mapping.len)
    }

    pub fn pin(&self, host: u64) -> Option<(u64, &Pin)> {
        containing(&self.pins, host, |pin| pin.len)
    }

    pub fn reservation(&self, address: u64) -> Option<Range<u64>> {
        containing(&self.reservations, address, |len| *len).map(|(start, len)| start..start + len)
    }

    pub fn map(&mut self, address: u64, len: u64, kind: Kind) {
        self.mappings.insert(address, Mapping { len, kind, holes: Vec::new() });
    }

    /// Ends a mapping that has its addresses to itself.
    pub fn free(&mut self, address: u64) {
        self.mappings.remove(&address);
        self.addresses.give_back(address - address % GRANULE_BYTES);
    }
}

impl Mapping {
    pub fn pages(&self) -> Option<&Pages> {
        match &self.kind {
            Kind::Allocated(pages) | Kind::Opened { pages, .. } => Some(pages),
            Kind::Virtual { pages, .. } => Some(pages),
            Kind::Pinned { .. } => None,
        }
    }

    pub fn set_mapped(&mut self, range: Range<u64>, mapped: bool) {
        let outside = |hole: &Range<u64>| {
            [hole.start..hole.end.min(range.start), hole.start.max(range.end)..hole.end]
        };
        self.holes = self.holes.iter().flat_map(outside).filter(|hole| !hole.is_empty()).collect();
        self.holes.extend((!mapped).then_some(range));
    }

    /// All that lies between the holes on either side of `address`, unless that is in one.
    pub fn extent(&self, start: u64, address: u64) -> Option<Range<u64>> {
        self.holes.iter().try_fold(start..start + self.len, |extent, hole| {
            if hole.end <= address {
                Some(extent.start.max(hole.end)..extent.end)
            } else {
                (address < hole.start).then_some(extent.start..extent.end.min(hole.start))
            }
        })
    }
}
