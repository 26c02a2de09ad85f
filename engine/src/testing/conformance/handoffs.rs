//! The cases that run real engines over the transport.
#![allow(missing_docs, reason = "each is named for the behaviour that it protects")]

use std::time::Duration;

use tokio::time::sleep;

use super::node::{CELLS_PER_REQUEST, LAYERS, LOADED, Node, OFFERED, TOKENS};
use super::{CANARY_WAIT, Subject, eventually};
use crate::config::Secret;
use crate::error::ErrorKind;
use crate::ids::Digest;
use crate::types::{Advance, Offer, ReleaseCause, Role, Whole};

const CELL_BYTES: u64 = 128;

fn solos(subject: &Subject, cell_bytes: u64) -> (Node, Node) {
    (Node::solo(subject.producing(), cell_bytes), Node::solo(subject, cell_bytes))
}

async fn hand_off(producer: &Node, consumer: &Node, seed: u64) {
    assert_eq!(consumer.load(&producer.fill_and_offer(seed)).await, Ok(()));
    consumer.assert_loaded(seed);
    assert_eq!(producer.released().await, ReleaseCause::Read);
}

fn instance(subject: &Subject, ranks: u32) -> (Node, Vec<Node>) {
    let scheduler = Node::start(subject, Role::Scheduler { ranks }, |_| {});
    let address = Some(scheduler.engine.address().to_string());
    let rank = |rank| {
        let role = Role::Rank { rank, ranks };
        Node::start(subject, role, |config| config.scheduler = address.clone())
            .with_cache(CELL_BYTES)
    };
    (scheduler, (0..ranks).map(rank).collect())
}

pub async fn a_handoff_between_unequal_tp_sizes_delivers_each_head(subject: &Subject) {
    for (prefill_tp, decode_tp) in [(1, 4), (2, 1)] {
        let (prefill, producers) = instance(subject.producing(), prefill_tp);
        let (decode, consumers) = instance(subject, decode_tp);
        producers.iter().for_each(|producer| producer.fill(OFFERED, 1));
        let claim = decode.claim(&prefill.offer(|offer| offer));
        for consumer in &consumers {
            consumer.pull(&claim);
        }
        for consumer in &consumers {
            assert_eq!(consumer.pulled().await, Ok(()));
            consumer.assert_loaded(1);
        }
        assert_eq!(prefill.released().await, ReleaseCause::Read);
    }
}

pub async fn a_growing_offer_is_read_as_it_grows_and_never_ahead(subject: &Subject) {
    const POISON: u64 = 9;
    const UNTOUCHED: u64 = 8;
    let (producer, consumer) = solos(subject, CELL_BYTES);
    producer.fill(OFFERED, POISON);
    consumer.fill(LOADED, UNTOUCHED);
    let offer = Offer::growing("prefill", TOKENS, Digest::of(b"prompt"));
    let ticket = producer.engine.offer(offer).expect("the offer is accepted");
    consumer.pull(&consumer.claim(&ticket));

    // Two chunks come a layer at a time, and the rest with the offer's end.
    let mut computed = [0; LAYERS as usize];
    for (tokens, layer) in [TOKENS / 4, TOKENS / 2].into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        computed[layer] = tokens;
        let seeds = |or| move |layer, token| if token < computed[layer as usize] { 1 } else { or };
        producer.fill_each(OFFERED, seeds(POISON));
        let tables = if layer == 0 { vec![OFFERED.into()] } else { Vec::new() };
        let advance = Advance::new(tokens, tables).layers([format!("layer.{layer}")]);
        producer.engine.advance(&ticket, advance).expect("the advance is accepted");
        eventually("just that has landed", || consumer.has_loaded(seeds(UNTOUCHED))).await;
    }
    producer.fill(OFFERED, 1);
    producer.engine.complete(&ticket, Whole::new(vec![OFFERED.into()])).expect("it is completed");
    assert_eq!(consumer.pulled().await, Ok(()));
    consumer.assert_loaded(1);
    assert_eq!(producer.released().await, ReleaseCause::Read);
}

pub async fn ranks_read_under_the_pass_of_their_schedulers_claim(subject: &Subject) {
    let (producer, (decode, consumers)) =
        (Node::solo(subject.producing(), CELL_BYTES), instance(subject, 2));
    let claim = decode.claim(&producer.fill_and_offer(1));
    decode.claimed().await;
    assert!(claim.take_pass(u32::MAX).is_some(), "the claim has brought no pass");
    for consumer in &consumers {
        consumer.pull(&claim);
        assert_eq!(consumer.pulled().await, Ok(()));
        consumer.assert_loaded(1);
    }
    assert_eq!(producer.released().await, ReleaseCause::Read);
}

pub async fn a_spent_or_expired_ticket_fails_by_name_and_loads_nothing(subject: &Subject) {
    let (producer, consumer) = solos(subject, CELL_BYTES);
    let spent = producer.fill_and_offer(1);
    assert_eq!(consumer.load(&spent).await, Ok(()));
    assert_eq!(producer.released().await, ReleaseCause::Read);
    let expired = producer.offer(|offer| offer.lease(Duration::from_millis(1)));
    assert_eq!(producer.released().await, ReleaseCause::Expired);

    producer.fill(OFFERED, 2);
    assert_eq!(consumer.load(&spent).await, Err(ErrorKind::SpentTicket));
    assert_eq!(consumer.load(&expired).await, Err(ErrorKind::Expired));
    consumer.assert_loaded(1);
}

