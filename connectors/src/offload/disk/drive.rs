//! The system calls on a store's folder. They are plain reads and writes, which any container allows.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{Advice, MmapMut};
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, preadv, pwritev, retry_on_intr};
use serde::{Deserialize, Serialize};

use super::format::{Flaw, PAGE_BYTES, SegmentId, pages};

/// Whose a network file system makes the files that root writes.
const NOBODY: u32 = 65534;

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// A shorter buffer is not worth clearing a huge page for.
const LONG_BUFFER_BYTES: usize = 256 << 10;

/// What a [`Script`] is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read so many bytes.
    Read(usize),
    /// Write so many bytes.
    Write(usize),
}

type Scripted =
    dyn Fn(Access, &mut dyn FnMut(usize) -> io::Result<()>) -> io::Result<()> + Send + Sync;

/// Is given each read and write, and a function that does as many bytes of it as it is told.
#[derive(Clone)]
pub struct Script(pub Arc<Scripted>);

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Script")
    }
}

/// What went wrong with a file, as metrics label it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(in crate::offload) enum Reason {
    Damaged,
    Missing,
    Full,
    ReadOnly,
    Slow,
    Io,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Damaged => "damaged",
            Self::Missing => "missing",
            Self::Full => "full",
            Self::ReadOnly => "read_only",
            Self::Slow => "slow",
            Self::Io => "io",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::offload) struct Fault {
    pub reason: Reason,
    pub cause: String,
}

impl Fault {
    pub fn new(reason: Reason, cause: impl ToString) -> Self {
        Self { reason, cause: cause.to_string() }
    }

    /// One that has no reason of its own.
    pub fn other(cause: impl ToString) -> Self {
        Self::new(Reason::Io, cause)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::UnexpectedEof => return Self::new(Reason::Damaged, "it is cut short"),
            ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => Reason::Missing,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Reason::Full,
            ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => Reason::ReadOnly,
            _ => Reason::Io,
        };
        Self::new(reason, error)
    }
}

impl From<Flaw> for Fault {
    fn from(flaw: Flaw) -> Self {
        Self::new(Reason::Damaged, flaw)
    }
}

/// Memory that direct I/O accepts.
#[derive(Default)]
pub(super) struct Buffer {
    short: Vec<u8>,
    /// On huge pages, since the kernel and the drive pay for each piece of physical memory.
    long: Option<MmapMut>,
}

impl Buffer {
    /// What it holds is left from its last use.
    pub fn first(&mut self, bytes: u64) -> &mut [u8] {
        let (bytes, page) = (bytes as usize, PAGE_BYTES as usize);
        let room = bytes.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES;
        let fits = |long: &MmapMut| long.len() >= room;
        if bytes >= LONG_BUFFER_BYTES && !self.long.as_ref().is_some_and(fits) {
            self.long =
                MmapMut::map_anon(room).ok().inspect(|it| drop(it.advise(Advice::HugePage)));
        }
        let (memory, alignment) = match self.long.as_mut().filter(|long| fits(long)) {
            Some(long) => (&mut long[..], HUGE_PAGE_BYTES),
            None => {
                self.short.resize(self.short.len().max(bytes + page), 0);
                (&mut self.short[..], page)
            }
        };
        let start = memory.as_ptr().addr().wrapping_neg() % alignment;
        &mut memory[start..start + bytes]
    }
}

pub(super) struct Drive {
    pub path: PathBuf,
    script: Option<Script>,
    allows_buffered: bool,
    is_buffered: AtomicBool,
}

impl Drive {
    pub fn new(path: &Path, script: Option<Script>, allows_buffered: bool) -> Self {
        Self { path: path.into(), script, allows_buffered, is_buffered: false.into() }
    }

    /// Whether the file system has turned out to have no direct I/O.
    pub fn is_buffered(&self) -> bool {
        self.is_buffered.load(Ordering::Relaxed)
    }

    pub fn make_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    pub fn path_of(&self, id: SegmentId) -> PathBuf {
        self.path.join(id.to_string())
    }

