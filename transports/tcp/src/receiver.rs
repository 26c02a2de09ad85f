//! The consumer's end of a stream: keeps requests ahead of the data, and lands the answers.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, mpsc};

use kvferry_engine::transport::TransportError;
use mio::net::TcpStream;

use crate::cipher::Keys;
use crate::job::Job;
use crate::payload::{End, Memory, Payload};
use crate::pool::Stream;
use crate::records::{ConsumerEnd, Cut};
use crate::share::Share;
use crate::socket::Driven;
use crate::vectored::{Scratch, Socket, scatter};
use crate::wire::{REQUEST_BYTES, Request, Status, invalid};

/// Unanswered requests, however small, so that a new read has few to wait behind.
const MAX_ASKED: usize = 256;
/// The least that a page takes of the window, which so bounds the lists that are kept for answers.
const PAGE_CREDIT_BYTES: u64 = 256;

pub(crate) enum Order {
    Read(Share),
    /// Some job was abandoned.
    Sweep,
}

/// A chunk that the producer will send, whether or not it is still wanted.
struct Asked {
    wanted: Option<(Arc<Job>, Payload)>,
    bytes: u64,
    credit_bytes: i64,
    /// One more than `bytes` once the status has come too.
    received: u64,
}

impl Asked {
    fn receive(
        &mut self,
        socket: &TcpStream,
        scratch: &mut Scratch,
        status: &mut u8,
    ) -> io::Result<Socket> {
        let Some((job, payload)) = &self.wanted else {
            self.received += scratch.discard(socket, self.bytes + 1 - self.received)? as u64;
            return Ok(Socket::Ready);
        };
        let (len, socket) = scratch.receive(socket, payload, self.received, status)?;
        self.received += len as u64;
        job.read.advance(len as u64 - u64::from(self.received > self.bytes));
        Ok(socket)
    }

    /// Only what has been authenticated reaches the blocks.
    fn receive_record(
        &mut self,
        socket: &TcpStream,
        records: &mut ConsumerEnd,
        scratch: &mut Scratch,
        status: &mut u8,
    ) -> io::Result<Socket> {
        let cut = Cut::next(self.bytes - self.received);
        // Bytes count as they come: a slow link has not stalled, and a forged record is no sign of
        // a stale connection, on which the engine would try again.
        let count = |len| self.wanted.iter().for_each(|(job, _)| job.read.advance(len));
        records.receive(socket, &mut scratch.spares, cut, count, |text| {
            let (text, rest) = text.split_at(cut.payload_bytes);
            if let Some((_, payload)) = &self.wanted {
                scatter(text, payload, self.received);
            }
            *status = rest.first().copied().unwrap_or_default();
            self.received += cut.text_bytes() as u64;
        })
    }
}

pub(crate) struct Receiver {
    socket: Driven,
    /// Only an encrypted stream has them.
    records: Option<ConsumerEnd>,
    memory: Arc<Memory>,
    orders: mpsc::Receiver<Order>,
    /// They take turns, a chunk each.
    waiting: VecDeque<Share>,
    asked: VecDeque<Asked>,
    /// What is left of the window. The last chunk asked for may overdraw it.
    credit_bytes: i64,
    unsent: Vec<u8>,
}

impl Receiver {
    pub fn new(
        socket: Driven,
        keys: Option<Keys>,
        memory: Arc<Memory>,
        orders: mpsc::Receiver<Order>,
        window_bytes: u64,
    ) -> Self {
        let credit_bytes = window_bytes.try_into().unwrap_or(i64::MAX);
        let (waiting, asked, unsent) = Default::default();
        let records = keys.map(ConsumerEnd::new);
        Self { socket, records, memory, orders, waiting, asked, credit_bytes, unsent }
    }

    fn take_orders(&mut self) {
        let mut sweep = false;
        for order in self.orders.try_iter() {
            match order {
                Order::Read(share) => self.waiting.push_back(share),
                Order::Sweep => sweep = true,
            }
        }
        // This needs nothing from the peer, so a cancel is prompt even when that is frozen.
        if sweep {
            self.waiting.retain(|share| !share.job.is_abandoned());
            for asked in &mut self.asked {
                asked.wanted.take_if(|(job, _)| job.is_abandoned());
            }
        }
    }

