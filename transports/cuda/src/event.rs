//! A point in a CUDA stream.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstream};
use kvferry_engine::memory::{DeviceEvent, MemoryError};
use parking_lot::Mutex;

use crate::CudaError;
use crate::context::Context;
use crate::driver::{call, check};

/// Events are recorded anew rather than destroyed, so that dropping one calls no driver.
#[derive(Debug, Default)]
pub(crate) struct SpareEvents([Mutex<Vec<CUevent>>; 2]);

/// What a thread does while it waits for an event.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    Sleep,
    /// Waking takes longer than a short copy does.
    Spin,
}

#[derive(Debug)]
pub(crate) struct Event {
    context: &'static Context,
    handle: CUevent,
    wait: Wait,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: the event is recorded once, before it is shared.
unsafe impl Sync for Event {}

impl Event {
    /// # Safety
    /// `context` is current, and `stream` is a stream of it, or null for its default stream.
    pub unsafe fn record(
        context: &'static Context,
        stream: CUstream,
        wait: Wait,
    ) -> Result<Self, CudaError> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | match wait {
                Wait::Sleep => CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32,
                Wait::Spin => 0,
            };
        let mut handle =
            context.spare_events.0[wait as usize].lock().pop().unwrap_or(ptr::null_mut());
        if handle.is_null() {
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuEventCreate(&mut handle, flags)) }?;
        }
        let event = Self { context, handle, wait };
        // SAFETY: nothing else has the event, and the caller vouches for the stream.
        unsafe { call!(cuEventRecord(handle, stream)) }?;
        Ok(event)
    }

    /// The event's context must be current.
    pub fn synchronize(&self) -> Result<(), CudaError> {
        // SAFETY: the event is never destroyed.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }
}

impl DeviceEvent for Event {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        // SAFETY: the event is never destroyed.
        let query = || match unsafe { sys::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        };
        Ok(self.context.run(query)?)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        Ok(self.context.run(|| self.synchronize())?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.spare_events.0[self.wait as usize].lock().push(self.handle);
    }
}
