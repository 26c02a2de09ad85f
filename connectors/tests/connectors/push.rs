//! Prefill and decode that get a request at once, and meet by a key.

use std::ops::Range;
use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Setup, Stage};
use kvferry_connectors::{
    Outcome, Params, Place, TICKET_KEY, TransferConnector, TransferMode, TransferRole, metric,
};
use kvferry_engine::{EngineConfig, ErrorKind};
use kvferry_mock::{Gate, Mock, Script};
use serde_json::{Value, json};

use crate::support::{
    Pair, engine_config, labelled, multi, offload, pushing, start, transfer, transports,
};

/// Four chunks and a bit.
const TEXT: Range<u32> = 0..140;

/// A pair, and the params that a router gives decode once it knows that prefill pushes.
fn introduce(mut pair: Pair) -> (Pair, Params) {
    let request = pair.prefill("first", 900..910);
    pair.decode.serve(request);
    pair.settle();
    let invitation = pair.prefill.served("first").invitation().unwrap();
    (pair, invitation)
}

fn pair_of(prefill: Setup, decode: Setup) -> (Pair, Params) {
    let mock = Mock::new();
    let prefill = start(multi([offload(1 << 20), pushing(&mock)]), prefill);
    introduce(Pair { prefill, decode: start(transfer(&mock), decode), mock })
}

fn dense_pair() -> (Pair, Params) {
    pair_of(Setup::dense(1), Setup::dense(1))
}

fn with_decode_config(change: impl Fn(&mut EngineConfig)) -> (Pair, Params) {
    let (mock, mut config) = (Mock::new(), engine_config());
    change(&mut config);
    let decode = TransferConnector::new(config, transports(&mock), TransferRole::Consumer);
    let decode = start(Box::new(decode), Setup::dense(1));
    introduce(Pair { prefill: start(pushing(&mock), Setup::dense(1)), decode, mock })
}

fn for_prefill(id: &str) -> Prompt {
    Prompt::new(id, TEXT).for_remote_decode()
}

fn for_decode(id: &str, params: &Params) -> Prompt {
    Prompt::new(id, TEXT).params(params.clone())
}

fn object(value: Value) -> Params {
    value.as_object().unwrap().clone()
}

fn unusable(host: &Host, reason: &str) -> u64 {
    labelled(host, metric::UNUSABLE_TICKETS, reason)
}

/// Leaves `"a"` with one chunk computed, and decode loading it.
fn begin_stream(pair: &mut Pair, invitation: &Params) {
    pair.prefill.submit(for_prefill("a"));
    pair.prefill.step();
    pair.decode.submit(for_decode("a", invitation));
    pair.decode.step_until(|decode| decode.stage("a") == Stage::Loading);
}

/// Steps only decode, until it has computed `"a"` itself, and gives the cause.
fn failed_load(decode: &mut Host) -> ErrorKind {
    decode.settle();
    let served = decode.served("a");
    assert_eq!(served.computed_tokens, TEXT.end);
    let [Outcome::LoadFailed(error)] = &served.outcomes[..] else { panic!("{served:?}") };
    error.kind()
}

#[test]
fn a_chunk_is_read_while_the_next_is_yet_to_be_computed() {
    let (dense, hybrid) = (Setup::dense, Setup::hybrid);
    for (prefill, decode) in [(dense(1), dense(2)), (dense(2), dense(1)), (hybrid(2), hybrid(2))] {
        let withheld = decode.instance.withhold_tokens;
        let ((mut pair, invitation), gate) = (pair_of(prefill, decode), Gate::new());
        pair.mock.next_read(Script::new().wait(&gate));
        begin_stream(&mut pair, &invitation);
        pair.decode.step_until(|_| gate.arrivals() == 1);
        assert_eq!(pair.prefill.served("a").computed_tokens, 32);
        assert_eq!(pair.prefill.stat("transfer", metric::STREAMED_BLOCKS), 2);
        gate.open();
        pair.run();
        assert_eq!(pair.decode.served("a").loaded_tokens(), TEXT.end - withheld);
        assert_eq!(pair.prefill.stat("transfer", metric::STREAMED_BLOCKS), 0);
    }
}

