//! Prefill/decode transfer over the engine.

mod batches;
mod consumer;
mod keeper;
mod keys;
mod params;
mod pins;
mod producer;
mod push;
mod resolver;
mod scheduler;
mod search;
mod trail;
mod worker;

use std::net::SocketAddr;

use kvferry_engine::layout::{BlockId, Layout, Wanted};
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Claim, Desk, Engine, EngineConfig, Error, Role, Ticket};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::resolver::{Lookup, Resolver};
use crate::door::Door;
use crate::{Bidirectional, Connector, Instance, RequestId, SchedulerSide, WorkerSide};
use scheduler::TransferScheduler;
use worker::TransferWorker;

/// The transfer param that carries a ticket from prefill to decode.
pub const TICKET_KEY: &str = "kvferry_ticket";
/// The transfer param by which a router asks prefill for a ticket.
pub const REMOTE_DECODE_KEY: &str = "do_remote_decode";
/// The transfer param that tells decode to expect a ticket.
pub const REMOTE_PREFILL_KEY: &str = "do_remote_prefill";
/// The config key of a [`TransferMode`], and the transfer param by which routers learn of it.
pub(crate) const TRANSFER_MODE_KEY: &str = "transfer_mode";

/// When a prefill offers a prompt. Decode follows whatever its request brings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransferMode {
    /// When it is whole, to the decode that brings its ticket.
    #[default]
    Pull,
    /// Chunk by chunk and under a key too, so that a router can send to both sides at once.
    Push,
}

/// Which ends of a handoff an instance takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransferRole {
    /// It offers what it has prefilled.
    #[serde(alias = "kv_producer")]
    Producer,
    /// It pulls what another instance has prefilled.
    #[serde(alias = "kv_consumer")]
    Consumer,
    /// It does either, as each request asks.
    #[default]
    #[serde(alias = "kv_both")]
    Both,
}

/// Hands a prompt's KV from the instance that prefilled it to the one that decodes it.
///
/// A request with [`REMOTE_DECODE_KEY`] set is offered when it completes, and returns a ticket
/// under [`TICKET_KEY`]. A request that arrives with one claims it, and pulls what the host lacks.
/// In [push mode](TransferMode::Push), decode needs no ticket, and loads while prefill computes.
/// If it is [bidirectional](Self::bidirectional), the next turn's prefill loads what decode computed.
pub struct TransferConnector {
    name: String,
    config: EngineConfig,
    transports: TransportRegistry,
    role: TransferRole,
    mode: TransferMode,
    bidirectional: Bidirectional,
    desk: Desk,
    /// Where the scheduler side that was last started from here listens.
    scheduler: Mutex<Option<SocketAddr>>,
}

impl TransferConnector {
    /// A connector each side of which starts an engine with `config`.
    ///
    /// A producer's ranks must find their scheduler: give it a fixed port, or start the scheduler
    /// side first and the ranks from the same connector.
    pub fn new(config: EngineConfig, transports: TransportRegistry, role: TransferRole) -> Self {
        let (name, (mode, bidirectional, desk, scheduler)) =
            ("transfer".into(), Default::default());
        Self { name, config, transports, role, mode, bidirectional, desk, scheduler }
    }

    /// The same in another mode.
    #[must_use]
    pub fn mode(self, mode: TransferMode) -> Self {
        Self { mode, ..self }
    }

    /// The same with these settings of the way back from decode.
    #[must_use]
    pub fn bidirectional(self, bidirectional: Bidirectional) -> Self {
        Self { bidirectional, ..self }
    }

    /// The same under another name.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Takes a `listen` address that an offload store may have too.
    pub(crate) fn at(self, door: &Door) -> Self {
        door.give_to_transfer();
        Self { desk: door.desk.clone(), ..self }
    }

    fn start(&self, config: EngineConfig, role: Role) -> Result<Engine, Error> {
        let builder = Engine::builder(config).role(role).desk(self.desk.clone());
        builder.transports(self.transports.clone()).start()
    }

    fn ever_offers(&self) -> bool {
        self.role != TransferRole::Consumer || self.bidirectional.enabled
    }

    fn rank_config(&self) -> Result<EngineConfig, Error> {
        let mut config = self.config.clone();
        if !config.scheduler.as_ref().unwrap_or(&config.listen).ends_with(":0") {
            return Ok(config);
        }
        let advice = "the ranks cannot find a scheduler on a free port; give `listen` a fixed one";
        match (*self.scheduler.lock(), self.role) {
            _ if !self.ever_offers() => {}
            (Some(address), _) => config.scheduler = Some(address.to_string()),
            (None, TransferRole::Producer) => return Err(Error::config(advice)),
            (None, _) => tracing::warn!("this instance can only pull: {advice}"),
        }
        Ok(config)
    }
}

impl Connector for TransferConnector {
    fn name(&self) -> &str {
        &self.name
    }

    fn pins_memory(&self) -> bool {
        let named = &self.config.transports;
        if named.is_empty() {
            return self.transports.iter().any(|transport| transport.pins_memory());
        }
        named.iter().filter_map(|name| self.transports.get(name).ok()).any(|t| t.pins_memory())
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        instance.check()?;
        let engine = self.start(self.config.clone(), Role::Scheduler { ranks: instance.ranks })?;
        *self.scheduler.lock() = Some(engine.address());
        Ok(Box::new(TransferScheduler::new(self, engine, instance.clone())))
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        instance.check_rank(rank)?;
        let engine = self.start(self.rank_config()?, Role::Rank { rank, ranks: instance.ranks })?;
        let (name, instance) = (&self.name, instance.clone());
        Ok(Box::new(TransferWorker::new(name, engine, instance, rank, self.ever_offers())))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Step {
    loads: Vec<Load>,
    /// Requests that ended while loading.
    cancels: Vec<RequestId>,
    /// Requests whose hold has ended. Only the scheduler's engine is sure to learn of that, as a
    /// rank may have missed the offer, so it is what makes every rank report once.
    released: Vec<RequestId>,
    /// Requests that will be offered, and whose KV may be whole once this step has run.
    prefilled: Vec<RequestId>,
    chunks: Vec<Chunk>,
    /// Requests whose KV an earlier step completes, which ranks may not have run when they finished.
    fences: Vec<RequestId>,
}

/// How far a step takes a growing offer.
#[derive(Serialize, Deserialize)]
struct Chunk {
    ticket: Ticket,
    tokens: u32,
    /// Empty for windows and states, which move at the end.
    blocks: Vec<Vec<BlockId>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Report {
    /// A rank's number and layout, when it has registered a cache.
    layout: Option<(u32, Layout)>,
    /// The [fences](Step::fences) that it has reached.
    fences: Vec<RequestId>,
}

#[derive(Serialize, Deserialize)]
struct Load {
    request: RequestId,
    /// None if the host asked for tokens that were not on offer.
    claim: Option<Claim>,
    wanted: Vec<Wanted>,
}
