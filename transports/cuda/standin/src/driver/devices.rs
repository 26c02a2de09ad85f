//! Initialisation, devices, contexts and the names of errors.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

static INITIALISED: AtomicBool = AtomicBool::new(false);

const NO_DEVICE: Code = 100;

const ERRORS: [(Code, &CStr, &CStr); 10] = [
    (INVALID_VALUE, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"),
    (OUT_OF_MEMORY, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"),
    (NOT_INITIALIZED, c"CUDA_ERROR_NOT_INITIALIZED", c"not initialised"),
    (NO_DEVICE, c"CUDA_ERROR_NO_DEVICE", c"no device"),
    (INVALID_DEVICE, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device"),
    (INVALID_CONTEXT, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid context"),
    (INVALID_HANDLE, c"CUDA_ERROR_INVALID_HANDLE", c"invalid handle"),
    (NOT_READY, c"CUDA_ERROR_NOT_READY", c"not ready"),
    (ILLEGAL_ADDRESS, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"illegal memory access"),
    (NOT_SUPPORTED, c"CUDA_ERROR_NOT_SUPPORTED", c"not supported"),
];

/// Stores `value`, which describes `device`.
fn answer<T>(device: i32, out: &mut T, value: T) -> Code {
    code(|| {
        if !INITIALISED.load(Ordering::Acquire) {
            return Err(NOT_INITIALIZED);
        }
        Gpu::get(device as usize)?;
        *out = value;
        Ok(())
    })
}

fn answer_text(device: i32, out: *mut u8, len: i32, text: &str) -> Code {
    let text = [&text.as_bytes()[..text.len().min(len as usize - 1)], &[0]].concat();
    // SAFETY: the caller's buffer has `len` bytes.
    unsafe { out.copy_from(text.as_ptr(), text.len()) };
    answer(device, &mut (), ())
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|devices| devices.is_empty()) {
        return NO_DEVICE;
    }
    INITIALISED.store(true, Ordering::Release);
    code(|| require(flags == 0))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: &mut i32) -> Code {
    *out = version();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: Code, out: &mut *const c_char) -> Code {
    let known = ERRORS.iter().find(|known| known.0 == error);
    *out = known.map_or(std::ptr::null(), |known| known.1.as_ptr());
    code(|| require(known.is_some()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: Code, out: &mut *const c_char) -> Code {
    let known = ERRORS.iter().find(|known| known.0 == error);
    *out = known.map_or(std::ptr::null(), |known| known.2.as_ptr());
    code(|| require(known.is_some()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: &mut i32) -> Code {
    let count = GPUS.lock().unwrap().len();
    answer(0, out, count as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: &mut i32, ordinal: i32) -> Code {
    answer(ordinal, out, ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(out: *mut u8, len: i32, device: i32) -> Code {
    answer_text(device, out, len, "Stand-in GPU")
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(out: *mut u8, len: i32, device: i32) -> Code {
    answer_text(device, out, len, &format!("0000:{:02X}:00.0", 0x3B + device))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: &mut u64, device: i32) -> Code {
    answer(device, out, MEMORY_BYTES)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: &mut i32, attribute: u32, device: i32) -> Code {
    const MAX_PITCH: u32 = 11;
    const DMA_BUF_SUPPORTED: u32 = 124;
    match attribute {
        MAX_PITCH => answer(device, out, MAX_PITCH_BYTES as i32),
        DMA_BUF_SUPPORTED if version() >= 11_070 => answer(device, out, 1),
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: &mut usize, device: i32) -> Code {
    answer(device, out, device as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: &mut usize) -> Code {
    answer(0, out, current_context())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Code {
    CONTEXTS.with_borrow_mut(Vec::pop);
    if context == 0 { 0 } else { cuCtxPushCurrent_v2(context) }
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> Code {
    code(|| {
        Gpu::get(context.wrapping_sub(1)).or(Err(INVALID_CONTEXT))?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: &mut usize) -> Code {
    code(|| {
        *out = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
        Ok(())
    })
}
