//! UCX's log, which would otherwise go to the host's standard output.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use kvferry_ucx_sys::{UCS_LOG_LEVEL_ERROR, UCS_LOG_LEVEL_WARN, ucs_log_level_t};
use libloading::os::unix::Library;

/// As an argument, a `va_list` is a pointer on x86-64 and on AArch64 alike.
type VaList = *mut c_void;

/// `ucs_log_func_t`.
type Handler = unsafe extern "C" fn(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: ucs_log_level_t,
    component: *const c_void,
    format: *const c_char,
    arguments: VaList,
) -> c_uint;

/// `UCS_LOG_FUNC_RC_STOP`: no other handler sees the message.
const HANDLED: c_uint = 0;

unsafe extern "C" {
    fn vsnprintf(into: *mut c_char, size: usize, format: *const c_char, arguments: VaList)
    -> c_int;
}

thread_local! {
    static LAST_ERROR: Cell<Option<String>> = const { Cell::new(None) };
}

/// Sends UCX's log to `tracing`, unless the user has set it up.
pub(super) fn capture(library: &Library) {
    let is_set = |variable: &&str| std::env::var_os(variable).is_some();
    if ["UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO"].iter().any(is_set) {
        return;
    }
    // SAFETY: this is its signature in `ucs/debug/log_def.h`, and the handler is static.
    unsafe {
        if let Ok(push) = library.get::<unsafe extern "C" fn(Handler)>(b"ucs_log_push_handler\0") {
            push(handle);
        }
    }
}

/// The error that UCX logged on this thread, which says more than the status that it returns.
pub(super) fn take_last_error() -> Option<String> {
    LAST_ERROR.take()
}

unsafe extern "C" fn handle(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: VaList,
) -> c_uint {
    let mut buffer = [0_u8; 1024];
    // SAFETY: UCX passes a format with its arguments, and the buffer has the size that is stated.
    unsafe { vsnprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, arguments) };
    let message = CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy();
    match level {
        // The engine logs it once, as the cause of a fallback.
        ..=UCS_LOG_LEVEL_ERROR => {
            tracing::debug!("UCX: {message}");
            let _ = LAST_ERROR.try_with(|last| last.set(Some(message.into_owned())));
        }
        UCS_LOG_LEVEL_WARN => tracing::warn!("UCX: {message}"),
        _ => tracing::debug!("UCX: {message}"),
    }
    HANDLED
}
