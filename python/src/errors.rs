//! kvferry's errors as Python's exceptions.

use kvferry::{Error, Remedy};
use pyo3::prelude::*;

/// An instance of the exception class for the error's kind.
pub fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let remedy = match error.kind().remedy() {
        Remedy::Retry => "retry",
        Remedy::FixConfig => "fix_config",
        Remedy::Restart => "restart",
        _ => "recompute",
    };
    let arguments = (error.kind().name(), remedy, error.to_string());
    py.import("kvferry._errors")?.call_method1("of_kind", arguments)
}

/// The error, ready to be raised.
pub fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    Python::attach(|py| exception(py, &error).map_or_else(|failure| failure, PyErr::from_value))
}
