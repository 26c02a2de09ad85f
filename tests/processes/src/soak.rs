//! A long run without faults, after which nothing may be held and nothing may have grown.

use std::path::Path;
use std::time::Instant;

use crate::host::Geometry;
use crate::{Flow, Process, Setup, Tally, Usage};

/// The first of these is the warm-up, in which the engines' bounded records fill.
const ROUNDS: u64 = 5;
/// Room for the allocator's whims. In 100,000 handoffs, a leak of 16 bytes for each exceeds it.
const GROWTH_BYTES: u64 = 512 << 10;

/// Runs this many handoffs between two producers and two consumers, and prints what became of them.
pub fn run(program: &Path, handoffs: u64) {
    let start = |name, transports: &[&str], ranks| {
        let mut setup = Setup::new(program, transports);
        setup.geometry = Geometry { cell_bytes: 64, ..setup.geometry };
        setup.start(name, ranks)
    };
    let both = ["shm", "tcp"];
    let producers = [start("prefill TP1", &both, 1), start("prefill TP2", &both, 2)];
    let consumers =
        [start("decode TP1 on tcp", &["tcp"], 1), start("decode TP2 on shm", &["shm"], 2)];
    let instances = || producers.iter().chain(&consumers);
    let processes: Vec<_> = instances().flat_map(|instance| instance.processes()).collect();
    let flows_of = |producer| consumers.iter().map(move |consumer| Flow::new(producer, consumer));
    let mut flows: Vec<_> = producers.iter().flat_map(flows_of).collect();

    let began = Instant::now();
    let share = handoffs.div_ceil(ROUNDS * flows.len() as u64);
    let round = |_| {
        flows.iter_mut().for_each(|flow| flow.begin(share));
        for tally in flows.iter_mut().map(Flow::join) {
            assert_eq!(tally.last_fault, None, "{tally:?}");
        }
        instances().for_each(|instance| instance.drain());
        processes.iter().map(|process| process.usage()).collect::<Vec<_>>()
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let tallies: Vec<_> = flows.iter().map(Flow::tally).collect();
    let total: u64 = tallies.iter().map(|tally| tally.handoffs).sum();
    println!("{total} handoffs in {:.0?}, and no hold is left.\n", began.elapsed());
    for Tally { handoffs, loaded, failed, released, .. } in &tallies {
        println!("- {handoffs}: loaded {loaded:?}, failed {failed:?}, released {released:?}");
    }

    println!("\n| After each of {ROUNDS} rounds | Memory, KiB | Descriptors | Threads |");
    println!("|---|---|---|---|");
    let history = |index: usize| rounds.iter().map(|round| round[index]).collect::<Vec<_>>();
    let grown = processes.iter().enumerate().filter(|(index, it)| !report(it, &history(*index)));
    let grown: Vec<_> = grown.map(|(_, process)| process.name()).collect();
    assert!(grown.is_empty(), "these have grown since the first round: {grown:?}");
    instances().for_each(|instance| instance.finish());
}

/// Prints a process's row, and returns whether it is flat.
fn report(process: &Process, history: &[Usage]) -> bool {
    let cell = |figure: fn(&Usage) -> u64| {
        history.iter().map(|usage| figure(usage).to_string()).collect::<Vec<_>>().join(", ")
    };
    println!(
        "| {} | {} | {} | {} |",
        process.name(),
        cell(|usage| usage.private_bytes >> 10),
        cell(|usage| usage.descriptors as u64),
        cell(|usage| usage.threads as u64)
    );
    let (first, last) = (history[0], history[history.len() - 1]);
    last.private_bytes <= first.private_bytes + GROWTH_BYTES
        && last.descriptors <= first.descriptors
        && last.threads <= first.threads
}
