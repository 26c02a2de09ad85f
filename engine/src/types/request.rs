//! What a host asks of an engine.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pass::{Pass, PassSlot};
use crate::ids::{ClaimId, Digest};
use crate::layout::{BlockId, Wanted};
use crate::memory::DeviceEvent;
use crate::ticket::Ticket;
use crate::types::Fingerprint;

/// A request's KV, for [`Engine::offer`](crate::Engine::offer).
#[derive(Clone, Debug)]
pub struct Offer {
    pub(crate) request: Arc<str>,
    pub(crate) tokens: u32,
    pub(crate) digest: Digest,
    /// `None` if it grows.
    pub(crate) blocks: Option<Vec<Vec<BlockId>>>,
    pub(crate) is_in_lockstep: bool,
    pub(crate) key: Option<Digest>,
    pub(crate) room: Option<(SocketAddr, Digest)>,
    pub(crate) attachment: Option<Arc<[u8]>>,
    pub(crate) family: Option<Digest>,
    pub(crate) facets: Option<Fingerprint>,
    pub(crate) lease: Option<Duration>,
    pub(crate) after: Option<Arc<dyn DeviceEvent>>,
}

impl Offer {
    /// The first `tokens` tokens of `request`, in one block table per cache group. `digest` covers
    /// everything that determines their KV.
    pub fn new(
        request: impl Into<Arc<str>>,
        tokens: u32,
        digest: Digest,
        blocks: Vec<Vec<BlockId>>,
    ) -> Self {
        Self { blocks: Some(blocks), ..Self::growing(request, tokens, digest) }
    }

    /// An offer of KV that is yet to be computed. Consumers read it as it
    /// [advances](crate::Engine::advance), and their pulls end once it is
    /// [complete](crate::Engine::complete).
    pub fn growing(request: impl Into<Arc<str>>, tokens: u32, digest: Digest) -> Self {
        Self {
            request: request.into(),
            tokens,
            digest,
            blocks: None,
            is_in_lockstep: false,
            key: None,
            room: None,
            attachment: None,
            family: None,
            facets: None,
            lease: None,
            after: None,
        }
    }

    /// A growing offer, for a host whose ranks each hand out blocks of their own. Every rank gets
    /// the ticket with [`Event::Demanded`](crate::Event::Demanded), and then advances and completes its
    /// own share. The scheduler completes the offer too, with no tables, and may attach bytes.
    pub fn in_lockstep(request: impl Into<Arc<str>>, tokens: u32, digest: Digest) -> Self {
        Self { is_in_lockstep: true, ..Self::growing(request, tokens, digest) }
    }

    /// Lists it in a [room](crate::Meeting::in_room) of the engine at `directory`. It is given up if
    /// no party has come for it within `key_timeout`, or if that engine cannot be reached.
    #[must_use]
    pub fn room(self, directory: SocketAddr, room: &str) -> Self {
        Self { room: Some((directory, Digest::of(room.as_bytes()))), ..self }
    }

    /// Lets a consumer [claim it by this key](crate::Engine::claim_by_key), with no ticket.
    #[must_use]
    pub fn key(self, key: &str) -> Self {
        Self { key: Some(Digest::of(key.as_bytes())), ..self }
    }

    /// Adds up to 256 KiB of the host's own, which [`Event::Pulled`](crate::Event::Pulled) delivers.
    #[must_use]
    pub fn attach(self, bytes: impl Into<Arc<[u8]>>) -> Self {
        Self { attachment: Some(bytes.into()), ..self }
    }

    /// Joins a family of siblings, of which only one is pulled. Releasing one releases them all.
    #[must_use]
    pub fn family(self, family: Digest) -> Self {
        Self { family: Some(family), ..self }
    }

    /// Adds facets that only this request has, such as its adapter, to the
    /// [engine's fingerprint](crate::Engine::set_fingerprint).
    #[must_use]
    pub fn facets(self, facets: Fingerprint) -> Self {
        Self { facets: Some(facets), ..self }
    }

