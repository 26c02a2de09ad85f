//! Long requests in blocks of one token, whose pieces are as small as any.

use std::time::{Duration, Instant};

use super::pair::{Claimed, Pair, shuffled};
use super::{Row, median, time};
use crate::host::{Geometry, Page};
use crate::{Member, Setup};

const TINY: Geometry = Geometry { layers: 61, heads: 1, cell_bytes: 4, block_tokens: 1, blocks: 0 };
const SHORT_TOKENS: usize = 64;
/// Filling every block would take longer than the pulls. This still writes every page of memory.
const FILLED_EVERY: u32 = 4096 / TINY.cell_bytes;
const ROUNDS: u32 = 15;

pub(super) fn long_tables(setup: &Setup) -> impl Iterator<Item = Row> {
    let sizes = [(100_000, "100,000"), (1_000_000, "1,000,000")];
    sizes.into_iter().flat_map(|(tokens, label)| long_table(setup, tokens, label))
}

/// One whole pull is timed. Each later one has a short pull beside it, and is then cancelled.
fn long_table(setup: &Setup, tokens: usize, label: &str) -> [Row; 6] {
    let blocks = (tokens + SHORT_TOKENS) as u32;
    let pair = Pair::untouched(setup, Geometry { blocks, ..TINY });
    let filled: Vec<_> = (0..blocks).step_by(FILLED_EVERY as usize).collect();
    pair.touch(&filled);
    let prepare_short = |targets: &[_]| pair.claim(pair.offer(&filled[..SHORT_TOKENS], targets));
    let timed = |claimed: &Claimed| {
        let elapsed = pair.pull(claimed).wait().elapsed;
        let is_filled = |page: &&Page| page.1.is_multiple_of(FILLED_EVERY.into());
        pair.check(&claimed.0.pages.iter().filter(is_filled).copied().collect::<Vec<_>>());
        elapsed
    };
    let targets = shuffled(&pair.consumer);
    let alone = median(targets.chunks(SHORT_TOKENS).take(101).map(|it| timed(&prepare_short(it))));
    let memory = || {
        [&pair.producer, &pair.consumer].map(|it| it.process(Member::Rank).usage().private_bytes)
    };
    let before = memory();
    let whole = timed(&pair.prepare(&targets[..tokens]));

    let round = |round| {
        let blocks = shuffled(&pair.consumer);
        let (short, long) = blocks.split_at(SHORT_TOKENS);
        let (short, long) = (prepare_short(short), pair.prepare(long));
        let pulling = pair.pull(&long);
        std::thread::sleep((whole / (4 * ROUNDS)).min(Duration::from_millis(20)) * round);
        let beside = timed(&short);
        let (memory, cancelled_at) = (memory(), Instant::now());
        assert!(pair.cancel(pulling), "the long pull was over too soon");
        let cancel = cancelled_at.elapsed();
        (beside, cancel, memory)
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let beside = median(rounds.iter().map(|round| round.0));
    let slowest = rounds.iter().map(|round| round.0).max().unwrap();
    let [producer, consumer] = [0, 1].map(|side| {
        rounds.iter().map(|round| round.2[side].saturating_sub(before[side])).max().unwrap() >> 20
    });
    [
        Row::new(format!("{label} tokens in blocks of one, 61 layers of 4 bytes"), time(whole)),
        Row::new(
            "The most that producer and consumer grow by",
            format!("{producer}, {consumer} MiB"),
        ),
        Row::new("The cancel of such a pull", time(median(rounds.iter().map(|round| round.1)))),
        Row::new("A pull of 64 tokens from that cache", time(alone)),
        Row::new("The same beside the long pull", time(beside))
            .goal("five times that, plus 2 ms", beside <= 5 * alone + Duration::from_millis(2)),
        Row::new(format!("The slowest of those {ROUNDS}"), time(slowest)),
    ]
}
