//! A wrapper that holds reads of any transport between their grant and their first byte.
#![deny(clippy::missing_trait_methods)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::eventually;
use crate::memory::Region;
use crate::transport::{
    Capabilities, Connection, Context, Endpoint, Grants, OptionTable, Producer, Read, Service,
    Transport, TransportError, TransportFactory, async_trait,
};

#[derive(Default)]
pub(super) struct Pause {
    is_on: AtomicBool,
    was_reached: AtomicBool,
}

impl Pause {
    pub fn around(inner: Arc<dyn TransportFactory>) -> (Arc<Self>, Paused<dyn TransportFactory>) {
        let pause = Arc::<Self>::default();
        (pause.clone(), Paused { inner, pause })
    }

    /// Calls `start`, and returns when the read that it causes is being held.
    pub async fn hold(&self, start: impl FnOnce()) {
        self.was_reached.store(false, Ordering::SeqCst);
        self.is_on.store(true, Ordering::SeqCst);
        start();
        eventually("a read starts", || self.was_reached.load(Ordering::SeqCst)).await;
    }

    pub fn resume(&self) {
        self.is_on.store(false, Ordering::SeqCst);
    }
}

pub(super) struct Paused<T: ?Sized> {
    inner: Arc<T>,
    pause: Arc<Pause>,
}

impl<T: ?Sized> Paused<T> {
    fn wrap<U: ?Sized>(&self, inner: Arc<U>) -> Arc<Paused<U>> {
        Arc::new(Paused { inner, pause: self.pause.clone() })
    }
}

impl TransportFactory for Paused<dyn TransportFactory> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        Ok(self.wrap(self.inner.start(context)?))
    }

    fn default_options(&self) -> OptionTable {
        self.inner.default_options()
    }

    fn pins_memory(&self) -> bool {
        self.inner.pins_memory()
    }

    fn protects_payload(&self) -> bool {
        self.inner.protects_payload()
    }
}

#[async_trait]
impl Transport for Paused<dyn Transport> {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(self.wrap(self.inner.register(regions)?))
    }

    fn register_slots(
        &self,
        slots: &Region,
        cache: &[Region],
    ) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(self.wrap(self.inner.register_slots(slots, cache)?))
    }

    async fn drain(&self) {
        self.inner.drain().await;
    }
}

#[async_trait]
impl Endpoint for Paused<dyn Endpoint> {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        self.inner.serve(grants)
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        Ok(self.wrap(self.inner.connect(producer).await?))
    }
}

#[async_trait]
impl Connection for Paused<dyn Connection> {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        self.pause.was_reached.store(true, Ordering::SeqCst);
        eventually("the read is resumed", || !self.pause.is_on.load(Ordering::SeqCst)).await;
        self.inner.read(read).await
    }

    fn path(&self) -> Option<String> {
        self.inner.path()
    }
}
