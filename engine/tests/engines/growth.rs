//! Offers that are made before their KV exists, and attachments.

use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::layout::{GroupKind, Wanted};
use kvferry_engine::{
    Advance, Digest, Engine, ErrorKind, Event, Offer, Pull, ReleaseCause, Ticket, Whole,
};
use kvferry_mock::{Gate, Mock, Script};

use crate::events::Kernel;
use crate::rig::*;

const OFFERED: [u32; 4] = [9, 2, 7, 3];
const LOADED: [u32; 4] = [1, 8, 0, 5];
const TOKENS: u32 = 4 * TOKENS_PER_BLOCK;
const POISON: u8 = 0xEE;

fn growing(engine: &Engine) -> Ticket {
    engine.offer(Offer::growing("prefill", TOKENS, Digest::of(b"prompt"))).unwrap()
}

fn first(blocks: usize) -> Advance {
    Advance::new(blocks as u32 * TOKENS_PER_BLOCK, vec![OFFERED[..blocks].into()])
}

fn whole() -> Whole {
    Whole::new(vec![OFFERED.into()])
}

/// A pull of a growing offer, of which the first block has landed.
fn in_mid_stream(rig: &Rig) -> (Node, Node, Ticket) {
    let (prefill, decode) = rig.pair();
    let ticket = growing(&prefill);
    decode.start_pull(&ticket, &LOADED);
    prefill.fill(&OFFERED, 1);
    prefill.advance(&ticket, first(1)).unwrap();
    eventually("the first block has landed", || decode.holds(&LOADED[..1], 1));
    (prefill, decode, ticket)
}

fn attachment(engine: &Engine) -> Option<Arc<[u8]>> {
    next(engine, |event| match event {
        Event::Pulled { attachment, .. } => Some(attachment),
        Event::Failed { error, .. } => panic!("{error}"),
        _ => None,
    })
}

#[test]
fn each_chunk_is_read_once_after_its_own_event_between_unlike_instances() {
    for mock in [Mock::new(), Mock::new().serving_under_grant()] {
        let rig = Rig::over(mock);
        let (prefill, decode) = (rig.instance(2), rig.instance(4));
        prefill.ranks.iter().for_each(|rank| rank.fill(&OFFERED, POISON));
        let ticket = growing(&prefill.scheduler);
        let steps = [(); 3].map(|()| Arc::new(Kernel::default()));
        for (rank, (blocks, step)) in
            prefill.ranks.iter().flat_map(|it| (1..).zip(&steps).map(move |step| (it, step)))
        {
            rank.advance(&ticket, first(blocks).after(step.clone())).unwrap();
        }
        let claim = claim(&decode.scheduler, &ticket);
        decode.ranks.iter().for_each(|rank| _ = rank.pull(pull_of(&claim, &LOADED)).unwrap());

        for (blocks, step) in (1..).zip(steps) {
            prefill.ranks.iter().for_each(|rank| rank.fill(&OFFERED[..blocks], 1));
            step.finish();
            let has_landed = |rank: &Node| rank.holds(&LOADED[..blocks], 1);
            eventually("the chunk has landed", || decode.ranks.iter().all(has_landed));
        }
        assert!(decode.ranks.iter().all(|rank| rank.poll().is_none()));
        prefill.ranks.iter().for_each(|rank| rank.fill(&OFFERED, 1));
        prefill.scheduler.complete(&ticket, whole()).unwrap();
        for rank in &decode.ranks {
            let bytes =
                next(
                    rank,
                    |it| if let Event::Pulled { bytes, .. } = it { Some(bytes) } else { None },
                );
            assert_eq!(bytes, 4 * HEAD_BYTES);
            assert!(rank.holds(&LOADED, 1));
        }
        assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
        prefill.ranks.iter().for_each(|rank| assert_drained(rank));
    }
}

#[test]
fn a_window_moves_only_at_the_end_from_the_tables_that_it_has_then() {
    let rig = Rig { kind: GroupKind::Window { tokens: TOKENS }, ..Rig::new() };
    let (prefill, decode) = rig.pair();
    let ticket = growing(&prefill);
    decode.start_pull(&ticket, &LOADED);
    prefill.advance(&ticket, Advance::new(TOKENS, vec![vec![20, 21, 22, 23]])).unwrap();
    eventually("the pull has its grant", || prefill.status().unwrap().holds[0].grants == 1);
    prefill.fill(&OFFERED, 1);
    prefill.complete(&ticket, whole()).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&LOADED, 1));
    assert_eq!(rig.mock.reads().len(), 1);
}

#[test]
fn a_producer_that_gives_up_in_mid_stream_ends_the_pull_by_name() {
    let (prefill, decode, ticket) = in_mid_stream(&Rig::new());
    prefill.withdraw(&ticket);
    let error = outcome(&decode).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Withdrawn);
    assert!(error.to_string().contains("16 of 64 tokens computed"), "{error}");
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    prefill.advance(&ticket, first(2)).unwrap();
    prefill.complete(&ticket, whole()).unwrap();
    assert_drained(&prefill);
}

#[test]
fn a_producer_that_stalls_ends_the_pull_and_the_hold_by_name() {
    let second = Duration::from_secs(1);
    let impatient =
        Rig::new().with(|it| (it.device_timeout, it.peer_timeout) = (2 * second, 2 * second));
    let (prefill, decode, _) = in_mid_stream(&impatient);
    assert!(outcome(&decode).unwrap_err().to_string().contains("`device_timeout`"));
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);

    let prefill =
        Rig::new().with(|it| (it.lease, it.max_lease) = (second / 10, second / 10)).solo();
    growing(&prefill);
    assert_eq!(released(&prefill), ReleaseCause::Expired);
}

