//! Encrypted streams, through a proxy that the test plays, and towards peers that differ.

use std::sync::Arc;

use futures_util::future::{join, join_all};
use kvferry_engine::testing::conformance::{Side, Subject, contiguous};
use kvferry_engine::transport::{Caller, Connection, Read, Service, TransportError, async_trait};
use kvferry_tcp::Tcp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::peers::{Welcome, frame, greet, knock};

const RECORD_BYTES: usize = 256 << 10;
const TAG_BYTES: usize = 16;
const READ_BYTES: usize = 4 * RECORD_BYTES;
const PATTERN: &[u8; 16] = b"a known pattern.";
const FORGED: &str = "a record failed authentication";

fn side(encrypt: bool, seed: u64) -> Side {
    let subject = Subject::new(Tcp).options(json!({ "threads": 1 }));
    let subject = if encrypt { subject.encrypted() } else { subject };
    Side::start(&subject, &[READ_BYTES as u64], seed)
}

fn contents(side: &Side) -> Vec<u8> {
    let mut contents = vec![0; READ_BYTES];
    side.regions[0].read(0, &mut contents).map(|()| contents).unwrap()
}

/// Tells the consumer another port, and keeps the true welcome.
struct Diverting {
    inner: Arc<dyn Caller>,
    port: u16,
    welcome: Mutex<Option<Welcome>>,
}

#[async_trait]
impl Caller for Diverting {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let answer = self.inner.call(request).await?;
        let (welcome, rest) = postcard::take_from_bytes::<Welcome>(&answer).unwrap();
        let diverted = Welcome { port: self.port, ..welcome.clone() };
        *self.welcome.lock() = Some(welcome);
        Ok([&postcard::to_stdvec(&diverted).unwrap(), rest].concat())
    }
}

/// A connection whose stream for short reads moves only what the test passes on.
struct Proxy {
    producer: Side,
    consumer: Side,
    connection: Arc<dyn Connection>,
    to_consumer: TcpStream,
    to_producer: TcpStream,
    _service: Arc<dyn Service>,
}

impl Proxy {
    async fn between(producer: Side, consumer: Side) -> Self {
        producer.regions[0].write(0, &PATTERN.repeat(READ_BYTES / PATTERN.len())).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (_service, mut described) = producer.serve();
        let (port, welcome) = (listener.local_addr().unwrap().port(), Mutex::default());
        let diverting = Arc::new(Diverting { inner: described.service, port, welcome });
        described.service = diverting.clone();
        let admit = async |_| {
            let (mut to_consumer, mut key) = (listener.accept().await.unwrap().0, [0; 16]);
            to_consumer.read_exact(&mut key).await.unwrap();
            let Welcome { port, tokens } = diverting.welcome.lock().clone().unwrap();
            let index = tokens.iter().position(|token| token.0 == key).unwrap();
            let to_producer = knock(port, key).await.unwrap();
            to_consumer.write_all(&tokens[index].1).await.unwrap();
            (index, to_consumer, to_producer)
        };
        let (connection, streams) =
            join(consumer.endpoint.connect(described), join_all((0..2).map(admit))).await;
        let (_, to_consumer, to_producer) = streams.into_iter().max_by_key(|it| it.0).unwrap();
        let connection = connection.unwrap();
        Self { producer, consumer, connection, to_consumer, to_producer, _service }
    }

    /// Reads everything. The request and then the answer's records are shown to the two functions.
    async fn read(
        &mut self,
        request: impl FnOnce(&mut Vec<u8>),
        answer: impl FnOnce(&mut Vec<Vec<u8>>),
    ) -> Result<(), TransportError> {
        let tag_bytes = if self.connection.path().is_some() { TAG_BYTES } else { 0 };
        let relay = async {
            let mut asked = Vec::with_capacity(4096);
            self.to_consumer.read_buf(&mut asked).await.unwrap();
            request(&mut asked);
            self.to_producer.write_all(&asked).await.unwrap();
            let mut records = Vec::new();
            for status_bytes in [0, 0, 0, 1] {
                let (len, mut record) = (RECORD_BYTES + status_bytes + tag_bytes, Vec::new());
                let _ = (&mut self.to_producer).take(len as u64).read_to_end(&mut record).await;
                records.push(record);
            }
            answer(&mut records);
            let passed = records.concat();
            // The consumer hangs up on the first wrong record.
            let _ = self.to_consumer.write_all(&passed).await;
            if passed.len() <= READ_BYTES {
                let _ = self.to_consumer.shutdown().await;
            }
        };
        let transfer = contiguous(0, 0, READ_BYTES as u64);
        let (read, mut fence) = Read::new(self.producer.grant_all(), transfer);
        let (result, ()) = join(self.connection.read(read), relay).await;
        fence.wait().await;
        let is_forged = result.as_ref().is_err_and(|error| error.to_string().contains(FORGED));
        assert!(fence.is_condemned() || !is_forged, "another rail would hide the forgery");
        result
    }
}

async fn encrypted() -> Proxy {
    Proxy::between(side(true, 1), side(true, 2)).await
}

#[track_caller]
fn assert_fails(result: Result<(), TransportError>, words: &str) {
    assert!(matches!(&result, Err(TransportError::Failed(it)) if it.contains(words)), "{result:?}");
}

