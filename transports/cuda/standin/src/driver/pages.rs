//! The bytes of device memory, in files without names that last while any process maps them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use super::*;

const FILE_NAME: &std::ffi::CStr = c"kvferry-standin-gpu";
const HEADER_BYTES: u64 = os::LARGEST_PAGE_BYTES;

/// What every process can know of an allocation. It lies before the bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    /// Tells it from every other allocation. Freeing legacy memory makes it zero in the file.
    pub id: u64,
    pub len: u64,
    /// The GPU's number.
    pub gpu: u32,
    /// The kinds of handle that were requested for virtual memory, and its `allocFlags`.
    pub handle_types: u32,
    pub flags: [u8; 8],
}

/// Where another process finds an allocation.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pid: u32,
    fd: i32,
    offset: u64,
    pub id: u64,
}

enum Origin {
    /// A part of the file that holds all of this process's legacy memory.
    Legacy {
        fd: i32,
        offset: u64,
    },
    Virtual(File),
    Imported,
}

/// An allocation, mapped where only the stand-in knows.
pub struct Pages {
    pub header: Header,
    start: u64,
    origin: Origin,
    decoy: OnceLock<Box<Pages>>,
}

fn file_bytes(len: u64) -> u64 {
    HEADER_BYTES + len.next_multiple_of(HEADER_BYTES)
}

impl Pages {
    /// One file serves them all, since a descriptor each would soon reach the process's limit.
    pub fn legacy(gpu: u32, len: u64) -> Result<Self, Code> {
        static FILE: Mutex<Option<(File, u64)>> = Mutex::new(None);
        require_or(len <= MEMORY_BYTES, OUT_OF_MEMORY)?;
        let mut file = FILE.lock().unwrap();
        let (file, end) = match &mut *file {
            Some(file) => file,
            none => none.insert((os::memory_file(FILE_NAME)?, 0)),
        };
        let offset = std::mem::replace(end, *end + file_bytes(len));
        let header = Header { len, gpu, ..Header::default() };
        let origin = Origin::Legacy { fd: file.as_raw_fd(), offset };
        Self::create(file, offset, header, origin)
    }

    pub fn for_handle(header: Header) -> Result<Self, Code> {
        let file = os::memory_file(FILE_NAME)?;
        let origin = Origin::Virtual(file.try_clone().or(Err(OUT_OF_MEMORY))?);
        Self::create(&file, 0, header, origin)
    }

    fn create(file: &File, offset: u64, header: Header, origin: Origin) -> Result<Self, Code> {
        let header = Header { id: os::random() | 1, ..header };
        file.set_len(offset + file_bytes(header.len)).or(Err(OUT_OF_MEMORY))?;
        let pages = Self::map(file, offset, header, origin)?;
        // SAFETY: both are inside the mapping, which nothing else knows yet.
        unsafe {
            (pages.start as *mut Header).write(header);
            // The driver does not clear memory.
            (pages.bytes() as *mut u8).write_bytes(0xEE, header.len.min(PAGE_BYTES) as usize);
        }
        Ok(pages)
    }

    fn map(file: &File, offset: u64, header: Header, origin: Origin) -> Result<Self, Code> {
        let start = os::map_shared(file, offset, file_bytes(header.len))?;
        Ok(Self { header, start, origin, decoy: OnceLock::new() })
    }

    /// Fails if its exporter has freed it or ended.
    pub fn import(location: Location) -> Option<Self> {
        let path = format!("/proc/{}/fd/{}", location.pid, location.fd);
        Self::open(&path, location.offset).filter(|pages| pages.header.id == location.id)
    }

    pub fn import_descriptor(fd: i32) -> Option<Self> {
        Self::open(&format!("/proc/self/fd/{fd}"), 0)
    }

    fn open(path: &str, offset: u64) -> Option<Self> {
        // A handle may be garbage, and must not make this open anything else.
        let target = std::fs::read_link(path).ok()?;
        target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(FILE_NAME.to_str().ok()?)?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        let mut header = [0; size_of::<Header>()];
        file.read_exact_at(&mut header, offset).ok()?;
        // SAFETY: any bytes are a header.
        let header: Header = unsafe { std::mem::transmute(header) };
        let room = file.metadata().ok()?.len() - offset;
        (header.id != 0 && header.len < room && file_bytes(header.len) <= room).then_some(())?;
        Self::map(&file, offset, header, Origin::Imported).ok()
    }

    /// Only the process that made an allocation can export it.
    pub fn location(&self) -> Result<Location, Code> {
        let (fd, offset) = match &self.origin {
            Origin::Legacy { fd, offset } => (*fd, *offset),
            Origin::Virtual(file) => (file.as_raw_fd(), 0),
            Origin::Imported => return Err(INVALID_VALUE),
        };
        Ok(Location { pid: std::process::id(), fd, offset, id: self.header.id })
    }

    pub fn descriptor(&self) -> Result<File, Code> {
        let Origin::Virtual(file) = &self.origin else { return Err(INVALID_VALUE) };
        file.try_clone().or(Err(OUT_OF_MEMORY))
    }

    /// Where the CPU finds the first byte.
    pub fn bytes(&self) -> u64 {
        self.start + HEADER_BYTES
    }

    /// Other memory of the same size.
    pub fn decoy(&self) -> &Self {
        self.decoy.get_or_init(|| Box::new(Self::for_handle(self.header).unwrap()))
    }

    pub fn is_imported(&self) -> bool {
        matches!(self.origin, Origin::Imported)
    }

    pub fn is_freed(&self) -> bool {
        self.shared_id().load(Ordering::SeqCst) != self.header.id
    }

    fn shared_id(&self) -> &AtomicU64 {
        // SAFETY: the mapping starts with the header's id, and lasts as long as `self`.
        unsafe { AtomicU64::from_ptr(self.start as *mut u64) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let len = file_bytes(self.header.len);
        if matches!(self.origin, Origin::Legacy { .. }) {
            // First, so that an importer which has read a discarded page is sure to learn of it.
            self.shared_id().store(0, Ordering::SeqCst);
            // SAFETY: the mapping is this one's own.
            unsafe { os::discard(self.start, len) };
        }
        // SAFETY: nothing translates to it any more.
        unsafe { os::munmap(self.start, len) };
    }
}
