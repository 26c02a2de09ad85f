//! Memory at addresses that a restart does not change, so that a stale pointer to it still works.
#![allow(unsafe_code)]

use kvferry_engine::memory::Region;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Far from where Linux puts a program, its heap and its other mappings.
const BASE: u64 = 128 << 30;
const SPACING: u64 = 1 << 30;

/// The `index`th region. It is never unmapped.
pub(super) fn region(index: u32, bytes: u64) -> Region {
    let address = std::ptr::without_provenance_mut((BASE + u64::from(index) * SPACING) as usize);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: with `FIXED_NOREPLACE` the call fails rather than replace a mapping.
    let start = unsafe { mmap_anonymous(address, bytes as usize, access, flags) }.unwrap();
    // SAFETY: the mapping is new, has this length, and lasts as long as the process.
    unsafe { Region::from_host(start.expose_provenance() as u64, bytes, ()) }
}
