//! Offload stores that load from each other, while they are killed, stopped and renamed.

use std::net::TcpListener;
use std::time::Duration;

use kvferry_connectors::metric;
use kvferry_engine::telemetry;
use kvferry_processes::store::{Store, TEXT_TOKENS};
use kvferry_processes::{Network, Setup, eventually, own_loopback_address};
use tempfile::{NamedTempFile, tempdir};

use crate::on_each_transport;
use crate::scene::{NEVER, setup};

const COMPUTED: [u32; 3] = [0; 3];
const FROM_PEER: [u32; 3] = [0, 0, TEXT_TOKENS];

on_each_transport! {
    a_killed_peer_is_missed_and_its_successor_serves_from_the_disk: kill_a_peer;
    a_stopped_peer_costs_one_request_its_deadline: stop_a_peer;
}

fn free_address() -> String {
    TcpListener::bind((own_loopback_address(), 0)).unwrap().local_addr().unwrap().to_string()
}

/// It has `texts` in host memory, and one rank to the asker's two.
fn holder(setup: &Setup, address: &str, texts: &[u32]) -> Store {
    let store = Store::start(setup, address, |spec| {
        (spec.config.listen, spec.ranks) = (address.into(), 1);
    });
    texts.iter().for_each(|&text| _ = store.serve_and_save(text));
    store
}

fn await_usable(store: &Store, peers: u64) {
    eventually("so many peers answer", || store.count(metric::USABLE_PEERS, None) == peers);
}

fn kill_a_peer(transport: &str) {
    let (setup, folder, address) = (setup(transport, NEVER), tempdir().unwrap(), free_address());
    let start_peer = || {
        Store::start(&setup, "peer", |spec| {
            (spec.config.listen, spec.folder) = (address.clone(), Some(folder.path().into()));
        })
    };
    let peer = start_peer();
    (0..3).for_each(|text| _ = peer.serve_and_save(text));
    let asker = Store::start(&setup, "asker", |spec| spec.peers = vec![address.clone()]);
    await_usable(&asker, 1);
    assert_eq!(asker.serve(0), FROM_PEER);
    assert_eq!(asker.count(telemetry::PULLED_BYTES, transport), u64::from(TEXT_TOKENS) * 16);

    peer.process.kill();
    assert_eq!(asker.serve(1), COMPUTED);
    await_usable(&asker, 0);
    let successor = start_peer();
    // It has read its folder by the time that it has served anything.
    successor.serve_and_save(9);
    await_usable(&asker, 1);
    assert_eq!(asker.serve(2), FROM_PEER);
    eventually("its pins have ended", || successor.count(metric::PINNED_BLOCKS, None) == 0);
}

fn stop_a_peer(transport: &str) {
    let (setup, addresses) = (setup(transport, NEVER), [free_address(), free_address()]);
    let (sleeper, _other) =
        (holder(&setup, &addresses[0], &[0, 1, 2, 3]), holder(&setup, &addresses[1], &[4]));
    let asker = Store::start(&setup, "asker", |spec| {
        (spec.peers, spec.ask_timeout) = (addresses.into(), Duration::from_secs(2));
    });
    await_usable(&asker, 2);
    assert_eq!(asker.serve(0), FROM_PEER);

    sleeper.process.stop();
    assert_eq!([1, 2, 4].map(|text| asker.serve(text)), [COMPUTED, COMPUTED, FROM_PEER]);
    assert_eq!(asker.count(metric::PEER_FAILURES, None), 1);
    sleeper.process.resume();
    await_usable(&asker, 2);
    assert_eq!(asker.serve(3), FROM_PEER);
}

#[test]
#[ignore = "needs root"]
fn a_name_stands_for_the_addresses_that_it_has_now() {
    let (site, hosts) = (Network::default().site(), NamedTempFile::new().unwrap());
    let name = |last_bytes: &[u8]| {
        let lines = last_bytes.iter().map(|byte| format!("127.0.1.{byte} prefill.test\n"));
        std::fs::write(&hosts, lines.collect::<String>()).unwrap();
    };
    name(&[1, 2]);
    site.run(&format!("mount --bind {:?} /etc/hosts", hosts.path()));
    let mut setup = setup("tcp", NEVER);
    setup.site = Some(site);
    let _holders = [(1, &[1, 4][..]), (2, &[2, 5]), (3, &[3])]
        .map(|(byte, texts)| holder(&setup, &format!("127.0.1.{byte}:5600"), texts));
    let asker = Store::start(&setup, "asker", |spec| spec.peers = vec!["prefill.test:5600".into()]);
    await_usable(&asker, 2);
    assert_eq!([1, 2, 3].map(|text| asker.serve_and_save(text)), [FROM_PEER, FROM_PEER, COMPUTED]);

    name(&[2, 3]);
    eventually("the new address is asked", || {
        asker.reset();
        asker.serve_and_save(3) == FROM_PEER
    });
    assert_eq!([4, 5].map(|text| asker.serve(text)), [COMPUTED, FROM_PEER]);
}
