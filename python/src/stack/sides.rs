//! The two sides of a stack, as the vLLM adapter drives them.

use std::cell::RefCell;
use std::collections::HashMap;

use kvferry::connectors::{
    self, Allocation, Blocks, Completion, Finish, Message, Outcome, Params, PinChange, Place,
    Progress, Stat, StoreEvent, Tier,
};
use kvferry::layout::BlockId;
use kvferry::{Digest, Error, ErrorKind, Fingerprint};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;

use super::params::to_params;
use crate::cache::Cache;
use crate::engine::{Facets, to_digest, to_fingerprint, to_python};
use crate::errors::raise;
use crate::memory::CudaEvent;

type Tables = Vec<Vec<BlockId>>;

/// A tier, a group, the places in its table that were stored, and the hashes that were removed.
type Change = (&'static str, usize, Vec<u32>, Vec<[u8; 32]>);

/// A worker side's report, and why each of its failed loads failed: vLLM itself carries only ids.
type Report = (Message, Vec<(String, Error)>);

fn encode(report: &Report) -> PyResult<Vec<u8>> {
    Ok(Message::encode(report).map_err(raise)?.as_bytes().into())
}

/// A block hash as it is, so that events can give it back. Users' disks have these as their keys.
fn padded(hash: &[u8]) -> PyResult<Digest> {
    let mut bytes = hash.to_vec();
    bytes.resize(hash.len().max(size_of::<Digest>()), 0);
    to_digest(&bytes)
}

/// A side until it is shut down, and what it had counted when last asked.
struct Side<T: Send> {
    /// Never contended, since Python lends a side's class out exclusively. It makes `T` shareable.
    running: Mutex<Option<T>>,
    reported: HashMap<String, u64>,
}

impl<T: Send> Side<T> {
    fn new(side: T) -> Self {
        Self { running: Mutex::new(Some(side)), reported: HashMap::new() }
    }

    fn get(&mut self) -> PyResult<&mut T> {
        let stopped = || raise(Error::new(ErrorKind::EngineStopped, "the connector has shut down"));
        self.running.get_mut().as_mut().ok_or_else(stopped)
    }

    /// How each statistic has moved since the last call, keyed `name,label=value,...`.
    fn changes(&mut self, stats: Vec<Stat>) -> HashMap<String, i64> {
        let change = |stat: Stat| {
            let mut key = format!("{},connector={}", stat.name, stat.connector);
            key.extend(stat.labels.iter().map(|(label, value)| format!(",{label}={value}")));
            let before = self.reported.insert(key.clone(), stat.value);
            (before != Some(stat.value))
                .then(|| (key, stat.value.wrapping_sub(before.unwrap_or(0)).cast_signed()))
        };
        stats.into_iter().filter_map(change).collect()
    }

    fn shutdown(&mut self, py: Python<'_>) {
        let side = self.running.get_mut().take();
        py.detach(|| drop(side));
    }
}

impl<T: Send> Drop for Side<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| self.shutdown(py));
    }
}

/// A `kvferry.vllm.request.Prompt`. What its methods raise is kept until the connector returns.
struct Request<'py> {
    object: Bound<'py, PyAny>,
    id: String,
    tokens: u32,
    raised: RefCell<Option<PyErr>>,
}

impl<'py> Request<'py> {
    /// Runs `call` on a view of `object`.
    fn lend<T>(object: Bound<'py, PyAny>, call: impl FnOnce(&Self) -> T) -> PyResult<T> {
        let id = object.getattr("id")?.extract()?;
        let tokens = object.getattr("tokens")?.extract()?;
        let request = Self { object, id, tokens, raised: RefCell::default() };
        let result = call(&request);
        request.raised.into_inner().map_or(Ok(result), Err)
    }

    fn ask<T: Default>(&self, call: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>) -> T {
        call(&self.object).unwrap_or_else(|error| {
            self.raised.replace(Some(error));
            T::default()
        })
    }
}

impl connectors::Request for Request<'_> {
    fn id(&self) -> &str {
        &self.id
    }

    fn tokens(&self) -> u32 {
        self.tokens
    }

    fn digest(&self, tokens: u32) -> Option<Digest> {
        self.ask(|object| {
            let bytes: Option<PyBackedBytes> =
                object.call_method1("digest", (tokens,))?.extract()?;
            bytes.map(|bytes| to_digest(&bytes)).transpose()
        })
    }

    fn prefix_digests(&self, ends: &[u32]) -> Vec<Digest> {
        self.ask(|object| {
            let digests: Vec<PyBackedBytes> =
                object.call_method1("prefix_digests", (ends,))?.extract()?;
            digests.iter().map(|bytes| to_digest(bytes)).collect()
        })
    }

    fn block_hashes(&self, first: usize) -> Vec<Digest> {
        self.ask(|object| {
            let hashes: Vec<PyBackedBytes> =
                object.call_method1("block_hashes", (first,))?.extract()?;
            hashes.iter().map(|hash| padded(hash)).collect()
        })
    }

    fn family(&self) -> Option<String> {
        self.ask(|object| object.call_method0("family")?.extract())
    }

    fn facets(&self) -> Option<Fingerprint> {
        self.ask(|object| {
            let facets: Option<Facets> = object.call_method0("facets")?.extract()?;
            facets.map(to_fingerprint).transpose()
        })
    }

    fn place(&self) -> Option<Place> {
        self.ask(|object| {
            let (call, prompt, sample): (String, _, _) = object.getattr("place")?.extract()?;
            Ok(Some(Place::new(call, prompt, sample)))
        })
    }

    fn is_offerable(&self) -> bool {
        self.ask(|object| object.getattr("is_offerable")?.extract())
    }
}

