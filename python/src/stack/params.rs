//! A request's `kv_transfer_params`, as far as a connector reads them.

use kvferry::connectors::Params;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use serde_json::Value;

/// Takes plain values, and tables of them. Whatever else a client has sent becomes an empty list,
/// which no param may be.
pub(super) fn to_params(params: &Bound<'_, PyDict>) -> Params {
    table(params, |value| match value.cast::<PyDict>() {
        Ok(inner) => table(inner, plain).into(),
        Err(_) => plain(value),
    })
}

fn table(dict: &Bound<'_, PyDict>, convert: impl Fn(&Bound<'_, PyAny>) -> Value) -> Params {
    dict.iter().filter_map(|(key, value)| Some((text(&key)?, convert(&value)))).collect()
}

fn plain(value: &Bound<'_, PyAny>) -> Value {
    if value.is_none() {
        return Value::Null;
    }
    (text(value).map(Value::from))
        .or_else(|| value.extract::<bool>().ok().map(Value::from))
        .or_else(|| value.extract::<f64>().ok().map(Value::from))
        .unwrap_or(Value::Array(Vec::new()))
}

fn text(value: &Bound<'_, PyAny>) -> Option<String> {
    Some(value.cast::<PyString>().ok()?.to_string_lossy().into())
}
