//! One GPU.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use cudarc::driver::sys::{
    CUflushGPUDirectRDMAWritesScope, CUflushGPUDirectRDMAWritesTarget, CUmemAccess_flags,
    CUmemRangeHandleType, CUstream,
};
use kvferry_engine::memory::{DeviceCopy, DeviceEvent, DeviceMemory, MemoryError, Region};
use kvferry_engine::transfer::{Ends, Transfer};
use parking_lot::Mutex;

use crate::CudaError;
use crate::context::{Context, Stream};
use crate::copies::{Batching, Copier};
use crate::driver::{Driver, call};
use crate::event::{Event, Wait};
use crate::kernel::{Kernel, Tuning};
use crate::memory::{AddressRange, Allocation, HandleKind, Physical, Pins};

static OPEN: Mutex<Vec<Arc<Device>>> = Mutex::new(Vec::new());

/// More than one, so that the two directions overlap and a short copy can pass a long one.
const STREAMS: usize = 4;

/// A GPU, in the context that PyTorch and the CUDA runtime use.
///
/// It copies on streams of its own, and never waits for the host's streams or for the device as a
/// whole. The host orders its work against kvferry's with [`record_event`](Self::record_event).
#[derive(Debug)]
pub struct Device {
    ordinal: u32,
    this: Weak<Self>,
    pub(crate) context: &'static Context,
    pub(crate) copier: Copier,
    streams: Vec<Stream>,
    turn: AtomicUsize,
    pins: Pins,
    tuning: Tuning,
    /// Set by `prepare`. Until then, and after an error, the driver does all copies.
    kernel: OnceLock<Result<Option<Kernel>, String>>,
    needs_rdma_flush: bool,
}

// Its locks guard only pools and lists, which a panic leaves whole.
impl std::panic::UnwindSafe for Device {}
impl std::panic::RefUnwindSafe for Device {}

impl Device {
    /// The GPU of this index among those that the process sees. Every call gives the same one.
    ///
    /// # Errors
    /// There is no driver, or no such GPU.
    pub fn open(ordinal: u32) -> Result<Arc<Self>, CudaError> {
        let mut open = OPEN.lock();
        if let Some(device) = open.iter().find(|device| device.ordinal == ordinal) {
            return Ok(device.clone());
        }
        let driver = Driver::get()?;
        let gpu = driver.gpu(ordinal)?;
        let copier = Copier::new(Batching::of(driver)?, gpu.max_pitch_bytes()?);
        let tuning = Tuning::from_environment()?;
        let context = Context::retain(gpu)?;
        let streams = (0..STREAMS).map(|_| context.new_stream()).collect::<Result<_, _>>()?;
        let device = Arc::new_cyclic(|this| Self {
            ordinal,
            this: this.clone(),
            context,
            copier,
            streams,
            turn: AtomicUsize::new(0),
            pins: Pins::default(),
            tuning,
            kernel: OnceLock::new(),
            needs_rdma_flush: gpu.needs_rdma_flush(),
        });
        open.push(device.clone());
        Ok(device)
    }

    /// The GPU that `region` is on, unless that is the host or another kind of device.
    pub(crate) fn of(region: &Region) -> Option<Arc<Self>> {
        OPEN.lock().iter().find(|device| device.holds(region)).cloned()
    }

    pub(crate) fn holds(&self, region: &Region) -> bool {
        region.device().is_some_and(|device| ptr::addr_eq(Arc::as_ptr(device), self))
    }

    /// Where this device's kernels find `region`, if they can reach it.
    pub(crate) fn kernel_address(&self, region: &Region) -> Option<u64> {
        match region.device() {
            Some(_) => self.holds(region).then(|| region.address()),
            None => self.pins.device_address(region),
        }
    }

    /// Allocates zeroed memory on the device.
    ///
    /// # Errors
    /// The device has too little left.
    pub fn allocate(self: &Arc<Self>, bytes: u64) -> Result<Region, CudaError> {
        self.allocate_zeroed(bytes)
    }

    pub(crate) fn allocate_zeroed(&self, bytes: u64) -> Result<Region, CudaError> {
        let allocation = Allocation::new(self.context, bytes)?;
        // SAFETY: `allocation` owns the range.
        unsafe { self.zeroed(allocation.address, bytes, allocation) }
    }

    /// Allocates zeroed virtual memory, as vLLM's extensible cache and PyTorch's expandable
    /// segments do: physical allocations of about `piece_bytes`, mapped side by side. Another
    /// process can map it only if it has a `kind` of handle.
    ///
    /// # Errors
    /// The device has too little left, or does not support that kind.
    pub fn allocate_virtual(
        &self,
        bytes: u64,
        piece_bytes: u64,
        kind: Option<HandleKind>,
    ) -> Result<Region, CudaError> {
        let context = self.context;
        context.gpu.driver.require_sharing()?;
        let range = context.run(|| {
            let granule_bytes = Physical::granule_bytes(context, kind)?;
            let piece_bytes = (piece_bytes / granule_bytes).max(1) * granule_bytes;
            let pieces = bytes.div_ceil(piece_bytes).max(1);
            let mut range = AddressRange::reserve(context, pieces.saturating_mul(piece_bytes))?;
            for _ in 0..pieces {
                range.append(&Physical::create(context, piece_bytes, kind)?, piece_bytes)?;
            }
            range.allow(CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE).map(|()| range)
        })?;
        // SAFETY: `range` owns at least that many bytes.
        unsafe { self.zeroed(range.address, bytes, range) }
    }

