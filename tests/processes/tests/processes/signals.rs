//! One process is killed and replaced, or stopped and resumed.

use std::time::Duration;

use kvferry_engine::{ErrorKind, ReleaseCause};
use kvferry_processes::Member;
use kvferry_processes::host::Order;

use crate::on_each_transport;
use crate::scene::{NEVER, Queued, SHORT, SOME, Scene, Side, setup};

on_each_transport! {
    a_killed_producer_is_replaced: |on| survive(on, Blow::Kill, PRODUCER);
    a_killed_producer_rank_is_replaced: |on| survive(on, Blow::Kill, PRODUCER_RANK);
    a_killed_producer_scheduler_is_replaced: |on| survive(on, Blow::Kill, PRODUCER_SCHEDULER);
    a_killed_consumer_is_replaced: |on| survive(on, Blow::Kill, CONSUMER);
    a_killed_consumer_rank_is_replaced: |on| survive(on, Blow::Kill, CONSUMER_RANK);
    a_killed_consumer_scheduler_is_replaced: |on| survive(on, Blow::Kill, CONSUMER_SCHEDULER);
    a_stopped_producer_comes_back: |on| survive(on, Blow::Stop, PRODUCER);
    a_stopped_producer_rank_comes_back: |on| survive(on, Blow::Stop, PRODUCER_RANK);
    a_stopped_producer_scheduler_comes_back: |on| survive(on, Blow::Stop, PRODUCER_SCHEDULER);
    a_stopped_consumer_comes_back: |on| survive(on, Blow::Stop, CONSUMER);
    a_stopped_consumer_rank_comes_back: |on| survive(on, Blow::Stop, CONSUMER_RANK);
    a_stopped_consumer_scheduler_comes_back: |on| survive(on, Blow::Stop, CONSUMER_SCHEDULER);
    pauses_of_a_producer_fail_nothing_and_delay_nobody_else: |on| pause(on, PRODUCER);
    pauses_of_a_consumer_fail_nothing_and_delay_nobody_else: |on| pause(on, CONSUMER);
}

#[derive(Clone, Copy, PartialEq)]
enum Blow {
    Kill,
    Stop,
}

#[derive(Clone, Copy, PartialEq)]
struct Victim {
    side: Side,
    ranks: u32,
    member: Member,
}

const PRODUCER: Victim = Victim { side: Side::Producer, ranks: 1, member: Member::Scheduler };
const PRODUCER_SCHEDULER: Victim = Victim { ranks: 2, ..PRODUCER };
const PRODUCER_RANK: Victim = Victim { member: Member::Rank, ..PRODUCER_SCHEDULER };
const CONSUMER: Victim = Victim { side: Side::Consumer, ..PRODUCER };
const CONSUMER_SCHEDULER: Victim = Victim { ranks: 2, ..CONSUMER };
const CONSUMER_RANK: Victim = Victim { member: Member::Rank, ..CONSUMER_SCHEDULER };

fn scene(transport: &str, timeouts: Duration, victim: Victim) -> Scene {
    let setup = setup(transport, timeouts);
    Scene::new(victim.side, |name, suffers| {
        setup.start(name, if suffers { victim.ranks } else { 1 })
    })
}

#[test]
#[ignore = "needs root"]
fn ranks_on_hosts_of_their_own_are_killed_and_stopped() {
    for victim in [PRODUCER_RANK, CONSUMER_RANK] {
        for blow in [Blow::Kill, Blow::Stop] {
            let (scene, _network) = crate::links::scene(setup("tcp", SHORT), victim.side);
            strike(scene, blow, victim);
        }
    }
}

fn survive(transport: &str, blow: Blow, victim: Victim) {
    strike(scene(transport, SHORT, victim), blow, victim);
}

fn strike(scene: Scene, blow: Blow, victim: Victim) {
    let instance = scene.instance(victim.side);
    let process = instance.process(victim.member);
    let Queued { held, claimant } = scene.queue();

    match blow {
        Blow::Kill => process.kill(),
        Blow::Stop => process.stop(),
    }
    scene.healthy.await_loads(SOME);
    if victim.side == Side::Producer {
        assert_eq!(claimant.failure(), ErrorKind::PeerLost);
    } else if victim == CONSUMER_RANK {
        // Its scheduler lives and goes on claiming, until its host aborts the request.
        scene.consumer.tell(&Order::Release(claimant.claim.clone()));
    }
    scene.outlast_work(Some(&process));
    scene.healthy.await_loads(SOME);

    match blow {
        Blow::Kill => instance.restart(victim.member),
        Blow::Stop => process.resume(),
    }
    match held.released() {
        Ok(cause) => assert!(matches!(cause, ReleaseCause::PeerLost | ReleaseCause::GivenUp)),
        Err(_) => assert!(blow == Blow::Kill && [PRODUCER, PRODUCER_SCHEDULER].contains(&victim)),
    }
    scene.afflicted.await_loads(SOME);
    claimant.retry().expect_err("its blocks have been reused");
    scene.finish();
}

/// No timeout ever passes, so the bystander's requests overtake those that wait for the victim.
fn pause(transport: &str, victim: Victim) {
    let scene = scene(transport, NEVER, victim);
    let process = scene.instance(victim.side).process(victim.member);
    let Queued { held, claimant } = scene.queue();
    for _ in 0..5 {
        process.stop();
        scene.healthy.await_loads(SOME);
        process.resume();
        scene.afflicted.await_loads(SOME);
    }
    assert_eq!(claimant.pull().as_deref(), Ok(transport));
    assert_eq!(held.released(), Ok(ReleaseCause::Read));
    assert_eq!(scene.finish(), [""; 0]);
}

#[test]
fn a_claimed_pull_on_one_host_needs_no_word_from_its_producer() {
    let setup = setup("shm", NEVER);
    let (producer, consumer) = (setup.start("producer", 1), setup.start("consumer", 1));
    let queue = || Queued::new(&producer, &consumer);
    let finish = |Queued { held, claimant }| {
        assert_eq!(claimant.pull().as_deref(), Ok("shm"));
        assert_eq!(held.released(), Ok(ReleaseCause::Read));
    };
    finish(queue());
    // Once the second claim is answered, the first has its grant.
    let (Queued { held, claimant }, later) = (queue(), queue());

    let process = producer.process(Member::Rank);
    process.stop();
    assert_eq!(claimant.pull().as_deref(), Ok("shm"));
    process.resume();
    assert_eq!(held.released(), Ok(ReleaseCause::Read));
    finish(later);
    consumer.finish();
    producer.finish();
}
