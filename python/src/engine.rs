//! The engine, and what its calls take and return.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use kvferry::config::Secret;
use kvferry::layout::Wanted;
use kvferry::{Config, Digest, Error, Event, Fingerprint, Offer, Pull, Role};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods, PyString, PyType};
use serde::Serialize;

use crate::cache::Cache;
use crate::errors::{exception, raise};
use crate::events::to_event;
use crate::memory::CudaEvent;
use crate::numbers::{argument, block_table, setting};
use crate::waiting::{SIGNAL_INTERVAL, interruptibly, unparker};

/// A 32-byte digest of `data`, for offers and claims.
#[pyfunction]
pub fn digest(data: &[u8]) -> [u8; 32] {
    Digest::of(data).0
}

pub fn to_digest(bytes: &[u8]) -> PyResult<Digest> {
    let wrong = |_| raise(Error::invalid(format!("a digest has 32 bytes, not {}", bytes.len())));
    bytes.try_into().map(Digest).map_err(wrong)
}

pub type Facets = BTreeMap<String, String>;

pub fn to_fingerprint(facets: Facets) -> PyResult<Fingerprint> {
    Fingerprint::new(facets).map_err(raise)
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
    blocks: Bound<'py, PyAny>,
}

/// The base of `kvferry.Engine`, which documents it.
#[pyclass(frozen, subclass, module = "kvferry._native")]
pub struct Engine {
    engine: Arc<kvferry::Engine>,
    role: Role,
    /// Events that were taken from the engine just as a signal's handler raised.
    undelivered: Mutex<VecDeque<Event>>,
}

