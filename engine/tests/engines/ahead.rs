//! Grants that an engine fetches with its claim.

use kvferry_engine::{ErrorKind, ReleaseCause};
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
    // Answers come in order, so this one follows the first claim's grant.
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
            claim(&decode, &prefill.hold(&[2], 2));
            (0..2).for_each(|_| claimed(&decode).unwrap());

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
fn only_so_many_queued_claims_have_grants_and_all_of_them_load() {
    let (prefill, decode) = warm_pair(&Rig::new());
    let ticket = prefill.hold(&[1], 3);
    let claims: Vec<_> = (0..100).map(|_| claim(&decode, &ticket)).collect();
    (0..100).for_each(|_| claimed(&decode).unwrap());
    let hold = &prefill.status().unwrap().holds[0];
    assert_eq!((hold.claims, hold.grants), (100, 64));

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
