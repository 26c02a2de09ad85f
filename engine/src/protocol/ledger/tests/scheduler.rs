//! A rank and its scheduler.

use super::*;
use crate::plan::Mark;

#[test]
fn ranks_whose_clocks_are_an_hour_apart_hold_equally_long() {
    for offset in [0, 3600, 7200] {
        let mut bench = rank_with_a_hold(Instant::now() + Duration::from_secs(offset));
        bench.run_until(29);
        assert_eq!(bench.ended, []);
        bench.run_until(30);
        assert_eq!(bench.ended, [(0, ReleaseCause::Expired)]);
    }
}

#[test]
fn a_rank_confirms_nothing_once_its_scheduler_has_been_silent_too_long() {
    let mut bench = rank_with_a_hold(Instant::now());
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    bench.run_until(10);
    bench.ask(PEER, 0, done(reader(0, 1), Some(GrantId(0))));
    assert_eq!(bench.refusal(), Some(ErrorKind::PeerLost));
}

#[test]
fn a_rank_reports_no_end_and_does_not_leave_while_a_copy_runs_even_if_the_offer_is_repeated() {
    let mut bench = rank_with_a_hold(Instant::now());
    bench.copying = vec![GrantId(0)];
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    bench.give(Input::Stop);
    bench.give(Input::Order(SCHEDULER, Order::Offer(Offering { terms: terms(0), floor: 0 })));
    assert_eq!(bench.reports, []);
    bench.give(Input::Drained(GrantId(0)));
    let ended = Report::Ended(terms(0).hold, ReleaseCause::Shutdown);
    assert_eq!(bench.reports, [ended, Report::Leave]);
}

const NEW_LINK: LinkId = LinkId(7);

fn order_offer(link: LinkId, hold: HoldId) -> Input {
    Input::Order(link, Order::Offer(Offering { terms: HoldTerms { hold, ..terms(0) }, floor: 0 }))
}

#[test]
fn a_rank_ends_its_holds_when_the_link_to_its_scheduler_is_lost_or_replaced() {
    for loss in [Input::LinkLost(SCHEDULER), Input::SchedulerLinked(NEW_LINK)] {
        let mut bench = rank_with_a_hold(Instant::now());
        bench.give(Input::SchedulerLinked(SCHEDULER));
        bench.give(Input::LinkLost(PEER));
        assert_eq!(bench.ended, []);
        bench.give(loss);
        assert_eq!(bench.ended, [(0, ReleaseCause::PeerLost)]);
    }
}

#[test]
fn a_rank_obeys_only_the_scheduler_that_welcomed_it_about_that_schedulers_holds() {
    let mut bench = rank_with_a_hold(Instant::now());
    let foreign = |number| HoldId { instance: Incarnation(9), number };
    let withdraw = |link, hold| Input::Order(link, Order::Withdraw(hold, ReleaseCause::Withdrawn));
    bench.give(withdraw(NEW_LINK, terms(0).hold));
    bench.give(withdraw(SCHEDULER, foreign(0)));
    bench.give(order_offer(SCHEDULER, foreign(1)));
    assert_eq!((bench.ledger.hold_count(), bench.take_ended()), (1, vec![]));
    bench.give(withdraw(SCHEDULER, terms(0).hold));
    assert_eq!(bench.ended, [(0, ReleaseCause::Withdrawn)]);

    bench.give(Input::SchedulerLinked(NEW_LINK));
    bench.give(order_offer(NEW_LINK, terms(1).hold));
    assert_eq!(bench.ledger.hold_count(), 0);
}

#[test]
fn a_repeated_offer_never_brings_a_hold_back_but_a_new_scheduler_counts_anew() {
    let mut bench = rank_with_a_hold(Instant::now());
    let ended = |number, cause| Report::Ended(terms(number).hold, cause);
    bench.give(order_offer(SCHEDULER, terms(0).hold));
    assert_eq!(bench.reports, []);
    bench.give(order_offer(SCHEDULER, terms(5).hold));
    bench.give(Input::SchedulerLinked(NEW_LINK));
    bench.give(Input::Order(NEW_LINK, vouch(ME, 0, 2)));
    [1, 5].into_iter().for_each(|number| bench.give(order_offer(NEW_LINK, terms(number).hold)));
    assert_eq!(bench.reports, [ended(1, ReleaseCause::Expired), ended(5, ReleaseCause::PeerLost)]);

    bench.give(Input::SchedulerLinked(SCHEDULER));
    bench.give(Input::Order(SCHEDULER, vouch(Incarnation(9), 0, 0)));
    bench.give(order_offer(SCHEDULER, HoldId { instance: Incarnation(9), number: 0 }));
    assert_eq!(bench.ledger.hold_count(), 1);
}

#[test]
fn a_vouch_runs_from_the_beat_that_it_answers_and_never_from_the_future() {
    let mut bench = rank_with_a_hold(Instant::now());
    bench.run_until(8);
    for (link_age, until) in [(5, 15), (2, 15), (100, 18)] {
        bench.others.clear();
        bench.give(Input::Order(SCHEDULER, vouch(ME, link_age, 0)));
        let expected = bench.start + Duration::from_secs(until);
        assert!(matches!(bench.others[..], [Effect::VouchedUntil(it), _] if it == expected));
    }
}

#[test]
fn a_rank_beats_four_times_in_each_vouch_until_it_stops() {
    let mut bench = Bench::new(Role::Rank { rank: 0, ranks: 2 }, Instant::now());
    let beat = Beat { link_age: Duration::ZERO, uptime: Duration::ZERO, generation: 0 };
    let vouch = Order::Vouch { instance: ME, beat, valid_for: Duration::from_secs(4), floor: 0 };
    let inputs = [Input::SchedulerLinked(SCHEDULER), Input::Order(SCHEDULER, vouch), Input::Stop];
    for (input, until) in inputs.into_iter().zip([3, 5, 20]) {
        bench.give(input);
        bench.run_until(until);
    }
    let ages = bench.others.iter().filter_map(|effect| match effect {
        Effect::Report(_, Report::Beat { beat, .. }) => Some(beat.link_age.as_millis()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(ages), [0, 2500, 3000, 4000, 5000]);
}

#[test]
fn a_read_of_a_hold_that_will_never_come_is_refused_as_soon_as_the_rank_knows() {
    let mut bench = rank_with_a_hold(Instant::now());
    bench.ask(PEER, 1, Ask::Read(reader(0, 1)));
    bench.ask(PEER, 2, Ask::Read(reader(0, 1)));
    assert_eq!(bench.refusal(), None);
    bench.give(Input::Order(SCHEDULER, vouch(ME, 0, 2)));
    assert_eq!((bench.refusal(), bench.ledger.early_count()), (Some(ErrorKind::SpentTicket), 1));
    assert_eq!(bench.ended, []);
}

#[test]
fn an_offer_that_arrives_whole_still_waits_for_the_advances_that_came_before_it() {
    let (mut bench, hold) = (rank_with_a_hold(Instant::now()), terms(1).hold);
    let extent = Extent { tokens: 1, blocks: terms(1).contents.blocks, mark: Mark([1].into()) };
    bench.give(Input::Advance(
        hold,
        Growth { generation: 0, extent, after: Some(Arc::new(Kernel)) },
    ));
    bench.give(Input::Order(SCHEDULER, Order::Offer(Offering { terms: terms(1), floor: 0 })));
    bench.ask(PEER, 1, Ask::Read(reader(0, 1)));
    assert_eq!(bench.answers, []);
    bench.give(Input::Ready(hold, Ok(1)));
    assert!(matches!(bench.answers[..], [Answer::Granted { .. }]));
}