    fn may_ask(&self) -> bool {
        let has_room = self.asked.len() < MAX_ASKED && self.unsent.len() < REQUEST_BYTES;
        has_room && self.credit_bytes > 0 && !self.waiting.is_empty()
    }

    fn ask(&mut self) {
        let Some(mut share) = self.waiting.pop_front() else { return };
        let Some(chunk) = share.next_chunk() else { return };
        let Some(frame) = Request::encode(share.job.read.grant(), &chunk) else {
            return share.job.fail(TransportError::failed("a chunk does not fit in a request"));
        };
        let pages: u64 = chunk.batches.iter().map(|batch| batch.pages.len() as u64).sum();
        let bytes = chunk.bytes();
        let credit_bytes = bytes.max(pages * PAGE_CREDIT_BYTES) as i64;
        let payload = match Payload::new(self.memory.clone(), chunk, End::Target) {
            Ok(payload) => payload,
            Err(cause) => return share.job.fail(TransportError::failed(cause)),
        };
        match &mut self.records {
            Some(records) => records.seal_request(&frame, &mut self.unsent),
            None => self.unsent.extend(frame),
        }
        self.credit_bytes -= credit_bytes;
        let wanted = Some((share.job.clone(), payload));
        self.asked.push_back(Asked { wanted, bytes, credit_bytes, received: 0 });
        if !share.is_done() {
            self.waiting.push_back(share);
        }
    }

    /// Asks for as much as the window and the socket take.
    fn send_requests(&mut self) -> io::Result<()> {
        loop {
            while self.may_ask() {
                self.ask();
            }
            if self.unsent.is_empty() {
                return Ok(());
            }
            match self.socket.write(&self.unsent) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause),
            }
        }
    }

    fn receive(&mut self, scratch: &mut Scratch) -> io::Result<Socket> {
        let Some(asked) = self.asked.front_mut() else {
            scratch.discard(&self.socket, 1)?;
            return Err(invalid("the producer sent bytes that were not asked for"));
        };
        let mut status = 0;
        let socket = match &mut self.records {
            Some(records) => asked.receive_record(&self.socket, records, scratch, &mut status)?,
            None => asked.receive(&self.socket, scratch, &mut status)?,
        };
        let is_complete = asked.received > asked.bytes;

        if let Some((job, _)) = &asked.wanted {
            match is_complete.then(|| Status::decode(status)).transpose()? {
                None => {}
                Some(Status::Served) => job.confirm(asked.bytes),
                Some(Status::GrantEnded) => job.fail(TransportError::GrantEnded),
                Some(Status::NotHeld) => {
                    job.read.condemn();
                    job.fail(TransportError::failed(
                        "the producer refused a read of bytes that the hold lacks",
                    ));
                }
            }
        }
        if is_complete && let Some(asked) = self.asked.pop_front() {
            self.credit_bytes += asked.credit_bytes;
        }
        Ok(socket)
    }

    fn jobs(&self) -> impl Iterator<Item = &Job> {
        let asked = self.asked.iter().flat_map(|asked| &asked.wanted).map(|(job, _)| &**job);
        asked.chain(self.waiting.iter().map(|share| &*share.job))
    }
}

impl Stream for Receiver {
    fn socket(&mut self) -> &mut TcpStream {
        &mut self.socket
    }

    fn turn(&mut self, scratch: &mut Scratch) -> io::Result<Socket> {
        self.take_orders();
        self.send_requests()?;
        self.receive(scratch)
    }

    fn broke(&mut self, cause: &io::Error) {
        self.take_orders();
        if cause.kind() == io::ErrorKind::InvalidData {
            tracing::warn!(peer = ?self.socket.peer_addr().ok(), %cause, "closed a tcp stream");
            self.jobs().for_each(|job| job.read.condemn());
        }
        self.jobs()
            .for_each(|job| job.fail(TransportError::failed(format!("a stream broke: {cause}"))));
    }
}