    /// Replaces the configured lease.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Lets nobody read before `event` has completed. A scheduler has no device, so its ranks use
    /// [`Engine::offers_wait_for`](crate::Engine::offers_wait_for).
    #[must_use]
    pub fn after(self, event: Arc<dyn DeviceEvent>) -> Self {
        Self { after: Some(event), ..self }
    }
}

/// A consumer's intent to load a ticket. The host carries it from its scheduler to its ranks; that
/// of a solo engine is for that engine alone. One that is serialised after
/// [`Event::Claimed`](crate::Event::Claimed) spares its pulls a round trip.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub(crate) id: ClaimId,
    pub(crate) request: Arc<str>,
    pub(crate) ticket: Ticket,
    /// How many ranks will pull.
    pub(crate) readers: u32,
    #[serde(default)]
    pub(crate) fingerprint: Option<Fingerprint>,
    #[serde(default)]
    pub(crate) pass: PassSlot,
}

impl Claim {
    pub(crate) fn new(
        id: ClaimId,
        request: Arc<str>,
        ticket: Ticket,
        readers: u32,
        fingerprint: Option<Fingerprint>,
    ) -> Self {
        Self { id, request, ticket, readers, fingerprint, pass: PassSlot::default() }
    }

    pub(crate) fn take_pass(&self, rank: u32) -> Option<&Pass> {
        self.pass.take(rank).filter(|pass| pass.claim == (self.id, self.ticket.hold()))
    }

    /// The claim, as events name it.
    pub fn id(&self) -> ClaimId {
        self.id
    }

    /// The consumer's id for the request.
    pub fn request(&self) -> &str {
        &self.request
    }

    /// What is claimed.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }
}

/// One rank's share of a claim, for [`Engine::pull`](crate::Engine::pull).
#[derive(Clone, Debug)]
pub struct Pull {
    pub(crate) claim: Claim,
    pub(crate) wanted: Vec<Wanted>,
    pub(crate) waits_for_attachment: bool,
    pub(crate) after: Option<Arc<dyn DeviceEvent>>,
}

impl Pull {
    /// Loads `wanted`, which has one entry per cache group.
    pub fn new(claim: &Claim, wanted: Vec<Wanted>) -> Self {
        Self { claim: claim.clone(), wanted, waits_for_attachment: false, after: None }
    }

    /// Waits for the offer's end and its attachment even if no token is wanted, as when all of them
    /// are cached here. Such a pull otherwise ends at once.
    #[must_use]
    pub fn wait_for_attachment(self) -> Self {
        Self { waits_for_attachment: true, ..self }
    }

    /// Writes nothing before `event` has completed.
    #[must_use]
    pub fn after(self, event: Arc<dyn DeviceEvent>) -> Self {
        Self { after: Some(event), ..self }
    }
}

/// An engine's part in its instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The scheduler and the only rank, in one.
    #[default]
    Solo,
    /// Offers and claims for ranks in other processes, and has no memory.
    Scheduler {
        /// How many ranks it has, over all tensor-parallel and pipeline stages.
        ranks: u32,
    },
    /// Registers memory, serves it and pulls into it.
    Rank {
        /// Its index.
        rank: u32,
        /// How many ranks the instance has.
        ranks: u32,
    },
}

impl Role {
    pub(crate) fn in_words(self) -> String {
        match self {
            Self::Solo => "a solo engine".into(),
            Self::Scheduler { ranks } => format!("a scheduler of {ranks} ranks"),
            Self::Rank { rank, ranks } => format!("rank {rank} of {ranks}"),
        }
    }

    pub(crate) fn rank(self) -> u32 {
        if let Self::Rank { rank, .. } = self { rank } else { 0 }
    }

    pub(crate) fn ranks(self) -> u32 {
        match self {
            Self::Solo => 1,
            Self::Scheduler { ranks } | Self::Rank { ranks, .. } => ranks,
        }
    }

    pub(crate) fn schedules(self) -> bool {
        !matches!(self, Self::Rank { .. })
    }

    pub(crate) fn has_memory(self) -> bool {
        !matches!(self, Self::Scheduler { .. })
    }
}
