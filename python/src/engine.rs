//! The engine, and what its calls take and return.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use kvferry::config::Secret;
use kvferry::layout::{BlockId, Wanted};
use kvferry::{Config, Digest, Error, Offer, Pull, Role};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods, PyString, PyType};
use serde::Serialize;

use crate::cache::Cache;
use crate::errors::{exception, raise};
use crate::events::to_event;
use crate::memory::CudaEvent;

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(200);

/// A 32-byte digest of `data`, for offers and claims.
#[pyfunction]
pub fn digest(data: &[u8]) -> [u8; 32] {
    Digest::of(data).0
}

pub fn to_digest(bytes: &[u8]) -> PyResult<Digest> {
    let wrong = |_| raise(Error::invalid(format!("a digest has 32 bytes, not {}", bytes.len())));
    bytes.try_into().map(Digest).map_err(wrong)
}

/// The value as `json.loads` gives it.
pub fn to_python<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (to_json(value)?,))
}

fn to_json(value: &impl Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|cause| raise(Error::invalid(cause)))
}

fn hash_of(id: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
}

fn to_duration(name: &str, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        raise(Error::invalid(format!("{name} is {seconds}; it must be seconds, from 0")))
    })
}

/// Names an offer. `str(ticket)` is what travels, and `Ticket(text)` reads it back.
#[pyclass(frozen, eq, module = "kvferry")]
#[derive(PartialEq)]
pub struct Ticket(kvferry::Ticket);

#[pymethods]
impl Ticket {
    #[new]
    fn new(text: &Bound<'_, PyString>) -> PyResult<Self> {
        text.to_string_lossy().parse::<kvferry::Ticket>().map(Self).map_err(raise)
    }

    /// How many tokens were offered.
    #[getter]
    fn tokens(&self) -> u32 {
        self.0.tokens()
    }

    /// The producer's `HOST:PORT`.
    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// The hold, as `Released` names it.
    #[getter]
    fn hold(&self) -> String {
        self.0.hold().to_string()
    }

    /// The digest that it was offered with.
    #[getter]
    fn digest(&self) -> [u8; 32] {
        self.0.digest().0
    }

    fn __hash__(&self) -> u64 {
        hash_of(self.0.hold())
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Ticket for {} tokens at {}>", self.0.tokens(), self.0.address())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (self.0.to_string(),))
    }
}

/// A consumer's intent to load a ticket. Pickle it to carry it from a scheduler to its ranks.
#[pyclass(frozen, eq, module = "kvferry")]
#[derive(PartialEq)]
pub struct Claim(kvferry::Claim);

#[pymethods]
impl Claim {
    #[staticmethod]
    fn _unpickle(state: &str) -> PyResult<Self> {
        let wrong = |cause| raise(Error::invalid(format!("not a pickled claim: {cause}")));
        serde_json::from_str(state).map(Self).map_err(wrong)
    }

    fn __hash__(&self) -> u64 {
        hash_of(self.0.id())
    }

    /// The claim, as events name it.
    #[getter]
    fn id(&self) -> String {
        self.0.id().to_string()
    }

    /// The consumer's id for the request.
    #[getter]
    fn request(&self) -> &str {
        self.0.request()
    }

    /// What is claimed.
    #[getter]
    fn ticket(&self) -> Ticket {
        Ticket(self.0.ticket().clone())
    }

    fn __repr__(&self) -> String {
        format!("<Claim {} for {:?}>", self.0.id(), self.0.request())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        Ok((py.get_type::<Self>().getattr("_unpickle")?, (to_json(&self.0)?,)))
    }
}

/// A `kvferry.Wanted`.
#[derive(FromPyObject)]
struct WantedSpec<'py> {
    tokens: Bound<'py, PyRange>,
    blocks: Vec<BlockId>,
}

