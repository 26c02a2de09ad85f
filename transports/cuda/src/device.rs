//! One GPU.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys::{self, CUmemRangeHandleType, CUstream};
use kvferry_engine::memory::{DeviceCopy, DeviceEvent, DeviceMemory, MemoryError, Region};
use parking_lot::Mutex;

use crate::CudaError;
use crate::context::{Context, Stream};
use crate::copies::{Batching, Copier};
use crate::driver::{Driver, Gpu, call};
use crate::event::Event;

/// More than one, so that the two directions overlap and a short copy can pass a long one.
const STREAMS: usize = 4;

/// A GPU, in the context that PyTorch and the CUDA runtime use.
///
/// It copies on streams of its own, and never waits for the host's streams or for the device as a
/// whole. The host orders its work against kvferry's with [`record_event`](Self::record_event).
#[derive(Debug)]
pub struct Device {
    ordinal: u32,
    gpu: Gpu,
    context: Context,
    copier: Copier,
    streams: Vec<Stream>,
    turn: AtomicUsize,
}

impl Device {
    /// The GPU of this index among those that the process sees. Every call gives the same one.
    ///
    /// # Errors
    /// There is no driver, or no such GPU.
    pub fn open(ordinal: u32) -> Result<Arc<Self>, CudaError> {
        static OPEN: Mutex<Vec<Arc<Device>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some(device) = open.iter().find(|device| device.ordinal == ordinal) {
            return Ok(device.clone());
        }
        let driver = Driver::get()?;
        let gpu = driver.gpu(ordinal)?;
        let copier = Copier::new(Batching::of(driver)?, gpu.max_pitch_bytes()?);
        let context = Context::retain(gpu)?;
        let streams = (0..STREAMS).map(|_| context.new_stream()).collect::<Result<_, _>>()?;
        let turn = AtomicUsize::new(0);
        let device = Arc::new(Self { ordinal, gpu, context, copier, streams, turn });
        open.push(device.clone());
        Ok(device)
    }

    /// Allocates zeroed memory on the device.
    ///
    /// # Errors
    /// The device has too little left.
    pub fn allocate(self: &Arc<Self>, bytes: u64) -> Result<Region, CudaError> {
        // The driver refuses to allocate nothing.
        let len = bytes.max(1) as usize;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.context.run(|| unsafe { call!(cuMemAlloc_v2(&mut address, len)) })?;
        let allocation = Allocation { context: self.context, address };
        // SAFETY: the range was just allocated, and outlives the wait.
        self.enqueue(|stream| unsafe { call!(cuMemsetD8Async(address, 0, len, stream)) })?
            .synchronize()?;
        // SAFETY: `allocation` owns the range.
        Ok(unsafe { self.borrow(address, bytes, allocation) })
    }

    /// Borrows the host's memory on this device, such as a tensor's storage. `owner` is dropped
    /// when kvferry has let go of it.
    ///
    /// # Safety
    /// As for [`Region::from_device`].
    pub unsafe fn borrow(
        self: &Arc<Self>,
        address: u64,
        len: u64,
        owner: impl Any + Send + Sync,
    ) -> Region {
        // SAFETY: the caller's contract.
        unsafe { Region::from_device(self.clone(), address, len, owner) }
    }

    /// An event after all that has been queued on `stream` so far. This does not wait.
    ///
    /// # Safety
    /// `stream` is a live `CUstream` or `cudaStream_t` of this device, or 0 for the default stream.
    ///
    /// # Errors
    /// The stream belongs to another device, or the device has failed.
    pub unsafe fn record_event(&self, stream: u64) -> Result<Arc<dyn DeviceEvent>, CudaError> {
        let stream = ptr::with_exposed_provenance_mut(stream as usize);
        // SAFETY: the caller's contract.
        Ok(Arc::new(unsafe { Event::record(self.context, stream) }?))
    }

    fn pin(&self, region: Region) -> Result<Region, MemoryError> {
        let bytes = region.info().len;
        let (start, len) = (host_pointer(&region), bytes.max(1) as usize);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the range is mapped, and stays so until `Pin` has unregistered it.
        self.context.run(|| unsafe { call!(cuMemHostRegister_v2(start, len, flags)) }).map_err(
            |error| {
                MemoryError::Device(format!("cannot pin {bytes} bytes of host memory: {error}"))
            },
        )?;
        Ok(region.guarded(Pin { context: self.context, region: region.clone() }))
    }

    /// Queues `work` on a stream, an idle one if there is one. After an error none of it runs.
    fn enqueue(
        &self,
        work: impl FnOnce(CUstream) -> Result<(), CudaError>,
    ) -> Result<Event, CudaError> {
        self.context.run(|| {
            let turn = self.turn.fetch_add(1, Ordering::Relaxed) % STREAMS;
            let mut streams = self.streams.iter().cycle().skip(turn).take(STREAMS);
            let stream = *streams.find(|stream| stream.is_idle()).unwrap_or(&self.streams[turn]);
            work(stream.0)
                // SAFETY: the stream is of this context.
                .and_then(|()| unsafe { Event::record(self.context, stream.0) })
                .inspect_err(|_| stream.drain())
        })
    }
}

impl DeviceMemory for Device {
    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Region, MemoryError> {
        self.pin(Region::allocate(bytes)?)
    }

    fn allocate_pinned_shared(&self, bytes: u64) -> Result<Region, MemoryError> {
        self.pin(Region::allocate_shared(bytes)?)
    }

    unsafe fn copy(&self, copies: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError> {
        // SAFETY: the caller keeps every row valid until the event, which follows the copies.
        Ok(Arc::new(self.enqueue(|stream| unsafe { self.copier.start(copies, stream) })?))
    }

    fn bind_thread(&self) -> Result<(), MemoryError> {
        Ok(self.context.bind_thread()?)
    }

    fn export_dmabuf(&self, address: u64, bytes: u64) -> Option<OwnedFd> {
        if !self.gpu.exports_dmabuf() {
            return None;
        }
        let mut fd: c_int = -1;
        let (handle, len) = ((&raw mut fd).cast(), bytes as usize);
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        self.context
            // SAFETY: this kind of handle is an `int`. The driver checks the range.
            .run(|| unsafe { call!(cuMemGetHandleForAddressRange(handle, address, len, kind, 0)) })
            .inspect_err(|error| tracing::debug!(%error, "no dmabuf for this GPU memory"))
            .ok()?;
        // SAFETY: the descriptor is new, and is the caller's to close.
        Some(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn pci_address(&self) -> Option<String> {
        self.gpu.pci_address().ok()
    }
}

/// Device memory, freed on drop.
struct Allocation {
    context: Context,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: every region over it is gone. Only a dead context refuses, and that has freed it.
        let _ = self.context.run(|| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}

/// Host memory that is registered with the driver until this is dropped.
struct Pin {
    context: Context,
    region: Region,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let (context, region) = (self.context, self.region.clone());
        let unpin = move || {
            // SAFETY: this is the address that was registered, and no copy uses it any more.
            let _ = context.run(|| unsafe { call!(cuMemHostUnregister(host_pointer(&region))) });
        };
        // The driver may wait for the whole device here, and this may be the engine's thread.
        if std::thread::Builder::new().name("kvf-unpin".into()).spawn(unpin.clone()).is_err() {
            unpin();
        }
    }
}

fn host_pointer(region: &Region) -> *mut c_void {
    ptr::with_exposed_provenance_mut(region.address() as usize)
}
