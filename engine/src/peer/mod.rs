//! The tasks that talk to other engines. They report through callbacks, and know no actor.

pub(crate) mod calls;
mod dial;
mod directories;
mod inspect;
mod plan;
mod read;
mod route;
mod serve;
mod services;

use std::net::SocketAddr;
use std::sync::Arc;

use dashmap::DashMap;

pub(crate) use self::dial::Links;
pub(crate) use self::directories::Directories;
pub(crate) use self::plan::Planner;
pub(crate) use self::read::Reads;
pub(crate) use self::route::Route;
pub(crate) use self::serve::{Heard, Reception, Respondent};
use crate::error::{Error, ErrorKind};
use crate::ids::{LinkId, Numbers};
use crate::link::Link;
use crate::link::network::Network;
use crate::link::secure::{Channel, Handshake, Side};
use crate::link::trust::Trust;
use crate::message::Message;
use crate::shared::Basics;
use crate::telemetry::LINKS;
use crate::ticket::Ticket;
use crate::types::PeerStatus;

/// Opens links, and keeps those that are open.
pub(crate) struct Peers {
    basics: Arc<Basics>,
    trust: Trust,
    network: Arc<dyn Network>,
    /// With whether the peer dialled.
    open: DashMap<LinkId, (Link, bool)>,
    numbers: Numbers,
}

impl Peers {
    pub fn new(basics: Arc<Basics>, trust: Trust, network: Arc<dyn Network>) -> Self {
        Self { basics, trust, network, open: DashMap::new(), numbers: Numbers::default() }
    }

    /// Whether the ticket is authentic, and its address may be dialled.
    pub fn admit(&self, ticket: &Ticket) -> Result<(), Error> {
        self.trust.check(ticket)?;
        self.trust.permit("dialling", ticket.address())
    }

    /// Queues a message, unless the link has gone.
    pub fn send(&self, link: LinkId, message: Message) {
        if let Some(entry) = self.open.get(&link) {
            entry.0.send(message);
        }
    }

    pub fn close_inbound(&self) {
        self.open.iter().filter(|entry| entry.1).for_each(|entry| entry.0.close());
    }

    pub fn close_all(&self) {
        self.open.iter().for_each(|entry| entry.0.close());
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn statuses(&self) -> Vec<PeerStatus> {
        let statuses =
            self.open.iter().map(|it| PeerStatus { address: it.0.peer(), inbound: it.1 });
        let mut statuses = Vec::from_iter(statuses);
        statuses.sort_by_key(|peer| (peer.inbound, peer.address));
        statuses
    }

    fn handshake(&self, side: Side) -> Handshake<'_> {
        Handshake::new(side, &self.trust, self.basics.config.peer_timeout)
    }

    /// Runs a link on a task of its own. `hear` gets each message, and last the reason for its end.
    fn run_link(
        self: &Arc<Self>,
        channel: Channel,
        peer: SocketAddr,
        inbound: bool,
        mut hear: impl FnMut(&Link, Result<Message, Error>) + Send + 'static,
    ) -> Link {
        let link = Link::new(LinkId(self.numbers.next()), peer, channel.features);
        self.open.insert(link.id(), (link.clone(), inbound));
        let direction = if inbound { "inbound" } else { "outbound" };
        self.basics.telemetry.count(LINKS, &[("direction", direction)]);
        let (peers, running) = (self.clone(), link.clone());
        self.basics.spawn(async move {
            let patience = peers.basics.config.peer_timeout;
            let why = running.pump(channel, patience, |message| hear(&running, Ok(message))).await;
            tracing::debug!(why = ?why.to_string(), "a link ended");
            hear(&running, Err(why));
            drop(hear);
            peers.open.remove(&running.id());
        });
        link
    }

    /// Bounds a wait for the engine at `peer`.
    async fn patiently<T>(
        &self,
        peer: SocketAddr,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let patience = self.basics.config.peer_timeout;
        tokio::time::timeout(patience, work).await.unwrap_or_else(|_| {
            let message = format!("{peer} did not answer within {patience:?}");
            Err(Error::new(ErrorKind::PeerLost, message))
        })
    }
}

fn out_of_turn(link: &Link) -> Error {
    link.lost("it replied to another question than was asked")
}
