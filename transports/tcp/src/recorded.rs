//! Version 1 of this transport's protocol, as it was recorded. Released peers speak exactly this, so
//! a failure here calls for a new version, never for a new recording.

use std::sync::Arc;

use base64::prelude::*;
use kvferry_engine::memory::{self, Region};
use kvferry_engine::testing::conformance::{Side, Subject};
use kvferry_engine::transfer::{Axis, Batch, Ends, Location, Shape, Transfer};
use kvferry_engine::transport::{Caller, GrantId, Read, TransportError, async_trait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::Tcp;
use crate::wire::{Token, Welcome};

const HELLO: &str = include_str!("../tests/wire-v1/hello.txt");
const WELCOME: &str = include_str!("../tests/wire-v1/welcome.txt");
/// The consumer and the producer take turns, a line each: their keys, and then three reads.
const STREAM: &str = include_str!("../tests/wire-v1/stream.txt");
/// A hello, a welcome, and then the same turns under each cipher. They were made with OpenSSL.
const ENCRYPTED: [&str; 2] = [
    include_str!("../tests/wire-v1/aes-256-gcm.txt"),
    include_str!("../tests/wire-v1/chacha20-poly1305.txt"),
];
const REGION_BYTES: u64 = 1024;

fn bytes(recording: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(recording.trim()).unwrap()
}

type Turn = [Vec<u8>; 2];

fn turns(recording: &str) -> Vec<Turn> {
    let lines: Vec<_> = recording.lines().map(bytes).collect();
    lines.as_chunks().0.to_vec()
}

fn welcome(port: u16) -> Welcome {
    let token = |n: u8| Token { consumer: [n; 16], producer: [n + 1; 16] };
    Welcome { port, tokens: vec![token(1), token(3)] }
}

/// What each of the reads asks for.
fn transfer() -> Transfer {
    let at = |region, offset| Location { region, offset };
    let axis = |count, source, target| Axis { count, stride: Ends { source, target } };
    let bases = [(at(0, 3), at(1, 5)), (at(1, 200), at(0, 130))];
    let batch = Batch {
        bases: bases.map(|(source, target)| Ends { source, target }).into(),
        pages: [(400, 0), (0, 300)].map(|(source, target)| Ends { source, target }).into(),
        shape: Shape { outer: axis(2, 150, 40), inner: axis(3, 20, 9), run_bytes: 4 },
    };
    Transfer { batches: vec![batch] }
}

fn producer(subject: &Subject) -> Side {
    let region = |first| {
        let region = Region::allocate(REGION_BYTES).unwrap();
        let contents: Vec<_> = (first..first + REGION_BYTES).map(|n| (n % 251) as u8).collect();
        region.write(0, &contents).map(|()| region).unwrap()
    };
    Side::over(subject, vec![region(0), region(100)])
}

async fn hear(stream: &mut TcpStream, expected: &[u8]) {
    let mut heard = vec![0; expected.len()];
    stream.read_exact(&mut heard).await.unwrap();
    assert_eq!(heard, expected);
}

#[test]
fn the_welcome_has_its_recorded_encoding() {
    for welcome in [welcome(7000), postcard::from_bytes(&bytes(WELCOME)).unwrap()] {
        assert_eq!(postcard::to_stdvec(&welcome).unwrap(), bytes(WELCOME));
    }
}

#[test]
fn a_producer_answers_the_recorded_consumer_as_recorded() {
    let subject = Subject::new(Tcp);
    subject.run(async {
        let producer = producer(&subject);
        assert_eq!(producer.grant_all(), GrantId(1));
        assert_eq!(producer.grants.open(&[0, 0], u64::MAX), GrantId(2));
        let (service, _) = producer.serve();
        let answer = service.answer(bytes(HELLO)).await.unwrap();
        let Welcome { port, tokens } = postcard::from_bytes(&answer).unwrap();
        assert_eq!(tokens.len(), 2);

        // Only the keys are new each time.
        let mut turns = turns(STREAM);
        turns[0] = [tokens[1].consumer.into(), tokens[1].producer.into()];
        let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        for [asked, answered] in turns {
            stream.write_all(&asked).await.unwrap();
            hear(&mut stream, &answered).await;
        }
    });
}

struct RecordedService {
    port: u16,
    /// The consumer says one of these, depending on its processor.
    hellos: Vec<Vec<u8>>,
    welcome: Vec<u8>,
}

#[async_trait]
impl Caller for RecordedService {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        assert!(self.hellos.contains(&request), "{request:?}");
        let (_, optional) = postcard::take_from_bytes::<Welcome>(&self.welcome).unwrap();
        Ok([&postcard::to_stdvec(&welcome(self.port)).unwrap(), optional].concat())
    }
}

/// Short reads take the stream of the second token, which is the one that was recorded.
async fn play_producer(listener: TcpListener, turns: &[Turn]) -> Vec<TcpStream> {
    let mut streams = Vec::new();
    for _ in 0..2 {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut key = [0; 16];
        stream.read_exact(&mut key).await.unwrap();
        let token = welcome(0).tokens.into_iter().find(|token| token.consumer == key).unwrap();
        stream.write_all(&token.producer).await.unwrap();
        let is_recorded = turns[0] == [token.consumer, token.producer];
        streams.insert(if is_recorded { 0 } else { streams.len() }, stream);
    }
    for [asked, answered] in &turns[1..] {
        hear(&mut streams[0], asked).await;
        streams[0].write_all(answered).await.unwrap();
    }
    streams
}

#[test]
fn a_consumer_asks_the_recorded_producer_as_recorded() {
    consume(Subject::new(Tcp), vec![bytes(HELLO)], bytes(WELCOME), &turns(STREAM));
}

#[test]
fn a_consumer_that_encrypts_asks_the_recorded_producers_as_recorded() {
    let recordings = ENCRYPTED.map(turns);
    let hellos = Vec::from_iter(recordings.iter().map(|turns| turns[0][0].clone()));
    for turns in &recordings {
        consume(Subject::new(Tcp).encrypted(), hellos.clone(), turns[0][1].clone(), &turns[1..]);
    }
}

fn consume(subject: Subject, hellos: Vec<Vec<u8>>, welcome: Vec<u8>, turns: &[Turn]) {
    let subject = subject.options(serde_json::json!({ "streams": 1 }));
    subject.run(async {
        let (producer, consumer) =
            (producer(&subject), Side::start(&subject, &[REGION_BYTES; 2], 2));
        let expected = consumer.snapshot();
        memory::copy(&transfer(), &producer.regions, &expected).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (_, mut described) = producer.serve();
        let port = listener.local_addr().unwrap().port();
        described.service = Arc::new(RecordedService { port, hellos, welcome });

        let reads = async {
            let connection = consumer.endpoint.connect(described).await.unwrap();
            let read = async |grant| {
                let (read, _fence) = Read::new(GrantId(grant), transfer());
                connection.read(read).await
            };
            assert_eq!(read(1).await, Ok(()));
            consumer.assert_holds(&expected, "after the recorded payload");
            assert!(matches!(read(2).await, Err(TransportError::Failed(_))));
            assert_eq!(read(300).await, Err(TransportError::GrantEnded));
        };
        tokio::join!(reads, play_producer(listener, turns));
    });
}
