//! The messages on a control link. `wire` has their encodings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::config::limits::{ATTACHMENT_BYTES, OFFER_BLOCKS};
use crate::error::Error;
use crate::ids::{ClaimId, Digest, HoldId, Incarnation, PullId};
use crate::layout::{BlockId, Layout};
use crate::memory::RegionInfo;
use crate::plan::Mark;
use crate::ticket::{Seal, Ticket};
use crate::transport::{GrantId, TransportError};
use crate::types::{Fingerprint, Party, ReleaseCause, Status};

pub(crate) type BlockTables = Arc<Vec<Vec<BlockId>>>;

/// Whether one offer may list so many blocks.
pub(crate) fn check_size(tables: &[Vec<BlockId>]) -> Result<(), Error> {
    if tables.iter().map(|table| table.len() + 1).sum::<usize>() > OFFER_BLOCKS {
        return Err(Error::invalid(format!("an offer lists at most {OFFER_BLOCKS} blocks")));
    }
    Ok(())
}

/// What an offer is given once all its KV has been computed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Contents {
    pub blocks: BlockTables,
    pub attachment: Option<Arc<[u8]>>,
}

impl Contents {
    pub fn new(blocks: Vec<Vec<BlockId>>, attachment: Option<Arc<[u8]>>) -> Result<Self, Error> {
        check_size(&blocks)?;
        if let Some(len) = attachment.as_ref().map(|it| it.len())
            && len > ATTACHMENT_BYTES
        {
            let message = format!("an attachment has {len} bytes; the limit is {ATTACHMENT_BYTES}");
            return Err(Error::invalid(message));
        }
        Ok(Self { blocks: Arc::new(blocks), attachment })
    }
}

pub(crate) fn block_count(tables: &[Vec<BlockId>]) -> usize {
    tables.iter().map(Vec::len).sum()
}

#[derive(Clone, Debug, PartialEq)]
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
    Seek(Seek),
    List(Listing),
}

impl Message {
    /// The ids in its block tables.
    pub fn block_count(&self) -> usize {
        match self {
            Self::Answer(
                Answer::Granted { blocks, .. }
                | Answer::Grown { blocks, .. }
                | Answer::Reserved { blocks, .. },
            ) => block_count(blocks),
            Self::Order(Order::Offer(it)) => block_count(&it.terms.contents.blocks),
            _ => 0,
        }
    }

    /// About how much memory it keeps while it waits to be sent. Block tables, attachments and
    /// layouts do not count, since a hold or a cache has them anyway.
    pub fn own_bytes(&self) -> usize {
        let beside = match self {
            Self::Query { query: Query::Transport { request: bytes, .. }, .. }
            | Self::Reply { reply: Reply::Transport(Ok(bytes)), .. } => bytes.len(),
            Self::Query { query: Query::Call(bytes), .. }
            | Self::Reply { reply: Reply::Call(bytes), .. } => bytes.len(),
            Self::Reply { reply: Reply::Ranks { addresses, .. }, .. } => {
                size_of_val(&addresses[..])
            }
            Self::Reply { reply: Reply::Card(card), .. } => size_of_val(&card.regions[..]),
            Self::Reply { reply: Reply::Status(Status { holds, pulls, peers, .. }), .. } => {
                size_of_val(&holds[..]) + size_of_val(&pulls[..]) + size_of_val(&peers[..])
            }
            _ => 0,
        };
        size_of::<Self>() + beside
    }
}

/// From a consumer to a producer's scheduler: give me the ticket of this key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Seek {
    pub claim: ClaimId,
    pub key: Digest,
    /// Whoever only gives the offer up need not know its tokens.
    pub digest: Option<Digest>,
    /// How long to wait for the key to be offered. A consumer that another ticket has led here does
    /// not wait, and shares what it finds as the bearers of a ticket do.
    pub patience: Option<Duration>,
    /// With one, the key names a room.
    pub party: Option<Party>,
}

/// From a producer's scheduler to a directory. Its release comes back if no party wants it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Listing {
    pub room: Digest,
    pub ticket: Ticket,
    /// How long to wait for its party.
    pub patience: Duration,
}

impl Seek {
    pub fn accepts(&self, digest: Digest) -> bool {
        self.digest.is_none_or(|wanted| wanted == digest)
    }
}

/// From a consumer to a producer rank.
#[derive(Clone, Copy, Debug, PartialEq)]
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ask {
    /// Keep the hold for this attempt. Repeating it renews the lease.
    Claim(Attempt),
    /// The same, and give its readers a pass if the hold can be read now.
    Reserve(Attempt),
    /// Grant me a read of the whole. Repeating it asks whether the grant is still to come.
    Read(Reader),
    /// The same, but grant what there is of an offer that grows, and more as it does.
    Follow(Reader),
    /// I am reading under my claim's pass.
    Use(Reader, GrantId),
    /// I have finished with the hold. With `confirm`, say whether that grant lasted until now.
    Done { reader: Reader, loaded: bool, confirm: Option<GrantId> },
    /// This attempt, or else whoever has the ticket, has no more use for the hold.
    Release(Option<Attempt>),
}

