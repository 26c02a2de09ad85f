//! Commands for a thread that sleeps on UCX's descriptor.

use std::io::{self, Read as _, Write as _};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use kvferry_engine::memory::RegionInfo;
use kvferry_engine::transport::{Read, TransportError};
use tokio::sync::oneshot;

use crate::wire::Welcome;

pub(crate) type Reply<T> = oneshot::Sender<Result<T, TransportError>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId(pub u64);

pub(crate) enum Command {
    Welcome(Reply<Welcome>),
    /// Replies with the path that UCX chose.
    Open {
        link: LinkId,
        welcome: Welcome,
        regions: Vec<RegionInfo>,
        reply: Reply<String>,
    },
    Read {
        link: LinkId,
        read: Read,
        reply: Reply<()>,
    },
    Close(LinkId),
}

/// The thread ends when the last clone is gone.
#[derive(Clone)]
pub(crate) struct Sender {
    /// The engine bounds pulls, connections and calls, and with them this queue.
    commands: mpsc::Sender<Command>,
    /// Dropped second, so that the thread wakes to a closed queue.
    bell: Arc<UnixStream>,
}

pub(crate) struct Inbox {
    pub commands: mpsc::Receiver<Command>,
    bell: UnixStream,
}

pub(crate) fn new() -> io::Result<(Sender, Inbox)> {
    let ((sender, receiver), (ring, hear)) = (mpsc::channel(), UnixStream::pair()?);
    ring.set_nonblocking(true)?;
    hear.set_nonblocking(true)?;
    Ok((
        Sender { commands: sender, bell: Arc::new(ring) },
        Inbox { commands: receiver, bell: hear },
    ))
}

impl Sender {
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            // A bell that is full is ringing already.
            let _ = self.bell.as_ref().write(&[0]);
        }
    }

    pub async fn ask<T>(
        &self,
        command: impl FnOnce(Reply<T>) -> Command,
    ) -> Result<T, TransportError> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply));
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }
}

impl Inbox {
    /// Readable after a command was sent, and once the senders are gone.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Call this before taking the commands.
    pub fn silence(&self) {
        let _ = (&self.bell).read(&mut [0; 1024]);
    }
}

pub(crate) fn stopped() -> TransportError {
    TransportError::Failed("the UCX thread has given up the connection".into())
}
