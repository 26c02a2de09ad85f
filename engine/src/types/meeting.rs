//! How a consumer that has no ticket names an offer.

use std::net::SocketAddr;

use crate::ids::Digest;
use crate::ticket::Ticket;

/// Where to find the offer that has some [key](crate::Offer::key).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meeting {
    pub(crate) venue: Venue,
    pub(crate) key: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Venue {
    At(SocketAddr),
    Beside(Ticket),
}

impl Meeting {
    /// At the instance with this address, which `allowed_producers` must have. The offer may be
    /// made up to `key_timeout` later. Only the first claim gets it.
    pub fn at(address: SocketAddr, key: &str) -> Self {
        Self { venue: Venue::At(address), key: Digest::of(key.as_bytes()) }
    }

    /// At the instance that minted `ticket`. The offer must have been made already, and any
    /// number of claims may find it.
    pub fn beside(ticket: &Ticket, key: &str) -> Self {
        Self { venue: Venue::Beside(ticket.clone()), key: Digest::of(key.as_bytes()) }
    }
}
