//! Random stacks under random traffic. `KVFERRY_SEEDS=100..200` runs other seeds.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use kvferry_connectors::testing::{simulate, simulate_sharing};
use kvferry_connectors::{
    Access, Bidirectional, Connector, DiskConfig, MultiConnector, TransferConnector, TransferMode,
    TransferRole,
};
use kvferry_engine::config::ByteSize;
use kvferry_engine::transport::TransportError;
use kvferry_mock::{Mock, Script};

use crate::peers::address;
use crate::support::{engine_config, offload, transfer, transfer_as, transports};
use crate::tiers;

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

#[test]
fn random_stacks_with_a_faulty_disk_and_each_other_as_peers_do_so_too() {
    let (seeds, is_usual) = seeds("0..10");
    let mut stored = BTreeMap::<_, u32>::new();
    for seed in seeds {
        let (mut random, folder) = (Rng::with_seed(!seed), tempfile::tempdir().unwrap());
        let (mock, addresses) = (faulty(&mut random), [(); 2].map(|()| address().to_string()));
        let [prefill, decode] = [0, 1].map(|side| {
            let mut config = engine_config();
            config.listen.clone_from(&addresses[side]);
            let path =
                folder.path().join(if seed % 2 == 0 { "both".into() } else { side.to_string() });
            let store = tiers::store(2048 << random.u8(..6)).disk(flaky_disk(&mut random, path));
            let store = store.engine(config, transports(&mock)).peers(addresses.clone());
            MultiConnector::new(vec![Box::new(store), transfer(&mock)])
        });
        let summary = simulate_sharing(seed, &prefill, &decode, &tiers::weights("first"));
        summary
            .stored_tokens
            .into_iter()
            .for_each(|(tier, n)| *stored.entry(tier).or_default() += n);
    }
    println!("{stored:?}");
    assert!(!is_usual || stored.len() == 3);
}

/// Some reads and writes are slow, some fail, and some do half and report success.
fn flaky_disk(random: &mut Rng, path: PathBuf) -> DiskConfig {
    let mut config = DiskConfig::new(path, ByteSize(1 << random.u8(18..23)));
    let random = Mutex::new(random.fork());
    config.script = Some(kvferry_connectors::Script(Arc::new(move |access, run| {
        let (Access::Read(len) | Access::Write(len)) = access;
        let luck = random.lock().unwrap().u8(..40);
        match luck {
            0 => Err(io::Error::other("refused")),
            1 => run(len / 8192 * 4096),
            2..6 => run(len).inspect(|()| std::thread::sleep(Duration::from_millis(3))),
            _ => run(len),
        }
    })));
    config
}

/// With whether they are the `usual` ones. A single seed that is replayed need not exercise everything.
fn seeds(usual: &str) -> (Range<u64>, bool) {
    let seeds = std::env::var("KVFERRY_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").expect("KVFERRY_SEEDS is FIRST..END");
    (first.parse().unwrap()..end.parse().unwrap(), seeds == usual)
}

fn run_seeds(transfer: fn(&Mock) -> Box<dyn Connector>, pushes: bool, returns: bool) {
    let (seeds, is_usual) = seeds(if returns { "0..6" } else { "0..12" });
    let (mut loaded, mut failed, mut concurrent) = (BTreeMap::<_, u32>::new(), 0, 0);
    let mut returned = 0;
    for seed in seeds {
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
    assert!(!is_usual || (loaded.len() == 2 && failed > 0 && (concurrent > 0) == pushes));
    assert!(!is_usual || (returned > 0) == returns);
}
