//! What a test tells the host, and what it learns from it.

use std::time::Duration;

use kvferry_engine::Error;
use kvferry_engine::layout::GroupKind;

use super::pool::NULL_BLOCK;
use crate::{GroupShape, Instance, Outcome, Params, REMOTE_PREFILL_KEY, Source};

/// What a [`Host`](super::Host) is like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Its ranks, 1 or an even number, and its groups.
    pub instance: Instance,
    /// With this, the ranks share out the tokens of full attention, so many at a time, in place of
    /// its heads.
    pub interleave: Option<u32>,
    /// Blocks in the pool that the groups share.
    pub pool_blocks: u32,
    /// The most tokens that a step computes of one request.
    pub chunk_tokens: u32,
    /// Slots allocated past the computed tokens, as for speculative decoding.
    pub lookahead_tokens: u32,
    /// How long its device takes to reach an event.
    pub device_lag: Duration,
    /// Whether it keeps the pins that a connector asks for.
    pub keeps_pins: bool,
    /// Whether it tells of each layer that a step has written. A group has one.
    pub tells_of_layers: bool,
    /// Whether a step that passes a block's end takes a snapshot of each recurrent state at the
    /// last one. The host frees it right after that step.
    pub takes_snapshots: bool,
}

impl Setup {
    /// A host of `ranks` whose groups have these kinds and tokens per block.
    pub fn new(ranks: u32, groups: &[(GroupKind, u32)]) -> Self {
        let null_block = Some(NULL_BLOCK);
        let shape = |&(kind, tokens_per_block)| GroupShape {
            null_block,
            ..GroupShape::new(kind, tokens_per_block)
        };
        let instance = Instance::new(ranks, groups.iter().map(shape).collect());
        let device_lag = Duration::from_micros(200);
        Self {
            instance,
            interleave: None,
            pool_blocks: 256,
            chunk_tokens: 32,
            lookahead_tokens: 0,
            device_lag,
            keeps_pins: true,
            tells_of_layers: false,
            takes_snapshots: false,
        }
    }

    /// One full-attention group in blocks of 16.
    pub fn dense(ranks: u32) -> Self {
        Self::new(ranks, &[(GroupKind::Full, 16)])
    }

    /// Full attention, a window of 20 in blocks of 8, and a recurrent state.
    pub fn hybrid(ranks: u32) -> Self {
        let window = GroupKind::Window { tokens: 20 };
        Self::new(ranks, &[(GroupKind::Full, 16), (window, 8), (GroupKind::State, 16)])
    }
}

/// Where a request is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// It has no blocks.
    Waiting,
    /// It waits for its load, even if it has been aborted.
    Loading,
    /// Steps compute it.
    Running,
    /// It has finished, and waits for its save.
    Held,
    /// Its blocks have been freed.
    Gone,
}

/// What became of a request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Served {
    /// The shares of its loads that succeeded.
    pub sources: Vec<Source>,
    /// The tokens that the host computed.
    pub computed_tokens: u32,
    /// Its completions, each counted once over all ranks.
    pub outcomes: Vec<Outcome>,
    /// What its client got, once it has finished.
    pub params: Option<Result<Params, Error>>,
}

impl Served {
    /// The tokens that a connector supplied.
    pub fn tokens_from(&self, connector: &str) -> u32 {
        self.sources.iter().filter(|s| s.connector == connector).map(|s| s.tokens).sum()
    }

    /// The tokens that any connector supplied.
    pub fn loaded_tokens(&self) -> u32 {
        self.sources.iter().map(|source| source.tokens).sum()
    }

    /// The params to send on to decode.
    ///
    /// # Panics
    /// It has not finished, or its connectors' params clashed.
    pub fn handoff(&self) -> Params {
        self.params.clone().expect("it has finished").expect("the params do not clash")
    }

    /// The params that a router gives decode from now on, without waiting for prefill. They lead
    /// to the prompt of the same id or [place](super::Prompt::at). `None` if prefill does not push.
    pub fn invitation(&self) -> Option<Params> {
        let reply = self.params.as_ref()?.as_ref().ok()?;
        let copy = |key: &str| Some((key.to_owned(), reply.get(key)?.clone()));
        let expects = (REMOTE_PREFILL_KEY.to_owned(), true.into());
        Some(Params::from_iter([expects, copy("remote_host")?, copy("remote_port")?]))
    }
}
