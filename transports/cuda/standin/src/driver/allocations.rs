//! Legacy device memory.

use super::capture::outside_capture;
use super::memory::{Kind, memory_mut};
use super::pages::Pages;
use super::*;

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: &mut u64, bytes: u64) -> Code {
    outside_capture("cuMemAlloc", |gpu| {
        require(bytes > 0)?;
        let pages = Pages::legacy(gpu.number, bytes)?;
        let mut memory = memory_mut();
        *out = memory.addresses.take(Some(gpu.number), bytes, 0)?;
        memory.map(*out, bytes, Kind::Allocated(pages));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    outside_capture("cuMemFree", |gpu| {
        let mut memory = memory_mut();
        let mapping = memory.mappings.get(&address).ok_or(INVALID_VALUE)?;
        require(matches!(mapping.kind, Kind::Allocated(_)))?;
        memory.free(address);
        drop(memory);
        streams::wait_for_all(gpu)
    })
}
