//! The producer's end of a connection: hands out its tokens, and owns the streams that they open.

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use kvferry_engine::transport::{Grants, Service, TransportError, async_trait};
use parking_lot::Mutex;

use crate::Shared;
use crate::cipher::{Cipher, Keys, StreamSecret};
use crate::greeting::{self, Admission, Encryption, ONLY_ENCRYPTED, Terms, Wishes};
use crate::listener::Invitation;
use crate::payload::Memory;
use crate::pool::{Handle, Seat};
use crate::sender::Sender;
use crate::socket::Driven;
use crate::wire::{Hello, MAX_STREAMS, Token, VERSION, Welcome};

pub(crate) struct TcpService {
    this: Weak<Self>,
    shared: Arc<Shared>,
    memory: Arc<Memory>,
    grants: Arc<dyn Grants>,
    tokens: OnceLock<Vec<Token>>,
    streams: Mutex<Vec<Handle>>,
}

impl TcpService {
    pub fn new(shared: Arc<Shared>, memory: Arc<Memory>, grants: Arc<dyn Grants>) -> Arc<Self> {
        let (tokens, streams) = Default::default();
        Arc::new_cyclic(|this| Self { this: this.clone(), shared, memory, grants, tokens, streams })
    }

    pub fn adopt(&self, socket: Driven, keys: Option<Keys>, seat: Seat) -> io::Result<()> {
        let sender = Sender::new(socket, keys, self.memory.clone(), self.grants.clone());
        self.streams.lock().push(self.shared.pool.drive(seat, sender)?);
        Ok(())
    }
}

#[async_trait]
impl Service for TcpService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let (Hello { version, streams }, Wishes { cipher }) = greeting::decode(&request)
            .ok_or_else(|| TransportError::failed("the greeting is malformed"))?;
        if version != VERSION {
            return Err(TransportError::Unusable(format!(
                "the consumer speaks version {version} of the tcp transport, the producer {VERSION}"
            )));
        }
        if !(1..=MAX_STREAMS).contains(&streams) {
            return Err(TransportError::failed(format!(
                "a connection has 1 to {MAX_STREAMS} streams, not {streams}"
            )));
        }
        let Shared { listener, pool, encrypt, .. } = &*self.shared;
        if *encrypt && cipher.is_none() {
            return Err(TransportError::unusable(ONLY_ENCRYPTED));
        }
        let port = listener.port().map_err(|cause| {
            let cause = kvferry_engine::process::explain(&cause);
            TransportError::Unusable(format!("the producer cannot listen for streams: {cause}"))
        })?;

        let tokens = (0..streams).map(|_| Token::random()).collect::<Result<Vec<_>, _>>();
        let tokens = tokens.map_err(TransportError::failed)?;
        let terms = Terms { encryption: cipher.map(|it| encryption(it, streams)).transpose()? };
        let answer = greeting::encode(&Welcome { port, tokens: tokens.clone() }, &terms)?;
        self.tokens
            .set(tokens.clone())
            .map_err(|_| TransportError::failed("the connection has had its tokens"))?;
        let admissions = Admission::of_each(tokens, terms.encryption);
        for (Admission { token, keys }, seat) in admissions.into_iter().zip(pool.reserve(streams)) {
            listener.invite(Invitation { token, keys, service: self.this.clone(), seat });
        }
        Ok(answer)
    }
}

fn encryption(wished: Cipher, streams: usize) -> Result<Encryption, TransportError> {
    let secrets = (0..streams).map(|_| StreamSecret::random()).collect::<Result<_, _>>();
    let secrets = secrets.map_err(TransportError::failed)?;
    Ok(Encryption { cipher: Cipher::fastest_here().agreed_with(wished), secrets })
}

impl Drop for TcpService {
    fn drop(&mut self) {
        self.tokens
            .get()
            .into_iter()
            .flatten()
            .for_each(|token| self.shared.listener.revoke(token));
    }
}
