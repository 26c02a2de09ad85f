//! How holds and their families begin, last and end.

use super::*;

#[test]
fn renewal_has_a_maximum() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    for second in (10..600).step_by(10) {
        bench.run_until(second);
        bench.ask(PEER, 0, Ask::Claim(reader(0, 1).attempt));
    }
    assert_eq!(bench.ended, []);
    bench.run_until(600);
    assert_eq!(bench.ended, [(0, ReleaseCause::Expired)]);
    assert_eq!(bench.refusal(), Some(ErrorKind::Expired));
}

#[test]
fn siblings_outlive_their_lease_while_one_of_them_is_claimed() {
    let mut bench = Bench::solo();
    let family = Some(Digest([1; 32]));
    (0..2).for_each(|number| bench.give(Input::Offer(HoldTerms { family, ..terms(number) }, None)));
    for second in (10..100).step_by(10) {
        bench.run_until(second);
        bench.ask(PEER, 1, Ask::Claim(reader(0, 1).attempt));
    }
    bench.ask(PEER, 1, done(reader(0, 1), None));
    assert_eq!(bench.ended, [(0, ReleaseCause::Sibling), (1, ReleaseCause::Read)]);
}

#[test]
fn a_lease_starts_when_a_step_of_a_minute_has_ended() {
    let mut rank = rank_with_a_hold(Instant::now());
    rank.ask(PEER, 0, Ask::Release(None));
    rank.ended.clear();
    rank.give(Input::WaitFor(Vec::new(), Arc::new(Kernel)));
    rank.give(Input::Order(SCHEDULER, Order::Offer(Offering { terms: terms(1), floor: 0 })));
    let mut solo = Bench::solo();
    solo.give(pending_offer(1));
    for mut bench in [solo, rank] {
        bench.run_until(60);
        bench.give(ready(1));
        bench.run_until(89);
        bench.give(ready(1));
        assert_eq!(bench.ended, []);
        bench.run_until(90);
        assert_eq!(bench.ended, [(1, ReleaseCause::Expired)]);
    }
}

#[test]
fn a_hold_that_never_becomes_ready_ends_at_max_lease() {
    let mut bench = Bench::solo();
    bench.give(pending_offer(0));
    bench.run_until(599);
    bench.ask(PEER, 0, Ask::Claim(reader(0, 1).attempt));
    assert_eq!(bench.ended, []);
    bench.run_until(600);
    assert_eq!(bench.ended, [(0, ReleaseCause::Expired)]);
}

#[test]
fn a_hold_ends_once_after_the_last_copy_under_any_of_its_grants() {
    let mut bench = Bench::solo();
    bench.copying = vec![GrantId(0), GrantId(1)];
    bench.give(offer(0));
    (0..2).for_each(|rank| bench.ask(PEER, 0, Ask::Read(reader(rank, 2))));
    // The first grant closes while the hold lives on.
    bench.ask(PEER, 0, done(reader(0, 2), None));
    bench.give(Input::Withdraw(terms(0).hold, ReleaseCause::Withdrawn));
    assert_eq!(bench.refusal(), Some(ErrorKind::Withdrawn));

    for grant in [1, 1, 0] {
        assert_eq!(bench.ended, []);
        assert_eq!((bench.ledger.hold_count(), bench.ledger.oldest_holds(bench.now).len()), (1, 1));
        bench.give(Input::Drained(GrantId(grant)));
    }
    bench.give(Input::Drained(GrantId(0)));
    assert_eq!(bench.ended, [(0, ReleaseCause::Withdrawn)]);
    assert!(bench.ledger.is_empty() && bench.deadlines.next().is_none());
}

#[test]
fn an_offer_that_cannot_be_served_ends_at_once_and_says_why() {
    let mut bench = Bench::solo();
    let beyond_the_pool = Contents::new(vec![vec![u32::MAX]], None).unwrap();
    bench.give(Input::Offer(HoldTerms { contents: beyond_the_pool, ..terms(10) }, None));
    bench.give(pending_offer(11));
    bench.give(Input::Ready(terms(11).hold, Err(Error::invalid("the kernel failed"))));
    (0..=HOLDS).for_each(|number| bench.give(offer(number)));
    assert_eq!(bench.ended, [10, 11, HOLDS].map(|number| (number, ReleaseCause::Refused)));
    assert_eq!(bench.problems(), 3);
}

