//! A serving engine without a model: it steps a connector stack, and computes KV from a pattern.
//! Its scheduler and all its ranks are in one process.

mod blocks;
mod prompt;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::blocks::Blocks;
use self::blocks::Tables;
pub use self::prompt::Prompt;
use crate::connectors::{
    self, Allocation, Completion, Finish, Instance, Outcome, Params, Progress, SchedulerSide,
    Source, Stat, Tally, Tier, WorkerSide, metric,
};
use crate::memory::Cache;
use crate::model::{Deployment, wanted};
use crate::{Config, Error, ErrorKind, pattern};

/// Between steps that had nothing to do. Connectors are polled, as serving engines poll them.
const IDLE_STEP: Duration = Duration::from_micros(50);
/// With no request moving for this long, a completion has been lost.
const STALL: Duration = Duration::from_secs(120);
/// For the last notifications and saves. Blocks that are still held then count as leaked.
const PATIENCE: Duration = Duration::from_secs(10);

/// A host's cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct Geometry {
    pub deployment: Deployment,
    pub pool_blocks: u32,
    pub chunk_tokens: u32,
}

/// How a request came by its KV.
#[derive(Default, Serialize, Deserialize)]
pub struct Served {
    /// Tokens by connector, or by tier if that is below host memory; empty if the load failed.
    pub sources: Vec<(String, u32)>,
    pub computed_tokens: u32,
    pub checked_bytes: u64,
    /// From its arrival until connectors knew what they supply. A store has it in host memory then.
    pub lookup: Duration,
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
    workers: Vec<Box<dyn WorkerSide>>,
    caches: Vec<Cache>,
    tally: Tally,
    blocks: Blocks,
    live: BTreeMap<String, Live>,
    updates: Vec<Update>,
    last_moved: Instant,
    /// When a rank last told the scheduler anything, such as that blocks are in host memory.
    pub last_report: Instant,
}

impl Host {
    pub fn start(config: &Config, geometry: Geometry) -> Result<Self, Error> {
        let mut host = Self::start_alone(config, geometry)?;
        host.identify();
        Ok(host)
    }

    /// Its stores turn to no disk or peer until it is [identified](Self::identify).
    pub fn start_alone(config: &Config, geometry: Geometry) -> Result<Self, Error> {
        let Geometry { deployment, pool_blocks, chunk_tokens } = geometry;
        let caches = (0..deployment.ranks()).map(|rank| deployment.allocate(rank, pool_blocks));
        let caches = caches.collect::<Result<Vec<_>, _>>()?;
        let mut instance = Instance::of(caches[0].layout(), deployment.ranks());
        instance.hash_tokens = chunk_tokens;
        let connector = config.connector()?;
        let mut scheduler = connector.scheduler(&instance)?;
        let mut workers = Vec::new();
        for (rank, cache) in (0..).zip(&caches) {
            let mut worker = connector.worker(&instance, rank)?;
            scheduler.absorb(&worker.register(cache.clone())?)?;
            workers.push(worker);
        }
        Ok(Self {
            scheduler,
            workers,
            caches,
            tally: Tally::new(instance.ranks),
            blocks: Blocks::new(deployment, pool_blocks),
            live: BTreeMap::new(),
            updates: Vec::new(),
            last_moved: Instant::now(),
            last_report: Instant::now(),
        })
    }

