//! The control link: an authenticated, encrypted stream of messages between two engines.

mod codec;
mod credentials;
pub(crate) mod network;
mod pump;
#[cfg(test)]
mod recorded;
pub(crate) mod rotation;
pub(crate) mod secrets;
pub(crate) mod secure;
#[cfg(test)]
mod tests;
pub(crate) mod trust;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

#[cfg(feature = "testing")]
pub(crate) use self::codec::{Decoder, encode};
use crate::config::limits::BACKLOG_BYTES;
use crate::error::{Error, ErrorKind};
use crate::ids::{LinkId, Numbers};
use crate::message::{Message, Query, Reply};
use crate::transport::Features;

/// The sending half of a link. No method waits for the peer to read.
#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

struct Shared {
    id: LinkId,
    peer: SocketAddr,
    features: Features,
    numbers: Numbers,
    state: Mutex<State>,
    /// There is something to send.
    wake: Notify,
    closing: Notify,
}

#[derive(Default)]
struct State {
    /// Encoded only as the peer reads, so that a burst of long block tables takes no memory.
    backlog: Vec<Message>,
    backlog_bytes: usize,
    /// A frame of the link's own, to go before the backlog.
    proofs: Vec<u8>,
    queries: HashMap<u64, oneshot::Sender<Reply>>,
    closed: Option<Error>,
    closed_here: bool,
}

impl Link {
    pub fn new(id: LinkId, peer: SocketAddr, features: Features) -> Self {
        let (numbers, state, wake, closing) = Default::default();
        Self(Arc::new(Shared { id, peer, features, numbers, state, wake, closing }))
    }

    pub fn id(&self) -> LinkId {
        self.0.id
    }

    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// What the peer's release can do.
    pub fn features(&self) -> Features {
        self.0.features
    }

    /// A number that nothing else on this link has.
    pub fn next_number(&self) -> u64 {
        self.0.numbers.next()
    }

    /// Queues a message. On a closed link it is dropped.
    pub fn send(&self, message: Message) {
        let mut state = self.0.state.lock();
        if state.closed.is_some() {
            return;
        }
        state.backlog_bytes += message.own_bytes();
        state.backlog.push(message);
        if state.backlog_bytes > BACKLOG_BYTES {
            state.backlog = Vec::new();
            drop(state);
            return self.close_with(self.lost("it has stopped reading"));
        }
        self.0.wake.notify_one();
    }

    /// Asks, and waits for as long as the link lasts. The future may be dropped.
    pub async fn query(&self, query: Query) -> Result<Reply, Error> {
        struct Forget<'a>(&'a Link, u64);
        impl Drop for Forget<'_> {
            fn drop(&mut self) {
                self.0.0.state.lock().queries.remove(&self.1);
            }
        }

        let (id, (sender, receiver)) = (self.next_number(), oneshot::channel());
        let _forget = Forget(self, id);
        {
            let mut state = self.0.state.lock();
            if let Some(error) = &state.closed {
                return Err(error.clone());
            }
            state.queries.insert(id, sender);
        }
        self.send(Message::Query { id, query });
        match receiver.await {
            Ok(Reply::Refused(error)) => Err(error),
            Ok(reply) => Ok(reply),
            Err(_) => Err(self.why_closed()),
        }
    }

    /// Sends what is queued, then hangs up.
    pub fn close(&self) {
        self.0.state.lock().closed_here = true;
        self.close_with(self.lost("this side closed the link"));
    }

    pub async fn closed(&self) {
        let closing = self.0.closing.notified();
        if !self.is_closed() {
            closing.await;
        }
    }

    pub fn is_closed(&self) -> bool {
        self.0.state.lock().closed.is_some()
    }

    pub fn was_closed_here(&self) -> bool {
        self.0.state.lock().closed_here
    }

    pub fn lost(&self, why: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::PeerLost, format!("lost {}: {why}", self.peer()))
    }

    fn why_closed(&self) -> Error {
        self.0.state.lock().closed.clone().unwrap_or_else(|| self.lost("it did not reply"))
    }

    fn close_with(&self, error: Error) {
        let mut state = self.0.state.lock();
        state.closed.get_or_insert(error);
        state.queries.clear();
        self.0.wake.notify_one();
        self.0.closing.notify_waiters();
    }
}
