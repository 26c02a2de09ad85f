//! The state machines under the simulator.

use kvferry_engine::testing::simulator::{Sabotage, Tally, run};

const SEEDS: u64 = 3000;

#[test]
fn every_promise_holds_under_faults() {
    let mut tally = Tally::new();
    for seed in 0..SEEDS {
        run(seed, None, &mut tally).unwrap_or_else(|violation| panic!("{violation}"));
    }
    let happened = |what, kinds: &[&'static str]| {
        for kind in kinds {
            assert!(tally.get(&(what, *kind)) >= Some(&20), "too few of {what} {kind}: {tally:?}");
        }
    };
    happened("fault", &["crash", "pause", "cut", "remap"]);
    happened("step", &["long", "stalled"]);
    happened("grant", &["closed in mid-copy"]);
    happened("panic", &["in a machine", "before an effect", "after an effect"]);
    happened("read", &["broke", "fell back", "confirmed by the board"]);
    happened("read", &["under a pass", "of a later increment"]);
    happened("claim", &["found", "left early", "left late", "expired", "digest_mismatch"]);
    happened("claim", &["incompatible", "peer_lost", "withdrawn"]);
    happened("claim", &["found in a room"]);
    happened("offer", &["demanded"]);
    happened("message", &["early"]);
    happened(
        "pull",
        &[
            "pulled",
            "cancelled",
            "spent_ticket",
            "peer_lost",
            "transport",
            "withdrawn",
            "incompatible",
        ],
    );
    happened("released", &["read", "given_up", "sibling", "expired", "peer_lost", "deregistered"]);
}

#[test]
fn a_seed_replays_exactly() {
    let tallies = [(); 2].map(|()| {
        let mut tally = Tally::new();
        (0..50).for_each(|seed| run(seed, None, &mut tally).unwrap());
        tally
    });
    assert_eq!(tallies[0], tallies[1]);
}

fn promise_broken_without(sabotage: Sabotage) -> u8 {
    let failure = |seed| run(seed, Some(sabotage), &mut Tally::new()).err();
    let violation = (0..SEEDS).find_map(failure).expect("the simulator missed the bug");
    assert_eq!(failure(violation.seed).as_ref(), Some(&violation));
    println!("{violation}");
    violation.promise
}

#[test]
fn without_the_grant_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoGrant), 1);
}

#[test]
fn without_the_confirmation_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoConfirmation), 1);
}

#[test]
fn without_waiting_for_a_lost_rank_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoRankFence), 1);
}

#[test]
fn without_early_staging_it_finds_a_leak() {
    assert_eq!(promise_broken_without(Sabotage::NoEarlyStaging), 3);
}

#[test]
fn without_waiting_for_running_copies_it_finds_an_early_end() {
    assert_eq!(promise_broken_without(Sabotage::NoDrain), 2);
}

#[test]
fn without_the_fence_before_a_failover_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoFailoverFence), 1);
}

#[test]
fn without_taking_grants_off_the_board_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoBoardErasure), 1);
}

#[test]
fn without_repeating_an_interrupted_effect_it_finds_something_that_never_ends() {
    assert!([2, 3].contains(&promise_broken_without(Sabotage::NoEffectRetry)));
}

#[test]
fn without_the_fingerprint_in_a_grant_it_finds_another_models_kv() {
    assert_eq!(promise_broken_without(Sabotage::NoFingerprint), 7);
}

#[test]
fn without_waiting_for_an_advances_event_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoAdvanceEvent), 1);
}

#[test]
fn without_confirming_the_last_increment_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoLaterConfirmation), 1);
}

#[test]
fn without_the_digest_beside_a_key_it_finds_another_requests_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoDigestWithKey), 1);
}

#[test]
fn without_parking_an_early_claim_it_finds_a_leak() {
    assert_eq!(promise_broken_without(Sabotage::NoParking), 3);
}

#[test]
fn without_closing_a_pass_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoPassClosure), 1);
}

#[test]
fn without_each_ranks_own_tables_it_finds_wrong_bytes() {
    assert_eq!(promise_broken_without(Sabotage::NoOwnTables), 1);
}

#[test]
fn without_parties_it_finds_ranks_that_load_different_samples() {
    assert_eq!(promise_broken_without(Sabotage::NoParty), 1);
}
