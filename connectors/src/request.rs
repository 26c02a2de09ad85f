//! A request's life, as a host tells it and a connector answers.

use std::ops::Range;
use std::sync::Arc;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Digest, Error, Fingerprint};

use crate::Tier;

/// Names a request from its arrival until its blocks are freed.
pub type RequestId = Arc<str>;

/// What travels with a request between instances: vLLM's `kv_transfer_params`.
pub type Params = serde_json::Map<String, serde_json::Value>;

/// The host's view of a request. A connector asks only for what it needs.
pub trait Request {
    /// Its name, which no other live request has.
    fn id(&self) -> &str;

    /// The tokens of its prompt, and those generated so far.
    fn tokens(&self) -> u32;

    /// A digest of all that determines the KV of its first `tokens`, or `None` if it has fewer.
    fn digest(&self, tokens: u32) -> Option<Digest>;

    /// A digest of its first `end` tokens, generated ones too, for each of the rising `ends` that it
    /// reaches. They are compared only with those that another instance gives for the same `ends`,
    /// so a host can make them in one pass, and they need not equal its [`digest`](Self::digest)s.
    fn prefix_digests(&self, ends: &[u32]) -> Vec<Digest> {
        ends.iter().map_while(|&end| self.digest(end)).collect()
    }

    /// Its block hashes from index `first` on, one for each whole
    /// [`hash_tokens`](crate::Instance::hash_tokens). Each covers all that determines the KV up to
    /// its end. A request with none is never stored.
    fn block_hashes(&self, first: usize) -> Vec<Digest>;

    /// A name that it shares with the other samples of one prompt, and with no other request.
    fn family(&self) -> Option<String>;

    /// What it adds to its [instance's fingerprint](crate::SchedulerSide::identify), such as the
    /// digest of its adapter's weights.
    fn facets(&self) -> Option<Fingerprint> {
        None
    }

    /// Where it stands in its client's call, if the host can tell.
    fn place(&self) -> Option<Place> {
        None
    }

    /// False if the host could not cut its prompt as the [`Arrival`] asked, or if its way of
    /// decoding leaves a window or a state elsewhere than its tables say.
    fn is_offerable(&self) -> bool {
        true
    }
}

/// One sequence of a client's call, which may have several prompts and several samples of each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// The call's name. A router that sends it to prefill and to decode at once gives both the same.
    pub call: String,
    /// The prompt's index.
    pub prompt: u32,
    /// The sample's index.
    pub sample: u32,
}

impl Place {
    /// That `sample` of that `prompt` of `call`.
    pub fn new(call: impl Into<String>, prompt: u32, sample: u32) -> Self {
        Self { call: call.into(), prompt, sample }
    }
}

/// What a host must do about a request that has arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Arrival {
    /// Tokens to cut from the prompt's end, since another instance will compute them.
    pub withhold_tokens: u32,
}

impl Arrival {
    /// Asks the host to leave the prompt's last `tokens` uncomputed.
    pub fn withholding(tokens: u32) -> Self {
        Self { withhold_tokens: tokens }
    }
}

/// What a connector can load, counted from the [first token](crate::Instance::first_token) of the host's hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Supply {
    /// Tokens after which it can restore every group, so that the host can compute on from there.
    pub tokens: u32,
    /// Tokens that it has for the full-attention groups, never fewer. More are of use when another
    /// connector supplies the rest.
    pub prefix_tokens: u32,
    /// Whether the load leaves the [rebuilt](crate::GroupShape::is_rebuilt) groups to the host.
    pub needs_rebuild: bool,
}

impl Supply {
    /// This many tokens of every group.
    pub fn new(tokens: u32) -> Self {
        Self { tokens, prefix_tokens: tokens, needs_rebuild: false }
    }

    /// The same, with the full-attention groups reaching to `prefix_tokens`.
    #[must_use]
    pub fn with_prefix(self, prefix_tokens: u32) -> Self {
        Self { prefix_tokens: prefix_tokens.max(self.tokens), ..self }
    }

    /// The same, saying whether the host must rebuild groups after it.
    #[must_use]
    pub fn needing_rebuild(self, needs_rebuild: bool) -> Self {
        Self { needs_rebuild: needs_rebuild && self.tokens > 0, ..self }
    }
}

/// A request's blocks, and how much of a [`Supply`] to load into them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Allocation<'a> {
    /// A table per group, from token 0 on.
    pub blocks: &'a [Vec<BlockId>],
    /// The tokens to load, which may be none.
    pub tokens: u32,
    /// Whether these are the load's last tokens. If not, another connector supplies the rest, and
    /// the window and recurrent groups with it.
    pub ends_load: bool,
}

