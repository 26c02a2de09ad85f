//! The two sides of a stack. Their doc comments are Python's docstrings.

use std::collections::HashMap;

use kvferry::connectors::{
    self, Allocation, Completion, Finish, Message, Outcome, Progress, Request as _, Snapshot,
    Supply,
};
use kvferry::layout::BlockId;
use kvferry::{Error, ErrorKind, Role};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::params::to_params;
use super::request::Request;
use super::results::{self, Object};
use super::running::Running;
use crate::cache::Cache;
use crate::engine::{Facets, to_fingerprint, to_tables};
use crate::errors::raise;
use crate::memory::CudaEvent;
use crate::numbers::argument;

type Objects<'py> = PyResult<Vec<Bound<'py, PyAny>>>;

/// A worker side's report, and why each of its failed loads failed: a host may carry only ids.
type Report = (Message, Vec<(String, Error)>);

fn encode(report: &Report) -> PyResult<Vec<u8>> {
    Ok(Message::encode(report).map_err(raise)?.as_bytes().into())
}

fn tables(blocks: &Bound<'_, PyAny>) -> PyResult<Vec<Vec<BlockId>>> {
    to_tables(&blocks.extract::<Vec<_>>()?)
}

/// A `kvferry.connectors.Completion`.
#[derive(FromPyObject)]
struct CompletionSpec {
    request: String,
    outcome: String,
}

/// Decides what is loaded and saved. It sees block ids, never memory, and no call waits.
/// Block tables are always one for each group, from token 0 on. One thread at a time may call it.
#[pyclass(module = "kvferry.connectors")]
pub struct SchedulerSide {
    side: Running<Box<dyn connectors::SchedulerSide>>,
    /// The first error of each load that has yet to end on its other ranks.
    failures: HashMap<String, Error>,
}

impl SchedulerSide {
    pub(super) fn new(side: Box<dyn connectors::SchedulerSide>) -> Self {
        Self { side: Running::new(side), failures: HashMap::new() }
    }

    fn look_up(
        &mut self,
        request: Bound<'_, PyAny>,
        have: Option<Vec<i64>>,
    ) -> PyResult<Option<Supply>> {
        let have = have.into_iter().flatten().map(|tokens| argument("a hit", tokens));
        let (side, have) = (self.side.get()?, have.collect::<PyResult<Vec<_>>>()?);
        Request::lend(request, |request| side.lookup(request, &have))
    }

    fn finish<'py>(&mut self, request: Bound<'py, PyAny>, finish: Finish<'_>) -> Object<'py> {
        let (py, side) = (request.py(), self.side.get()?);
        results::finished(py, Request::lend(request, |request| side.finished(request, finish))?)
    }
}

#[pymethods]
impl SchedulerSide {
    /// A request has joined the queue, with its client's `params`, which may be anything.
    /// Returns how many tokens to cut from the prompt's end, since another instance computes them.
    #[pyo3(signature = (request, params=None))]
    fn arrived(
        &mut self,
        request: Bound<'_, PyAny>,
        params: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<u32> {
        let (side, params) = (self.side.get()?, params.map(to_params).unwrap_or_default());
        Request::lend(request, |request| side.arrived(request, &params).withhold_tokens)
    }

    /// How many tokens it can add to the host's own prefix hit, which `have` gives for each group.
    /// `None` means that it does not know yet: run a step, and ask again.
    #[pyo3(signature = (request, have=None))]
    fn lookup(
        &mut self,
        request: Bound<'_, PyAny>,
        have: Option<Vec<i64>>,
    ) -> PyResult<Option<u32>> {
        Ok(self.look_up(request, have)?.map(|supply| supply.tokens))
    }

    /// As `lookup`, for a host that must also know whether the load brings its rebuilt groups.
    #[pyo3(signature = (request, have=None))]
    fn supply<'py>(
        &mut self,
        request: Bound<'py, PyAny>,
        have: Option<Vec<i64>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = request.py();
        self.look_up(request, have)?.map(|supply| results::supply(py, supply)).transpose()
    }

