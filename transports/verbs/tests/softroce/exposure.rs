//! What a consumer that ignores its grants can read, with each value of `expose`.

use std::net::Ipv6Addr;
use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{Side, Subject, contiguous};
use kvferry_engine::transfer::Transfer;
use kvferry_engine::transport::{
    Caller, Features, GrantId, Producer, Read, Service, TransportError, async_trait,
};
use kvferry_verbs::Verbs;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use crate::{SLOT_BYTES, join, staged, subject, subject_of};

const CACHE_BYTES: u64 = 2 * SLOT_BYTES;
/// Half of the four that `staged` has.
const SLOTS_BYTES: u64 = 2 * SLOT_BYTES;
const GRANTED_BYTES: u64 = 1000;

/// A region's address and key.
type Keyed = (u64, u32);
/// The version, the producer's port and queue pairs, and its regions.
type Welcome = (u8, (bool, u16, Ipv6Addr, bool, u32, u8, Vec<u32>), Vec<Keyed>);

/// Staging's requests.
#[derive(Serialize)]
enum Request {
    #[expect(dead_code, reason = "it gives the others their tags")]
    Describe,
    Inner(Vec<u8>),
    Gather(GrantId, GrantId, Transfer),
}

/// A consumer that speaks to staging by hand, and has the card read whatever it likes.
struct Snoop {
    _service: Arc<dyn Service>,
    producer: Producer,
    given: Mutex<Keyed>,
    forged: Mutex<Option<Keyed>>,
}

#[async_trait]
impl Caller for Snoop {
    async fn call(&self, hello: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let answer = self.ask(Request::Inner(hello)).await?;
        let mut welcome: Welcome = postcard::from_bytes(&answer).unwrap();
        *self.given.lock() = welcome.2[0];
        welcome.2[0] = self.forged.lock().unwrap_or(welcome.2[0]);
        Ok(postcard::to_stdvec(&welcome).unwrap())
    }
}

impl Snoop {
    fn at(producer: &Side) -> Arc<Self> {
        let (_service, producer) = producer.serve();
        Arc::new(Self { _service, producer, given: Mutex::default(), forged: Mutex::default() })
    }

    async fn ask(&self, request: Request) -> Result<Vec<u8>, TransportError> {
        self.producer.service.call(postcard::to_stdvec(&request).unwrap()).await
    }

    async fn gather(&self, grant: GrantId, bytes: u64) -> Result<(), TransportError> {
        self.ask(Request::Gather(GrantId(0), grant, contiguous(0, 0, bytes))).await.map(drop)
    }

    /// The first `bytes` of what it was given, or of what is `forged`.
    async fn read(
        self: &Arc<Self>,
        from: &Side,
        forged: Option<Keyed>,
        bytes: u64,
    ) -> Result<Vec<u8>, TransportError> {
        *self.forged.lock() = forged;
        let mut producer = self.producer.clone();
        (producer.service, producer.features) = (self.clone(), Features::default());
        producer.regions[0].len = bytes;
        let (read, _fence) = Read::new(GrantId(0), contiguous(0, 0, bytes));
        from.endpoint.connect(producer).await?.read(read).await?;
        Ok(contents(&from.regions[0], bytes))
    }
}

fn contents(region: &Region, bytes: u64) -> Vec<u8> {
    let mut contents = vec![0; bytes as usize];
    region.read(0, &mut contents).unwrap();
    contents
}

pub fn exposing(expose: &str, device: &str) -> Subject {
    subject_of(staged(), json!({ "expose": expose, "device": device }))
}

fn bare_card() -> Side {
    Side::start(&subject(json!({ "device": "rxe1" })), &[SLOTS_BYTES + 1], 2)
}

#[test]
fn by_default_a_consumer_reads_the_whole_cache_without_a_grant() {
    subject(json!({})).run(async {
        let producer = Side::start(&exposing("cache", "rxe0"), &[CACHE_BYTES], 1);
        let read = Snoop::at(&producer).read(&bare_card(), None, CACHE_BYTES).await;
        assert!(read.unwrap() == contents(&producer.regions[0], CACHE_BYTES));
    });
}

#[test]
fn with_only_granted_bytes_exposed_a_consumer_finds_no_others() {
    subject(json!({})).run(async {
        let producer = Side::start(&exposing("granted", "rxe0"), &[CACHE_BYTES], 1);
        let mut pair =
            join(producer, Side::start(&exposing("cache", "rxe1"), &[CACHE_BYTES], 3)).await;
        assert_eq!(pair.link.connection.path().unwrap(), "rxe1:1, staged at the producer");
        pair.read_and_check(&contiguous(0, 0, CACHE_BYTES), "by an earlier consumer").await;
        pair.reconnect().await;
        let (producer, card) = (&pair.producer, bare_card());
        let cache = contents(&producer.regions[0], CACHE_BYTES);

        let neighbour = Snoop::at(producer);
        neighbour.gather(producer.grant_all(), SLOT_BYTES).await.unwrap();
        let neighbours = neighbour.read(&card, None, SLOT_BYTES).await.unwrap();
        assert!(neighbours == cache[..SLOT_BYTES as usize]);

        let (snoop, grant) = (Snoop::at(producer), producer.grants.open(&[GRANTED_BYTES], 9));
        assert!(snoop.gather(grant, GRANTED_BYTES + 1).await.is_err());
        assert_eq!(snoop.gather(GrantId(99), 1).await, Err(TransportError::GrantEnded));
        snoop.gather(grant, GRANTED_BYTES).await.unwrap();
        let mut expected = cache[..GRANTED_BYTES as usize].to_vec();
        expected.resize(SLOTS_BYTES as usize, 0);
        assert!(snoop.read(&card, None, SLOTS_BYTES).await.unwrap() == expected);

        let (own, neighbours) = (*snoop.given.lock(), *neighbour.given.lock());
        for (what, keyed, bytes) in [
            ("past its slots", own, SLOTS_BYTES + 1),
            ("the cache", (producer.regions[0].address(), own.1), 1),
            ("its neighbour's slots, even with their key", neighbours, 1),
        ] {
            let refusal = snoop.read(&card, Some(keyed), bytes).await.map(drop).unwrap_err();
            assert!(refusal.to_string().contains("remote access error"), "{what}: {refusal}");
        }
    });
}

#[test]
fn without_the_engines_slots_nothing_is_served() {
    let subject = subject_of(Verbs, json!({ "expose": "granted" }));
    subject.run(async {
        let producer = Side::start(&subject, &[4096], 1);
        let refusal = producer.endpoint.serve(producer.grants.clone()).err().unwrap();
        assert!(refusal.to_string().contains("only the engine's slots"), "{refusal}");
        producer.close().await;
    });
}
