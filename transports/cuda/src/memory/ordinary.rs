//! Device memory as `cudaMalloc` gives it.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::CudaError;
use crate::context::Context;
use crate::driver::call;

#[derive(Debug)]
pub(crate) struct Allocation {
    context: &'static Context,
    pub address: u64,
}

impl Allocation {
    pub fn new(context: &'static Context, bytes: u64) -> Result<Self, CudaError> {
        // The driver refuses to allocate nothing.
        let (mut address, len) = (0, bytes.max(1) as usize);
        // SAFETY: the pointer is to a local.
        let mut allocate = || context.run(|| unsafe { call!(cuMemAlloc_v2(&mut address, len)) });
        allocate().or_else(|_| {
            // Memory that was dropped may not have been freed yet.
            context.janitor.catch_up();
            allocate()
        })?;
        Ok(Self { context, address })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: every region over it is gone.
        self.context.later(move || unsafe { call!(cuMemFree_v2(address)) });
    }
}

/// The addresses of the allocation, or the mapping, that `address` is in. Its context must be
/// current.
pub(crate) fn allocation_at(address: u64) -> Result<Range<u64>, CudaError> {
    let (mut base, mut bytes) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { call!(cuMemGetAddressRange_v2(&mut base, &mut bytes, address)) }?;
    Ok(base..base + bytes as u64)
}