#[test]
fn decode_may_come_before_prefill_or_after_its_end() {
    for keeps_pins in [true, false] {
        let mut setup = Setup::dense(2);
        setup.keeps_pins = keeps_pins;
        let (mut pair, invitation) = pair_of(setup, Setup::dense(1));
        pair.decode.submit(for_decode("early", &invitation));
        (0..20).for_each(|_| pair.decode.step());
        assert_eq!(pair.decode.stage("early"), Stage::Waiting);
        pair.prefill.submit(for_prefill("early"));
        pair.prefill.step();
        assert_eq!(pair.prefill.stat("transfer", metric::STREAMED_BLOCKS) > 0, keeps_pins);
        pair.prefill.serve(for_prefill("late"));
        pair.decode.submit(for_decode("late", &invitation));
        pair.run();
        assert_eq!(["early", "late"].map(|id| pair.decode.served(id).loaded_tokens()), [140; 2]);
    }
}

#[test]
fn a_preemption_ends_the_pull_and_nothing_is_held_for_the_decode_that_left() {
    let (mut pair, invitation) = dense_pair();
    begin_stream(&mut pair, &invitation);
    pair.prefill.preempt("a");
    assert_eq!(pair.prefill.free_blocks(), 256 - 2, "its blocks are pinned");
    assert_eq!(failed_load(&mut pair.decode), ErrorKind::Withdrawn);
    pair.run();
    assert_eq!(labelled(&pair.prefill, "kvferry_releases_total", "expired"), 0);
}

#[test]
fn a_prefill_that_computes_streamed_tokens_again_ends_the_pull() {
    let (mut pair, invitation) = dense_pair();
    begin_stream(&mut pair, &invitation);
    pair.prefill.rewind("a");
    pair.run();
    assert_eq!(failed_load(&mut pair.decode), ErrorKind::Withdrawn);
}

#[test]
fn a_prompt_that_was_preempted_before_decode_came_is_offered_again() {
    let (mut pair, invitation) = dense_pair();
    pair.prefill.submit(for_prefill("a"));
    for _ in 0..3 {
        pair.prefill.step();
        pair.prefill.preempt("a");
    }
    pair.prefill.step_until(|host| host.stage("a") == Stage::Held && host.free_blocks() == 256 - 9);
    assert_eq!(pair.decode.serve(for_decode("a", &invitation)).loaded_tokens(), 140);
    pair.run();
}

#[test]
fn an_abort_or_a_reset_of_prefill_ends_the_pull() {
    let ends: [fn(&mut Host); 2] = [|prefill| prefill.abort("a"), Host::reset];
    for end in ends {
        let (mut pair, invitation) = dense_pair();
        begin_stream(&mut pair, &invitation);
        end(&mut pair.prefill);
        assert_eq!(failed_load(&mut pair.decode), ErrorKind::Withdrawn);
        pair.run();
        assert_eq!(pair.prefill.served("a").handoff(), Params::new());
    }
}

#[test]
fn decode_does_not_wait_for_a_prompt_that_left_prefills_queue() {
    let (mut pair, invitation) = dense_pair();
    pair.decode.submit(for_decode("a", &invitation));
    pair.prefill.submit(for_prefill("a"));
    pair.prefill.abort("a");
    pair.run();
    assert_eq!(pair.decode.served("a").computed_tokens, 140);
}