/// See `kvferry::connectors::SchedulerSide`.
#[pyclass(module = "kvferry._native")]
pub struct SchedulerSide {
    side: Side<Box<dyn connectors::SchedulerSide>>,
    /// The first error of each load that has yet to end on its other ranks.
    failures: HashMap<String, Error>,
}

impl SchedulerSide {
    pub(super) fn new(side: Box<dyn connectors::SchedulerSide>) -> Self {
        Self { side: Side::new(side), failures: HashMap::new() }
    }
}

#[pymethods]
impl SchedulerSide {
    /// Returns how many tokens to cut from the prompt.
    fn arrived(&mut self, request: Bound<'_, PyAny>, params: Bound<'_, PyDict>) -> PyResult<u32> {
        let (side, params) = (self.side.get()?, to_params(&params));
        Request::lend(request, |request| side.arrived(request, &params).withhold_tokens)
    }

    fn lookup(&mut self, request: Bound<'_, PyAny>, have: Vec<u32>) -> PyResult<Option<u32>> {
        let side = self.side.get()?;
        Request::lend(request, |request| side.lookup(request, &have).map(|supply| supply.tokens))
    }

    /// Returns each share's tier, if it is from a store, and its tokens.
    fn allocated(
        &mut self,
        request: Bound<'_, PyAny>,
        tables: Tables,
        tokens: u32,
    ) -> PyResult<Vec<(Option<&'static str>, u32)>> {
        let (side, allocation) = (self.side.get()?, Allocation::new(&tables, tokens));
        let sources = Request::lend(request, |request| side.allocated(request, allocation))?;
        Ok(sources.iter().map(|source| (source.tier.map(Tier::name), source.tokens)).collect())
    }

    fn preempted(&mut self, request: &str) -> PyResult<()> {
        self.side.get().map(|side| side.preempted(request))
    }

    /// `tables` is called with the request's id, and only if they are needed.
    fn computed(
        &mut self,
        request: Bound<'_, PyAny>,
        start: u32,
        end: u32,
        tables: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let side = self.side.get()?;
        Request::lend(request, |request| {
            let fetch = || request.ask(|_| tables.call1((&request.id,))?.extract());
            side.computed(request, Progress::new(start..end, &fetch));
        })
    }

