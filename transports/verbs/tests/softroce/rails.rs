//! Several cards at each end.

use std::time::Duration;

use kvferry_engine::testing::conformance::{Pair, Side, contiguous, eventually};
use kvferry_engine::transport::Read;
use serde_json::{Value, json};

use crate::faults::{packets_sent_by, run};
use crate::{MIB, join, shim, subject};

/// Joins rxe2 and rxe3, in the first cable's subnet. So only trying shows which cards connect.
struct SecondCable;

impl SecondCable {
    fn lay() -> Self {
        run("ip link add veth2 address 02:00:00:00:00:02 mtu 9000 type veth \
             peer name veth3 address 02:00:00:00:00:03 mtu 9000");
        for end in [2, 3] {
            run(&format!("ip addr add 192.0.2.{}/24 dev veth{end}", end + 1));
            Self::plug(end);
            run(&format!("rdma link add rxe{end} type rxe netdev veth{end}"));
        }
        Self
    }

    fn plug(end: u8) {
        let other = end ^ 1;
        run(&format!("ip link set veth{end} up"));
        let address = format!("192.0.2.{} lladdr 02:00:00:00:00:0{other}", other + 1);
        run(&format!("ip neigh replace {address} dev veth{end}"));
    }
}

impl Drop for SecondCable {
    fn drop(&mut self) {
        // Deleting a device waits for its users, which a failed test may have left.
        if !std::thread::panicking() {
            run("rdma link delete rxe2");
            run("rdma link delete rxe3");
        }
        run("ip link delete veth2");
    }
}

