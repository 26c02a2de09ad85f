//! Packets are lost between network namespaces. These need root: `tests/run faults` runs them.

use std::ops::RangeInclusive;
use std::time::Duration;

use kvferry_engine::telemetry::{FALLBACKS, LINKS};
use kvferry_engine::{ErrorKind, ReleaseCause};
use kvferry_processes::{Instance, Member, Network, Setup, Site};

use crate::scene::{NEVER, Queued, SHORT, SOME, Scene, Side, setup};

const DATA_PORTS: RangeInclusive<u16> = 7000..=7009;

/// Each instance gets a host of its own, and the victim two ranks.
pub fn scene(mut setup: Setup, victim: Side) -> (Scene, Network) {
    let mut network = Network::default();
    let ports = serde_json::json!({ "ports": [DATA_PORTS.start(), DATA_PORTS.end()] });
    setup.config.transport.insert("tcp".into(), ports);
    let scene = Scene::new(victim, |name, suffers| {
        setup.site = Some(network.site());
        setup.start(name, if suffers { 2 } else { 1 })
    });
    (scene, network)
}

fn site(instance: &Instance) -> &Site {
    instance.setup().site.as_ref().unwrap()
}

fn deafen(scene: &Scene, side: Side) {
    match side {
        Side::Producer => site(&scene.producer).ignore(site(&scene.consumer)),
        Side::Consumer => site(&scene.consumer).ignore(site(&scene.producer)),
    }
}

fn mend(scene: &Scene) {
    site(&scene.producer).mend();
    site(&scene.consumer).mend();
}

/// The `deaf` sides hear nothing from the other, until both have ended all their work.
fn lose_packets(transport: &str, victim: Side, deaf: &[Side]) {
    let (scene, _network) = scene(setup(transport, SHORT), victim);
    let Queued { held, claimant } = scene.queue();
    deaf.iter().for_each(|side| deafen(&scene, *side));

    scene.healthy.await_loads(SOME);
    assert_eq!(claimant.failure(), ErrorKind::PeerLost);
    assert!(matches!(held.released(), Ok(ReleaseCause::PeerLost | ReleaseCause::GivenUp)));
    assert_eq!(claimant.retry().unwrap_err().kind(), ErrorKind::PeerLost);
    scene.outlast_work(None);
    scene.healthy.await_loads(SOME);

    mend(&scene);
    scene.afflicted.await_loads(SOME);
    claimant.retry().expect_err("its blocks have been reused");
    scene.finish();
}

#[test]
#[ignore = "needs root"]
fn a_partition_ends_all_work_across_it_and_heals() {
    lose_packets("tcp", Side::Producer, &[Side::Producer, Side::Consumer]);
}

/// The producer cannot stop these reads, and it reuses their blocks.
#[test]
#[ignore = "needs root"]
fn one_sided_reads_fail_while_only_the_control_link_is_cut() {
    lose_packets("shm", Side::Consumer, &[Side::Producer, Side::Consumer]);
}

/// mori#655.
#[test]
#[ignore = "needs root"]
fn both_ends_give_up_when_only_the_return_direction_is_lost() {
    lose_packets("tcp", Side::Consumer, &[Side::Producer]);
}

#[test]
#[ignore = "needs root"]
fn both_ends_give_up_when_only_the_forward_direction_is_lost() {
    lose_packets("tcp", Side::Producer, &[Side::Consumer]);
}

/// sglang#13054.
#[test]
#[ignore = "needs root"]
fn a_cut_of_200_ms_fails_nothing_and_costs_no_link() {
    let (scene, _network) = scene(setup("tcp", NEVER), Side::Producer);
    let links = || scene.consumer.process(Member::Rank).count(LINKS);
    let before = links();
    deafen(&scene, Side::Producer);
    deafen(&scene, Side::Consumer);
    std::thread::sleep(Duration::from_millis(200));
    mend(&scene);

    scene.afflicted.await_loads(90);
    assert_eq!(links(), before);
    assert_eq!(scene.finish(), [""; 0]);
}

/// Only a transport can time out, so every hold that ends does so by notification.
fn stalling(transports: &[&str]) -> Setup {
    let mut setup = setup("tcp", NEVER);
    setup.config.transports = transports.iter().map(|name| name.to_string()).collect();
    setup.config.stall_timeout = SHORT;
    setup
}

#[test]
#[ignore = "needs root"]
fn pulls_fail_by_name_and_free_their_holds_while_only_the_data_path_is_lost() {
    let (scene, _network) = scene(stalling(&["tcp"]), Side::Producer);
    let Queued { held, claimant } = scene.queue();
    site(&scene.producer).ignore_ports(&DATA_PORTS);

    assert_eq!(claimant.pull().unwrap_err().kind(), ErrorKind::Transport);
    assert_eq!(held.released(), Ok(ReleaseCause::GivenUp));
    scene.healthy.await_loads(SOME);
    mend(&scene);
    scene.finish();
}

#[test]
#[ignore = "needs root"]
fn pulls_move_to_the_next_transport_when_the_data_path_is_lost() {
    let (scene, _network) = scene(stalling(&["tcp", "shm"]), Side::Producer);
    let Queued { held, claimant } = scene.queue();
    site(&scene.producer).ignore_ports(&DATA_PORTS);

    assert_eq!(claimant.pull().as_deref(), Ok("shm"));
    assert_eq!(held.released(), Ok(ReleaseCause::Read));
    assert_ne!(scene.consumer.process(Member::Rank).count(FALLBACKS), 0);
    scene.afflicted.await_loads(SOME);

    mend(&scene);
    let before = scene.afflicted.tally().loaded.get("tcp").copied();
    scene.afflicted.await_tally("tcp is used again", |it| it.loaded.get("tcp").copied() > before);
    scene.finish();
}

#[test]
#[ignore = "needs root"]
fn between_machines_shm_is_passed_over_uncounted_even_with_fallback_off() {
    for allow_fallback in [true, false] {
        let (mut network, mut setup) = (Network::default(), setup("tcp", NEVER));
        setup.config.transports.insert(0, "shm".into());
        setup.config.allow_fallback = allow_fallback;
        let here = network.site();
        let there = network.site();
        there.pose_as_another_machine();
        let [consumer, neighbour, stranger] =
            [("consumer", &here), ("neighbour", &here), ("stranger", &there)].map(
                |(name, site)| {
                    setup.site = Some(site.clone());
                    setup.start(name, 1)
                },
            );

        for (producer, transport) in [(&stranger, "tcp"), (&neighbour, "shm"), (&stranger, "tcp")] {
            let Queued { held, claimant } = Queued::new(producer, &consumer);
            assert_eq!(claimant.pull().as_deref(), Ok(transport));
            assert_eq!(held.released(), Ok(ReleaseCause::Read));
        }
        assert_eq!(consumer.process(Member::Rank).count(FALLBACKS), 0);
        [consumer, neighbour, stranger].iter().for_each(|instance| instance.finish());
    }
}
