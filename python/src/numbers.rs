//! Python's numbers as the engine's, with errors that name the one that does not fit.

use std::fmt::Display;
use std::time::Duration;

use kvferry::Error;
use kvferry::layout::BlockId;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;

use crate::errors::raise;

fn out_of_range(name: &str, value: impl Display) -> String {
    format!("{name} is {value}; it must lie between 0 and {}", u32::MAX)
}

/// A number that describes an engine or a cache.
pub fn setting(name: &str, value: i64) -> PyResult<u32> {
    value.try_into().map_err(|_| raise(Error::config(out_of_range(name, value))))
}

/// A number that describes a request.
pub fn argument(name: &str, value: i64) -> PyResult<u32> {
    value.try_into().map_err(|_| raise(Error::invalid(out_of_range(name, value))))
}

pub fn to_duration(name: &str, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        raise(Error::invalid(format!("{name} is {seconds}; it must be seconds, from 0")))
    })
}

/// None is as good as an endless one.
pub fn to_timeout(seconds: Option<f64>) -> PyResult<Duration> {
    let finite = seconds.filter(|seconds| *seconds != f64::INFINITY);
    finite.map_or(Ok(Duration::MAX), |seconds| to_duration("timeout", seconds))
}

pub fn block_table(table: &Bound<'_, PyAny>) -> PyResult<Vec<BlockId>> {
    table.extract().or_else(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(table.py()) {
            for id in table.try_iter()? {
                let id = id?;
                if id.extract::<BlockId>().is_err() {
                    return Err(raise(Error::invalid(out_of_range("a block id", id))));
                }
            }
        }
        Err(error)
    })
}