impl Engine {
    /// A handler that ran on the way back to the caller would drop the event, so those that are due
    /// run here, where it can be kept for the next call.
    fn deliver<'py>(&self, py: Python<'py>, event: Event) -> PyResult<Bound<'py, PyAny>> {
        let object = to_event(py, event.clone()).and_then(|it| py.check_signals().map(|()| it));
        object.inspect_err(|_| self.undelivered.lock().push_front(event))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        config: &Bound<'_, PyAny>,
        role: &str,
        rank: i64,
        ranks: i64,
        secret: Option<&[u8]>,
    ) -> PyResult<Self> {
        let (rank, ranks) = (setting("rank", rank)?, setting("ranks", ranks)?);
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
        let engine = Arc::new(py.detach(|| config.start(role)).map_err(raise)?);
        Ok(Self { engine, role, undelivered: Mutex::default() })
    }

    /// The `HOST:PORT` at which peers reach it.
    #[getter]
    fn address(&self) -> String {
        self.engine.address().to_string()
    }

    /// Each transport's `name`, whether it is `usable`, and the `reason`.
    fn transports<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.engine.transports())
    }

    /// Takes this rank's cache, and keeps its arrays alive until `deregister`.
    fn register(&self, py: Python<'_>, cache: &Cache) -> PyResult<()> {
        cache.check_defaults(self.role).map_err(raise)?;
        py.detach(|| self.engine.register(cache.memory.clone())).map_err(raise)
    }

    /// Ends the holds, cancels the pulls, and returns once nothing touches the cache.
    fn deregister(&self, py: Python<'_>) -> PyResult<()> {
        let engine = self.engine.clone();
        interruptibly(py, move || engine.deregister())?.map_err(raise)
    }

    /// Says what computes the KV from now on. A claim on a hold with other facets fails.
    fn set_fingerprint(&self, facets: Facets) -> PyResult<()> {
        self.engine.set_fingerprint(to_fingerprint(facets)?).map_err(raise)
    }

    /// While it drains, it refuses new offers and serves the holds that it has.
    fn set_draining(&self, draining: bool) -> PyResult<()> {
        self.engine.set_draining(draining).map_err(raise)
    }

    /// Holds a request's blocks, one table per group, until `Released`.
    #[pyo3(signature = (request, tokens, digest, blocks, *, family=None, facets=None, lease=None, after=None))]
    #[expect(clippy::too_many_arguments, reason = "four are optional keywords")]
    fn offer(
        &self,
        request: &str,
        tokens: i64,
        digest: &[u8],
        blocks: Vec<Bound<'_, PyAny>>,
        family: Option<&[u8]>,
        facets: Option<Facets>,
        lease: Option<f64>,
        after: Option<&CudaEvent>,
    ) -> PyResult<Ticket> {
        let blocks = blocks.iter().map(block_table).collect::<PyResult<_>>()?;
        let mut offer =
            Offer::new(request, argument("tokens", tokens)?, to_digest(digest)?, blocks);
        if let Some(family) = family {
            offer = offer.family(to_digest(family)?);
        }
        if let Some(facets) = facets {
            offer = offer.facets(to_fingerprint(facets)?);
        }
        if let Some(seconds) = lease {
            offer = offer.lease(to_duration("lease", seconds)?);
        }
        if let Some(event) = after {
            offer = offer.after(event.shared());
        }
        self.engine.offer(offer).map(Ticket).map_err(raise)
    }

    /// Takes an offer back. Its readers fail.
    fn withdraw(&self, ticket: &Ticket) {
        self.engine.withdraw(&ticket.0);
    }

    /// Takes an offer back as soon as nobody is reading it.
    fn recall(&self, ticket: &Ticket) {
        self.engine.recall(&ticket.0);
    }

    /// On a rank: offers that arrive from now on are read only after `event`.
    fn offers_wait_for(&self, event: &CudaEvent) {
        self.engine.offers_wait_for(event.shared());
    }

    /// Keeps a ticket's hold alive until every rank has pulled. `digest` must be the offer's.
    #[pyo3(signature = (request, ticket, digest, *, facets=None))]
    fn claim(
        &self,
        request: &str,
        ticket: &Ticket,
        digest: &[u8],
        facets: Option<Facets>,
    ) -> PyResult<Claim> {
        let (digest, facets) = (to_digest(digest)?, facets.map(to_fingerprint).transpose()?);
        self.engine.claim_with(request, &ticket.0, digest, facets).map(Claim).map_err(raise)
    }

    /// Ends a claim that will not be pulled.
    fn release(&self, claim: &Claim) {
        self.engine.release(&claim.0);
    }

    /// Tells the producer that nobody will claim this ticket.
    fn give_up(&self, ticket: &Ticket) -> PyResult<()> {
        self.engine.give_up(&ticket.0).map_err(raise)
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
                (Ok(start), Ok(end), 1) => Ok(Wanted::new(start..end, block_table(&blocks)?)),
                _ => Err(raise(Error::invalid(format!("{tokens} is not a stretch of tokens")))),
            }
        });
        let mut pull = Pull::new(&claim.0, wanted.collect::<PyResult<_>>()?);
        if let Some(event) = after {
            pull = pull.after(event.shared());
        }
        self.engine.pull(pull).map(u64::from).map_err(raise)
    }

    /// Stops a pull. Its blocks are safe to reuse once its event has come.
    fn cancel(&self, pull: u64) {
        self.engine.cancel(pull.into());
    }

    /// The next event, if there is one now.
    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let undelivered = self.undelivered.lock().pop_front();
        undelivered.or_else(|| self.engine.poll()).map(|event| self.deliver(py, event)).transpose()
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
        let (started, waker) = (Instant::now(), unparker());
        loop {
            py.check_signals()?;
            let left = timeout.saturating_sub(started.elapsed());
            if left.is_zero() || self.engine.has_stopped() || !self.undelivered.lock().is_empty() {
                return self.poll(py);
            }
            // The future is not polled after the sleep, so the event that ends the sleep stays in
            // the engine, and its descriptor readable, until the signals have been handled.
            let mut next = pin!(self.engine.next_event());
            if let Poll::Ready(event) = next.as_mut().poll(&mut Context::from_waker(&waker)) {
                return event.map(|event| self.deliver(py, event)).transpose();
            }
            py.detach(|| thread::park_timeout(left.min(SIGNAL_INTERVAL)));
        }
    }

    /// Whether it has shut down or failed, and ended its work. Events may be left to take.
    fn has_stopped(&self) -> bool {
        self.engine.has_stopped()
    }

    /// A descriptor for `select` and its like: readable while events wait, and once it has stopped.
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.engine.event_fd()?.as_raw_fd())
    }

    /// Its holds, pulls and peers.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.engine.status()).map_err(raise)?)
    }

    /// The status, ranks and layouts of the instance at `HOST:PORT`.
    fn inspect<'py>(&self, py: Python<'py>, address: String) -> PyResult<Bound<'py, PyAny>> {
        let engine = self.engine.clone();
        to_python(py, &interruptibly(py, move || engine.inspect(&address))?.map_err(raise)?)
    }

    /// Every counter's name, labels and value.
    #[expect(clippy::type_complexity, reason = "Python's tuples")]
    fn _counters(&self) -> Vec<(&'static str, Vec<(&'static str, String)>, u64)> {
        self.engine
            .counters()
            .into_iter()
            .map(|sample| (sample.name, sample.labels, sample.value))
            .collect()
    }

    /// Why the engine cannot go on, if so.
    fn failure<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.engine.failure().map(|error| exception(py, &error)).transpose()
    }

    /// Ends all its work and lets go of the cache. Events that are left can still be taken.
    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let engine = self.engine.clone();
        interruptibly(py, move || engine.shutdown())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| self.engine.shutdown()));
    }
}