/// The base of `kvferry.Engine`, which documents it.
#[pyclass(frozen, subclass, module = "kvferry._native")]
pub struct Engine(kvferry::Engine);

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        config: &Bound<'_, PyAny>,
        role: &str,
        rank: u32,
        ranks: u32,
        secret: Option<&[u8]>,
    ) -> PyResult<Self> {
        let role = match (role, rank, ranks) {
            ("solo", 0, 1) => Role::Solo,
            ("scheduler", 0, ranks) => Role::Scheduler { ranks },
            ("rank", rank, ranks) => Role::Rank { rank, ranks },
            _ => {
                return Err(raise(Error::config(format!(
                    "role {role:?} with rank {rank} of {ranks} makes no engine; choose \"solo\", \
                     \"scheduler\" with `ranks`, or \"rank\" with `rank` and `ranks`"
                ))));
            }
        };
        let config = match config.extract::<&str>() {
            Ok(text) => text.parse(),
            Err(_) => Config::load(config.extract::<PathBuf>()?),
        };
        let mut config = config.map_err(raise)?;
        config.engine.secret = secret.map(Secret::new);
        py.detach(|| config.start(role)).map(Self).map_err(raise)
    }

    /// The `HOST:PORT` at which peers reach it.
    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// Each transport's `name`, whether it is `usable`, and the `reason`.
    fn transports<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.transports())
    }

    /// Takes this rank's cache, and keeps its arrays alive until `deregister`.
    fn register(&self, py: Python<'_>, cache: &Cache) -> PyResult<()> {
        py.detach(|| self.0.register(cache.0.clone())).map_err(raise)
    }

    /// Ends the holds, cancels the pulls, and returns once nothing touches the cache.
    fn deregister(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.deregister()).map_err(raise)
    }

    /// Holds a request's blocks, one table per group, until `Released`.
    #[pyo3(signature = (request, tokens, digest, blocks, *, family=None, lease=None, after=None))]
    #[expect(clippy::too_many_arguments, reason = "three are optional keywords")]
    fn offer(
        &self,
        request: &str,
        tokens: u32,
        digest: &[u8],
        blocks: Vec<Vec<BlockId>>,
        family: Option<&[u8]>,
        lease: Option<f64>,
        after: Option<&CudaEvent>,
    ) -> PyResult<Ticket> {
        let mut offer = Offer::new(request, tokens, to_digest(digest)?, blocks);
        if let Some(family) = family {
            offer = offer.family(to_digest(family)?);
        }
        if let Some(seconds) = lease {
            offer = offer.lease(to_duration("lease", seconds)?);
        }
        if let Some(event) = after {
            offer = offer.after(event.shared());
        }
        self.0.offer(offer).map(Ticket).map_err(raise)
    }

    /// Takes an offer back. Its readers fail.
    fn withdraw(&self, ticket: &Ticket) {
        self.0.withdraw(&ticket.0);
    }

    /// On a rank: offers that arrive from now on are read only after `event`.
    fn offers_wait_for(&self, event: &CudaEvent) {
        self.0.offers_wait_for(event.shared());
    }

    /// Keeps a ticket's hold alive until every rank has pulled. `digest` must be the offer's.
    fn claim(&self, request: &str, ticket: &Ticket, digest: &[u8]) -> PyResult<Claim> {
        self.0.claim(request, &ticket.0, to_digest(digest)?).map(Claim).map_err(raise)
    }

    /// Ends a claim that will not be pulled.
    fn release(&self, claim: &Claim) {
        self.0.release(&claim.0);
    }

    /// Tells the producer that nobody will claim this ticket.
    fn give_up(&self, ticket: &Ticket) -> PyResult<()> {
        self.0.give_up(&ticket.0).map_err(raise)
    }

    /// Starts loading this rank's share of a claim, and returns the pull's id.
    #[pyo3(signature = (claim, wanted, *, after=None))]
    fn pull(
        &self,
        claim: &Claim,
        wanted: Vec<WantedSpec<'_>>,
        after: Option<&CudaEvent>,
    ) -> PyResult<u64> {
        let wanted = wanted.into_iter().map(|WantedSpec { tokens, blocks }| {
            match (tokens.start()?.try_into(), tokens.stop()?.try_into(), tokens.step()?) {
                (Ok(start), Ok(end), 1) => Ok(Wanted::new(start..end, blocks)),
                _ => Err(raise(Error::invalid(format!("{tokens} is not a stretch of tokens")))),
            }
        });
        let mut pull = Pull::new(&claim.0, wanted.collect::<PyResult<_>>()?);
        if let Some(event) = after {
            pull = pull.after(event.shared());
        }
        self.0.pull(pull).map(u64::from).map_err(raise)
    }

    /// Stops a pull. Its blocks are safe to reuse once its event has come.
    fn cancel(&self, pull: u64) {
        self.0.cancel(pull.into());
    }

    /// The next event, if there is one now.
    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.poll().map(|event| to_event(py, event)).transpose()
    }

    /// The next event, or `None` after `timeout` seconds or once the engine has stopped.
    #[pyo3(signature = (timeout=None))]
    fn wait<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let timeout = timeout
            .filter(|seconds| *seconds != f64::INFINITY)
            .map_or(Ok(Duration::MAX), |seconds| to_duration("timeout", seconds))?;
        let started = Instant::now();
        loop {
            let slice = timeout.saturating_sub(started.elapsed()).min(SIGNAL_INTERVAL);

            if let Some(event) = py.detach(|| self.0.wait(slice)) {
                return to_event(py, event).map(Some);
            }
            if self.0.has_stopped() || started.elapsed() >= timeout {
                return self.poll(py);
            }
            py.check_signals()?;
        }
    }

    /// Whether it has shut down or failed, and ended its work. Events may be left to take.
    fn has_stopped(&self) -> bool {
        self.0.has_stopped()
    }

    /// A descriptor for `select` and its like: readable while events wait, and once it has stopped.
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.0.event_fd()?.as_raw_fd())
    }

    /// Its holds, pulls and peers.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.0.status()).map_err(raise)?)
    }

    /// The status, ranks and layouts of the instance at `HOST:PORT`.
    fn inspect<'py>(&self, py: Python<'py>, address: &str) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.0.inspect(address)).map_err(raise)?)
    }

    /// Every counter's name, labels and value.
    #[expect(clippy::type_complexity, reason = "Python's tuples")]
    fn _counters(&self) -> Vec<(&'static str, Vec<(&'static str, String)>, u64)> {
        self.0
            .counters()
            .into_iter()
            .map(|sample| (sample.name, sample.labels, sample.value))
            .collect()
    }

    /// Why the engine cannot go on, if so.
    fn failure<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.failure().map(|error| exception(py, &error)).transpose()
    }

    /// Ends all its work and lets go of the cache. Events that are left can still be taken.
    fn shutdown(&self, py: Python<'_>) {
        py.detach(|| self.0.shutdown());
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        Python::try_attach(|py| self.shutdown(py));
    }
}
