//! A producer whose address or key has been tampered with.

use std::sync::Arc;

use kvferry_engine::testing::conformance::{Pair, Subject, contiguous};
use kvferry_engine::transport::{Caller, TransportError, async_trait};

/// The worker's address, and each region's address and key.
type Welcome = (Vec<u8>, Vec<Option<(u64, Vec<u8>)>>);

struct Forger<F>(Arc<dyn Caller>, F);

#[async_trait]
impl<F: Fn(&mut Vec<u8>, &mut Vec<u8>) + Send + Sync> Caller for Forger<F> {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let mut welcome: Welcome = postcard::from_bytes(&self.0.call(request).await?).unwrap();
        (self.1)(&mut welcome.0, &mut welcome.1[0].as_mut().unwrap().1);
        Ok(postcard::to_stdvec(&welcome).unwrap())
    }
}

async fn connect(
    pair: &Pair,
    forge: impl Fn(&mut Vec<u8>, &mut Vec<u8>) + Send + Sync + 'static,
) -> Result<(), TransportError> {
    let (_service, mut producer) = pair.producer.serve();
    producer.service = Arc::new(Forger(producer.service, forge));
    pair.consumer.endpoint.connect(producer).await.map(drop)
}

/// These take an address of version 1, which is UCX's default.
pub fn assert_refused_by_name(subject: &Subject) {
    type Forgery = fn(&mut Vec<u8>, &mut Vec<u8>);
    let forgeries: [(Forgery, &str); 7] = [
        (|address, _| address[0] |= 0xf, "address is refused: it is of an unknown version"),
        (|address, _| address.truncate(20), "address is refused: it is cut short"),
        (|address, _| address.push(0), "address is refused: it goes on after"),
        (|address, _| address[9] = 0xff, "address is refused: it has no device"),
        (|_, key| key.truncate(8), "key for region 0 is refused: it is cut short"),
        (|_, key| key[..8].fill(0xff), "key for region 0 is refused: it is cut short"),
        (|_, key| key[8] = 200, "key for region 0 is refused: it is for another kind"),
    ];
    subject.run(async {
        let pair = Pair::start(subject, &[8192]).await;
        assert_eq!(connect(&pair, |_, _| {}).await, Ok(()));
        for (forge, expected) in forgeries {
            let refusal = connect(&pair, forge).await.unwrap_err().to_string();
            assert!(refusal.contains(expected), "{refusal}");
        }
        pair.read_and_check(&contiguous(0, 0, 8192), "after the forgeries").await;
        pair.close().await;
    });
}