    /// The store's own files, in no order.
    pub fn list(&self) -> io::Result<Vec<SegmentId>> {
        let mut ids = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(SegmentId::parse);
            ids.extend(id.filter(|_| entry.file_type().is_ok_and(|kind| kind.is_file())));
        }
        Ok(ids)
    }

    /// `None` where the file system does not say.
    pub fn free_bytes(&self) -> Option<u64> {
        let stats = rustix::fs::statvfs(&self.path).ok().filter(|stats| stats.f_blocks > 0)?;
        Some(stats.f_bavail.saturating_mul(stats.f_frsize))
    }

    /// Takes all its space at once, so that its length is what it costs and no write runs out.
    pub fn create(&self, id: SegmentId, bytes: u64) -> io::Result<File> {
        let file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path_of(id))?;
        let sized = match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes) {
            Err(Errno::OPNOTSUPP) => file.set_len(bytes),
            result => result.map_err(io::Error::from),
        };
        sized.and_then(|()| self.open(id, true)).inspect_err(|_| drop(self.remove(id)))
    }

    pub fn remove(&self, id: SegmentId) -> io::Result<()> {
        match fs::remove_file(self.path_of(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    pub fn open(&self, id: SegmentId, writes: bool) -> io::Result<File> {
        let open = |flags: OFlags| {
            // Neither a link nor a pipe that has taken a file's name is followed or waited for.
            let flags = (flags | OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
            OpenOptions::new().read(true).write(writes).custom_flags(flags).open(self.path_of(id))
        };
        let opened = match open(OFlags::DIRECT) {
            Err(error) if error.kind() == ErrorKind::InvalidInput && self.allows_buffered => {
                open(OFlags::empty()).inspect(|_| self.is_buffered.store(true, Ordering::Relaxed))
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput => Err(io::Error::other(
                "the file system has no direct I/O; `allow_fallback` would use the page cache",
            )),
            result => result,
        };
        opened.and_then(|file| self.check_owner(&file).map(|()| file))
    }

    /// Anyone can compute a checksum, and root can open any user's file. The folder's owner could
    /// replace the folder in any case.
    fn check_owner(&self, file: &File) -> io::Result<()> {
        let (owner, ours) = (file.metadata()?.uid(), rustix::process::geteuid());
        let is_squashed_root = ours.is_root() && owner == NOBODY;
        if owner == ours.as_raw() || is_squashed_root || owner == self.path.metadata()?.uid() {
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::PermissionDenied, format!("it belongs to user {owner}")))
    }

    /// Whole pages, of which the file may lack the last: it returns those that it has.
    pub fn read<'a>(
        &self,
        file: &File,
        offset: u64,
        bytes: u64,
        buffer: &'a mut Buffer,
    ) -> io::Result<&'a [u8]> {
        let into = buffer.first(readable(file, offset, bytes)?);
        self.fill(file, offset, into.len(), &mut [into])?;
        Ok(into)
    }

    /// As [`Self::read`], into `spans` of whole pages in turn. Returns how many bytes the file has.
    pub fn read_into(&self, file: &File, offset: u64, spans: &mut [&mut [u8]]) -> io::Result<u64> {
        let bytes = readable(file, offset, spans.iter().map(|span| span.len() as u64).sum())?;
        self.fill(file, offset, bytes as usize, spans).map(|()| bytes)
    }

    fn fill(
        &self,
        file: &File,
        offset: u64,
        bytes: usize,
        spans: &mut [&mut [u8]],
    ) -> io::Result<()> {
        self.scripted(Access::Read(bytes), &mut |len| {
            let mut share = sharing_out(len);
            let slices = spans.iter_mut().map_while(|it| it.get_mut(..share(it.len())?));
            let mut slices = Vec::from_iter(slices.map(IoSliceMut::new));
            let (mut rest, mut at) = (&mut slices[..], offset);
            while !rest.is_empty() {
                let read = retry_on_intr(|| preadv(file, rest, at))?;
                if read == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                IoSliceMut::advance_slices(&mut rest, read);
                at += read as u64;
            }
            Ok(())
        })
    }

    /// Writes `spans` of whole pages in turn.
    pub fn write(&self, file: &File, offset: u64, spans: &[&[u8]]) -> io::Result<()> {
        self.scripted(Access::Write(spans.iter().map(|span| span.len()).sum()), &mut |len| {
            let mut share = sharing_out(len);
            let slices = spans.iter().map_while(|it| it.get(..share(it.len())?));
            let mut slices = Vec::from_iter(slices.map(IoSlice::new));
            let (mut rest, mut at) = (&mut slices[..], offset);
            while !rest.is_empty() {
                let written = retry_on_intr(|| pwritev(file, rest, at))?;
                if written == 0 {
                    return Err(ErrorKind::WriteZero.into());
                }
                IoSlice::advance_slices(&mut rest, written);
                at += written as u64;
            }
            Ok(())
        })
    }

    /// Writes `bytes`, and zeros up to the end of their last page.
    pub fn write_padded(&self, file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut buffer = Buffer::default();
        let padded = buffer.first(pages(bytes.len() as u64));
        padded[..bytes.len()].copy_from_slice(bytes);
        self.write(file, offset, &[padded])
    }

    fn scripted(
        &self,
        access: Access,
        run: &mut dyn FnMut(usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let (Access::Read(len) | Access::Write(len)) = access;
        match &self.script {
            Some(Script(script)) => script(access, run),
            None => run(len),
        }
    }
}

/// The whole pages that the file has of `bytes` from `offset` on.
fn readable(file: &File, offset: u64, bytes: u64) -> io::Result<u64> {
    let bytes = bytes.min(file.metadata()?.len().saturating_sub(offset));
    Ok(bytes - bytes % PAGE_BYTES)
}

/// Gives each span in turn its share of the first `bytes`, and `None` once they are used up.
fn sharing_out(mut bytes: usize) -> impl FnMut(usize) -> Option<usize> {
    move |span| {
        let share = (bytes > 0).then_some(span.min(bytes))?;
        bytes -= share;
        Some(share)
    }
}
