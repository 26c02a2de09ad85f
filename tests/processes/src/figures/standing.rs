//! What an engine pays for the peers and the holds that it merely has.

use std::time::{Duration, Instant};

use kvferry_engine::{Digest, Engine, Event, Offer, ReleaseCause, Role, Ticket};

use super::pair::{Pair, start};
use super::{CHAT_BLOCKS, QWEN, Row, median, time};
use crate::host::{self, Geometry};
use crate::{Member, PATIENCE, Setup, Usage};

const PEERS: usize = 64;
/// Two rounds of keep-alive messages, at the default `peer_timeout`.
const IDLE: Duration = Duration::from_secs(5);

pub(super) fn idle_peers(setup: &Setup) -> Vec<Row> {
    let geometry = Geometry { blocks: 1, ..QWEN };
    let hubs = Pair::start(setup, geometry);
    let usage = || [&hubs.producer, &hubs.consumer].map(|hub| hub.process(Member::Rank).usage());
    let alone = usage();
    let meet = |_| {
        let peer = start(setup, geometry);
        let consuming = Pair { producer: hubs.producer.clone(), consumer: peer.clone() };
        let producing = Pair { producer: peer.clone(), consumer: hubs.consumer.clone() };
        for pair in [consuming, producing] {
            pair.touch(&[0]);
            pair.repeat(1, 1);
        }
        peer
    };
    let _peers: Vec<_> = (0..PEERS).map(meet).collect();
    let before = usage();
    std::thread::sleep(IDLE);
    let after = usage();

    let rows = |(side, name): (usize, &str)| {
        let Usage { busy, private_bytes, descriptors, threads, .. } = after[side];
        let percent = 100.0 * (busy - before[side].busy).div_duration_f64(IDLE);
        let added_kib = private_bytes.saturating_sub(alone[side].private_bytes) >> 10;
        [
            Row::new(format!("An idle {name} with 64 peers"), format!("{percent:.2}% of a core"))
                .goal("under 1%", percent < 1.0),
            Row::new(
                "Memory that they add; all its descriptors and threads",
                format!("{added_kib} KiB; {descriptors}; {threads}"),
            ),
        ]
    };
    ["producer", "consumer"].into_iter().enumerate().flat_map(rows).collect()
}

/// The engines run in this process, so that no pipe is timed.
pub(super) fn many_holds(setup: &Setup) -> [Row; 3] {
    const BATCH: u32 = 200;
    let mut spec = setup.spec(Role::Solo);
    spec.config.lease = PATIENCE;
    let (consumer, _) = host::start(&spec);
    let producers = [1000, 100_000].map(|holds| {
        let (producer, _) = host::start(&spec);
        (0..holds).for_each(|_| _ = offer(&producer));
        assert_eq!(producer.status().unwrap().hold_count, holds);
        producer
    });
    let cycle = |producer: &Engine| {
        let began = Instant::now();
        (0..BATCH).for_each(|_| consumer.give_up(&offer(producer)).unwrap());
        for _ in 0..BATCH {
            let event = producer.wait(PATIENCE);
            assert!(matches!(event, Some(Event::Released { cause: ReleaseCause::GivenUp, .. })));
        }
        began.elapsed() / BATCH
    };
    // In turns, so that the machine's moods fall on both alike.
    let rounds: Vec<_> = (0..101).map(|_| producers.each_ref().map(cycle)).collect();
    let [few, many] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side])));
    [
        Row::new("An offer and its release by a peer, among 1,000 holds (one process)", time(few)),
        Row::new("The same among 100,000", time(many))
            .goal("flat: within a quarter of that", many < few + few / 4),
        memory_per_hold(setup),
    ]
}

fn memory_per_hold(setup: &Setup) -> Row {
    const HOLDS: u64 = 10_000;
    let pair = Pair::untouched(setup, setup.geometry);
    let (producer, blocks) =
        (pair.producer.process(Member::Rank), Vec::from_iter(0..CHAT_BLOCKS as u32));
    let before = producer.usage().private_bytes;
    (0..HOLDS).for_each(|_| _ = pair.offer(&blocks, &blocks));
    let bytes = (producer.usage().private_bytes - before) / HOLDS;
    Row::new("Memory for a hold of 128 blocks", format!("{bytes} B"))
}

fn offer(engine: &Engine) -> Ticket {
    let (tokens, blocks) =
        (CHAT_BLOCKS as u32 * QWEN.block_tokens, (0..CHAT_BLOCKS as u32).collect());
    engine.offer(Offer::new("request", tokens, Digest::of(b"prompt"), vec![blocks])).unwrap()
}
