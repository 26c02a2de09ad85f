//! Host memory that the device reaches, and the addresses by which its kernels do.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use kvferry_engine::memory::Region;
use parking_lot::RwLock;

use crate::CudaError;
use crate::context::Context;
use crate::driver::call;

/// One device's pinned ranges, by their address on the host.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pins(Arc<RwLock<BTreeMap<u64, Pinned>>>);

#[derive(Debug)]
struct Pinned {
    len: u64,
    device_address: u64,
}

impl Pins {
    /// `region`, pinned until the last clone of the result is dropped.
    pub fn pin(&self, context: &'static Context, region: Region) -> Result<Region, CudaError> {
        let (start, len) = (host_pointer(&region), region.info().len.max(1));
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        context.run(|| {
            // SAFETY: the range is mapped, and stays so until `Pin` has unregistered it.
            unsafe { call!(cuMemHostRegister_v2(start, len as usize, flags)) }?;
            let pin = Pin { context, pins: self.clone(), region: region.clone() };
            let mut device_address = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuMemHostGetDevicePointer_v2(&mut device_address, start, 0)) }?;
            self.0.write().insert(region.address(), Pinned { len, device_address });
            Ok(region.guarded(pin))
        })
    }

    /// Where a kernel finds a host region, if all of it is pinned.
    pub fn device_address(&self, region: &Region) -> Option<u64> {
        let pins = self.0.read();
        let (start, pinned) = pins.range(..=region.address()).next_back()?;
        let offset = region.address() - start;
        (region.info().len <= pinned.len.checked_sub(offset)?)
            .then(|| pinned.device_address + offset)
    }
}

struct Pin {
    context: &'static Context,
    pins: Pins,
    region: Region,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let region = self.region.clone();
        self.pins.0.write().remove(&region.address());
        // SAFETY: this is the address that was registered, and no copy uses it any more.
        self.context.later(move || unsafe { call!(cuMemHostUnregister(host_pointer(&region))) });
    }
}

fn host_pointer(region: &Region) -> *mut c_void {
    ptr::with_exposed_provenance_mut(region.address() as usize)
}
