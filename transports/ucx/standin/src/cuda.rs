//! The few driver calls that UCX would make on its caller's thread.

use std::ffi::{CStr, c_void};

/// # Safety
/// `F` is the function's type in `cuda.h`.
unsafe fn driver<F: Copy>(name: &CStr) -> F {
    // SAFETY: only a library that is already loaded is opened, and the type is the caller's word.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        assert!(!library.is_null(), "no CUDA driver is loaded");
        let function = libc::dlsym(library, name.as_ptr());
        assert!(!function.is_null(), "the driver lacks {name:?}");
        std::mem::transmute_copy::<*mut c_void, F>(&function)
    }
}

pub fn has_context() -> bool {
    let mut context = 0;
    // SAFETY: as in `cuda.h`.
    let current = unsafe { driver::<extern "C" fn(&mut usize) -> u32>(c"cuCtxGetCurrent") };
    current(&mut context) == 0 && context != 0
}

pub fn is_device_address(address: u64) -> bool {
    const ATTRIBUTE_MEMORY_TYPE: u32 = 2;
    const MEMORY_TYPE_DEVICE: u32 = 2;
    let mut kind = 0;
    // SAFETY: as in `cuda.h`.
    let get =
        unsafe { driver::<extern "C" fn(&mut u32, u32, u64) -> u32>(c"cuPointerGetAttribute") };
    get(&mut kind, ATTRIBUTE_MEMORY_TYPE, address) == 0 && kind == MEMORY_TYPE_DEVICE
}

pub fn allocate(bytes: u64) -> Option<u64> {
    let mut address = 0;
    // SAFETY: as in `cuda.h`.
    let allocate = unsafe { driver::<extern "C" fn(&mut u64, u64) -> u32>(c"cuMemAlloc_v2") };
    (allocate(&mut address, bytes) == 0).then_some(address)
}

pub fn free(address: u64) {
    // SAFETY: as in `cuda.h`.
    let free = unsafe { driver::<extern "C" fn(u64) -> u32>(c"cuMemFree_v2") };
    assert_eq!(free(address), 0);
}

pub fn copy(target: u64, source: u64, bytes: u64) -> bool {
    // SAFETY: as in `cuda.h`.
    let copy = unsafe { driver::<extern "C" fn(u64, u64, u64) -> u32>(c"cuMemcpy") };
    copy(target, source, bytes) == 0
}