#[test]
fn prefill_holds_nothing_for_a_decode_that_has_left_or_has_it_all() {
    let (mut pair, invitation) = dense_pair();
    begin_stream(&mut pair, &invitation);
    pair.decode.abort("a");
    pair.decode.serve(for_decode("hit", &invitation).having([140]));
    pair.decode.submit(Prompt::new("rejected", [0]).params(invitation));
    pair.decode.abort("rejected");
    ["hit", "rejected"].map(for_prefill).into_iter().for_each(|it| pair.prefill.submit(it));
    pair.run();
    assert_eq!(pair.decode.stat("transfer", metric::UNUSABLE_TICKETS), 0);
    assert_eq!(pair.prefill.stat("transfer", metric::REFUSED_OFFERS), 0);
    assert!(pair.prefill.served("a").invitation().is_some(), "the router goes on pushing");
}

#[test]
fn decode_computes_when_prefill_is_too_late_and_prefill_then_holds_nothing() {
    let (mut pair, invitation) =
        with_decode_config(|config| config.key_timeout = Duration::from_secs(2));
    assert_eq!(pair.decode.serve(for_decode("a", &invitation)).computed_tokens, 140);
    assert_eq!(unusable(&pair.decode, "expired"), 1);
    pair.prefill.submit(for_prefill("a"));
    pair.run();
}

#[test]
fn a_prefill_that_is_lost_in_mid_stream_fails_the_load() {
    let (mut pair, invitation) = dense_pair();
    begin_stream(&mut pair, &invitation);
    let Pair { prefill, mut decode, .. } = pair;
    drop(prefill);
    assert!(matches!(failed_load(&mut decode), ErrorKind::PeerLost | ErrorKind::Withdrawn));
    assert_eq!(decode.serve(for_decode("b", &invitation)).computed_tokens, 140);
    assert_eq!(unusable(&decode, "peer_lost"), 1);
}

#[test]
fn a_pause_lets_a_prompt_that_is_still_computed_stream_to_its_end() {
    let (mut pair, invitation) = dense_pair();
    begin_stream(&mut pair, &invitation);
    pair.prefill.set_paused(true);
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(550));
        pair.prefill.step();
    }
    pair.run();
    assert_eq!(pair.decode.served("a").loaded_tokens(), 140);
}

/// sgl-project/sglang#26486.
#[test]
fn each_sample_of_each_prompt_meets_its_own_partner_whenever_that_comes() {
    let (mut pair, mut invitation) = dense_pair();
    let named = object(json!({"do_remote_decode": true, "transfer_id": "room"}));
    invitation.insert("transfer_id".into(), "room".into());
    let sequence = |side: &str, params: &Params, prompt: u32, sample: u32| {
        let request = Prompt::new(format!("{sample}_{prompt}"), prompt..prompt + 70);
        let request = request.in_family(format!("{prompt}")).params(params.clone());
        request.at(Place::new(side, prompt, sample))
    };
    let receive = |decode: &mut Host, sample| {
        (0..2).for_each(|prompt| decode.submit(sequence("decode's", &invitation, prompt, sample)));
    };
    receive(&mut pair.decode, 0);
    (0..6).for_each(|it| pair.prefill.submit(sequence("prefill's", &named, it / 3, it % 3)));
    pair.prefill.step();
    receive(&mut pair.decode, 1);
    pair.prefill.step_until(|prefill| {
        pair.decode.step();
        prefill.live().len() == 2
    });
    receive(&mut pair.decode, 2);
    pair.run();
    assert_eq!(pair.decode.stat("transfer", metric::LOADED_TOKENS), 10 + 6 * 70);
}

#[test]
fn a_second_use_of_a_name_fails_alone_and_keeps_its_ticket() {
    let (mut pair, invitation) = dense_pair();
    let twin = |id, tokens| Prompt::new(id, tokens).at(Place::new("same", 0, 0));
    pair.prefill.serve(twin("one", 0..40).for_remote_decode());
    let ticket = pair.prefill.serve(twin("two", 1..41).for_remote_decode()).handoff();
    assert_eq!(pair.decode.serve(twin("other", 1..41).params(invitation.clone())).outcomes, []);
    assert_eq!(unusable(&pair.decode, "digest_mismatch"), 1);
    assert_eq!(pair.decode.serve(twin("one", 0..40).params(invitation)).loaded_tokens(), 40);
    assert_eq!(pair.decode.serve(twin("two", 1..41).params(ticket)).loaded_tokens(), 40);
    pair.run();
}

