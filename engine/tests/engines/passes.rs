//! The grants that come with the answer to a claim.

use kvferry_engine::{Claim, ErrorKind, ReleaseCause};
use kvferry_mock::Mock;

use crate::rig::*;

/// A pair that has shaken hands, so that the consumer has a plan.
fn warm_pair(rig: &Rig) -> (Node, Node) {
    let (prefill, decode) = rig.pair();
    decode.load(&prefill.hold(&[0], 0), &[0]).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Read);
    (prefill, decode)
}

#[test]
fn the_pull_of_an_answered_claim_reads_without_a_word_from_the_producer() {
    let rig = Rig::over(Mock::new().serving_under_grant());
    let (prefill, decode) = warm_pair(&rig);
    let first = claim(&decode, &prefill.hold(&[1], 7));
    let second = claim(&decode, &prefill.hold(&[2], 8));
    (0..2).for_each(|_| claimed(&decode).unwrap());

    rig.network.freeze(prefill.address());
    decode.pull(pull_of(&first, &[5])).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[5], 7));
    rig.network.thaw(prefill.address());
    assert_eq!(released(&prefill), ReleaseCause::Read);

    decode.release(&second);
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
    assert_drained(&prefill);
}

#[test]
fn a_grant_that_ended_before_its_pull_yields_a_named_failure() {
    for mock in [Mock::new(), Mock::new().serving_under_grant()] {
        for has_heard in [false, true] {
            let rig = Rig::over(mock.clone());
            let (prefill, decode) = warm_pair(&rig);
            let ticket = prefill.hold(&[1], 0xAA);
            let queued = claim(&decode, &ticket);
            claimed(&decode).unwrap();

            if !has_heard {
                rig.network.freeze(prefill.address());
            }
            prefill.withdraw(&ticket);
            assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
            prefill.fill(&[1], 0xBB);
            if has_heard {
                claimed(&decode).unwrap_err();
            }
            let reads = rig.mock.reads().len();
            decode.pull(pull_of(&queued, &[5])).unwrap();
            if !has_heard {
                eventually("it has tried the dead grant", || rig.mock.reads().len() > reads);
                rig.network.thaw(prefill.address());
            }
            assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
        }
    }
}

#[test]
fn a_pass_travels_in_the_claim_to_ranks_that_then_read_without_a_word_from_the_producer() {
    let rig = Rig::over(Mock::new().serving_under_grant());
    let (prefill, decode) = (rig.instance(2), rig.instance(4));
    for (fill, is_frozen) in [(1, false), (50, true)] {
        let claim = claim(&decode.scheduler, &prefill.offer(&[3, 4], fill));
        claimed(&decode.scheduler).unwrap();
        let carried = serde_json::to_string(&claim).unwrap();
        let frozen = || prefill.ranks.iter().filter(|_| is_frozen).map(|rank| rank.address());
        frozen().for_each(|address| rig.network.freeze(address));
        for rank in &decode.ranks {
            let claim: Claim = serde_json::from_str(&carried).unwrap();
            rank.pull(pull_of(&claim, &[7, 6])).unwrap();
            outcome(rank).unwrap();
            assert!(rank.holds(&[7, 6], fill));
        }
        frozen().for_each(|address| rig.network.thaw(address));
        assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
    }
}

#[test]
fn a_claim_that_the_first_release_serialised_still_loads() {
    let (prefill, decode) = warm_pair(&Rig::new());
    let mut stored = serde_json::to_value(claim(&decode, &prefill.hold(&[1], 3))).unwrap();
    let released_fields = ["id", "request", "ticket", "readers"];
    stored.as_object_mut().unwrap().retain(|name, _| released_fields.contains(&&name[..]));
    decode.pull(pull_of(&serde_json::from_value(stored).unwrap(), &[9])).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[9], 3));
    assert_eq!(released(&prefill), ReleaseCause::Read);
}

#[test]
fn each_of_many_queued_claims_loads_under_its_own_pass() {
    let (prefill, decode) = warm_pair(&Rig::new());
    let ticket = prefill.hold(&[1], 3);
    let claims: Vec<_> = (0..100).map(|_| claim(&decode, &ticket)).collect();
    (0..100).for_each(|_| claimed(&decode).unwrap());
    for claim in claims.iter().rev() {
        decode.fill(&[9], 0);
        decode.pull(pull_of(claim, &[9])).unwrap();
        outcome(&decode).unwrap();
        assert!(decode.holds(&[9], 3));
    }
    assert_eq!(released(&prefill), ReleaseCause::Read);
}

#[test]
fn a_solo_engine_refuses_anothers_claim_which_then_stands() {
    let rig = Rig::new();
    let (prefill, decode) = warm_pair(&rig);
    let claim = claim(&decode, &prefill.hold(&[1], 3));
    let refusal = rig.solo().pull(pull_of(&claim, &[9])).unwrap_err();
    assert!(refusal.to_string().contains("only the claims that it has made"), "{refusal}");

    decode.pull(pull_of(&claim, &[9])).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[9], 3));
}
