//! A serving engine with no model, which holds a connector to its contract.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use kvferry_engine::{Error, Fingerprint};

use super::pool::{Access, Pool, Tables, layer_name};
use super::{Prompt, Served, Setup, Stage};
use crate::instance::hit;
use crate::{
    Allocation, Blocks, Completion, Connector, Finish, Outcome, Progress, Request, SchedulerSide,
    Snapshot, Source, Stat, StoreEvent, Tally, WorkerSide, metric,
};

/// Long enough for a very busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

struct Job {
    prompt: Prompt,
    stage: Stage,
    tables: Tables,
    /// Those of the step under way.
    snapshots: Vec<Snapshot>,
    computed: u32,
    loading_from: Vec<Source>,
    /// The ranks that have given the completion that it waits for.
    reported: BTreeSet<usize>,
    served: Served,
}

impl Job {
    /// Whether its hit ends in the host's cache or in a store, neither of which has a rebuilt group.
    fn rebuilds(&self) -> bool {
        self.loading_from.last().is_none_or(|source| source.tier.is_some())
    }
}

/// Schedules requests, drives a connector's two sides in one process, and panics at a wrong byte,
/// at a write to a free block and at a completion that it does not wait for.
pub struct Host {
    setup: Setup,
    workers: Vec<Box<dyn WorkerSide>>,
    scheduler: Box<dyn SchedulerSide>,
    pool: Pool,
    tally: Tally,
    jobs: BTreeMap<String, Job>,
    gone: BTreeMap<String, Served>,
    /// The stream's position before the last step, which the device may still be running.
    last_step: usize,
    fingerprint: Option<Fingerprint>,
}

impl Host {
    /// Starts both sides of `connector`, and registers a cache on each rank.
    ///
    /// # Errors
    /// The connector refused.
    pub fn start(connector: &dyn Connector, setup: Setup) -> Result<Self, Error> {
        let instance = &setup.instance;
        let scheduler = connector.scheduler(instance)?;
        let workers = (0..instance.ranks).map(|rank| connector.worker(instance, rank));
        let workers = workers.collect::<Result<_, _>>()?;
        let pool = Pool::new(instance, setup.interleave, setup.pool_blocks);
        let tally = Tally::new(instance.ranks);
        let (jobs, gone, last_step, fingerprint) = Default::default();
        let mut host =
            Self { setup, scheduler, workers, pool, tally, jobs, gone, last_step, fingerprint };
        host.register()?;
        host.keep_pins();
        Ok(host)
    }

    fn keep_pins(&mut self) {
        if self.setup.keeps_pins {
            self.scheduler.take_pins().into_iter().for_each(|change| self.pool.change_pins(change));
        }
    }

    fn register(&mut self) -> Result<(), Error> {
        let mut ranks = self.workers.iter_mut().zip(&self.pool.caches);
        ranks
            .try_for_each(|(worker, cache)| self.scheduler.absorb(&worker.register(cache.clone())?))
    }

    /// Deregisters every rank's cache and registers it again, as around a sleep.
    pub fn sleep_and_wake(&mut self) {
        for _ in 0..2 {
            self.workers.iter_mut().for_each(|worker| worker.deregister().expect("deregister"));
        }
        self.register().expect("register");
    }

    /// Queues a request.
    pub fn submit(&mut self, mut prompt: Prompt) {
        prompt.hash_tokens = self.setup.instance.hash_tokens;
        let withheld = self.scheduler.arrived(&prompt, &prompt.params).withhold_tokens;
        prompt.chain.truncate((prompt.tokens() - withheld) as usize);
        let (tables, snapshots, computed, loading_from, reported, served) = Default::default();
        let (id, stage) = (prompt.id.clone(), Stage::Waiting);
        let job =
            Job { prompt, stage, tables, snapshots, computed, loading_from, reported, served };
        assert!(self.jobs.insert(id, job).is_none(), "the id is in use");
    }

    /// Queues a request, and steps until its client has an answer. Its blocks may still be held.
    pub fn serve(&mut self, prompt: Prompt) -> Served {
        let id = prompt.id.clone();
        self.submit(prompt);
        self.step_until(|host| host.served(&id).params.is_some());
        self.served(&id).clone()
    }

    /// Aborts a request, even one that has finished, unless its blocks have been freed.
    pub fn abort(&mut self, id: &str) {
        self.with_job(id, |host, job| host.finish(job, true));
    }

    /// Takes the blocks from a request if it is running.
    pub fn preempt(&mut self, id: &str) {
        if let Some(job) = self.jobs.get_mut(id).filter(|job| job.stage == Stage::Running) {
            self.scheduler.preempted(id);
            self.pool.release(&mut job.tables);
            job.stage = Stage::Waiting;
        }
    }

