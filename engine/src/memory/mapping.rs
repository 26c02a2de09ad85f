//! Host memory that kvferry allocates.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Linux 6.1 has it; `libc` names it only for some targets.
const MADV_COLLAPSE: libc::c_int = 25;

/// Zeroed pages, unmapped on drop.
#[derive(Debug)]
pub(super) struct Mapping {
    pub address: u64,
    len: usize,
}

impl Mapping {
    /// Maps `file`, or private memory if there is none.
    pub fn new(len: u64, file: Option<&File>) -> io::Result<Self> {
        match file {
            Some(file) => Self::map(len, libc::MAP_SHARED, Some(file)),
            None => Self::map(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, None),
        }
    }

    /// Private memory that may be larger than the machine's.
    pub fn sparse(len: u64) -> io::Result<Self> {
        Self::map(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, None)
    }

    fn map(len: u64, flags: libc::c_int, file: Option<&File>) -> io::Result<Self> {
        let len = usize::try_from(len.max(1)).map_err(io::Error::other)?;
        let fd = file.map_or(-1, File::as_raw_fd);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the address is only a hint, so no existing mapping is replaced.
        let start = unsafe { libc::mmap(huge_page_boundary(len), len, access, flags, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: advice on the range just mapped. Where it is refused, pages are merely smaller.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        let mapping = Self { address: start.expose_provenance() as u64, len };
        // A larger one may be meant as sparse address space.
        if file.is_some() && len as u64 <= physical_bytes() / 2 {
            mapping.populate_with_huge_pages();
        }
        Ok(mapping)
    }

    /// Most systems give a file in memory huge pages only when told to, one by one. Peers copy from
    /// those half as fast again.
    fn populate_with_huge_pages(&self) {
        for index in 0..self.len / HUGE_PAGE_BYTES {
            let address = self.address as usize + index * HUGE_PAGE_BYTES;
            let page = std::ptr::with_exposed_provenance_mut::<u8>(address);
            // SAFETY: the page lies in the new mapping, which is all zeros and stays so.
            let result = unsafe {
                page.write_volatile(0);
                libc::madvise(page.cast(), HUGE_PAGE_BYTES, MADV_COLLAPSE)
            };
            if result != 0 && io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN) {
                return;
            }
        }
    }
}

/// An aligned address at which `len` bytes were free just now, or null.
fn huge_page_boundary(len: usize) -> *mut libc::c_void {
    let (len, flags) =
        (len.saturating_add(HUGE_PAGE_BYTES), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel picks the address, and only that mapping is unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        if start == libc::MAP_FAILED || libc::munmap(start, len) != 0 {
            return std::ptr::null_mut();
        }
        start.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES))
    }
}

fn physical_bytes() -> u64 {
    // SAFETY: `sysconf` takes an integer.
    let get = |name| u64::try_from(unsafe { libc::sysconf(name) }).unwrap_or(0);
    get(libc::_SC_PHYS_PAGES).saturating_mul(get(libc::_SC_PAGESIZE))
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: this is the range that `new` mapped, and every region over it is gone.
        unsafe { libc::munmap(start, self.len) };
    }
}

/// A file in memory, sealed so that a peer's mapping of it can never fault past its end.
pub(super) fn sealed_file(len: u64) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"kvferry".as_ptr(), flags) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new and has no other owner.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len.max(1))?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: `F_ADD_SEALS` takes an integer.
    if unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, seals) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}
