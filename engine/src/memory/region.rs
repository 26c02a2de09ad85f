//! A contiguous stretch of memory, and what keeps it alive.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::mapping::{Mapping, sealed_file};
use super::{DeviceMemory, MemoryError, copy};
use crate::transfer::{Batch, Ends, Location, Shape, Transfer};

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Place {
    /// Ordinary memory.
    Host,
    /// An accelerator's memory, which the CPU cannot dereference.
    Device,
}

/// What a peer is told of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RegionInfo {
    /// Its length in bytes.
    pub len: u64,
    /// Where it is.
    pub place: Place,
    /// Whether pages come and go under it.
    pub elastic: bool,
}

/// Memory that a cache lies in. Clones share it, and it lives until the last one is dropped.
///
/// Other threads, processes and devices write it, so it is never lent out as a slice. Bytes that
/// are read while a pull writes them have no particular value.
#[derive(Clone)]
pub struct Region {
    address: u64,
    len: u64,
    elastic: bool,
    device: Option<Arc<dyn DeviceMemory>>,
    file: Option<Arc<File>>,
    owner: Arc<dyn Any + Send + Sync>,
}

impl Region {
    /// Allocates zeroed host memory, on huge pages where the system allows.
    ///
    /// # Errors
    /// The system refused.
    pub fn allocate(bytes: u64) -> Result<Self, MemoryError> {
        Self::map(bytes, None).map_err(|cause| MemoryError::Allocation { bytes, cause })
    }

    /// Allocates zeroed host memory that peers on this host map and copy from directly. Where
    /// the kernel gives it huge pages, it is resident at once.
    ///
    /// # Errors
    /// The system refused.
    pub fn allocate_shared(bytes: u64) -> Result<Self, MemoryError> {
        sealed_file(bytes)
            .and_then(|file| Self::map(bytes, Some(file)))
            .map_err(|cause| MemoryError::Allocation { bytes, cause })
    }

    /// Takes address space, and host memory only as that is written. The region is
    /// [elastic](Self::elastic), since pinning it would take all.
    ///
    /// # Errors
    /// The system refused.
    pub fn allocate_sparse(bytes: u64) -> Result<Self, MemoryError> {
        let mapping =
            Mapping::sparse(bytes).map_err(|cause| MemoryError::Allocation { bytes, cause })?;
        // SAFETY: the mapping is that long, and owns its bytes.
        Ok(unsafe { Self::from_host(mapping.address, bytes, mapping) }.elastic())
    }

    fn map(len: u64, file: Option<File>) -> std::io::Result<Self> {
        let mapping = Mapping::new(len, file.as_ref())?;
        // SAFETY: the mapping is `len` bytes long and owns them.
        let region = unsafe { Self::from_host(mapping.address, len, mapping) };
        Ok(Self { file: file.map(Arc::new), ..region })
    }

    /// Borrows host memory at `address`. `owner` is dropped when kvferry has let go of it.
    ///
    /// # Safety
    /// Until `owner` is dropped, the range stays mapped to the same pages, readable and writable,
    /// and no Rust reference covers bytes that a pull may write. In a region marked
    /// [`elastic`](Self::elastic), this holds only for blocks that an unfinished operation names.
    pub unsafe fn from_host(address: u64, len: u64, owner: impl Any + Send + Sync) -> Self {
        Self { address, len, elastic: false, device: None, file: None, owner: Arc::new(owner) }
    }

    /// Borrows memory of `device` at `address`.
    ///
    /// # Safety
    /// As for [`from_host`](Self::from_host), in that device's address space.
    pub unsafe fn from_device(
        device: Arc<dyn DeviceMemory>,
        address: u64,
        len: u64,
        owner: impl Any + Send + Sync,
    ) -> Self {
        // SAFETY: the caller's contract; with a device set, the CPU never touches the range.
        Self { device: Some(device), ..unsafe { Self::from_host(address, len, owner) } }
    }

    /// Marks the region as one whose pages are mapped and unmapped as blocks come and go. It is
    /// never pinned, and only blocks that a request names are touched.
    #[must_use]
    pub fn elastic(self) -> Self {
        Self { elastic: true, ..self }
    }

    /// The same memory, also keeping `guard` alive until the last clone of the result is dropped.
    #[must_use]
    pub fn guarded(&self, guard: impl Any + Send + Sync) -> Self {
        Self { owner: Arc::new((self.owner.clone(), guard)), ..self.clone() }
    }

    /// The address of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length, place and elasticity.
    pub fn info(&self) -> RegionInfo {
        let place = if self.device.is_some() { Place::Device } else { Place::Host };
        RegionInfo { len: self.len, place, elastic: self.elastic }
    }

    /// The length of each, as a transfer's bounds checks take them.
    pub fn lens(regions: &[Self]) -> Vec<u64> {
        regions.iter().map(|region| region.info().len).collect()
    }

    /// The device that it is on, if any.
    pub fn device(&self) -> Option<&Arc<dyn DeviceMemory>> {
        self.device.as_ref()
    }

    /// The sealed file behind a region from [`allocate_shared`](Self::allocate_shared).
    pub fn shared_file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_deref().map(File::as_fd)
    }

    /// Copies bytes out of the region, from `offset` on.
    ///
    /// # Errors
    /// The range is out of bounds, or the device failed.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), MemoryError> {
        let len = into.len() as u64;
        // SAFETY: the slice is borrowed, and not used, until `copy` has returned.
        let buffer =
            unsafe { Self::from_host(into.as_mut_ptr().expose_provenance() as u64, len, ()) };
        copy(&one_run(offset, 0, len), std::slice::from_ref(self), &[buffer])
    }

    /// Copies bytes into the region, from `offset` on.
    ///
    /// # Errors
    /// The range is out of bounds, or the device failed.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), MemoryError> {
        self.scatter(&one_run(0, offset, bytes.len() as u64), bytes)
    }

    /// Carries out `transfer` from `bytes` to this region, each of which is region 0 at its end.
    ///
    /// # Errors
    /// The transfer is out of bounds, or the device failed.
    pub fn scatter(&self, transfer: &Transfer, bytes: &[u8]) -> Result<(), MemoryError> {
        let len = bytes.len() as u64;
        // SAFETY: the slice is borrowed until `copy` has returned, and is only read.
        let buffer = unsafe { Self::from_host(bytes.as_ptr().expose_provenance() as u64, len, ()) };
        copy(transfer, &[buffer], std::slice::from_ref(self))
    }
}

fn one_run(source: u64, target: u64, bytes: u64) -> Transfer {
    let bases = vec![Ends::<Location>::default()];
    let pages = vec![Ends { source, target }];
    Transfer { batches: vec![Batch { bases, pages, shape: Shape::contiguous(bytes) }] }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}
