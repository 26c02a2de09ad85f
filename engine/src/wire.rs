//! The messages on a control link, in version 1 of the protocol.
//!
//! The encoding is postcard, which writes no names: the order of variants and fields here, and in
//! every type that they hold, *is* the format.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::limits::OFFER_BLOCKS;
use crate::ids::{ClaimId, Digest, HoldId, Incarnation, PullId};
use crate::layout::{BlockId, Layout};
use crate::memory::RegionInfo;
use crate::ticket::{Seal, Ticket};
use crate::transport::{GrantId, TransportError};
use crate::{Error, ReleaseCause, Status};

pub(crate) type BlockTables = Arc<Vec<Vec<BlockId>>>;

/// Whether one offer may list so many blocks.
pub(crate) fn check_size(tables: &[Vec<BlockId>]) -> Result<(), Error> {
    if tables.iter().map(|table| table.len() + 1).sum::<usize>() > OFFER_BLOCKS {
        return Err(Error::invalid(format!("an offer lists at most {OFFER_BLOCKS} blocks")));
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    Ping,
    Request(Request),
    Answer(Answer),
    Order(Order),
    Report(Report),
    Query {
        id: u64,
        query: Query,
    },
    Reply {
        id: u64,
        reply: Reply,
    },
    /// The consumer has dropped this transport connection.
    CloseService(u64),
}

/// From a consumer to a producer rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Request {
    pub hold: HoldId,
    /// Proves that the sender has the ticket, unaltered.
    pub seal: Seal,
    pub ask: Ask,
}

impl Request {
    pub fn new(ticket: &Ticket, ask: Ask) -> Self {
        Self { hold: ticket.hold(), seal: ticket.seal(), ask }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Ask {
    /// Keep the hold for this attempt. Repeating it renews the lease.
    Claim(Attempt),
    /// Grant me a read. Repeating it asks whether the grant is still to come.
    Read(Reader),
    /// I have finished with the hold. With `confirm`, say whether that grant lasted until now.
    Done { reader: Reader, loaded: bool, confirm: Option<GrantId> },
    /// This attempt, or else whoever has the ticket, has no more use for the hold.
    Release(Option<Attempt>),
}

/// A claim and its set of readers, ranks `0..readers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub claim: ClaimId,
    pub readers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Reader {
    pub attempt: Attempt,
    pub rank: u32,
    pub pull: PullId,
}

/// From a producer rank to a consumer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// Answers a claim, or a repeated read of KV that is still being computed.
    Kept(ClaimId),
    /// The attempt has run its course, and needs no more renewing.
    Over(ClaimId),
    ClaimRefused(ClaimId, Error),
    Granted {
        pull: PullId,
        grant: GrantId,
        blocks: BlockTables,
    },
    Lasted(PullId),
    PullRefused(PullId, Error),
}

/// From a scheduler to its rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Answers a beat: no block is reused without your word for `valid_for` from when you sent it.
    Vouch {
        instance: Incarnation,
        beat: Beat,
        valid_for: Duration,
        floor: u64,
    },
    /// Holds numbered below `floor` have ended.
    Offer {
        terms: HoldTerms,
        floor: u64,
    },
    Withdraw(HoldId, ReleaseCause),
    /// The rank does not fit this instance.
    Reject(Error),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HoldTerms {
    pub hold: HoldId,
    pub seal: Seal,
    pub request: Arc<str>,
    pub tokens: u32,
    pub blocks: BlockTables,
    pub family: Option<Digest>,
    pub lease: Duration,
    /// The registration that the KV was computed in.
    pub generation: u64,
}

/// From a rank to its scheduler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Report {
    /// `welcomed` says that the rank has had a `Vouch` on this link.
    Beat {
        seat: Seating,
        welcomed: bool,
        beat: Beat,
    },
    Ended(HoldId, ReleaseCause),
    /// Every hold has ended here, and no other will begin.
    Leave,
}

/// Who a rank says it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seating {
    pub instance_name: String,
    pub rank: u32,
    pub ranks: u32,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Beat {
    /// How long the link had been up when this was sent.
    pub link_age: Duration,
    /// How long the rank had been running then.
    pub uptime: Duration,
    /// How many caches the rank has deregistered.
    pub generation: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query {
    Ranks,
    Card,
    Status,
    Transport { service: u64, name: String, request: Vec<u8> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Refused(Error),
    /// No addresses means that the engine is its own only rank.
    Ranks {
        instance: Incarnation,
        addresses: Vec<SocketAddr>,
    },
    Card(Card),
    Status(#[serde(with = "as_json")] Status),
    Transport(Result<Vec<u8>, TransportError>),
}

/// Named fields, so that a status can gain some, with defaults, within one version of the wire.
mod as_json {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    use crate::Status;

    pub fn serialize<S: Serializer>(status: &Status, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&serde_json::to_string(status).map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Status, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// A rank's registered cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub layout: Arc<Layout>,
    pub regions: Vec<RegionInfo>,
}

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("wire types have known lengths, and a Vec has room")
}

pub(crate) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(format!("{} bytes follow its end", rest.len())),
        Err(error) => Err(error.to_string()),
    }
}

impl Card {
    pub fn region_lens(&self) -> Vec<u64> {
        self.regions.iter().map(|region| region.len).collect()
    }
}
