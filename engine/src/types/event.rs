//! What an engine tells its host.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, HoldId, PullId};
use crate::ticket::Ticket;
use crate::types::Claim;

/// Something has happened to an offer, a claim, a pull or the engine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An offer has ended. On the engine that made it, this comes once, and its blocks may then be
    /// reused. Each rank also reports the end of its own share.
    #[non_exhaustive]
    Released {
        /// The producer's id for the request.
        request: Arc<str>,
        /// The ticket's hold.
        hold: HoldId,
        /// Why it ended.
        cause: ReleaseCause,
    },
    /// A consumer has begun to pull an [offer in lockstep](crate::Offer::in_lockstep). Each rank gets
    /// this once.
    #[non_exhaustive]
    Demanded {
        /// The producer's id for the request.
        request: Arc<str>,
        /// What the rank advances, completes or withdraws its share by.
        ticket: Box<Ticket>,
    },
    /// A [claim by key](crate::Engine::claim_by_key) has found its offer, and goes on as any claim.
    #[non_exhaustive]
    Found {
        /// The consumer's id for the request.
        request: Arc<str>,
        /// The claim, to pull or to release.
        claim: Box<Claim>,
    },
    /// Every producer rank keeps the hold for this claim.
    #[non_exhaustive]
    Claimed {
        /// The consumer's id for the request.
        request: Arc<str>,
        /// The claim.
        claim: ClaimId,
    },
    /// The claim was refused, or its hold was lost later. If a pull has been issued, that pull's
    /// event decides the outcome.
    #[non_exhaustive]
    ClaimFailed {
        /// The consumer's id for the request.
        request: Arc<str>,
        /// The claim.
        claim: ClaimId,
        /// Why.
        error: Error,
    },
    /// A pull's blocks hold exactly the bytes that were offered, and nothing writes them any more.
    #[non_exhaustive]
    Pulled {
        /// The consumer's id for the request.
        request: Arc<str>,
        /// The pull.
        pull: PullId,
        /// Payload bytes.
        bytes: u64,
        /// What carried them: a name, several joined by `+`, or `none` if there was nothing to read.
        transport: String,
        /// The way that they took, where a transport has several: UCX's lanes, or staging.
        path: Option<String>,
        /// How long the engine took.
        elapsed: Duration,
        /// The bytes that the producer [attached](crate::Offer::attach).
        attachment: Option<Arc<[u8]>>,
    },
    /// A pull failed. Its blocks are undefined, and nothing writes them any more.
    #[non_exhaustive]
    Failed {
        /// The consumer's id for the request.
        request: Arc<str>,
        /// The pull.
        pull: PullId,
        /// Why.
        error: Error,
    },
    /// The engine cannot go on, and ends all its work. A pull that gets no event after this one has
    /// a transport that could not be stopped: its blocks must not be reused.
    #[non_exhaustive]
    EngineFailed {
        /// Why.
        error: Error,
    },
}

/// Why a hold ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReleaseCause {
    /// Every reader reported.
    Read,
    /// The ticket was given up, or its claim was released, or its pull failed.
    GivenUp,
    /// A sibling was released.
    Sibling,
    /// The lease ran out.
    Expired,
    /// The producer took the offer back.
    Withdrawn,
    /// The consumer, or a member of the producer's instance, was lost.
    PeerLost,
    /// The cache was deregistered.
    Deregistered,
    /// A rank could not take the offer. Its log says why.
    Refused,
    /// The engine shut down or failed.
    Shutdown,
}

impl ReleaseCause {
    /// A stable name in snake case, as metrics label it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::GivenUp => "given_up",
            Self::Sibling => "sibling",
            Self::Expired => "expired",
            Self::Withdrawn => "withdrawn",
            Self::PeerLost => "peer_lost",
            Self::Deregistered => "deregistered",
            Self::Refused => "refused",
            Self::Shutdown => "shutdown",
        }
    }

    /// What a consumer that comes too late is told.
    pub(crate) fn refusal(self) -> Error {
        let (kind, why) = match self {
            Self::Read => (ErrorKind::SpentTicket, "the ticket is spent: it has been read"),
            Self::GivenUp => (ErrorKind::SpentTicket, "the ticket is spent: it was given up"),
            Self::Sibling => {
                (ErrorKind::SpentTicket, "the ticket is spent: a sibling was released")
            }
            Self::Expired => (ErrorKind::Expired, "the ticket's lease ran out"),
            Self::Withdrawn => (ErrorKind::Withdrawn, "the producer withdrew the offer"),
            Self::PeerLost => (ErrorKind::PeerLost, "the hold ended when the producer lost a peer"),
            Self::Deregistered => (ErrorKind::Withdrawn, "the producer deregistered its cache"),
            Self::Refused => (ErrorKind::Withdrawn, "a producer rank could not take the offer"),
            Self::Shutdown => (ErrorKind::PeerLost, "the producer is shutting down"),
        };
        Error::new(kind, why)
    }
}
