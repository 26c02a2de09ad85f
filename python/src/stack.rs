//! A stack of connectors, as `kvferry.connectors` has it.

mod keyed;
mod params;
mod request;
mod results;
mod running;
mod sides;

use kvferry::connectors::{Connector, ConnectorRegistry, Instance};
use kvferry::{Config, Error, Role};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

pub use self::keyed::KeyedStore;
pub use self::sides::{SchedulerSide, WorkerSide};
use crate::cache::GroupSpec;
use crate::config::to_config;
use crate::engine::to_python;
use crate::errors::raise;
use crate::mock::transports_for;
use crate::numbers::setting;

/// A `kvferry.connectors.Instance`.
#[derive(FromPyObject)]
struct InstanceSpec<'py> {
    ranks: i64,
    groups: Vec<GroupSpec<'py>>,
    hash_tokens: i64,
    hashing: String,
    withhold_tokens: i64,
    zeroes_before_step: bool,
    elastic: bool,
}

impl InstanceSpec<'_> {
    fn build(&self) -> PyResult<Instance> {
        let groups = self.groups.iter().map(GroupSpec::shape).collect::<PyResult<_>>()?;
        let mut instance = Instance::new(setting("ranks", self.ranks)?, groups);
        instance.hash_tokens = setting("hash_tokens", self.hash_tokens)?;
        instance.hashing.clone_from(&self.hashing);
        instance.withhold_tokens = setting("withhold_tokens", self.withhold_tokens)?;
        instance.zeroes_before_step = self.zeroes_before_step;
        instance.elastic = self.elastic;
        Ok(instance)
    }
}

/// The connectors of a config, of which nothing has started. `config` has the keys of a config
/// file, or is the path of one. The scheduler and each rank build the same one, and start their
/// own side of it.
#[pyclass(frozen, module = "kvferry.connectors")]
pub struct Stack(Box<dyn Connector>);

#[pymethods]
impl Stack {
    #[new]
    #[pyo3(signature = (config=None, *, secret=None))]
    fn new(
        py: Python<'_>,
        config: Option<&Bound<'_, PyAny>>,
        secret: Option<&[u8]>,
    ) -> PyResult<Self> {
        let mut config = to_config(py, config, secret)?;
        let registry = ConnectorRegistry::new(transports_for(&mut config));
        py.detach(|| config.connector_with(&registry)).map(Self).map_err(raise)
    }

    /// Whether it registers the cache's pages, so that an allocator must not remap them.
    #[getter]
    fn pins_memory(&self) -> bool {
        self.0.pins_memory()
    }

    /// Starts the side that lives in the scheduler.
    fn scheduler(&self, py: Python<'_>, instance: InstanceSpec<'_>) -> PyResult<SchedulerSide> {
        let instance = instance.build()?;
        forward_logs(py)?;
        py.detach(|| self.0.scheduler(&instance)).map(SchedulerSide::new).map_err(raise)
    }

    /// Starts the side that lives in one rank.
    #[pyo3(signature = (instance, rank=0))]
    fn worker(
        &self,
        py: Python<'_>,
        instance: InstanceSpec<'_>,
        rank: i64,
    ) -> PyResult<WorkerSide> {
        let (instance, rank) = (instance.build()?, setting("rank", rank)?);
        forward_logs(py)?;
        let side = py.detach(|| self.0.worker(&instance, rank)).map_err(raise)?;
        Ok(WorkerSide::new(side, Role::Rank { rank, ranks: instance.ranks }))
    }
}

fn forward_logs(py: Python<'_>) -> PyResult<()> {
    py.import("kvferry._logs")?.call_method0("forward").map(drop)
}

/// Takes JSON: one connector of a `--kv-transfer-config`, and what else the server knows. Returns
/// its stack, and the vLLM adapter's own options with what follows from them and from the stack.
#[pyfunction]
pub fn read_vllm_config<'py>(
    py: Python<'py>,
    config: &str,
    server: &str,
) -> PyResult<(Stack, Bound<'py, PyAny>)> {
    let build = || Config::for_vllm(&parse(config)?, &parse(server)?)?.build();
    let (connector, settings) = py.detach(build).map_err(raise)?;
    Ok((Stack(connector), to_python(py, &settings)?))
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(Error::config)
}
