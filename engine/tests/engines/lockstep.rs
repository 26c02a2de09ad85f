//! Offers in lockstep, and the rooms in which parties of claims find them.

use std::time::Duration;

use kvferry_engine::{
    Advance, Claim, Digest, Engine, Error, ErrorKind, Event, Meeting, Offer, ReleaseCause, Role,
    Ticket, Whole,
};

use crate::rig::*;

fn list(prefill: &Engine, directory: &Engine, prompt: u8) -> Ticket {
    let offer = Offer::in_lockstep("prefill", 2 * TOKENS_PER_BLOCK, Digest::of(&[prompt]));
    prefill.offer(offer.room(directory.address(), "room")).unwrap()
}

fn seek(decode: &Engine, directory: &Engine, party: &str, members: u32, prompt: u8) {
    let meeting = Meeting::in_room(directory.address(), "room", party, members);
    decode.claim_by_key("decode", &meeting, Digest::of(&[prompt]), None).unwrap();
}

#[track_caller]
fn found(decode: &Engine) -> Result<Claim, Error> {
    let claim = next(decode, |event| match event {
        Event::Found { claim, .. } => Some(Ok(*claim)),
        Event::ClaimFailed { error, .. } => Some(Err(error)),
        _ => None,
    })?;
    claimed(decode).map(|()| claim)
}

#[track_caller]
fn demanded(rank: &Engine) -> Ticket {
    next(
        rank,
        |event| if let Event::Demanded { ticket, .. } = event { Some(*ticket) } else { None },
    )
}

fn await_waiting(directory: &Engine, count: usize) {
    eventually("so many wait", || directory.status().unwrap().early_messages == count);
}

#[test]
fn each_rank_gives_its_own_blocks_and_the_scheduler_the_attachment() {
    let rig = Rig::new();
    let (directory, prefill) = (rig.solo(), rig.instance(2));
    let decode = [0, 1].map(|rank| rig.node(Role::Solo, rank, 2));
    let ticket = list(&prefill.scheduler, &directory, 1);
    decode.iter().for_each(|rank| seek(rank, &directory, "party", 2, 1));
    let claims = decode.each_ref().map(|rank| found(rank).unwrap());
    assert!(prefill.ranks.iter().all(|rank| rank.poll().is_none()), "a claim is no demand");

    // Only the first rank is read from, and the second hears of it all the same.
    decode[0].pull(pull_of(&claims[0], &[0, 1])).unwrap();
    assert!(prefill.ranks.iter().all(|rank| demanded(rank) == ticket));
    decode[1].pull(pull_of(&claims[1], &[0, 1])).unwrap();

    let complete = |rank: &Node, blocks: [u32; 2]| {
        rank.fill(&blocks, 1);
        rank.advance(&ticket, Advance::new(TOKENS_PER_BLOCK, vec![blocks.into()])).unwrap();
        rank.complete(&ticket, Whole::new(vec![blocks.into()])).unwrap();
    };
    let assert_loads = |rank: &Node| {
        let attachment = next(rank, |event| match event {
            Event::Pulled { attachment, .. } => Some(attachment),
            Event::Failed { error, .. } => panic!("{error}"),
            _ => None,
        });
        assert_eq!(attachment.as_deref(), Some(&b"token"[..]));
        assert!(rank.holds(&[0, 1], 1));
    };
    complete(&prefill.ranks[0], [7, 3]);
    assert_eq!(decode[0].wait(Duration::from_millis(50)), None, "the attachment is yet to come");
    prefill.scheduler.complete(&ticket, Whole::new(Vec::new()).attach(*b"token")).unwrap();
    assert_loads(&decode[0]);
    assert_eq!(decode[1].poll(), None, "the second rank's share is yet to come");
    complete(&prefill.ranks[1], [20, 9]);
    assert_loads(&decode[1]);

    for engine in [&prefill.scheduler, &prefill.ranks[0], &prefill.ranks[1]] {
        assert_eq!(released(engine), ReleaseCause::Read);
    }
    assert_drained(&directory);
}

