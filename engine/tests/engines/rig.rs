//! Engines with small caches whose every byte is known.

use std::ops::Deref;
use std::time::{Duration, Instant};

use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides, Wanted};
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::testing::MemoryNetwork;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{
    Claim, Digest, Engine, EngineConfig, Error, Event, Offer, Pull, PullId, ReleaseCause, Role,
    Ticket,
};
use kvferry_mock::Mock;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const BLOCKS: u32 = 64;
pub const TOKENS_PER_BLOCK: u32 = 16;
pub const HEADS: u32 = 4;
pub const HEAD_BYTES: u64 = 256;

#[derive(Clone)]
pub struct Rig {
    pub network: MemoryNetwork,
    pub mock: Mock,
    pub transports: TransportRegistry,
    pub config: EngineConfig,
    pub model: &'static str,
    pub dtype: &'static str,
    pub kind: GroupKind,
    /// Every rank holds every head, as with MLA.
    pub replicated: bool,
}

impl Rig {
    pub fn new() -> Self {
        Self::over(Mock::new())
    }

    pub fn over(mock: Mock) -> Self {
        let transports = TransportRegistry::default().with(mock.clone());
        let (network, config) = Default::default();
        let (model, dtype, kind) = ("toy", "bf16", GroupKind::Full);
        Self { network, mock, transports, config, model, dtype, kind, replicated: false }
    }

    pub fn with(&self, change: impl FnOnce(&mut EngineConfig)) -> Self {
        let mut rig = self.clone();
        change(&mut rig.config);
        rig
    }

    pub fn start(&self, role: Role) -> Result<Engine, Error> {
        let builder = Engine::builder(self.config.clone()).network(&self.network);
        builder.role(role).transports(self.transports.clone()).start()
    }

    pub fn solo(&self) -> Node {
        self.node(Role::Solo, 0, 1)
    }

    pub fn pair(&self) -> (Node, Node) {
        (self.solo(), self.solo())
    }

    pub fn instance(&self, ranks: u32) -> Instance {
        let scheduler = self.start(Role::Scheduler { ranks }).unwrap();
        let ranks = (0..ranks).map(|rank| self.rank(&scheduler, rank, ranks)).collect();
        Instance { scheduler, ranks }
    }

    pub fn rank(&self, scheduler: &Engine, rank: u32, ranks: u32) -> Node {
        let rig = self.with(|config| config.scheduler = Some(scheduler.address().to_string()));
        rig.node(Role::Rank { rank, ranks }, rank, ranks)
    }

    pub fn node(&self, role: Role, rank: u32, ranks: u32) -> Node {
        let (rank, ranks) = if self.replicated { (0, 1) } else { (rank, ranks) };
        let heads = Span { start: rank * HEADS / ranks, len: HEADS / ranks, total: HEADS };
        let block = u64::from(heads.len) * HEAD_BYTES;
        let token = HEAD_BYTES / u64::from(TOKENS_PER_BLOCK);
        let strides = Strides { block, kernel_block: block, token, shard: HEAD_BYTES };
        let part = Part::new("layer", self.dtype, heads, Span::whole(token as u32), strides);
        let group = Group::new(self.kind, TOKENS_PER_BLOCK, BLOCKS, vec![part]);
        let region = Region::allocate(u64::from(BLOCKS) * block).unwrap();
        let cache = Cache::new(Layout::new(self.model, vec![group]), vec![region]).unwrap();
        let engine = self.start(role).unwrap();
        engine.register(cache.clone()).unwrap();
        Node { engine, cache, heads }
    }
}

pub struct Instance {
    pub scheduler: Engine,
    pub ranks: Vec<Node>,
}

impl Instance {
    pub fn offer(&self, blocks: &[u32], fill: u8) -> Ticket {
        self.ranks.iter().for_each(|rank| rank.fill(blocks, fill));
        self.scheduler.offer(offer_of(blocks, fill)).unwrap()
    }
}

