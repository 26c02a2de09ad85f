//! `tcp` over cables that do not join each other, beside the bridge that carries the control link.
//! These need root: `tests/run faults` runs them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::telemetry::RailState::{Down, Unused, Up};
use kvferry_engine::telemetry::{RailState, RailStatus};
use kvferry_processes::{Handoff, Instance, Member, Network, Outcome, Site, Style, eventually};
use serde_json::json;

use crate::scene::{NEVER, setup};

const BLOCK_BYTES: u64 = 1 << 20;

struct Nodes {
    /// The producer's, and the consumer's.
    sites: [Arc<Site>; 2],
    cables: [[IpAddr; 2]; 2],
    _network: Network,
}

impl Nodes {
    fn new() -> Self {
        let mut network = Network::default();
        let sites = [network.site(), network.site()];
        let cables = [0, 1].map(|number| sites[0].cable(&sites[1], number, 2000));
        Self { sites, cables, _network: network }
    }

    /// An instance on `side` that lists its ends of these cables.
    fn start(&self, side: usize, cables: &[usize], blocks: u32) -> Arc<Instance> {
        let mut setup = setup("tcp", NEVER);
        let rails = Vec::from_iter(cables.iter().map(|&cable| self.cables[cable][side]));
        setup.config.transport.insert("tcp".into(), json!({ "rails": rails }));
        (setup.geometry.block_tokens, setup.geometry.blocks) = (256, blocks);
        setup.config.stall_timeout = Duration::from_secs(60);
        setup.site = Some(self.sites[side].clone());
        setup.start(["producer", "consumer"][side], 1)
    }

    /// On each cable, and then on the bridge.
    fn received_blocks(&self) -> [u64; 3] {
        ["rail0", "rail1", "eth0"].map(|it| self.sites[1].received_bytes(it) / BLOCK_BYTES)
    }
}

fn rails(instance: &Instance) -> Vec<RailStatus> {
    instance.process(Member::Rank).status().unwrap().rails
}

fn states(instance: &Instance) -> Vec<RailState> {
    rails(instance).iter().map(|rail| rail.state).collect()
}

fn hand_over(producer: &Instance, consumer: &Instance, blocks: u32) {
    let blocks = Vec::from_iter(0..blocks);
    let handoff = Handoff { from: (producer, &blocks), to: (consumer, &blocks) };
    assert_eq!(handoff.run(Style::Whole).0, Outcome::Loaded("tcp".into()));
}

#[test]
#[ignore = "needs root"]
fn cables_that_are_listed_in_opposite_orders_both_carry_a_read_and_are_named() {
    let nodes = Nodes::new();
    let (producer, consumer) = (nodes.start(0, &[0, 1], 32), nodes.start(1, &[1, 0], 32));
    assert_eq!(states(&consumer), [Unused; 2]);
    hand_over(&producer, &consumer, 1);
    eventually("both rails are up", || states(&consumer) == [Up; 2]);
    hand_over(&producer, &consumer, 32);
    assert!(matches!(nodes.received_blocks(), [(1..), (1..), 0]), "{:?}", nodes.received_blocks());
    for (rail, [theirs, ours]) in rails(&consumer).into_iter().zip(nodes.cables) {
        assert_eq!((rail.local, rail.remote), (ours.to_string(), Some(theirs.to_string())));
    }
    assert_eq!(rails(&consumer).iter().map(|rail| rail.bytes).sum::<u64>(), 33 * BLOCK_BYTES);
    [consumer, producer].iter().for_each(|instance| instance.finish());
}

#[test]
#[ignore = "needs root"]
fn a_side_with_fewer_rails_or_none_uses_what_both_have() {
    for (theirs, ours, expected) in [
        (&[0, 1][..], &[1][..], [0, 8, 0]),
        (&[0], &[1, 0], [8, 0, 0]),
        (&[0, 1], &[], [0, 0, 8]),
        (&[], &[0, 1], [0, 0, 8]),
    ] {
        let nodes = Nodes::new();
        hand_over(&nodes.start(0, theirs, 8), &nodes.start(1, ours, 8), 8);
        assert_eq!(nodes.received_blocks(), expected, "{theirs:?} and {ours:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn rails_that_do_not_meet_leave_the_read_to_the_control_links_address_as_a_fallback() {
    let nodes = Nodes::new();
    let (producer, consumer) = (nodes.start(0, &[0], 8), nodes.start(1, &[1], 8));
    hand_over(&producer, &consumer, 8);
    assert_eq!(nodes.received_blocks(), [0, 0, 8]);
    assert_eq!(consumer.process(Member::Rank).count("kvferry_fallbacks_total"), 1);
    eventually("the status says why", || rails(&consumer)[0].cause.is_some());
}

/// The hosts check every byte when the pull ends, and then watch the blocks for late writes.
#[test]
#[ignore = "needs root"]
fn a_cable_that_goes_down_at_either_end_in_the_middle_of_a_gigabyte_costs_nothing_and_rejoins() {
    const BLOCKS: u32 = 1024;
    let nodes = Nodes::new();
    let (producer, consumer) = (nodes.start(0, &[0, 1], BLOCKS), nodes.start(1, &[0, 1], BLOCKS));
    for (cable, site) in nodes.sites.iter().enumerate() {
        let carried = || rails(&consumer).get(cable).map_or(0, |rail| rail.bytes);
        let before = carried();
        std::thread::scope(|scope| {
            scope.spawn(|| hand_over(&producer, &consumer, BLOCKS));
            eventually("the cable is at work", || carried() > before + 64 * BLOCK_BYTES);
            site.run(&format!("ip link set rail{cable} down"));
        });
        let rail = &rails(&consumer)[cable];
        assert_eq!((rail.state, rail.failures), (Down, 1));

        site.run(&format!("ip link set rail{cable} up"));
        eventually("it is back", || states(&consumer) == [Up; 2]);
        let before = carried();
        hand_over(&producer, &consumer, 32);
        assert!(carried() > before);
    }
    let count = |name| consumer.process(Member::Rank).count(name);
    assert_eq!(count("kvferry_rail_failures_total"), 2);
    assert_eq!(count("kvferry_transport_failures_total"), 0);
    [consumer, producer].iter().for_each(|instance| instance.finish());
}
