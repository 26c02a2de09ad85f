//! Claims by an address and a key, in place of a ticket.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry_engine::{
    Claim, ClaimId, Digest, Engine, Error, ErrorKind, Event, Meeting, ReleaseCause, Role, Ticket,
};

use crate::rig::*;

fn offer(prefill: &Node, key: &str, fill: u8) -> Result<Ticket, Error> {
    let blocks = [u32::from(fill)];
    prefill.fill(&blocks, fill);
    prefill.offer(offer_of(&blocks, fill).key(key))
}

fn seek(decode: &Engine, address: SocketAddr, key: &str, fill: u8) -> ClaimId {
    decode.claim_by_key("decode", &Meeting::at(address, key), Digest::of(&[fill]), None).unwrap()
}

#[track_caller]
fn found(engine: &Engine) -> Result<Claim, (ClaimId, Error)> {
    next(engine, |event| match event {
        Event::Found { claim, .. } => Some(Ok(*claim)),
        Event::ClaimFailed { claim, error, .. } => Some(Err((claim, error))),
        _ => None,
    })
}

#[track_caller]
fn assert_fails(engine: &Engine, claim: ClaimId, kind: ErrorKind, cause: &str) {
    let (failed, error) = found(engine).unwrap_err();
    assert_eq!((failed, error.kind()), (claim, kind), "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

#[track_caller]
fn assert_loads(decode: &Node, claim: ClaimId, fill: u8) {
    let found = found(decode).unwrap();
    assert_eq!(found.id(), claim);
    decode.pull(pull_of(&found, &[0])).unwrap();
    outcome(decode).unwrap();
    assert!(decode.holds(&[0], fill));
}

fn await_parked(prefill: &Engine, count: usize) {
    eventually("the claims are parked", || prefill.status().unwrap().early_messages == count);
}

#[test]
fn either_side_may_come_first() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(2), rig.instance(2));
    for (fill, claims_first) in [(1, true), (50, false)] {
        let ask = || seek(&decode.scheduler, prefill.scheduler.address(), "room", fill);
        if claims_first {
            ask();
            await_parked(&prefill.scheduler, 1);
        }
        prefill.ranks.iter().for_each(|rank| rank.fill(&[3], fill));
        prefill.scheduler.offer(offer_of(&[3], fill).key("room")).unwrap();
        if !claims_first {
            ask();
        }
        let claim = found(&decode.scheduler).unwrap();
        claimed(&decode.scheduler).unwrap();
        for rank in &decode.ranks {
            rank.pull(pull_of(&claim, &[5])).unwrap();
            outcome(rank).unwrap();
            assert!(rank.holds(&[5], fill));
        }
        assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
    }
    [prefill.scheduler, decode.scheduler].iter().for_each(assert_drained);
}

#[test]
fn the_second_use_of_a_key_fails_alone_on_either_side_and_at_any_time() {
    let (prefill, decode) = Rig::new().pair();
    let ask = |fill| seek(&decode, prefill.address(), "room", fill);
    let (other_tokens, first) = (ask(2), ask(1));
    assert_fails(&decode, ask(1), ErrorKind::SpentTicket, "another request has claimed it");
    offer(&prefill, "room", 1).unwrap();
    assert!(offer(&prefill, "room", 2).unwrap_err().to_string().contains("has this key"));
    assert_fails(&decode, other_tokens, ErrorKind::DigestMismatch, "for other tokens");

    let claim = found(&decode).unwrap();
    assert_eq!(claim.id(), first);
    assert_fails(&decode, ask(1), ErrorKind::SpentTicket, "another request has claimed it");
    decode.pull(pull_of(&claim, &[0])).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[0], 1));
    assert_eq!(released(&prefill), ReleaseCause::Read);
    assert_fails(&decode, ask(1), ErrorKind::SpentTicket, "it has been read");
}

#[test]
fn an_offer_that_was_withdrawn_under_its_claim_can_be_met_again() {
    let (prefill, decode) = Rig::new().pair();
    let ticket = offer(&prefill, "room", 1).unwrap();
    let first = seek(&decode, prefill.address(), "room", 1);
    claimed(&decode).unwrap();
    prefill.withdraw(&ticket);
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    assert_fails(&decode, first, ErrorKind::Withdrawn, "withdrew");
    let second = seek(&decode, prefill.address(), "room", 1);
    await_parked(&prefill, 1);
    offer(&prefill, "room", 1).unwrap();
    assert_loads(&decode, second, 1);
}

#[test]
fn addresses_that_requests_name_crowd_out_no_ticket_and_are_soon_forgotten() {
    let rig = Rig::new();
    let (prefill, others) = (rig.solo(), [(); 2].map(|()| rig.solo()));
    let decode =
        rig.with(|it| (it.limits.peers, it.key_timeout) = (1, Duration::from_secs(1))).solo();
    let ask = |at: &Node| decode.give_up_by_key(&Meeting::at(at.address(), "room"));
    ask(&others[0]).unwrap();
    assert_eq!(ask(&others[1]).unwrap_err().kind(), ErrorKind::Overloaded);
    decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
    eventually("the first address is forgotten", || ask(&others[1]).is_ok());
}

