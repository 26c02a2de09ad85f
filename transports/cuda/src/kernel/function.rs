//! The kernel's code, loaded into a context.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys::CUfunction;

use super::PTX;
use super::launch::Launch;
use crate::CudaError;
use crate::context::{Context, Stream};
use crate::driver::call;

/// As `__launch_bounds__` and `IN_FLIGHT` in `copy.cu`.
const THREADS_PER_BLOCK: u32 = 512;
const WORDS_PER_BLOCK: u32 = 4 * THREADS_PER_BLOCK;

/// Like its context, it is never unloaded.
#[derive(Debug)]
pub(super) struct Function {
    handle: CUfunction,
    most_blocks: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: the driver locks for itself.
unsafe impl Sync for Function {}

impl Function {
    pub fn load(context: &Context, most_blocks: u32) -> Result<Self, CudaError> {
        let (mut module, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both texts end in a NUL, and the other pointers are to locals.
        context.run(|| unsafe {
            call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut handle, module, c"kvferry_copy".as_ptr()))
        })?;
        Ok(Self { handle, most_blocks })
    }

    /// # Safety
    /// The context is current. The launch's tables, and every address that they lead to, are valid
    /// when `stream` runs it.
    pub unsafe fn launch(&self, mut launch: Launch, stream: Stream) -> Result<(), CudaError> {
        let blocks = launch.words.div_ceil(WORDS_PER_BLOCK).min(self.most_blocks);
        let (arguments, none) = (&mut (&raw mut launch).cast(), ptr::null_mut());
        let (kernel, threads) = (self.handle, THREADS_PER_BLOCK);
        // SAFETY: the kernel takes one `Launch`, which the driver copies now.
        unsafe {
            call!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream.0, arguments, none))
        }
    }
}
