//! Listing this instance's offers in the rooms of other engines.

use std::net::SocketAddr;
use std::sync::Arc;

use dashmap::DashMap;

use super::calls::Line;
use super::{Peers, Respondent};
use crate::message::{Ask, Listing, Message, Request};

/// The host chooses their addresses, and no client does, so a line to each is kept.
pub(crate) struct Directories {
    peers: Arc<Peers>,
    engine: Arc<dyn Respondent>,
    lines: DashMap<SocketAddr, Arc<Line>>,
}

impl Directories {
    pub fn new(peers: Arc<Peers>, engine: Arc<dyn Respondent>) -> Self {
        Self { peers, engine, lines: DashMap::new() }
    }

    /// An offer that nobody could find is given up.
    pub fn list(&self, directory: SocketAddr, listing: Listing) {
        let open = || {
            let engine = self.engine.clone();
            let line = Line::new(self.peers.clone(), directory).hearing(move |message| {
                if let Message::Request(Request { hold, seal, ask: Ask::Release(None) }) = message {
                    engine.give_up(hold, seal);
                }
            });
            Arc::new(line)
        };
        let (line, engine) =
            (self.lines.entry(directory).or_insert_with(open).clone(), self.engine.clone());
        self.peers.basics.spawn(async move {
            match line.link().await {
                Ok(link) => link.send(Message::List(listing)),
                Err(error) => {
                    tracing::error!(%error, "cannot list an offer in its room");
                    engine.give_up(listing.ticket.hold(), listing.ticket.seal());
                }
            }
        });
    }
}
