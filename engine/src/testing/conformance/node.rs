//! A real engine on the subject, with a small cache whose every cell can be told from the others.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Subject;
use super::pause::Pause;
use crate::api::Engine;
use crate::config::{EngineConfig, Secret};
use crate::error::ErrorKind;
use crate::ids::{Digest, PullId};
use crate::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides, Wanted};
use crate::memory::{Cache, Region};
use crate::ticket::Ticket;
use crate::transport::TransportRegistry;
use crate::types::{Claim, Event, Offer, Pull, ReleaseCause, Role};

pub(super) const LAYERS: u32 = 2;
const HEADS: u32 = 4;
const BLOCK_TOKENS: u32 = 16;
const POOL_BLOCKS: u32 = 5;
/// Every request has as many, in the same blocks, which differ between the two sides.
pub(super) const TOKENS: u32 = 4 * BLOCK_TOKENS;
pub(super) const OFFERED: [BlockId; 4] = [3, 0, 4, 1];
pub(super) const LOADED: [BlockId; 4] = [2, 4, 0, 3];
pub(super) const CELLS_PER_REQUEST: u64 = (LAYERS * HEADS * TOKENS) as u64;

pub(super) struct Node {
    pub engine: Engine,
    pub pause: Arc<Pause>,
    subject: Subject,
    heads: Span,
    cache: Option<Cache>,
}

impl Node {
    pub fn start(subject: &Subject, role: Role, adjust: impl FnOnce(&mut EngineConfig)) -> Self {
        let name = subject.factory.name().to_owned();
        let mut config = EngineConfig {
            listen: SocketAddr::new(subject.listen, 0).to_string(),
            ports: subject.ports,
            secret: Some(Secret::new("the secret of the conformance suite")),
            transports: vec![name.clone()],
            transport: [(name, subject.options.clone())].into(),
            allow_fallback: false,
            encrypt: subject.encrypt,
            peer_timeout: subject.patience / 2,
            stall_timeout: subject.patience / 2,
            ..EngineConfig::default()
        };
        adjust(&mut config);
        let (pause, factory) = Pause::around(subject.factory.clone());
        let builder =
            Engine::builder(config).transports(TransportRegistry::default().with(factory));
        let engine = builder.role(role).start().expect("the engine starts");
        let heads = match role {
            Role::Rank { rank, ranks } => {
                Span { start: rank * HEADS / ranks, len: HEADS / ranks, total: HEADS }
            }
            _ => Span::whole(HEADS),
        };
        Self { engine, pause, subject: subject.clone(), heads, cache: None }
    }

    /// An instance of one rank, with its cache registered.
    pub fn solo(subject: &Subject, cell_bytes: u64) -> Self {
        Self::start(subject, Role::Solo, |_| {}).with_cache(cell_bytes)
    }

    /// Registers new memory, token-major, so that a share of the heads is many short runs.
    pub fn with_cache(self, cell_bytes: u64) -> Self {
        let token = cell_bytes * u64::from(self.heads.len);
        let block = token * u64::from(BLOCK_TOKENS);
        let strides = Strides { block, kernel_block: block, token, shard: cell_bytes };
        let cell = Span::whole(cell_bytes as u32);
        let part = |n| Part::new(format!("layer.{n}"), "u8", self.heads, cell, strides).at(n, 0);
        let parts = (0..LAYERS).map(part).collect();
        let group = Group::new(GroupKind::Full, BLOCK_TOKENS, POOL_BLOCKS, parts);
        let regions = (0..LAYERS).map(|_| (self.subject.allocate)(block * u64::from(POOL_BLOCKS)));
        let cache = Cache::new(Layout::new("conformance", vec![group]), regions.collect()).unwrap();
        self.engine.register(cache.clone()).expect("the cache is registered");
        Self { cache: Some(cache), ..self }
    }

