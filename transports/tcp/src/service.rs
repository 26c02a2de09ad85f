//! The producer's end of a connection: hands out its tokens, and owns the streams that they open.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use kvferry_engine::transport::{Grants, Service, TransportError, async_trait};
use parking_lot::Mutex;

use crate::Shared;
use crate::cards::Card;
use crate::cipher::{Cipher, Keys, StreamSecret};
use crate::greeting::{self, Admission, Encryption, ONLY_ENCRYPTED, Terms, Wishes};
use crate::listener::{Invitation, Listener};
use crate::payload::Memory;
use crate::pool::{Handle, Seat};
use crate::sender::Sender;
use crate::socket::Driven;
use crate::wire::{
    EXPRESS_STREAMS, Hello, MAX_RAIL_STREAMS, MAX_RAILS, MAX_STREAMS, Token, VERSION, Welcome,
};

pub(crate) struct TcpService {
    shared: Arc<Shared>,
    memory: Arc<Memory>,
    grants: Arc<dyn Grants>,
    /// By their pair of cards. Those at the control link's address have none.
    streams: Mutex<HashMap<Option<[usize; 2]>, Arc<Streams>>>,
}

/// The streams of one greeting. Dropping this closes them, and revokes the tokens that are left.
pub(crate) struct Streams {
    shared: Arc<Shared>,
    memory: Arc<Memory>,
    grants: Arc<dyn Grants>,
    listener: Arc<Listener>,
    tokens: Vec<Token>,
    open: Mutex<Vec<Handle>>,
}

impl TcpService {
    pub fn new(shared: Arc<Shared>, memory: Arc<Memory>, grants: Arc<dyn Grants>) -> Self {
        Self { shared, memory, grants, streams: Mutex::default() }
    }

    /// Where these streams may arrive.
    fn listener(
        &self,
        pair: Option<[usize; 2]>,
        streams: usize,
    ) -> Result<&Arc<Listener>, TransportError> {
        let (listener, most) = match pair {
            None if self.streams.lock().contains_key(&None) => {
                return Err(TransportError::failed("the connection has had its tokens"));
            }
            None => (Some(&self.shared.listener), MAX_STREAMS),
            Some([theirs, ours]) => (
                self.shared.rail_listeners.get(ours).filter(|_| theirs < MAX_RAILS),
                MAX_RAIL_STREAMS + EXPRESS_STREAMS,
            ),
        };
        if !(1..=most).contains(&streams) {
            return Err(TransportError::failed(format!(
                "a connection has 1 to {most} streams, not {streams}"
            )));
        }
        listener.ok_or_else(|| TransportError::failed("there is no such rail"))
    }
}

impl Streams {
    pub fn adopt(&self, socket: Driven, keys: Option<Keys>, seat: Seat) -> io::Result<()> {
        let sender = Sender::new(socket, keys, self.memory.clone(), self.grants.clone());
        self.open.lock().push(self.shared.pool.drive(seat, sender)?);
        Ok(())
    }
}

#[async_trait]
impl Service for TcpService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let (Hello { version, streams }, Wishes { cipher, pair }) = greeting::decode(&request)
            .ok_or_else(|| TransportError::failed("the greeting is malformed"))?;
        if version != VERSION {
            return Err(TransportError::Unusable(format!(
                "the consumer speaks version {version} of the tcp transport, the producer {VERSION}"
            )));
        }
        let (Self { shared, memory, grants, .. }, listener) = (self, self.listener(pair, streams)?);
        if shared.context.encrypt && cipher.is_none() {
            return Err(TransportError::unusable(ONLY_ENCRYPTED));
        }
        let port = listener.port().map_err(|cause| {
            let cause = kvferry_engine::process::explain(&cause);
            TransportError::Unusable(format!("the producer cannot listen for streams: {cause}"))
        })?;

        let tokens = (0..streams).map(|_| Token::random()).collect::<Result<Vec<_>, _>>();
        let tokens = tokens.map_err(TransportError::failed)?;
        let terms = Terms {
            encryption: cipher.map(|it| encryption(it, streams)).transpose()?,
            rails: shared.cards.iter().filter(|_| pair.is_none()).map(Card::address).collect(),
        };
        let answer = greeting::encode(&Welcome { port, tokens: tokens.clone() }, &terms)?;
        let admissions = Admission::of_each(tokens.clone(), terms.encryption);
        let seats = shared.pool.reserve(streams);
        let (shared, memory, grants) = (shared.clone(), memory.clone(), grants.clone());
        let (listener, open) = (listener.clone(), Mutex::default());
        let streams = Arc::new(Streams { shared, memory, grants, listener, tokens, open });
        for (Admission { token, keys }, seat) in admissions.into_iter().zip(seats) {
            let invitation = Invitation { token, keys, streams: Arc::downgrade(&streams), seat };
            streams.listener.invite(invitation);
        }
        self.streams.lock().insert(pair, streams);
        Ok(answer)
    }
}

fn encryption(wished: Cipher, streams: usize) -> Result<Encryption, TransportError> {
    let secrets = (0..streams).map(|_| StreamSecret::random()).collect::<Result<_, _>>();
    let secrets = secrets.map_err(TransportError::failed)?;
    Ok(Encryption { cipher: Cipher::fastest_here().agreed_with(wished), secrets })
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.tokens.iter().for_each(|token| self.listener.revoke(token));
    }
}
