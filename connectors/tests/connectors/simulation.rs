//! Random stacks under random traffic. `KVFERRY_SEEDS=100..200` runs other seeds.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use kvferry_connectors::testing::simulate;
use kvferry_connectors::{
    Bidirectional, Connector, MultiConnector, TransferConnector, TransferMode, TransferRole,
};
use kvferry_engine::transport::TransportError;
use kvferry_mock::{Mock, Script};

use crate::support::{engine_config, offload, transfer, transfer_as, transports};

/// A side that is aborted or reset just as the other is preempted tells that nothing, so some
/// waits here end only by a timeout.
fn pushing(mock: &Mock) -> TransferConnector {
    let mut config = engine_config();
    (config.lease, config.key_timeout) = (Duration::from_millis(500), Duration::from_millis(500));
    let connector = TransferConnector::new(config, transports(mock), TransferRole::Both);
    connector.mode(TransferMode::Push)
}

fn both_ways(connector: TransferConnector) -> Box<dyn Connector> {
    let mut bidirectional = Bidirectional::on();
    bidirectional.recompute_threshold = 8;
    Box::new(connector.bidirectional(bidirectional))
}

/// One transfer and up to two stores, some of them tiny, in any order and nesting.
fn stack(random: &mut Rng, transfer: Box<dyn Connector>) -> Box<dyn Connector> {
    let stores = (0..random.u8(..3)).map(|_| offload(1024 << random.u8(..8)));
    let mut children: Vec<_> = stores.chain([transfer]).collect();
    random.shuffle(&mut children);
    while children.len() > 1 || random.u8(..4) == 0 {
        let start = random.usize(..children.len());
        let nested = children.drain(start..random.usize(start + 1..=children.len())).collect();
        children.insert(start, Box::new(MultiConnector::new(nested)));
    }
    children.remove(0)
}

fn faulty(random: &mut Rng) -> Mock {
    let mock = Mock::new();
    for _ in 0..100 {
        let script = Script::new().copy(random.u64(..200));
        mock.next_read(match random.u8(..12) {
            0 => script.fail(TransportError::Failed("cut".into())),
            1..4 => script.sleep(Duration::from_millis(2)).ignoring_cancel(),
            _ => script,
        });
    }
    mock
}

#[test]
fn random_stacks_keep_bytes_right_complete_once_and_hold_nothing() {
    run_seeds(transfer, false, false);
}

#[test]
fn random_stacks_that_push_do_so_too() {
    run_seeds(|mock| Box::new(pushing(mock)), true, false);
}

#[test]
fn random_stacks_that_load_back_from_decode_do_so_too() {
    run_seeds(|mock| both_ways(transfer_as(TransferRole::Both, mock)), false, true);
}

#[test]
fn random_stacks_that_push_and_load_back_do_so_too() {
    run_seeds(|mock| both_ways(pushing(mock)), true, true);
}

fn run_seeds(transfer: fn(&Mock) -> Box<dyn Connector>, pushes: bool, returns: bool) {
    let usual = if returns { "0..6" } else { "0..12" };
    let seeds = std::env::var("KVFERRY_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").expect("KVFERRY_SEEDS is FIRST..END");
    let (mut loaded, mut failed, mut concurrent) = (BTreeMap::<_, u32>::new(), 0, 0);
    let mut returned = 0;
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut random = Rng::with_seed(!seed);
        let mock = faulty(&mut random);
        let [prefill, decode] = [(); 2].map(|()| stack(&mut random, transfer(&mock)));
        let summary = simulate(seed, &*prefill, &*decode);
        summary
            .loaded_tokens
            .into_iter()
            .for_each(|(name, n)| *loaded.entry(name).or_default() += n);
        failed += summary.failed_loads;
        concurrent += summary.concurrent_tokens;
        returned += summary.returned_tokens;
    }
    println!(
        "loaded {loaded:?}, {concurrent} concurrently, {returned} back, and {failed} loads failed"
    );
    // A single seed that is replayed need not exercise everything.
    assert!(seeds != usual || (loaded.len() == 2 && failed > 0 && (concurrent > 0) == pushes));
    assert!(seeds != usual || (returned > 0) == returns);
}
