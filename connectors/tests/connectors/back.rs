//! The way back: the next turn's prefill loads what decode computed.

use std::net::TcpListener;
use std::ops::Range;
use std::time::{Duration, Instant};

use kvferry_connectors::testing::{Host, Prompt, Served, Setup, Stage};
use kvferry_connectors::{
    Bidirectional, Connector, ConnectorRegistry, Params, StackConfig, TICKET_KEY,
    TransferConnector, TransferMode, TransferRole, metric,
};
use kvferry_engine::layout::GroupKind;
use kvferry_engine::telemetry::RELEASES;
use kvferry_engine::{Engine, Fingerprint};
use kvferry_mock::Mock;
use serde_json::{Value, json};

use crate::support::{
    Pair, engine_config, labelled, multi, offload, start, transfer_as, transports,
};

const NAME: &str = "remote_request_id";

fn transfer(role: TransferRole, mock: &Mock, settings: Bidirectional) -> Box<dyn Connector> {
    Box::new(transfer_as(role, mock).bidirectional(settings))
}

fn pair_with(prefill: Setup, decode: Setup, settings: Bidirectional) -> Pair {
    let mock = Mock::new();
    let prefill = start(transfer(TransferRole::Producer, &mock, settings), prefill);
    Pair { prefill, decode: start(transfer(TransferRole::Consumer, &mock, settings), decode), mock }
}

fn dense() -> Pair {
    pair_with(Setup::dense(1), Setup::dense(1), Bidirectional::on())
}

/// Decode ends with the tokens `0..end`. Returns its reply.
fn first_turn(pair: &mut Pair, id: &str, prompt: u32, end: u32) -> Params {
    let request = pair.prefill(id, 0..prompt).generating(end - prompt);
    pair.decode.serve(request).handoff()
}

/// Serves a prompt on prefill, and checks that this ends decode's hold, and that decode can load
/// the prompt in turn.
fn next_turn(pair: &mut Pair, parts: &[Range<u32>], reply: Params) -> Served {
    let tokens = || parts.iter().cloned().flatten();
    let served = pair.prefill.serve(Prompt::new("next", tokens()).params(reply));
    pair.decode.settle();
    let decoded = pair.decode.serve(Prompt::new("next", tokens()).params(served.handoff()));
    assert!(decoded.computed_tokens <= 1);
    pair.decode.reset();
    pair.settle();
    served
}

fn unusable(host: &Host, reason: &str) -> u64 {
    labelled(host, metric::UNUSABLE_TICKETS, reason)
}

#[test]
fn a_whole_history_loads_all_that_decode_computed() {
    let other_blocks = Setup::new(2, &[(GroupKind::Full, 24)]);
    for (prefill, decode) in [
        (Setup::dense(1), other_blocks.clone()),
        (other_blocks, Setup::dense(1)),
        (Setup::hybrid(2), Setup::hybrid(1)),
    ] {
        let mut pair = pair_with(prefill, decode, Bidirectional::on());
        let reply = first_turn(&mut pair, "a", 100, 350);
        assert_eq!(
            (&reply["do_remote_decode"], &reply["remote_num_tokens"]),
            (&json!(true), &json!(350))
        );
        assert_eq!(next_turn(&mut pair, &[0..350, 900..920], reply).loaded_tokens(), 350);
        assert!(labelled(&pair.decode, RELEASES, "read") > 0);
    }
}

#[test]
fn a_history_without_its_reasoning_loads_only_the_first_prompt() {
    let mut pair = dense();
    let reply = first_turn(&mut pair, "a", 100, 350);
    let served = next_turn(&mut pair, &[0..100, 300..350, 900..1200], reply);
    assert_eq!(served.loaded_tokens(), 96);
}

#[test]
fn a_prompt_that_ends_inside_the_history_loads_what_it_has() {
    let mut pair = dense();
    let reply = first_turn(&mut pair, "a", 100, 200);
    assert_eq!(next_turn(&mut pair, &[0..100, 100..130], reply).loaded_tokens(), 128);
}

#[test]
fn a_window_or_a_state_is_loaded_only_where_decode_still_has_it() {
    let window =
        |tokens| Setup::new(1, &[(GroupKind::Full, 16), (GroupKind::Window { tokens }, 8)]);
    let state = || Setup::new(1, &[(GroupKind::Full, 16), (GroupKind::State, 16)]);
    for (setup, parts, loaded, counted) in [
        (window(20), [0..100, 900..990], 0, 1),
        (window(151), [0..100, 900..990], 96, 0),
        (state(), [0..149, 900..990], 0, 1),
        // Prefill must stop short of this prompt's end, and the state has passed that.
        (state(), [0..100, 100..150], 0, 0),
    ] {
        let mut pair = pair_with(setup.clone(), setup, Bidirectional::on());
        let reply = first_turn(&mut pair, "a", 100, 150);
        assert_eq!(next_turn(&mut pair, &parts, reply).loaded_tokens(), loaded);
        assert_eq!(unusable(&pair.prefill, "digest_mismatch"), counted);
    }
}