    /// Has a running request compute its prompt again in the same blocks, as vLLM does after a load
    /// that it waited for has failed. The cache must have only full attention.
    pub fn rewind(&mut self, id: &str) {
        if let Some(job) = self.jobs.get_mut(id).filter(|job| job.stage == Stage::Running) {
            job.computed = 0;
        }
    }

    /// Runs one step, and takes what the ranks have to tell.
    pub fn step(&mut self) {
        self.check_device(self.last_step);
        self.last_step = self.pool.stream.position();
        let (mut admitted, mut forward) = (Vec::new(), Vec::new());
        for id in self.live() {
            self.with_job(&id, |host, job| {
                if job.stage == Stage::Waiting && host.admit(job) {
                    admitted.push(id.clone());
                }
                if job.stage == Stage::Running {
                    forward.push((id.clone(), host.schedule(job)));
                }
            });
        }
        let metadata = self.scheduler.build_step().expect("build_step").as_bytes().to_vec().into();
        self.keep_pins();
        if self.setup.instance.zeroes_before_step {
            self.pool.scrub();
            self.check_device(self.pool.stream.position());
        }
        self.workers.iter_mut().for_each(|w| w.begin_step(&metadata).expect("begin_step"));
        self.pool.scrub();
        admitted.iter().for_each(|id| self.fill_local_hit(&self.jobs[id]));
        let event = self.pool.stream.record(self.setup.device_lag);
        self.workers.iter_mut().for_each(|worker| worker.start_loads(Some(event.clone())));
        (0..self.setup.instance.groups.len()).for_each(|group| self.forward(group, &forward));
        let event = self.pool.stream.record(self.setup.device_lag);
        self.workers.iter_mut().for_each(|worker| worker.start_saves(Some(event.clone())));

        for (id, tokens) in forward {
            self.with_job(&id, |host, job| host.advance(job, tokens));
        }
        self.collect();
    }

