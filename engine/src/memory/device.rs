//! What the engine needs from an accelerator's driver.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{MemoryError, Region};
use crate::transfer::Transfer;

/// A point in a device stream. Work that depends on it starts once it has completed.
pub trait DeviceEvent: Debug + Send + Sync {
    /// Whether the stream has passed the event. Never blocks.
    ///
    /// # Errors
    /// The work before the event failed.
    fn is_complete(&self) -> Result<bool, MemoryError>;

    /// Blocks the calling thread until the stream has passed the event.
    ///
    /// # Errors
    /// The work before the event failed.
    fn wait(&self) -> Result<(), MemoryError>;
}

/// Equally long rows to copy between addresses that the driver knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceCopy {
    /// Address of the first row read.
    pub source: u64,
    /// Address of the first row written.
    pub target: u64,
    /// Bytes in a row.
    pub row_bytes: u64,
    /// How many rows.
    pub rows: u64,
    /// Bytes between rows read.
    pub source_stride: u64,
    /// Bytes between rows written.
    pub target_stride: u64,
}

/// One accelerator. A region on it carries this handle, so nothing else links a driver.
///
/// The engine's control thread may be the last to drop a region from one of the `allocate` methods,
/// so an implementation frees on a thread of its own.
pub trait DeviceMemory: Debug + Send + Sync {
    /// The device's index in this process.
    fn ordinal(&self) -> u32;

    /// Loads and tests whatever makes [`copy_transfer`](Self::copy_transfer) fast. It is called
    /// when a cache on the device is registered, and may block.
    ///
    /// # Errors
    /// Says why copies take a slower path. They still work.
    fn prepare(&self) -> Result<(), MemoryError> {
        Ok(())
    }

    /// Memory on the device that any transport can register, to pack small pieces into. With
    /// `None`, pieces are never packed on this device.
    ///
    /// # Errors
    /// The device has too little left.
    fn allocate_buffer(&self, _bytes: u64) -> Result<Option<Region>, MemoryError> {
        Ok(None)
    }

    /// Host memory that the device copies to and from at full speed.
    ///
    /// # Errors
    /// The driver could not pin that much.
    fn allocate_pinned(&self, bytes: u64) -> Result<Region, MemoryError>;

    /// The same, and if the driver allows, [shared](Region::allocate_shared), which takes a file
    /// descriptor.
    ///
    /// # Errors
    /// The driver could not pin that much.
    fn allocate_pinned_shared(&self, bytes: u64) -> Result<Region, MemoryError> {
        self.allocate_pinned(bytes)
    }

    /// Starts the copies on a stream of its own. The event completes after the last one.
    ///
    /// # Safety
    /// Every row is valid memory, on the host or on this device, until the event completes.
    ///
    /// # Errors
    /// The driver refused. No copy is still running then.
    unsafe fn copy(&self, copies: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError>;

    /// Carries out `transfer`, and returns when its last byte has landed. Unlike
    /// [`copy`](Self::copy) it gets the strided form, so its work need not grow with the pieces.
    ///
    /// # Safety
    /// The transfer lies within the regions, which are on the host or on this device.
    ///
    /// # Errors
    /// The driver refused, or the device failed. No copy is still running then.
    unsafe fn copy_transfer(
        &self,
        transfer: &Transfer,
        source: &[Region],
        target: &[Region],
    ) -> Result<(), MemoryError> {
        // SAFETY: every row is in bounds, and the regions are borrowed until the event completes.
        unsafe { self.copy(&DeviceCopy::list(transfer, source, target)) }?.wait()
    }

    /// Returns once the device's own work sees all that a network card has finished writing to
    /// it. This costs nothing on a device that keeps that order by itself.
    ///
    /// # Errors
    /// The driver refused.
    fn flush_remote_writes(&self) -> Result<(), MemoryError> {
        Ok(())
    }

    /// Makes the device current on this thread, for libraries that call the driver themselves.
    ///
    /// # Errors
    /// The driver refused.
    fn bind_thread(&self) -> Result<(), MemoryError>;

    /// A dmabuf of a page-aligned range, for a network card, where the driver can export one.
    fn export_dmabuf(&self, _address: u64, _bytes: u64) -> Option<OwnedFd> {
        None
    }

    /// The device's PCI address, such as `0000:3b:00.0`, to find the nearest network card.
    fn pci_address(&self) -> Option<String> {
        None
    }
}
