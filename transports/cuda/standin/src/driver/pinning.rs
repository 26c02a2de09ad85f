//! Pinned host memory, which a kernel finds at another address than the host does.

use super::capture::outside_capture;
use super::memory::{Kind, Pin, memory, memory_mut, overlaps};
use super::*;

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(host: u64, len: u64, flags: u32) -> Code {
    const PORTABLE: u32 = 1;
    const DEVICE_MAP: u32 = 2;
    outside_capture("cuMemHostRegister", |gpu| {
        let mut memory = memory_mut();
        let end = host.checked_add(len).ok_or(INVALID_VALUE)?;
        require(host != 0 && len > 0 && !memory.addresses.contains(host))?;
        require_or(flags & !(PORTABLE | DEVICE_MAP) == 0, NOT_SUPPORTED)?;
        let is_pinned = overlaps(&memory.pins, host..end, |pin| pin.len);
        require_or(!is_pinned, HOST_MEMORY_ALREADY_REGISTERED)?;
        let mut device_address = None;
        if flags & DEVICE_MAP != 0 {
            let in_page = host % PAGE_BYTES;
            let address = memory.addresses.take(Some(gpu.number), in_page + len, 0)? + in_page;
            memory.map(address, len, Kind::Pinned { host });
            device_address = Some(address);
        }
        let is_portable = flags & PORTABLE != 0;
        memory.pins.insert(host, Pin { len, gpu: gpu.number, is_portable, device_address });
        Ok(())
    })
}

fn unpin(host: u64) -> Outcome {
    let mut memory = memory_mut();
    let pin = memory.pins.remove(&host).ok_or(HOST_MEMORY_NOT_REGISTERED)?;
    pin.device_address.inspect(|address| memory.free(*address));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(host: u64) -> Code {
    call("cuMemHostUnregister", || {
        let gpu = contexts::current().ok_or(INVALID_CONTEXT)?;
        gpu.lock().disturb_captures()?;
        // Even a dead context forgets the range, whose addresses the process may use again.
        unpin(host)?;
        streams::wait_for_all(&gpu)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(out: &mut u64, host: u64, flags: u32) -> Code {
    in_context("cuMemHostGetDevicePointer", |gpu| {
        let memory = memory();
        let (start, pin) = memory.pin(host).ok_or(INVALID_VALUE)?;
        require(flags == 0 && (pin.is_portable || pin.gpu == gpu.number))?;
        *out = pin.device_address.ok_or(INVALID_VALUE)? + (host - start);
        Ok(())
    })
}
