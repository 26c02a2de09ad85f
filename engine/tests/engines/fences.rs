//! Nothing writes a pull's blocks after its event, and nothing stale is ever read.

use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::transport::TransportError;
use kvferry_engine::{Digest, ErrorKind, Event, ReleaseCause, telemetry};
use kvferry_mock::{Gate, Mock, Script};

use crate::events::Kernel;
use crate::rig::*;

/// Long enough for an event that is wrongly early to show itself.
const A_WHILE: Duration = Duration::from_millis(150);

fn ends_within_a_while(decode: &Node) -> bool {
    std::iter::from_fn(|| decode.wait(A_WHILE))
        .any(|event| matches!(event, Event::Pulled { .. } | Event::Failed { .. }))
}

#[test]
fn a_cancelled_pull_reports_only_once_its_writer_has_stopped() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = rig.pair();
    rig.mock.next_read(Script::new().copy(10).wait(&gate).ignoring_cancel());
    let pull = decode.start_pull(&prefill.hold(&[1, 2], 1), &[14, 15]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    decode.cancel(pull);
    assert!(!ends_within_a_while(&decode));

    gate.open();
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(rig.mock.reads()[0].outcome.is_some());
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
}

#[test]
fn a_writer_that_never_stops_fails_the_engine_and_keeps_its_blocks() {
    let rig = Rig::new().with(|config| config.fence_timeout = Duration::from_millis(100));
    let ((prefill, decode), gate) = (rig.pair(), Gate::new());
    rig.mock.next_read(Script::new().wait(&gate).ignoring_cancel());
    let pull = decode.start_pull(&prefill.hold(&[1], 1), &[1]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    decode.cancel(pull);

    let error = next(&decode, |event| match event {
        Event::EngineFailed { error, .. } => Some(error),
        Event::Failed { .. } => panic!("the pull ended while it could be written"),
        _ => None,
    });
    assert!(error.to_string().contains("did not stop writing"), "{error}");
    assert!(!ends_within_a_while(&decode));
    assert_eq!(decode.failure(), Some(error));
    gate.open();
}

#[test]
fn a_writer_that_outlasts_a_shutdown_is_reported_as_a_failure() {
    let rig = Rig::new().with(|config| config.fence_timeout = Duration::from_millis(100));
    let ((prefill, decode), gate) = (rig.pair(), Gate::new());
    rig.mock.next_read(Script::new().wait(&gate).ignoring_cancel());
    decode.start_pull(&prefill.hold(&[1], 1), &[1]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    decode.shutdown();

    let events: Vec<_> = std::iter::from_fn(|| decode.poll()).collect();
    assert!(matches!(events.last(), Some(Event::EngineFailed { .. })), "{events:?}");
    assert!(!events.iter().any(|event| matches!(event, Event::Failed { .. })), "{events:?}");
    gate.open();
}

#[test]
fn one_failed_source_of_four_is_reported_once_after_the_others_have_drained() {
    let (rig, slow, doomed) = (Rig::new(), Gate::new(), Gate::new());
    let (prefill, decode) = (rig.instance(4), rig.solo());
    rig.mock.next_read(Script::new().wait(&doomed).fail(TransportError::Failed("post".into())));
    rig.mock.every_read(Script::new().wait(&slow).ignoring_cancel());
    decode.start_pull(&prefill.offer(&[1], 1), &[1]);
    assert!(slow.wait_for_arrivals(3, PATIENCE));
    doomed.open();
    assert!(!ends_within_a_while(&decode));

    slow.open();
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Transport);
    assert!(!ends_within_a_while(&decode));
    assert_eq!(released(&prefill.scheduler), ReleaseCause::GivenUp);
}

#[test]
fn chunks_and_sources_in_any_order_complete_a_pull_once() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = (rig.instance(4), rig.solo());
    rig.mock.next_read(Script::new().wait(&gate).backwards());
    rig.mock.every_read(Script::new().backwards().throttled(100, Duration::ZERO));
    decode.start_pull(&prefill.offer(&[3, 1], 1), &[5, 6]);
    eventually("three have finished", || {
        rig.mock.reads().iter().filter(|read| read.outcome.is_some()).count() == 3
    });
    assert!(!ends_within_a_while(&decode));
    gate.open();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[5, 6], 1));
    assert!(!ends_within_a_while(&decode));
}

#[test]
fn aborted_pulls_come_back_from_a_frozen_producer_and_nothing_lands_when_it_thaws() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    decode.load(&prefill.hold(&[0], 1), &[0]).unwrap();
    let all: Vec<u32> = (0..BLOCKS).collect();
    rig.network.freeze(prefill.address());
    for blocks in all.chunks(8) {
        decode.cancel(decode.start_pull(&prefill.hold(blocks, 1), blocks));
    }
    assert!((0..8).all(|_| outcome(&decode).unwrap_err().kind() == ErrorKind::Cancelled));

    decode.fill(&all, 0xCC);
    rig.network.thaw(prefill.address());
    assert_drained(&prefill);
    assert!(decode.holds(&all, 0xCC));
    assert_eq!(rig.mock.reads().len(), 1);
}