#[test]
fn tokens_that_a_drafter_would_rewrite_are_not_loaded() {
    let mut setup = Setup::dense(1);
    setup.instance.withhold_tokens = 1;
    let mut pair = pair_with(setup.clone(), setup, Bidirectional::on());
    let reply = first_turn(&mut pair, "a", 100, 150);
    assert_eq!(next_turn(&mut pair, &[0..96, 900..990], reply).loaded_tokens(), 95);
}

#[test]
fn a_gain_below_the_threshold_is_computed_and_its_hold_let_go() {
    for (end, hit, loaded) in [(63, 0, 0), (64, 0, 64), (95, 32, 0), (96, 32, 64)] {
        let mut pair = dense();
        let reply = first_turn(&mut pair, "a", 10, end);
        let served = pair.prefill.serve(Prompt::new("b", 0..200).params(reply).having([hit]));
        assert_eq!(served.loaded_tokens(), loaded);
        assert_eq!(pair.prefill.stat("transfer", metric::UNUSABLE_TICKETS), 0);
        pair.decode.settle();
    }
}

#[test]
fn a_hold_that_is_of_no_use_ends_before_its_request_is_scheduled() {
    for tokens in [0..40, 500..700] {
        let mut pair = dense();
        let reply = first_turn(&mut pair, "a", 100, 150);
        pair.prefill.submit(Prompt::new("b", tokens).params(reply));
        pair.decode.settle();
    }
}

#[test]
fn digests_from_another_conversation_forge_no_match() {
    let mut pair = dense();
    let victims = first_turn(&mut pair, "a", 100, 150);
    let request = pair.prefill("b", 500..650);
    let mut own = pair.decode.serve(request).handoff();
    let split = |reply: &Params| {
        let (ticket, digests) = reply[NAME].as_str().unwrap().split_once('~').unwrap();
        (ticket.to_owned(), digests.to_owned())
    };
    own.insert(NAME.into(), format!("{}~{}", split(&victims).0, split(&own).1).into());
    assert_eq!(pair.prefill.serve(Prompt::new("c", 500..700).params(own)).loaded_tokens(), 0);
    // Nor is it a ticket for the whole sequence.
    let plain = Params::from_iter([(TICKET_KEY.into(), split(&victims).0.into())]);
    assert_eq!(pair.prefill.serve(Prompt::new("d", 0..200).params(plain)).loaded_tokens(), 0);
    assert_eq!(unusable(&pair.prefill, "digest_mismatch"), 2);
    assert_eq!(pair.prefill.serve(Prompt::new("e", 0..200).params(victims)).loaded_tokens(), 150);
}

#[test]
fn a_garbled_or_spent_name_is_counted_and_computed() {
    let mut pair = dense();
    let reply = first_turn(&mut pair, "a", 100, 150);
    let name = reply[NAME].as_str().unwrap();
    let garbled: [Value; 6] = [
        name[..name.len() - 1].into(),
        name.split('~').next().into(),
        format!("{}!", &name[..name.len() - 1]).into(),
        format!("{name}{}", "A".repeat(1 << 20)).into(),
        "cmpl-of-nixl-0".into(),
        7.into(),
    ];
    for (index, name) in garbled.into_iter().enumerate() {
        let mut params = reply.clone();
        params.insert(NAME.into(), name);
        let served = pair.prefill.serve(Prompt::new(index.to_string(), 0..200).params(params));
        assert_eq!(served.computed_tokens, 200);
    }
    assert_eq!(unusable(&pair.prefill, "malformed_ticket"), 6);

    let bare = Params::from_iter([(NAME.into(), name.into())]);
    let prompt = Prompt::new("b", 0..200).params(bare).for_remote_decode();
    assert_eq!(pair.prefill.serve(prompt.clone()).loaded_tokens(), 150);
    pair.decode.settle();
    assert_eq!(pair.prefill.serve(prompt.named("again")).computed_tokens, 200);
    assert_eq!(unusable(&pair.prefill, "spent_ticket"), 1);
}

#[test]
fn a_hold_ends_after_its_time_and_its_turn_is_computed() {
    let mut settings = Bidirectional::on();
    settings.ttl = Duration::from_millis(50);
    let mut pair = pair_with(Setup::dense(1), Setup::dense(2), settings);
    let reply = first_turn(&mut pair, "a", 100, 150);
    pair.decode.settle();
    assert_eq!(pair.prefill.serve(Prompt::new("b", 0..200).params(reply)).computed_tokens, 200);
    assert_eq!(unusable(&pair.prefill, "expired"), 1);
}