impl Ask {
    /// How it is refused, if it expects an answer.
    pub fn refusal(self, error: Error) -> Option<Answer> {
        match self {
            Self::Claim(attempt) | Self::Reserve(attempt) => {
                Some(Answer::ClaimRefused(attempt.claim, error))
            }
            Self::Read(reader)
            | Self::Follow(reader)
            | Self::Use(reader, _)
            | Self::Done { reader, confirm: Some(_), .. } => {
                Some(Answer::PullRefused(reader.pull, error))
            }
            Self::Done { confirm: None, .. } | Self::Release(_) => None,
        }
    }
}

/// A claim and its set of readers, ranks `0..readers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Attempt {
    pub claim: ClaimId,
    pub readers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Reader {
    pub attempt: Attempt,
    pub rank: u32,
    pub pull: PullId,
}

/// From a producer to a consumer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Answer {
    /// Answers a claim, or a repeated read of KV that is still being computed.
    Kept(ClaimId, Option<Fingerprint>),
    /// As `Kept`, with a pass: one grant of the whole, for all the claim's readers.
    Reserved {
        claim: ClaimId,
        grant: GrantId,
        blocks: BlockTables,
        fingerprint: Option<Fingerprint>,
    },
    /// The attempt has run its course, and needs no more renewing.
    Over(ClaimId),
    ClaimRefused(ClaimId, Error),
    Granted {
        pull: PullId,
        grant: GrantId,
        blocks: BlockTables,
        fingerprint: Option<Fingerprint>,
        attachment: Option<Arc<[u8]>>,
    },
    /// The pull's grant now reaches this far. `Granted` follows at the offer's end. It has no tables
    /// if they are those of the last, as from one layer to the next.
    Grown {
        pull: PullId,
        grant: GrantId,
        blocks: BlockTables,
        mark: Mark,
        fingerprint: Option<Fingerprint>,
    },
    Lasted(PullId),
    PullRefused(PullId, Error),
    /// Answers a [`Seek`].
    Found(ClaimId, Ticket),
}

/// From a scheduler to its rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Order {
    /// Answers a beat: no block is reused without your word for `valid_for` from when you sent it.
    /// Holds numbered below `floor` that you do not have will never come.
    Vouch {
        instance: Incarnation,
        beat: Beat,
        valid_for: Duration,
        floor: u64,
    },
    /// An offer that grows is sent again when it is whole.
    Offer(Offering),
    Withdraw(HoldId, ReleaseCause),
    /// Withdraw it as soon as nobody is reading it.
    Recall(HoldId),
    /// End it as soon as no claim keeps it.
    GiveUp(HoldId),
    /// Some rank is being read from.
    Demanded(HoldId),
    /// The rank does not fit this instance.
    Reject(Error),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offering {
    pub terms: HoldTerms,
    /// Holds numbered below this have ended.
    pub floor: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HoldTerms {
    pub hold: HoldId,
    pub seal: Seal,
    pub request: Arc<str>,
    pub tokens: u32,
    pub contents: Contents,
    /// Whether its contents are yet to come.
    pub is_growing: bool,
    pub family: Option<Digest>,
    pub lease: Duration,
    /// The registration that the KV was computed in.
    pub generation: u64,
    pub fingerprint: Option<Fingerprint>,
    /// The ticket of an offer in lockstep, which the ranks' hosts need.
    pub lockstep: Option<Box<Ticket>>,
}

impl HoldTerms {
    /// Without a secret anyone can seal a ticket, so only this shows that it is the hold's own. It
    /// takes constant time.
    pub fn has_seal(&self, seal: Seal) -> bool {
        blake3::Hash::from(seal) == self.seal
    }
}

/// From a rank to its scheduler.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Report {
    /// `welcomed` says that the rank has had a `Vouch` on this link.
    Beat {
        seat: Seating,
        welcomed: bool,
        beat: Beat,
    },
    /// A consumer has begun to pull this hold, which is in lockstep.
    Demanded(HoldId),
    Ended(HoldId, ReleaseCause),
    /// Every hold has ended here, and no other will begin.
    Leave,
}

/// Who a rank says it is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Seating {
    pub instance_name: String,
    pub rank: u32,
    pub ranks: u32,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Beat {
    /// How long the link had been up when this was sent.
    pub link_age: Duration,
    /// How long the rank had been running then.
    pub uptime: Duration,
    /// How many caches the rank has deregistered.
    pub generation: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Query {
    Ranks,
    Card,
    Status,
    Transport {
        service: u64,
        name: String,
        request: Vec<u8>,
    },
    /// Answered with a status.
    SetDraining(bool),
    Withdraw {
        request: Arc<str>,
    },
    /// For the host's desk.
    Call(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reply {
    Refused(Error),
    /// No addresses means that the engine is its own only rank.
    Ranks {
        instance: Incarnation,
        addresses: Vec<SocketAddr>,
    },
    Card(Card),
    Status(Status),
    Transport(Result<Vec<u8>, TransportError>),
    Withdrawn {
        holds: usize,
    },
    Call(Box<[u8]>),
}

/// A rank's registered cache.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Card {
    pub layout: Arc<Layout>,
    pub regions: Vec<RegionInfo>,
}

impl Card {
    pub fn region_lens(&self) -> Vec<u64> {
        self.regions.iter().map(|region| region.len).collect()
    }
}
