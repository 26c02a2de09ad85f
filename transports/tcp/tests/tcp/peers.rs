//! Each end against a peer, played by the test, that is frozen, slow or wrong.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use futures_util::future::{join, join_all};
use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous};
use kvferry_engine::transfer::{Axis, Transfer};
use kvferry_engine::transport::{
    Caller, Connection, Grant, GrantId, Grants, Read, Service, TransportError, async_trait,
};
use kvferry_tcp::Tcp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const MIB: u64 = 1 << 20;
const A_WHILE: Duration = Duration::from_millis(100);

/// The wire format, written out again so that a change to it shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub port: u16,
    pub tokens: Vec<([u8; 16], [u8; 16])>,
}

pub async fn greet(service: &dyn Service, streams: u64) -> Result<Welcome, TransportError> {
    let answer = service.answer(postcard::to_stdvec(&(1_u32, streams)).unwrap()).await?;
    Ok(postcard::from_bytes(&answer).unwrap())
}

pub fn frame(grant: GrantId, transfer: &Transfer) -> Vec<u8> {
    let body = postcard::to_stdvec(&(grant, transfer)).unwrap();
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

pub async fn knock(port: u16, key: [u8; 16]) -> Option<TcpStream> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    socket.write_all(&key).await.unwrap();
    socket.read_exact(&mut [0; 16]).await.ok().map(|_| socket)
}

async fn open_stream(producer: &Side) -> (Arc<dyn Service>, TcpStream) {
    let (service, _) = producer.serve();
    let Welcome { port, tokens } = greet(&*service, 1).await.unwrap();
    (service, knock(port, tokens[0].0).await.unwrap())
}

/// With one thread at each end, whatever stops that thread stops every peer.
fn with_pair(case: impl AsyncFnOnce(&Pair)) {
    let subject = Subject::new(Tcp).options(json!({ "threads": 1 }));
    subject.run(async {
        let pair = Pair::start(&subject, &[16 * MIB]).await;
        case(&pair).await;
        pair.read_and_check(&contiguous(1, 0, 8 * MIB), "the healthy peer, afterwards").await;
        pair.close().await;
    });
}

#[test]
fn a_token_opens_one_stream_while_its_service_lives() {
    with_pair(async |pair| {
        let (service, _) = pair.producer.serve();
        assert!(greet(&*service, 0).await.is_err() && greet(&*service, 129).await.is_err());
        let Welcome { port, tokens } = greet(&*service, 2).await.unwrap();
        assert!(greet(&*service, 2).await.is_err(), "one service gave out tokens twice");

        let _silent = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        assert!(knock(port, [0; 16]).await.is_none());
        assert!(knock(port, tokens[0].1).await.is_none());
        let mut stream = knock(port, tokens[0].0).await.unwrap();
        assert!(knock(port, tokens[0].0).await.is_none());
        drop(service);
        assert!(knock(port, tokens[1].0).await.is_none());
        assert!(stream.read_u8().await.is_err());
    });
}

#[test]
fn a_request_past_a_region_or_one_that_wraps_gets_zeros_and_a_refusal() {
    with_pair(async |pair| {
        let (_service, mut stream) = open_stream(&pair.producer).await;
        // The grant would allow anything, so the transport's own check is what refuses.
        let grant = pair.producer.grants.open(&[u64::MAX], u64::MAX);
        for source in [16 * MIB - 7, u64::MAX - 3] {
            stream.write_all(&frame(grant, &contiguous(source, 0, 8))).await.unwrap();
            let mut answer = [1; 9];
            stream.read_exact(&mut answer).await.unwrap();
            assert_eq!(&answer, b"\0\0\0\0\0\0\0\0N");
        }
    });
}

#[test]
fn a_malformed_or_endless_request_closes_only_its_stream() {
    with_pair(async |pair| {
        let repeated = |run_bytes| {
            let mut transfer = contiguous(0, 0, run_bytes);
            transfer.batches[0].shape.outer = Axis { count: u64::MAX, ..Axis::ONCE };
            frame(pair.link.grant, &transfer)
        };
        let malformed = [&9_u32.to_le_bytes()[..], &[0xff; 9]].concat();
        for request in [u32::MAX.to_le_bytes().into(), malformed, repeated(0), repeated(1)] {
            let (_service, mut stream) = open_stream(&pair.producer).await;
            stream.write_all(&request).await.unwrap();
            assert!(stream.read_u8().await.is_err());
        }
    });
}

#[test]
fn mutated_requests_never_stop_the_producer() {
    with_pair(async |pair| {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut request =
                frame(pair.link.grant, &contiguous(rng.u64(..MIB), 0, rng.u64(1..999)));
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(4..request.len());
                request[at] = rng.u8(..);
            }
            let (_service, mut stream) = open_stream(&pair.producer).await;
            stream.write_all(&request).await.unwrap();
            stream.shutdown().await.unwrap();
            let answered = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
            assert!(answered.unwrap_or(0) <= 4 * MIB + 1);
        }
    });
}

#[test]
fn a_consumer_that_never_receives_holds_up_no_other() {
    with_pair(async |pair| {
        let (_service, mut stream) = open_stream(&pair.producer).await;
        let requests = frame(pair.link.grant, &contiguous(0, 0, 4 * MIB)).repeat(100);
        stream.write_all(&requests).await.unwrap();
        stream.readable().await.unwrap();
        pair.read_and_check(&contiguous(0, 0, 16 * MIB), "beside a stuck peer").await;
    });
}

