//! kvferry's TCP transport. It works between any two hosts, and serves only bytes of a live hold.
//!
//! A connection is a few persistent streams, opened with single-use tokens that came over the
//! control link. The consumer cuts a read into chunks and pipelines their requests; the producer
//! answers each with its payload, straight from the blocks, and a status. A fixed set of threads
//! drives all streams of all peers, without blocking. If either end demands it, a stream carries
//! the same bytes in encrypted records.

mod cipher;
mod connection;
mod fuzz;
mod greeting;
mod job;
mod listener;
mod options;
mod payload;
mod pool;
mod receiver;
#[cfg(test)]
mod recorded;
mod records;
mod sender;
mod service;
mod share;
mod socket;
mod vectored;
mod wire;

use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Connection, Context, Endpoint, Grants, OptionTable, Producer, Service, Transport,
    TransportError, TransportFactory, async_trait, option_table,
};

use crate::cipher::Cipher;
use crate::connection::TcpConnection;
pub use crate::fuzz::fuzz;
use crate::listener::Listener;
use crate::options::Options;
use crate::payload::Memory;
use crate::pool::Pool;
use crate::service::TcpService;

/// Starts the transport named `tcp`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl TransportFactory for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn default_options(&self) -> OptionTable {
        option_table(&Options::default())
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let options = context.parse_options::<Options>()?.checked()?;
        let ports = options.ports_within(&context.ports)?;
        let listener = Listener::new(context.listen, ports, options.clone());
        let Context { stall_timeout, encrypt, .. } = context;
        let pool = Pool::new(context.workers, options.threads);
        Ok(Arc::new(TcpTransport(Arc::new(Shared {
            options,
            listener,
            pool,
            stall_timeout,
            encrypt,
        }))))
    }

    fn pins_memory(&self) -> bool {
        false
    }

    fn protects_payload(&self) -> bool {
        true
    }
}

/// What all connections of one engine share.
struct Shared {
    options: Options,
    listener: Listener,
    pool: Pool,
    stall_timeout: std::time::Duration,
    /// Whether this end demands encryption. Without, it still encrypts for a peer that does.
    encrypt: bool,
}

struct TcpTransport(Arc<Shared>);

#[async_trait]
impl Transport for TcpTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.pins_memory = false;
        capabilities.serves_under_grant = true;
        capabilities
    }

    fn describe(&self) -> String {
        let Shared { options, encrypt, .. } = &*self.0;
        let (streams, threads) = (options.streams(), options.threads);
        let cipher = encrypt.then(|| format!(", encrypted ({})", Cipher::fastest_here().name()));
        let cipher = cipher.unwrap_or_default();
        format!("kernel TCP, {streams} streams a peer on {threads} threads{cipher}")
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(Arc::new(TcpEndpoint { shared: self.0.clone(), memory: Memory::new(regions)? }))
    }

    async fn drain(&self) {
        self.0.listener.close().await;
        self.0.pool.stop().await;
    }
}

struct TcpEndpoint {
    shared: Arc<Shared>,
    memory: Arc<Memory>,
}

#[async_trait]
impl Endpoint for TcpEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        Ok(TcpService::new(self.shared.clone(), self.memory.clone(), grants))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        Ok(Arc::new(TcpConnection::open(&self.shared, self.memory.clone(), producer).await?))
    }
}
