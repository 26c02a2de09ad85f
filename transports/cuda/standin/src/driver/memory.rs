//! Device memory: addresses that fault, each with a twin elsewhere that holds its bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::sync::{RwLock, RwLockReadGuard};

use super::*;

unsafe extern "C" {
    fn mmap(address: u64, len: u64, access: i32, flags: i32, fd: i32, offset: i64) -> u64;
    fn munmap(address: u64, len: u64) -> i32;
}

const PAGE_BYTES: u64 = 4096;

pub struct Allocation {
    len: u64,
    /// Where its bytes are; `None` once freed. Its addresses are never given out again.
    twin: Option<u64>,
    holes: Vec<Range<u64>>,
}

pub struct Memory {
    device: BTreeMap<u64, Allocation>,
    /// Lengths, by address.
    pinned: BTreeMap<u64, u64>,
}

static MEMORY: RwLock<Memory> =
    RwLock::new(Memory { device: BTreeMap::new(), pinned: BTreeMap::new() });

pub fn memory() -> RwLockReadGuard<'static, Memory> {
    MEMORY.read().unwrap()
}

impl Memory {
    fn allocation(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (start, allocation) = self.device.range(..=address).next_back()?;
        (address < start + allocation.len + PAGE_BYTES).then_some((*start, allocation))
    }

    pub fn is_device(&self, address: u64) -> bool {
        self.allocation(address).is_some()
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        let before = self.pinned.range(..=address).next_back();
        before.is_some_and(|(start, len)| address < start + len)
    }

    /// Where the CPU finds these bytes, if a device may touch them.
    pub fn resolve(&self, address: u64, bytes: u64) -> Result<*mut u8, Code> {
        let Some((start, allocation)) = self.allocation(address) else {
            return Ok(address as *mut u8);
        };
        let end = address + bytes;
        let mapped = end <= start + allocation.len
            && allocation.holes.iter().all(|hole| end <= hole.start || hole.end <= address);
        let twin = allocation.twin.filter(|_| mapped).ok_or(ILLEGAL_ADDRESS)?;
        Ok((twin + (address - start)) as *mut u8)
    }
}

pub fn fill(address: u64, bytes: u64, value: u8) -> Outcome {
    let memory = memory();
    require(memory.is_device(address))?;
    // SAFETY: the twin has these bytes, and is not unmapped while the lock is held.
    unsafe { memory.resolve(address, bytes)?.write_bytes(value, bytes as usize) };
    Ok(())
}

pub fn reserve(len: u64) -> u64 {
    const PRIVATE_ANONYMOUS_NORESERVE: i32 = 0x4022;
    // SAFETY: the kernel picks the address.
    let map = |len, access| unsafe { mmap(0, len, access, PRIVATE_ANONYMOUS_NORESERVE, -1, 0) };
    // The extra page catches an overrun.
    let (address, twin) = (map(len + PAGE_BYTES, 0), map(len, 3));
    assert!(address != u64::MAX && twin != u64::MAX, "cannot map {len} bytes");
    let allocation = Allocation { len, twin: Some(twin), holes: Vec::new() };
    MEMORY.write().unwrap().device.insert(address, allocation);
    address
}

pub fn set_mapped(range: Range<u64>, mapped: bool) {
    let mut memory = MEMORY.write().unwrap();
    let (_, allocation) = memory.device.range_mut(..=range.start).next_back().unwrap();
    let outside = |hole: &Range<u64>| {
        [hole.start..hole.end.min(range.start), hole.start.max(range.end)..hole.end]
    };
    allocation.holes =
        allocation.holes.iter().flat_map(outside).filter(|h| !h.is_empty()).collect();
    allocation.holes.extend((!mapped).then_some(range));
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: &mut u64, bytes: u64) -> Code {
    in_context("cuMemAlloc", |_| {
        require(bytes > 0)?;
        if bytes > MEMORY_BYTES {
            return Err(OUT_OF_MEMORY);
        }
        *out = reserve(bytes);
        // The driver does not clear memory.
        fill(*out, bytes.min(PAGE_BYTES), 0xEE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    in_context("cuMemFree", |_| {
        let mut memory = MEMORY.write().unwrap();
        let allocation = memory.device.get_mut(&address).ok_or(INVALID_VALUE)?;
        let twin = allocation.twin.take().ok_or(INVALID_VALUE)?;
        // SAFETY: nothing resolves to the twin any more.
        unsafe { munmap(twin, allocation.len) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(address: u64, bytes: u64, _flags: u32) -> Code {
    in_context("cuMemHostRegister", |gpu| {
        let mut memory = MEMORY.write().unwrap();
        require(bytes > 0 && !memory.is_device(address) && !memory.is_pinned(address))?;
        memory.pinned.insert(address, bytes);
        drop(memory);
        gpu.lock().pinned_bytes += bytes;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> Code {
    // Even a dead context forgets the range, whose addresses the process may use again.
    let bytes = MEMORY.write().unwrap().pinned.remove(&address);
    in_context("cuMemHostUnregister", |gpu| {
        gpu.lock().pinned_bytes -= bytes.ok_or(INVALID_VALUE)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: &mut u32, attribute: u32, address: u64) -> Code {
    const MEMORY_TYPE: u32 = 2;
    let memory = memory();
    *out = if memory.is_device(address) { 2 } else { 1 };
    let known = memory.is_device(address) || memory.is_pinned(address);
    code(|| require(attribute == MEMORY_TYPE && known))
}

/// The descriptor is real, but is no dmabuf.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    out: &mut i32,
    address: u64,
    bytes: u64,
    kind: u32,
    flags: u64,
) -> Code {
    in_context("cuMemGetHandleForAddressRange", |_| {
        let memory = memory();
        require(kind == 1 && flags == 0 && (address | bytes).is_multiple_of(PAGE_BYTES))?;
        require(memory.is_device(address) && memory.resolve(address, bytes).is_ok())?;
        *out = File::open("/dev/null").or(Err(OUT_OF_MEMORY))?.into_raw_fd();
        Ok(())
    })
}
