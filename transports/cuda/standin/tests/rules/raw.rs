//! Driver calls with nothing in between, so that a test can pass what a binding would not.

use std::ffi::CString;
use std::time::{Duration, Instant};

use kvferry_cuda_standin::{Gpu, install};

pub const INVALID_VALUE: u32 = 1;
pub const INVALID_DEVICE: u32 = 101;
pub const INVALID_CONTEXT: u32 = 201;
pub const INVALID_HANDLE: u32 = 400;
pub const NOT_READY: u32 = 600;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const NOT_PERMITTED: u32 = 800;
pub const NOT_SUPPORTED: u32 = 801;

pub const GRANULE: u64 = 2 << 20;
pub const PORTABLE: u32 = 1;
pub const DEVICE_MAP: u32 = 2;

/// Calls a function whose arguments are all integers or pointers, and gives its `CUresult`.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        $crate::raw::call(stringify!($name), &[$($argument as u64),*])
    };
}

macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(cu!($($call)*), 0) };
}

/// Calls a function whose first argument is where it stores its answer.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut out = 0_u64;
        match cu!($name(&raw mut out $(, $argument)*)) {
            0 => Ok(out),
            error => Err(error),
        }
    }};
}

pub fn symbol(name: &str) -> *mut libc::c_void {
    install();
    let name = CString::new(name).unwrap();
    // SAFETY: both names are C strings.
    let symbol =
        unsafe { libc::dlsym(libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!symbol.is_null(), "the stand-in lacks {name:?}");
    symbol
}

pub fn call(name: &str, arguments: &[u64]) -> u32 {
    type Function = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32;
    // SAFETY: on 64-bit Linux each such argument has a slot of its own, and spare ones are ignored.
    let function: Function = unsafe { std::mem::transmute(symbol(name)) };
    let [a, b, c, d, e, f, g, h, i, j, k] =
        std::array::from_fn(|n| *arguments.get(n).unwrap_or(&0));
    function(a, b, c, d, e, f, g, h, i, j, k)
}

/// Makes its context current.
pub fn enter(gpu: Gpu) -> Gpu {
    ok!(cuInit(0));
    ok!(cuCtxSetCurrent(get!(cuDevicePrimaryCtxRetain(gpu.ordinal)).unwrap()));
    gpu
}

/// Enters a GPU that no other test uses.
pub fn new_gpu() -> Gpu {
    enter(install().add_gpu())
}

pub fn new_stream() -> u64 {
    get!(cuStreamCreateWithPriority(1, -1_i64)).unwrap()
}

pub fn allocate(bytes: u64) -> u64 {
    get!(cuMemAlloc_v2(bytes)).unwrap()
}

pub fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|n| (n % 251) as u8).collect()
}

pub fn write<T>(address: u64, values: &[T]) -> u32 {
    cu!(cuMemcpy(address, values.as_ptr(), size_of_val(values)))
}

pub fn upload<T>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values) as u64);
    assert_eq!(write(address, values), 0);
    address
}

pub fn read(address: u64, len: usize) -> Result<Vec<u8>, u32> {
    let mut bytes = vec![0; len];
    match cu!(cuMemcpy(bytes.as_mut_ptr(), address, len)) {
        0 => Ok(bytes),
        error => Err(error),
    }
}

/// Pins a copy of `bytes`, which is never freed since a test may leave it pinned.
pub fn pinned(bytes: &[u8], flags: u32) -> *mut u8 {
    let host = bytes.to_vec().leak().as_mut_ptr();
    ok!(cuMemHostRegister_v2(host, bytes.len(), flags));
    host
}

pub fn address_range(address: u64) -> (u64, u64) {
    let (mut base, mut bytes) = (0, 0);
    ok!(cuMemGetAddressRange_v2(&raw mut base, &raw mut bytes, address));
    (base, bytes)
}

/// Has a thread take the memory at `address` away from a paused GPU, and then lets that go on.
pub fn take_away_and_resume(gpu: Gpu, address: u64, take: impl FnOnce() -> u32 + Send) -> u32 {
    const MEMORY_TYPE: u32 = 2;
    std::thread::scope(|scope| {
        let taker = scope.spawn(|| {
            enter(gpu);
            take()
        });
        let deadline = Instant::now() + Duration::from_secs(60);
        while get!(cuPointerGetAttribute(MEMORY_TYPE, address)).is_ok() && Instant::now() < deadline
        {
            std::thread::yield_now();
        }
        // Long enough for a call that did not wait to have returned.
        std::thread::sleep(Duration::from_millis(50));
        let has_waited = !taker.is_finished();
        gpu.pause(false);
        assert!(has_waited, "the call did not wait for the streams");
        taker.join().unwrap()
    })
}
