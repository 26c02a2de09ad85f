//! The string that a router carries from a producer to a consumer.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::config::check_duration;
use crate::config::limits::TICKET_BYTES;
use crate::error::{Error, ErrorKind};
use crate::ids::{Digest, HoldId, ProducerId};

const PREFIX: &str = "kvf";
const VERSION: &str = "1";

/// Binds a ticket's fields together: a signature where there is a secret, a checksum otherwise.
pub(crate) type Seal = [u8; 32];

/// Says where some KV is held, and what it is. It prints as, and parses from, one string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    terms: Terms,
    seal: Seal,
}

/// The order of the fields is the ticket's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub address: SocketAddr,
    pub hold: HoldId,
    pub tokens: u32,
    pub digest: Digest,
    pub lease: Duration,
}

/// Seals tickets, and checks them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TicketKey(pub [u8; 32]);

impl TicketKey {
    pub fn mint(&self, terms: Terms) -> Ticket {
        Ticket { terms, seal: self.seal(&terms).into() }
    }

    pub fn check(&self, ticket: &Ticket) -> Result<(), Error> {
        // Comparing with a `blake3::Hash` takes constant time.
        if self.seal(&ticket.terms) == ticket.seal {
            return Ok(());
        }
        let message = "the ticket was altered, or minted under another secret than this engine's";
        Err(Error::new(ErrorKind::ForeignTicket, message))
    }

    fn seal(&self, terms: &Terms) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &to_bytes(terms))
    }
}

impl Ticket {
    /// How many tokens were offered.
    pub fn tokens(&self) -> u32 {
        self.terms.tokens
    }

    /// The producer's digest of those tokens.
    pub fn digest(&self) -> Digest {
        self.terms.digest
    }

    /// The producer instance's address.
    pub fn address(&self) -> SocketAddr {
        self.terms.address
    }

    /// The hold, as [`Event::Released`](crate::Event::Released) names it.
    pub fn hold(&self) -> HoldId {
        self.terms.hold
    }

    pub(crate) fn producer(&self) -> ProducerId {
        ProducerId { address: self.address(), instance: self.hold().instance }
    }

    pub(crate) fn lease(&self) -> Duration {
        self.terms.lease
    }

    pub(crate) fn seal(&self) -> Seal {
        self.seal
    }
}

fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("a Vec has room")
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = to_bytes(&(self.terms, self.seal));
        write!(f, "{PREFIX}{VERSION}.{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed =
            |why: &str| Error::new(ErrorKind::MalformedTicket, format!("not a ticket: {why}"));
        if text.len() > TICKET_BYTES {
            return Err(malformed(&format!("it is longer than {TICKET_BYTES} bytes")));
        }
        // A shell or a file may have put a line end after it.
        let (version, body) =
            text.trim().strip_prefix(PREFIX).and_then(|rest| rest.split_once('.')).ok_or_else(
                || malformed(&format!("it does not start with `{PREFIX}{VERSION}.`")),
            )?;
        if version != VERSION {
            let message =
                format!("the ticket has version {version:?}; this engine reads {VERSION}");
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        let (terms, seal): (Terms, Seal) = URL_SAFE_NO_PAD
            .decode(body)
            .ok()
            .and_then(|bytes| match postcard::take_from_bytes(&bytes) {
                Ok((ticket, [])) => Some(ticket),
                _ => None,
            })
            .ok_or_else(|| malformed("it is cut short or garbled"))?;
        check_duration("lease", terms.lease).map_err(|why| malformed(&why))?;
        Ok(Self { terms, seal })
    }
}

impl Serialize for Ticket {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Ticket {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
