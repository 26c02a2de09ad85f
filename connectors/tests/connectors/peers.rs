//! Offload stores that load from each other.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Setup, Stage};
use kvferry_connectors::{
    ConnectorRegistry, OffloadConnector, StackConfig, TransferConnector, metric,
};
use kvferry_engine::config::{ByteSize, Secret};
use kvferry_engine::layout::GroupKind;
use kvferry_engine::transport::TransportError;
use kvferry_engine::{Desk, Engine, EngineConfig, Role, telemetry};
use kvferry_mock::{Gate, Mock, Script};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{engine_config, labelled, transports};
use crate::tiers::{self, BLOCK_BYTES, by_tier, disk, flush, hit, start, store, text, weights};

/// An address that nothing listens on. Each has a host of its own, so no other test takes its port.
pub fn address() -> SocketAddr {
    let host = [127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)];
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

fn listening(address: SocketAddr) -> EngineConfig {
    let mut config = engine_config();
    config.listen = address.to_string();
    config
}

pub fn holder(store: OffloadConnector, mock: &Mock, setup: Setup) -> (Host, SocketAddr) {
    let address = address();
    (start(&store.engine(listening(address), transports(mock)), setup), address)
}

pub fn asker(store: OffloadConnector, peers: &[SocketAddr], mock: &Mock, setup: Setup) -> Host {
    let store = store.engine(engine_config(), transports(mock));
    let mut host = start(&store.peers(peers.iter().map(SocketAddr::to_string)), setup);
    await_usable(&mut host, peers.len() as u64);
    host
}

fn await_usable(host: &mut Host, peers: u64) {
    host.step_until(|host| host.stat("offload", metric::USABLE_PEERS) == peers);
}