#[test]
fn a_known_pattern_shows_on_the_wire_only_if_neither_end_demands_encryption() {
    Subject::new(Tcp).run(async {
        for demands in [(false, false), (true, false), (false, true), (true, true)] {
            let mut proxy = Proxy::between(side(demands.0, 1), side(demands.1, 2)).await;
            let mut capture = Vec::new();
            assert_eq!(proxy.read(|_| {}, |records| capture = records.concat()).await, Ok(()));
            proxy.consumer.assert_holds(&proxy.producer.regions, "through the proxy");

            let is_plain = demands == (false, false);
            let shows = capture.windows(8).any(|window| window == &PATTERN[..8]);
            assert_eq!(shows, is_plain, "{demands:?}");
            assert_eq!(proxy.connection.path().as_deref(), (!is_plain).then_some("encrypted"));
        }
    });
}

#[test]
fn a_flipped_dropped_replayed_or_reordered_record_fails_by_name_and_never_lands() {
    type Tampering = fn(&mut Vec<Vec<u8>>);
    let tamperings: [(usize, &str, Tampering); 7] = [
        (0, FORGED, |records| records[0][0] ^= 1),
        (1, FORGED, |records| records[1][RECORD_BYTES + TAG_BYTES - 1] ^= 0x80),
        (3, FORGED, |records| records[3][RECORD_BYTES] ^= b'S' ^ b'E'),
        (1, FORGED, |records| drop(records.remove(1))),
        (2, FORGED, |records| records.insert(2, records[1].clone())),
        (1, FORGED, |records| records.swap(1, 2)),
        (3, "closed the stream", |records| records.truncate(3)),
    ];
    Subject::new(Tcp).run(async {
        for (intact_records, words, tamper) in tamperings {
            let mut proxy = encrypted().await;
            let before = contents(&proxy.consumer);
            assert_fails(proxy.read(|_| {}, tamper).await, words);
            let rest = intact_records * RECORD_BYTES..;
            assert!(contents(&proxy.consumer)[rest.clone()] == before[rest]);
        }
    });
}

#[test]
fn an_earlier_answer_is_not_taken_for_a_later_one_nor_on_another_stream() {
    Subject::new(Tcp).run(async {
        let (mut proxy, mut first) = (encrypted().await, Vec::new());
        assert_eq!(proxy.read(|_| {}, |records| first.clone_from(records)).await, Ok(()));
        for mut proxy in [proxy, encrypted().await] {
            assert_fails(proxy.read(|_| {}, |records| records.clone_from(&first)).await, FORGED);
        }
    });
}

#[test]
fn a_flipped_or_replayed_request_is_not_served_and_the_consumer_is_told() {
    type Tampering = fn(&mut Vec<u8>, Vec<u8>);
    let tamperings: [Tampering; 3] = [
        |request, _| request[1] ^= 1,
        |request, _| request[4 + TAG_BYTES] ^= 1,
        |request, earlier| *request = earlier,
    ];
    Subject::new(Tcp).run(async {
        for tamper in tamperings {
            let (mut proxy, mut earlier) = (encrypted().await, Vec::new());
            assert_eq!(proxy.read(|request| earlier.clone_from(request), |_| {}).await, Ok(()));
            let only_a_tag = |it: &mut Vec<Vec<u8>>| assert_eq!(it.concat().len(), TAG_BYTES);
            let result = proxy.read(|request| tamper(request, earlier), only_a_tag).await;
            assert_fails(result, "a request failed authentication at the producer");
        }
    });
}

#[test]
fn a_token_without_its_secret_reads_nothing() {
    Subject::new(Tcp).run(async {
        let producer = side(true, 1);
        let (service, _) = producer.serve();
        let hello = b"\x01\x01{\"cipher\":\"chacha20-poly1305\",\"of_a_later_release\":1}";
        let answer = service.answer(hello.into()).await.unwrap();
        let Welcome { port, tokens } = postcard::from_bytes(&answer).unwrap();
        let mut stream = knock(port, tokens[0].0).await.unwrap();
        let request = frame(producer.grant_all(), &contiguous(0, 0, 4096));
        stream.write_all(&request.repeat(2)).await.unwrap();
        let mut answered = Vec::new();
        stream.read_to_end(&mut answered).await.unwrap();
        assert_eq!(answered.len(), TAG_BYTES);
    });
}

#[test]
fn what_was_copied_while_a_grant_ended_is_not_sent() {
    Subject::new(Tcp).run(async {
        let (producer, consumer) = (side(true, 1), side(true, 2));
        let mut link = consumer.connect(&producer).await;
        link.grant = producer.grants.open(&[READ_BYTES as u64], 1);
        let result = link.read(&contiguous(0, 0, READ_BYTES as u64)).await;
        assert_eq!(result, Err(TransportError::GrantEnded));
        assert!(contents(&consumer)[RECORD_BYTES..].iter().all(|byte| *byte == 0));
    });
}

/// A producer of the first release, which reads only the fixed part of a greeting.
struct Released(Arc<dyn Caller>);

#[async_trait]
impl Caller for Released {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        self.0.call(request[..2].into()).await
    }
}

#[test]
fn a_peer_that_cannot_encrypt_is_refused_by_name() {
    Subject::new(Tcp).run(async {
        let (demanding, plain) = (side(true, 1), side(false, 2));
        let words = "the producer has `encrypt` set, and this consumer cannot encrypt; upgrade it";
        let refusal = greet(&*demanding.serve().0, 2).await.unwrap_err();
        assert_eq!(refusal, TransportError::unusable(words));

        let (_service, mut described) = plain.serve();
        described.service = Arc::new(Released(described.service));
        let refusal = demanding.endpoint.connect(described).await.err().unwrap();
        assert!(refusal.to_string().contains("the producer cannot encrypt"), "{refusal}");
    });
}
