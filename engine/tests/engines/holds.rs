//! When holds end, and when they do not.

use std::time::Duration;

use kvferry_engine::{Digest, Engine, ErrorKind, Event, ReleaseCause, Ticket, telemetry};
use kvferry_mock::{Gate, Mock, Script};

use crate::rig::*;

const SHORT: Duration = Duration::from_millis(300);

fn family_of(prefill: &Node, count: u32) -> Vec<Ticket> {
    let sibling = |block| {
        prefill.fill(&[block], 1);
        prefill.offer(offer_of(&[block], 1).family(Digest::of(b"n=8"))).unwrap()
    };
    (0..count).map(sibling).collect()
}

#[test]
fn pulling_one_of_eight_siblings_releases_them_all() {
    let (prefill, decode) = Rig::new().pair();
    let tickets = family_of(&prefill, 8);
    let claims: Vec<_> = (0..8).map(|_| claim(&decode, &tickets[3])).collect();
    decode.pull(pull_of(&claims[0], &[0])).unwrap();
    outcome(&decode).unwrap();
    assert!((0..7).all(|_| released(&prefill) == ReleaseCause::Sibling));
    assert_eq!(prefill.status().unwrap().holds[0].claims, 7);

    claims[1..].iter().for_each(|claim| decode.release(claim));
    assert_eq!(released(&prefill), ReleaseCause::Read);
    assert_eq!(prefill.counter(telemetry::RELEASES, &[("cause", "expired")]), 0);
    assert_eq!(prefill.counter(telemetry::RELEASES, &[("cause", "sibling")]), 7);
}

#[test]
fn a_sibling_that_comes_after_the_release_is_released_at_once() {
    let (prefill, decode) = Rig::new().pair();
    decode.give_up(&family_of(&prefill, 1)[0]).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
    family_of(&prefill, 1);
    assert_eq!(released(&prefill), ReleaseCause::Sibling);
}

#[test]
fn no_release_ends_a_hold_under_an_open_grant() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let ((prefill, decode), stranger) = (rig.pair(), rig.solo());
    let tickets = family_of(&prefill, 2);
    rig.mock.next_read(Script::new().copy(10).wait(&gate));
    let reading = claim(&decode, &tickets[0]);
    decode.pull(pull_of(&reading, &[9])).unwrap();
    assert!(gate.wait_for_arrivals(1, PATIENCE));

    decode.release(&reading);
    tickets.iter().for_each(|ticket| stranger.give_up(ticket).unwrap());
    eventually("only the hold being read is left", || prefill.status().unwrap().hold_count == 1);
    gate.open();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[9], 1));
    assert_drained(&prefill);
}

#[test]
fn two_requests_that_share_a_ticket_both_get_the_bytes_and_it_is_freed_once() {
    let (prefill, decode) = Rig::new().pair();
    let ticket = prefill.hold(&[1], 5);
    for (claim, block) in [claim(&decode, &ticket), claim(&decode, &ticket)].iter().zip([7, 8]) {
        decode.pull(pull_of(claim, &[block])).unwrap();
        outcome(&decode).unwrap();
        assert!(decode.holds(&[block], 5));
    }
    assert_eq!(released(&prefill), ReleaseCause::Read);
    assert_drained(&prefill);
    assert_eq!(prefill.poll(), None);
}

#[test]
fn a_claim_after_the_hold_has_ended_is_refused_and_counted() {
    let rig = Rig::new();
    let ((prefill, decode), elsewhere) = (rig.pair(), rig.solo());
    let ticket = prefill.hold(&[1], 1);
    decode.load(&ticket, &[1]).unwrap();
    released(&prefill);
    claim(&elsewhere, &ticket);
    assert_eq!(claimed(&elsewhere).unwrap_err().kind(), ErrorKind::SpentTicket);
    assert_eq!(elsewhere.counter(telemetry::CLAIM_FAILURES, &[("reason", "spent_ticket")]), 1);
}

#[test]
fn a_stranger_with_the_ticket_frees_every_rank_even_if_it_exits_at_once() {
    let rig = Rig::new();
    let prefill = rig.instance(2);
    let ticket = prefill.offer(&[1], 1);
    eventually("the ranks have it", || {
        prefill.ranks.iter().all(|it| it.status().unwrap().hold_count == 1)
    });
    rig.solo().give_up(&ticket).unwrap();
    assert_eq!(released(&prefill.scheduler), ReleaseCause::GivenUp);
}

#[test]
fn a_release_that_beats_its_offer_to_the_ranks_is_kept_and_counted() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(2), rig.solo());
    decode.load(&prefill.offer(&[1], 1), &[1]).unwrap();
    released(&prefill.scheduler);
    let kept = |rank: &Node| rank.counter(telemetry::EARLY_MESSAGES, &[("outcome", "kept")]);
    let before = kept(&prefill.ranks[0]);

    rig.network.freeze(prefill.scheduler.address());
    decode.give_up(&prefill.offer(&[2], 2)).unwrap();
    eventually("the rank has kept it", || kept(&prefill.ranks[0]) == before + 1);
    rig.network.thaw(prefill.scheduler.address());
    assert_eq!(released(&prefill.scheduler), ReleaseCause::GivenUp);

    let releases = |engine: &Engine| engine.counter(telemetry::RELEASES, &[]);
    assert_eq!((releases(&prefill.scheduler), releases(&prefill.ranks[0])), (2, 0));
}

