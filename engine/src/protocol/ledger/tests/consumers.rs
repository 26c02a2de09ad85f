//! What consumers ask, in any order.

use super::*;

#[test]
fn an_offer_and_two_notifications_free_once_after_the_last_in_any_order() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut bench = Bench::solo();
        for step in order {
            assert_eq!(bench.ended, []);
            match step {
                2 => bench.give(offer(0)),
                rank => bench.ask(PEER, 0, done(reader(rank, 2), None)),
            }
        }
        assert_eq!(bench.ended, [(0, ReleaseCause::Read)]);
        assert!(bench.ledger.is_empty() && bench.deadlines.next().is_none());
    }
}

#[test]
fn readers_are_counted_by_identity() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    (0..4).for_each(|_| bench.ask(PEER, 0, done(reader(0, 4), None)));
    assert_eq!(bench.ended, []);
    (1..4).for_each(|rank| bench.ask(PEER, 0, done(reader(rank, 4), None)));
    assert_eq!(bench.ended, [(0, ReleaseCause::Read)]);
}

#[test]
fn a_flood_of_unknown_ids_is_bounded_and_evicts_nothing() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    bench.ask(PEER, 1, Ask::Release(None));
    (100..10_100).for_each(|number| bench.ask(OTHER_PEER, number, Ask::Release(None)));
    bench.ask(PEER, 2, Ask::Release(None));
    assert_eq!(bench.ledger.early_count(), 2 + Limits::default().early_messages);

    bench.give(offer(1));
    bench.give(offer(2));
    assert_eq!(bench.ended, [(1, ReleaseCause::GivenUp), (2, ReleaseCause::GivenUp)]);
    assert_eq!(bench.ledger.hold_count(), 1);
    bench.run_until(31);
    assert!(bench.ledger.is_empty());
}

#[test]
fn an_early_read_is_granted_when_the_offer_comes_although_a_release_came_first() {
    let mut bench = Bench::solo();
    bench.ask(OTHER_PEER, 0, Ask::Release(None));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    assert_eq!(bench.answers, []);
    bench.give(offer(0));
    assert!(matches!(bench.answers[..], [Answer::Granted { .. }]));
    assert_eq!(bench.ended, []);
}

#[test]
fn a_hold_that_has_ended_is_refused_at_once_and_one_that_never_comes_in_the_end() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    bench.ask(PEER, 0, Ask::Release(None));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    assert_eq!(bench.refusal(), Some(ErrorKind::SpentTicket));
    bench.ask(PEER, 1, Ask::Read(reader(0, 1)));
    bench.run_until(29);
    assert_eq!(bench.ledger.early_count(), 1, "an offer may still come");
    bench.run_until(30);
    assert_eq!(bench.refusal(), Some(ErrorKind::ForeignTicket));
}

#[test]
fn a_verdict_is_repeated_but_an_unknown_grant_gets_no() {
    let mut bench = Bench::solo();
    (0..2).for_each(|number| bench.give(offer(number)));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    for _ in 0..2 {
        bench.ask(PEER, 0, done(reader(0, 1), Some(GrantId(0))));
        assert_eq!(bench.answers.last(), Some(&Answer::Lasted(PullId(0))));
    }
    bench.ask(PEER, 1, done(reader(0, 1), Some(GrantId(7))));
    assert!(bench.refusal().is_some());
}

#[test]
fn only_a_repeated_read_of_a_hold_that_is_not_ready_is_answered_with_kept() {
    let (mut bench, reader) = (Bench::solo(), reader(0, 1));
    bench.give(pending_offer(0));
    bench.ask(PEER, 0, Ask::Read(reader));
    assert_eq!(bench.answers, []);
    bench.ask(PEER, 0, Ask::Read(reader));
    bench.give(ready(0));
    bench.ask(PEER, 0, Ask::Read(reader));
    assert!(matches!(bench.answers[..], [Answer::Kept(..), Answer::Granted { .. }]));
}

/// The only reader of another claim than [`reader`]'s.
fn rival(number: u64) -> Reader {
    let claim = ClaimId { instance: Incarnation(3), number };
    Reader { attempt: Attempt { claim, readers: 1 }, rank: 0, pull: PullId(100) }
}

#[test]
fn a_ticket_of_another_offer_or_another_run_moves_nothing() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    let (hold, other_run) = (terms(0).hold, HoldId { instance: Incarnation(9), number: 0 });
    let tickets =
        [(hold, [8; 32], ErrorKind::ForeignTicket), (other_run, SEAL, ErrorKind::StaleTicket)];
    for (hold, seal, kind) in tickets {
        for ask in [Ask::Release(None), Ask::Read(reader(0, 1))] {
            bench.give(Input::Request(PEER, Request { hold, seal, ask }));
        }
        assert_eq!(bench.refusal(), Some(kind));
    }
    assert_eq!((bench.answers.len(), bench.ended), (2, vec![]));
}

