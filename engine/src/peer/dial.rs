//! Reaching other engines: a producer's ranks, or this rank's scheduler.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::{Heard, Peers, Respondent, out_of_turn};
use crate::config::limits::RANKS;
use crate::error::{Error, ErrorKind};
use crate::ids::{Incarnation, ProducerId};
use crate::link::Link;
use crate::link::secrets::LinkKey;
use crate::link::secure::{Channel, Handshake, Side};
use crate::message::{Answer, Message, Query, Reply};
use crate::process;
use crate::transport::Features;

const FIRST_REDIAL: Duration = Duration::from_millis(5);
const SLOWEST_REDIAL: Duration = Duration::from_millis(250);

/// Links that are closed when this is dropped.
pub(crate) struct Links(Vec<Link>);

impl Deref for Links {
    type Target = [Link];

    fn deref(&self) -> &[Link] {
        &self.0
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.0.iter().for_each(Link::close);
    }
}

impl Peers {
    /// Opens one link.
    pub(super) async fn dial(
        self: &Arc<Self>,
        address: SocketAddr,
        hear: impl FnMut(&Link, Result<Message, Error>) + Send + 'static,
    ) -> Result<Links, Error> {
        self.trust.permit("dialling", address)?;
        let opening = async {
            let keys = self.trust.link_keys();
            let mut outcome = self.open_channel(address, keys[0]).await;
            // During a rotation the peer may have only the other secret.
            if outcome.as_ref().is_err_and(|why| why.kind() == ErrorKind::Untrusted)
                && let [_, other] = keys[..]
            {
                outcome = self.open_channel(address, other).await;
            }
            outcome.map_err(|why| Error::new(why.kind(), format!("cannot reach {address}: {why}")))
        };
        let channel = self.patiently(address, opening).await?;
        Ok(Links(vec![self.run_link(channel, address, false, hear)]))
    }

    async fn open_channel(&self, address: SocketAddr, key: LinkKey) -> Result<Channel, Error> {
        let stream = self.network.dial(address).await.map_err(|error| {
            let is_ours = process::is_shortage(&error);
            let kind = if is_ours { ErrorKind::Overloaded } else { ErrorKind::PeerLost };
            Error::new(kind, process::explain(&error))
        })?;
        Handshake { keys: vec![key], ..self.handshake(Side::Dialler) }.run(stream).await
    }

    pub(super) async fn ask_ranks(
        &self,
        link: &Link,
    ) -> Result<(Incarnation, Vec<SocketAddr>), Error> {
        match self.patiently(link.peer(), link.query(Query::Ranks)).await? {
            Reply::Ranks { instance, addresses } if addresses.len() <= RANKS as usize => {
                Ok((instance, addresses))
            }
            _ => Err(out_of_turn(link)),
        }
    }

    /// Links to each of a producer's ranks, in order. `hear` gets their answers, and their loss.
    /// Of a producer that is not known, only the scheduler is reached.
    pub async fn reach_ranks(
        self: &Arc<Self>,
        producer: ProducerId,
        hear: impl Fn(u32, Result<Answer, Error>) + Clone + Send + Sync + 'static,
    ) -> Result<Links, Error> {
        let as_rank = |rank| {
            let hear = hear.clone();
            move |link: &Link, heard| match heard {
                Ok(Message::Answer(answer)) => hear(rank, Ok(answer)),
                Ok(_) => {}
                Err(_) if link.was_closed_here() => {}
                Err(error) => hear(rank, Err(error)),
            }
        };
        let links = self.dial(producer.address, as_rank(0)).await?;
        if !producer.is_known() {
            return only_with_keys(links);
        }
        let (instance, addresses) = self.ask_ranks(&links[0]).await?;
        if instance != producer.instance {
            let message = format!("the ticket is from an earlier run of {}", producer.address);
            return Err(Error::new(ErrorKind::StaleTicket, message));
        }
        if addresses.is_empty() {
            return Ok(links);
        }
        let ranks = (0..).zip(addresses).map(|(rank, address)| self.dial(address, as_rank(rank)));
        // The scheduler has no more to say, and its link is dropped.
        let ranks = try_join_all(ranks).await?;
        Ok(Links(ranks.into_iter().flat_map(|mut rank| std::mem::take(&mut rank.0)).collect()))
    }

    /// Keeps this rank linked to its scheduler, which may start later, or start again.
    pub async fn stay_joined(self: Arc<Self>, scheduler: SocketAddr, engine: Arc<dyn Respondent>) {
        let (mut pause, mut last_error) = (FIRST_REDIAL, None);
        while self.basics.health.check().is_ok() {
            let ((lost, mut ended), listener) = (mpsc::channel(1), engine.clone());
            let hear = move |link: &Link, heard| match heard {
                Ok(Message::Order(order)) => listener.hear(link.id(), Heard::Order(order)),
                Ok(_) => {}
                Err(_) => {
                    listener.hear(link.id(), Heard::Lost);
                    let _ = lost.try_send(());
                }
            };
            match self.dial(scheduler, hear).await {
                Ok(links) => {
                    engine.hear(links[0].id(), Heard::Scheduler);
                    ended.recv().await;
                    (pause, last_error) = (FIRST_REDIAL, None);
                }
                Err(error) if last_error.as_ref() == Some(&error) => {}
                Err(error) => {
                    match error.kind() {
                        ErrorKind::PeerLost => tracing::info!(%error, "waiting for the scheduler"),
                        _ => tracing::error!(%error, "cannot join the scheduler"),
                    }
                    last_error = Some(error);
                }
            }
            tokio::time::sleep(pause).await;
            pause = SLOWEST_REDIAL.min(pause * 2);
        }
    }
}

fn only_with_keys(links: Links) -> Result<Links, Error> {
    if links[0].features().contains(Features::KEYS) {
        return Ok(links);
    }
    let message = format!("{} is of a release whose offers have no keys", links[0].peer());
    Err(Error::new(ErrorKind::Incompatible, message))
}
