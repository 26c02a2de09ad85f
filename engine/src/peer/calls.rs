//! Questions between hosts, as bytes that the engines carry over their links.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{Links, Peers, out_of_turn};
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::message::{Message, Query, Reply};
use crate::transport::Features;

/// Where calls arrive. Any number of engines may lead to one desk.
#[derive(Clone, Debug, Default)]
pub struct Desk(Arc<Mutex<Option<mpsc::UnboundedSender<Call>>>>);

/// A question from a peer that has the secret, and is trusted no further.
#[derive(Debug)]
pub struct Call {
    /// What it asks.
    pub question: Vec<u8>,
    /// Closes if the caller's link does.
    pub answer: oneshot::Sender<Result<Vec<u8>, Error>>,
}

impl Desk {
    /// The calls from now on, or `None` if another still takes them. A link has a bounded number of
    /// unanswered ones.
    pub fn attend(&self) -> Option<mpsc::UnboundedReceiver<Call>> {
        let mut attendant = self.0.lock();
        attendant.as_ref().is_none_or(|it| it.is_closed()).then(|| {
            let (sender, calls) = mpsc::unbounded_channel();
            *attendant = Some(sender);
            calls
        })
    }

    pub(super) async fn ask(&self, question: Vec<u8>) -> Result<Vec<u8>, Error> {
        let (answer, answered) = oneshot::channel();
        self.0.lock().as_ref().map(|attendant| attendant.send(Call { question, answer }));
        let unattended = || Error::new(ErrorKind::Incompatible, "it has no offload store to share");
        answered.await.unwrap_or_else(|_| Err(unattended()))
    }
}

/// Leads to the desk at one address. It dials when it has no link, and hangs up when dropped.
pub struct Line {
    peers: Arc<Peers>,
    address: SocketAddr,
    links: tokio::sync::Mutex<Option<Links>>,
    hear: Arc<dyn Fn(Message) + Send + Sync>,
}

impl Line {
    pub(crate) fn new(peers: Arc<Peers>, address: SocketAddr) -> Self {
        Self { peers, address, links: None.into(), hear: Arc::new(drop) }
    }

    /// `hear` gets what the peer sends unasked.
    pub(super) fn hearing(self, hear: impl Fn(Message) + Send + Sync + 'static) -> Self {
        Self { hear: Arc::new(hear), ..self }
    }

    /// Asks, and waits for as long as the link lasts. The future works on any executor, and may be
    /// dropped.
    ///
    /// # Errors
    /// The desk's own, or the peer cannot be reached. The question may have arrived all the same.
    pub async fn call(&self, question: Vec<u8>) -> Result<Vec<u8>, Error> {
        let link = self.link().await?;
        if !link.features().contains(Features::CALLS) {
            let message = format!("{} runs an older release, which shares nothing", self.address);
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        match link.query(Query::Call(question.into())).await? {
            Reply::Call(answer) => Ok(answer.into()),
            _ => Err(out_of_turn(&link)),
        }
    }

    pub(super) async fn link(&self) -> Result<Link, Error> {
        let mut links = self.links.lock().await;
        Ok(match links.take().filter(|links| !links[0].is_closed()) {
            Some(open) => links.insert(open)[0].clone(),
            None => links.insert(self.dial().await?)[0].clone(),
        })
    }

    async fn dial(&self) -> Result<Links, Error> {
        let (peers, address, (dialled, outcome)) =
            (self.peers.clone(), self.address, oneshot::channel());
        let hear = self.hear.clone();
        let hear = move |_: &Link, heard: Result<_, _>| heard.into_iter().for_each(&*hear);
        let dial = async move { _ = dialled.send(peers.dial(address, hear).await) };
        self.peers.basics.spawn(dial);
        let stopped = || Error::new(ErrorKind::EngineStopped, "the engine has stopped");
        outcome.await.unwrap_or_else(|_| Err(stopped()))
    }
}
