//! A child process that holds one engine: a scheduler, a rank, or both.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Pools, Prefill};
use crate::cli::process::Parent;
use crate::layout::{BlockId, Wanted};
use crate::memory::Cache;
use crate::pattern::{self, Content, PatternError};
use crate::{
    Claim, Config, Digest, Engine, EngineConfig, Error, ErrorKind, Event, Offer, Pull, Role,
    Ticket, Whole,
};

/// The first order, which is answered with the engine's address.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub engine: EngineConfig,
    pub metrics_listen: Option<String>,
    pub role: Role,
}

/// Each is answered with what the method of the same name returns.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Register { pools: Box<Pools>, rank: u32 },
    Fill { seed: u64, wanted: Vec<Wanted> },
    Offer { name: String, prompt: Prompt, tables: Vec<Vec<BlockId>>, lease: Option<Duration> },
    OfferGrowing(Prompt),
    Play { prefill: Prefill, ticket: Ticket, tables: Vec<Vec<BlockId>> },
    Complete { ticket: Ticket, tables: Vec<Vec<BlockId>> },
    Withdraw(Ticket),
    AwaitRelease(Ticket),
    Claim { ticket: Ticket, prompt: Prompt },
    Pull { claim: Claim, wanted: Vec<Wanted> },
    Check { seed: u64, wanted: Vec<Wanted> },
}

/// Stands for a request's tokens: their KV is the pattern of `seed`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub seed: u64,
    pub tokens: u32,
}

impl Prompt {
    pub fn name(self) -> String {
        format!("request-{}", self.seed)
    }

    fn digest(self) -> Digest {
        Digest::of(&self.seed.to_le_bytes())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Offered {
    pub ticket: Ticket,
    /// How long the call kept the caller's thread.
    pub call: Duration,
}

/// One rank's pull.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pulled {
    pub bytes: u64,
    pub transport: String,
    pub path: Option<String>,
    /// On the one clock that processes of a host can compare.
    pub started: SystemTime,
    /// How long the call kept the caller's thread.
    pub call: Duration,
    /// From the call until the caller has the event.
    pub elapsed: Duration,
}

/// The bytes that were right, or the first that was wrong.
pub type Checked = Result<u64, String>;

pub fn run() -> anyhow::Result<()> {
    let parent = Parent::connect()?;
    let Some(start) = parent.order()? else { return Ok(()) };
    let started = Node::start(start);
    parent.reply(started.as_ref().map(Node::address).map_err(Error::clone));
    let Ok(mut node) = started else { return Ok(()) };
    while let Some(order) = parent.order()? {
        match order {
            Order::Register { pools, rank } => parent.reply(node.register(&pools, rank)),
            Order::Fill { seed, wanted } => parent.reply(node.fill(seed, &wanted)),
            Order::Offer { name, prompt, tables, lease } => {
                parent.reply(node.offer(name, prompt, tables, lease));
            }
            Order::OfferGrowing(prompt) => parent.reply(node.offer_growing(prompt)),
            Order::Play { prefill, ticket, tables } => {
                parent.reply(node.play(prefill, &ticket, &tables))
            }
            Order::Complete { ticket, tables } => {
                parent.reply(node.engine.complete(&ticket, Whole::new(tables)))
            }
            Order::Withdraw(ticket) => parent.reply(node.withdraw(&ticket)),
            Order::AwaitRelease(ticket) => parent.reply(node.await_release(&ticket)),
            Order::Claim { ticket, prompt } => parent.reply(node.claim(&ticket, prompt)),
            Order::Pull { claim, wanted } => parent.reply(node.pull(&claim, wanted)),
            Order::Check { seed, wanted } => parent.reply(node.check(seed, &wanted)),
        }
    }
    Ok(())
}

struct Node {
    engine: Engine,
    cache: Option<Cache>,
}

impl Node {
    fn start(Start { engine, metrics_listen, role }: Start) -> Result<Self, Error> {
        let config = Config { engine, metrics_listen, stable_pool: true, ..Config::default() };
        let engine = config.start(role)?;
        if !matches!(role, Role::Rank { .. }) {
            engine.set_fingerprint(pattern::fingerprint())?;
        }
        Ok(Self { engine, cache: None })
    }

