//! Prefill and decode on separate hosts.

use std::time::{Duration, Instant};

use kvferry_connectors::testing::{Host, Prompt, Setup, Stage};
use kvferry_connectors::{
    Allocation, Blocks, Connector, Finish, Outcome, Params, TICKET_KEY, TransferConnector,
    TransferRole, metric,
};
use kvferry_engine::layout::GroupKind;
use kvferry_engine::transport::TransportError;
use kvferry_engine::{ErrorKind, Ticket};
use kvferry_mock::{Gate, Mock, Script};

use crate::support::{Pair, engine_config, labelled, start, transfer, transfer_as, transports};

fn dense_pair() -> Pair {
    Pair::transferring(Setup::dense(1), Setup::dense(1))
}

fn unusable(host: &Host, reason: &str) -> u64 {
    labelled(host, metric::UNUSABLE_TICKETS, reason)
}

fn releases(host: &Host, cause: &str) -> u64 {
    labelled(host, "kvferry_releases_total", cause)
}

#[test]
fn a_pull_needs_no_further_step_of_the_producer() {
    for (prefill_ranks, decode_ranks) in [(1, 2), (2, 1), (4, 2)] {
        let mut pair = Pair::transferring(Setup::dense(prefill_ranks), Setup::dense(decode_ranks));
        let request = pair.prefill("a", 0..50);
        assert_eq!(pair.prefill.stat("transfer", "kvferry_holds"), 1);
        assert_eq!(pair.decode.serve(request).tokens_from("transfer"), 50);
        assert_eq!(pair.decode.stat("transfer", metric::LOADED_TOKENS), 50);
        assert_eq!(pair.decode.stat("transfer", "kvferry_pulled_bytes_total"), 50 * 16);
        assert_eq!(pair.prefill.stage("a"), Stage::Held);
        pair.settle();
        assert_eq!(pair.prefill.stat("transfer", "kvferry_holds"), 0);
    }
}

#[test]
fn a_pull_waits_for_the_device_to_finish_with_its_blocks() {
    let (mut slow, lag) = (Setup::dense(1), Duration::from_millis(400));
    slow.device_lag = lag;
    let mut pair = Pair::transferring(Setup::dense(1), slow);
    let request = pair.prefill("a", 0..50);
    let start = Instant::now();
    assert_eq!(pair.decode.serve(request).loaded_tokens(), 50);
    assert!(start.elapsed() >= lag);
    pair.settle();
}

#[test]
fn a_prompt_that_is_cut_to_be_handed_on_does_not_load_its_own_last_token() {
    let mut pair = Pair::transferring(Setup::hybrid(1), Setup::hybrid(1));
    let request = pair.prefill("a", 0..49).for_remote_decode();
    assert_eq!(pair.decode.serve(request).loaded_tokens(), 0);
    assert_eq!(unusable(&pair.decode, "incompatible"), 1);
    pair.prefill.settle();
}

#[test]
fn a_window_that_the_host_has_no_block_for_is_not_loaded() {
    let instance =
        Setup::new(1, &[(GroupKind::Full, 16), (GroupKind::Window { tokens: 31 }, 16)]).instance;
    let null = instance.groups[1].null_block.unwrap();
    let wanted =
        instance.wanted(&[0, 0], Allocation::new(&[vec![1, 2, 3], vec![null, null, 4]], 32));
    assert_eq!((wanted[0].tokens.len(), wanted[1].tokens.len()), (32, 0));
}

#[test]
fn a_recurrent_state_is_handed_over_one_token_early() {
    let mut pair = Pair::transferring(Setup::hybrid(2), Setup::hybrid(1));
    let request = pair.prefill("a", 0..49);
    assert_eq!(pair.prefill.served("a").computed_tokens, 48);
    let served = pair.decode.serve(request);
    assert_eq!((served.loaded_tokens(), served.computed_tokens), (48, 1));
    pair.settle();
}

#[test]
fn a_state_that_has_moved_on_or_a_prompt_of_one_token_gets_no_ticket() {
    let mut host = start(transfer(&Mock::new()), Setup::hybrid(1));
    for prompt in [Prompt::new("on", 0..40).generating(2), Prompt::new("one", [7])] {
        assert_eq!(host.serve(prompt.for_remote_decode()).handoff(), Params::new());
    }
    assert_eq!(host.stat("transfer", metric::REFUSED_OFFERS), 2);
    host.settle();
}

#[test]
fn a_ticket_that_covers_a_token_which_decode_must_compute_is_released() {
    let mut withholding = Setup::dense(1);
    withholding.instance.withhold_tokens = 1;
    let mut pair = Pair::transferring(Setup::dense(1), withholding);
    let request = pair.prefill("a", 0..40);
    assert_eq!(pair.decode.serve(request).computed_tokens, 40);
    assert_eq!(unusable(&pair.decode, "incompatible"), 1);
    pair.settle();
}

