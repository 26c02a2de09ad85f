//! Stacks of the real connectors.

use kvferry_connectors::testing::{Prompt, Setup};
use kvferry_connectors::{Outcome, Source, TICKET_KEY, TransferRole, metric};
use kvferry_engine::layout::GroupKind;
use kvferry_engine::transport::TransportError;
use kvferry_mock::{Mock, Script};

use crate::support::{Pair, multi, offload, start, transfer, transfer_as};

fn shares(sources: &[Source]) -> Vec<(&str, u32)> {
    sources.iter().map(|source| (&*source.connector, source.tokens)).collect()
}

/// vllm-project/vllm#36547, where no KV moved and the answers stayed right.
#[test]
fn a_38_token_prompt_through_offload_and_transfer_counts_38_transferred_tokens() {
    let windowed = Setup::new(2, &[(GroupKind::Full, 16), (GroupKind::Window { tokens: 20 }, 16)]);
    for setup in [Setup::dense(1), windowed] {
        let stack = |mock: &Mock| multi([offload(1 << 20), transfer(mock)]);
        let mut pair = Pair::new(setup.clone(), setup.clone(), stack);
        pair.prefill = start(stack(&pair.mock), setup);
        let request = pair.prefill("a", 0..38);
        assert_eq!(pair.decode.serve(request).computed_tokens, 0);
        assert_eq!(pair.decode.stat("transfer", metric::LOADED_TOKENS), 38);
        assert_eq!(pair.decode.stat("offload", metric::LOADED_TOKENS), 0);
        assert!(pair.mock.reads().iter().map(|read| read.copied_bytes).sum::<u64>() >= 38 * 16);
        pair.settle();
    }
}

#[test]
fn an_earlier_child_supplies_its_prefix_and_the_last_the_rest_with_windows_and_states() {
    let mut pair = Pair::stacked(Setup::hybrid(2));
    // The store has states at 32 and 64 only, which must not keep its third block from being used.
    pair.warm((0..48).chain(500..530));
    let request = pair.prefill("a", 0..60).having([16; 3]);
    let served = pair.decode.serve(request);
    assert_eq!(shares(&served.sources), [("offload", 32), ("transfer", 11)]);
    assert_eq!(served.outcomes, [Outcome::Loaded]);
    let bytes = ["offload", "transfer"].map(|name| pair.decode.stat(name, metric::LOADED_BYTES));
    assert_eq!(bytes, [32 * 16, (11 + 20 + 1) * 16]);
    pair.settle();
}

#[test]
fn a_store_after_a_transfer_takes_over_at_a_block_boundary() {
    let stack = |mock: &Mock| multi([transfer(mock), multi([offload(1 << 20)])]);
    let mut pair = Pair::new(Setup::hybrid(1), Setup::hybrid(1), stack);
    pair.warm(0..100);
    pair.prefill("a", 0..39);
    let served =
        pair.decode.serve(Prompt::new("a", 0..100).params(pair.prefill.served("a").handoff()));
    assert_eq!(shares(&served.sources), [("transfer", 32), ("offload", 64)]);
    pair.settle();
}

#[test]
fn a_stored_prefix_without_its_state_does_not_hide_a_shorter_ticket() {
    let mut setup = Setup::hybrid(1);
    // One step computes it all, so the only stored state is at the end of the other prompt.
    setup.chunk_tokens = 96;
    let mut pair = Pair::stacked(setup);
    pair.warm((0..64).chain(500..532));
    pair.prefill("a", 0..49);
    let served =
        pair.decode.serve(Prompt::new("a", 0..80).params(pair.prefill.served("a").handoff()));
    assert_eq!(shares(&served.sources), [("transfer", 48)]);
    pair.settle();
}

#[test]
fn a_child_that_supplies_nothing_releases_its_remote_hold() {
    let mut pair = Pair::stacked(Setup::dense(1));
    pair.warm(0..64);
    let request = pair.prefill("a", 0..64);
    assert_eq!(shares(&pair.decode.serve(request).sources), [("offload", 64)]);
    pair.settle();
    assert_eq!(pair.mock.reads().len(), 0);
}

#[test]
fn a_failure_of_one_child_fails_the_load_and_the_retry_uses_the_other() {
    let mut pair = Pair::stacked(Setup::dense(1));
    pair.warm(0..32);
    pair.mock.next_read(Script::new().fail(TransportError::Failed("cut".into())));
    let request = pair.prefill("a", 0..60);
    let served = pair.decode.serve(request);
    assert!(matches!(served.outcomes[..], [Outcome::LoadFailed(_), Outcome::Loaded]));
    assert_eq!((shares(&served.sources), served.computed_tokens), (vec![("offload", 32)], 28));
    assert_eq!(pair.decode.stat("offload", metric::LOADED_TOKENS), 32);
    pair.settle();
}

#[test]
fn the_part_of_a_window_block_that_no_transfer_filled_is_never_stored() {
    let setup = Setup::new(1, &[(GroupKind::Full, 16), (GroupKind::Window { tokens: 24 }, 16)]);
    let mut pair = Pair::stacked(setup);
    // Fills the window from token 46 on, and a hit of 64 would need it from 40.
    let request = pair.prefill("a", 0..70).generating(30);
    pair.decode.serve(request);
    pair.settle();
    let hits = [70, 85].map(|end| pair.decode.serve(Prompt::new(format!("{end}"), 0..end)));
    assert_eq!(hits.map(|served| served.loaded_tokens()), [0, 80]);
    pair.settle();
}

#[test]
fn params_that_clash_are_an_error_and_the_blocks_are_still_held_once() {
    let mock = Mock::new();
    let second = Box::new(transfer_as(TransferRole::Producer, &mock).named("second"));
    let mut host = start(multi([transfer(&mock), second]), Setup::dense(1));
    let served = host.serve(Prompt::new("a", 0..40).for_remote_decode());
    let error = served.params.unwrap().unwrap_err().to_string();
    assert!(
        ["`transfer`", "`second`", TICKET_KEY].iter().all(|word| error.contains(word)),
        "{error}"
    );
    host.abort("a");
    host.settle();
    assert_eq!(host.served("a").outcomes, [Outcome::Saved]);
}

#[test]
fn a_stack_of_nothing_computes_everything() {
    let mut host = start(multi([]), Setup::hybrid(1));
    assert_eq!(host.serve(Prompt::new("a", 0..40)).computed_tokens, 40);
    host.settle();
}

/// LMCache/LMCache#2933.
#[test]
fn warm_requests_leave_no_page_behind() {
    let mut setup = Setup::new(1, &[(GroupKind::Full, 1024)]);
    (setup.pool_blocks, setup.chunk_tokens) = (320, 1 << 16);
    let mut pair = Pair::stacked(setup);
    let text = Prompt::new("", 0..45_256);
    for round in 0..20 {
        let prompt = text.clone().named(format!("warm{round}"));
        let params = pair.prefill.serve(prompt.clone().for_remote_decode()).handoff();
        let served = pair.decode.serve(prompt.params(params).having([43 * 1024]));
        assert_eq!(served.loaded_tokens(), 45_256 - 43 * 1024);
        pair.settle();
        assert_eq!((pair.prefill.free_blocks(), pair.decode.free_blocks()), (320, 320));
    }
}
