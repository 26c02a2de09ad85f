//! UCP gets on host and CUDA memory, over RDMA or UCX's lanes within one machine.
//!
//! libucp is loaded when the transport starts, so a program that links this crate builds and runs
//! without it. `docs/transports/ucx.md` has the options and the limits.

mod endpoint;
mod gate;
mod inbox;
mod lane;
mod link;
mod local;
mod ports;
#[cfg(test)]
mod recorded;
mod settings;
mod step;
mod sys;
mod thread;
mod wheel;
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
use crate::gate::Gate;
use crate::lane::Lane;
use crate::local::Setup;
use crate::ports::PortRange;
use crate::settings::{Machine, PORT_RANGE};
use crate::sys::Library;
pub use crate::wire::fuzz;

const DEFAULT_LIBRARY: &str = "libucp.so.0";
/// A get over cuda_ipc costs about 5 µs of driver calls, in which 50 GB/s move this much.
const PACK_BELOW_BYTES: u64 = 256 << 10;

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
        Self { allow_emulation: false, library: DEFAULT_LIBRARY.into() }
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
        let (library, file) = load(library).map_err(TransportError::Unusable)?;
        let lanes = sys::Context::new(&library, &settings::always())?.lanes()?;
        if !allow_emulation && !lanes.iter().any(Lane::reads_peers) {
            let found = format!("UCX has only {} here", Lane::transports(&lanes).join(", "));
            return Err(lane::emulation_refused(&found));
        }
        let machine = Machine {
            version: library.version(),
            lanes: &lanes,
            interface: sys::interface_of(context.listen),
            ports: context.ports.spare(),
            is_set: &|key| std::env::var_os(format!("UCX_{key}")).is_some(),
        };
        // `trusted_fabric` vouches for RDMA, not for whichever network UCX's sockets would take.
        if context.encrypt && machine.uses_tcp(allow_emulation) {
            return Err(TransportError::unusable(
                "`encrypt` is set, and UCX's `tcp` lane would carry payload in the clear; leave \
                 it out of UCX_TLS, or unset both that and `allow_emulation`",
            ));
        }
        let settings = machine.settings(allow_emulation);
        let ports = machine.ports.filter(|_| settings.iter().any(|(key, _)| *key == PORT_RANGE));
        let ports = ports.map(|range| PortRange { host: context.listen, range });
        let gate = Gate::of(&library).filter(|_| Lane::has(&lanes, "cuda_ipc"));
        Ok(Arc::new(UcxTransport {
            setup: Arc::new(Setup { library, settings, allow_emulation, gate, ports }),
            file,
            lanes,
            workers: context.workers,
            running: watch::Sender::new(()),
        }))
    }
}

/// Unless another library was asked for, NIXL's stands in for one that is missing or too old.
fn load(file: PathBuf) -> Result<(Library, PathBuf), String> {
    let cause = match Library::load(&file) {
        Ok(library) => return Ok((library, file)),
        Err(cause) if file == Path::new(DEFAULT_LIBRARY) => cause,
        Err(cause) => return Err(cause),
    };
    let file = wheel::libucp().ok_or_else(|| format!("{cause}; `pip install nixl` brings one"))?;
    Ok((Library::load(&file)?, file))
}

/// Without one, UCX can do nothing that `shm` and `tcp` do not, and loading it changes the process.
fn has_gpu_or_rdma() -> bool {
    ["/dev/nvidiactl", "/dev/dxg", "/dev/infiniband"].iter().any(|path| Path::new(path).exists())
}

struct UcxTransport {
    setup: Arc<Setup>,
    /// The name or path by which libucp was loaded.
    file: PathBuf,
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
        // Not `device_links`, even with cuda_ipc: that would put UCX before `verbs` for every peer.
        capabilities.device_memory = Lane::has(&self.lanes, "cuda_copy");
        capabilities.pack_below_bytes = PACK_BELOW_BYTES;
        capabilities
    }

    fn describe(&self) -> String {
        let [major, minor, release] = self.setup.library.version();
        let (lanes, file) = (Lane::transports(&self.lanes).join(", "), self.file.display());
        format!("UCX {major}.{minor}.{release} with {lanes}, from {file}")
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
