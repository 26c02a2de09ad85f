//! Lost packets, late packets and dead keys.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kvferry_engine::testing::conformance::{Link, Pair, Side, contiguous, eventually};
use kvferry_engine::transport::{Caller, Read, TransportError, async_trait};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{MIB, across_the_cable, join, one_card, subject};

pub fn run(line: &str) {
    let words: Vec<_> = line.split_whitespace().collect();
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{line}");
}

/// The direction from the producer to the consumer, which carries data and acknowledgements.
struct ReturnPath;

impl ReturnPath {
    fn impair(how: &str) -> Self {
        run(&format!("tc qdisc replace dev veth0 root netem {how}"));
        Self
    }

    /// Packets that were delayed stay on their way.
    fn mend() {
        run("tc qdisc replace dev veth0 root netem delay 0ms loss 0%");
    }
}

impl Drop for ReturnPath {
    fn drop(&mut self) {
        run("tc qdisc delete dev veth0 root");
    }
}

/// Gives up on a silent peer in about a second.
fn impatient() -> Value {
    json!({ "ack_timeout": "250ms", "retries": 3 })
}

/// Counts handshakes, and mends the cable when new queue pairs are asked for.
struct Mending(Arc<dyn Caller>, AtomicUsize);

const ASK_FOR_PORTS: [u8; 2] = [2, 0];

#[async_trait]
impl Caller for Mending {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        if request != ASK_FOR_PORTS && self.1.fetch_add(1, Ordering::Relaxed) > 0 {
            ReturnPath::mend();
        }
        self.0.call(request).await
    }
}

async fn join_mending(producer: Side, consumer: Side) -> (Pair, Arc<Mending>) {
    let (service, mut described) = producer.serve();
    let caller = Arc::new(Mending(described.service, AtomicUsize::new(0)));
    described.service = caller.clone();
    let connection = consumer.endpoint.connect(described).await.unwrap();
    let link = Link { connection, service, grant: producer.grant_all() };
    (Pair { link, producer, consumer }, caller)
}

#[test]
fn a_passing_loss_of_answers_rebuilds_the_queue_pairs_and_the_read_lands() {
    subject(json!({})).run(async {
        let (producer, consumer) = across_the_cable(&impatient(), &[MIB]);
        let (pair, caller) = join_mending(producer, consumer).await;
        let _cut = ReturnPath::impair("loss 100%");
        pair.read_and_check(&contiguous(0, 0, MIB), "across the outage").await;
        assert_eq!(caller.1.load(Ordering::Relaxed), 2, "handshakes");
        pair.close().await;
    });
}

#[test]
fn a_lasting_loss_of_answers_fails_the_read_and_wedges_neither_end() {
    subject(json!({})).run(async {
        let (producer, consumer) = across_the_cable(&impatient(), &[MIB]);
        let pair = join(producer, consumer).await;
        let cut = ReturnPath::impair("loss 100%");
        let error = pair.link.read(&contiguous(0, 0, MIB)).await.unwrap_err();
        assert!(error.to_string().contains("retry counter exceeded"), "{error}");
        drop(cut);
        pair.read_and_check(&contiguous(0, 0, MIB), "on the same connection").await;
        pair.close().await;
    });
}

#[test]
fn an_unreachable_port_fails_the_connect_and_not_the_first_pull() {
    subject(json!({})).run(async {
        let (producer, consumer) = across_the_cable(&impatient(), &[4096]);
        let _cut = ReturnPath::impair("loss 100%");
        let (_service, described) = producer.serve();
        let error = consumer.endpoint.connect(described).await.err().unwrap();
        assert!(error.to_string().contains("rxe1:1: the first read failed"), "{error}");
    });
}

pub fn packets_sent_by(card: &str) -> u64 {
    let counter = format!("/sys/class/infiniband/{card}/ports/1/hw_counters/sent_pkts");
    std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

#[test]
fn answers_that_come_after_a_cancel_write_nothing_and_the_neighbour_lands() {
    const DELAY: Duration = Duration::from_secs(10);
    const BYTES: u64 = 64 << 10;
    subject(json!({})).run(async {
        // The card would wait for minutes, so only the transport's own fence can end this.
        let (producer, consumer) = across_the_cable(&json!({ "ack_timeout": "60s" }), &[2 * BYTES]);
        let (pair, caller) = join_mending(producer, consumer).await;
        let neighbour = contiguous(BYTES, BYTES, BYTES);
        let expected = pair.expected_after(std::slice::from_ref(&neighbour));
        let mut canary = vec![0; BYTES as usize];
        expected[0].read(0, &mut canary).unwrap();

        let _slow = ReturnPath::impair(&format!("delay {}s", DELAY.as_secs()));
        let sent_before = packets_sent_by("rxe0");
        let answered = || packets_sent_by("rxe0") >= sent_before + BYTES / 4096;
        let cancelled = async {
            let (read, mut fence) = Read::new(pair.link.grant, contiguous(0, 0, BYTES));
            tokio::select! {
                biased;
                ended = pair.link.connection.read(read) => panic!("the read ended: {ended:?}"),
                () = eventually("the answers are on their way", answered) => {}
            }
            let arrival = sleep(DELAY);
            fence.wait().await;
            pair.consumer.regions[0].write(0, &canary).unwrap();
            arrival.await;
        };
        let ((), landed) = tokio::join!(biased; cancelled, pair.link.read(&neighbour));
        assert_eq!(landed, Ok(()));
        sleep(Duration::from_secs(1)).await;
        pair.consumer.assert_holds(&expected, "after the late answers");
        assert_eq!(caller.1.load(Ordering::Relaxed), 2, "handshakes");
        pair.close().await;
    });
}

#[test]
fn keys_are_useless_once_their_service_is_gone() {
    subject(json!({})).run(async {
        let (producer, consumer) = across_the_cable(&impatient(), &[4096]);
        let Pair { link: Link { connection, service, grant }, producer, consumer } =
            join(producer, consumer).await;
        drop(service);
        // The producer's thread destroys its queue pairs a moment later.
        let read_from = async |offset| {
            let (read, _fence) = Read::new(grant, contiguous(offset, 0, 4000));
            connection.read(read).await
        };
        while read_from(0).await.is_ok() {}
        let pair = join(producer, consumer).await;
        let canaries = pair.consumer.snapshot();
        assert!(read_from(1).await.is_err());
        pair.consumer.assert_holds(&canaries, "after a read with dead keys");
        drop(connection);
        pair.close().await;
    });
}

#[test]
fn the_card_refuses_a_read_past_what_the_producer_registered() {
    subject(json!({})).run(async {
        let producer = Side::start(&one_card(), &[4096], 1);
        let consumer = Side::start(&one_card(), &[4096], 2);
        let (service, mut described) = producer.serve();
        described.regions[0].len += 1;
        let connection = consumer.endpoint.connect(described).await.unwrap();
        let link = Link { connection, service, grant: producer.grant_all() };
        let pair = Pair { link, producer, consumer };
        let error = pair.link.read(&contiguous(1, 0, 4096)).await.unwrap_err();
        assert!(error.to_string().contains("remote access error"), "{error}");
        pair.read_and_check(&contiguous(0, 0, 4096), "after the refusal").await;
        pair.close().await;
    });
}
