//! One-sided RDMA READ over InfiniBand and RoCE, on reliable-connected queue pairs.
//!
//! libibverbs is loaded when the transport starts, so a program that links this crate builds and
//! runs without it. `docs/transports/verbs.md` has the options and the limits.

mod card;
mod connection;
mod driver;
mod endpoint;
mod link;
mod locality;
mod options;
mod pack;
mod pairs;
mod port;
#[cfg(test)]
mod recorded;
mod registered;
mod route;
mod service;
mod sys;
mod wire;

use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Context, Endpoint, OptionTable, Transport, TransportError, TransportFactory,
    async_trait, option_table,
};

use crate::card::Setup;
use crate::driver::Drivers;
use crate::endpoint::VerbsEndpoint;
use crate::locality::Locality;
use crate::options::{Expose, Options};
use crate::pairs::Listing;
use crate::port::Port;
use crate::registered::Registered;
use crate::sys::{Access, Library};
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
        declare(&context, ports.iter());
        let setup = Arc::new(Setup { library, options, listen: context.listen });
        let drivers = Drivers::new(context.workers.clone());
        Ok(Arc::new(VerbsTransport { setup, ports, drivers, context }))
    }
}

/// A single port makes no rail.
fn declare<'a>(context: &Context, ports: impl Iterator<Item = &'a Port>) {
    let names: Vec<_> = ports.map(Port::to_string).collect();
    context.rails.declare(if names.len() > 1 { &names } else { &[] });
}

struct VerbsTransport {
    setup: Arc<Setup>,
    /// As they were at the start.
    ports: Vec<Port>,
    drivers: Drivers,
    context: Context,
}

impl VerbsTransport {
    fn pin(
        &self,
        regions: &[Region],
        near: &Locality,
        access: Access,
    ) -> Result<Registered, TransportError> {
        if regions.iter().any(|region| region.info().elastic) {
            return Err(TransportError::Unusable(
                "verbs pins memory, so it cannot take an elastic region".into(),
            ));
        }
        let Setup { library, options, listen } = &*self.setup;
        let ports = near.rank(Port::usable(library, options, *listen)?, *listen);
        Registered::new(&self.setup, ports, regions, access, &self.context)
    }

    fn endpoint(
        &self,
        registered: Registered,
        near: &Locality,
    ) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(Arc::new(VerbsEndpoint {
            ports: Listing::new(&registered.ports, near.is_of_a_gpu()),
            region_lens: registered.region_lens(),
            access: registered.access(),
            context: self.context.clone(),
            driver: self.drivers.start(Arc::new(registered))?,
        }))
    }
}

#[async_trait]
impl Transport for VerbsTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.device_memory = true;
        capabilities.pack_below_bytes = PACK_BELOW_BYTES;
        capabilities.needs_private_slots = self.setup.options.expose == Expose::Granted;
        capabilities
    }

    fn describe(&self) -> String {
        self.ports.iter().map(Port::describe).collect::<Vec<_>>().join("; ")
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        let access = match self.setup.options.expose {
            Expose::Cache => Access::RemoteRead,
            Expose::Granted => Access::Private,
        };
        let near = Locality::of(regions);
        let registered = self.pin(regions, &near, access)?;
        let nearest = registered.ports.iter().filter(|ranked| ranked.distance == 0);
        declare(&self.context, nearest.map(|ranked| &ranked.port));
        self.endpoint(registered, &near)
    }

    /// Keys work only in their own protection domain, and each registration has its own.
    fn register_slots(
        &self,
        slots: &Region,
        cache: &[Region],
    ) -> Result<Arc<dyn Endpoint>, TransportError> {
        let near = Locality::of(cache);
        self.endpoint(self.pin(std::slice::from_ref(slots), &near, Access::RemoteRead)?, &near)
    }

    async fn drain(&self) {
        self.drivers.ended().await;
    }
}