    /// The request has its blocks, and wants `tokens` of what `lookup` offered. Call it even for
    /// none. For any, each rank completes one load, and the result says whose tokens they are.
    fn allocated<'py>(
        &mut self,
        request: Bound<'py, PyAny>,
        blocks: &Bound<'_, PyAny>,
        tokens: i64,
    ) -> Objects<'py> {
        let (py, side, tables) = (request.py(), self.side.get()?, tables(blocks)?);
        let allocation = Allocation::new(&tables, argument("tokens", tokens)?);
        let sources = Request::lend(request, |request| side.allocated(request, allocation))?;
        sources.into_iter().map(|source| results::source(py, source)).collect()
    }

    /// The running request with this id has lost its blocks. The step being built may reuse them.
    fn preempted(&mut self, request: &str) -> PyResult<()> {
        self.side.get().map(|side| side.preempted(request))
    }

    /// By the end of the step being built, `block` of the recurrent `group` has the request's state
    /// after `tokens`, and nothing writes it again until it is freed. Call `take_pins` before that.
    fn snapshot_taken(
        &mut self,
        request: Bound<'_, PyAny>,
        group: i64,
        block: i64,
        tokens: i64,
    ) -> PyResult<()> {
        let (side, group) = (self.side.get()?, argument("group", group)? as usize);
        let snapshot = Snapshot::new(group, argument("block", block)?, argument("tokens", tokens)?);
        Request::lend(request, |request| side.snapshot_taken(request, snapshot))
    }

    /// The step being built computes the request's tokens from `start` up to `end`. Most steps do
    /// not need its `blocks`, so they may be a function, which is called with the request's id.
    fn computed(
        &mut self,
        request: Bound<'_, PyAny>,
        start: i64,
        end: i64,
        blocks: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (side, tokens) = (self.side.get()?, argument("start", start)?..argument("end", end)?);
        if start > end {
            return Err(raise(Error::invalid(format!("start is {start}, past the end, {end}"))));
        }
        Request::lend(request, |request| {
            let fetch = || {
                request.ask(|_| match blocks.is_callable() {
                    true => tables(&blocks.call1((request.id(),))?),
                    false => tables(&blocks),
                })
            };
            side.computed(request, Progress::new(tokens, &fetch));
        })
    }

    /// The request has run to its end. The KV of its first `settled_tokens` is final, and a step in
    /// flight may compute `in_flight_tokens` more. The result says when its blocks may be freed.
    #[pyo3(signature = (request, blocks, settled_tokens, in_flight_tokens=0))]
    fn finished<'py>(
        &mut self,
        request: Bound<'py, PyAny>,
        blocks: &Bound<'_, PyAny>,
        settled_tokens: i64,
        in_flight_tokens: i64,
    ) -> Object<'py> {
        let tables = tables(blocks)?;
        let finish = Finish::ran_to_end(&tables, argument("settled_tokens", settled_tokens)?);
        self.finish(request, finish.in_flight(argument("in_flight_tokens", in_flight_tokens)?))
    }

    /// The request was aborted, failed or was rejected, at whatever stage. Nothing more of it is
    /// saved or offered. The result says when its blocks may be freed.
    fn aborted<'py>(&mut self, request: Bound<'py, PyAny>) -> Object<'py> {
        self.finish(request, Finish::aborted())
    }

    /// What every rank's `begin_step` must get. Keep running steps, empty if need be, while any
    /// request waits for a completion. If it raises, the stack has failed for good.
    fn build_step(&mut self) -> PyResult<Vec<u8>> {
        Ok(self.side.get()?.build_step().map_err(raise)?.as_bytes().into())
    }

    /// The pins that have begun and ended since the last call, in order. Call it at start-up, and
    /// after each `build_step` before freeing any block. A host that never does gets no streaming.
    fn take_pins<'py>(&mut self, py: Python<'py>) -> Objects<'py> {
        self.side.get()?.take_pins().into_iter().map(|it| results::pin_change(py, it)).collect()
    }

    /// The host lacks about so many blocks, so holds that only wait for a next turn should end.
    /// Returns whether blocks are about to be freed.
    fn reclaim(&mut self, blocks: i64) -> PyResult<bool> {
        Ok(self.side.get()?.reclaim(argument("blocks", blocks)?))
    }

    /// What its stores have gained and lost since the last call, in order. The first call turns
    /// these events on.
    fn take_store_events<'py>(&mut self, py: Python<'py>) -> Objects<'py> {
        let events = self.side.get()?.take_store_events();
        events.into_iter().filter_map(|event| results::store_event(py, event).transpose()).collect()
    }

    /// Takes one rank's report, before any completion that came with it.
    fn absorb(&mut self, report: &[u8]) -> PyResult<()> {
        let (report, failures): Report = Message::from(report.to_vec()).decode().map_err(raise)?;
        for (request, error) in failures {
            self.failures.entry(request).or_insert(error);
        }
        self.side.get()?.absorb(&report).map_err(raise)
    }

    /// Every rank has given this completion. One that it does not wait for is ignored.
    fn completed(&mut self, completion: CompletionSpec) -> PyResult<()> {
        let CompletionSpec { request, outcome } = completion;
        let unreported = || Error::new(ErrorKind::Transport, "no rank reported a cause");
        let outcome = match outcome.as_str() {
            "saved" => Outcome::Saved,
            "loaded" => {
                self.failures.remove(&request);
                Outcome::Loaded
            }
            "load_failed" => {
                Outcome::LoadFailed(self.failures.remove(&request).unwrap_or_else(unreported))
            }
            _ => {
                return Err(raise(Error::invalid(format!(
                    "the outcome is {outcome:?}; it must be \"loaded\", \"load_failed\" or \"saved\""
                ))));
            }
        };
        self.side.get().map(|side| side.completed(&Completion::new(request, outcome)))
    }

    /// Forgets all KV computed so far, as when the weights change. A load under way still ends.
    fn reset(&mut self) -> PyResult<()> {
        self.side.get().map(|side| side.reset())
    }

    /// Says what computes the KV from now on. Call it before the first request, and after each
    /// `reset`. Until then, a store uses neither its disk nor its peers.
    fn identify(&mut self, facets: Facets) -> PyResult<()> {
        let fingerprint = to_fingerprint(facets)?;
        self.side.get().map(|side| side.identify(&fingerprint))
    }

    /// The host has begun to pause, and waits for every request's blocks; or it has resumed.
    fn set_paused(&mut self, paused: bool) -> PyResult<()> {
        self.side.get().map(|side| side.set_paused(paused))
    }

    /// What it has counted since it started.
    fn stats<'py>(&mut self, py: Python<'py>) -> Objects<'py> {
        let latest = self.side.get()?.stats();
        self.side.stats(py, latest)
    }

    /// How far each statistic has moved since the last call, keyed `name,label=value,...`.
    fn stat_changes(&mut self) -> PyResult<HashMap<String, i64>> {
        let latest = self.side.get()?.stats();
        Ok(self.side.changes(latest))
    }

    /// Ends all its work. Any later call but this raises `EngineStoppedError`.
    fn shutdown(&mut self, py: Python<'_>) {
        self.side.shutdown(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.shutdown(py);
    }
}

