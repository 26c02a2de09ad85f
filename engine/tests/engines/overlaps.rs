//! Tokens that are on offer, or being pulled into, are not written by another pull.

use std::ops::Range;

use kvferry_engine::layout::{Layout, Wanted};
use kvferry_engine::memory::Cache;
use kvferry_engine::{Digest, Error, ErrorKind, Offer, Pull, PullId, ReleaseCause};
use kvferry_mock::{Gate, Script};

use crate::rig::*;

/// Pulls these tokens of a request of two blocks.
fn pull(
    decode: &Node,
    prefill: &Node,
    tokens: Range<u32>,
    blocks: [u32; 2],
) -> Result<PullId, Error> {
    let claim = claim(decode, &prefill.hold(&[1, 2], 1));
    decode.pull(Pull::new(&claim, vec![Wanted::new(tokens, blocks.into())]))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidRequest && error.to_string().contains(words),
        "{error}"
    );
}

#[test]
fn a_pull_into_offered_tokens_is_refused_until_every_offer_of_them_is_released() {
    let (prefill, middle) = Rig::new().pair();
    let tickets = [middle.hold(&[3], 2), middle.hold(&[4, 3], 2)];
    for ticket in tickets {
        assert_refused(pull(&middle, &prefill, 0..32, [9, 3]), "block 3 are on offer");
        middle.withdraw(&ticket);
        released(&middle);
    }
    pull(&middle, &prefill, 0..32, [9, 3]).unwrap();
    outcome(&middle).unwrap();
}

#[test]
fn two_pulls_share_a_block_only_where_their_tokens_lie_apart() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = rig.pair();
    rig.mock.every_read(Script::new().wait(&gate));
    pull(&decode, &prefill, 0..20, [5, 6]).unwrap();
    for (tokens, blocks) in [(15..16, [5, 7]), (19..32, [7, 6]), (0..16, [6, 7]), (3..4, [6, 7])] {
        assert_refused(pull(&decode, &prefill, tokens, blocks), "are being pulled into");
    }
    assert_refused(decode.offer(offer_of(&[6], 3)), "are being pulled into");
    pull(&decode, &prefill, 20..32, [5, 6]).unwrap();
    gate.open();
    assert!(outcome(&decode).is_ok() && outcome(&decode).is_ok() && decode.holds(&[5, 6], 1));
    pull(&decode, &prefill, 0..32, [5, 6]).unwrap();
}

#[test]
fn the_rest_of_a_block_that_is_partly_on_offer_can_be_pulled_into() {
    let (prefill, middle) = Rig::new().pair();
    middle.offer(Offer::new("head", 20, Digest::of(b""), vec![vec![5, 6]])).unwrap();
    assert_refused(pull(&middle, &prefill, 19..32, [5, 6]), "block 6 are on offer");
    pull(&middle, &prefill, 20..32, [5, 6]).unwrap();
}

#[test]
fn a_rank_knows_its_schedulers_offers_and_refuses_one_that_is_being_written() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, middle) = (rig.solo(), rig.instance(1));
    let into = |block| {
        let claim = claim(&middle.scheduler, &prefill.hold(&[1], 1));
        middle.ranks[0].pull(pull_of(&claim, &[block]))
    };
    middle.offer(&[3], 2);
    eventually("the rank has it", || middle.ranks[0].status().unwrap().hold_count == 1);
    assert_refused(into(3), "on offer");

    rig.mock.every_read(Script::new().wait(&gate));
    into(4).unwrap();
    middle.scheduler.offer(offer_of(&[4], 3)).unwrap();
    assert_eq!(released(&middle.scheduler), ReleaseCause::Refused);
}

#[test]
fn a_block_is_taken_in_every_group_that_overlays_it() {
    let (prefill, middle) = Rig::new().pair();
    for node in [&prefill, &middle] {
        let mut groups = vec![node.cache.layout().groups[0].clone(); 2];
        groups[1].parts[0].name = "other".into();
        node.deregister().unwrap();
        node.register(Cache::new(Layout::new("toy", groups), node.cache.regions().into()).unwrap())
            .unwrap();
    }
    let offer = |blocks: [u32; 2]| {
        Offer::new("both", 16, Digest::of(b""), blocks.map(|it| vec![it]).into())
    };
    middle.offer(offer([1, 2])).unwrap();
    let claim = claim(&middle, &prefill.offer(offer([1, 2])).unwrap());
    let wanted = [2, 3].map(|block| Wanted::new(0..16, vec![block]));
    assert_refused(
        middle.pull(Pull::new(&claim, wanted.into())),
        "group 0: these tokens of block 2",
    );
}