#[test]
fn llm_ds_offloading_form_streams_in_either_mode() {
    for mode in [TransferMode::Pull, TransferMode::Push] {
        let mut pair = Pair::in_mode(mode);
        let order = |id: &str| object(json!({"remote_decoder": {"kv_request_id": id}}));
        let reply = pair.prefill.serve(Prompt::new("first", 0..9).params(order("x"))).handoff();
        pair.prefill.abort("first");
        let port = reply["remote_port"].as_f64().unwrap();
        let lead = json!({"kv_request_id": "u", "remote_host": "localhost", "remote_port": port});
        pair.prefill.submit(Prompt::new("prefill's", TEXT).params(order("u")));
        pair.prefill.step();
        pair.decode.submit(for_decode("decode's", &object(json!({"remote_prefiller": lead}))));
        pair.decode.step_until(|decode| decode.stage("decode's") == Stage::Loading);
        pair.run();
        assert_eq!(pair.decode.served("decode's").loaded_tokens(), 140);
    }
}

#[test]
fn a_reply_has_what_routers_need_and_serves_a_proxy_that_passes_only_nixls_keys() {
    let (mut pair, _) = pair_of(Setup::dense(2), Setup::dense(1));
    let mut reply = pair.prefill.serve(for_prefill("prefill's")).handoff();
    assert!(reply.remove(TICKET_KEY).is_some());
    let (port, id) = (reply["remote_port"].as_u64().unwrap(), &reply["remote_engine_id"]);
    let expected = json!({
        "do_remote_prefill": true, "do_remote_decode": false, "transfer_mode": "push",
        "remote_engine_id": id.as_str().unwrap(), "remote_host": "127.0.0.1", "remote_port": port,
        "tp_size": 2, "remote_request_id": "prefill's",
    });
    assert_eq!(reply, object(expected));
    reply["remote_engine_id"] = "from before a restart".into();
    assert_eq!(pair.decode.serve(for_decode("decode's", &reply)).loaded_tokens(), 140);
    pair.run();
}

#[test]
fn an_address_that_is_not_allowed_is_not_dialled() {
    let (mut pair, mut invitation) = with_decode_config(|config| {
        config.allowed_producers = serde_json::from_value(json!(["127.0.0.2"])).unwrap();
    });
    let ticket = pair.prefill.serve(for_prefill("a")).handoff();
    for host in ["127.0.0.1", "localhost"] {
        invitation["remote_host"] = host.into();
        let request = for_decode(host, &invitation).at(Place::new("a", 0, 0));
        assert_eq!(pair.decode.serve(request).computed_tokens, 140);
    }
    assert_eq!(pair.decode.stat("transfer", metric::UNUSABLE_TICKETS), 2);
    assert_eq!(pair.decode.serve(for_decode("a", &ticket)).loaded_tokens(), 140);
    pair.run();
}

#[test]
fn a_wrong_address_computes_locally() {
    let (mut pair, invitation) = dense_pair();
    let ports = [json!(0), json!(65536), json!(-1), json!(1.5), json!("x"), json!(null)];
    let hosts = [json!(7), json!(""), json!("h".repeat(300))];
    let cases = ports.map(|it| ("remote_port", it)).into_iter();
    let cases = cases.chain(hosts.map(|it| ("remote_host", it)));
    for (index, (key, value)) in
        cases.chain([("remote_prefiller", json!({})), ("remote_block_ids", json!([]))]).enumerate()
    {
        let mut params = invitation.clone();
        params.insert(key.into(), value);
        assert_eq!(pair.decode.serve(for_decode(&index.to_string(), &params)).outcomes, []);
    }
    assert_eq!(unusable(&pair.decode, "malformed_ticket"), 11);
    pair.run();
}
