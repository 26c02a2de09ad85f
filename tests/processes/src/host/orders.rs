//! What a host is told, and what it answers. Each is a line of JSON, beside the number of its call.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Claim, EngineConfig, Error, ReleaseCause, Role, Status, Ticket};
use serde::{Deserialize, Serialize};

use super::{Geometry, Memory, Page};

/// What a host starts with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    /// Its engine's settings.
    pub config: EngineConfig,
    /// Its part in its instance.
    pub role: Role,
    /// The whole instance's cache.
    pub geometry: Geometry,
    /// Where its share lies.
    pub memory: Memory,
}

/// Something for a host to do. The number of the call names the request that it makes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Answered by [`Reply::Address`].
    Address,
    /// Answered by [`Reply::Status`].
    Status,
    /// Sums the counters of this name, for [`Reply::Count`].
    Count(String),
    /// Writes pages, as prefill would.
    Fill(Vec<Page>),
    /// Dies unless the pages are there.
    Check(Vec<Page>),
    /// Answered by [`Reply::Offered`], and then by [`Reply::Released`].
    Offer(Vec<BlockId>, Duration),
    /// Takes an offer back.
    Withdraw(Ticket),
    /// Answered by [`Reply::Claimed`], and then perhaps by [`Reply::Kept`] and [`Reply::Failed`].
    Claim(Ticket),
    /// Ends a claim.
    Release(Claim),
    /// Gives a ticket up.
    GiveUp(Ticket),
    /// Answered by [`Reply::Issued`], and then by [`Reply::Pulled`] or [`Reply::Failed`].
    Pull(Load),
    /// Cancels the pull of this call.
    Cancel(u64),
    /// Shuts the engine down, and exits unless that shows a fault.
    Quit,
}

/// One rank's share of a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    /// What is pulled.
    pub source: Source,
    /// The request's blocks, with what each must hold afterwards.
    pub pages: Vec<Page>,
    /// How many of them are there already.
    pub cached: usize,
    /// Whether the bytes are checked the moment that the pull ends, and then watched for late writes.
    pub watched: bool,
}

/// What a pull starts from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    /// The scheduler has made this claim.
    Claim(Claim),
    /// The host claims this first, which counts towards the pull's time.
    Ticket(Ticket),
}

/// A host's word on a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// An order that has no other answer was carried out.
    Done,
    /// Where the engine listens.
    Address(SocketAddr),
    /// What the engine is doing.
    Status(Status),
    /// A counter's value.
    Count(u64),
    /// The ticket, and the time that `offer` took.
    Offered(Ticket, Duration),
    /// The hold has ended.
    Released(ReleaseCause),
    /// The claim has been made.
    Claimed(Claim),
    /// The producer keeps the hold for the claim, which now carries its pass.
    Kept(Claim),
    /// The time that `pull` took.
    Issued(Duration),
    /// The transport, and the time from the call to its event.
    Pulled(String, Duration),
    /// The tokens that a [store](crate::store) had in memory, on its disk and from peers.
    Served([u32; 3]),
    /// The claim or the pull has failed.
    Failed(Error),
}
