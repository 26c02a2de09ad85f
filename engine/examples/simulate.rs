//! Runs the simulator over a range of seeds: `simulate COUNT [FIRST]`. With a count of 1 it prints
//! every step, which is how a failing seed is replayed.

use std::error::Error;

use kvferry_engine::testing::simulator::{Tally, run};

fn main() -> Result<(), Box<dyn Error>> {
    let number = |index| std::env::args().nth(index).map(|text| text.parse::<u64>()).transpose();
    let count = number(1)?.ok_or("usage: simulate COUNT [FIRST]")?;
    let first = number(2)?.unwrap_or(0);
    if count == 1 {
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).without_time().init();
    }
    let mut tally = Tally::new();
    for seed in (first..).take(usize::try_from(count)?) {
        run(seed, None, &mut tally).map_err(|violation| violation.to_string())?;
    }
    println!("{count} seeds kept every promise");
    for ((what, kind), times) in tally {
        println!("{times:>10} {what}: {kind}");
    }
    Ok(())
}
