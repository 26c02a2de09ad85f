//! A stack of connectors, as the vLLM adapter configures it.

mod params;
mod sides;

use kvferry::connectors::{Connector, Instance};
use kvferry::{Config, Error};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

pub use self::sides::{SchedulerSide, WorkerSide};
use crate::cache::GroupSpec;
use crate::engine::to_python;
use crate::errors::raise;

/// A `kvferry.vllm.layout.Instance`.
#[derive(FromPyObject)]
struct InstanceSpec<'py> {
    ranks: u32,
    groups: Vec<GroupSpec<'py>>,
    hash_tokens: u32,
    hashing: String,
    withhold_tokens: u32,
    zeroes_before_step: bool,
    elastic: bool,
}

impl InstanceSpec<'_> {
    fn build(&self) -> PyResult<Instance> {
        let groups = self.groups.iter().map(GroupSpec::shape).collect::<PyResult<_>>()?;
        let mut instance = Instance::new(self.ranks, groups);
        instance.hash_tokens = self.hash_tokens;
        instance.hashing.clone_from(&self.hashing);
        instance.withhold_tokens = self.withhold_tokens;
        instance.zeroes_before_step = self.zeroes_before_step;
        instance.elastic = self.elastic;
        Ok(instance)
    }
}

/// A configured stack that has started nothing.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Stack {
    connector: Box<dyn Connector>,
    /// The names of its offload connectors.
    #[pyo3(get)]
    offloaders: Vec<String>,
    /// The adapter's own options, and what follows from them and from the stack.
    #[pyo3(get)]
    settings: Py<PyAny>,
}

#[pymethods]
impl Stack {
    /// Takes JSON: one connector of a `--kv-transfer-config`, and what else the server knows.
    #[new]
    fn new(py: Python<'_>, config: &str, server: &str) -> PyResult<Self> {
        let build = || Config::for_vllm(&parse(config)?, &parse(server)?)?.build();
        let (connector, settings) = py.detach(build).map_err(raise)?;
        let offloaders = settings.offloaders.clone();
        Ok(Self { connector, offloaders, settings: to_python(py, &settings)?.unbind() })
    }

    #[getter]
    fn pins_memory(&self) -> bool {
        self.connector.pins_memory()
    }

    fn scheduler(&self, py: Python<'_>, instance: InstanceSpec<'_>) -> PyResult<SchedulerSide> {
        let instance = instance.build()?;
        let side = py.detach(|| self.connector.scheduler(&instance)).map_err(raise)?;
        Ok(SchedulerSide::new(side))
    }

    fn worker(
        &self,
        py: Python<'_>,
        instance: InstanceSpec<'_>,
        rank: u32,
    ) -> PyResult<WorkerSide> {
        let instance = instance.build()?;
        let side = py.detach(|| self.connector.worker(&instance, rank)).map_err(raise)?;
        Ok(WorkerSide::new(side))
    }
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(Error::config)
}
