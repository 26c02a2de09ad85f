//! Events as the classes of `kvferry._events`.

use kvferry::{Error, Event};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::errors::{exception, raise};
use crate::tickets::{Claim, Ticket};

static EVENTS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

pub fn to_event(py: Python<'_>, event: Event) -> PyResult<Bound<'_, PyAny>> {
    let fields = PyDict::new(py);
    let class = match event {
        Event::Released { request, hold, cause, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "hold"), hold.to_string())?;
            fields.set_item(intern!(py, "cause"), cause.name())?;
            intern!(py, "Released")
        }
        Event::Demanded { request, ticket, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "ticket"), Ticket(*ticket))?;
            intern!(py, "Demanded")
        }
        Event::Found { request, claim, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "claim"), Claim(*claim))?;
            intern!(py, "Found")
        }
        Event::Claimed { request, claim, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "claim"), claim.to_string())?;
            intern!(py, "Claimed")
        }
        Event::ClaimFailed { request, claim, error, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "claim"), claim.to_string())?;
            fields.set_item(intern!(py, "error"), exception(py, &error)?)?;
            intern!(py, "ClaimFailed")
        }
        Event::Pulled { request, pull, bytes, transport, path, elapsed, attachment, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "pull"), u64::from(pull))?;
            fields.set_item(intern!(py, "bytes"), bytes)?;
            fields.set_item(intern!(py, "transport"), transport)?;
            fields.set_item(intern!(py, "path"), path)?;
            fields.set_item(intern!(py, "elapsed"), elapsed.as_secs_f64())?;
            fields.set_item(intern!(py, "attachment"), attachment.as_deref())?;
            intern!(py, "Pulled")
        }
        Event::Failed { request, pull, error, .. } => {
            fields.set_item(intern!(py, "request"), &*request)?;
            fields.set_item(intern!(py, "pull"), u64::from(pull))?;
            fields.set_item(intern!(py, "error"), exception(py, &error)?)?;
            intern!(py, "Failed")
        }
        Event::EngineFailed { error, .. } => {
            fields.set_item(intern!(py, "error"), exception(py, &error)?)?;
            intern!(py, "EngineFailed")
        }
        other => {
            return Err(raise(Error::invalid(format!("this module has no class for {other:?}"))));
        }
    };
    let events = EVENTS.get_or_try_init(py, || py.import("kvferry._events").map(Bound::unbind))?;
    events.bind(py).call_method(class, (), Some(&fields))
}
