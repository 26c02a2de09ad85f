//! KV moves only between equal fingerprints, and a claim that cannot be pulled fails as a claim.

use kvferry_engine::layout::GroupKind;
use kvferry_engine::{Engine, Error, ErrorKind, Fingerprint, ReleaseCause, Ticket};

use crate::rig::*;

fn facets(facets: &[(&str, &str)]) -> Fingerprint {
    Fingerprint::new(facets.iter().copied()).unwrap()
}

fn weights(digest: &str) -> Option<Fingerprint> {
    Some(facets(&[("dtype", "bf16"), ("weights", digest)]))
}

fn named(name: &str) -> Option<Fingerprint> {
    Some(facets(&[("dtype", "bf16"), ("weights", "a"), (Fingerprint::MODEL_NAME, name)]))
}

/// An instance that knows its ranks' layouts, as a connector's does.
fn instance(rig: &Rig, ranks: u32, fingerprint: Option<Fingerprint>) -> Instance {
    let instance = rig.instance(ranks);
    let layouts = instance.ranks.iter().map(|rank| (**rank.cache.layout()).clone());
    instance.scheduler.check_claims_against(layouts.collect()).unwrap();
    fingerprint.into_iter().for_each(|it| instance.scheduler.set_fingerprint(it).unwrap());
    instance
}

fn load(decode: &Instance, ticket: &Ticket) -> Result<(), Error> {
    let claim = claim(&decode.scheduler, ticket);
    claimed(&decode.scheduler)?;
    for rank in &decode.ranks {
        rank.pull(pull_of(&claim, &[8, 9])).unwrap();
        outcome(rank).expect("what was known beforehand failed the claim");
        assert!(rank.holds(&[8, 9], 1));
    }
    Ok(())
}