#[test]
fn a_ticket_used_twice_fails_although_its_blocks_are_offered_again() {
    let (prefill, decode) = Rig::new().pair();
    let ticket = prefill.hold(&[1], 1);
    decode.load(&ticket, &[1]).unwrap();
    released(&prefill);
    prefill.hold(&[1], 2);
    assert_eq!(decode.load(&ticket, &[1]).unwrap_err().kind(), ErrorKind::SpentTicket);
    assert_eq!(decode.counter(telemetry::PULL_FAILURES, &[("reason", "spent_ticket")]), 1);
}

#[test]
fn a_ticket_from_before_a_restart_at_the_same_address_is_stale() {
    let rig = Rig::new();
    let (same_address, decode) = (rig.with(|it| it.listen = "127.0.0.1:5600".into()), rig.solo());
    for fill in 0..20 {
        let old = same_address.solo().hold(&[1], 200);
        let prefill = same_address.solo();
        let new = prefill.hold(&[1], fill);
        assert_eq!(decode.load(&old, &[1]).unwrap_err().kind(), ErrorKind::StaleTicket);
        decode.load(&new, &[1]).unwrap();
        assert!(decode.holds(&[1], fill));
    }
    eventually("the dead producers are forgotten", || rig.mock.open_connections() == 0);
}

#[test]
fn a_ticket_for_other_tokens_is_refused_at_once() {
    let (prefill, decode) = Rig::new().pair();
    let error = decode.claim("r", &prefill.hold(&[1], 1), Digest::of(b"other")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DigestMismatch);
}

#[test]
fn deregistering_waits_for_a_read_in_flight() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = rig.pair();
    rig.mock.next_read(Script::new().wait(&gate).ignoring_cancel());
    decode.start_pull(&prefill.hold(&[1], 1), &[1]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    std::thread::scope(|scope| {
        let deregistering = scope.spawn(|| decode.deregister());
        assert!(!ends_within_a_while(&decode));
        assert!(!deregistering.is_finished());
        gate.open();
        deregistering.join().unwrap().unwrap();
    });
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn deregistering_one_rank_ends_its_holds_and_the_next_cache_is_served() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(2), rig.solo());
    decode.load(&prefill.offer(&[1], 1), &[1]).unwrap();
    released(&prefill.scheduler);
    let before = prefill.offer(&[1], 2);
    prefill.ranks[1].deregister().unwrap();
    prefill.ranks[1].register(prefill.ranks[1].cache.clone()).unwrap();
    let after = prefill.offer(&[2], 3);

    assert_eq!(released(&prefill.scheduler), ReleaseCause::Deregistered);
    eventually("the old links are gone", || decode.status().unwrap().peers.is_empty());
    assert_eq!(decode.load(&before, &[1]).unwrap_err().kind(), ErrorKind::Withdrawn);
    decode.load(&after, &[1]).unwrap();
    assert!(decode.holds(&[1], 3));
}

#[test]
fn nothing_is_read_before_the_offers_event_nor_written_before_the_pulls() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    for order in [[0, 1], [1, 0]] {
        let (kernels, reads) =
            ([Arc::new(Kernel::default()), Arc::default()], rig.mock.reads().len());
        let ticket = prefill.offer(offer_of(&[1], 7).after(kernels[0].clone())).unwrap();
        decode.pull(pull_of(&claim(&decode, &ticket), &[2]).after(kernels[1].clone())).unwrap();
        for kernel in order {
            assert!(!ends_within_a_while(&decode));
            assert_eq!(rig.mock.reads().len(), reads);
            prefill.fill(&[1], 7);
            kernels[kernel].finish();
        }
        outcome(&decode).unwrap();
        assert!(decode.holds(&[2], 7));
    }
}

#[test]
fn a_failover_waits_until_the_broken_transport_has_stopped_writing() {
    let (slow, fast, gate) = (Mock::new().named("slow"), Mock::new().named("fast"), Gate::new());
    let mut rig = Rig::over(fast.clone()).with(|config| config.stall_timeout = A_WHILE);
    rig.transports = rig.transports.with(slow.clone());
    let (prefill, decode) = rig.pair();
    fast.next_read(Script::new().wait(&gate).ignoring_cancel());
    decode.start_pull(&prefill.hold(&[1], 1), &[2]);
    eventually("it has stalled", || decode.counter(telemetry::TRANSPORT_FAILURES, &[]) == 1);
    std::thread::sleep(A_WHILE);
    let (reads, released_early) = (slow.reads().len(), prefill.poll());
    gate.open();
    assert_eq!((reads, released_early), (0, None));
    assert_eq!(outcome(&decode).unwrap(), "slow");
    assert!(decode.holds(&[2], 1));
}
