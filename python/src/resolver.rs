//! Looking hosts up without waiting.

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::raise;

/// Turns the host names in requests into addresses, on threads that nobody waits for.
#[pyclass(frozen, module = "kvferry")]
#[derive(Default)]
pub struct Resolver(Mutex<kvferry::connectors::Resolver>);

#[pymethods]
impl Resolver {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The host's first address, or `None` while it is too early to say: ask again.
    fn resolve(&self, host: &str) -> PyResult<Option<String>> {
        let addresses = self.0.lock().resolve(host).addresses().transpose().map_err(raise)?;
        Ok(addresses.map(|addresses| addresses[0].to_string()))
    }
}
