//! Calls with several prompts, of which a client gets only the first one's ticket.

use std::ops::Range;
use std::time::Duration;

use kvferry_connectors::testing::{Prompt, Setup, Stage};
use kvferry_connectors::{
    Params, Place, REMOTE_PREFILL_KEY, TICKET_KEY, TransferConnector, TransferMode, TransferRole,
    metric,
};
use kvferry_mock::{Gate, Mock, Script};

use crate::support::{Pair, engine_config, labelled, start, transfer, transports};

/// The first ends last. Then come its beginning, its equal, its sequel, and two equal strangers.
const PROMPTS: [Range<u32>; 6] = [0..100, 0..20, 0..100, 0..120, 500..540, 500..540];

fn sequences(call: &str, samples: u32) -> impl Iterator<Item = Prompt> {
    PROMPTS.into_iter().zip(0..).flat_map(move |(tokens, prompt)| {
        (0..samples).map(move |sample| {
            let request = Prompt::new(format!("{sample:02}_{call}-{prompt}"), tokens.clone());
            request.in_family(format!("{call}-{prompt}")).at(Place::new(call, prompt, sample))
        })
    })
}

/// Gives the ticket of the first prompt's last sample, and nothing else of prefill's reply.
fn prefill(pair: &mut Pair, call: &str, samples: u32) -> Params {
    sequences(call, samples).for_each(|request| pair.prefill.submit(request.for_remote_decode()));
    pair.prefill.step_until(|host| host.live().iter().all(|id| host.served(id).params.is_some()));
    let reply = pair.prefill.served(&format!("{:02}_{call}-0", samples - 1)).handoff();
    reply
        .into_iter()
        .filter(|(key, _)| [TICKET_KEY, REMOTE_PREFILL_KEY].contains(&&**key))
        .collect()
}

/// vllm-project/vllm#38900.
#[test]
fn the_first_prompts_ticket_leads_to_every_other_prompt_of_its_own_call() {
    let tokens: u64 = PROMPTS.iter().map(|prompt| prompt.len() as u64).sum();
    for mode in [TransferMode::Pull, TransferMode::Push] {
        for samples in [1, 3, 20] {
            let mut pair = Pair::in_mode(mode);
            let tickets = ["one", "two"].map(|call| prefill(&mut pair, call, samples));
            for (ticket, call) in tickets.into_iter().zip(["three", "four"]) {
                let requests = sequences(call, samples).map(|it| it.params(ticket.clone()));
                requests.for_each(|request| pair.decode.submit(request));
                // An equal that came after its content had been read would find the hold gone.
                let gate = Gate::new();
                pair.decode
                    .live()
                    .iter()
                    .for_each(|_| pair.mock.next_read(Script::new().wait(&gate)));
                pair.decode
                    .step_until(|it| it.live().iter().all(|id| it.stage(id) == Stage::Loading));
                gate.open();
                pair.decode.settle();
            }
            pair.prefill.settle();
            let loaded = pair.decode.stat("transfer", metric::LOADED_TOKENS);
            assert_eq!(loaded, 2 * tokens * u64::from(samples), "{mode:?}");
        }
    }
}

#[test]
fn a_call_that_is_sent_again_under_its_name_is_transferred_again() {
    let mut pair = Pair::in_mode(TransferMode::Pull);
    for attempt in 0..2 {
        let prompt = |index: u32| {
            Prompt::new(format!("{attempt}-{index}"), index..index + 40)
                .at(Place::new("call", index, 0))
        };
        let replies = [0, 1].map(|index| pair.prefill.serve(prompt(index).for_remote_decode()));
        for index in [0, 1] {
            let served = pair.decode.serve(prompt(index).params(replies[0].handoff()));
            assert_eq!(served.loaded_tokens(), 40, "prompt {index} of attempt {attempt}");
        }
        pair.settle();
    }
}

#[test]
fn the_first_ticket_leads_to_a_prompt_that_ended_after_its_own_hold_had_expired() {
    let (mock, mut config) = (Mock::new(), engine_config());
    config.lease = Duration::from_secs(2);
    let prefill = TransferConnector::new(config, transports(&mock), TransferRole::Producer);
    let mut prefill = start(Box::new(prefill), Setup::dense(1));
    let mut decode = start(transfer(&mock), Setup::dense(1));
    let prompt =
        |id, index: u32| Prompt::new(id, index..index + 99).at(Place::new("call", index, 0));
    prefill.submit(prompt("first", 0).for_remote_decode());
    prefill.submit(prompt("slow", 1).for_remote_decode());
    prefill.step_until(|host| {
        host.preempt("slow");
        host.stage("first") == Stage::Gone
    });
    prefill.step_until(|host| host.stage("slow") == Stage::Held);
    let ticket = prefill.served("first").handoff();
    assert_eq!(decode.serve(prompt("slow", 1).params(ticket)).loaded_tokens(), 99);
    prefill.settle();
}

#[test]
fn a_prompt_that_is_not_of_the_batch_falls_back_on_the_ticket_itself() {
    let mut pair = Pair::in_mode(TransferMode::Pull);
    let first = Prompt::new("first", 0..40).at(Place::new("call", 0, 0));
    let ticket = pair.prefill.serve(first.for_remote_decode()).handoff();
    let second =
        |id, tokens| Prompt::new(id, tokens).at(Place::new(id, 1, 0)).params(ticket.clone());
    assert_eq!(pair.decode.serve(second("stranger", 1..41)).outcomes, []);
    assert_eq!(labelled(&pair.decode, metric::UNUSABLE_TICKETS, "digest_mismatch"), 1);
    assert_eq!(pair.decode.serve(second("longer", 0..50)).loaded_tokens(), 40);
    pair.settle();
}

#[test]
fn a_batch_that_decode_aborts_leaves_nothing_held() {
    let mut pair = Pair::in_mode(TransferMode::Pull);
    let ticket = prefill(&mut pair, "one", 2);
    sequences("two", 2).for_each(|request| pair.decode.submit(request.params(ticket.clone())));
    pair.decode.live().iter().for_each(|id| pair.decode.abort(id));
    pair.settle();
    assert_eq!(pair.decode.stat("transfer", metric::LOADED_TOKENS), 0);
}

#[test]
fn a_batch_whose_prefill_is_gone_is_counted_for_that() {
    let mut pair = Pair::in_mode(TransferMode::Pull);
    let ticket = prefill(&mut pair, "one", 1);
    let Pair { prefill, mut decode, .. } = pair;
    drop(prefill);
    sequences("two", 1).for_each(|request| decode.submit(request.params(ticket.clone())));
    decode.settle();
    assert_eq!(labelled(&decode, metric::UNUSABLE_TICKETS, "peer_lost"), 6);
}
