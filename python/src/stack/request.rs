//! A host's request, which connectors ask about during a call.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};

use kvferry::connectors::{self, Place};
use kvferry::{Digest, Fingerprint};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::engine::{Facets, to_digest, to_fingerprint};
use crate::numbers::argument;

/// A block hash as it is, so that events can give it back. Users' disks have these as their keys.
fn padded(hash: &[u8]) -> PyResult<Digest> {
    let mut bytes = hash.to_vec();
    bytes.resize(hash.len().max(size_of::<Digest>()), 0);
    to_digest(&bytes)
}

/// A `kvferry.connectors.Request`. What its methods raise is kept until the connector returns.
pub(super) struct Request<'py> {
    object: Bound<'py, PyAny>,
    id: String,
    tokens: u32,
    raised: RefCell<Option<PyErr>>,
}

impl<'py> Request<'py> {
    /// Runs `call` on a view of `object`.
    pub fn lend<T>(object: Bound<'py, PyAny>, call: impl FnOnce(&Self) -> T) -> PyResult<T> {
        let id = object.getattr(intern!(object.py(), "id"))?.extract()?;
        let tokens = object.getattr(intern!(object.py(), "tokens"))?.extract()?;
        let tokens = argument("a request's `tokens`", tokens)?;
        let request = Self { object, id, tokens, raised: RefCell::default() };
        let result = call(&request);
        request.raised.into_inner().map_or(Ok(result), Err)
    }

    pub fn ask<T: Default>(&self, call: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>) -> T {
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
        let known = self.ask(|object| {
            let facets: Option<Facets> = object.call_method0("facets")?.extract()?;
            facets.map(to_fingerprint).transpose().map(Some)
        });
        // With none, an adapter's KV would be stored as the base model's.
        let unknown = || RandomState::new().hash_one(&self.id).to_string();
        known.unwrap_or_else(|| Fingerprint::new([("unknown", unknown())]).ok())
    }

    fn place(&self) -> Option<Place> {
        self.ask(|object| {
            let place: Option<(String, _, _)> = object.getattr("place")?.extract()?;
            Ok(place.map(|(call, prompt, sample)| Place::new(call, prompt, sample)))
        })
    }

    fn is_offerable(&self) -> bool {
        self.ask(|object| object.getattr("is_offerable")?.extract())
    }
}
