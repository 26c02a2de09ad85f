//! What a handoff costs the ledger, by the number of live holds, and what it costs the codec.

use criterion::{BenchmarkId, Criterion};
use kvferry_engine::testing::workbench::{BusyLedger, grant_round_trip};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for holds in [1_000, 10_000, 100_000] {
        let mut ledger = BusyLedger::new(holds);
        assert_eq!(ledger.hand_off() as u64, holds);
        criterion.bench_with_input(BenchmarkId::new("ledger", holds), &(), |bencher, ()| {
            bencher.iter(|| ledger.hand_off());
        });
    }
    for blocks in [128, 8192] {
        let mut round_trip = grant_round_trip(blocks);
        criterion.bench_with_input(BenchmarkId::new("codec", blocks), &(), |bencher, ()| {
            bencher.iter(&mut round_trip);
        });
    }
    criterion.final_summary();
}