    /// # Safety
    /// As for [`borrow`](Self::borrow).
    unsafe fn zeroed(
        &self,
        address: u64,
        bytes: u64,
        owner: impl Any + Send + Sync,
    ) -> Result<Region, CudaError> {
        let len = bytes.max(1) as usize;
        // SAFETY: the caller's contract; `owner` outlives the wait.
        let zero = |stream| unsafe { call!(cuMemsetD8Async(address, 0, len, stream)) };
        self.context.run(|| self.enqueue(zero)?.synchronize())?;
        let this = self.this.upgrade().expect("an open device is never dropped");
        // SAFETY: the caller's contract.
        Ok(unsafe { this.borrow(address, bytes, owner) })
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
        Ok(Arc::new(
            self.context.run(|| unsafe { Event::record(self.context, stream, Wait::Sleep) })?,
        ))
    }

    fn pin(&self, region: Region) -> Result<Region, MemoryError> {
        let bytes = region.info().len;
        self.pins.pin(self.context, region).map_err(|error| {
            MemoryError::Device(format!("cannot pin {bytes} bytes of host memory: {error}"))
        })
    }

    /// Queues `work` on a stream, an idle one if there is one. After an error none of it runs.
    /// The context must be current.
    fn enqueue(
        &self,
        work: impl FnOnce(CUstream) -> Result<(), CudaError>,
    ) -> Result<Event, CudaError> {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed) % STREAMS;
        let mut streams = self.streams.iter().cycle().skip(turn).take(STREAMS);
        let stream = *streams.find(|stream| stream.is_idle()).unwrap_or(&self.streams[turn]);
        work(stream.0)
            // SAFETY: the stream is of this context.
            .and_then(|()| unsafe { Event::record(self.context, stream.0, Wait::Sleep) })
            .inspect_err(|_| stream.drain())
    }
}

impl DeviceMemory for Device {
    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn prepare(&self) -> Result<(), MemoryError> {
        let load = || Kernel::load(self, self.tuning).map_err(|error| error.to_string());
        self.kernel.get_or_init(load).as_ref().map(drop).map_err(|cause| {
            let gpu = self.ordinal;
            MemoryError::Device(format!(
                "the copy kernel does not work on GPU {gpu} (KVFERRY_CUDA_KERNEL_BELOW=0 turns it \
                 off): {cause}"
            ))
        })
    }

    fn allocate_buffer(&self, bytes: u64) -> Result<Option<Region>, MemoryError> {
        Ok(Some(self.allocate_zeroed(bytes)?))
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Region, MemoryError> {
        self.pin(Region::allocate(bytes)?)
    }

    fn allocate_pinned_shared(&self, bytes: u64) -> Result<Region, MemoryError> {
        self.pin(Region::allocate_shared(bytes)?)
    }

    unsafe fn copy(&self, copies: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError> {
        // SAFETY: the caller keeps every row valid until the event, which follows the copies.
        let start = |stream| unsafe { self.copier.start(copies, stream) };
        Ok(Arc::new(self.context.run(|| self.enqueue(start))?))
    }

    unsafe fn copy_transfer(
        &self,
        transfer: &Transfer,
        source: &[Region],
        target: &[Region],
    ) -> Result<(), MemoryError> {
        // SAFETY: the transfer is in bounds of regions that are borrowed until it has ended.
        unsafe {
            match self.kernel.get() {
                Some(Ok(Some(kernel))) => {
                    Ok(kernel.copy(self, transfer, Ends { source, target })?)
                }
                _ => self.copy(&DeviceCopy::list(transfer, source, target))?.wait(),
            }
        }
    }

    fn flush_remote_writes(&self) -> Result<(), MemoryError> {
        if !self.needs_rdma_flush {
            return Ok(());
        }
        let target =
            CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: the driver has the function, which takes no pointer.
        Ok(self.context.run(|| unsafe { call!(cuFlushGPUDirectRDMAWrites(target, scope)) })?)
    }

    fn bind_thread(&self) -> Result<(), MemoryError> {
        Ok(self.context.bind_thread()?)
    }

    fn export_dmabuf(&self, address: u64, bytes: u64) -> Option<OwnedFd> {
        if !self.context.gpu.exports_dmabuf() {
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
        self.context.gpu.pci_address().ok()
    }
}
