//! The transport between GPUs of one node. The consumer maps the producer's cache once, and then
//! copies each byte once, on its own GPU. The producer does nothing.

mod connection;
mod endpoint;
mod export;
mod import;
mod probe;
mod protocol;
mod service;
mod tether;

use std::path::PathBuf;
use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Context, Endpoint, JobPool, OptionTable, Transport, TransportError,
    TransportFactory, async_trait, option_table,
};
use serde::{Deserialize, Serialize};

use self::endpoint::IpcEndpoint;
pub use self::protocol::fuzz;
use crate::driver::find_library;

/// Two reads can have all their launches in flight.
const THREADS: usize = 2 * connection::LAUNCHES_IN_FLIGHT;

/// Starts the transport named `cuda_ipc`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CudaIpc;

/// The `[transport.cuda_ipc]` table.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// A folder that producer and consumer share, where they meet on a Unix socket.
    socket_dir: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self { socket_dir: "/dev/shm".into() }
    }
}

impl TransportFactory for CudaIpc {
    fn name(&self) -> &str {
        "cuda_ipc"
    }

    fn default_options(&self) -> OptionTable {
        option_table(&Options::default())
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let Options { socket_dir } = context.parse_options()?;
        find_library()?;
        let jobs = Arc::new(JobPool::new(context.workers.clone(), "cuda-ipc", THREADS));
        Ok(Arc::new(IpcTransport { socket_dir, jobs, context }))
    }

    fn protects_payload(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct IpcTransport {
    socket_dir: PathBuf,
    jobs: Arc<JobPool>,
    context: Context,
}

impl IpcTransport {
    /// Runs `work` once, on a thread of its own.
    fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), TransportError> {
        let mut work = Some(work);
        let once = move || work.take().into_iter().for_each(|work| work());
        self.context.workers.spawn(name, once).map(drop).map_err(no_thread)
    }
}

fn no_thread(error: std::io::Error) -> TransportError {
    TransportError::Failed(format!("cannot start a thread: {error}"))
}

#[async_trait]
impl Transport for IpcTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.host_memory = false;
        capabilities.device_memory = true;
        capabilities.device_links = true;
        capabilities
    }

    fn describe(&self) -> String {
        format!("between GPUs of this node, whose processes share {}", self.socket_dir.display())
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(Arc::new(IpcEndpoint::new(self.clone(), regions)?))
    }

    async fn drain(&self) {
        self.jobs.drain().await;
    }
}