#[test]
fn no_hold_outlives_its_cache_or_its_engine() {
    let mut bench = Bench::solo();
    let stamped = |number| Input::Offer(HoldTerms { generation: 1, ..terms(number) }, None);
    let registered = Input::Registered(layout(0, 1));
    for input in [offer(0), Input::Deregistered(1), registered, offer(1), stamped(2)] {
        bench.give(input);
    }
    assert_eq!(bench.take_ended(), [0, 1].map(|number| (number, ReleaseCause::Deregistered)));
    [Input::Stop, stamped(3)].into_iter().for_each(|input| bench.give(input));
    assert_eq!(bench.ended, [2, 3].map(|number| (number, ReleaseCause::Shutdown)));
}

#[test]
fn news_of_another_runs_hold_touches_none_of_this_runs() {
    let (mut bench, hold) = (Bench::solo(), HoldId { instance: Incarnation(9), number: 0 });
    bench.give(pending_offer(0));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    bench.give(Input::Ready(hold, Ok(0)));
    bench.give(Input::Withdraw(hold, ReleaseCause::Withdrawn));
    assert_eq!((bench.answers, bench.ended), (vec![], vec![]));
}

#[test]
fn an_offer_waits_for_the_last_step_that_names_it_or_else_for_the_newest() {
    let mut steps = Steps::default();
    let mut push = |names: &[&str]| {
        let event: Arc<dyn DeviceEvent> = Arc::new(Kernel);
        steps.push(names.iter().map(|name| Arc::from(*name)).collect(), event.clone());
        Arc::ptr_eq(&steps.event_for("r").unwrap(), &event)
    };
    assert!(push(&["r"]) && push(&["r"]));
    assert!((1..crate::config::limits::NAMED_STEPS).all(|_| !push(&["other"])));
    assert!(push(&["other"]), "the oldest step is forgotten");
    assert!(push(&["r"]) && push(&[]));
}

fn sibling(family: u8, number: u64) -> Input {
    Input::Offer(HoldTerms { family: Some(Digest([family; 32])), ..terms(number) }, None)
}

#[test]
fn a_family_expires_unless_it_is_claimed_and_then_at_max_lease() {
    let mut bench = Bench::solo();
    [sibling(0, 0), sibling(1, 1), sibling(1, 2)].into_iter().for_each(|it| bench.give(it));
    for second in (10..600).step_by(10) {
        bench.run_until(second);
        bench.ask(PEER, 2, Ask::Claim(reader(0, 1).attempt));
    }
    assert_eq!(bench.take_ended(), [(0, ReleaseCause::Expired)]);
    bench.run_until(600);
    assert_eq!(bench.take_ended(), [1, 2].map(|number| (number, ReleaseCause::Expired)));
    assert!(bench.ledger.is_empty());
}

#[test]
fn a_claim_that_is_not_renewed_keeps_neither_its_hold_nor_the_siblings() {
    let mut bench = Bench::solo();
    (0..2).for_each(|number| bench.give(sibling(0, number)));
    bench.ask(PEER, 0, Ask::Claim(reader(0, 1).attempt));
    bench.run_until(30);
    assert_eq!(bench.ended, [0, 1].map(|number| (number, ReleaseCause::Expired)));
}

#[test]
fn a_released_family_is_remembered_for_a_lease_and_up_to_the_limit() {
    let mut bench = Bench::solo();
    for family in 0..=HOLDS {
        bench.give(sibling(family as u8, family));
        bench.ask(PEER, family, Ask::Release(None));
    }
    bench.run_until(29);
    bench.ended.clear();
    (0..=HOLDS).for_each(|family| bench.give(sibling(family as u8, 10 + family)));
    assert_eq!(bench.ended, [10, 11, 12].map(|number| (number, ReleaseCause::Sibling)));
    assert!(!bench.ledger.is_empty());
    bench.run_until(59);
    assert!(bench.ledger.is_empty());
}

#[test]
fn hold_numbers_are_seen_exactly_once_they_are_offered_or_below_the_floor() {
    let (mut seen, mut expected) = (Seen::default(), BTreeSet::new());
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let number = round + rng.u64(..8);
        if rng.u8(..10) == 0 {
            seen.insert_below(number);
            expected.extend(0..number);
        } else {
            seen.insert(number);
            expected.insert(number);
        }
        assert!((0..220).all(|number| seen.contains(number) == expected.contains(&number)));
    }
}