#[test]
fn a_prompt_with_tokens_appended_still_matches_its_ticket() {
    let mut pair = dense_pair();
    pair.prefill("a", 0..38);
    let served =
        pair.decode.serve(Prompt::new("b", 0..45).params(pair.prefill.served("a").handoff()));
    assert_eq!((served.loaded_tokens(), served.computed_tokens), (38, 7));
    pair.settle();
}

#[test]
fn mismatched_spent_and_malformed_tickets_compute_locally_and_are_counted() {
    let mut pair = dense_pair();
    let rightful = pair.prefill("a", 0..40);
    let params = pair.prefill.served("a").handoff();
    let computes = |decode: &mut Host, prompt| assert_eq!(decode.serve(prompt).outcomes, []);
    computes(&mut pair.decode, Prompt::new("other", 1..41).params(params.clone()));
    computes(&mut pair.decode, Prompt::new("shorter", 0..39).params(params.clone()));
    assert_eq!(pair.decode.serve(rightful).loaded_tokens(), 40);
    pair.settle();

    computes(&mut pair.decode, Prompt::new("retry", 0..40).params(params.clone()));
    let mut cut = params;
    cut[TICKET_KEY] = cut[TICKET_KEY].as_str().unwrap()[..30].into();
    computes(&mut pair.decode, Prompt::new("cut", 0..40).params(cut));
    let counts = ["digest_mismatch", "spent_ticket", "malformed_ticket"];
    assert_eq!(counts.map(|reason| unusable(&pair.decode, reason)), [2, 1, 1]);
    pair.settle();
}

#[test]
fn a_lost_ticket_frees_its_blocks_at_expiry_and_then_computes_locally() {
    let (mut config, mock) = (engine_config(), Mock::new());
    config.lease = Duration::from_millis(50);
    let producer = TransferConnector::new(config, transports(&mock), TransferRole::Producer);
    let mut pair = dense_pair();
    pair.prefill = start(Box::new(producer), Setup::dense(2));
    let request = pair.prefill("a", 0..40);
    pair.prefill.settle();
    assert_eq!(pair.decode.serve(request).computed_tokens, 40);
    assert_eq!(pair.decode.stat("transfer", metric::UNUSABLE_TICKETS), 1);
    pair.settle();
}

#[test]
fn a_ticket_of_a_dead_producer_computes_locally() {
    let mut pair = dense_pair();
    let request = pair.prefill("a", 0..40);
    let Pair { prefill, mut decode, .. } = pair;
    drop(prefill);
    let served = decode.serve(request);
    assert_eq!((served.computed_tokens, served.outcomes), (40, vec![]));
    assert_eq!(decode.stat("transfer", metric::UNUSABLE_TICKETS), 1);
    decode.settle();
}

#[test]
fn a_request_that_is_rejected_without_its_prompt_gives_the_ticket_up() {
    let mut pair = dense_pair();
    pair.prefill("a", 0..40);
    pair.decode.submit(Prompt::new("a", [0]).params(pair.prefill.served("a").handoff()));
    pair.decode.abort("a");
    pair.settle();
    assert!(releases(&pair.prefill, "given_up") > 0);
    assert_eq!(pair.decode.stat("transfer", metric::UNUSABLE_TICKETS), 0);
}

#[test]
fn a_load_that_fails_on_one_rank_is_recomputed_and_its_ticket_not_offered_again() {
    let mut pair = Pair::transferring(Setup::dense(2), Setup::dense(2));
    pair.mock.next_read(Script::new().copy(100).fail(TransportError::Failed("cut".into())));
    let request = pair.prefill("a", 0..40);
    let served = pair.decode.serve(request);
    assert!(matches!(&served.outcomes[..], [Outcome::LoadFailed(_)]), "{served:?}");
    assert_eq!(served.computed_tokens, 40);
    let counts = [metric::FAILED_LOADS, metric::LOADED_TOKENS];
    assert_eq!(counts.map(|name| pair.decode.stat("transfer", name)), [1, 0]);
    let failed = pair.decode.stats().into_iter().find(|stat| stat.name == metric::FAILED_LOADS);
    assert_eq!(failed.unwrap().labels, [("reason".into(), "transport".into())]);
    pair.settle();
}

#[test]
fn an_abort_cancels_a_pull_that_is_stuck() {
    let (mut pair, gate) = (dense_pair(), Gate::new());
    pair.mock.next_read(Script::new().copy(64).wait(&gate));
    let request = pair.prefill("a", 0..40);
    pair.decode.submit(request);
    pair.decode.step_until(|_| gate.arrivals() == 1);
    pair.decode.abort("a");
    pair.settle();
    let [Outcome::LoadFailed(error)] = &pair.decode.served("a").outcomes[..] else { panic!() };
    assert_eq!(error.kind(), ErrorKind::Cancelled);
}

