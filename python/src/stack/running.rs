//! What both sides have in common: their end, and their statistics.

use std::collections::{BTreeMap, HashMap};

use kvferry::connectors::Stat;
use kvferry::{Error, ErrorKind};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::results;
use crate::errors::raise;

/// A side until it is shut down, and what it has counted.
pub(super) struct Running<T: Send> {
    /// Never contended, since Python lends a side's class out exclusively. It makes `T` shareable.
    side: Mutex<Option<T>>,
    /// By `name,label=value,...`, with the value last given as a change. They are kept because a
    /// side lists its histograms only when they have moved.
    counted: BTreeMap<String, (Stat, Option<u64>)>,
}

impl<T: Send> Running<T> {
    pub fn new(side: T) -> Self {
        Self { side: Mutex::new(Some(side)), counted: BTreeMap::new() }
    }

    pub fn get(&mut self) -> PyResult<&mut T> {
        let stopped = || raise(Error::new(ErrorKind::EngineStopped, "the connector has shut down"));
        self.side.get_mut().as_mut().ok_or_else(stopped)
    }

    fn note(&mut self, stats: Vec<Stat>) {
        for stat in stats {
            let mut key = format!("{},connector={}", stat.name, stat.connector);
            key.extend(stat.labels.iter().map(|(label, value)| format!(",{label}={value}")));
            match self.counted.get_mut(&key) {
                Some((known, _)) => known.value = stat.value,
                None => drop(self.counted.insert(key, (stat, None))),
            }
        }
    }

    pub fn stats<'py>(
        &mut self,
        py: Python<'py>,
        latest: Vec<Stat>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.note(latest);
        self.counted.values().map(|(stat, _)| results::stat(py, stat)).collect()
    }

    pub fn changes(&mut self, latest: Vec<Stat>) -> HashMap<String, i64> {
        self.note(latest);
        let changed = self.counted.iter_mut().filter_map(|(key, (stat, reported))| {
            let before = reported.replace(stat.value);
            (before != Some(stat.value))
                .then(|| (key.clone(), stat.value.wrapping_sub(before.unwrap_or(0)).cast_signed()))
        });
        changed.collect()
    }

    pub fn shutdown(&mut self, py: Python<'_>) {
        let side = self.side.get_mut().take();
        py.detach(|| drop(side));
    }
}

impl<T: Send> Drop for Running<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| self.shutdown(py));
    }
}
