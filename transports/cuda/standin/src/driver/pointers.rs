//! What can be asked about an address.

use std::fs::File;
use std::os::fd::IntoRawFd;

use super::memory::{Kind, memory};
use super::*;

struct Facts {
    is_device: bool,
    gpu: u32,
    is_legacy: bool,
    handle_types: u32,
    range: std::ops::Range<u64>,
}

fn facts(address: u64) -> Option<Facts> {
    let memory = memory();
    let pinned = |start, len, gpu| {
        let range = start..start + len;
        Facts { is_device: false, gpu, is_legacy: false, handle_types: 0, range }
    };
    let Some((start, mapping)) = memory.mapping(address) else {
        return memory.pin(address).map(|(start, pin)| pinned(start, pin.len, pin.gpu));
    };
    if let Kind::Pinned { host } = &mapping.kind {
        return Some(pinned(start, mapping.len, memory.pins[host].gpu));
    }
    let header = mapping.pages()?.header;
    Some(Facts {
        is_device: true,
        gpu: header.gpu,
        is_legacy: matches!(mapping.kind, Kind::Allocated(_)),
        handle_types: header.handle_types,
        range: start..start + mapping.len,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: *mut u8, attribute: u32, address: u64) -> Code {
    const MEMORY_TYPE: u32 = 2;
    const DEVICE_ORDINAL: u32 = 9;
    const IS_LEGACY_CUDA_IPC_CAPABLE: u32 = 10;
    const RANGE_START_ADDR: u32 = 11;
    const RANGE_SIZE: u32 = 12;
    const ALLOWED_HANDLE_TYPES: u32 = 14;
    // SAFETY: the caller has room for the attribute's type.
    let store_u32 = |value: u32| unsafe { out.cast::<u32>().write_unaligned(value) };
    // SAFETY: the same.
    let store_u64 = |value: u64| unsafe { out.cast::<u64>().write_unaligned(value) };
    call("cuPointerGetAttribute", || {
        let facts = || facts(address).ok_or(INVALID_VALUE);
        // For virtual memory this is all of the reservation, mapped or not.
        let reservation = memory().reservation(address);
        let range = || reservation.map_or_else(|| facts().map(|facts| facts.range), Ok);
        match attribute {
            MEMORY_TYPE => store_u32(if facts()?.is_device { 2 } else { 1 }),
            DEVICE_ORDINAL => store_u32(Gpu::numbered(facts()?.gpu)?.ordinal),
            IS_LEGACY_CUDA_IPC_CAPABLE => store_u32(facts()?.is_legacy.into()),
            ALLOWED_HANDLE_TYPES => store_u64(facts()?.handle_types.into()),
            RANGE_START_ADDR => store_u64(range()?.start),
            RANGE_SIZE => store_u64(range().map(|range| range.end - range.start)?),
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(
    base: Option<&mut u64>,
    bytes: Option<&mut u64>,
    address: u64,
) -> Code {
    in_context("cuMemGetAddressRange", |_| {
        let memory = memory();
        let (start, mapping) = memory.mapping(address).ok_or(NOT_FOUND)?;
        *base.unwrap_or(&mut 0) = start;
        *bytes.unwrap_or(&mut 0) = mapping.len;
        Ok(())
    })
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
        let mut next = address;
        while next - address < bytes.max(1) {
            let (start, mapping) = memory.mapping(next).ok_or(INVALID_VALUE)?;
            next = mapping.pages().and(mapping.extent(start, next)).ok_or(INVALID_VALUE)?.end;
        }
        *out = File::open("/dev/null").or(Err(OUT_OF_MEMORY))?.into_raw_fd();
        Ok(())
    })
}
