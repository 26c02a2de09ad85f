//! The producer's end of a stream: answers one request after another, under its grant.

use std::io::{self, Read, Write};
use std::sync::Arc;

use kvferry_engine::transport::{Grant, Grants, TransportError};
use mio::net::TcpStream;

use crate::payload::{End, Memory, Payload};
use crate::pool::Stream;
use crate::socket::Driven;
use crate::vectored::{Scratch, Socket, closed, pad};
use crate::wire::{Request, Status};

pub(crate) struct Sender {
    socket: Driven,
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
    pub fn new(socket: Driven, memory: Arc<Memory>, grants: Arc<dyn Grants>) -> Self {
        Self { socket, memory, grants, received: Vec::new(), answer: None }
    }

    fn next_answer(&mut self) -> io::Result<Answer> {
        loop {
            if let Some(request) = Request::take(&mut self.received)? {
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
            let status = self.source.as_ref().map_or_else(|status| *status, |_| Status::Served);
            self.sent += socket.write(&[status as u8])? as u64;
        }
        Ok(Socket::Ready)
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
        let result = answer.send(&mut self.socket, scratch);
        self.answer = (answer.sent <= answer.bytes).then_some(answer);
        result
    }

    fn broke(&mut self, cause: &io::Error) {
        if cause.kind() == io::ErrorKind::InvalidData {
            tracing::warn!(peer = ?self.socket.peer_addr().ok(), %cause, "closed a tcp stream");
        }
    }
}
