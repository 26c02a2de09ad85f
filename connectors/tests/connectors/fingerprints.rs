//! KV of other weights, or from before a reset, is never offered or loaded.

use kvferry_connectors::metric;
use kvferry_connectors::testing::{Host, Prompt, Setup, Stage};
use kvferry_engine::Fingerprint;

use crate::support::{Pair, labelled};

fn change_weights(host: &mut Host, digest: &str) {
    host.reset();
    host.identify(&Fingerprint::new([("weights", digest)]).unwrap());
}

fn loaded_tokens(pair: &mut Pair, first_token: u32) -> u32 {
    let request = pair.prefill(&first_token.to_string(), first_token..first_token + 50);
    let tokens = pair.decode.serve(request).loaded_tokens();
    pair.settle();
    tokens
}

#[test]
fn decode_computes_locally_until_both_sides_have_the_same_weights() {
    let mut pair = Pair::stacked(Setup::dense(2));
    change_weights(&mut pair.prefill, "a");
    change_weights(&mut pair.decode, "a");
    assert_eq!(loaded_tokens(&mut pair, 0), 50);
    change_weights(&mut pair.decode, "b");
    assert_eq!(loaded_tokens(&mut pair, 100), 0);
    assert_eq!(labelled(&pair.decode, metric::UNUSABLE_TICKETS, "incompatible"), 1);
    change_weights(&mut pair.prefill, "b");
    assert_eq!(loaded_tokens(&mut pair, 200), 50);
}

#[test]
fn a_reset_on_either_side_ends_a_queued_handoff() {
    for on_prefill in [true, false] {
        let mut pair = Pair::stacked(Setup::dense(1));
        let request = pair.prefill("a", 0..50);
        if on_prefill {
            pair.prefill.reset();
            pair.prefill.settle();
        }
        pair.decode.submit(request);
        if !on_prefill {
            pair.decode.reset();
        }
        pair.settle();
        assert_eq!(pair.decode.served("a").loaded_tokens(), 0);
        assert_eq!(pair.decode.stat("transfer", metric::UNUSABLE_TICKETS), 1);
    }
}

#[test]
fn a_prompt_that_was_begun_before_a_reset_is_offered_only_if_it_is_begun_anew() {
    let mut pair = Pair::stacked(Setup::dense(1));
    for id in ["begun", "preempted"] {
        pair.prefill.submit(Prompt::new(id, 0..50).generating(5).for_remote_decode());
    }
    pair.prefill.step_until(|host| host.stage("preempted") == Stage::Running);
    pair.prefill.submit(Prompt::new("queued", 0..50).for_remote_decode());
    pair.prefill.reset();
    pair.prefill.preempt("preempted");
    pair.prefill.step_until(|host| host.live().iter().all(|id| host.stage(id) == Stage::Held));
    assert_eq!(pair.prefill.live(), ["preempted", "queued"]);
    assert_eq!(pair.prefill.stat("transfer", metric::REFUSED_OFFERS), 1);
}

#[test]
fn a_pause_does_not_wait_for_the_lease_of_a_claimed_or_an_unclaimed_hold() {
    let mut pair = Pair::stacked(Setup::dense(2));
    let request = pair.prefill("claimed", 0..50);
    pair.decode.submit(request);
    pair.prefill.set_paused(true);
    pair.prefill("ends in the pause", 100..150);
    pair.prefill.settle();
    assert_eq!(labelled(&pair.prefill, "kvferry_releases_total", "withdrawn"), 2);

    pair.prefill.set_paused(false);
    assert_eq!(loaded_tokens(&mut pair, 200), 50);
}
