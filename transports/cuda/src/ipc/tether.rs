//! A Unix socket that stays open for as long as a consumer has the producer's memory mapped.
//!
//! Freeing ordinary memory under an importer is undefined, and the control link may go first. The
//! socket's end is the one sign that covers both an unmapping and the consumer's death. It also
//! carries descriptors, which the link cannot.
//!
//! The consumer listens, and only while it connects, so a killed process rarely leaves a file.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvferry_engine::process::NotInherited;
use kvferry_engine::transport::TransportError;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, send, sendmsg,
};
use serde::{Deserialize, Serialize};

use super::protocol::random;

const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

/// How the producer finds the consumer's socket, and proves itself there. It holds no path, so a
/// peer cannot send the producer to another program's socket.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Invitation {
    pub socket: u64,
    pub nonce: [u8; 16],
}

impl Invitation {
    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("kvferry-{:016x}", self.socket))
    }
}

/// The consumer's socket, until the producer has come.
pub(super) struct Listener {
    socket: UnixListener,
    path: PathBuf,
    pub invitation: Invitation,
}

impl Listener {
    pub fn bind(folder: &Path) -> Result<Self, TransportError> {
        let invitation = Invitation { socket: u64::from_le_bytes(random()?), nonce: random()? };
        let path = invitation.path(folder);
        let socket = UnixListener::bind(&path).map_err(|error| {
            TransportError::Unusable(format!(
                "cannot make a socket in {}: {error}; set `transport.cuda_ipc.socket_dir`",
                folder.display()
            ))
        })?;
        Ok(Self { socket, path, invitation })
    }

    /// Takes the connection that the producer says it has made. No read waits beyond `patience`.
    pub fn accept(self, patience: Duration) -> io::Result<Tether> {
        self.socket.set_nonblocking(true)?;
        let (mut stream, _) = self.socket.accept()?;
        stream.set_read_timeout(Some(patience))?;
        let mut nonce = [0; 16];
        stream.read_exact(&mut nonce)?;
        if nonce != self.invitation.nonce {
            return Err(io::Error::other("another process answered in its place"));
        }
        Ok(Tether(NotInherited::new(stream)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// Either end.
pub(super) struct Tether(NotInherited<UnixStream>);

impl Tether {
    pub async fn tie(folder: &Path, invitation: Invitation) -> Result<Self, TransportError> {
        let tie = async {
            let stream = tokio::net::UnixStream::connect(invitation.path(folder)).await?;
            let stream = stream.into_std()?;
            send(&stream, &invitation.nonce, SendFlags::NOSIGNAL)?;
            stream.set_nonblocking(false).map(|()| Self(NotInherited::new(stream)))
        };
        tie.await.map_err(|error| {
            TransportError::Unusable(format!(
                "the producer cannot reach the consumer's socket in {}: {error}; run both as one \
                 user, and let the containers share that folder (Docker's `--ipc`, Kubernetes' \
                 `hostIPC`) or another, named by `transport.cuda_ipc.socket_dir`",
                folder.display()
            ))
        })
    }

    pub fn send(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let (mut space, descriptors) = ([MaybeUninit::uninit(); ONE_DESCRIPTOR], [descriptor]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let byte = [IoSlice::new(&[0])];
        retry_on_intr(|| sendmsg(&*self.0, &byte, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub fn receive(&self) -> io::Result<OwnedFd> {
        let (mut space, mut byte) = ([MaybeUninit::uninit(); ONE_DESCRIPTOR], [0]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let byte = &mut [IoSliceMut::new(&mut byte)];
        retry_on_intr(|| recvmsg(&*self.0, byte, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        descriptor
            .ok_or_else(|| io::Error::other("it sent no descriptor, or this process has too many"))
    }

    /// Sends no more, and blocks until the consumer has let go or died.
    pub fn wait_until_cut(mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
        let _ = io::copy(&mut *self.0, &mut io::sink());
    }
}

impl Drop for Tether {
    /// Closing alone would not do, since a child may have been forked before the socket was marked.
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
