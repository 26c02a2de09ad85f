//! The mock's side of the transport interface.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Connection, Endpoint, Grants, Producer, Read, Service, Transport, TransportError,
    Workers, async_trait,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::Mock;
use crate::reader::{POLL, Reader};

/// The services of this process, by a random key that another process will not have.
static SERVICES: Mutex<BTreeMap<[u8; 8], Weak<MockService>>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub(crate) struct MockTransport {
    pub mock: Mock,
    pub workers: Workers,
}

#[async_trait]
impl Transport for MockTransport {
    fn capabilities(&self) -> Capabilities {
        self.mock.capabilities
    }

    fn describe(&self) -> String {
        "scripted copies within one process, for tests".into()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        self.mock.state.lock().register_error.clone().map_or(Ok(()), Err)?;
        Ok(Arc::new(MockEndpoint { transport: self.clone(), regions: regions.into() }))
    }

    /// Each thread ends with its read.
    async fn drain(&self) {}
}

#[derive(Clone)]
struct MockEndpoint {
    transport: MockTransport,
    regions: Vec<Region>,
}

#[async_trait]
impl Endpoint for MockEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        let mock = self.transport.mock.clone();
        mock.state.lock().serve_error.clone().map_or(Ok(()), Err)?;
        mock.state.lock().open_services += 1;
        let key = RandomState::new().hash_one(()).to_le_bytes();
        let service = Arc::new(MockService { mock, key, regions: self.regions.clone(), grants });
        SERVICES.lock().insert(key, Arc::downgrade(&service));
        Ok(service)
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let state = &self.transport.mock.state;
        let gate = state.lock().connect_gate.clone();
        if let Some(gate) = gate {
            gate.arrive();
            while !gate.is_open() {
                tokio::time::sleep(POLL).await;
            }
        }
        state.lock().connect_error.clone().map_or(Ok(()), Err)?;

        let key = producer.service.call(Vec::new()).await?;
        let source = SERVICES.lock().get(&key[..].try_into().unwrap_or([0; 8])).cloned();
        let source = source.ok_or_else(|| {
            TransportError::Unusable("the mock reaches only engines of its own process".into())
        })?;
        let mut state = state.lock();
        state.connects += 1;
        state.open_connections += 1;
        Ok(Arc::new(MockConnection { endpoint: self.clone(), source }))
    }
}

pub(crate) struct MockService {
    mock: Mock,
    key: [u8; 8],
    pub regions: Vec<Region>,
    pub grants: Arc<dyn Grants>,
}

#[async_trait]
impl Service for MockService {
    async fn answer(&self, _request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        Ok(self.key.into())
    }
}

impl Drop for MockService {
    fn drop(&mut self) {
        SERVICES.lock().remove(&self.key);
        self.mock.state.lock().open_services -= 1;
    }
}

struct MockConnection {
    endpoint: MockEndpoint,
    source: Weak<MockService>,
}

#[async_trait]
impl Connection for MockConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let MockEndpoint { transport, regions } = self.endpoint.clone();
        let (done, result) = oneshot::channel();
        // Taken, so that a thread restarted after its panic finds nothing left to do.
        let mut work =
            Some((Reader::new(transport.mock, self.source.clone(), regions, read), done));
        let body = move || {
            if let Some((reader, done)) = work.take() {
                let _ = done.send(reader.run());
            }
        };
        transport.workers.spawn("mock", body).map_err(TransportError::failed)?;
        result.await.unwrap_or_else(|_| Err(TransportError::failed("the mock's thread panicked")))
    }
}

impl Drop for MockConnection {
    fn drop(&mut self) {
        self.endpoint.transport.mock.state.lock().open_connections -= 1;
    }
}