#[test]
fn blocks_that_are_reused_under_the_last_read_fail_the_pull() {
    let rig = Rig::new();
    let ((prefill, decode, ticket), gate) = (in_mid_stream(&rig), Gate::new());
    rig.mock.next_read(Script::new().wait(&gate).ignoring_cancel());
    prefill.complete(&ticket, whole()).unwrap();
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    rig.network.freeze(prefill.address());
    prefill.withdraw(&ticket);
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    prefill.fill(&OFFERED, POISON);
    gate.open();
    eventually("the wrong bytes have landed", || {
        !decode.holds(&LOADED[3..], 0) && decode.status().unwrap().pulls[0].stage == "confirming"
    });
    rig.network.thaw(prefill.address());
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
}

#[test]
fn a_consumer_that_leaves_in_mid_stream_frees_the_hold_at_once() {
    let (prefill, decode, _) = in_mid_stream(&Rig::new());
    decode.cancel(1.into());
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
}

#[test]
fn tables_that_contradict_an_earlier_advance_end_the_offer() {
    let moved = || vec![vec![30, 2, 7, 3]];
    for is_the_end in [false, true] {
        let (prefill, decode, ticket) = in_mid_stream(&Rig::new());
        match is_the_end {
            true => prefill.complete(&ticket, Whole::new(moved())).unwrap(),
            false => prefill.advance(&ticket, Advance::new(TOKENS, moved())).unwrap(),
        }
        assert_eq!(released(&prefill), ReleaseCause::Refused);
        assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
    }
}

#[test]
fn an_advance_beyond_all_tables_that_were_given_ends_the_offer() {
    let (prefill, decode, ticket) = in_mid_stream(&Rig::new());
    prefill.advance(&ticket, Advance::new(TOKENS_PER_BLOCK + 1, Vec::new())).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Refused);
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
}

#[test]
fn a_bad_advance_or_end_is_refused_by_name_and_the_offer_goes_on() {
    let rig = Rig::new();
    let (prefill, decode, ticket) = in_mid_stream(&rig);
    let (scheduler, large) = (rig.instance(1).scheduler, vec![0; (256 << 10) + 1]);
    let early = Offer::growing("early", TOKENS, Digest::of(b"")).attach([1]);
    for (refusal, cause) in [
        (
            prefill.advance(&ticket, Advance::new(TOKENS + 1, vec![OFFERED.into()])),
            "cannot advance to 65",
        ),
        (prefill.advance(&ticket, Advance::new(TOKENS, vec![vec![9]])), "the table has 1"),
        (prefill.advance(&ticket, Advance::new(1, vec![vec![BLOCKS]])), "outside the pool"),
        (prefill.advance(&ticket, Advance::new(1, vec![vec![9]; 2])), "2 block tables"),
        (prefill.advance(&ticket, first(2).layers(["lair"])), "no layer \"lair\""),
        (prefill.complete(&ticket, Whole::new(vec![vec![9]])), "the table has 1"),
        (prefill.complete(&ticket, whole().attach(large)), "the limit is 262144"),
        (prefill.offer(early).map(drop), "by `complete`"),
        (decode.advance(&ticket, first(2)), "another engine's offer"),
        (scheduler.advance(&ticket, first(2)), "cannot advance an offer"),
    ] {
        let error = refusal.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidRequest && error.to_string().contains(cause),
            "{error}"
        );
    }
    prefill.complete(&ticket, whole()).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&LOADED, 1));
}

#[test]
fn nothing_is_pulled_into_blocks_that_an_offer_has_grown_over() {
    let (prefill, decode, _) = in_mid_stream(&Rig::new());
    let claim = claim(&prefill, &decode.hold(&[40], 2));
    let refusal = prefill.pull(pull_of(&claim, &OFFERED[..1])).unwrap_err();
    assert!(refusal.to_string().contains("are on offer"), "{refusal}");
}

#[test]
fn each_reader_gets_its_own_requests_attachment_of_up_to_the_limit() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(2), rig.instance(2));
    let (small, largest) = (vec![1, 2, 3], vec![7; 256 << 10]);
    let finished = prefill.scheduler.offer(offer_of(&OFFERED, 1).attach(small.clone())).unwrap();
    let streamed = growing(&prefill.scheduler);
    prefill.scheduler.complete(&streamed, whole().attach(largest.clone())).unwrap();
    let plain = prefill.offer(&OFFERED, 1);
    for (ticket, expected) in [(streamed, Some(largest)), (plain, None), (finished, Some(small))] {
        let claim = claim(&decode.scheduler, &ticket);
        claimed(&decode.scheduler).unwrap();
        for rank in &decode.ranks {
            rank.pull(pull_of(&claim, &LOADED)).unwrap();
            assert_eq!(attachment(rank).as_deref(), expected.as_deref());
        }
    }
}

#[test]
fn a_pull_of_no_tokens_can_wait_for_the_attachment() {
    let (prefill, decode) = Rig::new().pair();
    let ticket = growing(&prefill);
    let nothing = Pull::new(&claim(&decode, &ticket), vec![Wanted::new(0..0, Vec::new())]);
    decode.pull(nothing.wait_for_attachment()).unwrap();
    eventually("the pull has its grant", || prefill.status().unwrap().holds[0].grants == 1);
    prefill.complete(&ticket, whole().attach(*b"token")).unwrap();
    assert_eq!(attachment(&decode).as_deref(), Some(&b"token"[..]));
    assert_eq!(released(&prefill), ReleaseCause::Read);
}
