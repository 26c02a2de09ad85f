//! The system calls that `std` lacks. The library is built without Cargo, so it has no `libc`.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, FromRawFd};

use super::*;

unsafe extern "C" {
    fn clock_gettime(clock: i32, time: &mut [u64; 2]) -> i32;
    fn dlopen(name: *const c_char, flags: i32) -> usize;
    fn madvise(address: u64, len: u64, advice: i32) -> i32;
    fn memfd_create(name: *const c_char, flags: u32) -> i32;
    fn mmap(address: u64, len: u64, access: i32, flags: i32, fd: i32, offset: u64) -> u64;
    pub fn munmap(address: u64, len: u64) -> i32;
    fn prctl(option: i32, ...) -> i32;
}

/// A multiple of every size of page that Linux uses.
pub const LARGEST_PAGE_BYTES: u64 = 64 << 10;

fn map(len: u64, access: i32, flags: i32, fd: i32, offset: u64) -> Result<u64, Code> {
    // SAFETY: the kernel picks the address.
    let address = unsafe { mmap(0, len, access, flags, fd, offset) };
    require_or(address != u64::MAX, OUT_OF_MEMORY).map(|()| address)
}

/// Addresses at which the CPU faults.
pub fn map_nothing(len: u64) -> Result<u64, Code> {
    const PRIVATE_ANONYMOUS_NORESERVE: i32 = 0x4022;
    map(len, 0, PRIVATE_ANONYMOUS_NORESERVE, -1, 0)
}

pub fn map_shared(file: &File, offset: u64, len: u64) -> Result<u64, Code> {
    const READ_WRITE: i32 = 3;
    const SHARED: i32 = 1;
    map(len, READ_WRITE, SHARED, file.as_raw_fd(), offset)
}

/// Gives the pages of a shared mapping back, so that they read as zeroes. Says whether it could.
///
/// # Safety
/// The caller may write these bytes.
pub unsafe fn discard(address: u64, len: u64) -> bool {
    const REMOVE: i32 = 9;
    // SAFETY: the caller's contract, and no page is partly inside the range.
    (address | len).is_multiple_of(LARGEST_PAGE_BYTES)
        && unsafe { madvise(address, len, REMOVE) } == 0
}

pub fn memory_file(name: &CStr) -> Result<File, Code> {
    const CLOSE_ON_EXEC: u32 = 1;
    // SAFETY: the name is a C string.
    let fd = unsafe { memfd_create(name.as_ptr(), CLOSE_ON_EXEC) };
    require_or(fd >= 0, OUT_OF_MEMORY)?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub fn load_library(name: &CStr) -> bool {
    const RTLD_NOW: i32 = 2;
    // SAFETY: the name is a C string.
    unsafe { dlopen(name.as_ptr(), RTLD_NOW) != 0 }
}

/// Asks the kernel, since this library's `std` does not know the threads of the program's.
pub fn thread_is_named(wanted: &CStr) -> bool {
    const GET_NAME: i32 = 16;
    let mut name = [0_u8; 16];
    // SAFETY: a name has at most 16 bytes, with its terminator.
    unsafe { prctl(GET_NAME, name.as_mut_ptr()) };
    CStr::from_bytes_until_nul(&name) == Ok(wanted)
}

pub fn thread_cpu_nanos() -> u64 {
    const THREAD_CPU_TIME: i32 = 3;
    let mut time = [0; 2];
    // SAFETY: that is a `timespec`.
    unsafe { clock_gettime(THREAD_CPU_TIME, &mut time) };
    time[0] * 1_000_000_000 + time[1]
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
