//! Reaching other engines: a producer's ranks, or this rank's scheduler.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::{Route, out_of_turn};
use crate::actors::{LedgerInput, ProducerId};
use crate::config::limits::{CARD_BYTES, CARDS_AT_ONCE, RANKS};
use crate::ids::Incarnation;
use crate::link::Link;
use crate::link::secure::Side;
use crate::plan::Plan;
use crate::protocol::ledger;
use crate::runtime::Runtime;
use crate::wire::{self, Answer, Card, Message, Query, Reply};
use crate::{Error, ErrorKind};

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

/// Opens one link.
pub(super) async fn dial(
    runtime: &Arc<Runtime>,
    address: SocketAddr,
    hear: impl FnMut(&Link, Result<Message, Error>) + Send + 'static,
) -> Result<Links, Error> {
    runtime.setup.trust.permit("dialling", address)?;
    let opening = async {
        let stream = runtime.setup.network.dial(address).await;
        let stream = stream.map_err(|error| Error::new(ErrorKind::PeerLost, error))?;
        runtime.secure(stream, Side::Dialler).await
    };
    let explained = async {
        (opening.await)
            .map_err(|why| Error::new(why.kind(), format!("cannot reach {address}: {why}")))
    };
    let channel = runtime.patiently(address, explained).await?;
    Ok(Links(vec![runtime.run_link(channel, address, false, hear)]))
}

pub(super) async fn ask_ranks(
    runtime: &Runtime,
    link: &Link,
) -> Result<(Incarnation, Vec<SocketAddr>), Error> {
    match runtime.patiently(link.peer(), link.query(Query::Ranks)).await? {
        Reply::Ranks { instance, addresses } if addresses.len() <= RANKS as usize => {
            Ok((instance, addresses))
        }
        _ => Err(out_of_turn(link)),
    }
}

/// The checked cards of a producer's ranks, in order.
pub(super) async fn ask_cards(runtime: &Runtime, links: &[Link]) -> Result<Vec<Card>, Error> {
    let (mut cards, mut room) = (Vec::new(), CARD_BYTES);
    for links in links.chunks(CARDS_AT_ONCE) {
        let more = try_join_all(links.iter().map(|link| ask_card(runtime, link))).await?;
        let (more, bytes) = runtime.planners.run(move || check_cards(more, room)).await?;
        room -= bytes;
        cards.extend(more);
    }
    Ok(cards)
}

async fn ask_card(runtime: &Runtime, link: &Link) -> Result<(SocketAddr, Card), Error> {
    match runtime.patiently(link.peer(), link.query(Query::Card)).await? {
        Reply::Card(card) => Ok((link.peer(), card)),
        _ => Err(out_of_turn(link)),
    }
}

/// Returns the cards and their size, which is at most `room`.
fn check_cards(cards: Vec<(SocketAddr, Card)>, room: usize) -> Result<(Vec<Card>, usize), Error> {
    for (peer, card) in &cards {
        card.layout.check(&card.region_lens()).map_err(|why| {
            Error::new(ErrorKind::Incompatible, format!("{peer} has a malformed cache: {why}"))
        })?;
    }
    let cards: Vec<_> = cards.into_iter().map(|(_, card)| card).collect();
    let bytes = wire::to_bytes(&cards).len();
    if bytes > room {
        let message = format!("the producer's layouts take more than {CARD_BYTES} bytes");
        return Err(Error::new(ErrorKind::Incompatible, message));
    }
    Ok((cards, bytes))
}

/// Links to each of a producer's ranks, in order. `hear` gets their answers, and their loss.
pub(crate) async fn reach_ranks(
    runtime: &Arc<Runtime>,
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
    let links = dial(runtime, producer.address, as_rank(0)).await?;
    let (instance, addresses) = ask_ranks(runtime, &links[0]).await?;
    if instance != producer.instance {
        let message = format!("the ticket is from an earlier run of {}", producer.address);
        return Err(Error::new(ErrorKind::StaleTicket, message));
    }
    if addresses.is_empty() {
        return Ok(links);
    }
    let ranks = (0..).zip(addresses).map(|(rank, address)| dial(runtime, address, as_rank(rank)));
    // The scheduler has no more to say, and its link is dropped.
    let ranks = try_join_all(ranks).await?;
    Ok(Links(ranks.into_iter().flat_map(|mut rank| std::mem::take(&mut rank.0)).collect()))
}

/// Plans against a producer's ranks. Transports connect when a rank is first read.
pub(crate) async fn plan(
    runtime: &Runtime,
    links: &[Link],
    turn: u32,
) -> Result<(Plan, Vec<Arc<Route>>), Error> {
    let cards = ask_cards(runtime, links).await?;
    let own = runtime.cache()?.card.layout.clone();
    let planning = move || {
        let (layouts, regions): (Vec<_>, Vec<_>) =
            cards.into_iter().map(|card| (Arc::unwrap_or_clone(card.layout), card.regions)).unzip();
        Ok((Plan::taking_turn(&own, turn, &layouts)?, regions))
    };
    let (plan, regions) = runtime.planners.run(planning).await?;
    // Still the cache that was planned for, since a deregistration abandons this task.
    let cache = runtime.cache()?;
    let route = |(link, regions): (&Link, _)| Route::new(runtime, &cache, link.clone(), regions);
    Ok((plan, links.iter().zip(regions).map(route).map(Arc::new).collect()))
}

/// Keeps this rank linked to its scheduler, which may start later, or start again.
pub(crate) async fn stay_joined(runtime: Arc<Runtime>, scheduler: SocketAddr) {
    let (mut pause, mut last_error) = (FIRST_REDIAL, None);
    while runtime.setup.health.check().is_ok() {
        let (lost, mut ended) = mpsc::channel(1);
        let mailbox = runtime.actors.ledger.clone();
        let hear = move |link: &Link, heard| match heard {
            Ok(Message::Order(order)) => {
                mailbox.post(ledger::Input::Order(link.id(), order).into())
            }
            Ok(_) => {}
            Err(_) => {
                mailbox.post(LedgerInput::LinkLost(link.id()));
                let _ = lost.try_send(());
            }
        };
        match dial(&runtime, scheduler, hear).await {
            Ok(links) => {
                runtime.actors.ledger.post(ledger::Input::SchedulerLinked(links[0].id()).into());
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
