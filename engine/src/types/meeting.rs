//! How a consumer that has no ticket names an offer.

use std::net::SocketAddr;

use crate::ids::Digest;
use crate::ticket::Ticket;

/// Where to find the offer that has some [key](crate::Offer::key).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meeting {
    pub(crate) venue: Venue,
    pub(crate) key: Digest,
    pub(crate) party: Option<Party>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Venue {
    At(SocketAddr),
    Beside(Ticket),
}

/// Claims that must all find the same offer in a room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Party {
    pub name: Digest,
    pub members: u32,
}

impl Meeting {
    /// At the instance with this address, which `allowed_producers` must have. The offer may be
    /// made up to `key_timeout` later. Only the first claim gets it.
    pub fn at(address: SocketAddr, key: &str) -> Self {
        Self { venue: Venue::At(address), key: Digest::of(key.as_bytes()), party: None }
    }

    /// In a [room](crate::Offer::room) of the engine at `directory`, as one of the `members` claims
    /// that name this `party`. They all find the same offer, and another party finds another. So that the
    /// first to finish does not end the hold, none may pull until all have been
    /// [`Claimed`](crate::Event::Claimed).
    pub fn in_room(directory: SocketAddr, room: &str, party: &str, members: u32) -> Self {
        let party = Some(Party { name: Digest::of(party.as_bytes()), members });
        Self { party, ..Self::at(directory, room) }
    }

    /// At the instance that minted `ticket`. The offer must have been made already, and any
    /// number of claims may find it.
    pub fn beside(ticket: &Ticket, key: &str) -> Self {
        Self { venue: Venue::Beside(ticket.clone()), key: Digest::of(key.as_bytes()), party: None }
    }
}
