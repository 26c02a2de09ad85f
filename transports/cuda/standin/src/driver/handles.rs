//! The allocations behind virtual memory: making, exporting, importing and releasing them.

use std::os::fd::IntoRawFd;

use super::memory::{Handle, Kind, Mapping, Memory, memory, memory_mut};
use super::pages::{Header, Location, Pages};
use super::settings::Settings;
use super::*;

const PINNED: u32 = 1;
const POSIX_DESCRIPTOR: u32 = 1;
const FABRIC: u32 = 8;
const FABRIC_MAGIC: [u8; 40] = [b'F'; 40];

/// `CUmemLocation`.
#[repr(C)]
pub struct Place {
    kind: u32,
    id: i32,
}

impl Place {
    const DEVICE: u32 = 1;

    pub fn gpu(&self) -> Result<Arc<Gpu>, Code> {
        require(self.kind == Self::DEVICE).and_then(|()| Gpu::get(self.id))
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    place: Place,
    windows_metadata: u64,
    flags: [u8; 8],
}

impl Properties {
    fn gpu(&self) -> Result<Arc<Gpu>, Code> {
        require(self.kind == PINNED && self.windows_metadata == 0)?;
        let known = POSIX_DESCRIPTOR | if settings::version() >= 12_030 { FABRIC } else { 0 };
        require_or(self.handle_types & !known == 0, NOT_SUPPORTED)?;
        self.place.gpu()
    }
}

/// A `CUmemFabricHandle`, which is 64 bytes with no alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct FabricHandle {
    magic: [u8; 40],
    location: Location,
}

const _: () = assert!(size_of::<FabricHandle>() == 64);

impl Memory {
    pub fn pages_of(&self, handle: usize) -> Result<Arc<Pages>, Code> {
        self.handles.get(&handle).map(|handle| handle.pages.clone()).ok_or(INVALID_VALUE)
    }

    fn retain(&mut self, handle: usize, pages: Arc<Pages>) -> usize {
        self.handles.entry(handle).or_insert(Handle { pages, references: 0 }).references += 1;
        handle
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    out: &mut u64,
    properties: &Properties,
    option: u32,
) -> Code {
    const RECOMMENDED: u32 = 1;
    call("cuMemGetAllocationGranularity", || {
        properties.gpu()?;
        require(option <= RECOMMENDED).map(|()| *out = GRANULE_BYTES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(out: &mut usize, len: u64, properties: &Properties, flags: u64) -> Code {
    call("cuMemCreate", || {
        let (gpu, handle_types) = (properties.gpu()?, properties.handle_types);
        require(flags == 0 && len > 0 && len.is_multiple_of(GRANULE_BYTES))?;
        require_or(handle_types & FABRIC == 0 || gpu.settings().has_imex_channel, NOT_PERMITTED)?;
        require_or(len <= MEMORY_BYTES, OUT_OF_MEMORY)?;
        let header = Header { id: 0, len, gpu: gpu.number, handle_types, flags: properties.flags };
        let pages = Pages::for_handle(header)?;
        *out = memory_mut().retain(new_handle(), pages.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(out: &mut usize, address: u64) -> Code {
    call("cuMemRetainAllocationHandle", || {
        let mut memory = memory_mut();
        let Some((_, Mapping { kind: Kind::Virtual { pages, handle, .. }, .. })) =
            memory.mapping(address)
        else {
            return Err(INVALID_VALUE);
        };
        let (handle, pages) = (*handle, pages.clone());
        *out = memory.retain(handle, pages);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: usize) -> Code {
    call("cuMemRelease", || {
        let mut memory = memory_mut();
        let references = &mut memory.handles.get_mut(&handle).ok_or(INVALID_VALUE)?.references;
        *references -= 1;
        if *references == 0 {
            memory.handles.remove(&handle);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationPropertiesFromHandle(out: &mut Properties, handle: usize) -> Code {
    call("cuMemGetAllocationPropertiesFromHandle", || {
        let Header { gpu, handle_types, flags, .. } = memory().pages_of(handle)?.header;
        let place = Place { kind: Place::DEVICE, id: Gpu::numbered(gpu)?.ordinal as i32 };
        *out = Properties { kind: PINNED, handle_types, place, windows_metadata: 0, flags };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(
    out: *mut u8,
    handle: usize,
    kind: u32,
    flags: u64,
) -> Code {
    call("cuMemExportToShareableHandle", || {
        let pages = memory().pages_of(handle)?;
        require(flags == 0 && !out.is_null() && pages.header.handle_types & kind != 0)?;
        match kind {
            POSIX_DESCRIPTOR => {
                let fd = pages.descriptor()?.into_raw_fd();
                // SAFETY: this kind of handle is an `int`.
                unsafe { out.cast::<i32>().write_unaligned(fd) };
            }
            FABRIC => {
                let handle = FabricHandle { magic: FABRIC_MAGIC, location: pages.location()? };
                let settings = Gpu::numbered(pages.header.gpu)?.settings();
                require_or(settings.has_imex_channel, NOT_PERMITTED)?;
                // SAFETY: this kind of handle is a `CUmemFabricHandle`.
                unsafe { out.cast::<FabricHandle>().write(handle) };
            }
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    })
}

/// `shared` is a descriptor itself, but the address of a fabric handle.
#[unsafe(no_mangle)]
extern "C" fn cuMemImportFromShareableHandle(out: &mut usize, shared: usize, kind: u32) -> Code {
    call("cuMemImportFromShareableHandle", || {
        let pages = match kind {
            POSIX_DESCRIPTOR => i32::try_from(shared).ok().and_then(Pages::import_descriptor),
            FABRIC if shared != 0 => {
                require_or(Settings::current().has_imex_channel, NOT_PERMITTED)?;
                // SAFETY: the caller passes a `CUmemFabricHandle`.
                let FabricHandle { magic, location } = unsafe { *(shared as *const FabricHandle) };
                (magic == FABRIC_MAGIC).then(|| Pages::import(location)).flatten()
            }
            _ => None,
        };
        let pages = pages.filter(|pages| pages.header.handle_types & kind != 0);
        *out = memory_mut().retain(new_handle(), pages.ok_or(INVALID_VALUE)?.into());
        Ok(())
    })
}
