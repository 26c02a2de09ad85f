//! One-sided RDMA READ over InfiniBand and RoCE, on reliable-connected queue pairs.
//!
//! libibverbs is loaded when the transport starts, so a program that links this crate builds and
//! runs without it. `docs/transports/verbs.md` has the options and the limits.

mod connection;
mod driver;
mod endpoint;
mod link;
mod locality;
mod options;
mod pack;
mod port;
#[cfg(test)]
mod recorded;
mod service;
mod sys;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Context, Endpoint, OptionTable, Transport, TransportError, TransportFactory,
    async_trait, option_table,
};

use crate::driver::Drivers;
use crate::endpoint::{Registered, VerbsEndpoint};
use crate::locality::Locality;
use crate::options::Options;
use crate::port::Port;
use crate::sys::Library;
pub use crate::wire::fuzz;

/// Below a page, a card is bound by its rate of requests and segments, not by its link.
const PACK_BELOW_BYTES: u64 = 4 << 10;

/// Starts the transport named `verbs`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbs;

impl TransportFactory for Verbs {
    fn name(&self) -> &str {
        "verbs"
    }

    fn default_options(&self) -> OptionTable {
        option_table(&Options::default())
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let options: Options = context.parse_options()?;
        options.check().map_err(TransportError::Config)?;
        let library = Library::load(&options.library).map_err(TransportError::Unusable)?;
        let ports = Port::usable(&library, &options, context.listen)?;
        let drivers = Drivers::new(context.workers);
        Ok(Arc::new(VerbsTransport { library, options, listen: context.listen, ports, drivers }))
    }
}

struct VerbsTransport {
    library: Library,
    options: Options,
    listen: IpAddr,
    /// As they were at the start.
    ports: Vec<Port>,
    drivers: Drivers,
}

#[async_trait]
impl Transport for VerbsTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.device_memory = true;
        capabilities.pack_below_bytes = PACK_BELOW_BYTES;
        capabilities
    }

    fn describe(&self) -> String {
        self.ports.iter().map(Port::describe).collect::<Vec<_>>().join("; ")
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        if regions.iter().any(|region| region.info().elastic) {
            return Err(TransportError::Unusable(
                "verbs pins memory, so it cannot take an elastic region".into(),
            ));
        }
        let ports = Port::usable(&self.library, &self.options, self.listen)?;
        let port = Locality::of(regions).nearest(ports, self.listen);
        tracing::debug!(port = port.describe(), "registering the cache");
        let registered = Arc::new(Registered::new(&self.library, port, &self.options, regions)?);
        Ok(Arc::new(VerbsEndpoint(self.drivers.start(registered)?)))
    }

    async fn drain(&self) {
        self.drivers.ended().await;
    }
}
