//! Results, and their names.

use std::ffi::c_char;

use super::calls::before_init;

/// A `CUresult`.
pub type Code = u32;
pub type Outcome = Result<(), Code>;

macro_rules! errors {
    ($($name:ident = $code:literal, $words:literal;)*) => {
        $(#[allow(dead_code, reason = "some only come from a test")] pub const $name: Code = $code;)*

        /// Each code's name and description, as C strings.
        const ERRORS: &[(Code, [&str; 2])] =
            &[$(($code, [concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($words, "\0")])),*];
    };
}

errors! {
    INVALID_VALUE = 1, "invalid argument";
    OUT_OF_MEMORY = 2, "out of memory";
    NOT_INITIALIZED = 3, "not initialised";
    NO_DEVICE = 100, "no device";
    INVALID_DEVICE = 101, "invalid device";
    INVALID_IMAGE = 200, "invalid kernel image";
    INVALID_CONTEXT = 201, "invalid context";
    MAP_FAILED = 205, "mapping failed";
    PEER_ACCESS_UNSUPPORTED = 217, "no peer access between these devices";
    INVALID_PTX = 218, "the PTX does not compile";
    JIT_COMPILER_NOT_FOUND = 221, "no PTX compiler";
    UNSUPPORTED_PTX_VERSION = 222, "the PTX is newer than the driver";
    CONTAINED = 226, "failed access to a peer";
    INVALID_HANDLE = 400, "invalid handle";
    ILLEGAL_STATE = 401, "illegal state";
    NOT_FOUND = 500, "not found";
    NOT_READY = 600, "not ready";
    ILLEGAL_ADDRESS = 700, "illegal memory access";
    PEER_ACCESS_ALREADY_ENABLED = 704, "peer access is already enabled";
    HOST_MEMORY_ALREADY_REGISTERED = 712, "already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, "not registered";
    MISALIGNED_ADDRESS = 716, "misaligned address";
    NOT_PERMITTED = 800, "not permitted";
    NOT_SUPPORTED = 801, "not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, "not permitted during a capture";
    STREAM_CAPTURE_INVALIDATED = 901, "the capture is broken";
    CAPTURED_EVENT = 907, "the event was recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, "another thread began the capture";
}

pub fn require(condition: bool) -> Outcome {
    require_or(condition, INVALID_VALUE)
}

pub fn require_or(condition: bool, error: Code) -> Outcome {
    if condition { Ok(()) } else { Err(error) }
}

fn describe(error: Code, which: usize, out: &mut *const c_char) -> Outcome {
    let known = ERRORS.iter().find(|known| known.0 == error);
    *out = known.map_or(std::ptr::null(), |known| known.1[which].as_ptr().cast());
    require(known.is_some())
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: Code, out: &mut *const c_char) -> Code {
    before_init("cuGetErrorName", || describe(error, 0, out))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: Code, out: &mut *const c_char) -> Code {
    before_init("cuGetErrorString", || describe(error, 1, out))
}
