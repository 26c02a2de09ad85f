//! UCP gets on host and CUDA memory, so that GPUs of one machine copy with `cuda_ipc`.
//!
//! libucp is loaded when the transport starts, so a program that links this crate builds and runs
//! without it. `docs/transports/ucx.md` has the options and the limits.

mod endpoint;
mod inbox;
mod lane;
mod link;
mod local;
#[cfg(test)]
mod recorded;
mod settings;
mod step;
mod sys;
mod thread;
mod wire;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Context, Endpoint, OptionTable, Transport, TransportError, TransportFactory,
    Workers, async_trait, option_table,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::endpoint::UcxEndpoint;
use crate::lane::Lane;
use crate::local::Setup;
use crate::settings::Machine;
use crate::sys::Library;

/// Starts the transport named `ucx`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ucx;

/// The `[transport.ucx]` table. Everything else is set with UCX's own `UCX_*` variables.
#[derive(Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    allow_emulation: bool,
    library: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self { allow_emulation: false, library: "libucp.so.0".into() }
    }
}

impl TransportFactory for Ucx {
    fn name(&self) -> &str {
        "ucx"
    }

    fn default_options(&self) -> OptionTable {
        option_table(&Options::default())
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let Options { allow_emulation, library } = context.parse_options()?;
        if !context.named && !has_gpu_or_rdma() {
            return Err(TransportError::Unusable(
                "this machine has neither a GPU nor an RDMA card, so UCX is loaded only if \
                 `transports` names it"
                    .into(),
            ));
        }
        let library = Library::load(&library).map_err(TransportError::Unusable)?;
        let lanes = sys::Context::new(&library, &settings::always())?.lanes()?;
        if !allow_emulation && !lanes.iter().any(Lane::reads_peers) {
            let found = format!("UCX has only {} here", Lane::transports(&lanes).join(", "));
            return Err(lane::emulation_refused(&found));
        }
        let machine = Machine {
            version: library.version(),
            lanes: &lanes,
            interface: sys::interface_of(context.listen),
            is_set: &|key| std::env::var_os(format!("UCX_{key}")).is_some(),
        };
        let settings = machine.settings(allow_emulation);
        Ok(Arc::new(UcxTransport {
            setup: Arc::new(Setup { library, settings, allow_emulation }),
            lanes,
            workers: context.workers,
            running: watch::Sender::new(()),
        }))
    }
}

/// Without one, UCX can do nothing that `shm` and `tcp` do not, and loading it changes the process.
fn has_gpu_or_rdma() -> bool {
    ["/dev/nvidiactl", "/dev/dxg", "/dev/infiniband"].iter().any(|path| Path::new(path).exists())
}

struct UcxTransport {
    setup: Arc<Setup>,
    /// What UCX found, under the user's own settings.
    lanes: Vec<Lane>,
    workers: Workers,
    /// Each thread holds a receiver.
    running: watch::Sender<()>,
}

#[async_trait]
impl Transport for UcxTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        let has = |transport| self.lanes.iter().any(|lane| lane.transport == transport);
        capabilities.device_memory = has("cuda_copy");
        capabilities.device_links = has("cuda_copy") && has("cuda_ipc");
        capabilities
    }

    fn describe(&self) -> String {
        let [major, minor, release] = self.setup.library.version();
        format!("UCX {major}.{minor}.{release} with {}", Lane::transports(&self.lanes).join(", "))
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        let unusable = |reason: &str| Err(TransportError::Unusable(reason.into()));
        if regions.iter().any(|region| region.info().elastic) {
            return unusable("UCX pins memory, so it cannot take an elastic region");
        }
        if regions.iter().any(|each| each.device().is_some()) && !self.capabilities().device_memory
        {
            return unusable(
                "UCX has no cuda_copy: it lacks CUDA support, or UCX_TLS leaves it out",
            );
        }
        let running = self.running.subscribe();
        let inbox = thread::start(&self.workers, self.setup.clone(), regions.to_vec(), running)?;
        Ok(Arc::new(UcxEndpoint::new(inbox)))
    }

    async fn drain(&self) {
        self.running.closed().await;
    }
}