    pub fn identify(&mut self) {
        self.scheduler.identify(&pattern::fingerprint());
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

    /// Submits a request, and steps until it has all its KV.
    pub fn serve(&mut self, prompt: Prompt, params: &Params) -> Result<(Served, Params), Error> {
        self.submit(prompt, params);
        loop {
            for update in self.step()? {
                if let Update::Finished(served, params) = update {
                    return Ok((served, params));
                }
            }
        }
    }

    /// Empties the host memory of its stores. The weights stay the same.
    pub fn reset(&mut self) {
        self.scheduler.reset();
        self.identify();
    }

    /// The sum of a metric of the scheduler side.
    pub fn total(&self, name: &str) -> u64 {
        self.scheduler.stats().iter().filter(|stat| stat.name == name).map(|stat| stat.value).sum()
    }

    /// Steps until nothing is left of what `count` counts, or that has long stayed the same.
    pub fn await_none(&mut self, count: impl Fn(&Self) -> u64) -> Result<(), Error> {
        let (mut left, mut since) = (count(self), Instant::now());
        while left > 0 && since.elapsed() < PATIENCE {
            self.step()?;
            let before = std::mem::replace(&mut left, count(self));
            if left != before {
                since = Instant::now();
            }
        }
        Ok(())
    }

    /// Steps until its stores have all that they will get, on the disk too.
    pub fn await_saves(&mut self) -> Result<(), Error> {
        self.await_none(|host| {
            let is_save = |stat: &&Stat| {
                [metric::PINNED_BLOCKS, metric::DISK_UNSAVED_BLOCKS].contains(&&*stat.name)
            };
            host.scheduler.stats().iter().filter(is_save).map(|stat| stat.value).sum()
        })
    }

    /// Lets its last holds and saves end.
    pub fn drain(&mut self) -> Result<Leftovers, Error> {
        self.await_none(|host| host.live.len() as u64)?;
        self.await_saves()?;
        let ranks = self.workers.iter().flat_map(|worker| worker.stats());
        let stats = self.scheduler.stats().into_iter().chain(ranks).collect();
        Ok(Leftovers { blocks: self.blocks.in_use() + self.total(metric::PINNED_BLOCKS), stats })
    }

    /// One step of the engine. It sleeps briefly if no request moved.
    pub fn step(&mut self) -> Result<Vec<Update>, Error> {
        let start = Instant::now();
        self.each(Stage::Queued, Self::admit)?;
        self.each(Stage::Computing, Self::schedule)?;
        let metadata = self.scheduler.build_step()?;
        self.workers.iter_mut().try_for_each(|worker| worker.begin_step(&metadata))?;
        self.workers.iter_mut().for_each(|worker| worker.start_loads(None));
        self.each(Stage::Computing, Self::compute)?;
        self.workers.iter_mut().for_each(|worker| worker.start_saves(None));
        self.each(Stage::Computing, Self::finish)?;

        let mut completions = Vec::new();
        for worker in &mut self.workers {
            let output = worker.poll()?;
            if !output.report.is_empty() {
                self.last_report = Instant::now();
                self.scheduler.absorb(&output.report)?;
            }
            completions.extend(output.completions.into_iter().filter_map(|it| self.tally.add(it)));
        }
        completions.into_iter().try_for_each(|completion| self.complete(completion))?;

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

    fn on_each_rank<E>(&self, bytes: impl Fn(&Cache) -> Result<u64, E>) -> Result<u64, E> {
        self.caches.iter().map(bytes).sum()
    }

    fn admit(&mut self, live: &mut Live) -> Result<Option<Stage>, Error> {
        let nothing_local = vec![0; self.caches[0].layout().groups.len()];
        let Some(supply) = self.scheduler.lookup(&live.prompt, &nothing_local) else {
            return Ok(Some(Stage::Queued));
        };
        live.served.lookup = live.arrived.elapsed();
        let Some(tables) = self.blocks.take(supply.tokens, live.prompt.tokens)? else {
            return Ok(Some(Stage::Queued));
        };
        (live.tables, live.loaded_tokens) = (tables, supply.tokens);
        // Freed blocks often hold this very prefix, which would hide a load that wrote nothing.
        let (loaded, poisoning) = (wanted(&live.tables, 0..supply.tokens), Instant::now());
        self.on_each_rank(|cache| pattern::poison(cache, &loaded)).map_err(Error::invalid)?;
        live.arrived += poisoning.elapsed();
        let allocation = Allocation::new(&live.tables, supply.tokens);
        let share = |Source { connector, tokens, tier, .. }| match tier {
            None | Some(Tier::Memory) => (connector, tokens),
            Some(tier) => (tier.name().into(), tokens),
        };
        let sources = self.scheduler.allocated(&live.prompt, allocation);
        live.served.sources = sources.into_iter().map(share).collect();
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
        let (content, computed) = (live.prompt.content(), wanted(&live.tables, tokens));
        self.on_each_rank(|cache| pattern::fill(cache, &content, &computed))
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
                self.on_each_rank(|cache| pattern::check(cache, &live.prompt.content(), &loaded))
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
