//! kvferry's transport between processes of one host. The consumer copies each byte once, straight
//! out of the producer's memory, and the producer does nothing but pack the smallest pieces.
//!
//! Any host memory is read with `process_vm_readv`. Memory from
//! [`Region::allocate_shared`] is mapped instead, and copied with no system call.

mod connection;
mod fuzz;
mod local;
mod mapped;
mod peer;
mod permission;
mod pool;
#[cfg(test)]
mod recorded;
mod remote;
mod service;

use std::num::NonZero;
use std::sync::Arc;

use kvferry_engine::config::ByteSize;
use kvferry_engine::memory::{Place, Region};
use kvferry_engine::transport::{
    Capabilities, Connection, Context, Endpoint, Grants, OptionTable, Producer, Service, Transport,
    TransportError, TransportFactory, async_trait, option_table,
};
use serde::{Deserialize, Serialize};

use crate::connection::ShmConnection;
pub use crate::fuzz::fuzz;
use crate::peer::Peer;
use crate::pool::Pool;
use crate::service::ShmService;

/// Enough by default to fill a memory channel or two, while every rank of a host has as many.
const DEFAULT_THREADS: usize = 8;
const MAX_THREADS: usize = 256;

/// Starts the transport named `shm`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

/// The `[transport.shm]` table.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// Threads that copy from all peers.
    threads: usize,
    /// Lets any process of the same user trace this one, where Yama would allow only its ancestors.
    allow_ptrace: bool,
    /// The producer packs stretches that are shorter than this, as the kernel would pin each.
    pack_below: ByteSize,
}

impl Default for Options {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            threads: cores.min(DEFAULT_THREADS),
            allow_ptrace: false,
            pack_below: ByteSize(4 << 10),
        }
    }
}

impl TransportFactory for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn default_options(&self) -> OptionTable {
        option_table(&Options::default())
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let options @ Options { threads, .. } = context.parse_options()?;
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(TransportError::Config(format!(
                "`threads` is {threads}; it must lie between 1 and {MAX_THREADS}"
            )));
        }
        permission::probe()?;
        let pool = Arc::new(Pool::new(context.workers.clone(), threads));
        Ok(Arc::new(ShmTransport { options, pool, context }))
    }

    fn pins_memory(&self) -> bool {
        false
    }

    fn protects_payload(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct ShmTransport {
    options: Options,
    pool: Arc<Pool>,
    context: Context,
}

#[async_trait]
impl Transport for ShmTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.pins_memory = false;
        capabilities.pack_host_below_bytes = self.options.pack_below.0;
        capabilities
    }

    fn describe(&self) -> String {
        let Options { threads, allow_ptrace, .. } = self.options;
        let caveat = permission::caveat(allow_ptrace).map(|text| format!("; {text}"));
        format!("process_vm_readv on {threads} threads{}", caveat.unwrap_or_default())
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        if regions.iter().any(|region| region.info().place != Place::Host) {
            return Err(TransportError::unusable("process_vm_readv reaches only host memory"));
        }
        Ok(Arc::new(ShmEndpoint { transport: self.clone(), regions: regions.into() }))
    }

    async fn drain(&self) {
        self.pool.stop().await;
    }
}

struct ShmEndpoint {
    transport: ShmTransport,
    regions: Arc<[Region]>,
}

#[async_trait]
impl Endpoint for ShmEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        if self.transport.options.allow_ptrace {
            permission::allow_ptrace()?;
        }
        Ok(Arc::new(ShmService::new(self.regions.clone(), grants)))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let peer = Peer::meet(&producer, self.regions.clone(), &self.transport.context).await?;
        Ok(Arc::new(
            ShmConnection::open(peer, self.transport.pool.clone())
                .map_err(TransportError::failed)?,
        ))
    }
}