#[test]
fn a_rank_takes_its_share_back_by_itself_but_only_in_lockstep() {
    let rig = Rig::new();
    let (directory, prefill, decode) = (rig.solo(), rig.instance(2), rig.solo());
    list(&prefill.scheduler, &directory, 1);
    seek(&decode, &directory, "party", 1, 1);
    decode.pull(pull_of(&found(&decode).unwrap(), &[0, 1])).unwrap();
    prefill.ranks[1].withdraw(&demanded(&prefill.ranks[1]));
    assert_eq!(released(&prefill.ranks[1]), ReleaseCause::Withdrawn);
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Withdrawn);

    let ordinary = prefill.offer(&[4], 2);
    eventually("the rank has it", || prefill.ranks[1].status().unwrap().hold_count == 1);
    prefill.ranks[1].withdraw(&ordinary);
    decode.load(&ordinary, &[0]).unwrap();
}

#[test]
fn a_rank_completes_no_other_offer_and_attaches_nothing() {
    let prefill = Rig::new().instance(1);
    let offer = Offer::growing("prefill", TOKENS_PER_BLOCK, Digest::of(b""));
    let (ticket, rank) = (prefill.scheduler.offer(offer).unwrap(), &prefill.ranks[0]);
    eventually("the rank has it", || rank.status().unwrap().hold_count == 1);
    let refusal = rank.complete(&ticket, Whole::new(vec![vec![0]]).attach(*b"token")).unwrap_err();
    assert!(refusal.to_string().contains("cannot attach bytes"), "{refusal}");
    rank.complete(&ticket, Whole::new(vec![vec![0]])).unwrap();
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Refused);
}

#[test]
fn each_party_in_a_room_gets_an_offer_of_its_own_from_any_instance() {
    let rig = Rig::new();
    let (directory, producers) = (rig.solo(), [rig.solo(), rig.solo()]);
    let decode = [(); 4].map(|()| rig.solo());
    // One party begins before any offer, and the other between its members.
    seek(&decode[0], &directory, "first", 2, 1);
    await_waiting(&directory, 1);
    let tickets = producers.each_ref().map(|prefill| list(prefill, &directory, 1));
    let first = found(&decode[0]).unwrap();
    seek(&decode[2], &directory, "second", 2, 1);
    let second = found(&decode[2]).unwrap();
    assert!(tickets.contains(first.ticket()) && tickets.contains(second.ticket()));
    assert_ne!(first.ticket(), second.ticket());
    for (late, party, claim) in [(&decode[1], "first", first), (&decode[3], "second", second)] {
        seek(late, &directory, party, 2, 1);
        assert_eq!(found(late).unwrap().ticket(), claim.ticket());
    }
    await_waiting(&directory, 0);
}

#[test]
fn two_prompts_in_one_room_find_their_own_and_a_third_ends_both_its_sides() {
    let rig = Rig::new();
    let (directory, prefill, decode) = (rig.solo(), rig.solo(), rig.solo());
    let tickets = [1, 2, 3].map(|prompt| list(&prefill, &directory, prompt));
    await_waiting(&directory, 3);
    for (prompt, ticket) in [(2, &tickets[1]), (1, &tickets[0])] {
        seek(&decode, &directory, "party", 1, prompt);
        assert_eq!(found(&decode).unwrap().ticket(), ticket);
    }
    seek(&decode, &directory, "party", 1, 4);
    assert_eq!(found(&decode).unwrap_err().kind(), ErrorKind::DigestMismatch);
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
    await_waiting(&directory, 0);
}

#[test]
fn a_party_that_comes_after_a_withdrawal_hears_of_it_at_once() {
    let rig = Rig::new();
    let (directory, prefill, decode) = (rig.solo(), rig.solo(), rig.solo());
    prefill.withdraw(&list(&prefill, &directory, 1));
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    seek(&decode, &directory, "party", 1, 1);
    assert_eq!(found(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
}

#[test]
fn an_offer_that_nobody_comes_for_or_could_find_is_given_up() {
    let rig = Rig::new();
    let directory = rig.solo();
    let hasty = rig.with(|config| config.key_timeout = Duration::from_millis(50)).solo();
    list(&hasty, &directory, 1);
    assert_eq!(released(&hasty), ReleaseCause::GivenUp);
    await_waiting(&directory, 0);

    let prefill = rig.solo();
    directory.shutdown();
    list(&prefill, &directory, 1);
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
}

#[test]
fn a_directory_forgets_the_offers_of_a_producer_that_has_gone() {
    let rig = Rig::new();
    let (directory, prefill) = (rig.solo(), rig.solo());
    list(&prefill, &directory, 1);
    await_waiting(&directory, 1);
    prefill.shutdown();
    await_waiting(&directory, 0);
}
