//! Answering engines that dial this one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use super::Peers;
use super::services::Services;
use crate::config::limits::SERVICES_PER_LINK;
use crate::error::{Error, ErrorKind};
use crate::ids::{Incarnation, LinkId};
use crate::link::Link;
use crate::link::network::{Listener, Stream};
use crate::link::secure::Side;
use crate::message::{Message, Order, Query, Reply, Report, Request};
use crate::shared::grants::GrantTable;
use crate::shared::transports::CacheSlot;
use crate::telemetry::REFUSED_LINKS;
use crate::types::Status;

/// After a failed `accept`, typically for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What a link brings that concerns this engine's holds.
pub(crate) enum Heard {
    Request(Request),
    Report(Report),
    /// The link is new, and leads to this rank's scheduler.
    Scheduler,
    Order(Order),
    Lost,
}

/// The rest of the engine, as its links see it.
#[async_trait]
pub(crate) trait Respondent: Send + Sync {
    fn hear(&self, link: LinkId, heard: Heard);

    /// No addresses means that the engine is its own only rank.
    async fn ranks(&self) -> Result<(Incarnation, Vec<SocketAddr>), Error>;

    async fn status(&self) -> Result<Status, Error>;
}

pub(crate) struct Reception {
    pub peers: Arc<Peers>,
    pub cache: Arc<CacheSlot>,
    pub grants: Arc<GrantTable>,
    pub engine: Arc<dyn Respondent>,
}

impl Reception {
    pub async fn accept(self: Arc<Self>, mut listener: Box<dyn Listener>) {
        let basics = &self.peers.basics;
        // Strangers have a budget of their own, so that they cannot take a peer's place.
        let limit = basics.config.limits.peers.min(Semaphore::MAX_PERMITS / 2);
        let (strangers, seats) =
            (Arc::new(Semaphore::new(2 * limit)), Arc::new(Semaphore::new(limit)));
        loop {
            let accepted = tokio::select! {
                _ = basics.health.halted() => return,
                accepted = listener.accept() => accepted,
            };
            let Ok((stream, peer)) = accepted else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let Ok(stranger) = strangers.clone().try_acquire_owned() else {
                self.count_refusal(ErrorKind::Overloaded);
                continue;
            };
            let (reception, seats) = (self.clone(), seats.clone());
            basics.spawn(async move {
                if let Err(error) = reception.greet(stream, peer, seats).await {
                    tracing::warn!(%peer, %error, "refused a link");
                    reception.count_refusal(error.kind());
                }
                drop(stranger);
            });
        }
    }

    fn count_refusal(&self, reason: ErrorKind) {
        self.peers.basics.telemetry.count(REFUSED_LINKS, &[("reason", reason.name())]);
    }

    async fn greet(
        self: &Arc<Self>,
        stream: Box<dyn Stream>,
        peer: SocketAddr,
        seats: Arc<Semaphore>,
    ) -> Result<(), Error> {
        let side = Side::Listener { full: seats.available_permits() == 0 };
        let channel = self.peers.patiently(peer, self.peers.secure(stream, side)).await?;
        let seat = (seats.try_acquire_owned())
            .map_err(|_| Error::new(ErrorKind::Overloaded, "`limits.peers` is reached"))?;
        let mut guest = Guest {
            reception: self.clone(),
            services: Services::default(),
            queries: Arc::new(Semaphore::new(SERVICES_PER_LINK)),
            _seat: seat,
        };
        self.peers.run_link(channel, peer, true, move |link, heard| guest.hear(link, heard));
        Ok(())
    }
}

/// What one inbound link holds.
struct Guest {
    reception: Arc<Reception>,
    services: Services,
    queries: Arc<Semaphore>,
    _seat: OwnedSemaphorePermit,
}

impl Guest {
    fn hear(&mut self, link: &Link, heard: Result<Message, Error>) {
        let engine = &self.reception.engine;
        match heard {
            Ok(Message::Request(request)) => engine.hear(link.id(), Heard::Request(request)),
            Ok(Message::Report(report)) => engine.hear(link.id(), Heard::Report(report)),
            Ok(Message::Query { id, query }) => self.query(link, id, query),
            Ok(Message::CloseService(service)) => self.services.close(service),
            Ok(_) => link.close(),
            Err(_) => engine.hear(link.id(), Heard::Lost),
        }
    }

    fn query(&mut self, link: &Link, id: u64, query: Query) {
        let reception = self.reception.clone();
        match query {
            Query::Ranks => self.reply(link, id, async move {
                let (instance, addresses) = reception.engine.ranks().await?;
                Ok(Reply::Ranks { instance, addresses })
            }),
            Query::Card => self.reply(link, id, async move {
                let refusal =
                    |_| Error::new(ErrorKind::Withdrawn, "the producer rank has no cache");
                Ok(Reply::Card(reception.cache.get().map_err(refusal)?.card.clone()))
            }),
            Query::Status => {
                self.reply(
                    link,
                    id,
                    async move { reception.engine.status().await.map(Reply::Status) },
                );
            }
            Query::Transport { service, name, request } => {
                let answer = self.services.call(&reception, link.id(), service, &name, request);
                self.reply(link, id, async move { Ok(Reply::Transport(answer.await)) });
            }
        }
    }

    fn reply(
        &self,
        link: &Link,
        id: u64,
        reply: impl Future<Output = Result<Reply, Error>> + Send + 'static,
    ) {
        let Ok(permit) = self.queries.clone().try_acquire_owned() else {
            let message = format!("{SERVICES_PER_LINK} questions on this link are unanswered");
            let reply = Reply::Refused(Error::new(ErrorKind::Overloaded, message));
            return link.send(Message::Reply { id, reply });
        };
        let link = link.clone();
        self.reception.peers.basics.spawn(async move {
            tokio::select! {
                biased;
                reply = reply => {
                    link.send(Message::Reply { id, reply: reply.unwrap_or_else(Reply::Refused) });
                }
                () = link.closed() => {}
            }
            drop(permit);
        });
    }
}
