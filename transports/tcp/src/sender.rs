//! The producer's end of a stream: answers one request after another, under its grant.

use std::io::{self, Read, Write};
use std::sync::Arc;

use kvferry_engine::transport::{Grant, Grants, TransportError};
use mio::net::TcpStream;

use crate::cipher::Keys;
use crate::payload::{End, Memory, Payload};
use crate::pool::Stream;
use crate::records::{Cut, ProducerEnd};
use crate::socket::Driven;
use crate::vectored::{Scratch, Socket, closed, gather, pad};
use crate::wire::{Request, Status};

pub(crate) struct Sender {
    socket: Driven,
    /// Only an encrypted stream has them.
    records: Option<ProducerEnd>,
    memory: Arc<Memory>,
    grants: Arc<dyn Grants>,
    /// Read only between answers, so a consumer that does not receive cannot make it grow.
    received: Vec<u8>,
    answer: Option<Answer>,
}

struct Answer {
    source: Result<(Arc<dyn Grant>, Payload), Status>,
    bytes: u64,
    /// One more than `bytes` once the status has gone too.
    sent: u64,
}

impl Sender {
    pub fn new(
        socket: Driven,
        keys: Option<Keys>,
        memory: Arc<Memory>,
        grants: Arc<dyn Grants>,
    ) -> Self {
        let records = keys.map(ProducerEnd::new);
        Self { socket, records, memory, grants, received: Vec::new(), answer: None }
    }

    fn next_answer(&mut self) -> io::Result<Answer> {
        loop {
            if let Some(request) = self.take_request()? {
                let bytes = request.transfer.bytes();
                return Ok(Answer { source: self.admit(request), bytes, sent: 0 });
            }
            let mut buffer = [0; 8 << 10];
            match self.socket.read(&mut buffer)? {
                0 => return Err(closed()),
                len => self.received.extend_from_slice(&buffer[..len]),
            }
        }
    }

    fn take_request(&mut self) -> io::Result<Option<Request>> {
        let Some(records) = &mut self.records else { return Request::take(&mut self.received) };
        records.take_request(&mut self.received).inspect_err(|_| records.refuse(&mut *self.socket))
    }

    fn admit(&self, request: Request) -> Result<(Arc<dyn Grant>, Payload), Status> {
        let refuse = |cause: &dyn std::fmt::Display| {
            tracing::debug!(%cause, "refused a read over tcp");
            Status::NotHeld
        };
        let grant = self.grants.get(request.grant).ok_or(Status::GrantEnded)?;
        let payload = Payload::new(self.memory.clone(), request.transfer, End::Source)
            .map_err(|cause| refuse(&cause))?;
        match grant.check(payload.transfer()) {
            Ok(()) => Ok((grant, payload)),
            Err(TransportError::GrantEnded) => Err(Status::GrantEnded),
            Err(cause) => Err(refuse(&cause)),
        }
    }
}

impl Answer {
    fn send(&mut self, socket: &mut TcpStream, scratch: &mut Scratch) -> io::Result<Socket> {
        if self.sent < self.bytes {
            let (len, socket) = self.send_payload(socket, scratch)?;
            self.sent += len as u64;
            if socket == Socket::Spent {
                return Ok(socket);
            }
        }
        // Never in the same call as payload: a grant can turn out to have ended during a copy.
        if self.sent == self.bytes {
            self.sent += socket.write(&[self.status() as u8])? as u64;
        }
        Ok(Socket::Ready)
    }

    fn status(&self) -> Status {
        self.source.as_ref().map_or_else(|status| *status, |_| Status::Served)
    }

    fn send_record(
        &mut self,
        socket: &TcpStream,
        records: &mut ProducerEnd,
        scratch: &mut Scratch,
    ) -> io::Result<Socket> {
        let cut = Cut::next(self.bytes - self.sent);
        let socket = records.send(socket, &mut scratch.spares, cut, |text| {
            let (text, status) = text.split_at_mut(cut.payload_bytes);
            if let Ok((grant, payload)) = &self.source
                && grant.while_live(&mut || gather(payload, self.sent, text)).is_err()
            {
                self.source = Err(Status::GrantEnded);
            }
            // The buffer has another stream's bytes, or those of blocks that may have been reused.
            if self.source.is_err() {
                text.fill(0);
            }
            status.fill(self.status() as u8);
        })?;
        if socket == Socket::Ready {
            self.sent += cut.text_bytes() as u64;
        }
        Ok(socket)
    }

    fn send_payload(
        &mut self,
        socket: &mut TcpStream,
        scratch: &mut Scratch,
    ) -> io::Result<(usize, Socket)> {
        let Ok((grant, payload)) = &self.source else {
            return Ok((pad(socket, self.bytes - self.sent)?, Socket::Ready));
        };
        // The kernel has copied what it took when the call returns, so the bytes on their way are
        // the hold's, whatever becomes of the blocks.
        let mut sent = Ok((0, Socket::Ready));
        if grant.while_live(&mut || sent = scratch.send(socket, payload, self.sent)).is_err() {
            self.source = Err(Status::GrantEnded);
        }
        sent
    }
}

impl Stream for Sender {
    fn socket(&mut self) -> &mut TcpStream {
        &mut self.socket
    }

    fn turn(&mut self, scratch: &mut Scratch) -> io::Result<Socket> {
        let mut answer = self.answer.take().map_or_else(|| self.next_answer(), Ok)?;
        let result = match &mut self.records {
            Some(records) => answer.send_record(&self.socket, records, scratch),
            None => answer.send(&mut self.socket, scratch),
        };
        self.answer = (answer.sent <= answer.bytes).then_some(answer);
        result
    }

    fn broke(&mut self, cause: &io::Error) {
        if cause.kind() == io::ErrorKind::InvalidData {
            tracing::warn!(peer = ?self.socket.peer_addr().ok(), %cause, "closed a tcp stream");
        }
    }
}
