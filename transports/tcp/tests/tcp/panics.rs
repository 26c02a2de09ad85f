//! A panic on a thread that an engine supervises.

use std::sync::{Arc, OnceLock};

use kvferry_engine::testing::conformance::{Pair, Subject, contiguous};
use kvferry_engine::transport::{
    Caller, Context, Grant, GrantId, Grants, Read, Service, Transport, TransportError,
    TransportFactory, TransportRegistry, Workers, async_trait,
};
use kvferry_engine::{Engine, EngineConfig};
use kvferry_tcp::Tcp;

/// Starts every transport with the threads of the engine that started the first.
#[derive(Clone, Default)]
struct Supervised(Arc<OnceLock<Workers>>);

impl TransportFactory for Supervised {
    fn name(&self) -> &str {
        "tcp"
    }

    fn start(&self, mut context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        context.workers = self.0.get_or_init(|| context.workers.clone()).clone();
        Tcp.start(context)
    }
}

struct Panicking;

impl Grants for Panicking {
    fn get(&self, _: GrantId) -> Option<Arc<dyn Grant>> {
        panic!("as the test intends")
    }
}

struct Direct(Arc<dyn Service>);

#[async_trait]
impl Caller for Direct {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        self.0.answer(request).await
    }
}

#[test]
fn a_panic_closes_its_own_stream_and_the_thread_serves_the_others_on() {
    let factory = Supervised::default();
    let transports = TransportRegistry::default().with(factory.clone());
    let _engine = Engine::builder(EngineConfig::default()).transports(transports).start().unwrap();
    let subject = Subject::new(factory).options(serde_json::json!({ "threads": 1 }));
    subject.run(async {
        let pair = Pair::start(&subject, &[4096]).await;
        let (_, mut producer) = pair.producer.serve();
        let service = pair.producer.endpoint.serve(Arc::new(Panicking)).unwrap();
        producer.service = Arc::new(Direct(service.clone()));
        let connection = pair.consumer.endpoint.connect(producer).await.unwrap();

        let (read, _fence) = Read::new(GrantId(1), contiguous(0, 0, 8));
        assert!(matches!(connection.read(read).await, Err(TransportError::Failed(_))));
        pair.read_and_check(&contiguous(0, 0, 4096), "on a connection from before the panic").await;
        drop((connection, service));
        pair.close().await;
    });
}