/// Moves one rank's bytes. A step is `begin_step`, `start_loads`, the forward pass and
/// `start_saves`. One thread at a time may call it.
#[pyclass(module = "kvferry.connectors")]
pub struct WorkerSide {
    side: Running<Box<dyn connectors::WorkerSide>>,
    role: Role,
}

impl WorkerSide {
    pub(super) fn new(side: Box<dyn connectors::WorkerSide>, role: Role) -> Self {
        Self { side: Running::new(side), role }
    }
}

#[pymethods]
impl WorkerSide {
    /// Takes the rank's cache. Returns a report for `absorb`, best delivered before the first step.
    fn register(&mut self, py: Python<'_>, cache: &Cache) -> PyResult<Vec<u8>> {
        cache.check_defaults(self.role).map_err(raise)?;
        let side = self.side.get()?;
        encode(&(py.detach(|| side.register(cache.memory.clone())).map_err(raise)?, Vec::new()))
    }

    /// Lets go of the cache, if it has one. Loads and saves that this ends still complete once.
    fn deregister(&mut self, py: Python<'_>) -> PyResult<()> {
        let side = self.side.get()?;
        py.detach(|| side.deregister()).map_err(raise)
    }

    /// Takes what `build_step` gave, before that step writes the cache. It may wait for local
    /// copies out of blocks that the step reuses, but never for the network.
    fn begin_step(&mut self, py: Python<'_>, metadata: &[u8]) -> PyResult<()> {
        let (side, metadata) = (self.side.get()?, Message::from(metadata.to_vec()));
        py.detach(|| side.begin_step(&metadata)).map_err(raise)
    }

    /// Starts the step's loads, which write nothing until `after` has completed.
    #[pyo3(signature = (after=None))]
    fn start_loads(&mut self, after: Option<&CudaEvent>) -> PyResult<()> {
        self.side.get().map(|side| side.start_loads(after.map(CudaEvent::shared)))
    }

    /// The step's KV in this layer is whole once `after` has completed. A host need not say so.
    #[pyo3(signature = (layer, after=None))]
    fn layer_written(&mut self, layer: &str, after: Option<&CudaEvent>) -> PyResult<()> {
        self.side.get().map(|side| side.layer_written(layer, after.map(CudaEvent::shared)))
    }

    /// Starts the step's saves, which read nothing until `after` has completed.
    #[pyo3(signature = (after=None))]
    fn start_saves(&mut self, after: Option<&CudaEvent>) -> PyResult<()> {
        self.side.get().map(|side| side.start_saves(after.map(CudaEvent::shared)))
    }

    /// What has ended since the last call. It never waits, and may be called between steps.
    /// If it raises, the stack has failed for good, and may still touch the cache.
    fn poll<'py>(&mut self, py: Python<'py>) -> Object<'py> {
        let output = self.side.get()?.poll().map_err(raise)?;
        let failure = |completion: &Completion| match &completion.outcome {
            Outcome::LoadFailed(error) => Some((completion.request.to_string(), error.clone())),
            _ => None,
        };
        let failures = output.completions.iter().filter_map(failure).collect();
        results::output(py, &output.completions, encode(&(output.report, failures))?)
    }

    /// What it has counted since it started.
    fn stats<'py>(&mut self, py: Python<'py>) -> Objects<'py> {
        let latest = self.side.get()?.stats();
        self.side.stats(py, latest)
    }

    /// How far each statistic has moved since the last call, keyed `name,label=value,...`.
    fn stat_changes(&mut self) -> PyResult<HashMap<String, i64>> {
        let latest = self.side.get()?.stats();
        Ok(self.side.changes(latest))
    }

    /// Ends all its work and lets go of the cache. Any later call but this raises
    /// `EngineStoppedError`.
    fn shutdown(&mut self, py: Python<'_>) {
        self.side.shutdown(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.shutdown(py);
    }
}