    /// Steps until `done`, and panics if that takes a minute.
    pub fn step_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            let stages = || Vec::from_iter(self.jobs.iter().map(|(id, job)| (id, job.stage)));
            assert!(Instant::now() < deadline, "stuck with {:?}", stages());
            if self.jobs.values().all(|job| job.stage != Stage::Running) {
                std::thread::sleep(Duration::from_micros(200));
            }
            self.step();
        }
    }

    /// Steps until no stored block is pinned, and only requests that returned params are held.
    pub fn wait_for_saves(&mut self) {
        let is_saving = |job: &Job| {
            let handed_off = matches!(&job.served.params, Some(Ok(params)) if !params.is_empty());
            job.stage == Stage::Held && !handed_off
        };
        self.step();
        self.step_until(|host| {
            !host.jobs.values().any(is_saving) && host.total(metric::PINNED_BLOCKS) == 0
        });
    }

    /// Steps until every request is gone, and checks that nothing is left held, pinned or written.
    pub fn settle(&mut self) {
        self.step_until(|host| host.jobs.is_empty() && !host.pool.has_pins());
        self.wait_for_saves();
        assert_eq!(self.total(metric::REQUESTS), 0, "a connector still tracks a request");
        self.step();
        assert_eq!(self.free_blocks(), self.setup.pool_blocks);
        self.pool.expect_free_blocks_untouched();
        self.check_device(self.pool.stream.position());
    }

    /// The requests that are not gone.
    pub fn live(&self) -> Vec<String> {
        self.jobs.keys().cloned().collect()
    }

    /// Where a request is.
    pub fn stage(&self, id: &str) -> Stage {
        self.jobs.get(id).map_or(Stage::Gone, |job| job.stage)
    }

    /// What has become of a request so far.
    pub fn served(&self, id: &str) -> &Served {
        self.jobs.get(id).map_or_else(|| &self.gone[id], |job| &job.served)
    }

    /// Blocks that no request has.
    pub fn free_blocks(&self) -> u32 {
        self.pool.free_blocks()
    }

    /// The statistics of the scheduler side and of every rank.
    pub fn stats(&self) -> Vec<Stat> {
        let ranks = self.workers.iter().flat_map(|worker| worker.stats());
        ranks.chain(self.scheduler.stats()).collect()
    }

    /// The total of one connector's metric.
    pub fn stat(&self, connector: &str, name: &str) -> u64 {
        Stat::sum(&self.stats(), connector, name)
    }

    /// What the connector's stores have gained and lost. The first call turns that on.
    pub fn take_store_events(&mut self) -> Vec<StoreEvent> {
        self.scheduler.take_store_events()
    }

    /// Makes the connector forget what it has stored, and tells it that the weights are the same.
    pub fn reset(&mut self) {
        self.scheduler.reset();
        self.fingerprint.iter().for_each(|fingerprint| self.scheduler.identify(fingerprint));
    }

    /// As [`reset`](Self::reset), for weights that it has yet to [identify](Self::identify).
    pub fn change_weights(&mut self) {
        self.fingerprint = None;
        self.reset();
    }

    /// As [`reset`](Self::reset), after an adapter's reload has given a request these `facets`.
    pub fn change_facets(&mut self, id: &str, facets: Fingerprint) {
        self.with_job(id, |_, job| job.prompt = job.prompt.clone().with_facets(facets));
        self.reset();
    }

    /// Tells the connector what computes the KV from now on.
    pub fn identify(&mut self, fingerprint: &Fingerprint) {
        self.scheduler.identify(self.fingerprint.insert(fingerprint.clone()));
    }

    /// Tells the connector that the host waits for every request's blocks, or no longer does.
    pub fn set_paused(&mut self, paused: bool) {
        self.scheduler.set_paused(paused);
    }

    fn total(&self, name: &str) -> u64 {
        self.scheduler.stats().iter().filter(|stat| stat.name == name).map(|stat| stat.value).sum()
    }

    fn with_job(&mut self, id: &str, work: impl FnOnce(&mut Self, &mut Job)) {
        let Some((id, mut job)) = self.jobs.remove_entry(id) else { return };
        work(self, &mut job);
        if job.stage == Stage::Gone {
            self.pool.release(&mut job.tables);
            self.gone.insert(id, job.served);
        } else {
            self.jobs.insert(id, job);
        }
    }

    fn check_device(&self, position: usize) {
        if let Some(fault) = self.pool.stream.run_to(position) {
            panic!("{fault}");
        }
    }

    fn most_blocks(&self, prompt: &Prompt) -> u32 {
        let tokens = prompt.tokens() + prompt.generate + self.setup.lookahead_tokens;
        let spare = u32::from(self.setup.takes_snapshots);
        let groups = self.setup.instance.groups.iter();
        groups.map(|group| tokens.div_ceil(group.tokens_per_block) + spare).sum()
    }

    /// Looks the request up, and gives it blocks if enough are left for it to run to its end.
    fn admit(&mut self, job: &mut Job) -> bool {
        let (prompt, instance) = (&mut job.prompt, &self.setup.instance);
        let Some(supply) = self.scheduler.lookup(prompt, &prompt.have) else { return false };
        let others = self.jobs.values().filter(|other| other.stage != Stage::Waiting);
        let promised: u32 = others.map(|other| self.most_blocks(&other.prompt)).sum();
        let needed = promised + self.pool.orphans() + self.most_blocks(prompt);
        if needed > self.setup.pool_blocks {
            self.scheduler.reclaim(needed - self.setup.pool_blocks);
            return false;
        }
        let tokens = supply.tokens.min(prompt.load_limit);
        let start = instance.first_token(&prompt.have);
        if tokens == 0 {
            // The host can compute on only from a hit that all groups share.
            let shared = (0..instance.groups.len()).all(|group| hit(&prompt.have, group) == start);
            prompt.have.truncate(if shared { usize::MAX } else { 0 });
        }
        job.computed = instance.first_token(&prompt.have) + tokens;
        let loadable = instance.loadable(prompt.tokens());
        assert!(tokens == 0 || job.computed <= loadable, "it offers tokens that must be computed");
        self.pool.extend(&mut job.tables, job.computed..job.computed, self.setup.lookahead_tokens);
        job.loading_from = self.scheduler.allocated(prompt, Allocation::new(&job.tables, tokens));
        assert_eq!(job.loading_from.iter().map(|source| source.tokens).sum::<u32>(), tokens);
        if tokens == supply.tokens && instance.groups.iter().any(|group| group.is_rebuilt) {
            assert_eq!(supply.needs_rebuild, tokens > 0 && job.rebuilds(), "{supply:?}");
        }
        job.stage = if tokens > 0 { Stage::Loading } else { Stage::Running };
        true
    }

    fn fill_local_hit(&self, job: &Job) {
        let end = job.computed;
        for (group, shape) in self.setup.instance.groups.iter().enumerate() {
            let have = hit(&job.prompt.have, group);
            if shape.is_rebuilt {
                let rebuilt = if job.rebuilds() { end } else { 0 };
                self.pool.context(Access::Write, &job.prompt, &job.tables, group, rebuilt);
            } else if shape.is_full() || have == end || (shape.is_window() && have < end) {
                self.pool.context(Access::Write, &job.prompt, &job.tables, group, have.min(end));
            }
        }
    }

    fn schedule(&mut self, job: &mut Job) -> Range<u32> {
        let chunk = self.setup.chunk_tokens;
        let tokens = job.computed..job.prompt.tokens().min((job.computed / chunk + 1) * chunk);
        self.pool.trim(&mut job.tables, job.computed);
        self.pool.extend(&mut job.tables, tokens.clone(), self.setup.lookahead_tokens);
        if self.setup.takes_snapshots {
            job.snapshots = self.pool.take_snapshots(tokens.clone());
        }
        for &snapshot in &job.snapshots {
            self.scheduler.snapshot_taken(&job.prompt, snapshot);
        }
        if !tokens.is_empty() {
            let blocks = || job.tables.clone();
            self.scheduler.computed(&job.prompt, Progress::new(tokens.clone(), &blocks));
        }
        tokens
    }

    fn forward(&mut self, group: usize, batch: &[(String, Range<u32>)]) {
        for (id, tokens) in batch {
            let Job { prompt, tables, snapshots, .. } = &self.jobs[id];
            // Full attention is read only at the end, to keep long prompts cheap.
            if !self.setup.instance.groups[group].is_full() {
                self.pool.context(Access::Expect, prompt, tables, group, tokens.start);
            }
            self.pool.tokens(Access::Write, prompt, tables, group, tokens.clone());
            let snapshots = snapshots.iter().filter(|snapshot| snapshot.group == group);
            snapshots.for_each(|&snapshot| self.pool.write_snapshot(prompt, snapshot));
        }
        if self.setup.tells_of_layers {
            let (layer, event) =
                (layer_name(group), self.pool.stream.record(self.setup.device_lag));
            self.workers.iter_mut().for_each(|w| w.layer_written(&layer, Some(event.clone())));
        }
    }

    fn advance(&mut self, job: &mut Job, tokens: Range<u32>) {
        job.snapshots.drain(..).for_each(|mut snapshot| self.pool.put(&mut snapshot.block));
        job.served.computed_tokens += tokens.end - tokens.start;
        job.computed = tokens.end;
        if job.computed < job.prompt.tokens() {
            return;
        }
        if job.prompt.generate > 0 {
            job.prompt.generate -= 1;
            return job.prompt.push(job.computed);
        }
        for group in 0..job.tables.len() {
            self.pool.context(Access::Expect, &job.prompt, &job.tables, group, job.computed);
        }
        self.pool.trim(&mut job.tables, job.computed);
        self.finish(job, false);
    }

    fn finish(&mut self, job: &mut Job, aborted: bool) {
        let completed = Finish::ran_to_end(&job.tables, job.computed);
        let finish = if aborted { Finish::aborted() } else { completed };
        let finished = self.scheduler.finished(&job.prompt, finish);
        job.served.params.get_or_insert(finished.params);
        job.stage = match (job.stage, finished.blocks) {
            (Stage::Loading, Blocks::AfterLoad) => Stage::Loading,
            (Stage::Waiting | Stage::Running, Blocks::Free) => Stage::Gone,
            (Stage::Waiting | Stage::Running | Stage::Held, Blocks::AfterSave) => Stage::Held,
            (stage, blocks) => panic!("`{}` finished {stage:?} with {blocks:?}", job.prompt.id),
        };
    }

    fn collect(&mut self) {
        let mut ended = Vec::new();
        for (rank, worker) in self.workers.iter_mut().enumerate() {
            let output = worker.poll().expect("poll");
            self.scheduler.absorb(&output.report).expect("absorb");
            for completion in output.completions {
                let due =
                    if completion.outcome == Outcome::Saved { Stage::Held } else { Stage::Loading };
                let job = self.jobs.get_mut(&*completion.request).filter(|job| job.stage == due);
                let is_first = job.is_some_and(|job| job.reported.insert(rank));
                assert!(is_first, "rank {rank} gave a completion that is not due: {completion:?}");
                ended.extend(self.tally.add(completion));
            }
        }
        for completion in ended {
            self.scheduler.completed(&completion);
            self.with_job(&completion.request.clone(), |host, job| host.completed(job, completion));
        }
    }

    fn completed(&mut self, job: &mut Job, completion: Completion) {
        job.reported.clear();
        if job.served.params.is_some() {
            job.stage = Stage::Gone;
        } else if completion.outcome == Outcome::Loaded {
            for group in 0..job.tables.len() {
                self.pool.context(Access::Expect, &job.prompt, &job.tables, group, job.computed);
            }
            job.served.sources.append(&mut job.loading_from);
            // A host tells of the blocks again when it first schedules the request.
            assert_eq!(self.scheduler.allocated(&job.prompt, Allocation::new(&job.tables, 0)), []);
            job.stage = Stage::Running;
        } else {
            assert!(job.served.outcomes.len() < 16, "`{}` fails to load for ever", job.prompt.id);
            self.pool.release(&mut job.tables);
            job.stage = Stage::Waiting;
        }
        job.served.outcomes.push(completion.outcome);
    }
}
