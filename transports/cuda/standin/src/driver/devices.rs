//! Initialisation, and what can be asked of a device without a context.

use super::calls::{INITIALISED_BY, before_init};
use super::settings::version;
use super::*;

/// Stores a fact about `device`.
fn answer<T>(name: &'static str, device: i32, out: &mut T, fact: impl FnOnce(&Gpu) -> T) -> Code {
    call(name, || Gpu::get(device).map(|gpu| *out = fact(&gpu)))
}

fn store_text(out: *mut u8, len: i32, text: &str) -> Outcome {
    require(len > 0)?;
    let text = [&text.as_bytes()[..text.len().min(len as usize - 1)], &[0]].concat();
    // SAFETY: the caller's buffer has `len` bytes.
    unsafe { out.copy_from(text.as_ptr(), text.len()) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    before_init("cuInit", || {
        require(flags == 0)?;
        Gpu::get(0).or(Err(NO_DEVICE))?;
        let process = std::process::id();
        let first =
            INITIALISED_BY.compare_exchange(0, process, Ordering::AcqRel, Ordering::Acquire);
        require_or(first.is_ok() || first == Err(process), NOT_INITIALIZED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: &mut u32) -> Code {
    before_init("cuDriverGetVersion", || {
        *out = version();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: &mut i32) -> Code {
    answer("cuDeviceGetCount", 0, out, |_| Gpu::visible().len() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: &mut i32, ordinal: i32) -> Code {
    answer("cuDeviceGet", ordinal, out, |_| ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(out: *mut u8, len: i32, device: i32) -> Code {
    call("cuDeviceGetName", || Gpu::get(device).and_then(|_| store_text(out, len, "Stand-in GPU")))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(out: *mut u8, len: i32, device: i32) -> Code {
    call("cuDeviceGetPCIBusId", || {
        let bus = 0x3B + Gpu::get(device)?.number;
        store_text(out, len, &format!("{:04X}:{:02X}:00.0", bus >> 8, bus & 0xFF))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: &mut [u8; 16], device: i32) -> Code {
    answer("cuDeviceGetUuid", device, out, |gpu| gpus::uuid(gpu.number))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: &mut u64, device: i32) -> Code {
    answer("cuDeviceTotalMem", device, out, |_| MEMORY_BYTES)
}

/// A device is not its own peer.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(out: &mut i32, device: i32, peer: i32) -> Code {
    call("cuDeviceCanAccessPeer", || {
        let reaches = Gpu::get(device)?.can_reach(Gpu::get(peer)?.number);
        *out = (reaches && device != peer).into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: &mut u32, attribute: u32, device: i32) -> Code {
    const MAX_PITCH: u32 = 11;
    const MULTIPROCESSOR_COUNT: u32 = 16;
    const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    const COMPUTE_CAPABILITY_MINOR: u32 = 76;
    const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: u32 = 91;
    const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: u32 = 102;
    const POSIX_FILE_DESCRIPTOR_SUPPORTED: u32 = 103;
    const RDMA_FLUSH_WRITES_OPTIONS: u32 = 117;
    const RDMA_WRITES_ORDERING: u32 = 118;
    const DMA_BUF_SUPPORTED: u32 = 124;
    const FABRIC_SUPPORTED: u32 = 128;
    call("cuDeviceGetAttribute", || {
        let settings = Gpu::get(device)?.settings();
        *out = match attribute {
            MAX_PITCH => MAX_PITCH_BYTES as u32,
            MULTIPROCESSOR_COUNT => 132,
            COMPUTE_CAPABILITY_MAJOR => settings.capability.0,
            COMPUTE_CAPABILITY_MINOR => settings.capability.1,
            CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM => 0,
            VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED | POSIX_FILE_DESCRIPTOR_SUPPORTED => 1,
            RDMA_FLUSH_WRITES_OPTIONS if version() >= 11_030 => settings.rdma_flush_options,
            RDMA_WRITES_ORDERING if version() >= 11_030 => settings.rdma_ordering,
            DMA_BUF_SUPPORTED if version() >= 11_070 => 1,
            // This says nothing of an IMEX channel.
            FABRIC_SUPPORTED if version() >= 12_030 => 1,
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    })
}
