//! The offload connector on a workload's decode rank.

use std::slice::from_ref;
use std::time::Duration;

use anyhow::ensure;
use kvferry::cli::Workload;
use kvferry::connectors::testing::Prompt;
use kvferry::connectors::{
    Allocation, ConnectorConfig, ConnectorRegistry, Finish, Instance, Outcome, Params,
    SchedulerSide, StackConfig, WorkerSide,
};
use kvferry::cuda::Device;
use kvferry::memory::{self, DeviceMemory};
use kvferry::pattern::{self, Content};
use kvferry::testing::conformance::contiguous;

use crate::pool::Pool;
use crate::{gb_per_s, median, timed};

pub fn report(workload: Workload, rounds: u32) -> anyhow::Result<()> {
    let (device, (tokens, blocks, [_, decode])) = (Device::open(0)?, workload.shape()?);
    let mut host = Host::start(Pool::new(&device, decode, tokens, blocks)?)?;
    let bytes = host.pool.bytes();
    let (on_gpu, pinned) = (device.allocate(bytes)?, device.allocate_pinned(bytes)?);
    let copy = |from, to| timed(|| memory::copy(&contiguous(0, 0, bytes), from, to));
    let (on_gpu, pinned) = (from_ref(&on_gpu), from_ref(&pinned));
    let [save, load, to_host, to_gpu] = median(rounds, || {
        let save = host.prepare_save().and_then(|()| timed(|| host.save()))?;
        let load = host.prepare_load().and_then(|()| timed(|| host.load()))?;
        Ok([save, load, copy(on_gpu, pinned)?, copy(pinned, on_gpu)?])
    })?;
    host.verify()?;
    for (direction, time, plain) in [("save", save, to_host), ("load", load, to_gpu)] {
        let (gb_per_s, share) = (gb_per_s(bytes, time), plain.div_duration_f64(time));
        let result = serde_json::json!({
            "workload": workload, "direction": direction, "gb_per_s": gb_per_s, "share": share,
        });
        println!("{result}");
    }
    Ok(())
}

/// Saves one request after another, and loads each back into other blocks.
pub struct Host {
    pool: Pool,
    scheduler: Box<dyn SchedulerSide>,
    worker: Box<dyn WorkerSide>,
    requests: u32,
}

impl Host {
    pub fn start(mut pool: Pool) -> anyhow::Result<Self> {
        pool.shuffle()?;
        let mut stack = StackConfig::default();
        stack.engine.allow_fallback = false;
        stack.connectors.push(ConnectorConfig::new("offload").option("size", 3 * pool.bytes()));
        let connector = ConnectorRegistry::new(kvferry::transports()).build(&stack)?;
        let mut instance = Instance::of(pool.cache.layout(), 1);
        instance.hash_tokens = 1;
        let (mut scheduler, mut worker) =
            (connector.scheduler(&instance)?, connector.worker(&instance, 0)?);
        scheduler.absorb(&worker.register(pool.cache.clone())?)?;
        Ok(Self { pool, scheduler, worker, requests: 0 })
    }

    fn arrive(&mut self, verb: &str) -> Prompt {
        let (number, tokens) = (self.requests, self.pool.tokens);
        let prompt = Prompt::new(format!("{verb}-{number}"), number..number + tokens);
        let _ = self.scheduler.arrived(&prompt, &Params::new());
        prompt
    }

    pub fn prepare_save(&mut self) -> anyhow::Result<()> {
        self.requests += 1;
        let prompt = self.arrive("save");
        let _ = self
            .scheduler
            .finished(&prompt, Finish::ran_to_end(&self.pool.tables, self.pool.tokens));
        Ok(self.worker.begin_step(&self.scheduler.build_step()?)?)
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        self.worker.start_saves(None);
        self.wait_for(&Outcome::Saved)
    }

    pub fn prepare_load(&mut self) -> anyhow::Result<()> {
        self.pool.shuffle()?;
        let (prompt, tokens) = (self.arrive("load"), self.pool.tokens);
        let hit = self.scheduler.lookup(&prompt, &[0]).map(|hit| hit.tokens);
        ensure!(hit == Some(tokens), "the store has {hit:?} of {tokens} tokens");
        self.scheduler.allocated(&prompt, Allocation::new(&self.pool.tables, tokens));
        Ok(self.worker.begin_step(&self.scheduler.build_step()?)?)
    }

    pub fn load(&mut self) -> anyhow::Result<()> {
        self.worker.start_loads(None);
        self.wait_for(&Outcome::Loaded)
    }

    /// A host polls once a step. This polls all the time, so that only the copy is timed.
    fn wait_for(&mut self, outcome: &Outcome) -> anyhow::Result<()> {
        let start = std::time::Instant::now();
        loop {
            let output = self.worker.poll()?;
            self.scheduler.absorb(&output.report)?;
            if let Some(completion) = output.completions.first() {
                ensure!(completion.outcome == *outcome, "{completion:?}");
                self.scheduler.completed(completion);
                return Ok(());
            }
            ensure!(start.elapsed() < Duration::from_secs(120), "nothing was {outcome:?}");
            std::thread::yield_now();
        }
    }

    fn verify(&mut self) -> anyhow::Result<()> {
        let content = Content::uniform(1);
        pattern::fill(&self.pool.cache, &content, &self.pool.wanted())?;
        self.prepare_save().and_then(|()| self.save())?;
        self.prepare_load()?;
        pattern::poison(&self.pool.cache, &self.pool.wanted())?;
        self.load()?;
        pattern::check(&self.pool.cache, &content, &self.pool.wanted())?;
        Ok(())
    }
}
