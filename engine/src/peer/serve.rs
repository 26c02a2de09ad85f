//! Answering engines that dial this one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::services::Services;
use super::status;
use crate::actors::LedgerInput;
use crate::config::limits::SERVICES_PER_LINK;
use crate::link::Link;
use crate::link::network::{Listener, Stream};
use crate::link::secure::Side;
use crate::protocol::{ledger, roster};
use crate::runtime::Runtime;
use crate::telemetry::REFUSED_LINKS;
use crate::wire::{Message, Query, Reply};
use crate::{Error, ErrorKind, Role};

/// After a failed `accept`, typically for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) async fn accept(runtime: Arc<Runtime>, mut listener: Box<dyn Listener>) {
    // Strangers have a budget of their own, so that they cannot take a peer's place.
    let limit = runtime.config().limits.peers.min(Semaphore::MAX_PERMITS / 2);
    let (strangers, peers) = (Arc::new(Semaphore::new(2 * limit)), Arc::new(Semaphore::new(limit)));
    loop {
        let accepted = tokio::select! {
            _ = runtime.setup.health.halted() => return,
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, peer)) = accepted else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(stranger) = strangers.clone().try_acquire_owned() else {
            runtime
                .setup
                .telemetry
                .count(REFUSED_LINKS, &[("reason", ErrorKind::Overloaded.name())]);
            continue;
        };
        let (greeter, peers) = (runtime.clone(), peers.clone());
        runtime.spawn(async move {
            if let Err(error) = greet(&greeter, stream, peer, peers).await {
                tracing::warn!(%peer, %error, "refused a link");
                greeter.setup.telemetry.count(REFUSED_LINKS, &[("reason", error.kind().name())]);
            }
            drop(stranger);
        });
    }
}

async fn greet(
    runtime: &Arc<Runtime>,
    stream: Box<dyn Stream>,
    peer: SocketAddr,
    peers: Arc<Semaphore>,
) -> Result<(), Error> {
    let side = Side::Listener { full: peers.available_permits() == 0 };
    let channel = runtime.patiently(peer, runtime.secure(stream, side)).await?;
    let seat = (peers.try_acquire_owned())
        .map_err(|_| Error::new(ErrorKind::Overloaded, "`limits.peers` is reached"))?;
    let mut guest = Guest {
        runtime: runtime.clone(),
        services: Services::default(),
        queries: Arc::new(Semaphore::new(SERVICES_PER_LINK)),
        _seat: seat,
    };
    runtime.run_link(channel, peer, true, move |link, heard| guest.hear(link, heard));
    Ok(())
}

/// What one inbound link holds.
struct Guest {
    runtime: Arc<Runtime>,
    services: Services,
    queries: Arc<Semaphore>,
    _seat: tokio::sync::OwnedSemaphorePermit,
}

impl Guest {
    fn hear(&mut self, link: &Link, heard: Result<Message, Error>) {
        let ledger = &self.runtime.actors.ledger;
        match heard {
            Ok(Message::Request(request)) => {
                ledger.post(ledger::Input::Request(link.id(), request).into());
            }
            Ok(Message::Report(report)) => {
                ledger.post(LedgerInput::Roster(roster::Input::Report(link.id(), report)));
            }
            Ok(Message::Query { id, query }) => self.query(link, id, query),
            Ok(Message::CloseService(service)) => self.services.close(service),
            Ok(_) => link.close(),
            Err(_) => ledger.post(LedgerInput::LinkLost(link.id())),
        }
    }

    fn query(&mut self, link: &Link, id: u64, query: Query) {
        let runtime = self.runtime.clone();
        match query {
            Query::Ranks => self.reply(link, id, async move { ranks(&runtime).await }),
            Query::Card => self.reply(link, id, async move {
                let refusal = || Error::new(ErrorKind::Withdrawn, "the producer rank has no cache");
                Ok(Reply::Card(runtime.cache().map_err(|_| refusal())?.card.clone()))
            }),
            Query::Status => {
                self.reply(link, id, async move { status(&runtime).await.map(Reply::Status) })
            }
            Query::Transport { service, name, request } => {
                let answer = self.services.call(&runtime, link.id(), service, &name, request);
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
            return link.send(&Message::Reply { id, reply });
        };
        let link = link.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                reply = reply => {
                    link.send(&Message::Reply { id, reply: reply.unwrap_or_else(Reply::Refused) });
                }
                () = link.closed() => {}
            }
            drop(permit);
        });
    }
}

async fn ranks(runtime: &Runtime) -> Result<Reply, Error> {
    let instance = runtime.setup.incarnation;
    let Role::Scheduler { ranks } = runtime.setup.role else {
        return Ok(Reply::Ranks { instance, addresses: Vec::new() });
    };
    // Half the time that the asker is likely to wait, so that it hears the reason.
    let mut published = runtime.published.ranks.subscribe();
    let _ = timeout(runtime.config().peer_timeout / 2, published.wait_for(Option::is_some)).await;
    let addresses = published.borrow().clone().ok_or_else(|| {
        let message = format!("not all {ranks} ranks of {} have joined it", runtime.address);
        Error::new(ErrorKind::PeerLost, message)
    })?;
    Ok(Reply::Ranks { instance, addresses })
}
