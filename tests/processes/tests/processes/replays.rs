//! Faults that other systems' users have met when a peer restarts or exits.

use kvferry_engine::{ErrorKind, ReleaseCause};
use kvferry_processes::host::Memory;
use kvferry_processes::{Handoff, Member, Outcome, Style, eventually};

use crate::on_each_transport;
use crate::scene::{NEVER, Queued, setup};

on_each_transport! {
    the_first_request_after_each_of_100_restarts_succeeds: restart_100_times;
    a_ticket_is_stale_though_its_producers_successor_looks_the_same: replace_with_a_twin;
}

/// nixl#1986.
fn restart_100_times(transport: &str) {
    let mut setup = setup(transport, NEVER);
    setup.geometry.heads = 4;
    let (producer, consumer) = (setup.start("producer", 1), setup.start("consumer", 4));
    let handoff = Handoff { from: (&producer, &[3, 1]), to: (&consumer, &[2, 5]) };
    let loaded = (Outcome::Loaded(transport.into()), Ok(ReleaseCause::Read));
    assert_eq!(handoff.run(Style::Whole), loaded);
    let rank = consumer.process(Member::Rank);
    let before = rank.usage();

    for _ in 0..100 {
        producer.restart(Member::Scheduler);
        assert_eq!(handoff.run(Style::Whole), loaded);
    }
    eventually("nothing is left of the earlier producers", || {
        let now = rank.usage();
        now.descriptors <= before.descriptors && now.threads <= before.threads
    });
    consumer.finish();
    producer.finish();
}

/// Mooncake#2762. The successor has the same port, secret, memory addresses, blocks, digest and
/// number for its hold. Only the bytes differ.
fn replace_with_a_twin(transport: &str) {
    let setup = setup(transport, NEVER);
    let (producer, consumer) = (setup.start("producer", 1), setup.start("consumer", 1));
    let handoff = Handoff { from: (&producer, &[8, 9]), to: (&consumer, &[8, 9]) };
    let loaded = (Outcome::Loaded(transport.into()), Ok(ReleaseCause::Read));
    let old = Queued::new(&producer, &consumer).claimant;
    assert_eq!(handoff.run(Style::Whole), loaded);

    producer.restart(Member::Scheduler);
    assert_eq!(old.failure(), ErrorKind::PeerLost);
    let twin = producer.hold(&[0, 1], NEVER).unwrap();
    assert_eq!(old.pull().unwrap_err().kind(), ErrorKind::StaleTicket);
    assert_eq!(handoff.run(Style::Whole), loaded);
    assert_eq!(old.retry().unwrap_err().kind(), ErrorKind::StaleTicket);

    let (claim, _) = consumer.claim(&twin.ticket).unwrap();
    let pulling = consumer.pull(&claim, twin.copied_to(&[0, 1]), 0);
    assert_eq!(pulling.ended().unwrap().as_deref(), Ok(transport));
    assert_eq!(twin.released(), Ok(ReleaseCause::Read));
    consumer.finish();
    producer.finish();
}

/// vllm#58063.
#[test]
fn a_dead_producers_pool_is_unmapped_though_no_other_peer_comes() {
    let mut setup = setup("shm", NEVER);
    let consumer = setup.start("consumer", 1);
    setup.memory = Memory::Shared;
    let producer = setup.start("producer", 1);
    let (reader, owner) = (consumer.process(Member::Rank), producer.process(Member::Rank));

    let (outcome, _) = Handoff { from: (&producer, &[0]), to: (&consumer, &[0]) }.run(Style::Whole);
    assert_eq!(outcome, Outcome::Loaded("shm".into()));
    assert_ne!(reader.usage().shared_mappings, 0);
    owner.kill();
    eventually("the pool is unmapped", || reader.usage().shared_mappings == 0);
    consumer.finish();
}
