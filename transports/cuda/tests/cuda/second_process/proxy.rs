//! The child's `cuda_ipc`, as a transport of this process that can be read from.

use std::sync::Arc;
use std::time::Duration;

use kvferry_cuda::CudaIpc;
use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::Subject;
use kvferry_engine::transport::{
    Capabilities, Connection, Context, Endpoint, Grants, Producer, Service, Transport,
    TransportError, TransportFactory, async_trait,
};

use super::{Kind, Order, SecondProcess};

impl SecondProcess {
    pub fn subject(self: &Arc<Self>, kind: Kind) -> Subject {
        let process = self.clone();
        Subject::new(Proxy(self.clone())).allocator(move |bytes| process.allocate(kind, bytes))
    }
}

#[derive(Clone)]
struct Proxy(Arc<SecondProcess>);

impl TransportFactory for Proxy {
    fn name(&self) -> &str {
        "cuda_ipc"
    }

    fn start(&self, _: Context) -> Result<Arc<dyn Transport>, TransportError> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Transport for Proxy {
    fn capabilities(&self) -> Capabilities {
        CudaIpc.start(Context::default()).unwrap().capabilities()
    }

    fn describe(&self) -> String {
        "in a second process".into()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        let range = |it: &Region| (self.0.address_in_child(it.address()).unwrap(), it.info().len);
        let endpoint = self.0.ask(&Order::Register(regions.iter().map(range).collect()))?;
        let (process, regions) = (self.0.clone(), regions.into());
        Ok(Arc::new(Remote(Arc::new(Registration { process, endpoint, regions }))))
    }

    async fn drain(&self) {}
}

struct Registration {
    process: Arc<SecondProcess>,
    endpoint: usize,
    regions: Vec<Region>,
}

impl Drop for Registration {
    /// The regions are kept here for as long as the transport keeps them there.
    fn drop(&mut self) {
        let (process, endpoint) = (self.process.clone(), self.endpoint);
        let regions = std::mem::take(&mut self.regions);
        std::thread::spawn(move || {
            while process.ask(&Order::Deregister { endpoint }) == Ok(false) {
                std::thread::sleep(Duration::from_millis(2));
            }
            drop(regions);
        });
    }
}

struct Remote(Arc<Registration>);

#[async_trait]
impl Endpoint for Remote {
    fn serve(&self, _: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        Ok(Arc::new(Self(self.0.clone())))
    }

    async fn connect(&self, _: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        unreachable!("the second process only produces")
    }
}

#[async_trait]
impl Service for Remote {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        self.0.process.ask(&Order::Answer { endpoint: self.0.endpoint, request })?
    }
}