fn hand_over(prefill: &Instance, decode: &Instance) -> Result<(), Error> {
    let loaded = load(decode, &prefill.offer(&[1, 2], 1));
    let cause = if loaded.is_ok() { ReleaseCause::Read } else { ReleaseCause::GivenUp };
    assert_eq!(released(&prefill.scheduler), cause);
    loaded
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn other_weights_fail_the_claim_until_both_sides_agree() {
    let rig = Rig::new();
    let (prefill, decode) = (instance(&rig, 2, weights("a")), instance(&rig, 4, weights("a")));
    hand_over(&prefill, &decode).unwrap();
    decode.scheduler.set_fingerprint(weights("b").unwrap()).unwrap();
    assert_refused(hand_over(&prefill, &decode), "other KV: `weights` is b here, but a there");

    let stale = prefill.offer(&[3, 4], 1);
    prefill.scheduler.set_fingerprint(weights("b").unwrap()).unwrap();
    hand_over(&prefill, &decode).unwrap();
    assert_refused(load(&decode, &stale), "`weights` is b here, but a there");
    assert_eq!(prefill.scheduler.status().unwrap().fingerprint, weights("b"));
}

#[test]
fn a_pull_that_does_not_wait_for_its_claim_writes_nothing_of_other_weights() {
    let rig = Rig::new();
    let (prefill, decode) = (instance(&rig, 1, weights("a")), instance(&rig, 1, weights("a")));
    hand_over(&prefill, &decode).unwrap();
    // A claim of another engine keeps the hold, so that only the pull's own check can refuse it.
    let (ticket, keeper) = (prefill.offer(&[1, 2], 2), rig.solo());
    let keep = claim(&keeper, &ticket);
    claimed(&keeper).unwrap();
    let mut carried = serde_json::to_value(&keep).unwrap();
    carried["fingerprint"] = serde_json::to_value(weights("b")).unwrap();
    let pull = pull_of(&serde_json::from_value(carried).unwrap(), &[8, 9]);
    decode.ranks[0].pull(pull).unwrap();
    assert_refused(outcome(&decode.ranks[0]), "`weights` is b here");
    assert!(decode.ranks[0].holds(&[8, 9], 1));
}

#[test]
fn a_requests_own_facets_are_compared_too() {
    let (prefill, decode) = Rig::new().pair();
    let adapter = |digest| facets(&[("adapter", digest)]);
    let verdict = |ours: Option<Fingerprint>| {
        let ticket = prefill.offer(offer_of(&[1], 1).facets(adapter("x"))).unwrap();
        let claim = decode.claim_with("decode", &ticket, ticket.digest(), ours).unwrap();
        let verdict = claimed(&decode);
        decode.release(&claim);
        released(&prefill);
        verdict
    };
    assert!(prefill.offer(offer_of(&[1], 1).facets(adapter("x"))).is_err());
    [&prefill, &decode].iter().for_each(|it| it.set_fingerprint(weights("a").unwrap()).unwrap());
    verdict(Some(adapter("x"))).unwrap();
    assert_refused(verdict(Some(adapter("y"))), "`adapter` is y here, but x there");
    assert_refused(verdict(None), "`adapter` is absent here, but x there");
}

#[test]
fn names_count_only_without_a_fingerprint_or_where_one_side_insists() {
    let rig = Rig::new();
    for (theirs, ours, counts) in [
        (weights("a"), weights("a"), false),
        (named("toy"), weights("a"), true),
        (weights("a"), named("other"), true),
        (None, weights("a"), true),
        (weights("a"), None, true),
        (None, None, true),
    ] {
        let prefill = instance(&rig, 1, theirs);
        hand_over(&prefill, &instance(&rig, 2, ours.clone())).unwrap();
        let outcome =
            hand_over(&prefill, &instance(&Rig { model: "other", ..rig.clone() }, 2, ours));
        match counts {
            true => assert_refused(outcome, r#"model is "other" here, but "toy""#),
            false => outcome.unwrap(),
        }
    }
}

#[test]
fn a_setting_refuses_a_producer_without_a_fingerprint() {
    let rig = Rig::new();
    let decode = instance(&rig.with(|config| config.require_fingerprint = true), 1, weights("a"));
    hand_over(&instance(&rig, 1, weights("a")), &decode).unwrap();
    assert_refused(hand_over(&instance(&rig, 1, None), &decode), "has no fingerprint");
}

#[test]
fn a_layout_that_cannot_be_pulled_fails_each_claim() {
    let rig = Rig::new();
    let decode = instance(&rig, 2, weights("a"));
    let prefill = instance(&Rig { dtype: "fp8", ..rig }, 2, weights("a"));
    for _ in 0..2 {
        assert_refused(hand_over(&prefill, &decode), r#"dtype is "bf16" here, but "fp8""#);
    }
}

#[test]
fn a_window_that_keeps_less_than_is_wanted_fails_the_claims_that_outgrow_it() {
    let rig = Rig::new();
    let decode = instance(&rig, 1, None);
    let windowed =
        |tokens| instance(&Rig { kind: GroupKind::Window { tokens }, ..rig.clone() }, 1, None);
    hand_over(&windowed(32), &decode).unwrap();
    assert_refused(hand_over(&windowed(31), &decode), "keeps only the last 31 of 32 tokens");
}

#[test]
fn a_producer_that_registers_another_cache_is_judged_anew() {
    let rig = Rig::new();
    let (prefill, decode) = (Rig { dtype: "fp8", ..rig.clone() }.solo(), instance(&rig, 1, None));
    assert_refused(load(&decode, &prefill.hold(&[1, 2], 1)), "dtype");
    let fitting = rig.solo();
    fitting.deregister().unwrap();
    prefill.deregister().unwrap();
    prefill.register(fitting.cache.clone()).unwrap();
    eventually("the links have gone", || decode.scheduler.status().unwrap().peers.len() == 1);
    fitting.fill(&[1, 2], 1);
    load(&decode, &prefill.offer(offer_of(&[1, 2], 1)).unwrap()).unwrap();
}

#[test]
fn a_rank_has_no_fingerprint_of_its_own() {
    let instance = Rig::new().instance(1);
    let rank: &Engine = &instance.ranks[0];
    assert_eq!(rank.set_fingerprint(facets(&[])).unwrap_err().kind(), ErrorKind::InvalidRequest);
}

#[test]
fn long_values_are_hashed_and_many_differences_are_counted() {
    let many = |value: &str| Fingerprint::new((0..9).map(|n| (n.to_string(), value.repeat(200))));
    let (ours, theirs) = (many("a").unwrap(), many("b").unwrap());
    assert!(ours.facets().all(|(_, value)| value.len() == 33));
    assert!(ours.differences(&theirs).unwrap().ends_with("; and 5 more differ"));
    assert_ne!(ours.to_string(), theirs.to_string());
    assert!(Fingerprint::new((0..1025).map(|n| (n.to_string(), ""))).is_err());
}

#[test]
fn drafters_count_only_if_both_sides_have_one() {
    let drafting = |digest| facets(&[("weights", "a"), ("draft.weights", digest)]);
    assert_eq!(facets(&[("weights", "a")]).differences(&drafting("x")), None);
    assert!(drafting("y").differences(&drafting("x")).unwrap().contains("`draft.weights`"));
}

#[test]
fn claims_from_before_and_after_new_layouts_are_all_answered() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.solo(), instance(&rig, 1, None));
    rig.network.freeze(prefill.address());
    for block in 1..=2 {
        claim(&decode.scheduler, &prefill.hold(&[block], 1));
        let layouts = vec![(**decode.ranks[0].cache.layout()).clone()];
        decode.scheduler.check_claims_against(layouts).unwrap();
    }
    rig.network.thaw(prefill.address());
    (1..=2).for_each(|_| claimed(&decode.scheduler).unwrap());
}
