//! A device's primary context, and streams in it.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{
    self, CUcontext, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode,
};

use crate::CudaError;
use crate::driver::{Gpu, call};
use crate::event::SpareEvents;
use crate::janitor::Janitor;

/// The context that the CUDA runtime, and so PyTorch, uses. It is retained for the life of the
/// process, since the last release would free all of the device's memory.
#[derive(Debug)]
pub(crate) struct Context {
    handle: CUcontext,
    pub gpu: Gpu,
    pub spare_events: SpareEvents,
    pub janitor: Janitor,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver locks for itself.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(gpu: Gpu) -> Result<&'static Self, CudaError> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, gpu.handle)) }?;
        let (spare_events, janitor) = (SpareEvents::default(), Janitor::start()?);
        Ok(Box::leak(Box::new(Self { handle, gpu, spare_events, janitor })))
    }

    /// Runs `work` with this context current, and in the mode in which its calls cannot break a
    /// graph that the host is capturing. Then it restores both: on a host's thread, the current
    /// context is PyTorch's current device.
    pub fn run<T, E: From<CudaError>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, each pointer is to a local, and the last two calls undo
        // the first two. The exchange fails only for an unknown mode.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.handle))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        let result = work();
        // SAFETY: as above.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
        result
    }

    /// Has the janitor run `chore` in this context, after all earlier ones. Only a dead context
    /// refuses to free something, and it has freed everything, so an error is dropped.
    pub fn later(&'static self, chore: impl FnOnce() -> Result<(), CudaError> + Send + 'static) {
        self.janitor.queue(move || drop(self.run(chore)));
    }

    /// Leaves the context current on this thread.
    pub fn bind_thread(&self) -> Result<(), CudaError> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.handle)) }
    }

    /// A stream that neither waits for the default stream nor holds it up, and whose kernels get
    /// the next free multiprocessors.
    pub fn new_stream(&self) -> Result<Stream, CudaError> {
        let (mut stream, mut highest) = (ptr::null_mut(), 0);
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals.
        self.run(|| unsafe {
            call!(cuCtxGetStreamPriorityRange(&mut 0, &mut highest))?;
            call!(cuStreamCreateWithPriority(&mut stream, flags, highest))
        })?;
        Ok(Stream(stream))
    }
}

/// One of kvferry's own streams. Like its context, it is never destroyed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream(pub CUstream);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: the driver locks for itself.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn is_idle(self) -> bool {
        // SAFETY: the stream exists.
        unsafe { sys::cuStreamQuery(self.0) == CUresult::CUDA_SUCCESS }
    }

    /// Waits until nothing runs on it. An error means that the context has died, and its work too.
    pub fn drain(self) {
        // SAFETY: the stream exists.
        unsafe { sys::cuStreamSynchronize(self.0) };
    }
}
