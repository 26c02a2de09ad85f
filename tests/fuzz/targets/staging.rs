//! Both ends of a staged connection, each hearing the same series of messages from its peer.
#![no_main]

use std::sync::{Arc, LazyLock, Mutex};

use kvferry_engine::config::{ByteSize, StagingConfig};
use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{Side, Subject, contiguous};
use kvferry_engine::transport::{Caller, GrantId, Read, TransportError, async_trait};
use kvferry_mock::Mock;
use tokio::runtime::{Builder, Runtime};

const REGION_BYTES: u64 = 1 << 14;

/// The mock pins memory, so an elastic cache is staged.
static SIDE: LazyLock<(Side, GrantId, Runtime)> = LazyLock::new(|| {
    let mut config = StagingConfig::default();
    (config.slots, config.slot_size) = (64, ByteSize(4096));
    let regions = (0..6).map(|_| Region::allocate(REGION_BYTES).unwrap().elastic()).collect();
    let side = Side::over(&Subject::new(config.wrap(Mock::new().pinning_memory())), regions);
    let grant = side.grant_all();
    (side, grant, Builder::new_current_thread().enable_time().build().unwrap())
});

/// A producer that answers with the messages, but lets the transport beneath connect.
struct Scripted {
    answers: Mutex<std::vec::IntoIter<Vec<u8>>>,
    honest: Arc<dyn Caller>,
}

#[async_trait]
impl Caller for Scripted {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        if request == [1, 0] {
            return self.honest.call(request).await;
        }
        self.answers.lock().unwrap().next().ok_or(TransportError::failed("it says no more"))
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let messages: Vec<_> = bytes.split(|byte| *byte == b'|').map(Vec::from).collect();
    let (side, grant, runtime) = &*SIDE;
    runtime.block_on(async {
        let (service, mut producer) = side.serve();
        for message in &messages {
            let _ = service.answer(message.clone()).await;
        }
        let (answers, honest) = (Mutex::new(messages.into_iter()), producer.service);
        producer.service = Arc::new(Scripted { answers, honest });
        if let Ok(connection) = side.endpoint.connect(producer).await {
            let (read, mut fence) = Read::new(*grant, contiguous(0, 0, 5000));
            let _ = connection.read(read).await;
            fence.wait().await;
        }
    });
});