    fn address(&self) -> SocketAddr {
        self.engine.address()
    }

    fn register(&mut self, pools: &Pools, rank: u32) -> Result<(), Error> {
        let cache = self.cache.insert(pools.allocate(rank)?);
        self.engine.register(cache.clone())
    }

    fn fill(&self, seed: u64, wanted: &[Wanted]) -> Result<u64, Error> {
        // A rank is told of each release too, and an event that is never taken counts as a hold.
        while self.engine.poll().is_some() {}
        pattern::fill(self.cache()?, &Content::uniform(seed), wanted).map_err(Error::invalid)
    }

    fn offer(
        &self,
        name: String,
        prompt: Prompt,
        tables: Vec<Vec<BlockId>>,
        lease: Option<Duration>,
    ) -> Result<Offered, Error> {
        let mut offer = Offer::new(name, prompt.tokens, prompt.digest(), tables);
        if let Some(lease) = lease {
            offer = offer.lease(lease);
        }
        let start = Instant::now();
        let ticket = self.engine.offer(offer)?;
        Ok(Offered { call: start.elapsed(), ticket })
    }

    fn offer_growing(&self, prompt: Prompt) -> Result<Ticket, Error> {
        self.engine.offer(Offer::growing(prompt.name(), prompt.tokens, prompt.digest()))
    }

    fn play(
        &self,
        prefill: Prefill,
        ticket: &Ticket,
        tables: &[Vec<BlockId>],
    ) -> Result<SystemTime, Error> {
        prefill.play(&self.engine, self.cache()?.layout(), ticket, tables)
    }

    fn withdraw(&self, ticket: &Ticket) -> Result<String, Error> {
        self.engine.withdraw(ticket);
        self.await_release(ticket)
    }

    /// Why the hold ended.
    fn await_release(&self, ticket: &Ticket) -> Result<String, Error> {
        self.wait_for(|event| match event {
            Event::Released { hold, cause, .. } if hold == ticket.hold() => {
                Some(Ok(cause.name().to_owned()))
            }
            _ => None,
        })
    }

    fn claim(&self, ticket: &Ticket, prompt: Prompt) -> Result<Claim, Error> {
        let ours = self.engine.claim(prompt.name(), ticket, prompt.digest())?;
        self.wait_for(|event| match event {
            Event::Claimed { claim, .. } if claim == ours.id() => Some(Ok(ours.clone())),
            Event::ClaimFailed { claim, error, .. } if claim == ours.id() => Some(Err(error)),
            _ => None,
        })
    }

    fn pull(&self, claim: &Claim, wanted: Vec<Wanted>) -> Result<Pulled, Error> {
        let (pull, started, start) = (Pull::new(claim, wanted), SystemTime::now(), Instant::now());
        self.engine.pull(pull)?;
        let call = start.elapsed();
        self.wait_for(|event| match event {
            Event::Pulled { bytes, transport, path, .. } => {
                Some(Ok(Pulled { elapsed: start.elapsed(), bytes, transport, path, started, call }))
            }
            Event::Failed { error, .. } => Some(Err(error)),
            _ => None,
        })
    }

    fn check(&self, seed: u64, wanted: &[Wanted]) -> Result<Checked, Error> {
        match pattern::check(self.cache()?, &Content::uniform(seed), wanted) {
            Err(PatternError::Failed(error)) => Err(error),
            checked => Ok(checked.map_err(|mismatch| mismatch.to_string())),
        }
    }

    fn cache(&self) -> Result<&Cache, Error> {
        self.cache.as_ref().ok_or_else(|| Error::invalid("this process has no cache"))
    }

    /// Needs no deadline: the engine ends every operation in bounded time.
    fn wait_for<T>(&self, pick: impl Fn(Event) -> Option<Result<T, Error>>) -> Result<T, Error> {
        loop {
            let event = self.engine.wait(Duration::from_secs(60));
            if let Some(result) = event.and_then(&pick) {
                return result;
            }
            if let Some(cause) = self.engine.failure() {
                return Err(Error::new(ErrorKind::EngineStopped, cause));
            }
        }
    }
}