#[test]
fn a_rank_reads_once_under_each_claim() {
    let (mut bench, first) = (Bench::solo(), reader(0, 2));
    let mut is_spent_after = |ask| {
        bench.give(offer(0));
        // This keeps the hold, whatever becomes of the first claim.
        bench.ask(OTHER_PEER, 0, Ask::Claim(rival(0).attempt));
        bench.ask(PEER, 0, ask);
        bench.ask(PEER, 0, Ask::Read(Reader { pull: PullId(1), ..first }));
        bench.refusal() == Some(ErrorKind::SpentTicket)
    };
    assert!(is_spent_after(Ask::Read(first)));
    assert!(is_spent_after(done(first, None)));
    assert!(is_spent_after(Ask::Release(Some(first.attempt))));
    bench.ask(PEER, 0, Ask::Claim(first.attempt));
    assert_eq!(bench.answers.last(), Some(&Answer::Over(first.attempt.claim)));
}

#[test]
fn a_hold_counts_as_read_only_if_every_rank_of_some_claim_loaded_it() {
    let failed = |reader| Ask::Done { reader, loaded: false, confirm: None };
    let cases = [
        (
            vec![failed(reader(0, 2)), done(reader(1, 2), None), failed(rival(0))],
            ReleaseCause::GivenUp,
        ),
        (vec![failed(reader(0, 1)), done(rival(0), None)], ReleaseCause::Read),
        (vec![done(reader(0, 1), None), failed(rival(0))], ReleaseCause::Read),
    ];
    for (asks, cause) in cases {
        let mut bench = Bench::solo();
        bench.give(offer(0));
        bench.ask(PEER, 0, Ask::Claim(rival(0).attempt));
        asks.into_iter().for_each(|ask| bench.ask(PEER, 0, ask));
        assert_eq!(bench.ended, [(0, cause)]);
    }
}

#[test]
fn a_lost_link_ends_only_its_own_claims_and_reads() {
    let (mut bench, reader) = (Bench::solo(), reader(0, 1));
    bench.copying = vec![GrantId(0), GrantId(1)];
    (0..3).for_each(|number| bench.give(offer(number)));
    bench.ask(PEER, 0, Ask::Claim(reader.attempt));
    bench.ask(PEER, 1, Ask::Read(reader));
    bench.ask(OTHER_PEER, 1, Ask::Claim(reader.attempt));
    bench.ask(OTHER_PEER, 1, Ask::Read(rival(0)));
    bench.ask(PEER, 2, Ask::Claim(reader.attempt));
    bench.ask(OTHER_PEER, 2, Ask::Claim(rival(0).attempt));
    (bench.answers, bench.others) = Default::default();

    bench.give(Input::LinkLost(PEER));
    assert_eq!(bench.ended, [(0, ReleaseCause::PeerLost)]);
    assert!(matches!(bench.others[..], [Effect::CloseGrant(GrantId(0))]));
    let refused = Answer::ClaimRefused(reader.attempt.claim, ReleaseCause::PeerLost.refusal());
    assert_eq!(bench.answers, vec![refused; 3]);
    let kept = bench.ledger.oldest_holds(bench.now);
    assert_eq!(Vec::from_iter(kept.iter().map(|it| (it.claims, it.grants))), [(1, 1), (1, 0)]);
}

#[test]
fn what_a_lost_link_asked_early_is_let_go_and_its_quota_is_not_shared() {
    let mut bench = Bench::solo();
    (0..2).for_each(|_| bench.ask(PEER, 0, Ask::Claim(reader(0, 1).attempt)));
    bench.ask(PEER, 1, Ask::Read(reader(0, 1)));
    bench.ask(OTHER_PEER, 2, Ask::Claim(rival(0).attempt));
    assert_eq!(bench.ledger.early_count(), 3);
    bench.give(Input::LinkLost(PEER));
    (0..3).for_each(|number| bench.give(offer(number)));
    assert_eq!(bench.ended, [(0, ReleaseCause::GivenUp), (1, ReleaseCause::GivenUp)]);
    assert_eq!(bench.answers, [Answer::Kept(rival(0).attempt.claim, None)]);
    bench.give(Input::LinkLost(OTHER_PEER));
    assert!(bench.ledger.is_empty());
}

#[test]
fn claims_past_the_limits_are_refused_and_open_ones_are_still_renewed() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    for ask in [Ask::Claim(reader(0, 0).attempt), Ask::Read(reader(2, 2))] {
        bench.ask(PEER, 0, ask);
        assert_eq!(bench.refusal(), Some(ErrorKind::InvalidRequest));
    }
    let limit = crate::config::limits::ATTEMPTS_PER_HOLD as u64;
    bench.ask(PEER, 0, Ask::Claim(rival(0).attempt));
    (1..limit).for_each(|number| bench.ask(PEER, 0, Ask::Release(Some(rival(number).attempt))));
    for (number, refusal) in [(limit, Some(ErrorKind::Overloaded)), (0, None)] {
        bench.ask(PEER, 0, Ask::Claim(rival(number).attempt));
        assert_eq!(bench.refusal(), refusal);
    }
}
