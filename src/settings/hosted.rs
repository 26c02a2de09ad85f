//! What an instance does beside running its stack: it serves metrics, and warns of a store too large.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::memory;
use crate::connectors::{Connector, Instance, SchedulerSide, WorkerSide};
use crate::{EngineConfig, Error, Role, prometheus};

/// An instance's Prometheus endpoints.
pub(super) struct Metrics {
    listen: String,
    /// The ranges from which its engines take free ports.
    ports: Vec<RangeInclusive<u16>>,
}

impl Metrics {
    pub fn beside<'a>(listen: String, engines: impl IntoIterator<Item = &'a EngineConfig>) -> Self {
        Self { listen, ports: engines.into_iter().filter_map(super::ports).collect() }
    }

    pub fn address(&self, role: Role) -> Result<SocketAddr, Error> {
        let address = prometheus::address(&self.listen, role)?;
        let Some(ports) = self.ports.iter().find(|ports| ports.contains(&address.port())) else {
            return Ok(address);
        };
        Err(Error::config(format!(
            "`metrics_listen` needs {address}, but an engine may take any of the `ports` from {} \
             to {}; keep the two apart, with one port of metrics for the scheduler and each rank",
            ports.start(),
            ports.end()
        )))
    }

    pub fn serve(&self, role: Role) -> Result<(), Error> {
        prometheus::serve(self.address(role)?)
    }
}

pub(super) struct Hosted {
    pub stack: Box<dyn Connector>,
    pub metrics: Option<Metrics>,
    pub stored_bytes: u64,
}

impl Hosted {
    fn serve_metrics(&self, role: Role) -> Result<(), Error> {
        self.metrics.as_ref().map_or(Ok(()), |metrics| metrics.serve(role))
    }
}

#[deny(clippy::missing_trait_methods)]
impl Connector for Hosted {
    fn name(&self) -> &str {
        self.stack.name()
    }

    fn pins_memory(&self) -> bool {
        self.stack.pins_memory()
    }

    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        self.serve_metrics(Role::Scheduler { ranks: instance.ranks })?;
        self.stack.scheduler(instance)
    }

    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        // A rank says it, since ranks may start first, and pinning the store may be their end.
        if rank == 0
            && let Some(shortage) = memory::shortage(self.stored_bytes)
        {
            tracing::warn!("{shortage}");
        }
        self.serve_metrics(Role::Rank { rank, ranks: instance.ranks })?;
        self.stack.worker(instance, rank)
    }
}