pub async fn a_stale_or_foreign_ticket_fails_by_name_and_loads_nothing(subject: &Subject) {
    let (earlier, consumer) = solos(subject, CELL_BYTES);
    hand_off(&earlier, &consumer, 1).await;
    let stale = earlier.fill_and_offer(2);
    let address = earlier.engine.address().to_string();
    drop(earlier);
    let restarted = Node::start(subject.producing(), Role::Solo, |config| config.listen = address);
    let restarted = restarted.with_cache(CELL_BYTES);
    let fresh = restarted.fill_and_offer(3);
    let links = || consumer.engine.status().expect("the consumer runs").peers.len();
    eventually("the consumer has lost the earlier run", || links() == 0).await;
    assert_eq!(consumer.load(&stale).await, Err(ErrorKind::StaleTicket));

    let stranger = Node::start(subject.producing(), Role::Solo, |config| {
        config.secret = Some(Secret::new("the secret of another deployment"));
    });
    let stranger = stranger.with_cache(CELL_BYTES);
    let foreign = stranger.fill_and_offer(4);
    let refusal = consumer.engine.claim("decode", &foreign, foreign.digest()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ForeignTicket);
    consumer.assert_loaded(1);

    assert_eq!(consumer.load(&fresh).await, Ok(()));
    consumer.assert_loaded(3);
}

pub async fn a_pull_whose_hold_is_withdrawn_in_mid_read_fails(subject: &Subject) {
    let (producer, consumer) = solos(subject, CELL_BYTES);
    let ticket = producer.fill_and_offer(1);
    consumer.pause.hold(|| _ = consumer.pull(&consumer.claim(&ticket))).await;
    producer.engine.withdraw(&ticket);
    assert_eq!(producer.released().await, ReleaseCause::Withdrawn);
    producer.fill(OFFERED, 2);
    consumer.pause.resume();
    assert_eq!(consumer.pulled().await, Err(ErrorKind::Withdrawn));
    hand_off(&producer, &consumer, 3).await;
}

pub async fn a_pull_whose_lease_ends_in_mid_read_fails(subject: &Subject) {
    let lease = Duration::from_secs(2);
    let producer = Node::start(subject.producing(), Role::Solo, |config| {
        (config.lease, config.max_lease) = (lease, lease);
    });
    let (producer, consumer) = (producer.with_cache(CELL_BYTES), Node::solo(subject, CELL_BYTES));
    // First contact can be slow, so it gets a lease of its own.
    let patient = producer.offer(|offer| offer.lease(subject.patience));
    assert_eq!(consumer.load(&patient).await, Ok(()));
    assert_eq!(producer.released().await, ReleaseCause::Read);

    let ticket = producer.fill_and_offer(1);
    consumer.pause.hold(|| _ = consumer.pull(&consumer.claim(&ticket))).await;
    assert_eq!(producer.released().await, ReleaseCause::Expired);
    producer.fill(OFFERED, 2);
    consumer.pause.resume();
    assert_eq!(consumer.pulled().await, Err(ErrorKind::Expired));
}

pub async fn nothing_is_written_after_the_event_of_a_cancelled_pull(subject: &Subject) {
    let cell_bytes = (subject.large_bytes / CELLS_PER_REQUEST).next_multiple_of(CELL_BYTES);
    let (producer, consumer) = solos(subject, cell_bytes);
    producer.fill(OFFERED, 1);
    let mut pull = None;
    let ticket = producer.offer(|offer| offer);
    consumer.pause.hold(|| pull = Some(consumer.pull(&consumer.claim(&ticket)))).await;
    consumer.pause.resume();
    // The held read notices within as long, so the cancel meets it near its start.
    sleep(Duration::from_millis(2)).await;
    consumer.engine.cancel(pull.unwrap());
    match consumer.pulled().await {
        Ok(()) => consumer.assert_loaded(1),
        Err(kind) => assert_eq!(kind, ErrorKind::Cancelled),
    }
    consumer.fill(LOADED, 2);
    sleep(CANARY_WAIT).await;
    consumer.assert_loaded(2);
    producer.released().await;
    consumer.engine.deregister().expect("the cache is deregistered");
}

pub async fn either_side_can_deregister_under_a_pull_and_register_anew(subject: &Subject) {
    let (mut producer, mut consumer) = solos(subject, CELL_BYTES);
    hand_off(&producer, &consumer, 1).await;

    let ticket = producer.fill_and_offer(2);
    consumer.pause.hold(|| _ = consumer.pull(&consumer.claim(&ticket))).await;
    consumer.engine.deregister().expect("the consumer deregisters");
    assert_eq!(consumer.pulled().await, Err(ErrorKind::Cancelled));
    producer.released().await;
    consumer = consumer.with_cache(CELL_BYTES);

    let ticket = producer.fill_and_offer(3);
    consumer.pause.hold(|| _ = consumer.pull(&consumer.claim(&ticket))).await;
    producer.engine.deregister().expect("the producer deregisters");
    assert_eq!(producer.released().await, ReleaseCause::Deregistered);
    producer = producer.with_cache(CELL_BYTES);
    consumer.pause.resume();
    assert!(consumer.pulled().await.is_err(), "memory that was deregistered was read");
    hand_off(&producer, &consumer, 4).await;
}

pub async fn a_producer_that_goes_fails_its_pull_and_no_other(subject: &Subject) {
    let (producer, consumer) = solos(subject, CELL_BYTES);
    let ticket = producer.fill_and_offer(1);
    consumer.pause.hold(|| _ = consumer.pull(&consumer.claim(&ticket))).await;
    drop(producer);
    consumer.pause.resume();
    assert!(consumer.pulled().await.is_err(), "a pull outlived its producer");
    hand_off(&Node::solo(subject.producing(), CELL_BYTES), &consumer, 2).await;
}
