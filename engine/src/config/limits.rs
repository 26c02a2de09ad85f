//! Every bound on what an engine keeps, each with its reason.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Bounds that a config can change. Past one, work is refused at once, by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// Offers whose event has not been taken. Far more than a cache has requests.
    pub holds: usize,
    /// Pulls whose event has not been taken; and, counted apart, claims and tickets being given up.
    pub pulls: usize,
    /// Links accepted; and, counted apart, instances dialled. Each costs descriptors and buffers.
    pub peers: usize,
    /// Messages from one peer that wait for their offer; and, counted apart, claims that wait for
    /// their key. Per peer, so that a flood hurts no other.
    pub early_messages: usize,
    /// Panics in one minute after which the engine stops restarting, and fails.
    pub restarts: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { holds: 131_072, pulls: 16_384, peers: 1024, early_messages: 1024, restarts: 10 }
    }
}

/// A control message. It fits the block tables of a million tokens, in blocks of one.
pub(crate) const FRAME_BYTES: usize = 16 << 20;
/// Memory in the unsent messages for one peer. One that lets this much pile up is not reading.
pub(crate) const BACKLOG_BYTES: usize = 4 * FRAME_BYTES;
/// Block ids in one offer, so that it fits a frame at five bytes each.
pub(crate) const OFFER_BLOCKS: usize = 3_000_000;
/// A ticket's text. Clients supply it, and a real one has under 200 bytes.
pub(crate) const TICKET_BYTES: usize = 512;
/// A request's id, which is logged and sent to every rank.
pub(crate) const REQUEST_ID_BYTES: usize = 1024;
/// Facets in a fingerprint, which travels with every offer. A model's config has under a hundred.
pub(crate) const FACETS: usize = 1024;
/// A facet's name or value, which an error may quote.
pub(crate) const FACET_BYTES: usize = 128;
/// Ranks in one instance.
pub(crate) const RANKS: u32 = 1024;
/// Claims on one hold over its life: one per sibling of the largest sampled family.
pub(crate) const ATTEMPTS_PER_HOLD: usize = 16_384;
/// Block ids in a pass, which a queued claim keeps and the host carries to each rank. Beside a
/// longer pull, the round trip that it would save is nothing.
pub(crate) const PASS_BLOCKS: usize = 8192;
/// Releases and ends of pulls that are said again to a producer whose link breaks. Earlier ones have
/// all but surely arrived.
pub(crate) const FAREWELLS: usize = 1024;

/// The host's own bytes in an offer. They fit a first token and a drafter's hidden state.
pub(crate) const ATTACHMENT_BYTES: usize = 256 << 10;

/// `limits.peers` over the addresses that are asked for keys. Many of them can lead to one producer,
/// and must not take all its seats.
pub(crate) const PEERS_PER_SEARCHED: usize = 4;

/// Keys of one offer. A host gives it one for each way that a consumer may come.
pub(crate) const KEYS_PER_HOLD: usize = 16;

/// Advances of one offer that wait for their events: one for each layer of a few queued steps.
pub(crate) const PENDING_ADVANCES: usize = 4096;
/// Ended holds whose cause, and closed grants whose verdict, are kept for a late question.
pub(crate) const RECENT_ENDINGS: usize = 4096;
/// Transport connections, and unanswered transport calls, on one link.
pub(crate) const SERVICES_PER_LINK: usize = 256;
/// Holds or pulls listed in a status, oldest first.
pub(crate) const STATUS_ROWS: usize = 1000;
/// Any configured duration, so that adding it to a clock cannot overflow.
pub(crate) const LONGEST_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);
/// Time for last words, a give-up or a closing link's backlog, to leave.
pub(crate) const LINGER: Duration = Duration::from_secs(1);
/// Time between keep-alives, so that a peer cannot make this engine spin by seeming impatient.
pub(crate) const SHORTEST_PING_INTERVAL: Duration = Duration::from_millis(10);
/// The layouts of all a producer's ranks. A rank of the largest models takes some tens of KB.
pub(crate) const CARD_BYTES: usize = 2 * FRAME_BYTES;
/// Layouts asked for together, so that the limit above is noticed before memory has run out.
pub(crate) const CARDS_AT_ONCE: usize = 16;
/// Threads that work on peers' layouts: several, so that one large producer delays no other.
pub(crate) const PLANS_AT_ONCE: u32 = 4;
/// Model steps whose events are kept for the offers that they name. A host queues few at once.
pub(crate) const NAMED_STEPS: usize = 16;
/// Block ids in a read that the control thread plans itself, which takes some 100 µs.
pub(crate) const BLOCKS_PLANNED_AT_ONCE: usize = 8192;
