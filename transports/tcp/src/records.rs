//! How an encrypted stream carries the bytes of a plain one.
//!
//! A record is ciphertext and a tag. No length is sent in the clear, so nothing is acted on before
//! it is authenticated. A request is two records: its length, and the rest. An answer is cut after
//! every [`RECORD_BYTES`] of payload, and its last record has the status too. A producer that cannot
//! take a request sends an empty record before it closes the stream.

use std::io::{self, Read, Write};

use mio::net::TcpStream;
use socket2::SockRef;

use crate::cipher::{Keys, TAG_BYTES};
use crate::vectored::{LINE_BYTES, Socket, closed};
use crate::wire::{LENGTH_BYTES, Request, invalid};

/// A record stays in a core's cache while it is gathered, sealed and sent, or the reverse.
const RECORD_BYTES: usize = 256 << 10;
/// Streams that pause within a record leave more than one buffer behind. Further ones are freed.
const SPARE_BUFFERS: usize = 4;

/// The part of an answer that one record holds.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub payload_bytes: usize,
    has_status: bool,
}

impl Cut {
    /// The next one of an answer that has `left` bytes of payload to come.
    pub fn next(left: u64) -> Self {
        let payload_bytes = left.min(RECORD_BYTES as u64);
        Self { payload_bytes: payload_bytes as usize, has_status: payload_bytes == left }
    }

    pub fn text_bytes(self) -> usize {
        self.payload_bytes + usize::from(self.has_status)
    }
}

/// A record on its way through the socket.
struct Record {
    buffer: Box<[u8]>,
    len: usize,
    moved: usize,
}

impl Record {
    /// They start on a cache line, for the reason that the pack does.
    fn bytes(&mut self) -> &mut [u8] {
        let start = self.buffer.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        &mut self.buffer[start..][..self.len]
    }

    fn rest(&mut self) -> &mut [u8] {
        let moved = self.moved;
        &mut self.bytes()[moved..]
    }
}

/// A thread's unused buffers. A stream has one only within a record, so an idle one has none.
#[derive(Default)]
pub(crate) struct Spares(Vec<Box<[u8]>>);

impl Spares {
    fn take(&mut self, cut: Cut) -> Record {
        let new = || vec![0; LINE_BYTES + RECORD_BYTES + 1 + TAG_BYTES].into();
        let buffer = self.0.pop().unwrap_or_else(new);
        Record { buffer, len: cut.text_bytes() + TAG_BYTES, moved: 0 }
    }

    fn put(&mut self, record: Record) {
        if self.0.len() < SPARE_BUFFERS {
            self.0.push(record.buffer);
        }
    }
}

/// Opens requests, and seals answers.
pub(crate) struct ProducerEnd {
    keys: Keys,
    /// The length of the request whose second record is awaited.
    announced: Option<usize>,
    unsent: Option<Record>,
}

impl ProducerEnd {
    pub fn new(keys: Keys) -> Self {
        Self { keys, announced: None, unsent: None }
    }

    /// Takes the first request out of `received`, if all of it is there.
    pub fn take_request(&mut self, received: &mut Vec<u8>) -> io::Result<Option<Request>> {
        if self.announced.is_none() {
            self.announced = self.take(received, LENGTH_BYTES, Request::length)?.flatten();
        }
        let Some(len) = self.announced else { return Ok(None) };
        Ok(self.take(received, len, Request::decode)?.inspect(|_| self.announced = None))
    }

    fn take<T>(
        &mut self,
        received: &mut Vec<u8>,
        text_bytes: usize,
        parse: fn(&[u8]) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let Some(record) = received.get_mut(..text_bytes + TAG_BYTES) else { return Ok(None) };
        let parsed = parse(self.keys.requests.open(record)?)?;
        received.drain(..text_bytes + TAG_BYTES);
        Ok(Some(parsed))
    }

    /// Tells the consumer why the stream is about to close, if the socket has room.
    pub fn refuse(&mut self, socket: &mut impl Write) {
        let mut record = [0; TAG_BYTES];
        self.keys.answers.seal(&mut record);
        let _ = socket.write(&record);
    }

    /// Sends some of a record, whose text `fill` writes the first time. `Ready` says that all has gone.
    pub fn send(
        &mut self,
        socket: &TcpStream,
        spares: &mut Spares,
        cut: Cut,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<Socket> {
        let record = self.unsent.get_or_insert_with(|| {
            let mut record = spares.take(cut);
            fill(&mut record.bytes()[..cut.text_bytes()]);
            self.keys.answers.seal(record.bytes());
            record
        });
        let more = if cut.has_status { 0 } else { libc::MSG_MORE };
        let flags = libc::MSG_NOSIGNAL | more;
        record.moved += SockRef::from(socket).send_with_flags(record.rest(), flags)?;
        let Some(record) = self.unsent.take_if(|record| record.moved == record.len) else {
            return Ok(Socket::Spent);
        };
        spares.put(record);
        Ok(Socket::Ready)
    }
}

/// Seals requests, and opens answers.
pub(crate) struct ConsumerEnd {
    keys: Keys,
    partial: Option<Record>,
}

impl ConsumerEnd {
    pub fn new(keys: Keys) -> Self {
        Self { keys, partial: None }
    }

    /// Appends the records of a request's `frame` to `unsent`.
    pub fn seal_request(&mut self, frame: &[u8], unsent: &mut Vec<u8>) {
        let (length, rest) = frame.split_at(LENGTH_BYTES);
        for text in [length, rest] {
            let start = unsent.len();
            unsent.extend_from_slice(text);
            unsent.extend([0; TAG_BYTES]);
            self.keys.requests.seal(&mut unsent[start..]);
        }
    }

    /// Receives some of a record, and tells `count` how much of that stands for payload. Gives
    /// `land` the text once it is whole and authentic.
    pub fn receive(
        &mut self,
        mut socket: impl Read,
        spares: &mut Spares,
        cut: Cut,
        count: impl FnOnce(u64),
        land: impl FnOnce(&[u8]),
    ) -> io::Result<Socket> {
        let mut record = self.partial.take().unwrap_or_else(|| spares.take(cut));
        let before = record.moved;
        match socket.read(record.rest()) {
            Ok(len @ 1..) => record.moved += len,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                if before == 0 {
                    spares.put(record);
                } else {
                    self.partial = Some(record);
                }
                return Err(cause);
            }
            ended => return Err(self.refusal(record).or(ended.err()).unwrap_or_else(closed)),
        }
        count(record.moved.min(cut.payload_bytes).saturating_sub(before) as u64);
        if record.moved < record.len {
            self.partial = Some(record);
            return Ok(Socket::Spent);
        }
        land(self.keys.answers.open(record.bytes())?);
        spares.put(record);
        Ok(Socket::Ready)
    }

    fn refusal(&mut self, mut last: Record) -> Option<io::Error> {
        last.len = last.moved;
        let is_refusal = self.keys.answers.open(last.bytes()).is_ok_and(<[u8]>::is_empty);
        is_refusal
            .then(|| invalid("a request failed authentication at the producer, or was malformed"))
    }
}
