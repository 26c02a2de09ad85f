//! The engine, and what its calls take and return.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvferry::layout::{BlockId, Wanted};
use kvferry::{Advance, Digest, Error, Fingerprint, Meeting, Offer, Pull, Role, Whole};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use serde::Serialize;

use crate::cache::Cache;
use crate::config::to_config;
use crate::errors::{exception, raise};
use crate::inbox::Inbox;
use crate::memory::CudaEvent;
use crate::mock::transports_for;
use crate::numbers::{argument, block_table, setting, to_duration, to_timeout};
use crate::tickets::{Claim, Ticket, to_address, to_json, to_meeting};
use crate::waiting::interruptibly;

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

pub fn to_tables(tables: &[Bound<'_, PyAny>]) -> PyResult<Vec<Vec<BlockId>>> {
    tables.iter().map(block_table).collect()
}

/// A `kvferry.Wanted`.
#[derive(FromPyObject)]
struct WantedSpec<'py> {
    tokens: Bound<'py, PyRange>,
    blocks: Bound<'py, PyAny>,
}

fn to_pull(
    claim: &Claim,
    wanted: Vec<WantedSpec<'_>>,
    after: Option<&CudaEvent>,
    wait_for_attachment: bool,
) -> PyResult<Pull> {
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
    if wait_for_attachment {
        pull = pull.wait_for_attachment();
    }
    Ok(pull)
}

/// The base of `kvferry.Engine`, which documents it.
#[pyclass(frozen, subclass, module = "kvferry._native")]
pub struct Engine {
    engine: Arc<kvferry::Engine>,
    role: Role,
    inbox: Inbox,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        config: Option<&Bound<'_, PyAny>>,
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
        let mut config = to_config(py, config, secret)?;
        let transports = transports_for(&mut config);
        let engine = Arc::new(py.detach(|| config.start_with(role, transports)).map_err(raise)?);
        Ok(Self { inbox: Inbox::new(engine.clone(), &config.engine.limits), engine, role })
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

