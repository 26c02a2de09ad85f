//! How a consumer opens streams: it greets the producer over the control link, and then dials.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use futures_util::future::try_join_all;
use kvferry_engine::transfer::Ends;
use kvferry_engine::transport::{Connection, Producer, TransportError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Shared;
use crate::cards::Card;
use crate::cipher::Cipher;
use crate::connection::{StreamHandle, TcpConnection};
use crate::greeting::{self, Admission, ONLY_ENCRYPTED, Terms, Wishes};
use crate::listener::HANDSHAKE_TIMEOUT;
use crate::payload::Memory;
use crate::receiver::Receiver;
use crate::socket::{Driven, bound, break_if_unanswered, into_driven};
use crate::wire::{EXPRESS_STREAMS, Hello, Key, MAX_RAILS, Token, VERSION, Welcome, invalid};

pub(crate) struct Dialler {
    pub shared: Arc<Shared>,
    pub memory: Arc<Memory>,
    pub producer: Producer,
}

/// The answer to a greeting.
pub(crate) struct Invited {
    pub port: u16,
    pub rails: Vec<IpAddr>,
    admissions: Vec<Admission>,
}

impl Invited {
    pub fn is_encrypted(&self) -> bool {
        self.admissions.iter().all(|admission| admission.keys.is_some())
    }
}

impl Dialler {
    /// Asks for streams at the control link's address, encrypted if either end demands it.
    pub async fn greet_first(&self) -> Result<Invited, TransportError> {
        let streams = self.shared.options.streams();
        match self.greet(streams, self.shared.context.encrypt, None).await {
            Err(TransportError::Unusable(cause)) if cause == ONLY_ENCRYPTED => {
                self.greet(streams, true, None).await
            }
            answer => answer,
        }
    }

    pub async fn greet(
        &self,
        bulk_streams: usize,
        encrypt: bool,
        pair: Option<[usize; 2]>,
    ) -> Result<Invited, TransportError> {
        let streams = bulk_streams + bulk_streams.min(EXPRESS_STREAMS);
        let wishes = Wishes { cipher: encrypt.then(Cipher::fastest_here), pair };
        let hello = greeting::encode(&Hello { version: VERSION, streams }, &wishes)?;
        let malformed = || TransportError::failed("the producer's answer is malformed");
        let (Welcome { port, tokens }, Terms { encryption, rails }) =
            greeting::decode(&self.producer.service.call(hello).await?).ok_or_else(malformed)?;
        if encrypt && encryption.is_none() {
            return Err(TransportError::unusable(
                "`encrypt` is set, and the producer cannot encrypt; upgrade it",
            ));
        }
        let secrets = encryption.as_ref().map_or(streams, |it| it.secrets.len());
        if tokens.len() != streams || secrets != streams || rails.len() > MAX_RAILS {
            return Err(malformed());
        }
        Ok(Invited { port, rails, admissions: Admission::of_each(tokens, encryption) })
    }

    /// Opens the streams of the first greeting.
    pub async fn open_direct(
        &self,
        invited: Invited,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        let address = SocketAddr::new(self.producer.host, invited.port);
        self.open(invited, None, address, self.producer.deadline).await
    }

    pub async fn open(
        &self,
        invited: Invited,
        card: Option<&Card>,
        address: SocketAddr,
        deadline: Option<Instant>,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        let (Self { shared, memory, producer }, is_encrypted) = (self, invited.is_encrypted());
        let dials = invited.admissions.iter().map(|it| self.dial(card, address, it.token));
        let latest = Instant::now() + HANDSHAKE_TIMEOUT;
        let deadline = deadline.map_or(latest, |deadline| deadline.min(latest));
        let sockets = tokio::time::timeout_at(deadline.into(), try_join_all(dials)).await;
        let sockets =
            sockets.map_err(io::Error::from).flatten().map_err(|it| unreachable(address, &it))?;

        let drive = |((socket, Admission { keys, .. }), seat)| {
            let (orders, inbox) = mpsc::channel();
            let receiver =
                Receiver::new(socket, keys, memory.clone(), inbox, shared.options.window.0);
            let handle = shared.pool.drive(seat, receiver).map_err(TransportError::failed)?;
            Ok(StreamHandle { orders, handle })
        };
        let seats = shared.pool.reserve(sockets.len());
        let streams = sockets.into_iter().zip(invited.admissions).zip(seats).map(drive);
        let streams = streams.collect::<Result<_, TransportError>>()?;
        let source = producer.regions.iter().map(|region| region.len).collect();
        let region_lens = Ends { source, target: memory.lens.clone() };
        Ok(Arc::new(TcpConnection::new(streams, region_lens, is_encrypted)))
    }

    async fn dial(
        &self,
        card: Option<&Card>,
        address: SocketAddr,
        token: Token,
    ) -> io::Result<Driven> {
        let mut socket = match card {
            Some(card) => {
                bound((card.address(), 0).into(), card.device.as_deref())?.connect(address).await?
            }
            None => TcpStream::connect(address).await?,
        };
        break_if_unanswered(&socket, self.shared.context.stall_timeout)?;
        socket.write_all(&token.consumer).await?;
        let mut answer = Key::default();
        socket.read_exact(&mut answer).await?;
        if answer != token.producer {
            return Err(invalid("what listens there is not the producer"));
        }
        into_driven(socket)
    }
}

/// Not `Unusable`, which the engine is slow to try again: an outage may be brief.
fn unreachable(address: SocketAddr, cause: &io::Error) -> TransportError {
    if kvferry_engine::process::is_shortage(cause) {
        let cause = kvferry_engine::process::explain(cause);
        return TransportError::failed(format!("cannot open a stream: {cause}"));
    }
    TransportError::failed(format!(
        "cannot open a stream to {address}: {cause}; if a firewall lies between, it must let \
         through the producer's `ports`"
    ))
}
