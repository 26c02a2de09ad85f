//! A serving engine without a model: it steps a connector stack, and computes KV from a pattern.
//! Prefill and decode both run one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::blocks::{Blocks, Tables};
use super::trace::Prompt;
use crate::connectors::{
    self, Allocation, Completion, Finish, Instance, Outcome, Params, Progress, SchedulerSide,
    Source, Stat, WorkerSide, metric,
};
use crate::memory::Cache;
use crate::model::{Deployment, wanted};
use crate::{Config, Error, ErrorKind, pattern};

/// Between steps that had nothing to do. Connectors are polled, as serving engines poll them.
const IDLE_STEP: Duration = Duration::from_micros(50);
/// With no request moving for this long, a completion has been lost.
const STALL: Duration = Duration::from_secs(120);

/// The cache of a host with one rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Geometry {
    pub deployment: Deployment,
    pub pool_blocks: u32,
    pub chunk_tokens: u32,
}

/// How a request came by its KV.
#[derive(Default)]
pub struct Served {
    /// Tokens by connector; empty if the load failed.
    pub sources: Vec<Source>,
    pub computed_tokens: u32,
    pub checked_bytes: u64,
    /// From its arrival until what connectors supply is in its blocks.
    pub latency: Duration,
    pub failure: Option<String>,
}

pub enum Update {
    /// The request has all its KV. The params are for the next instance.
    Finished(Served, Params),
    /// Its blocks are free.
    Freed,
}

/// What a host still keeps when the trace is over.
#[derive(Default, Serialize, Deserialize)]
pub struct Leftovers {
    pub blocks: u64,
    pub stats: Vec<Stat>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Queued,
    Loading,
    Computing,
    Saving,
}

struct Live {
    prompt: Prompt,
    stage: Stage,
    arrived: Instant,
    tables: Tables,
    loaded_tokens: u32,
    served: Served,
}

pub struct Host {
    scheduler: Box<dyn SchedulerSide>,
    worker: Box<dyn WorkerSide>,
    cache: Cache,
    blocks: Blocks,
    live: BTreeMap<String, Live>,
    updates: Vec<Update>,
    last_moved: Instant,
}

impl Host {
    pub fn start(config: &Config, geometry: Geometry) -> Result<Self, Error> {
        let Geometry { deployment, pool_blocks, chunk_tokens } = geometry;
        let cache = deployment.allocate(0, pool_blocks)?;
        let mut instance = Instance::of(cache.layout(), 1);
        instance.hash_tokens = chunk_tokens;
        let connector = config.connector()?;
        let mut scheduler = connector.scheduler(&instance)?;
        scheduler.identify(&crate::pattern::fingerprint());
        let mut worker = connector.worker(&instance, 0)?;
        scheduler.absorb(&worker.register(cache.clone())?)?;
        Ok(Self {
            scheduler,
            worker,
            cache,
            blocks: Blocks::new(deployment, pool_blocks),
            live: BTreeMap::new(),
            updates: Vec::new(),
            last_moved: Instant::now(),
        })
    }

    pub fn submit(&mut self, mut prompt: Prompt, params: &Params) {
        let arrived = Instant::now();
        prompt.tokens -= self.scheduler.arrived(&prompt, params).withhold_tokens;
        let (tables, served) = Default::default();
        let live = Live { prompt, stage: Stage::Queued, arrived, tables, loaded_tokens: 0, served };
        self.live.insert(live.prompt.id.clone(), live);
        self.last_moved = arrived;
    }

    pub fn is_idle(&self) -> bool {
        self.live.is_empty()
    }

    pub fn leftovers(&self) -> Leftovers {
        let stats = [self.scheduler.stats(), self.worker.stats()].concat();
        let pinned = stats.iter().filter(|stat| stat.name == metric::PINNED_BLOCKS);
        let blocks = self.blocks.in_use() + pinned.map(|stat| stat.value).sum::<u64>();
        Leftovers { blocks, stats }
    }

    /// One step of the engine. It sleeps briefly if no request moved.
    pub fn step(&mut self) -> Result<Vec<Update>, Error> {
        let start = Instant::now();
        self.each(Stage::Queued, Self::admit)?;
        self.each(Stage::Computing, Self::schedule)?;
        self.worker.begin_step(&self.scheduler.build_step()?)?;
        self.worker.start_loads(None);
        self.each(Stage::Computing, Self::compute)?;
        self.worker.start_saves(None);
        self.each(Stage::Computing, Self::finish)?;

        let output = self.worker.poll()?;
        if !output.report.is_empty() {
            self.scheduler.absorb(&output.report)?;
        }
        output.completions.into_iter().try_for_each(|completion| self.complete(completion))?;

        if self.last_moved < start {
            if let Some(id) = self.live.keys().next().filter(|_| start - self.last_moved > STALL) {
                let cause = format!("the request of {id} has not moved for {STALL:?}");
                return Err(Error::new(ErrorKind::EngineStopped, cause));
            }
            std::thread::sleep(IDLE_STEP);
        }
        Ok(std::mem::take(&mut self.updates))
    }

