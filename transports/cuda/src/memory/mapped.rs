//! The driver's virtual memory: physical allocations, mapped into a reserved range of addresses.
//!
//! Every function here needs its context to be current.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::{
    self, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType,
};

use crate::CudaError;
use crate::context::Context;
use crate::driver::call;

/// How another process can be given virtual memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HandleKind {
    /// As a POSIX file descriptor.
    Descriptor,
    /// As a fabric handle, which needs an IMEX channel.
    Fabric,
}

impl HandleKind {
    pub(crate) fn flag(self) -> CUmemAllocationHandleType {
        match self {
            Self::Descriptor => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            Self::Fabric => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC,
        }
    }
}

/// A reference to a physical allocation. A mapping holds one of its own.
pub(crate) struct Physical(CUmemGenericAllocationHandle);

impl Physical {
    /// The size of which every allocation of this kind is a multiple.
    pub fn granule_bytes(context: &Context, kind: Option<HandleKind>) -> Result<u64, CudaError> {
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (mut bytes, properties) = (0, properties(context, kind));
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetAllocationGranularity(&mut bytes, &properties, least)) }?;
        Ok(bytes as u64)
    }

    pub fn create(
        context: &Context,
        bytes: u64,
        kind: Option<HandleKind>,
    ) -> Result<Self, CudaError> {
        let mut handle = 0;
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemCreate(&mut handle, bytes as usize, &properties(context, kind), 0)) }?;
        Ok(Self(handle))
    }

    /// The allocation that is mapped at `address`.
    pub fn behind(address: u64) -> Result<Self, CudaError> {
        let (mut handle, address) = (0, ptr::without_provenance_mut(address as usize));
        // SAFETY: the first pointer is to a local, and the driver only looks the second up.
        unsafe { call!(cuMemRetainAllocationHandle(&mut handle, address)) }?;
        Ok(Self(handle))
    }

    pub fn export_descriptor(&self) -> Result<OwnedFd, CudaError> {
        let (mut fd, kind): (c_int, _) = (-1, HandleKind::Descriptor.flag());
        // SAFETY: this kind of handle is an `int`. It is new, and is the caller's to close.
        unsafe {
            call!(cuMemExportToShareableHandle((&raw mut fd).cast(), self.0, kind, 0))?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }

    pub fn import_descriptor(fd: BorrowedFd<'_>) -> Result<Self, CudaError> {
        let (mut handle, kind) = (0, HandleKind::Descriptor.flag());
        let fd = ptr::without_provenance_mut(fd.as_raw_fd() as usize);
        // SAFETY: this kind of handle is passed by value, in place of a pointer.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, fd, kind)) }?;
        Ok(Self(handle))
    }

    pub fn export_fabric(&self) -> Result<[u8; 64], CudaError> {
        let (mut bytes, kind) = ([0; 64], HandleKind::Fabric.flag());
        // SAFETY: this kind of handle has 64 bytes.
        unsafe { call!(cuMemExportToShareableHandle(bytes.as_mut_ptr().cast(), self.0, kind, 0)) }?;
        Ok(bytes)
    }

    pub fn import_fabric(mut bytes: [u8; 64]) -> Result<Self, CudaError> {
        let (mut handle, kind) = (0, HandleKind::Fabric.flag());
        // SAFETY: this kind of handle has 64 bytes, which the driver checks.
        unsafe {
            call!(cuMemImportFromShareableHandle(&mut handle, bytes.as_mut_ptr().cast(), kind))
        }?;
        Ok(Self(handle))
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this is the reference's last use.
        unsafe { sys::cuMemRelease(self.0) };
    }
}

/// Reserved addresses, which are mapped from the first one on.
pub(crate) struct AddressRange {
    context: &'static Context,
    pub address: u64,
    reserved_bytes: u64,
    /// The size of each mapping, since the driver unmaps only whole ones.
    mappings: Vec<u64>,
    /// Their sum. The driver has accepted each against the size of its allocation.
    pub mapped_bytes: u64,
}

impl AddressRange {
    pub fn reserve(context: &'static Context, bytes: u64) -> Result<Self, CudaError> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAddressReserve(&mut address, bytes as usize, 0, 0, 0)) }?;
        Ok(Self { context, address, reserved_bytes: bytes, mappings: Vec::new(), mapped_bytes: 0 })
    }

    /// Maps `physical` next. The sizes of all that is mapped must add up to what was reserved.
    pub fn append(&mut self, physical: &Physical, bytes: u64) -> Result<(), CudaError> {
        assert!(bytes <= self.reserved_bytes - self.mapped_bytes);
        let address = self.address + self.mapped_bytes;
        // SAFETY: these addresses are reserved, and nothing is mapped there.
        unsafe { call!(cuMemMap(address, bytes as usize, 0, physical.0, 0)) }?;
        self.mappings.push(bytes);
        self.mapped_bytes += bytes;
        Ok(())
    }

    /// Opens what has been mapped to this context's device.
    pub fn allow(&self, flags: CUmemAccess_flags) -> Result<(), CudaError> {
        let access = CUmemAccessDesc { location: location(self.context), flags };
        // SAFETY: the pointer is to one description.
        unsafe { call!(cuMemSetAccess(self.address, self.mapped_bytes as usize, &access, 1)) }
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        let Self { address, reserved_bytes, .. } = *self;
        let mappings = std::mem::take(&mut self.mappings);
        // SAFETY: every region over the range is gone.
        self.context.later(move || unsafe {
            mappings.into_iter().try_fold(address, |at, bytes| {
                call!(cuMemUnmap(at, bytes as usize)).map(|()| at + bytes)
            })?;
            call!(cuMemAddressFree(address, reserved_bytes as usize))
        });
    }
}

fn location(context: &Context) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: context.gpu.handle }
}

fn properties(context: &Context, kind: Option<HandleKind>) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: kind
            .map_or(CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE, HandleKind::flag),
        location: location(context),
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}