#[async_trait]
impl Caller for Welcome {
    async fn call(&self, _request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        Ok(postcard::to_stdvec(self).unwrap())
    }
}

/// Connects the consumer to a producer that the test plays: its bulk stream, then its express one.
async fn play_producer(
    pair: &Pair,
    proof: [u8; 16],
) -> (Result<Arc<dyn Connection>, TransportError>, Vec<TcpStream>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let (_, mut producer) = pair.producer.serve();
    producer.service =
        Arc::new(Welcome { port, tokens: vec![([0; 16], [7; 16]), ([1; 16], [7; 16])] });
    let accept = async |_| {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut key = [0; 16];
        let _ = socket.read_exact(&mut key).await;
        let _ = socket.write_all(&proof).await;
        (key, socket)
    };
    let connecting = pair.consumer.endpoint.connect(producer);
    let (connection, mut streams) = join(connecting, join_all((0..2).map(accept))).await;
    streams.sort_by_key(|(key, _)| *key);
    (connection, streams.into_iter().map(|(_, socket)| socket).collect())
}

async fn next_request(stream: &mut TcpStream) -> Transfer {
    let mut body = vec![0; stream.read_u32_le().await.unwrap() as usize];
    stream.read_exact(&mut body).await.unwrap();
    postcard::from_bytes::<(GrantId, Transfer)>(&body).unwrap().1
}

#[test]
fn a_listener_without_the_producers_half_of_the_token_is_not_read_from() {
    with_pair(async |pair| match play_producer(pair, [8; 16]).await.0.err() {
        Some(TransportError::Failed(cause)) => assert!(cause.contains("not the producer")),
        other => panic!("{other:?}"),
    });
}

#[test]
fn a_read_asks_for_everything_before_any_answer_and_is_fenced_although_none_comes() {
    with_pair(async |pair| {
        let (connection, mut streams) = play_producer(pair, [7; 16]).await;
        let connection = connection.unwrap();
        let (read, mut fence) = Read::new(GrantId(1), contiguous(0, 0, 16 * MIB));
        let all_asked = async {
            let mut asked_bytes = 0;
            while asked_bytes < 16 * MIB {
                asked_bytes += next_request(&mut streams[0]).await.bytes();
            }
        };
        tokio::select! {
            result = connection.read(read) => panic!("an unanswered read gave {result:?}"),
            () = all_asked => {}
        }
        fence.wait().await;

        // The producer thaws, and its late answers land nowhere.
        let canaries = pair.consumer.snapshot();
        let answer = [vec![0xbb; 4 * MIB as usize], b"S".into()].concat();
        streams[0].write_all(&answer.repeat(4)).await.unwrap();
        tokio::time::sleep(A_WHILE).await;
        pair.consumer.assert_holds(&canaries, "after the late answers");
    });
}

#[test]
fn a_read_waits_for_its_status_and_only_served_is_success() {
    with_pair(async |pair| {
        for (status, is_success) in [(&b"S"[..], true), (b"E", false), (b"?", false), (b"", false)]
        {
            let (connection, mut streams) = play_producer(pair, [7; 16]).await;
            let connection = connection.unwrap();
            let (read, _fence) = Read::new(GrantId(1), contiguous(0, 0, 8));
            let mut reading = connection.read(read);
            assert!(timeout(Duration::ZERO, &mut reading).await.is_err());
            next_request(&mut streams[1]).await;
            streams[1].write_all(b"8 bytes.").await.unwrap();
            assert!(timeout(A_WHILE, &mut reading).await.is_err(), "it ended without a status");
            streams[1].write_all(status).await.unwrap();
            drop(streams);
            assert_eq!(reading.await.is_ok(), is_success, "{status:?}");
        }
    });
}

#[test]
fn a_stream_that_closes_with_half_an_answer_fails_its_read() {
    with_pair(async |pair| {
        let (connection, mut streams) = play_producer(pair, [7; 16]).await;
        let (read, _fence) = Read::new(GrantId(1), contiguous(0, 0, 8));
        let answer = async {
            next_request(&mut streams[1]).await;
            // One packet then brings the bytes and the end, so the consumer is woken only once.
            socket2::SockRef::from(&streams[1]).set_tcp_cork(true).unwrap();
            streams[1].write_all(b"half").await.unwrap();
            streams[1].shutdown().await.unwrap();
        };
        let refusal = join(connection.unwrap().read(read), answer).await.0.unwrap_err();
        assert!(refusal.to_string().contains("closed the stream"), "{refusal}");
    });
}

/// Keeps the thread that looks a grant up, from its first wait to its second.
struct Occupying(Barrier);

impl Grants for Occupying {
    fn get(&self, _: GrantId) -> Option<Arc<dyn Grant>> {
        self.0.wait();
        self.0.wait();
        None
    }
}

#[test]
fn a_short_read_waits_for_no_thread_that_serves_long_ones() {
    with_pair(async |pair| {
        let grants = Arc::new(Occupying(Barrier::new(2)));
        let service = pair.producer.endpoint.serve(grants.clone()).unwrap();
        let Welcome { port, tokens } = greet(&*service, 2).await.unwrap();
        let mut bulk = knock(port, tokens[0].0).await.unwrap();
        bulk.write_all(&frame(GrantId(1), &contiguous(0, 0, 8))).await.unwrap();
        grants.0.wait();
        pair.read_and_check(&contiguous(0, 0, 4096), "while that thread is kept").await;
        grants.0.wait();
    });
}