    /// Applies `action`, which returns the next stage or `None` for the end, to those in `stage`.
    fn each(
        &mut self,
        stage: Stage,
        action: fn(&mut Self, &mut Live) -> Result<Option<Stage>, Error>,
    ) -> Result<(), Error> {
        let due: Vec<_> = self.live.extract_if(.., |_, live| live.stage == stage).collect();
        due.into_iter().try_for_each(|(_, mut live)| {
            let next = action(self, &mut live)?;
            self.advance(live, next);
            Ok(())
        })
    }

    fn advance(&mut self, live: Live, next: Option<Stage>) {
        if next != Some(live.stage) {
            self.last_moved = Instant::now();
        }
        if let Some(stage) = next {
            self.live.insert(live.prompt.id.clone(), Live { stage, ..live });
        } else {
            self.blocks.give_back(live.tables);
            self.updates.push(Update::Freed);
        }
    }

    fn admit(&mut self, live: &mut Live) -> Result<Option<Stage>, Error> {
        let nothing_local = vec![0; self.cache.layout().groups.len()];
        let Some(supply) = self.scheduler.lookup(&live.prompt, &nothing_local) else {
            return Ok(Some(Stage::Queued));
        };
        let Some(tables) = self.blocks.take(supply.tokens, live.prompt.tokens)? else {
            return Ok(Some(Stage::Queued));
        };
        (live.tables, live.loaded_tokens) = (tables, supply.tokens);
        // Freed blocks often hold this very prefix, which would hide a load that wrote nothing.
        pattern::poison(&self.cache, &wanted(&live.tables, 0..supply.tokens))
            .map_err(Error::invalid)?;
        let allocation = Allocation::new(&live.tables, supply.tokens);
        live.served.sources = self.scheduler.allocated(&live.prompt, allocation);
        live.served.latency = live.arrived.elapsed();
        Ok(Some(if supply.tokens > 0 { Stage::Loading } else { Stage::Computing }))
    }

    fn schedule(&mut self, live: &mut Live) -> Result<Option<Stage>, Error> {
        let (tokens, tables) = (live.loaded_tokens..live.prompt.tokens, || live.tables.clone());
        if !tokens.is_empty() {
            self.scheduler.computed(&live.prompt, Progress::new(tokens, &tables));
        }
        Ok(Some(Stage::Computing))
    }

    fn compute(&mut self, live: &mut Live) -> Result<Option<Stage>, Error> {
        let tokens = live.loaded_tokens..live.prompt.tokens;
        live.served.computed_tokens = tokens.len() as u32;
        pattern::fill(&self.cache, &live.prompt.content(), &wanted(&live.tables, tokens))
            .map_err(Error::invalid)?;
        Ok(Some(Stage::Computing))
    }

    fn finish(&mut self, live: &mut Live) -> Result<Option<Stage>, Error> {
        let finish = Finish::ran_to_end(&live.tables, live.prompt.tokens);
        let finished = self.scheduler.finished(&live.prompt, finish);
        self.updates.push(Update::Finished(std::mem::take(&mut live.served), finished.params?));
        Ok((finished.blocks != connectors::Blocks::Free).then_some(Stage::Saving))
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Error> {
        self.scheduler.completed(&completion);
        let unexpected = || {
            let cause = format!("a connector reported {completion:?}, which was not due");
            Error::new(ErrorKind::EngineStopped, cause)
        };
        let mut live = self.live.remove(&*completion.request).ok_or_else(unexpected)?;
        let latency = live.arrived.elapsed();
        let checked = match (live.stage, &completion.outcome) {
            (Stage::Saving, Outcome::Saved) => {
                self.advance(live, None);
                return Ok(());
            }
            (Stage::Loading, Outcome::Loaded) => {
                let loaded = wanted(&live.tables, 0..live.loaded_tokens);
                pattern::check(&self.cache, &live.prompt.content(), &loaded)
                    .map_err(|mismatch| format!("wrong bytes: {mismatch}"))
            }
            (Stage::Loading, Outcome::LoadFailed(error)) => Err(error.to_string()),
            _ => return Err(unexpected()),
        };
        live.served.latency = latency;
        match checked {
            Ok(bytes) => live.served.checked_bytes = bytes,
            Err(cause) => {
                live.served.failure = Some(format!("{}: {cause}", live.prompt.id));
                live.served.sources.clear();
                live.loaded_tokens = 0;
            }
        }
        self.advance(live, Some(Stage::Computing));
        Ok(())
    }
}