#[test]
fn a_decode_that_has_gone_silent_is_not_waited_for_as_long_as_a_prefill_would_be() {
    let (mock, address) = (Mock::new(), crate::peers::address());
    let [mut listening, mut impatient] = [engine_config(), engine_config()];
    (listening.listen, impatient.peer_timeout) = (address.to_string(), Duration::from_secs(10));
    let [mut decode, mut prefill] = [listening, impatient].map(|config| {
        let connector = TransferConnector::new(config, transports(&mock), TransferRole::Both);
        start(Box::new(connector.bidirectional(Bidirectional::on())), Setup::dense(1))
    });
    let routed = Params::from_iter([("do_remote_prefill".into(), false.into())]);
    let reply = decode.serve(Prompt::new("first", 0..100).params(routed)).handoff();
    drop(decode);
    let _silent = TcpListener::bind(address).unwrap();
    let began = Instant::now();
    assert_eq!(prefill.serve(Prompt::new("next", 0..120).params(reply)).loaded_tokens(), 0);
    assert!(began.elapsed() < Duration::from_secs(10));
    assert_eq!(unusable(&prefill, "peer_lost"), 1);
}

#[test]
fn a_prefill_with_other_weights_loads_nothing() {
    let weights = |name: &str| Fingerprint::new([("weights", name)]).unwrap();
    let mut pair = dense();
    pair.prefill.identify(&weights("old"));
    pair.decode.identify(&weights("old"));
    let reply = first_turn(&mut pair, "a", 100, 150);
    pair.prefill.identify(&weights("new"));
    assert_eq!(pair.prefill.serve(Prompt::new("b", 0..200).params(reply)).computed_tokens, 200);
    assert_eq!(unusable(&pair.prefill, "incompatible"), 1);
    pair.decode.settle();
}

#[test]
fn a_reset_ends_decodes_holds_and_keeps_nothing_of_what_was_running() {
    let mut pair = dense();
    first_turn(&mut pair, "a", 100, 150);
    let running = pair.prefill("b", 0..20).generating(100);
    pair.decode.submit(running);
    pair.decode.step_until(|decode| decode.stage("b") == Stage::Running);
    pair.decode.reset();
    pair.settle();
    assert!(pair.decode.served("b").handoff().is_empty());
    assert_eq!(pair.decode.stat("transfer", metric::REFUSED_OFFERS), 1);
}

#[test]
fn a_drain_does_not_wait_for_a_next_turn() {
    let mut pair = dense();
    let reply = first_turn(&mut pair, "a", 100, 150);
    let address = format!("127.0.0.1:{}", reply["remote_port"]);
    let operator = Engine::builder(engine_config()).transports(transports(&pair.mock));
    operator.start().unwrap().set_draining_at(&address, true).unwrap();
    pair.settle();
    assert!(labelled(&pair.decode, RELEASES, "given_up") > 0);
}

#[test]
fn a_pause_does_not_wait_to_recall_an_unclaimed_hold() {
    let mut pair = dense();
    first_turn(&mut pair, "a", 100, 150);
    pair.decode.set_paused(true);
    pair.settle();
    assert_eq!(labelled(&pair.decode, RELEASES, "withdrawn"), 0);
    assert!(labelled(&pair.decode, RELEASES, "given_up") > 0);
}

#[test]
fn nothing_is_kept_unless_it_is_turned_on_and_a_router_sent_the_request() {
    let mut pair = Pair::transferring(Setup::dense(1), Setup::dense(1));
    assert!(first_turn(&mut pair, "a", 100, 150).is_empty());
    pair.settle();

    let mut both_ways = dense();
    assert!(both_ways.decode.serve(Prompt::new("direct", 0..100)).handoff().is_empty());
    let reply = first_turn(&mut both_ways, "a", 100, 150);
    assert_eq!(pair.prefill.serve(Prompt::new("b", 0..200).params(reply)).computed_tokens, 200);
    assert_eq!(unusable(&pair.prefill, "config"), 1);
    both_ways.settle();
}

#[test]
fn one_samples_next_turn_frees_them_all() {
    let mut pair = dense();
    let first = pair.prefill("0", 0..100).generating(10).in_family("call");
    pair.decode.serve(first.clone());
    let reply = pair.decode.serve(first.named("1").generating(20)).handoff();
    assert_eq!(next_turn(&mut pair, &[0..120, 900..920], reply).loaded_tokens(), 120);
}

