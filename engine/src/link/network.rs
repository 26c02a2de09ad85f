//! Where control links come from: TCP, or memory in tests.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::process::NotInherited;

/// Linux's own limit by default. A whole fleet may dial at once.
const BACKLOG: u32 = 4096;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[async_trait]
pub(crate) trait Network: Send + Sync {
    /// Returns the address that was taken.
    fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Listener>, SocketAddr)>;

    async fn dial(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>>;
}

#[async_trait]
pub(crate) trait Listener: Send {
    async fn accept(&mut self) -> io::Result<(Box<dyn Stream>, SocketAddr)>;
}

pub(crate) struct Tcp;

struct Socket(NotInherited<TcpStream>);

fn without_delay(stream: TcpStream) -> io::Result<Box<dyn Stream>> {
    stream.set_nodelay(true)?;
    Ok(Box::new(Socket(NotInherited::new(stream))))
}

#[async_trait]
impl Network for Tcp {
    fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Listener>, SocketAddr)> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = NotInherited::new(socket.listen(BACKLOG)?);
        let address = listener.local_addr()?;
        Ok((Box::new(listener), address))
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        without_delay(TcpStream::connect(address).await?)
    }
}

#[async_trait]
impl Listener for NotInherited<TcpListener> {
    async fn accept(&mut self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let (stream, peer) = TcpListener::accept(self).await?;
        Ok((without_delay(stream)?, peer))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0).poll_read(task, bytes)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0).poll_shutdown(task)
    }
}
