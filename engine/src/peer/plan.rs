//! Fetching a producer's layouts, and planning against them.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Peers, Route, out_of_turn};
use crate::config::limits::{CARD_BYTES, CARDS_AT_ONCE};
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::message::{Card, Query, Reply};
use crate::plan::{Fit, Plan};
use crate::protocol::session::Readers;
use crate::shared::planners::Planners;
use crate::shared::transports::CacheSlot;
use crate::wire;

pub(crate) struct Planner {
    pub peers: Arc<Peers>,
    pub cache: Arc<CacheSlot>,
    pub threads: Arc<Planners>,
}

impl Planner {
    /// Plans against a producer's ranks. Transports connect when a rank is first read.
    pub async fn plan(&self, links: &[Link], turn: u32) -> Result<(Plan, Vec<Arc<Route>>), Error> {
        let cards = self.ask_cards(links).await?;
        let own = self.cache.get()?.card.layout.clone();
        let planning = move || {
            let parts = |card: Card| (Arc::unwrap_or_clone(card.layout), card.regions);
            let (layouts, regions): (Vec<_>, Vec<_>) = cards.into_iter().map(parts).unzip();
            Ok((Plan::taking_turn(&own, turn, &layouts)?, regions))
        };
        let (plan, regions) = self.threads.run(planning).await?;
        // Still the cache that was planned for, since a deregistration abandons this task.
        let cache = self.cache.get()?;
        let route = |(link, regions)| Route::new(&self.peers.basics, &cache, link, regions);
        Ok((plan, links.iter().zip(regions).map(route).collect()))
    }

    pub async fn fit(&self, links: &[Link], readers: Readers) -> Result<Fit, Error> {
        let cards = self.ask_cards(links).await?;
        let layouts = Vec::from_iter(cards.into_iter().map(|it| Arc::unwrap_or_clone(it.layout)));
        self.threads.run(move || Fit::of_all(&readers, &layouts)).await
    }

    /// The checked cards of a producer's ranks, in order.
    pub(super) async fn ask_cards(&self, links: &[Link]) -> Result<Vec<Card>, Error> {
        let (mut cards, mut room) = (Vec::new(), CARD_BYTES);
        for links in links.chunks(CARDS_AT_ONCE) {
            let more = try_join_all(links.iter().map(|link| self.ask_card(link))).await?;
            let (more, bytes) = self.threads.run(move || check_cards(more, room)).await?;
            room -= bytes;
            cards.extend(more);
        }
        Ok(cards)
    }

    async fn ask_card(&self, link: &Link) -> Result<(SocketAddr, Card), Error> {
        match self.peers.patiently(link.peer(), link.query(Query::Card)).await? {
            Reply::Card(card) => Ok((link.peer(), card)),
            _ => Err(out_of_turn(link)),
        }
    }
}

/// Returns the cards and their size, which is at most `room`.
fn check_cards(cards: Vec<(SocketAddr, Card)>, room: usize) -> Result<(Vec<Card>, usize), Error> {
    for (peer, card) in &cards {
        card.layout.check(&card.region_lens()).map_err(|why| {
            Error::new(ErrorKind::Incompatible, format!("{peer} has a malformed cache: {why}"))
        })?;
    }
    let bytes = cards.iter().map(|(_, card)| wire::card_bytes(card)).sum();
    if bytes > room {
        let message = format!("the producer's layouts take more than {CARD_BYTES} bytes");
        return Err(Error::new(ErrorKind::Incompatible, message));
    }
    Ok((cards.into_iter().map(|(_, card)| card).collect(), bytes))
}