#[test]
fn ranks_that_nobody_reads_release_under_the_producers_id() {
    let mut rig = Rig::new();
    rig.replicated = true;
    let (prefill, decode) = (rig.instance(4), rig.solo());
    decode.load(&prefill.offer(&[1], 42), &[2]).unwrap();
    assert_eq!(rig.mock.reads().len(), 1);
    for engine in prefill.ranks.iter().map(|rank| &rank.engine).chain([&prefill.scheduler]) {
        let Some(Event::Released { request, cause, .. }) = engine.wait(PATIENCE) else { panic!() };
        assert_eq!((&*request, cause), ("prefill-42", ReleaseCause::Read));
    }
}

#[test]
fn a_lost_ticket_expires_and_never_yields_the_next_requests_bytes() {
    let (prefill, decode) = Rig::new().pair();
    let long_lived = prefill.hold(&[2], 0x11);
    prefill.fill(&[1], 0xAA);
    let ticket = prefill.offer(offer_of(&[1], 0xAA).lease(SHORT)).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Expired);
    prefill.hold(&[1], 0xBB);

    assert_eq!(decode.load(&ticket, &[1]).unwrap_err().kind(), ErrorKind::Expired);
    decode.load(&long_lived, &[2]).unwrap();
}

#[test]
fn a_lease_that_ends_in_mid_read_fails_the_pull() {
    for mock in [Mock::new(), Mock::new().serving_under_grant()] {
        let rig = Rig::over(mock).with(|config| (config.lease, config.max_lease) = (SHORT, SHORT));
        let ((prefill, decode), gate) = (rig.pair(), Gate::new());
        rig.mock.next_read(Script::new().copy(100).wait(&gate));
        decode.start_pull(&prefill.hold(&[1], 0xAA), &[1]);
        assert_eq!(released(&prefill), ReleaseCause::Expired);
        prefill.fill(&[1], 0xBB);
        gate.open();
        assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Expired);
    }
}

#[test]
fn a_queued_claim_renews_the_lease() {
    let lease = Duration::from_secs(2);
    let (prefill, decode) = Rig::new().with(|config| config.lease = lease).pair();
    let queued = claim(&decode, &prefill.hold(&[1], 1));
    prefill.offer(offer_of(&[2], 2).lease(lease + lease / 2)).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Expired);

    decode.pull(pull_of(&queued, &[1])).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[1], 1));
}

#[test]
fn a_producer_that_aborts_in_mid_read_fails_the_pull() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = (rig.instance(2), rig.solo());
    rig.mock.every_read(Script::new().copy(256).wait(&gate));
    let ticket = prefill.offer(&[1, 2, 3], 1);
    decode.start_pull(&ticket, &[1, 2, 3]);
    assert!(gate.wait_for_arrivals(2, PATIENCE));
    prefill.scheduler.withdraw(&ticket);
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Withdrawn);
}

#[test]
fn a_thousand_cancellations_at_every_stage_return_every_block() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    let mut free: Vec<u32> = (0..BLOCKS).collect();
    let mut held = std::collections::HashMap::new();
    for round in 0..1000 {
        let block = free.pop().unwrap_or_else(|| {
            let Some(Event::Released { hold, .. }) = prefill.wait(PATIENCE) else { panic!() };
            held.remove(&hold).unwrap()
        });
        let ticket = prefill.hold(&[block], 1);
        held.insert(ticket.hold(), block);
        match round % 5 {
            0 => prefill.withdraw(&ticket),
            1 => decode.give_up(&ticket).unwrap(),
            2 => decode.release(&claim(&decode, &ticket)),
            3 => {
                let gate = Gate::new();
                rig.mock.next_read(Script::new().copy(100).wait(&gate));
                let pull = decode.start_pull(&ticket, &[0]);
                assert!(gate.wait_for_arrivals(1, PATIENCE));
                decode.cancel(pull);
                assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Cancelled);
            }
            _ => {
                let pull = decode.start_pull(&ticket, &[0]);
                outcome(&decode).unwrap();
                decode.cancel(pull);
            }
        }
    }
    assert_drained(&prefill);
    assert_eq!(free.len() + std::iter::from_fn(|| prefill.poll()).count(), BLOCKS as usize);
    assert_eq!(prefill.counter(telemetry::RELEASES, &[("cause", "expired")]), 0);
}

#[test]
fn a_consumer_that_stops_or_deregisters_while_it_dials_frees_the_hold() {
    let rig = Rig::new().with(|config| config.lease = 10 * PATIENCE);
    let prefill = rig.solo();
    let endings: [fn(&Node); 2] = [|it| it.shutdown(), |it| it.deregister().unwrap()];
    for end in endings {
        let decode = rig.solo();
        rig.network.freeze(prefill.address());
        claim(&decode, &prefill.hold(&[1], 1));
        std::thread::scope(|scope| {
            scope.spawn(|| end(&decode));
            claimed(&decode).unwrap_err();
            rig.network.thaw(prefill.address());
        });
        assert_eq!(released(&prefill), ReleaseCause::GivenUp);
    }
}