    /// Visits each cell of a request in `blocks`, with the bytes that follow from its layer's and
    /// its token's seed.
    fn cells(
        &self,
        blocks: [BlockId; 4],
        seed: impl Fn(u32, u32) -> u64,
        mut visit: impl FnMut(&Region, u64, &[u8]),
    ) {
        let cache = self.cache.as_ref().expect("a registered cache");
        for (part, region) in cache.layout().groups[0].parts.iter().zip(cache.regions()) {
            for (token, head) in (0..TOKENS).flat_map(|t| (0..self.heads.len).map(move |h| (t, h)))
            {
                let offset = u64::from(blocks[(token / BLOCK_TOKENS) as usize])
                    * part.strides.block
                    + u64::from(token % BLOCK_TOKENS) * part.strides.token
                    + u64::from(head) * part.strides.shard;
                let seed = seed(part.region, token);
                let name =
                    [seed as u8, part.region as u8, token as u8, (self.heads.start + head) as u8];
                visit(region, offset, &name.repeat(part.cell.len as usize / name.len()));
            }
        }
    }

    pub fn fill(&self, blocks: [BlockId; 4], seed: u64) {
        self.fill_each(blocks, |_, _| seed);
    }

    /// Leaves a cell that has its bytes already alone, since a peer may be reading it.
    pub fn fill_each(&self, blocks: [BlockId; 4], seed: impl Fn(u32, u32) -> u64) {
        self.cells(blocks, seed, |region, offset, bytes| {
            if !has(region, offset, bytes) {
                region.write(offset, bytes).unwrap();
            }
        });
    }

    pub fn has_loaded(&self, seed: impl Fn(u32, u32) -> u64) -> bool {
        let mut is_right = true;
        self.cells(LOADED, seed, |region, offset, bytes| is_right &= has(region, offset, bytes));
        is_right
    }

    pub fn assert_loaded(&self, seed: u64) {
        self.cells(
            LOADED,
            |_, _| seed,
            |region, offset, bytes| {
                assert!(
                    has(region, offset, bytes),
                    "the cell at byte {offset} is not {:?}",
                    &bytes[..4]
                );
            },
        );
    }

    pub fn offer(&self, adjust: impl FnOnce(Offer) -> Offer) -> Ticket {
        let offer = Offer::new("prefill", TOKENS, Digest::of(b"prompt"), vec![OFFERED.into()]);
        self.engine.offer(adjust(offer)).expect("the offer is accepted")
    }

    pub fn fill_and_offer(&self, seed: u64) -> Ticket {
        self.fill(OFFERED, seed);
        self.offer(|offer| offer)
    }

    pub fn claim(&self, ticket: &Ticket) -> Claim {
        self.engine.claim("decode", ticket, ticket.digest()).expect("the claim is accepted")
    }

    pub fn pull(&self, claim: &Claim) -> PullId {
        let wanted = vec![Wanted { tokens: 0..TOKENS, blocks: LOADED.into() }];
        self.engine.pull(Pull::new(claim, wanted)).expect("the pull is accepted")
    }

    /// Claims, pulls, and waits for the end of the pull.
    pub async fn load(&self, ticket: &Ticket) -> Result<(), ErrorKind> {
        self.pull(&self.claim(ticket));
        self.pulled().await
    }

    pub async fn pulled(&self) -> Result<(), ErrorKind> {
        loop {
            match self.event().await {
                Event::Pulled { transport, .. } => {
                    assert_eq!(transport, self.subject.factory.name());
                    return Ok(());
                }
                Event::Failed { error, .. } => {
                    eprintln!("a pull failed: {error}");
                    return Err(error.kind());
                }
                _ => {}
            }
        }
    }

    pub async fn claimed(&self) {
        while !matches!(self.event().await, Event::Claimed { .. }) {}
    }

    pub async fn released(&self) -> ReleaseCause {
        loop {
            if let Event::Released { cause, .. } = self.event().await {
                return cause;
            }
        }
    }

    async fn event(&self) -> Event {
        match self.engine.next_event().await.expect("the engine runs") {
            Event::EngineFailed { error, .. } => panic!("the engine failed: {error}"),
            event => event,
        }
    }
}

fn has(region: &Region, offset: u64, expected: &[u8]) -> bool {
    let mut found = vec![0; expected.len()];
    region.read(offset, &mut found).unwrap();
    found == expected
}
