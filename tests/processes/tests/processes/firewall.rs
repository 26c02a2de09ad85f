//! Mooncake#180: a producer behind a packet filter, and behind a forwarder that renumbers its ports.
//! These need root: `tests/run faults` runs them.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kvferry_processes::{Flow, Handoff, Instance, Network, Outcome, Site, Style, eventually};

use crate::scene::{NEVER, SHORT, SOME, setup};

/// Just enough for two ranks.
const PORTS: RangeInclusive<u16> = 5600..=5604;
const SCHEDULER: RangeInclusive<u16> = 5600..=5600;
const DATA: RangeInclusive<u16> = 5601..=5602;
const RANKS: RangeInclusive<u16> = 5603..=5604;
const SHIFT: u16 = 10_000;

/// A producer of two ranks, on a host that takes connections from `sender` to its range alone.
fn producer(site: &Arc<Site>, sender: &Site, advertise: Option<SocketAddr>) -> Arc<Instance> {
    site.admit_only(sender, &PORTS);
    let mut setup = setup("tcp", NEVER);
    (setup.site, setup.port) = (Some(site.clone()), *PORTS.start());
    setup.config.ports = Some([*PORTS.start(), *PORTS.end()]);
    setup.config.advertise = advertise.map(|address| address.to_string());
    setup.start("producer", 2)
}

/// Returns the forwarder too, which lasts only as long as it is kept.
fn behind_a_forwarder(network: &mut Network) -> (Arc<Instance>, Arc<Site>) {
    let (site, forwarder) = (network.site(), network.site());
    forwarder.forward(&site, &PORTS, SHIFT);
    let front = SocketAddr::new(forwarder.address(), PORTS.start() + SHIFT);
    (producer(&site, &forwarder, Some(front)), forwarder)
}

fn consumer(site: &Arc<Site>, timeouts: Duration, ranks: u32) -> Arc<Instance> {
    let mut setup = setup("tcp", timeouts);
    setup.site = Some(site.clone());
    setup.start("consumer", ranks)
}

fn assert_all_transfers(producer: &Arc<Instance>, consumer: &Arc<Instance>) {
    let mut flow = Flow::endless(producer, consumer);
    flow.await_loads(SOME);
    assert_eq!(flow.finish().last_fault, None);
    consumer.finish();
    producer.finish();
}

#[test]
#[ignore = "needs root"]
fn a_filter_that_passes_only_the_range_fails_nothing() {
    let mut network = Network::default();
    let (inside, outside) = (network.site(), network.site());
    assert_all_transfers(&producer(&inside, &outside, None), &consumer(&outside, NEVER, 1));
}

#[test]
#[ignore = "needs root"]
fn a_forwarder_that_renumbers_the_range_fails_nothing() {
    let mut network = Network::default();
    let (producer, _forwarder) = behind_a_forwarder(&mut network);
    assert_all_transfers(&producer, &consumer(&network.site(), NEVER, 2));
}

#[test]
#[ignore = "needs root"]
fn a_port_that_is_dropped_or_rejected_is_named_as_the_consumer_dials_it() {
    let mut network = Network::default();
    let (producer, _forwarder) = behind_a_forwarder(&mut network);
    let (site, outside) = (producer.setup().site.as_ref().unwrap(), network.site());
    for blocked in [SCHEDULER, RANKS, DATA] {
        let names =
            blocked.clone().map(|port| format!("{}:{}", producer.address().ip(), port + SHIFT));
        let names = Vec::from_iter(names);
        for block in [Site::ignore_ports, Site::reject_ports] {
            block(site, &blocked);
            // On a busy machine, a short timeout may end at an earlier port.
            eventually(&format!("an error names one of {names:?}"), || {
                let consumer = consumer(&outside, SHORT, 1);
                let held = producer.hold(&[0], SHORT).unwrap();
                let (claim, _) = consumer.claim(&held.ticket).unwrap();
                let ending = consumer.pull(&claim, held.copied_to(&[0]), 0).ended().unwrap();
                held.released().unwrap();
                let message = ending.unwrap_err().to_string();
                eprintln!("{message}");
                names.iter().any(|name| message.contains(name))
            });
            site.mend();
        }
    }
    let handoff = Handoff { from: (&producer, &[0]), to: (&consumer(&outside, NEVER, 1), &[0]) };
    assert_eq!(handoff.run(Style::Whole).0, Outcome::Loaded("tcp".into()));
}
