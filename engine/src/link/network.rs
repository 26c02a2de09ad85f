//! Where control links come from: TCP, or memory in tests.

use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[async_trait]
pub(crate) trait Network: Send + Sync {
    /// Returns the address that was taken.
    async fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Listener>, SocketAddr)>;

    async fn dial(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>>;
}

#[async_trait]
pub(crate) trait Listener: Send {
    async fn accept(&mut self) -> io::Result<(Box<dyn Stream>, SocketAddr)>;
}

pub(crate) struct Tcp;

fn without_delay(stream: TcpStream) -> io::Result<Box<dyn Stream>> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

#[async_trait]
impl Network for Tcp {
    async fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Listener>, SocketAddr)> {
        let listener = TcpListener::bind(address).await?;
        let address = listener.local_addr()?;
        Ok((Box::new(listener), address))
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        without_delay(TcpStream::connect(address).await?)
    }
}

#[async_trait]
impl Listener for TcpListener {
    async fn accept(&mut self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let (stream, peer) = TcpListener::accept(self).await?;
        Ok((without_delay(stream)?, peer))
    }
}
