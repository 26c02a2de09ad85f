//! System calls and copies that move a payload between the blocks and a socket or a record.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{copy_nonoverlapping, with_exposed_provenance_mut};

use kvferry_engine::memory::prefetch;
use mio::net::TcpStream;

use crate::payload::{Payload, Row};
use crate::records::Spares;

/// The most that one call moves: a stream's turn on its thread, and the longest that the end of a
/// hold waits for a copy.
///
/// It is no multiple of a page. Some processors copy five times slower to an address that, within its
/// page, lies a few bytes past the source's. After whole pages and a status, the kernel's buffer does.
const TURN_BYTES: usize = (513 << 10) + LINE_BYTES;
/// A shorter stretch is cheaper to copy than to have the kernel look up.
const SHORT_BYTES: usize = 1024;
/// Short stretches are packed into this much, which stays in a core's cache.
const PACK_BYTES: usize = 256 << 10;
/// The pack starts on a cache line, and so not a few bytes into a page.
pub(crate) const LINE_BYTES: usize = 64;
/// The kernel's limit, less one for the status.
const MAX_VECTORS: usize = libc::UIO_MAXIOV as usize - 1;

/// What a call has learnt of its socket.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Socket {
    /// It may move more.
    Ready,
    /// It moved less than it was given, so the next call would be laid out and packed for nothing.
    Spent,
}

/// One thread's working space. Nothing in it outlasts a call, so plain streams need no buffers.
pub(crate) struct Scratch {
    vectors: Vec<Vector>,
    packed: Vec<Packed>,
    pack: Box<[u8]>,
    pub spares: Spares,
}

/// An `iovec` that may be sent between threads.
#[repr(C)]
struct Vector {
    address: usize,
    len: usize,
}

/// A row of the blocks that travels through the pack.
struct Packed {
    /// Bytes of this call that come before it.
    position: usize,
    pack: usize,
    row: Row,
}

impl Packed {
    /// The address in the blocks, that in the pack, and the length of each stretch, as far as it
    /// lies within the call's first `bytes`.
    fn stretches(&self, bytes: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let (bytes, len) = (bytes.saturating_sub(self.position), self.row.len);
        let starts = self.row.starts().zip((0..bytes).step_by(len));
        starts.map(move |(block, offset)| (block, self.pack + offset, len.min(bytes - offset)))
    }

    /// Copies its stretches into the pack. Scattered ones each start with a wait for memory, so
    /// those of the `next` row are fetched meanwhile.
    ///
    /// # Safety
    /// They are live, in the blocks and in the pack.
    #[inline]
    unsafe fn fill(&self, bytes: usize, next: Row) {
        let mut ahead = next.starts();
        for (block, pack, len) in self.stretches(bytes) {
            ahead.next().inspect(|&block| prefetch(block, next.len));
            // SAFETY: the caller's contract.
            unsafe { copy(block, pack, len) };
        }
    }
}

impl Scratch {
    pub fn new() -> Self {
        Self {
            vectors: Vec::new(),
            packed: Vec::new(),
            pack: vec![0; PACK_BYTES + LINE_BYTES].into(),
            spares: Spares::default(),
        }
    }

    /// Sends some of what follows the first `sent` bytes of `payload`.
    pub fn send(
        &mut self,
        socket: &TcpStream,
        payload: &Payload,
        sent: u64,
    ) -> io::Result<(usize, Socket)> {
        // The payload's last packet waits for the status, which is sent next.
        let more = if self.lay_out(payload, sent) { libc::MSG_MORE } else { 0 };
        for (index, packed) in self.packed.iter().enumerate() {
            let next = self.packed.get(index + 1).unwrap_or(packed).row;
            // SAFETY: the payload's stretches are live memory, and `lay_out` found room in the pack.
            unsafe { packed.fill(TURN_BYTES, next) };
        }
        // SAFETY: every vector is in the payload or the pack, which are both borrowed.
        let bytes = moved(unsafe {
            libc::sendmsg(socket.as_raw_fd(), &self.message(), libc::MSG_NOSIGNAL | more)
        })?;
        Ok(self.outcome(bytes))
    }

