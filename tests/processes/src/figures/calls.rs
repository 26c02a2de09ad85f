//! What a call, and the first request to a peer, cost the host.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use kvferry_engine::Role;

use super::pair::{Pair, Times, shuffled};
use super::{Row, median, time};
use crate::Setup;
use crate::host::{self, Geometry};

const LLAMA_70B: Geometry =
    Geometry { layers: 80, heads: 8, cell_bytes: 512, block_tokens: 16, blocks: 0 };

pub(super) fn serving_thread(setup: &Setup, chat: Times) -> [Row; 3] {
    const POLLS: u32 = 1000;
    let (engine, _) = host::start(&setup.spec(Role::Solo));
    let poll = median((0..101).map(|_| {
        let began = Instant::now();
        (0..POLLS).for_each(|_| _ = black_box(engine.poll()));
        began.elapsed() / POLLS
    }));
    [("`offer`", chat.offer_call), ("`pull`", chat.pull_call), ("an empty `poll`", poll)].map(
        |(name, took)| {
            Row::new(format!("The call of {name}"), time(took))
                .goal("under 0.5% of a `chat` pull", took < chat.elapsed / 200)
        },
    )
}

/// nixl#1978. A claim and a pull of one block between new processes, less the same once more.
pub(super) fn first_contact(setup: &Setup, chat: Duration) -> [Row; 2] {
    [(1000, "1,000"), (187_000, "187,000")].map(|(blocks, label)| {
        let added = median((0..9).map(|_| {
            let pair = Pair::untouched(setup, Geometry { blocks, ..LLAMA_70B });
            let last = [blocks - 1];
            pair.touch(&last);
            let once = || {
                let offered = pair.offer(&last, &last);
                let elapsed = pair.claim_and_pull(&offered).wait().elapsed;
                pair.check(&offered.pages);
                elapsed
            };
            once().saturating_sub(median([once(), once(), once()]))
        }));
        Row::new(format!("First contact adds, Llama-3.1-70B with {label} blocks"), time(added))
            .goal("under a `chat` pull", added < chat)
    })
}

pub(super) fn many_pieces(setup: &Setup) -> [Row; 3] {
    let call = |what, took| {
        Row::new(format!("The call of `pull` for {what}"), time(took))
            .goal("under 1 ms", took < Duration::from_millis(1))
    };
    // nixl#1514: 80 layers, whose keys and values lie apart, of 118 blocks.
    let layered = Pair::start(
        setup,
        Geometry { layers: 160, heads: 1, cell_bytes: 256, block_tokens: 16, blocks: 256 },
    );
    let layered = call("18,880 pieces in 118 blocks", layered.repeat(118, 21).pull_call);

    // nixl#176, at its worst: every piece is a block of its own, which has to be named.
    let geometry =
        Geometry { layers: 1, heads: 8, cell_bytes: 512, block_tokens: 16, blocks: 15_000 };
    let pair = Pair::start(setup, geometry);
    let scattered = pair.repeat(geometry.blocks as usize, 7).pull_call;
    let before = socket_bytes(&pair);
    pair.pull(&pair.prepare(&shuffled(&pair.consumer))).wait();
    pair.producer.drain();
    let over_tcp = setup.config.transports == ["tcp"];
    let payload = if over_tcp { geometry.block_bytes() * u64::from(geometry.blocks) } else { 0 };
    let control = socket_bytes(&pair) - before - payload;
    [
        layered,
        call("1 GB in 15,000 blocks", scattered),
        Row::new("Bytes on sockets beside that payload", format!("{} kB", control / 1000)),
    ]
}

/// What both ends of the producer's connections have received, by the kernel's count.
fn socket_bytes(pair: &Pair) -> u64 {
    let host = pair.producer.address().ip();
    let filter = format!("src {host} or dst {host}");
    let listing = Command::new("ss").args(["-tinH", &filter]).output().expect("`ss`, of iproute2");
    assert!(listing.status.success(), "{listing:?}");
    let listing = String::from_utf8(listing.stdout).unwrap();
    let counts = listing.split_whitespace().filter_map(|word| word.strip_prefix("bytes_received:"));
    counts.map(|count| count.parse::<u64>().unwrap()).sum()
}
