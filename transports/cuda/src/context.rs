//! A device's primary context, and streams in it.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{self, CUcontext, CUresult, CUstream, CUstream_flags};

use crate::CudaError;
use crate::driver::{Gpu, call};

/// The context that the CUDA runtime, and so PyTorch, uses. It is retained for the life of the
/// process, since the last release would free all of the device's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context(CUcontext);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver locks for itself.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(gpu: Gpu) -> Result<Self, CudaError> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, gpu.handle)) }?;
        Ok(Self(context))
    }

    /// Runs `work` with this context current, then restores the thread's own: on a host's thread,
    /// the current context is PyTorch's current device.
    pub fn run<T>(self, work: impl FnOnce() -> Result<T, CudaError>) -> Result<T, CudaError> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.0)) }?;
        let result = work();
        // SAFETY: this pops what was pushed above, into a temporary.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        result
    }

    /// Leaves the context current on this thread.
    pub fn bind_thread(self) -> Result<(), CudaError> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.0)) }
    }

    /// A stream that neither waits for the default stream nor holds it up.
    pub fn new_stream(self) -> Result<Stream, CudaError> {
        let mut stream = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        self.run(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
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
