//! A point in a CUDA stream.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstream};
use kvferry_engine::memory::{DeviceEvent, MemoryError};

use crate::CudaError;
use crate::context::Context;
use crate::driver::{call, check};

#[derive(Debug)]
pub(crate) struct Event {
    context: Context,
    handle: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: the event is recorded once, before it is shared.
unsafe impl Sync for Event {}

impl Event {
    /// # Safety
    /// `stream` is a stream of `context`, or null for its default stream.
    pub unsafe fn record(context: Context, stream: CUstream) -> Result<Self, CudaError> {
        // Without the first flag, a thread that waits would spin.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        context.run(|| {
            let mut handle = ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuEventCreate(&mut handle, flags)) }?;
            let event = Self { context, handle };
            // SAFETY: the event is new, and the caller vouches for the stream.
            unsafe { call!(cuEventRecord(handle, stream)) }?;
            Ok(event)
        })
    }

    pub fn synchronize(&self) -> Result<(), CudaError> {
        // SAFETY: the event exists until `drop`.
        self.context.run(|| unsafe { call!(cuEventSynchronize(self.handle)) })
    }
}

impl DeviceEvent for Event {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        // SAFETY: the event exists until `drop`.
        let query = || match unsafe { sys::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        };
        Ok(self.context.run(query)?)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        Ok(self.synchronize()?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use. The call does not wait for an unfinished event,
        // and fails only in a dead context, where nothing is left to free.
        let _ = self.context.run(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}
