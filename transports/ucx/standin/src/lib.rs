//! A stand-in for libucp that records how it is called, for a machine with no GPU.
//!
//! It claims `cuda_ipc`, and copies between workers of one process through the `libcuda` that is
//! loaded. A get ends at a later `ucp_worker_progress`, or much later if a test holds it. As in UCX,
//! nothing stops it. Each copy of the file has its own state.
//!
//! The functions take what `ucp.h` says, and trust it as UCX does.
#![allow(unsafe_code)]

mod cuda;
mod memory;
mod worker;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, MutexGuard};

use kvferry_ucx_sys::*;

struct State {
    record: BTreeSet<String>,
    /// What a get says of its protocol.
    protocol: String,
    holding: bool,
    gets: u64,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        record: BTreeSet::new(),
        protocol: String::new(),
        holding: false,
        gets: 0,
    });
    STATE.lock().expect("a panic here ends the process")
}

/// Notes a call, and whether its thread had a CUDA context.
fn record(call: &str) {
    let context = if cuda::has_context() { "with" } else { "without" };
    state().record.insert(format!("{call} {context} a context"));
}

/// # Safety
/// `pointer` is a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's contract.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// Sets what gets say of their protocol, and whether they stay under way.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_script(protocol: *const c_char, holding: bool) {
    let mut state = state();
    // SAFETY: the test passes a C string.
    (state.protocol, state.holding) = (unsafe { text(protocol) }, holding);
}

#[unsafe(no_mangle)]
extern "C" fn standin_gets() -> u64 {
    state().gets
}

/// Takes the distinct calls since the last time, one a line. The string is never freed.
#[unsafe(no_mangle)]
extern "C" fn standin_take_record() -> *const c_char {
    let lines: Vec<_> = std::mem::take(&mut state().record).into_iter().collect();
    CString::new(lines.join("\n")).unwrap_or_default().into_raw()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: &mut u32, minor: &mut u32, release: &mut u32) {
    (*major, *minor, *release) = (UCP_API_MAJOR, UCP_API_MINOR, 0);
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(_: ucs_status_t) -> *const c_char {
    c"the stand-in refused".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(_prefix: usize, _file: usize, config: &mut usize) -> ucs_status_t {
    *config = 1;
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_modify(_: usize, key: *const c_char, to: *const c_char) -> i8 {
    // SAFETY: both are C strings.
    state().record.insert(unsafe { format!("set {}={}", text(key), text(to)) });
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_: usize) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: u32,
    _minor: u32,
    _: &ucp_params_t,
    _config: usize,
    context: &mut usize,
) -> ucs_status_t {
    record("init");
    *context = 1;
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(_: usize) {
    record("cleanup");
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(_: usize, stream: *mut libc::FILE) {
    let resources = c"\
#      resource 0  :  md 0  dev 0  flags -- tcp/lo
#      resource 1  :  md 1  dev 1  flags -- cuda_copy/cuda
#      resource 2  :  md 2  dev 1  flags -- cuda_ipc/cuda
";
    // SAFETY: the stream is open.
    unsafe { libc::fputs(resources.as_ptr(), stream) };
}
