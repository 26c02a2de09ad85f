//! Events as the classes of `kvferry._events`.

use kvferry::{Error, Event};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::{exception, raise};
use crate::tickets::Claim;

pub fn to_event(py: Python<'_>, event: Event) -> PyResult<Bound<'_, PyAny>> {
    let fields = PyDict::new(py);
    let class = match event {
        Event::Released { request, hold, cause, .. } => {
            fields.set_item("request", &*request)?;
            fields.set_item("hold", hold.to_string())?;
            fields.set_item("cause", cause.name())?;
            "Released"
        }
        Event::Found { request, claim, .. } => {
            fields.set_item("request", &*request)?;
            fields.set_item("claim", Claim(*claim))?;
            "Found"
        }
        Event::Claimed { request, claim, .. } => {
            fields.set_item("request", &*request)?;
            fields.set_item("claim", claim.to_string())?;
            "Claimed"
        }
        Event::ClaimFailed { request, claim, error, .. } => {
            fields.set_item("request", &*request)?;
            fields.set_item("claim", claim.to_string())?;
            fields.set_item("error", exception(py, &error)?)?;
            "ClaimFailed"
        }
        Event::Pulled { request, pull, bytes, transport, path, elapsed, attachment, .. } => {
            fields.set_item("request", &*request)?;
            fields.set_item("pull", u64::from(pull))?;
            fields.set_item("bytes", bytes)?;
            fields.set_item("transport", transport)?;
            fields.set_item("path", path)?;
            fields.set_item("elapsed", elapsed.as_secs_f64())?;
            fields.set_item("attachment", attachment.as_deref())?;
            "Pulled"
        }
        Event::Failed { request, pull, error, .. } => {
            fields.set_item("request", &*request)?;
            fields.set_item("pull", u64::from(pull))?;
            fields.set_item("error", exception(py, &error)?)?;
            "Failed"
        }
        Event::EngineFailed { error, .. } => {
            fields.set_item("error", exception(py, &error)?)?;
            "EngineFailed"
        }
        other => {
            return Err(raise(Error::invalid(format!("this module has no class for {other:?}"))));
        }
    };
    py.import("kvferry._events")?.call_method(class, (), Some(&fields))
}