/// Waits without a step, as an idle server would.
fn await_unpinned(host: &Host) {
    for _ in 0..60_000 {
        if host.stat("offload", metric::PINNED_BLOCKS) == 0 {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("blocks stay pinned");
}

#[test]
fn a_prefix_comes_from_an_idle_peers_memory_or_disk_in_any_split() {
    for setup in [Setup::dense as fn(u32) -> Setup, Setup::hybrid] {
        for (holders, askers) in [(1, 2), (2, 1), (4, 2)] {
            let (folder, mock) = (tempdir().unwrap(), Mock::new());
            let (mut peer, at) =
                holder(store(1 << 20).disk(disk(folder.path())), &mock, setup(holders));
            hit(&mut peer, text(0));
            peer.reset();
            hit(&mut peer, text(1));
            let mut host = asker(store(1 << 20), &[at], &mock, setup(askers));
            assert_eq!([0, 1, 2].map(|it| hit(&mut host, text(it))[2]), [160, 160, 0]);
            assert_eq!(hit(&mut host, text(0)), [160, 0, 0]);
            assert_eq!(labelled(&host, telemetry::PULLS, "mock"), 2 * u64::from(askers));
            await_unpinned(&peer);
            assert!(peer.stat("offload", metric::SHARED_BLOCKS) >= 20);
            assert_eq!(host.stat("offload", metric::PEER_FAILURES), 0);
        }
    }
}

#[test]
fn blocks_of_another_size_are_shared_under_equal_hashes() {
    let setup = |tokens| {
        let mut setup = Setup::new(2, &[(GroupKind::Full, tokens)]);
        setup.instance.hash_tokens = 8;
        setup
    };
    for (theirs, ours, expected) in [(8, 32, 128), (48, 16, 144)] {
        let mock = Mock::new();
        let (mut peer, at) = holder(store(1 << 20), &mock, setup(theirs));
        hit(&mut peer, 0..150);
        assert_eq!(hit(&mut asker(store(1 << 20), &[at], &mock, setup(ours)), 0..200)[2], expected);
    }
}

#[test]
fn hits_are_per_block_and_each_source_goes_on_where_the_last_has_stopped() {
    let (folder, mock) = (tempdir().unwrap(), Mock::new());
    let (mut short, first) = holder(store(1 << 20), &mock, Setup::dense(1));
    let (mut long, second) = holder(store(1 << 20), &mock, Setup::dense(2));
    hit(&mut short, 0..80);
    hit(&mut long, (0..120).chain(7000..7050));
    let own = store(1 << 20).disk(disk(folder.path()));
    hit(&mut start(&own, Setup::dense(1)), 0..50);
    let mut host = asker(own, &[first, second], &mock, Setup::dense(1));
    let served = host.serve(Prompt::new("request", text(0)).having([16]));
    assert_eq!(by_tier(&served), [0, 32, 64]);
    flush(&mut host);
    assert_eq!([&short, &long].map(|it| it.stat("offload", telemetry::OFFERS)), [0, 1]);
}

#[test]
fn a_long_prefix_comes_in_offers_that_fit_the_quota_and_what_fits_none_is_refused() {
    let mock = Mock::new();
    for (quota_blocks, tokens, offers) in [(16, 160, 5), (1, 160, 10), (0, 0, 0)] {
        let quota = ByteSize(quota_blocks * BLOCK_BYTES);
        let (mut peer, at) = holder(store(1 << 20).peer_quota(quota), &mock, Setup::dense(1));
        hit(&mut peer, text(0));
        let mut host = asker(store(1 << 20), &[at], &mock, Setup::dense(2));
        assert_eq!(hit(&mut host, text(0)), [0, 0, tokens]);
        assert_eq!(peer.stat("offload", telemetry::OFFERS), offers);
        assert_eq!(labelled(&host, metric::PEER_FAILURES, "overloaded"), u64::from(tokens == 0));
        await_unpinned(&peer);
    }
}

#[test]
fn an_asker_with_little_memory_takes_what_fits_and_twins_pull_once() {
    let mock = Mock::new();
    let (mut peer, at) = holder(store(1 << 20), &mock, Setup::dense(1));
    hit(&mut peer, text(0));
    let mut small = asker(store(4 * BLOCK_BYTES), &[at], &mock, Setup::dense(1));
    assert_eq!(hit(&mut small, text(0)), [0, 0, 64]);

    let mut host = asker(store(1 << 20), &[at], &mock, Setup::dense(1));
    let ids = ["a", "b", "c", "d", "e", "f"];
    ids.iter().for_each(|id| host.submit(Prompt::new(*id, text(0))));
    flush(&mut host);
    assert_eq!(ids.map(|id| host.served(id).loaded_tokens()), [160; 6]);
    assert_eq!(host.stat("offload", telemetry::PULLS), 1);
    await_unpinned(&peer);
}

/// vllm-project/vllm#56823.
#[test]
fn a_dead_or_silent_peer_costs_one_request_a_little_and_later_ones_nothing() {
    let mock = Mock::new();
    let never_greets = TcpListener::bind(address()).unwrap();
    let desk = Desk::default();
    let _unanswered = desk.attend();
    let never_answers = Engine::builder(listening(address())).role(Role::Scheduler { ranks: 1 });
    let never_answers = never_answers.desk(desk).start().unwrap();
    let silent = [never_greets.local_addr().unwrap(), never_answers.address()];
    let impatient = || store(1 << 20).ask_timeout(Duration::from_secs(2));

    let mut host = asker(impatient(), &silent, &mock, Setup::dense(1));
    assert_eq!(hit(&mut host, text(0)), [0; 3]);
    host.submit(Prompt::new("later", text(1)));
    host.step();
    assert_eq!(host.stage("later"), Stage::Running);
    flush(&mut host);
    assert_eq!(labelled(&host, metric::PEER_FAILURES, "peer_lost"), 2);

    let (mut peer, at) = holder(store(1 << 20), &mock, Setup::dense(1));
    hit(&mut peer, 0..100);
    let mut host = asker(impatient(), &[silent[0], silent[1], at], &mock, Setup::dense(1));
    assert_eq!(hit(&mut host, text(0)), [0, 0, 96]);
}

#[test]
fn a_peer_that_starts_late_or_again_is_found_and_an_instance_does_not_ask_itself() {
    let (mock, own, other) = (Mock::new(), address(), address());
    let sharing = |at| store(1 << 20).engine(listening(at), transports(&mock));
    let mut host =
        start(&sharing(own).peers([own, other].map(|it| it.to_string())), Setup::dense(1));
    for number in 0..2 {
        hit(&mut host, text(10 + number));
        await_usable(&mut host, 0);
        let mut peer = start(&sharing(other), Setup::dense(2));
        hit(&mut peer, text(number));
        await_usable(&mut host, 1);
        assert_eq!(hit(&mut host, text(number)), [0, 0, 160]);
    }
}

/// vllm-project/vllm#49261 and #42695, and LMCache/LMCache#1139.
#[test]
fn other_weights_hashes_and_secrets_share_nothing() {
    let mock = Mock::new();
    let (mut peer, at) = holder(store(1 << 20), &mock, Setup::dense(1));
    hit(&mut peer, text(0));
    let mut host = asker(store(1 << 20), &[at], &mock, Setup::dense(1));
    host.identify(&weights("second"));
    assert_eq!(hit(&mut host, text(0)), [0; 3]);
    await_usable(&mut host, 0);

    peer.reset();
    peer.identify(&weights("second"));
    hit(&mut peer, text(1));
    await_usable(&mut host, 1);
    assert_eq!(hit(&mut host, text(1)), [0, 0, 160]);

    let (mut seeded, mut stranger) = (Setup::dense(1), engine_config());
    seeded.instance.hashing = "another seed".into();
    stranger.secret = Some(Secret::new("not the secret that the peer has"));
    for (config, setup) in [(engine_config(), seeded), (stranger, Setup::dense(1))] {
        let store = store(1 << 20).engine(config, transports(&mock)).peers([at.to_string()]);
        let mut host = Host::start(&store, setup).unwrap();
        host.identify(&weights("second"));
        assert_eq!(hit(&mut host, text(1)), [0; 3]);
        await_usable(&mut host, 0);
    }
}

/// vllm-project/vllm#49820.
#[test]
fn blocks_that_go_between_two_offers_are_refused_at_once_and_nothing_stays_pinned() {
    let mock = Mock::new();
    let quota = ByteSize(16 * BLOCK_BYTES);
    let (mut peer, at) = holder(store(1 << 20).peer_quota(quota), &mock, Setup::dense(1));
    hit(&mut peer, text(0));
    let mut host = asker(store(1 << 20), &[at], &mock, Setup::dense(1));
    let gate = Gate::new();
    for script in [Script::new(), Script::new(), Script::new().wait(&gate)] {
        mock.next_read(script);
    }
    host.submit(Prompt::new("request", text(0)));
    host.step_until(|_| gate.arrivals() == 1);
    // All that is not on offer is forgotten, and written over.
    peer.reset();
    peer.serve(Prompt::new("other", text(1)));
    peer.step_until(|peer| peer.live().is_empty());
    gate.open();
    flush(&mut host);
    assert_eq!(by_tier(host.served("request")), [0, 0, 96]);
    await_unpinned(&peer);
}

#[test]
fn a_pull_that_fails_or_hangs_is_a_miss_and_its_slots_wait_for_its_end() {
    let (cut, gate) = (TransportError::Failed("cut".into()), Gate::new());
    for script in [Script::new().copy(300).fail(cut), Script::new().copy(300).wait(&gate)] {
        let mock = Mock::new();
        let (mut peer, at) = holder(store(1 << 20), &mock, Setup::dense(1));
        (0..2).for_each(|number| _ = hit(&mut peer, text(number)));
        let impatient = store(1 << 20).load_timeout(Duration::from_secs(2));
        let mut host = asker(impatient, &[at], &mock, Setup::dense(1));
        mock.every_read(script);
        assert_eq!(by_tier(&host.serve(Prompt::new("first", text(0)))), [0; 3]);
        assert_eq!(host.stat("offload", metric::PEER_FAILURES), 1);
        if gate.arrivals() > 0 {
            assert!(host.stat("offload", metric::PINNED_BLOCKS) >= 10);
            gate.open();
        }
        mock.every_read(Script::new());
        flush(&mut host);
        await_usable(&mut host, 1);
        assert_eq!(hit(&mut host, text(1)), [0, 0, 160]);
        await_unpinned(&peer);
    }
}

#[test]
fn a_request_whose_adapter_is_reloaded_while_it_waits_for_a_peer_is_the_new_ones() {
    let (mock, gate) = (Mock::new(), Gate::new());
    let (mut peer, at) = holder(store(1 << 20), &mock, Setup::dense(1));
    peer.serve(tiers::adapted("first", "old"));
    flush(&mut peer);
    let mut host = asker(store(1 << 20), &[at], &mock, Setup::dense(1));
    mock.next_read(Script::new().wait(&gate));
    tiers::reload_adapter_in_a_fetch(&mut host, || gate.arrivals() > 0, || gate.open());
    await_unpinned(&peer);
}

#[test]
fn an_asker_that_dies_leaves_nothing_pinned() {
    let (mock, gate) = (Mock::new(), Gate::new());
    let (mut peer, at) = holder(store(1 << 20), &mock, Setup::dense(2));
    hit(&mut peer, text(0));
    let mut host = asker(store(1 << 20), &[at], &mock, Setup::dense(1));
    mock.every_read(Script::new().wait(&gate));
    host.submit(Prompt::new("request", text(0)));
    host.step_until(|_| gate.arrivals() > 0);
    assert_eq!(peer.stat("offload", metric::PINNED_BLOCKS), 10);
    drop(host);
    await_unpinned(&peer);
}

#[test]
fn a_stack_answers_peers_at_the_address_that_its_transfer_listens_on() {
    let (mock, at, folder) = (Mock::new(), address(), tempdir().unwrap());
    let stack = |listen: String, offload: Value| {
        let connectors = json!([offload, {"kind": "transfer"}, {"kind": "offload", "size": 4096}]);
        let config = StackConfig::from_value(&json!({"listen": listen, "connectors": connectors}));
        let stack = ConnectorRegistry::new(transports(&mock)).build(&config.unwrap()).unwrap();
        let mut host = Host::start(&*stack, Setup::dense(2)).unwrap();
        host.identify(&weights("first"));
        host
    };
    let mut peer = stack(at.to_string(), json!({"kind": "offload", "size": "1MiB"}));
    hit(&mut peer, text(0));
    let offload = json!({
        "kind": "offload", "size": "1MiB", "disk": {"path": folder.path(), "size": "1GiB"},
        "peers": [format!("{at} ")], "peer_quota": "1MB", "ask_timeout": "40s", "load_timeout": "40s",
    });
    let mut host = stack("127.0.0.1:0".into(), offload);
    await_usable(&mut host, 1);
    assert_eq!(hit(&mut host, text(0)), [0, 0, 160]);
    assert_eq!(host.stat("offload", metric::DISK_SAVED_BLOCKS), 10);
}

#[test]
fn a_store_that_needs_no_address_leaves_it_to_a_connector_that_is_not_built_in() {
    let (mock, at) = (Mock::new(), address());
    let registry = ConnectorRegistry::new(transports(&mock)).with("own", |context| {
        let (config, transports) = (context.engine.clone(), context.transports.clone());
        Ok(Box::new(TransferConnector::new(config, transports, context.role)))
    });
    let connectors = json!([{"kind": "offload", "size": "1MiB"}, {"kind": "own"}]);
    let config = StackConfig::from_value(&json!({"listen": at, "connectors": connectors}));
    let mut host =
        Host::start(&*registry.build(&config.unwrap()).unwrap(), Setup::dense(1)).unwrap();
    assert_eq!([0, 0].map(|number| hit(&mut host, text(number))[0]), [0, 160]);
}

#[test]
fn a_peer_that_trickles_does_not_keep_a_request_for_long() {
    let mock = Mock::new();
    let (mut peer, at) =
        holder(store(1 << 20).peer_quota(ByteSize(BLOCK_BYTES)), &mock, Setup::dense(1));
    hit(&mut peer, 0..1600);
    let mut host = asker(
        store(1 << 20).load_timeout(Duration::from_millis(200)),
        &[at],
        &mock,
        Setup::dense(1),
    );
    mock.every_read(Script::new().sleep(Duration::from_millis(50)));
    assert!(hit(&mut host, 0..1600)[2] <= 60 * 16);
    await_unpinned(&peer);
}