/// Decode has room for two sequences of 150 tokens.
fn tight() -> Pair {
    let mut decode = Setup::dense(2);
    decode.pool_blocks = 25;
    pair_with(Setup::dense(1), decode, Bidirectional::on())
}

#[test]
fn the_oldest_hold_makes_room_for_a_new_request() {
    let mut pair = tight();
    let replies = ["a", "b", "c"].map(|id| first_turn(&mut pair, id, 100, 150));
    assert_eq!(pair.decode.live(), ["b", "c"]);
    let loaded = ["x", "y", "z"].into_iter().zip(replies).map(|(id, reply)| {
        pair.prefill.serve(Prompt::new(id, 0..200).params(reply)).loaded_tokens()
    });
    assert_eq!(Vec::from_iter(loaded), [0, 150, 150]);
}

#[test]
fn a_claimed_hold_makes_room_last() {
    let mut pair = tight();
    let reply = first_turn(&mut pair, "a", 100, 150);
    first_turn(&mut pair, "b", 100, 150);
    let [third, largest] = [("c", 150), ("d", 400)].map(|(id, end)| pair.prefill(id, 0..end));

    // A prefill with no room claims the hold, and never loads it.
    let mut setup = Setup::dense(1);
    setup.pool_blocks = 1;
    let mut full = start(transfer(TransferRole::Producer, &pair.mock, Bidirectional::on()), setup);
    let address = reply["remote_engine_id"].as_str().unwrap().to_owned();
    full.submit(Prompt::new("x", 0..200).params(reply));
    let operator =
        Engine::builder(engine_config()).transports(transports(&pair.mock)).start().unwrap();
    pair.decode.step_until(|_| {
        let ranks = operator.inspect(&address).unwrap().ranks;
        let holds = ranks.iter().flat_map(|rank| &rank.status.holds);
        holds.map(|hold| hold.claims).sum::<usize>() == 2
    });
    pair.decode.serve(third);
    assert_eq!(pair.decode.live(), ["a", "c"]);
    pair.decode.serve(largest);
    assert_eq!(pair.decode.live(), ["d"]);
}

#[test]
fn offload_supplies_the_first_prompt_and_decode_the_rest_in_either_mode() {
    for mode in [TransferMode::Pull, TransferMode::Push] {
        let mock = Mock::new();
        let [prefill, decode] = [1, 2].map(|ranks| {
            let transfer = transfer_as(TransferRole::Both, &mock).mode(mode);
            let transfer = Box::new(transfer.bidirectional(Bidirectional::on()));
            start(multi([offload(64 << 20), transfer]), Setup::dense(ranks))
        });
        let mut pair = Pair { prefill, decode, mock };
        let reply = first_turn(&mut pair, "a", 100, 250);
        pair.prefill.settle();
        let served = next_turn(&mut pair, &[0..250, 900..1000], reply);
        assert_eq!(["offload", "transfer"].map(|name| served.tokens_from(name)), [96, 154]);
    }
}

#[test]
fn nixls_keys_configure_it_at_any_level() {
    let options = json!({"bidirectional_kv_xfer": 1, "decoder_kv_blocks_ttl": 1.5,
                         "connectors": [{"kind": "transfer", "kv_recompute_threshold": "0"}]});
    let config = json!({"kv_connector": "KvFerryConnector", "kv_connector_extra_config": options});
    let stack = StackConfig::from_value(&config).unwrap();
    let Bidirectional { enabled, ttl, recompute_threshold, .. } = stack.bidirectional;
    assert_eq!((enabled, ttl.as_millis(), recompute_threshold), (true, 1500, 64));
    assert_eq!(StackConfig::from_value(&serde_json::to_value(&stack).unwrap()), Ok(stack.clone()));

    let mut stack = stack;
    stack.bidirectional.ttl = Duration::from_secs(600);
    let mock = Mock::new();
    let registry = ConnectorRegistry::new(transports(&mock));
    let [prefill, decode] =
        [(); 2].map(|()| start(registry.build(&stack).unwrap(), Setup::dense(1)));
    let mut pair = Pair { prefill, decode, mock };
    let reply = first_turn(&mut pair, "a", 3, 5);
    assert_eq!(next_turn(&mut pair, &[0..5, 900..920], reply).loaded_tokens(), 5);

    for (key, value) in [
        ("bidirectional_kv_xfer", json!(2)),
        ("decoder_kv_blocks_ttl", json!(0)),
        ("decoder_kv_blocks_ttl", json!(1e300)),
        ("kv_recompute_threshold", json!(-1)),
    ] {
        let error = StackConfig::from_value(&json!({key: value})).unwrap_err();
        assert!(error.to_string().contains(key), "{error}");
    }
}
