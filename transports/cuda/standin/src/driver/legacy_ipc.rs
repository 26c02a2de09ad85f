//! Legacy handles, by which another process opens what `cuMemAlloc` gave.

use std::os::unix::fs::MetadataExt;

use super::capture::outside_capture;
use super::memory::{Kind, Mapping, memory, memory_mut};
use super::pages::{Location, Pages};
use super::*;

const MAGIC: [u8; 8] = *b"cuIpcMem";

/// A `CUipcMemHandle`, which is 64 bytes with no alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct IpcHandle {
    magic: [u8; 8],
    location: Location,
    exporter: u64,
    exporters_address: u64,
    pid_namespace: [u64; 2],
}

const _: () = assert!(size_of::<IpcHandle>() == 64);

/// Unlike a pid, it is never used again.
static THIS_PROCESS: LazyLock<u64> = LazyLock::new(os::random);

/// The real one, and the pretended one.
fn pid_namespace(gpu: &Gpu) -> [u64; 2] {
    let real = std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
    [real, gpu.settings().pid_namespace]
}

/// An address inside an allocation gives the handle of all of it, without a word.
#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(out: &mut IpcHandle, address: u64) -> Code {
    in_context("cuIpcGetMemHandle", |gpu| {
        let (pid_namespace, memory) = (pid_namespace(gpu), memory());
        let Some((start, Mapping { kind: Kind::Allocated(pages), .. })) = memory.mapping(address)
        else {
            return Err(INVALID_VALUE);
        };
        *out = IpcHandle {
            magic: MAGIC,
            location: pages.location()?,
            exporter: *THIS_PROCESS,
            exporters_address: start,
            pid_namespace,
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(out: &mut u64, handle: IpcHandle, flags: u32) -> Code {
    const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
    let IpcHandle { magic, location, exporter, exporters_address, pid_namespace: theirs } = handle;
    outside_capture("cuIpcOpenMemHandle", |gpu| {
        require(flags == LAZY_ENABLE_PEER_ACCESS && magic == MAGIC)?;
        require_or(exporter != *THIS_PROCESS && theirs == pid_namespace(gpu), INVALID_CONTEXT)?;
        let pages = Pages::import(location).ok_or(INVALID_HANDLE)?;
        require_or(gpu.can_reach(pages.header.gpu), PEER_ACCESS_UNSUPPORTED)?;
        let mut memory = memory_mut();
        for (start, mapping) in &mut memory.mappings {
            if let Kind::Opened { pages, by, opens } = &mut mapping.kind
                && (pages.header.id, *by) == (location.id, gpu.number)
            {
                (*out, *opens) = (*start, *opens + 1);
                return Ok(());
            }
        }
        let len = pages.header.len;
        *out = exporters_address;
        while *out == exporters_address {
            *out = memory.addresses.take(Some(gpu.number), len, 0)?;
        }
        memory.map(*out, len, Kind::Opened { pages, by: gpu.number, opens: 1 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: u64) -> Code {
    outside_capture("cuIpcCloseMemHandle", |gpu| {
        let mut memory = memory_mut();
        let Some(Mapping { kind: Kind::Opened { by, opens, .. }, .. }) =
            memory.mappings.get_mut(&address)
        else {
            return Err(INVALID_VALUE);
        };
        require_or(*by == gpu.number, INVALID_CONTEXT)?;
        *opens -= 1;
        if *opens > 0 {
            return Ok(());
        }
        memory.free(address);
        drop(memory);
        streams::wait_for_all(gpu)
    })
}