pub struct Node {
    pub engine: Engine,
    pub cache: Cache,
    heads: Span,
}

impl Deref for Node {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Node {
    /// Each head of each position gets a byte of its own.
    fn pages(&self, blocks: &[u32], fill: u8) -> Vec<(u64, Vec<u8>)> {
        let page = |(position, &block): (u32, &u32)| {
            let byte = |head| fill.wrapping_add((position * HEADS + head) as u8);
            let heads = self.heads.start..self.heads.start + self.heads.len;
            let bytes: Vec<_> = heads.flat_map(|head| [byte(head); HEAD_BYTES as usize]).collect();
            (u64::from(block) * bytes.len() as u64, bytes)
        };
        (0..).zip(blocks).map(page).collect()
    }

    pub fn fill(&self, blocks: &[u32], fill: u8) {
        for (offset, bytes) in self.pages(blocks, fill) {
            self.cache.regions()[0].write(offset, &bytes).unwrap();
        }
    }

    pub fn holds(&self, blocks: &[u32], fill: u8) -> bool {
        self.pages(blocks, fill).into_iter().all(|(offset, expected)| {
            let mut found = vec![0; expected.len()];
            self.cache.regions()[0].read(offset, &mut found).unwrap();
            found == expected
        })
    }

    pub fn hold(&self, blocks: &[u32], fill: u8) -> Ticket {
        self.fill(blocks, fill);
        self.engine.offer(offer_of(blocks, fill)).unwrap()
    }

    pub fn start_pull(&self, ticket: &Ticket, blocks: &[u32]) -> PullId {
        self.engine.pull(pull_of(&claim(self, ticket), blocks)).unwrap()
    }

    pub fn load(&self, ticket: &Ticket, blocks: &[u32]) -> Result<String, Error> {
        self.start_pull(ticket, blocks);
        outcome(self)
    }
}

pub fn offer_of(blocks: &[u32], fill: u8) -> Offer {
    let tokens = blocks.len() as u32 * TOKENS_PER_BLOCK;
    Offer::new(format!("prefill-{fill}"), tokens, Digest::of(&[fill]), vec![blocks.into()])
}

pub fn pull_of(claim: &Claim, blocks: &[u32]) -> Pull {
    let tokens = 0..blocks.len() as u32 * TOKENS_PER_BLOCK;
    Pull::new(claim, vec![Wanted::new(tokens, blocks.into())])
}

pub fn claim(engine: &Engine, ticket: &Ticket) -> Claim {
    engine.claim("decode", ticket, ticket.digest()).unwrap()
}

/// The first event that `pick` takes; those before it are dropped.
#[track_caller]
pub fn next<T>(engine: &Engine, pick: impl Fn(Event) -> Option<T>) -> T {
    std::iter::from_fn(|| engine.wait(PATIENCE)).find_map(pick).expect("the event never came")
}

/// The next pull's transport, or its error.
#[track_caller]
pub fn outcome(engine: &Engine) -> Result<String, Error> {
    next(engine, |event| match event {
        Event::Pulled { transport, .. } => Some(Ok(transport)),
        Event::Failed { error, .. } => Some(Err(error)),
        _ => None,
    })
}

#[track_caller]
pub fn claimed(engine: &Engine) -> Result<(), Error> {
    next(engine, |event| match event {
        Event::Claimed { .. } => Some(Ok(())),
        Event::ClaimFailed { error, .. } => Some(Err(error)),
        _ => None,
    })
}

#[track_caller]
pub fn released(engine: &Engine) -> ReleaseCause {
    next(engine, |event| if let Event::Released { cause, .. } = event { Some(cause) } else { None })
}

#[track_caller]
pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to pass that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Waits until nothing is left of any request.
#[track_caller]
pub fn assert_drained(engine: &Engine) {
    eventually("the engine has no work", || {
        let status = engine.status().unwrap();
        status.hold_count + status.pull_count + status.claim_count + status.early_messages == 0
    });
}