    /// Returns whether the blocks are held for a save, and the params for the client. A request
    /// without `tables` was aborted.
    fn finished<'py>(
        &mut self,
        request: Bound<'py, PyAny>,
        tables: Option<Tables>,
        settled_tokens: u32,
        in_flight_tokens: u32,
    ) -> PyResult<(bool, Bound<'py, PyAny>)> {
        let (py, side) = (request.py(), self.side.get()?);
        let finish = tables.as_ref().map_or(Finish::aborted(), |tables| {
            Finish::ran_to_end(tables, settled_tokens).in_flight(in_flight_tokens)
        });
        let finished = Request::lend(request, |request| side.finished(request, finish))?;
        let params = finished.params.unwrap_or_else(|error| {
            tracing::error!(%error, "a finished request gets no transfer params");
            Params::new()
        });
        Ok((finished.blocks == Blocks::AfterSave, to_python(py, &params)?))
    }

    fn build_step(&mut self) -> PyResult<Vec<u8>> {
        Ok(self.side.get()?.build_step().map_err(raise)?.as_bytes().into())
    }

    /// Returns each change's request, whether it pins or unpins, and its blocks.
    fn take_pins(&mut self) -> PyResult<Vec<(String, bool, Vec<BlockId>)>> {
        let flat = |change| match change {
            PinChange::Pin { request, blocks } => (request.to_string(), true, blocks.concat()),
            PinChange::Unpin { request, blocks } => (request.to_string(), false, blocks.concat()),
        };
        Ok(self.side.get()?.take_pins().into_iter().map(flat).collect())
    }

    fn reclaim(&mut self, blocks: u32) -> PyResult<bool> {
        self.side.get().map(|side| side.reclaim(blocks))
    }

    /// Call it after each `finished`, since what was stored is then of that request.
    fn take_store_events(&mut self) -> PyResult<Vec<Change>> {
        let flat = |event| match event {
            StoreEvent::Stored { tier, group, positions, .. } => {
                Some((tier.name(), group, positions.collect(), Vec::new()))
            }
            StoreEvent::Removed { tier, group, hashes, .. } => {
                Some((tier.name(), group, Vec::new(), hashes.iter().map(|hash| hash.0).collect()))
            }
            _ => None,
        };
        Ok(self.side.get()?.take_store_events().into_iter().filter_map(flat).collect())
    }

    fn absorb(&mut self, report: &[u8]) -> PyResult<()> {
        let (report, failures): Report = Message::from(report.to_vec()).decode().map_err(raise)?;
        for (request, error) in failures {
            self.failures.entry(request).or_insert(error);
        }
        self.side.get()?.absorb(&report).map_err(raise)
    }

    fn loaded(&mut self, request: &str, failed: bool) -> PyResult<()> {
        let outcome = match (failed, self.failures.remove(request)) {
            (false, _) => Outcome::Loaded,
            (true, Some(error)) => Outcome::LoadFailed(error),
            (true, None) => {
                Outcome::LoadFailed(Error::new(ErrorKind::Transport, "no rank reported a cause"))
            }
        };
        self.side.get().map(|side| side.completed(&Completion::new(request, outcome)))
    }

    fn saved(&mut self, request: &str) -> PyResult<()> {
        self.side.get().map(|side| side.completed(&Completion::new(request, Outcome::Saved)))
    }

    fn reset(&mut self) -> PyResult<()> {
        self.side.get().map(|side| side.reset())
    }

    fn identify(&mut self, facets: Facets) -> PyResult<()> {
        let fingerprint = to_fingerprint(facets)?;
        self.side.get().map(|side| side.identify(&fingerprint))
    }

    fn set_paused(&mut self, paused: bool) -> PyResult<()> {
        self.side.get().map(|side| side.set_paused(paused))
    }

    fn stat_changes(&mut self) -> PyResult<HashMap<String, i64>> {
        let stats = self.side.get()?.stats();
        Ok(self.side.changes(stats))
    }

    fn shutdown(&mut self, py: Python<'_>) {
        self.side.shutdown(py);
    }
}

/// The requests loaded, failed and saved, and a report for the scheduler side.
type Polled = (Vec<String>, Vec<String>, Vec<String>, Vec<u8>);

/// See `kvferry::connectors::WorkerSide`.
#[pyclass(module = "kvferry._native")]
pub struct WorkerSide(Side<Box<dyn connectors::WorkerSide>>);

impl WorkerSide {
    pub(super) fn new(side: Box<dyn connectors::WorkerSide>) -> Self {
        Self(Side::new(side))
    }
}

#[pymethods]
impl WorkerSide {
    fn register(&mut self, py: Python<'_>, cache: &Cache) -> PyResult<Vec<u8>> {
        let side = self.0.get()?;
        encode(&(py.detach(|| side.register(cache.memory.clone())).map_err(raise)?, Vec::new()))
    }

    fn deregister(&mut self, py: Python<'_>) -> PyResult<()> {
        let side = self.0.get()?;
        py.detach(|| side.deregister()).map_err(raise)
    }

    fn begin_step(&mut self, py: Python<'_>, metadata: &[u8]) -> PyResult<()> {
        let (side, metadata) = (self.0.get()?, Message::from(metadata.to_vec()));
        py.detach(|| side.begin_step(&metadata)).map_err(raise)
    }

    fn start_loads(&mut self, after: Option<&CudaEvent>) -> PyResult<()> {
        self.0.get().map(|side| side.start_loads(after.map(CudaEvent::shared)))
    }

    fn layer_written(&mut self, layer: &str, after: Option<&CudaEvent>) -> PyResult<()> {
        self.0.get().map(|side| side.layer_written(layer, after.map(CudaEvent::shared)))
    }

    fn start_saves(&mut self, after: Option<&CudaEvent>) -> PyResult<()> {
        self.0.get().map(|side| side.start_saves(after.map(CudaEvent::shared)))
    }

    fn poll(&mut self) -> PyResult<Polled> {
        let output = self.0.get()?.poll().map_err(raise)?;
        let (mut loaded, mut failures, mut saved) = (Vec::new(), Vec::new(), Vec::new());
        for Completion { request, outcome, .. } in output.completions {
            match outcome {
                Outcome::Loaded => loaded.push(request.to_string()),
                Outcome::LoadFailed(error) => failures.push((request.to_string(), error)),
                Outcome::Saved => saved.push(request.to_string()),
            }
        }
        let failed = failures.iter().map(|(request, _)| request.clone()).collect();
        Ok((loaded, failed, saved, encode(&(output.report, failures))?))
    }

    fn stat_changes(&mut self) -> PyResult<HashMap<String, i64>> {
        let stats = self.0.get()?.stats();
        Ok(self.0.changes(stats))
    }

    fn shutdown(&mut self, py: Python<'_>) {
        self.0.shutdown(py);
    }
}
