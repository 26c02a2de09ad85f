//! The blocking store. Its doc comments are Python's docstrings.

use kvferry::connectors;
use kvferry::{Digest, Error, ErrorKind, Seat};
use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::{forward_logs, results};
use crate::cache::Cache;
use crate::config::to_config;
use crate::engine::{Facets, to_fingerprint};
use crate::errors::raise;
use crate::numbers::{argument, block_table, setting};

/// A config's offload store with its disk and peers, for a host that names blocks by keys and waits
/// for each copy. Any threads may call it at once, and nothing touches `cache` after a call.
///
/// A call names consecutive blocks from anywhere in a sequence, each by a key that covers all tokens
/// up to its end. `hashing` names how keys are made. Each of a server's `ranks` starts a store of its
/// own, and loads from the `writers`, which by default are it alone.
#[pyclass(frozen, module = "kvferry.connectors")]
pub struct KeyedStore(RwLock<Option<connectors::KeyedStore>>);

impl KeyedStore {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&connectors::KeyedStore) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let stopped = || Error::new(ErrorKind::EngineStopped, "the store has shut down");
        py.detach(|| call(self.0.read().as_ref().ok_or_else(stopped)?)).map_err(raise)
    }
}

fn hashes(keys: &[PyBackedStr]) -> Vec<Digest> {
    keys.iter().map(|key| Digest::of(key.as_bytes())).collect()
}

#[pymethods]
impl KeyedStore {
    #[new]
    #[pyo3(signature = (config, cache, facets, *, hashing="", rank=0, ranks=1, writers=None, secret=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        config: &Bound<'_, PyAny>,
        cache: &Cache,
        facets: Facets,
        hashing: &str,
        rank: i64,
        ranks: i64,
        writers: Option<Vec<i64>>,
        secret: Option<&[u8]>,
    ) -> PyResult<Self> {
        let py = config.py();
        let (config, fingerprint) = (to_config(py, Some(config), secret)?, to_fingerprint(facets)?);
        let mut seat = Seat::new(setting("rank", rank)?, setting("ranks", ranks)?);
        if let Some(writers) = writers {
            let writers = writers.into_iter().map(|rank| setting("a writer", rank));
            seat.writers = writers.collect::<PyResult<_>>()?;
        }
        forward_logs(py)?;
        let store =
            py.detach(|| config.keyed_store(&seat, cache.memory.clone(), hashing, &fingerprint));
        Ok(Self(RwLock::new(Some(store.map_err(raise)?))))
    }

    /// How many of these blocks it could restore in every group, for a host that has those before
    /// them. A block may still be evicted before it is got, or turn out to be damaged.
    fn find(&self, py: Python<'_>, keys: Vec<PyBackedStr>) -> PyResult<usize> {
        self.with(py, |store| store.find(&hashes(&keys)))
    }

    /// Fills `blocks` of one group up to the first that it lacks, and returns how many.
    #[pyo3(signature = (keys, blocks, *, group=0))]
    fn get(
        &self,
        keys: Vec<PyBackedStr>,
        blocks: &Bound<'_, PyAny>,
        group: i64,
    ) -> PyResult<usize> {
        let (group, ids) = (argument("group", group)? as usize, block_table(blocks)?);
        self.with(blocks.py(), |store| store.get(group, &hashes(&keys), &ids))
    }

    /// Stores `blocks` of one group as far as host memory has room, and returns how many it now has.
    /// The disk gets them afterwards.
    #[pyo3(signature = (keys, blocks, *, group=0))]
    fn put(
        &self,
        keys: Vec<PyBackedStr>,
        blocks: &Bound<'_, PyAny>,
        group: i64,
    ) -> PyResult<usize> {
        let (group, ids) = (argument("group", group)? as usize, block_table(blocks)?);
        self.with(blocks.py(), |store| store.put(group, &hashes(&keys), &ids))
    }

    /// Says what computes the KV from now on. If that is news, host memory is emptied.
    fn identify(&self, py: Python<'_>, facets: Facets) -> PyResult<()> {
        let fingerprint = to_fingerprint(facets)?;
        self.with(py, |store| {
            store.identify(&fingerprint);
            Ok(())
        })
    }

    /// What it has counted since it started.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let stats = self.with(py, |store| Ok(store.stats()))?;
        stats.iter().map(|stat| results::stat(py, stat)).collect()
    }

    /// Waits for the calls that are under way, and stops. What has yet to reach the disk is lost.
    fn shutdown(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.write().take()));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, pyo3::types::PyTuple>) {
        self.shutdown(_exception.py());
    }
}

impl Drop for KeyedStore {
    fn drop(&mut self) {
        Python::try_attach(|py| self.shutdown(py));
    }
}
