//! The port at which streams arrive. It admits those that show a token, and reads nothing else.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use kvferry_engine::process::{Lobby, NotInherited};
use kvferry_engine::transport::Ports;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::cards::Card;
use crate::cipher::Keys;
use crate::options::Options;
use crate::pool::Seat;
use crate::service::Streams;
use crate::socket::{bound, into_driven, set_congestion_control};
use crate::wire::{Key, Token, invalid};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 1024;

/// A stream that a service waits for.
pub(crate) struct Invitation {
    pub token: Token,
    /// With these the stream is encrypted, so whoever copied its token can ask for nothing.
    pub keys: Option<Keys>,
    pub streams: Weak<Streams>,
    pub seat: Seat,
}

type Invitations = Arc<Mutex<HashMap<Key, Invitation>>>;

pub(crate) struct Listener {
    host: IpAddr,
    /// `None` at the control link's address.
    card: Option<Card>,
    ports: Ports,
    options: Options,
    invitations: Invitations,
    open: Mutex<Option<(u16, JoinHandle<()>)>>,
}

impl Listener {
    pub fn new(host: IpAddr, ports: Ports, options: Options) -> Self {
        let (card, invitations, open) = Default::default();
        Self { host, card, ports, options, invitations, open }
    }

    /// Another, on a rail.
    pub fn on(&self, card: &Card) -> Self {
        let mut listener = Self::new(card.address(), self.ports.clone(), self.options.clone());
        listener.card = Some(card.clone());
        listener
    }

    /// The port for peers to dial. It opens on first use, so an engine which only pulls has none.
    pub fn port(&self) -> io::Result<u16> {
        let mut open = self.open.lock();
        if let Some((port, _)) = *open {
            return Ok(port);
        }
        let listener = NotInherited::new(self.ports.take(|port| self.bind(port))?);
        let port = listener.local_addr()?.port();
        // A rail is dialled directly, and not through the instance's forwarder.
        let port = if self.card.is_some() { port } else { self.ports.advertised(port) };
        *open = Some((port, tokio::spawn(accept(listener, self.invitations.clone()))));
        Ok(port)
    }

    fn bind(&self, port: u16) -> io::Result<TcpListener> {
        let device = self.card.as_ref().and_then(|card| card.device.as_deref());
        let socket = bound(SocketAddr::new(self.host, port), device)?;
        set_congestion_control(&socket, self.options.congestion_control.as_deref())?;
        socket.listen(BACKLOG)
    }

    pub fn invite(&self, invitation: Invitation) {
        self.invitations.lock().insert(invitation.token.consumer, invitation);
    }

    pub fn revoke(&self, token: &Token) {
        self.invitations.lock().remove(&token.consumer);
    }

    pub async fn close(&self) {
        let Some((_, task)) = self.open.lock().take() else { return };
        task.abort();
        let _ = task.await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((_, task)) = self.open.get_mut() {
            task.abort();
        }
    }
}

async fn accept(listener: NotInherited<TcpListener>, invitations: Invitations) {
    let mut lobby = Lobby::default();
    let greet = |(socket, peer): (TcpStream, SocketAddr), _| {
        let admission = tokio::time::timeout(HANDSHAKE_TIMEOUT, admit(socket, invitations.clone()));
        async move {
            if let Err(cause) = admission.await.map_err(io::Error::from).flatten() {
                tracing::debug!(%peer, %cause, "refused a tcp stream");
            }
        }
    };
    loop {
        lobby.receive(listener.accept().await, greet).await;
    }
}

async fn admit(mut socket: TcpStream, invitations: Invitations) -> io::Result<()> {
    let mut key = Key::default();
    socket.read_exact(&mut key).await?;
    let unknown = || invalid("its token is unknown or was used before");
    let Invitation { token, keys, streams, seat } =
        invitations.lock().remove(&key).ok_or_else(unknown)?;
    socket.write_all(&token.producer).await?;
    streams.upgrade().ok_or_else(unknown)?.adopt(into_driven(socket)?, keys, seat)
}
