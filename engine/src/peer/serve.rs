//! Answering engines that dial this one.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Peers;
use super::calls::Desk;
use super::services::Services;
use crate::config::limits::SERVICES_PER_LINK;
use crate::error::{Error, ErrorKind};
use crate::ids::{HoldId, Incarnation, LinkId};
use crate::link::Link;
use crate::link::network::{Listener, Stream};
use crate::link::secure::{Handshake, Side};
use crate::message::{Ask, Listing, Message, Order, Query, Reply, Report, Request, Seek};
use crate::process::{Lobby, Stranger};
use crate::shared::grants::GrantTable;
use crate::shared::transports::CacheSlot;
use crate::telemetry::REFUSED_LINKS;
use crate::ticket::Seal;
use crate::transport::Features;
use crate::types::Status;

/// Refusals for one reason are logged as warnings no more often, since a scanner makes many.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What a link brings that concerns this engine's holds.
pub(crate) enum Heard {
    Request(Request),
    Seek(Seek),
    Listing(Listing),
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

    fn give_up(&self, hold: HoldId, seal: Seal);

    /// No addresses means that the engine is its own only rank.
    async fn ranks(&self) -> Result<(Incarnation, Vec<SocketAddr>), Error>;

    async fn status(&self) -> Result<Status, Error>;

    fn set_draining(&self, draining: bool) -> Result<(), Error>;

    /// Returns how many holds the request had.
    async fn withdraw(&self, request: Arc<str>) -> Result<usize, Error>;
}

pub(crate) struct Reception {
    pub peers: Arc<Peers>,
    pub cache: Arc<CacheSlot>,
    pub grants: Arc<GrantTable>,
    pub engine: Arc<dyn Respondent>,
    pub desk: Desk,
}

impl Reception {
    pub async fn accept(self: Arc<Self>, mut listener: Box<dyn Listener>) {
        let basics = &self.peers.basics;
        let seats =
            Arc::new(Semaphore::new(basics.config.limits.peers.min(Semaphore::MAX_PERMITS)));
        let (mut lobby, warned_at) = (Lobby::default(), Arc::new(Mutex::new(HashMap::new())));
        let greet = |(stream, peer), stranger: Arc<Stranger>| {
            let (reception, seats, warned_at) = (self.clone(), seats.clone(), warned_at.clone());
            async move {
                if let Err(error) = reception.greet(stream, peer, &stranger, seats).await {
                    reception.report(peer, &error, &mut warned_at.lock());
                }
            }
        };
        let accepting = async {
            loop {
                lobby.receive(listener.accept().await, greet).await;
            }
        };
        tokio::select! {
            _ = basics.health.halted() => {}
            () = accepting => {}
        }
    }

    fn report(&self, peer: SocketAddr, error: &Error, warned_at: &mut HashMap<ErrorKind, Instant>) {
        self.peers.basics.telemetry.count(REFUSED_LINKS, &[("reason", error.kind().name())]);
        // A health probe connects and hangs up.
        if error.kind() == ErrorKind::PeerLost {
            return tracing::debug!(%peer, %error, "a connection ended before it was a link");
        }
        if warned_at.get(&error.kind()).is_some_and(|at| at.elapsed() < WARNING_INTERVAL) {
            tracing::debug!(%peer, %error, "refused a link");
        } else {
            tracing::warn!(%peer, %error, "refused a link");
            warned_at.insert(error.kind(), Instant::now());
        }
    }

    async fn greet(
        self: &Arc<Self>,
        stream: Box<dyn Stream>,
        peer: SocketAddr,
        stranger: &Stranger,
        seats: Arc<Semaphore>,
    ) -> Result<(), Error> {
        let side = Side::Listener { full: seats.available_permits() == 0 };
        let handshake = Handshake { stranger: Some(stranger), ..self.peers.handshake(side) };
        let channel = self.peers.patiently(peer, handshake.run(stream)).await?;
        let seat = (seats.try_acquire_owned())
            .map_err(|_| Error::new(ErrorKind::Overloaded, "`limits.peers` is reached"))?;
        let mut guest = Guest {
            reception: self.clone(),
            services: Services::default(),
            queries: Arc::new(Semaphore::new(SERVICES_PER_LINK)),
            has_warned: false,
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
    has_warned: bool,
    _seat: OwnedSemaphorePermit,
}

impl Guest {
    fn hear(&mut self, link: &Link, heard: Result<Message, Error>) {
        let engine = &self.reception.engine;
        match heard {
            Ok(Message::Request(request)) => self.request(link, request),
            Ok(Message::Seek(seek)) => engine.hear(link.id(), Heard::Seek(seek)),
            Ok(Message::List(listing)) => engine.hear(link.id(), Heard::Listing(listing)),
            Ok(Message::Report(report)) => engine.hear(link.id(), Heard::Report(report)),
            Ok(Message::Query { id, query }) => self.query(link, id, query),
            Ok(Message::CloseService(service)) => self.services.close(service),
            Ok(_) => link.close(),
            Err(_) => engine.hear(link.id(), Heard::Lost),
        }
    }

    /// It is the consumer that compares fingerprints, and one of the first release cannot.
    fn request(&mut self, link: &Link, request: Request) {
        if !link.features().contains(Features::FINGERPRINTS) {
            let is_refused = self.reception.peers.basics.config.require_fingerprint;
            if matches!(request.ask, Ask::Claim(_)) && !mem::replace(&mut self.has_warned, true) {
                let outcome = if is_refused { "is refused" } else { "goes by the model's name" };
                let consumer = link.peer();
                tracing::warn!(%consumer, "a consumer cannot compare fingerprints, and {outcome}");
            }
            let cause = "the producer has `require_fingerprint` set; upgrade this consumer";
            if is_refused && matches!(request.ask, Ask::Claim(_) | Ask::Read(_)) {
                let refusal = request.ask.refusal(Error::new(ErrorKind::Incompatible, cause));
                return refusal.into_iter().for_each(|answer| link.send(Message::Answer(answer)));
            }
        }
        self.reception.engine.hear(link.id(), Heard::Request(request));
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
            Query::SetDraining(draining) => self.reply(link, id, async move {
                reception.engine.set_draining(draining)?;
                reception.engine.status().await.map(Reply::Status)
            }),
            Query::Withdraw { request } => self.reply(link, id, async move {
                Ok(Reply::Withdrawn { holds: reception.engine.withdraw(request).await? })
            }),
            Query::Call(question) => self.reply(link, id, async move {
                Ok(Reply::Call(reception.desk.ask(question.into()).await?.into()))
            }),
            Query::Transport { service, name, request } => {
                let answer = self.services.call(&reception, link, service, &name, request);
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
