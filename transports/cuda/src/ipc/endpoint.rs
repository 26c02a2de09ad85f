//! A registered cache, and how it comes to read a producer's.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use kvferry_engine::memory::{DeviceMemory, Place, Region};
use kvferry_engine::transport::{
    Connection, Endpoint, Grants, Producer, Service, TransportError, async_trait,
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::connection::IpcConnection;
use super::export::Exported;
use super::import::{cut, import};
use super::probe::{PROBE_BYTES, Probe};
use super::protocol::{
    Exports, Request, Span, VERSION, Whereabouts, ask, differ, malformed, random,
};
use super::service::{IpcService, MOST_IMPORTERS};
use super::tether::{Listener, Tether};
use super::{IpcTransport, no_thread};
use crate::driver::Gpu;
use crate::{CudaError, Device};

/// A process cannot open its own legacy handles, and has no need to.
static IN_THIS_PROCESS: Mutex<BTreeMap<u128, Weak<Exported>>> = Mutex::new(BTreeMap::new());

/// Every consumer gets the same service.
pub(super) struct IpcEndpoint(IpcService);

impl IpcEndpoint {
    pub fn new(transport: IpcTransport, regions: &[Region]) -> Result<Self, TransportError> {
        let device = (regions.first().and_then(Device::of))
            .filter(|device| regions.iter().all(|region| device.holds(region)))
            .ok_or_else(|| TransportError::not_applicable("the cache is not on one CUDA device"))?;
        let driver = device.context.gpu.driver;
        driver.require_sharing().map_err(TransportError::not_applicable)?;
        // The engine has reported an error already, and copies work without the kernel.
        let _ = device.prepare();
        // The engine stages either way, but counts only a failure as a fallback.
        let exported = Arc::new(Exported::new(device, regions).map_err(|error| match error {
            TransportError::NotApplicable(no_handle) => TransportError::Unusable(no_handle),
            error => TransportError::failed(error),
        })?);
        transport.jobs.start().map_err(no_thread)?;
        let endpoint = u128::from_le_bytes(random()?);
        IN_THIS_PROCESS.lock().insert(endpoint, Arc::downgrade(&exported));
        let importers = Arc::new(Semaphore::new(MOST_IMPORTERS));
        Ok(Self(IpcService { transport, endpoint, exported, importers }))
    }

    /// The producer's regions in this process, and how they got here.
    async fn reach(
        &self,
        producer: &Producer,
    ) -> Result<(Vec<Region>, &'static str), TransportError> {
        if producer.regions.iter().any(|region| region.place != Place::Device) {
            return Err(TransportError::not_applicable("the producer's cache is not on a GPU"));
        }
        let (here, service) = (Whereabouts::of(self.0.endpoint), &*producer.service);
        let there: Whereabouts = ask(service, Request::Locate { newest_version: VERSION }).await?;
        if there.version != VERSION {
            return Err(malformed(format!("the producer speaks version {}", there.version)));
        }
        if differ(&here.boot_id, &there.boot_id) {
            return Err(TransportError::not_applicable("the producer is on another node"));
        }
        if let Some(local) = IN_THIS_PROCESS.lock().get(&there.endpoint).and_then(Weak::upgrade) {
            return Ok((local.regions.clone(), "one process"));
        }

        let IpcService { transport, exported, .. } = &self.0;
        let listener = Listener::bind(&transport.socket_dir)?;
        let exports: Exports = ask(service, Request::Export(listener.invitation)).await?;
        let is_virtual = exports.spans.iter().any(|span| matches!(span, Span::Virtual(_)));
        let apart = !is_virtual && differ(&here.pid_namespace, &there.pid_namespace);
        let lens: Vec<_> = producer.regions.iter().map(|it| it.len).chain([PROBE_BYTES]).collect();
        // Not the cache, whose deregistration would then wait for a producer that has frozen.
        let (device, probe) = (exported.device.clone(), exported.probe.clone());
        let patience = transport.context.stall_timeout;
        let (done, mapped) = oneshot::channel();
        transport.spawn("cuda-import", move || {
            let tether = listener.accept(patience).map_err(cut);
            let _ =
                done.send(tether.and_then(|it| map(&device, &probe, &exports, &lens, it, apart)));
        })?;
        let regions = mapped.await.map_err(|_| TransportError::failed("its import panicked"))??;
        Ok((regions, if is_virtual { "virtual memory" } else { "legacy handles" }))
    }
}

/// Imports the producer's regions and proves the mapping, or says what is likely to be in the way.
fn map(
    device: &Arc<Device>,
    own_probe: &Probe,
    exports: &Exports,
    lens: &[u64],
    tether: Tether,
    in_another_pid_namespace: bool,
) -> Result<Vec<Region>, TransportError> {
    let gpu = device.context.gpu;
    let peer = find_gpu(gpu, exports.gpu)?;
    if let Some(peer) = peer.filter(|peer| peer.handle != gpu.handle)
        && !gpu.reaches(peer)?
    {
        return Err(TransportError::Unusable(format!(
            "the GPU at {} has no peer access to the producer's at {}; see `nvidia-smi topo -p2p r`",
            gpu.pci_address()?,
            peer.pci_address()?
        )));
    }
    let likely_cause = if in_another_pid_namespace {
        "; the producer is in another pid namespace, so let the containers share one (Docker's \
         `--pid`, Kubernetes' `shareProcessNamespace` or `hostPID`)"
    } else if peer.is_none() {
        "; this process does not see the producer's GPU, so give its container that GPU too"
    } else {
        ""
    };
    let mut regions = import(device, exports, lens, tether).map_err(|error| {
        TransportError::Unusable(format!("the cache cannot be mapped: {error}{likely_cause}"))
    })?;
    let probe = regions.pop().expect("the last length is the probe's");
    own_probe.check(&probe, &exports.probe, &regions).map_err(TransportError::Unusable)?;
    Ok(regions)
}

/// A GPU that is hidden from this process may still be mapped.
fn find_gpu(own: Gpu, uuid: [u8; 16]) -> Result<Option<Gpu>, CudaError> {
    for ordinal in 0..own.driver.device_count()? {
        let gpu = own.driver.gpu(ordinal)?;
        if gpu.uuid()? == uuid {
            return Ok(Some(gpu));
        }
    }
    Ok(None)
}

#[async_trait]
impl Endpoint for IpcEndpoint {
    fn serve(&self, _: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        Ok(Arc::new(self.0.clone()))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let (source, path) = self.reach(&producer).await?;
        let (target, jobs) = (self.0.exported.regions.clone(), self.0.transport.jobs.clone());
        Ok(Arc::new(IpcConnection::new(source, target, jobs, path)))
    }
}

impl Drop for IpcEndpoint {
    fn drop(&mut self) {
        IN_THIS_PROCESS.lock().remove(&self.0.endpoint);
    }
}