/// A queueing discipline on what an interface sends, until it is dropped.
struct Impaired(&'static str);

impl Impaired {
    fn new(interface: &'static str, how: &str) -> Self {
        run(&format!("tc qdisc add dev {interface} root netem {how}"));
        Self(interface)
    }
}

impl Drop for Impaired {
    fn drop(&mut self) {
        run(&format!("tc qdisc delete dev {} root", self.0));
    }
}

fn side(device: Value, bytes: u64, seed: u64) -> Side {
    Side::start(&subject(json!({ "device": device, "retries": 3 })), &[bytes], seed)
}

async fn await_path(pair: &Pair, path: &str) {
    eventually(path, || pair.link.connection.path().as_deref() == Some(path)).await;
}

async fn over_both_cables(bytes: u64) -> Pair {
    let producer = side(json!(["rxe0", "rxe3"]), bytes, 1);
    let pair = join(producer, side(json!("rxe2,rxe1"), bytes, 2)).await;
    await_path(&pair, "2 rails").await;
    pair
}

/// The packets that each of the producer's cards sends for a read that lands.
async fn shares_of_a_read(pair: &Pair, bytes: u64) -> [u64; 2] {
    let cards = ["rxe0", "rxe3"];
    let before = cards.map(packets_sent_by);
    pair.consumer.regions[0].write(0, &vec![0; bytes as usize]).unwrap();
    pair.read_and_check(&contiguous(0, 0, bytes), "over both cables").await;
    [0, 1].map(|card| packets_sent_by(cards[card]) - before[card])
}

/// A rail whose part was recalled is found dead only by the next that it is given.
async fn read_until_one_rail_is_left(pair: &Pair, bytes: u64) {
    while pair.link.connection.path().as_deref() != Some("1 rail") {
        shares_of_a_read(pair, bytes).await;
    }
}

/// Cuts the second cable under a read, which must land all the same, and mends it.
async fn survive(pair: &Pair, bytes: u64, cut: impl FnOnce(), mend: impl FnOnce()) {
    let (all, before) = (contiguous(0, 0, bytes), packets_sent_by("rxe3"));
    pair.consumer.regions[0].write(0, &vec![0; bytes as usize]).unwrap();
    let expected = pair.expected_after(std::slice::from_ref(&all));
    // The answers are held up, so that the cut is certain to find the rail with work.
    let slow = Impaired::new("veth3", "delay 500ms");
    let (read, mut fence) = Read::new(pair.link.grant, all);
    let cutting = async {
        eventually("the second cable has answers", || packets_sent_by("rxe3") > before).await;
        cut();
    };
    let (landed, ()) = tokio::join!(pair.link.connection.read(read), cutting);
    fence.wait().await;
    assert_eq!(landed, Ok(()));
    pair.consumer.assert_holds(&expected, "after the cut");
    read_until_one_rail_is_left(pair, bytes).await;
    drop(slow);
    mend();
    await_path(pair, "2 rails").await;
    assert!(shares_of_a_read(pair, bytes).await[1] > 0);
}

#[test]
fn a_read_is_spread_over_the_pairs_that_connect_and_outlives_one_that_later_rejoins() {
    const BYTES: u64 = 2 * MIB;
    let _cable = SecondCable::lay();
    subject(json!({})).run(async {
        let pair = over_both_cables(BYTES).await;
        let shares = shares_of_a_read(&pair, BYTES).await;
        assert!(shares.iter().all(|&packets| packets >= 16), "{shares:?}");
        survive(&pair, BYTES, || run("ip link set veth2 down"), || SecondCable::plug(2)).await;
        pair.close().await;
    });
}

#[test]
fn where_the_nearest_cards_do_not_connect_a_farther_one_is_found() {
    subject(json!({})).run(async {
        // With the cable cut, each card reaches only itself: two rails that do not join.
        let _cut = ["veth0", "veth1"].map(|end| Impaired::new(end, "loss 100%"));
        let side = |slow_card, seed| {
            shim::with_slow_card(slow_card, |library| {
                Side::start(&subject(json!({ "library": library, "retries": 3 })), &[MIB], seed)
            })
        };
        let pair = join(side('1', 1), side('0', 2)).await;
        let before = ["rxe0", "rxe1"].map(|card| (card, packets_sent_by(card)));
        pair.read_and_check(&contiguous(0, 0, MIB), "by a farther card").await;
        let busy = before.iter().filter(|(card, sent)| packets_sent_by(card) >= sent + MIB / 4096);
        let busy = Vec::from_iter(busy.map(|(card, _)| format!("{card}:1")));
        assert_eq!(busy, [pair.link.connection.path().unwrap()]);
        pair.close().await;
    });
}

/// These are in the suite `verbs-long`.
mod long {
    use super::*;

    #[test]
    fn a_read_outlives_a_card_that_goes_down_at_the_producer() {
        let _cable = SecondCable::lay();
        subject(json!({})).run(async {
            let pair = over_both_cables(2 * MIB).await;
            survive(&pair, 2 * MIB, || run("ip link set veth3 down"), || SecondCable::plug(3))
                .await;
            pair.close().await;
        });
    }

    #[test]
    fn the_late_answers_of_a_rail_that_was_given_up_write_nothing() {
        const DELAY: Duration = Duration::from_secs(8);
        let _cable = SecondCable::lay();
        subject(json!({})).run(async {
            let pair = over_both_cables(MIB).await;
            let _late = Impaired::new("veth3", &format!("delay {}s", DELAY.as_secs()));
            assert!(shares_of_a_read(&pair, MIB).await[1] > 0);
            read_until_one_rail_is_left(&pair, MIB).await;
            pair.consumer.regions[0].write(0, &vec![7; MIB as usize]).unwrap();
            let canaries = pair.consumer.snapshot();
            tokio::time::sleep(DELAY + Duration::from_secs(1)).await;
            pair.consumer.assert_holds(&canaries, "after the late answers");
            pair.close().await;
        });
    }

    #[test]
    fn a_slow_rail_is_given_less() {
        const BYTES: u64 = 8 * MIB;
        let _cable = SecondCable::lay();
        subject(json!({})).run(async {
            let pair = over_both_cables(BYTES).await;
            let _slow = Impaired::new("veth3", "rate 8mbit");
            shares_of_a_read(&pair, BYTES).await;
            let [fast, slow] = shares_of_a_read(&pair, BYTES).await;
            assert!(fast > 2 * slow, "{fast} and {slow} packets");
            pair.close().await;
        });
    }

    #[test]
    fn a_consumer_with_one_card_finds_the_one_that_it_is_cabled_to() {
        let _cable = SecondCable::lay();
        subject(json!({})).run(async {
            let mut producer = side(json!(["rxe0", "rxe3"]), MIB, 1);
            for (card, cable) in [("rxe1", 0), ("rxe2", 1)] {
                let pair = join(producer, side(json!(card), MIB, 2)).await;
                let shares = shares_of_a_read(&pair, MIB).await;
                assert!(shares[cable] >= MIB / 4096, "{card}: {shares:?}");
                drop(pair.link);
                pair.consumer.close().await;
                producer = pair.producer;
            }
            producer.close().await;
        });
    }
}