#[test]
fn a_parked_claim_has_a_deadline_and_its_peer_a_quota() {
    let rig = Rig::new().with(|config| config.limits.early_messages = 2);
    let ((prefill, decode), other) =
        (rig.pair(), rig.with(|it| it.key_timeout = Duration::from_millis(50)).solo());
    let claims = ["a", "b", "c"].map(|key| seek(&decode, prefill.address(), key, 1));
    assert_fails(&decode, claims[2], ErrorKind::Overloaded, "`limits.early_messages` (2)");
    assert_fails(
        &other,
        seek(&other, prefill.address(), "d", 1),
        ErrorKind::Expired,
        "`key_timeout`",
    );
    offer(&prefill, "b", 1).unwrap();
    assert_loads(&decode, claims[1], 1);
    drop(decode);
    assert_drained(&prefill);
}

#[test]
fn a_claim_that_comes_after_its_offer_has_ended_hears_why_at_once() {
    let (prefill, decode) = Rig::new().pair();
    prefill.withdraw(&offer(&prefill, "room", 1).unwrap());
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    assert_fails(
        &decode,
        seek(&decode, prefill.address(), "room", 1),
        ErrorKind::Withdrawn,
        "withdrew",
    );
}

#[test]
fn an_offer_whose_consumer_has_left_is_given_up_whenever_it_is_made() {
    let (prefill, decode) = Rig::new().pair();
    decode.abandon(seek(&decode, prefill.address(), "abandoned", 1));
    decode.give_up_by_key(&Meeting::at(prefill.address(), "given up")).unwrap();
    await_parked(&prefill, 2);
    for key in ["abandoned", "given up"] {
        offer(&prefill, key, 1).unwrap();
        assert_eq!(released(&prefill), ReleaseCause::GivenUp);
    }
    assert_drained(&decode);
    assert_eq!(decode.poll(), None);

    offer(&prefill, "found", 1).unwrap();
    seek(&decode, prefill.address(), "found", 1);
    decode.abandon(found(&decode).unwrap().id());
    assert_eq!(released(&prefill), ReleaseCause::GivenUp);
}

#[test]
fn only_an_allowed_address_is_dialled() {
    let rig = Rig::new().with(|config| config.insecure = true);
    let prefill = rig.solo();
    let elsewhere = rig.with(|it| it.allowed_producers = vec!["192.0.2.0/24".parse().unwrap()]);
    for (decode, address) in
        [(rig.solo(), "192.0.2.1:5600".parse().unwrap()), (elsewhere.solo(), prefill.address())]
    {
        let meeting = Meeting::at(address, "room");
        let claim = decode.claim_by_key("decode", &meeting, Digest::of(b""), None);
        for error in [claim.unwrap_err(), decode.give_up_by_key(&meeting).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Untrusted);
            assert!(error.to_string().contains("`allowed_producers`"), "{error}");
        }
        assert!(decode.status().unwrap().peers.is_empty());
    }
}

#[test]
fn one_ticket_leads_any_number_of_claims_to_the_other_offers_of_its_producer() {
    let rig = Rig::new().with(|config| config.allowed_producers.clear());
    let (prefill, decode) = rig.pair();
    let (first, second) = (prefill.hold(&[1], 1), offer(&prefill, "router's", 2).unwrap());
    prefill.add_key(&second, "second").unwrap();
    assert!(prefill.add_key(&first, "second").is_err());
    let beside = |key| {
        decode
            .claim_by_key("decode", &Meeting::beside(&first, key), Digest::of(&[2]), None)
            .unwrap()
    };
    assert_fails(&decode, beside("third"), ErrorKind::Withdrawn, "no offer with this key");
    beside("second");
    let queued = found(&decode).unwrap();
    assert_loads(&decode, beside("second"), 2);
    decode.release(&queued);
    assert_eq!(released(&prefill), ReleaseCause::Read);

    prefill.add_key(&second, "late").unwrap();
    let added = (0..).take_while(|key| prefill.add_key(&first, &key.to_string()).is_ok());
    assert_eq!(added.count(), 16);
    offer(&prefill, "late", 3).and(offer(&prefill, "second", 4)).unwrap();
}

#[test]
fn a_producer_that_drains_keeps_nobody_waiting_for_a_key() {
    let (prefill, decode) = Rig::new().pair();
    let ask = |key| seek(&decode, prefill.address(), key, 1);
    offer(&prefill, "made", 1).unwrap();
    let parked = ask("parked");
    await_parked(&prefill, 1);
    prefill.set_draining(true).unwrap();
    assert_fails(&decode, parked, ErrorKind::Withdrawn, "draining");
    assert_fails(&decode, ask("later"), ErrorKind::Withdrawn, "draining");
    assert_loads(&decode, ask("made"), 1);
}

#[test]
fn a_producer_that_restarts_fails_its_parked_claims_and_serves_the_next() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    let address = prefill.address();
    let parked = seek(&decode, address, "room", 1);
    await_parked(&prefill, 1);
    drop(prefill);
    assert_fails(&decode, parked, ErrorKind::PeerLost, "lost");
    let prefill = rig.with(|config| config.listen = address.to_string()).node(Role::Solo, 0, 1);
    offer(&prefill, "room", 2).unwrap();
    assert_loads(&decode, seek(&decode, address, "room", 2), 2);
}

#[test]
fn a_ranks_address_is_refused_by_name() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(1), rig.solo());
    let claim = seek(&decode, prefill.ranks[0].address(), "room", 1);
    assert_fails(&decode, claim, ErrorKind::InvalidRequest, "`listen` address");
}
