//! Benchmarks of kvferry's copies on a GPU, and of their cost to the host.

mod calls;
mod offload;
mod pool;
mod sweep;

use std::time::{Duration, Instant};

use clap::{Parser, Subcommand, ValueEnum};
use kvferry::cli::Workload;

/// Untimed rounds, in which connections are made and events are created.
const WARM_UPS: u32 = 2;

#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    command: Command,
    /// How many times to time each thing
    #[arg(long, global = true, default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rounds: u32,
}

#[derive(Subcommand)]
enum Command {
    /// Count driver calls, launches and host time for each workload. Needs no GPU
    Calls,
    /// Time the offload connector beside one contiguous copy. Prints a line of JSON per workload
    Offload,
    /// Time copies of scattered pieces. Prints a line of JSON per direction and size
    Sweep {
        /// How much each copy moves
        #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u64).range(2..=1024))]
        mebibytes: u64,
    },
}

fn main() -> anyhow::Result<()> {
    let Args { command, rounds } = Args::parse();
    let mut workloads = Workload::value_variants().iter().copied();
    match command {
        Command::Calls => calls::report(workloads, rounds),
        Command::Offload => workloads.try_for_each(|workload| offload::report(workload, rounds)),
        Command::Sweep { mebibytes } => sweep::report(mebibytes << 20, rounds),
    }
}

/// The median of what `measure` gives after the warm-up.
fn median<T: Ord + Copy, const N: usize>(
    rounds: u32,
    mut measure: impl FnMut() -> anyhow::Result<[T; N]>,
) -> anyhow::Result<[T; N]> {
    let samples = (0..WARM_UPS + rounds).map(|_| measure()).collect::<Result<Vec<_>, _>>()?;
    Ok(std::array::from_fn(|column| {
        let mut timed = Vec::from_iter(samples[WARM_UPS as usize..].iter().map(|it| it[column]));
        *timed.select_nth_unstable(rounds as usize / 2).1
    }))
}

fn timed<E>(work: impl FnOnce() -> Result<(), E>) -> Result<Duration, E> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn gb_per_s(bytes: u64, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / 1e9
}
