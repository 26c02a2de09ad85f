//! How pulls fare beside each other.

use std::time::{Duration, Instant};

use super::pair::{Pair, shuffled};
use super::{CHAT_BLOCKS, QWEN, Row, SHORT_BLOCKS, median, time};

/// The gibibyte of `long`, in the smaller pieces of the cache that `short` is defined on.
const LONG_BLOCKS: usize = 2341;
const CONSUMERS: usize = 8;
const PULLS_EACH: usize = 8;

pub(super) fn short_behind_long(pair: &Pair) -> [Row; 3] {
    let alone = pair.repeat(SHORT_BLOCKS, 201).elapsed;
    let behind = |head_start_ms| {
        let blocks = shuffled(&pair.consumer);
        let short = pair.prepare(&blocks[..SHORT_BLOCKS]);
        let long = pair.prepare(&blocks[SHORT_BLOCKS..][..LONG_BLOCKS]);
        let (began, pulling) = (Instant::now(), pair.pull(&long));
        std::thread::sleep(Duration::from_millis(head_start_ms));
        let (issued_after, pulled) = (began.elapsed(), pair.pull(&short).wait());
        assert!(issued_after < pulling.wait().elapsed, "the long pull was over too soon");
        pair.check(&short.0.pages);
        pair.check(&long.0.pages[..CHAT_BLOCKS]);
        pulled.elapsed
    };
    let all: Vec<_> = (0..15).map(behind).collect();
    let (slowest, behind) = (*all.iter().max().unwrap(), median(all));
    [
        Row::new("A `short` pull", time(alone)),
        Row::new("The same behind 1 GiB from the same peer", time(behind))
            .goal("five times that, plus 2 ms", behind <= 5 * alone + Duration::from_millis(2)),
        Row::new("The slowest of those 15", time(slowest)),
    ]
}

/// The clock runs from the first pull's call to the last one's event. Single pulls are timed
/// before each round.
pub(super) fn many_consumers(pair: &Pair) -> [Row; 1] {
    let start = |_| pair.with_new_consumer((PULLS_EACH * CHAT_BLOCKS) as u32);
    let pairs: Vec<_> = (0..CONSUMERS).map(start).collect();
    let round = |round: usize| {
        let alone = pair.repeat(CHAT_BLOCKS, 15).elapsed;
        let prepare = |pair: &Pair| -> Vec<_> {
            shuffled(&pair.consumer).chunks(CHAT_BLOCKS).map(|it| pair.prepare(it)).collect()
        };
        let work: Vec<_> = pairs.iter().map(|pair| (pair, prepare(pair))).collect();
        let began = Instant::now();
        std::thread::scope(|scope| {
            for (pair, claims) in &work {
                scope.spawn(|| {
                    let pulls: Vec<_> = claims.iter().map(|claim| pair.pull(claim)).collect();
                    pulls.into_iter().for_each(|pull| _ = pull.wait());
                });
            }
        });
        let elapsed = began.elapsed();
        work.iter().for_each(|(pair, claims)| pair.check(&claims[round].0.pages));
        [alone, elapsed / (CONSUMERS * PULLS_EACH) as u32]
    };
    let rounds: Vec<_> = (0..7).map(round).collect();
    let [alone, together] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side])));
    let gb_per_s = (QWEN.block_bytes() * CHAT_BLOCKS as u64) as f64 / together.as_secs_f64() / 1e9;
    let percent = 100.0 * alone.div_duration_f64(together);
    let figure = format!("{gb_per_s:.1} GB/s, {percent:.0}%");
    [Row::new("64 `chat` pulls at once from 8 consumers", figure)
        .goal("above 80% of one pull's rate", percent > 80.0)]
}