impl<'a> Allocation<'a> {
    /// Asks for a whole load of `tokens`.
    pub fn new(blocks: &'a [Vec<BlockId>], tokens: u32) -> Self {
        Self { blocks, tokens, ends_load: true }
    }
}

/// One connector's share of a load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The connector's name.
    pub connector: String,
    /// How many tokens it loads.
    pub tokens: u32,
    /// Where an offload store had them. It gives a share for each tier.
    pub tier: Option<Tier>,
}

impl Source {
    /// The shares of a load that one connector supplies alone: none if it has no tokens.
    pub fn sole(connector: &str, tokens: u32) -> Vec<Self> {
        Vec::from_iter((tokens > 0).then(|| Self {
            connector: connector.into(),
            tokens,
            tier: None,
        }))
    }

    pub(crate) fn from_tier(connector: &str, tier: Tier, tokens: u32) -> Self {
        Self { connector: connector.into(), tokens, tier: Some(tier) }
    }
}

/// What one step computes of a request.
#[derive(Clone)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The tokens whose KV the step writes, not counting lookahead slots.
    pub tokens: Range<u32>,
    /// Fetches a table per group. Most steps fill no block and never call it.
    pub blocks: &'a dyn Fn() -> Vec<Vec<BlockId>>,
}

impl<'a> Progress<'a> {
    /// A step that computes `tokens` into `blocks`.
    pub fn new(tokens: Range<u32>, blocks: &'a dyn Fn() -> Vec<Vec<BlockId>>) -> Self {
        Self { tokens, blocks }
    }
}

/// A recurrent state that a host keeps beside the one that it computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The recurrent group.
    pub group: usize,
    /// The block that has it, which need not be in the request's table.
    pub block: BlockId,
    /// It is the state after exactly this many tokens.
    pub tokens: u32,
}

impl Snapshot {
    /// That `block` of that `group` has the state after `tokens`.
    pub fn new(group: usize, block: BlockId, tokens: u32) -> Self {
        Self { group, block, tokens }
    }
}

/// A change in the blocks that a host must keep as they are, even if their request is preempted or
/// ends. A block may have several pins. A host must handle every case, so none will be added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PinChange {
    /// Each of these gets one more pin.
    Pin {
        /// The request that has them.
        request: RequestId,
        /// A list per group.
        blocks: Vec<Vec<BlockId>>,
    },
    /// Each of these loses one.
    Unpin {
        /// The request that had them when they were pinned.
        request: RequestId,
        /// A list per group.
        blocks: Vec<Vec<BlockId>>,
    },
}

/// How a request ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Finish<'a> {
    /// Whether it was aborted, failed or was rejected. Nothing more of it is saved or offered then.
    pub aborted: bool,
    /// A table per group, from token 0 on.
    pub blocks: &'a [Vec<BlockId>],
    /// The tokens whose KV is final.
    pub settled_tokens: u32,
    /// Tokens after those that a step still in flight computes. They move a recurrent state on.
    pub in_flight_tokens: u32,
}

impl<'a> Finish<'a> {
    /// It ran to its end.
    pub fn ran_to_end(blocks: &'a [Vec<BlockId>], settled_tokens: u32) -> Self {
        Self { aborted: false, blocks, settled_tokens, in_flight_tokens: 0 }
    }

    /// It was aborted, failed or was rejected.
    pub fn aborted() -> Self {
        Self { aborted: true, ..Self::ran_to_end(&[], 0) }
    }

    /// The same, with a step still computing `tokens` more.
    #[must_use]
    pub fn in_flight(self, tokens: u32) -> Self {
        Self { in_flight_tokens: tokens, ..self }
    }
}

/// When a finished request's blocks may be freed. A host must handle every case, so none will be
/// added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// Now. No completion follows.
    Free,
    /// With the completion of its load, which is under way. No other follows.
    AfterLoad,
    /// With a completion of [`Outcome::Saved`](crate::Outcome::Saved).
    AfterSave,
}

/// A connector's answer to the end of a request.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Finished {
    /// When the blocks may be freed. This holds even if `params` is an error.
    pub blocks: Blocks,
    /// What to return to the client, or which key two connectors disagree on.
    pub params: Result<Params, Error>,
}

impl Finished {
    /// An answer with no params.
    pub fn new(blocks: Blocks) -> Self {
        Self { blocks, params: Ok(Params::new()) }
    }

    /// The same, returning `params` to the client.
    pub fn with_params(self, params: Params) -> Self {
        Self { params: Ok(params), ..self }
    }
}