    /// Holds a request's blocks, one table per group, until `Released`. With `None` for
    /// them, the offer grows: see `advance` and `complete`. A `room` is a directory's `IP:PORT` and a name.
    #[pyo3(signature = (request, tokens, digest, blocks, *, in_lockstep=false, room=None, key=None, attachment=None, family=None, facets=None, lease=None, after=None))]
    #[expect(clippy::too_many_arguments, reason = "most are optional keywords")]
    fn offer(
        &self,
        request: &str,
        tokens: i64,
        digest: &[u8],
        blocks: Option<Vec<Bound<'_, PyAny>>>,
        in_lockstep: bool,
        room: Option<(String, String)>,
        key: Option<&str>,
        attachment: Option<&[u8]>,
        family: Option<&[u8]>,
        facets: Option<Facets>,
        lease: Option<f64>,
        after: Option<&CudaEvent>,
    ) -> PyResult<Ticket> {
        let (tokens, digest) = (argument("tokens", tokens)?, to_digest(digest)?);
        let mut offer = match blocks {
            Some(_) if in_lockstep => {
                return Err(raise(Error::invalid("in lockstep, each rank gives its own blocks")));
            }
            Some(blocks) => Offer::new(request, tokens, digest, to_tables(&blocks)?),
            None if in_lockstep => Offer::in_lockstep(request, tokens, digest),
            None => Offer::growing(request, tokens, digest),
        };
        if let Some((directory, name)) = room {
            offer = offer.room(to_address("the directory", &directory)?, &name);
        }
        if let Some(key) = key {
            offer = offer.key(key);
        }
        if let Some(bytes) = attachment {
            offer = offer.attach(bytes);
        }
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

    /// Gives an offer one more key.
    fn add_key(&self, ticket: &Ticket, key: &str) -> PyResult<()> {
        self.engine.add_key(&ticket.0, key).map_err(raise)
    }

    /// On each rank: the first `tokens` of a growing offer are final, in these `layers` or in all.
    /// Leave `blocks` out if an earlier advance had them.
    #[pyo3(signature = (ticket, tokens, blocks=None, *, layers=None, after=None))]
    fn advance(
        &self,
        ticket: &Ticket,
        tokens: i64,
        blocks: Option<Vec<Bound<'_, PyAny>>>,
        layers: Option<Vec<String>>,
        after: Option<&CudaEvent>,
    ) -> PyResult<()> {
        let mut advance =
            Advance::new(argument("tokens", tokens)?, to_tables(&blocks.unwrap_or_default())?);
        if let Some(names) = layers {
            advance = advance.layers(names);
        }
        if let Some(event) = after {
            advance = advance.after(event.shared());
        }
        self.engine.advance(&ticket.0, advance).map_err(raise)
    }

    /// On the scheduler: a growing offer is whole, and lies in these blocks. In lockstep, each rank
    /// says so of its own, and the scheduler gives none.
    #[pyo3(signature = (ticket, blocks, *, attachment=None, after=None))]
    fn complete(
        &self,
        ticket: &Ticket,
        blocks: Vec<Bound<'_, PyAny>>,
        attachment: Option<&[u8]>,
        after: Option<&CudaEvent>,
    ) -> PyResult<()> {
        let mut whole = Whole::new(to_tables(&blocks)?);
        if let Some(bytes) = attachment {
            whole = whole.attach(bytes);
        }
        if let Some(event) = after {
            whole = whole.after(event.shared());
        }
        self.engine.complete(&ticket.0, whole).map_err(raise)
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

    /// Claims the offer that has `key`, or will have, and returns the claim's id. `Found` brings the
    /// claim. `producer` is an `IP:PORT`, or the ticket of another of its offers. With a `party`, which
    /// is a name and a number of members, `producer` is a directory and `key` is a room.
    #[pyo3(signature = (request, producer, key, digest, *, party=None, facets=None))]
    fn claim_by_key(
        &self,
        request: &str,
        producer: &Bound<'_, PyAny>,
        key: &str,
        digest: &[u8],
        party: Option<(String, i64)>,
        facets: Option<Facets>,
    ) -> PyResult<String> {
        let (digest, facets) = (to_digest(digest)?, facets.map(to_fingerprint).transpose()?);
        let meeting = match party {
            Some((party, members)) => {
                let directory = to_address("the directory", producer.extract()?)?;
                Meeting::in_room(directory, key, &party, argument("a party's members", members)?)
            }
            None => to_meeting(producer, key)?,
        };
        let claim = self.engine.claim_by_key(request, &meeting, digest, facets);
        claim.map(|id| id.to_string()).map_err(raise)
    }

    /// Ends the claim with this id, whether or not it has found its offer.
    fn abandon(&self, claim: &str) -> PyResult<()> {
        let wrong = |_| raise(Error::invalid(format!("{claim:?} is not a claim's id")));
        claim.parse().map(|id| self.engine.abandon(id)).map_err(wrong)
    }

    /// Tells the producer that nobody will claim this key.
    fn give_up_by_key(&self, producer: &Bound<'_, PyAny>, key: &str) -> PyResult<()> {
        self.engine.give_up_by_key(&to_meeting(producer, key)?).map_err(raise)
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
    #[pyo3(signature = (claim, wanted, *, after=None, wait_for_attachment=false))]
    fn pull(
        &self,
        claim: &Claim,
        wanted: Vec<WantedSpec<'_>>,
        after: Option<&CudaEvent>,
        wait_for_attachment: bool,
    ) -> PyResult<u64> {
        let pull = to_pull(claim, wanted, after, wait_for_attachment)?;
        self.engine.pull(pull).map(u64::from).map_err(raise)
    }

    /// As `pull`, but blocks until the pull has ended. Returns its `Pulled`, or raises its error.
    ///
    /// A signal or the `timeout` cancels the pull, and is raised once nothing writes the blocks.
    /// It takes the events of this pull and of its claim, and leaves all others.
    #[pyo3(signature = (claim, wanted, *, timeout=None, after=None, wait_for_attachment=false))]
    fn pull_and_wait<'py>(
        &self,
        py: Python<'py>,
        claim: &Claim,
        wanted: Vec<WantedSpec<'_>>,
        timeout: Option<f64>,
        after: Option<&CudaEvent>,
        wait_for_attachment: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let pull = to_pull(claim, wanted, after, wait_for_attachment)?;
        self.inbox.pull(py, (claim.0.id(), pull), to_timeout(timeout)?)
    }

    /// Stops a pull. Its blocks are safe to reuse once its event has come.
    fn cancel(&self, pull: u64) {
        self.engine.cancel(pull.into());
    }

    /// The next event, if there is one now.
    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.inbox.poll(py)
    }

    /// The next event, or `None` after `timeout` seconds or once the engine has stopped.
    #[pyo3(signature = (timeout=None))]
    fn wait<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.inbox.wait(py, to_timeout(timeout)?)
    }

    /// Whether it has shut down or failed, and ended its work. Events may be left to take.
    fn has_stopped(&self) -> bool {
        self.engine.has_stopped()
    }

    /// A descriptor for `select` and its like: readable while events wait, and once it has stopped.
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.inbox.descriptor()?)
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
