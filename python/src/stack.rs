//! A stack of connectors, as the vLLM adapter configures it.

mod sides;

use std::collections::BTreeSet;

use kvferry::Config;
use kvferry::connectors::{Connector, ConnectorConfig, Instance};
use pyo3::prelude::*;

pub use self::sides::{SchedulerSide, WorkerSide};
use crate::cache::GroupSpec;
use crate::errors::raise;

/// A `kvferry.vllm.layout.Instance`.
#[derive(FromPyObject)]
struct InstanceSpec<'py> {
    ranks: u32,
    groups: Vec<GroupSpec<'py>>,
    hash_tokens: u32,
    withhold_tokens: u32,
    zeroes_before_step: bool,
    elastic: bool,
}

impl InstanceSpec<'_> {
    fn build(&self) -> PyResult<Instance> {
        let groups = self.groups.iter().map(GroupSpec::shape).collect::<PyResult<_>>()?;
        let mut instance = Instance::new(self.ranks, groups);
        instance.hash_tokens = self.hash_tokens;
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
    /// The names of its offload connectors, less the number that tells unnamed ones apart.
    #[pyo3(get)]
    offloaders: Vec<String>,
    /// The transports that any of its transfers may use.
    #[pyo3(get)]
    transports: BTreeSet<String>,
}

#[pymethods]
impl Stack {
    #[new]
    fn new(config: &str) -> PyResult<Self> {
        let config: Config = config.parse().map_err(raise)?;
        let connector = config.connector().map_err(raise)?;
        let listed: Vec<_> = config.engine.transports.iter().map(String::as_str).collect();
        let transports = transports(&listed, &config.connectors);
        Ok(Self { connector, offloaders: offloaders(&config.connectors), transports })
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

fn offloaders(connectors: &[ConnectorConfig]) -> Vec<String> {
    let within = |config: &ConnectorConfig| match config.is_kind("offload") {
        true => vec![config.name.as_deref().unwrap_or("offload").to_owned()],
        false => offloaders(&config.connectors),
    };
    connectors.iter().flat_map(within).collect()
}

/// What `connectors` may use under a parent that lists these. No connectors stand for a transfer.
fn transports(listed: &[&str], connectors: &[ConnectorConfig]) -> BTreeSet<String> {
    if connectors.is_empty() {
        let known = kvferry::transports();
        let chosen = match listed {
            [] => Vec::from_iter(known.iter()),
            _ => listed.iter().filter_map(|name| known.get(name).ok()).collect(),
        };
        return chosen.into_iter().map(|transport| transport.name().to_owned()).collect();
    }
    let within = |config: &ConnectorConfig| {
        let own = config.options.get("transports").and_then(|names| names.as_array());
        let own = own.map(|names| Vec::from_iter(names.iter().filter_map(|name| name.as_str())));
        transports(own.as_deref().unwrap_or(listed), &config.connectors)
    };
    connectors.iter().filter(|config| !config.is_kind("offload")).flat_map(within).collect()
}