#[test]
fn pulling_one_sample_of_a_family_frees_all_of_them_and_no_other() {
    let mut pair = dense_pair();
    let samples = (0..8).map(|sample| Prompt::new(format!("{sample}_a"), 0..40).in_family("a"));
    let namesake = Prompt::new("namesake", 1..41).in_family("a");
    for prompt in samples.chain([namesake]) {
        pair.prefill.serve(prompt.for_remote_decode());
    }
    let params = pair.prefill.served("5_a").handoff();
    for sample in 0..8 {
        pair.decode.submit(Prompt::new(format!("{sample}_a"), 0..40).params(params.clone()));
    }
    pair.decode.settle();
    pair.prefill.step_until(|prefill| prefill.live() == ["namesake"]);
    assert!(pair.decode.stat("transfer", metric::LOADED_TOKENS) >= 40);
    assert_eq!(releases(&pair.prefill, "expired"), 0);
    pair.prefill.abort("namesake");
    pair.settle();
}

/// vllm-project/vllm#56614 and vllm-project/vllm#48195.
#[test]
fn each_group_is_loaded_from_its_own_local_hit() {
    let window = GroupKind::Window { tokens: 128 };
    let cases = [(window, [1008, 0], 1088, 80 + 128), (GroupKind::State, [1024, 2048], 3000, 1976)];
    for (kind, have, tokens, cells) in cases {
        let mut setup = Setup::new(1, &[(GroupKind::Full, 16), (kind, 16)]);
        (setup.pool_blocks, setup.chunk_tokens) = (400, 1024);
        let mut pair = Pair::transferring(setup.clone(), setup);
        let request = pair.prefill("a", 0..tokens).having(have);
        pair.decode.serve(request);
        assert_eq!(pair.decode.stat("transfer", metric::LOADED_BYTES), cells * 16);
        pair.settle();
    }
}

/// vllm-project/vllm#55053: after 8 tokens, lookahead has made the table longer than the prompt.
#[test]
fn a_prompt_is_not_offered_until_its_last_token_is_computed() {
    let mut setup = Setup::new(1, &[(GroupKind::Full, 1)]);
    (setup.chunk_tokens, setup.lookahead_tokens) = (4, 3);
    let mut scheduler = transfer(&Mock::new()).scheduler(&setup.instance).unwrap();
    let (request, tables) = (Prompt::new("a", 0..10), [Vec::from_iter(1..=11)]);
    let _ =
        scheduler.arrived(&request, &Params::from_iter([("do_remote_decode".into(), true.into())]));
    scheduler.allocated(&request, Allocation::new(&tables, 0));
    let finished = scheduler.finished(&request, Finish::ran_to_end(&tables, 8).in_flight(2));
    assert_eq!((finished.blocks, finished.params), (Blocks::Free, Ok(Params::new())));

    let mut pair = Pair::transferring(setup.clone(), setup);
    let request = pair.prefill("a", 0..10);
    let ticket = pair.prefill.served("a").handoff()[TICKET_KEY].as_str().unwrap().parse::<Ticket>();
    assert_eq!(ticket.unwrap().tokens(), 10);
    assert_eq!(pair.decode.serve(request).loaded_tokens(), 10);
    pair.settle();
}

#[test]
fn an_instance_keeps_to_its_role() {
    let consumer =
        |mock: &Mock| -> Box<dyn Connector> { Box::new(transfer_as(TransferRole::Consumer, mock)) };
    let mut pair = Pair::new(Setup::hybrid(1), Setup::hybrid(1), consumer);
    let served = pair.decode.serve(Prompt::new("a", 0..40).for_remote_decode());
    assert_eq!((served.computed_tokens, served.handoff()), (40, Params::new()));

    pair.prefill("a", 0..40);
    let astray = Prompt::new("b", 0..40).params(pair.prefill.served("a").handoff());
    assert_eq!(pair.prefill.serve(astray).computed_tokens, 40);
    assert_eq!(unusable(&pair.prefill, "config"), 1);
    pair.settle();
}

#[test]
fn a_producers_rank_that_could_never_find_its_scheduler_is_refused() {
    let connector = transfer_as(TransferRole::Producer, &Mock::new());
    let error = connector.worker(&Setup::dense(1).instance, 0).err().unwrap();
    assert!(error.to_string().contains("give `listen` a fixed one"), "{error}");
}

#[test]
#[should_panic(expected = "poll: Error { kind: EngineStopped")]
fn a_transport_that_cannot_be_stopped_fails_the_host_visibly() {
    let mut config = engine_config();
    config.fence_timeout = Duration::from_millis(50);
    let decode = |mock: &Mock| -> Box<dyn Connector> {
        Box::new(TransferConnector::new(config.clone(), transports(mock), TransferRole::Consumer))
    };
    let (mut pair, gate) = (Pair::new(Setup::dense(1), Setup::dense(1), decode), Gate::new());
    pair.mock.next_read(Script::new().wait(&gate).ignoring_cancel());
    let request = pair.prefill("a", 0..40);
    pair.decode.submit(request);
    pair.decode.step_until(|_| gate.arrivals() == 1);
    pair.decode.abort("a");
    pair.decode.settle();
}
