//! Tickets and claims, which a host carries between its processes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::SocketAddr;

use kvferry::{Error, Meeting};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
use serde::Serialize;

use crate::errors::raise;

pub fn to_json(value: &impl Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|cause| raise(Error::invalid(cause)))
}

/// `producer` is an `IP:PORT`, or the ticket of another of its offers.
pub fn to_meeting(producer: &Bound<'_, PyAny>, key: &str) -> PyResult<Meeting> {
    match producer.cast::<Ticket>() {
        Ok(ticket) => Ok(Meeting::beside(&ticket.get().0, key)),
        Err(_) => Ok(Meeting::at(to_address("the producer", producer.extract()?)?, key)),
    }
}

/// Looking a name up could block the caller.
pub fn to_address(what: &str, text: &str) -> PyResult<SocketAddr> {
    text.parse().map_err(|_| raise(Error::invalid(format!("{what} {text:?} is not an `IP:PORT`"))))
}

fn hash_of(id: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
}

/// Names an offer. `str(ticket)` is what travels, and `Ticket(text)` reads it back.
#[pyclass(frozen, eq, module = "kvferry")]
#[derive(PartialEq)]
pub struct Ticket(pub kvferry::Ticket);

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
/// One that is pickled after `Claimed` spares its pulls a round trip.
#[pyclass(frozen, eq, module = "kvferry")]
#[derive(PartialEq)]
pub struct Claim(pub kvferry::Claim);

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