    /// Receives some of what follows the first `received` bytes of `payload`, and then `status`.
    pub fn receive(
        &mut self,
        socket: &TcpStream,
        payload: &Payload,
        received: u64,
        status: &mut u8,
    ) -> io::Result<(usize, Socket)> {
        if self.lay_out(payload, received) {
            self.push(std::ptr::from_mut(status).expose_provenance(), 1);
        }
        // SAFETY: as in `send`, or in `status`; regions are writable, and lend out no references.
        let bytes = moved(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut self.message(), 0) })?;
        for (block, pack, len) in self.packed.iter().flat_map(|row| row.stretches(bytes)) {
            // SAFETY: as in `send`.
            unsafe { copy(pack, block, len) };
        }
        Ok(self.outcome(bytes))
    }

    fn outcome(&self, bytes: usize) -> (usize, Socket) {
        let offered: usize = self.vectors.iter().map(|vector| vector.len).sum();
        (bytes, if bytes < offered { Socket::Spent } else { Socket::Ready })
    }

    /// Receives up to `bytes` and throws them away.
    pub fn discard(&mut self, socket: &TcpStream, bytes: u64) -> io::Result<usize> {
        let (into, len) = (self.pack.as_mut_ptr().cast(), self.pack.len().min(bytes as usize));
        // SAFETY: the pack has room for `len` bytes, although with `MSG_TRUNC` TCP copies none.
        moved(unsafe { libc::recv(socket.as_raw_fd(), into, len, libc::MSG_TRUNC) })
    }

    /// Fills in the vectors for one turn. Says whether the payload ends within it.
    fn lay_out(&mut self, payload: &Payload, skip: u64) -> bool {
        self.vectors.clear();
        self.packed.clear();
        let mut pack = self.pack.as_mut_ptr().expose_provenance().next_multiple_of(LINE_BYTES);
        let (mut position, pack_end) = (0, pack + PACK_BYTES);
        payload.walk(skip, |row| {
            if row.len >= SHORT_BYTES {
                return row.starts().all(|block| {
                    let len = row.len.min(TURN_BYTES - position);
                    position += len;
                    self.try_push(block, len) && len == row.len
                });
            }
            let count = row.count.min((TURN_BYTES - position).min(pack_end - pack) / row.len);
            if !self.try_push(pack, count * row.len) {
                return false;
            }
            self.packed.push(Packed { position, pack, row: Row { count, ..row } });
            position += count * row.len;
            pack += count * row.len;
            count == row.count
        })
    }

    fn try_push(&mut self, address: usize, len: usize) -> bool {
        let fits = len > 0 && self.vectors.len() < MAX_VECTORS;
        if fits {
            self.push(address, len);
        }
        fits
    }

    fn push(&mut self, address: usize, len: usize) {
        match self.vectors.last_mut() {
            Some(last) if last.address + last.len == address => last.len += len,
            _ => self.vectors.push(Vector { address, len }),
        }
    }

    fn message(&mut self) -> libc::msghdr {
        // SAFETY: all zeros is a message with no address, vectors or control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.vectors.as_mut_ptr().cast();
        message.msg_iovlen = self.vectors.len() as _;
        message
    }
}

/// Fills `text` with what follows the first `skip` bytes of `payload`.
pub(crate) fn gather(payload: &Payload, skip: u64, text: &mut [u8]) {
    let bytes = text.len();
    each_row(payload, skip, text.as_mut_ptr().expose_provenance(), bytes, |packed, next| {
        // SAFETY: the payload's stretches are live memory, and their first `bytes` fit in `text`.
        unsafe { packed.fill(bytes, next) };
    });
}

/// Writes `text` over what follows the first `skip` bytes of `payload`.
pub(crate) fn scatter(text: &[u8], payload: &Payload, skip: u64) {
    each_row(payload, skip, text.as_ptr().expose_provenance(), text.len(), |packed, _| {
        for (block, pack, len) in packed.stretches(text.len()) {
            // SAFETY: as in `gather`; regions are writable, and lend out no references.
            unsafe { copy(pack, block, len) };
        }
    });
}

/// Visits the rows of the `bytes` after `skip` as if packed at `pack`, each with the one after it.
fn each_row(
    payload: &Payload,
    skip: u64,
    pack: usize,
    bytes: usize,
    mut visit: impl FnMut(&Packed, Row),
) {
    let (mut position, mut last) = (0, None);
    payload.walk(skip, |row| {
        if let Some(previous) = last.replace(Packed { position, pack: pack + position, row }) {
            visit(&previous, row);
        }
        position += row.count * row.len;
        position < bytes
    });
    last.inspect(|last| visit(last, last.row));
}

/// Sends up to `bytes` zeros.
pub(crate) fn pad(socket: &mut TcpStream, bytes: u64) -> io::Result<usize> {
    static ZEROS: [u8; 16 << 10] = [0; _];
    io::Write::write(socket, &ZEROS[..ZEROS.len().min(bytes as usize)])
}

/// # Safety
/// Both ranges are live, and do not overlap.
unsafe fn copy(from: usize, to: usize, len: usize) {
    let (from, to) = (with_exposed_provenance_mut::<u8>(from), with_exposed_provenance_mut(to));
    // SAFETY: the caller's contract.
    unsafe { copy_nonoverlapping(from, to, len) };
}

/// The result of a call that was asked to move at least one byte.
fn moved(result: isize) -> io::Result<usize> {
    match usize::try_from(result) {
        Ok(0) => Err(closed()),
        Ok(bytes) => Ok(bytes),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the stream")
}
