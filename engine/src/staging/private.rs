//! Keeps a cache from peers that can read whatever a transport has registered for them.
//!
//! The usual slots would not do, since they are shared and keep their last chunk. So each consumer
//! gets slots of its own, which start empty and are filled only under its grants.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::Staged;
use super::host_packer::Slots;
use super::protocol::may_stage;
use super::stage::Stage;
use crate::memory::Region;
use crate::transport::{
    Connection, Endpoint, Features, Grants, Producer, Service, TransportError, async_trait,
};

/// Connections that have slots at once. With slots of the default size, they pin 2 GiB.
const MOST_CONSUMERS: usize = 256;

pub(super) struct PrivateEndpoint {
    /// The transport over the cache, which only reads.
    reader: Arc<dyn Endpoint>,
    staged: Staged,
    cache: Vec<Region>,
    seats: Arc<Semaphore>,
}

impl PrivateEndpoint {
    pub fn new(staged: Staged, reader: Arc<dyn Endpoint>, cache: &[Region]) -> Self {
        let seats = Arc::new(Semaphore::new(MOST_CONSUMERS));
        Self { reader, staged, cache: cache.to_vec(), seats }
    }
}

#[async_trait]
impl Endpoint for PrivateEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        let is_expected = may_stage(self.cache.iter().map(Region::info));
        if !is_expected && !grants.features().contains(Features::HOST_PACKING) {
            return Err(TransportError::unusable(
                "the producer exposes only granted bytes, and this consumer's release cannot read \
                 a host cache in that way; upgrade the consumer, or use `tcp`",
            ));
        }
        let seat = Arc::new(self.seats.clone().try_acquire_owned().map_err(|_| {
            TransportError::Failed(format!(
                "the producer exposes only granted bytes, and already has slots for \
                 {MOST_CONSUMERS} consumers"
            ))
        })?);
        let (staged, cache) = (self.staged.clone(), self.cache.clone());
        let slots = Slots::new(staged.copier.clone(), move || {
            let mut stage = Stage::for_one_consumer(&cache, &staged.options, &staged.copier)?;
            // The transport may keep the memory for longer than the service lasts.
            stage.memory = stage.memory.guarded(seat.clone());
            let inner = staged.inner.register_slots(&stage.memory, &cache)?;
            Ok(staged.over_stage(inner, stage))
        });
        Ok(slots.serve(grants))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        self.reader.connect(producer).await
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;
    use crate::config::{ByteSize, StagingConfig};
    use crate::staging::protocol::{Request, encode};
    use crate::staging::staged;
    use crate::transport::{Capabilities, Grant, GrantId, Transport, Workers};

    /// Keeps all the slots that it is given, and serves nothing else.
    #[derive(Default)]
    struct Keeper(Mutex<Vec<Region>>);

    struct Registration {
        is_of_slots: bool,
    }

    #[async_trait]
    impl Transport for Keeper {
        fn capabilities(&self) -> Capabilities {
            Capabilities { needs_private_slots: true, ..Capabilities::default() }
        }

        fn describe(&self) -> String {
            String::new()
        }

        fn register(&self, _: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
            Ok(Arc::new(Registration { is_of_slots: false }))
        }

        fn register_slots(
            &self,
            slots: &Region,
            _: &[Region],
        ) -> Result<Arc<dyn Endpoint>, TransportError> {
            self.0.lock().push(slots.clone());
            Ok(Arc::new(Registration { is_of_slots: true }))
        }

        async fn drain(&self) {}
    }

    #[async_trait]
    impl Endpoint for Registration {
        fn serve(&self, _: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
            assert!(self.is_of_slots, "the cache is served");
            Ok(Arc::new(Self { is_of_slots: true }))
        }

        async fn connect(&self, _: Producer) -> Result<Arc<dyn Connection>, TransportError> {
            Err(TransportError::failed("it only serves"))
        }
    }

    #[async_trait]
    impl Service for Registration {
        async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
            Ok(request)
        }
    }

    struct Consumer(Features);

    impl Grants for Consumer {
        fn get(&self, _: GrantId) -> Option<Arc<dyn Grant>> {
            None
        }

        fn board(&self) -> Option<&crate::transport::Board> {
            None
        }

        fn features(&self) -> Features {
            self.0
        }
    }

    fn register(cache: Region) -> (Arc<Keeper>, Arc<dyn Endpoint>) {
        let options = StagingConfig { slot_size: ByteSize(4096), ..StagingConfig::default() };
        let keeper = Arc::new(Keeper::default());
        let transport = staged(keeper.clone(), Workers::default(), options, |_| true);
        (keeper, transport.register(&[cache]).unwrap())
    }

    #[test]
    fn a_consumer_that_would_not_look_for_slots_is_refused() {
        let cache = Region::allocate(4096).unwrap();
        let serve = |cache| register(cache).1.serve(Arc::new(Consumer(Features::default())));
        let refusal = serve(cache.clone()).err().unwrap().to_string();
        assert!(refusal.contains("upgrade the consumer"), "{refusal}");
        assert!(serve(cache.elastic()).is_ok());
    }

    #[test]
    fn a_seat_is_taken_until_the_transport_has_let_go_of_its_slots() {
        let (keeper, endpoint) = register(Region::allocate(4096).unwrap());
        let serve = || endpoint.serve(Arc::new(Consumer(Features::ALL)));
        let mut services = Vec::from_iter((0..MOST_CONSUMERS).map(|_| serve().unwrap()));
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for service in services.drain(..2) {
            runtime.block_on(service.answer(encode(&Request::Describe).unwrap())).unwrap();
        }
        let refusal = serve().err().unwrap().to_string();
        assert!(refusal.contains("slots for 256 consumers"), "{refusal}");

        let slots = std::mem::take(&mut *keeper.0.lock());
        assert_eq!(Region::lens(&slots), [4 * 4096; 2]);
        assert_ne!(slots[0].address(), slots[1].address());
        drop(slots);
        assert!(serve().is_ok());
    }
}
