//! Secrets, addresses, limits and bad input.

mod ports;
mod rotation;

use std::io::{Read, Write};
use std::net::TcpStream;

use kvferry_engine::config::Secret;
use kvferry_engine::layout::Wanted;
use kvferry_engine::testing::fuzz;
use kvferry_engine::{Digest, Engine, ErrorKind, Offer, Pull, Role, Ticket, telemetry};

use crate::rig::*;

fn with_secret(rig: &Rig, secret: &str) -> Rig {
    rig.with(|config| config.secret = Some(Secret::new(secret.repeat(16))))
}

#[test]
fn only_a_peer_with_the_same_secret_learns_anything() {
    let rig = Rig::new();
    let (prefill, decode) = with_secret(&rig, "a").pair();
    let address = prefill.address().to_string();
    for (stranger, why) in
        [(with_secret(&rig, "b").solo(), "another secret"), (rig.solo(), "only it has")]
    {
        let error = stranger.inspect(&address).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Untrusted);
        assert!(error.to_string().contains(why), "{error}");
    }
    eventually("both are counted", || {
        prefill.counter(telemetry::REFUSED_LINKS, &[("reason", "untrusted")]) == 2
    });
    assert_eq!(decode.inspect(&address).unwrap().ranks[0].transport, Ok("mock".into()));
    decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
}

#[test]
fn a_client_cannot_make_a_decoder_dial_an_address_of_its_choosing() {
    let rig = Rig::new();
    let (decode, clients_own) = (with_secret(&rig, "a").solo(), rig.solo());
    let ticket = clients_own.hold(&[1], 1);
    assert_eq!(
        decode.claim("r", &ticket, ticket.digest()).unwrap_err().kind(),
        ErrorKind::ForeignTicket
    );
    assert_eq!(decode.give_up(&ticket).unwrap_err().kind(), ErrorKind::ForeignTicket);
    assert_eq!(decode.counter(telemetry::LINKS, &[]), 0);
}

#[test]
fn an_instance_gives_up_none_of_its_holds_for_a_ticket_that_only_names_it() {
    let rig = Rig::new();
    let (solo, ranked) = (rig.solo(), rig.instance(2));
    let own = [1, 2].map(|block| solo.hold(&[block], block as u8));
    let ranks = [1, 2].map(|block| ranked.offer(&[block], block as u8));
    for (engine, [named, given_up]) in [(&*solo, own), (&ranked.scheduler, ranks)] {
        engine.give_up(&fuzz::resealed(&named, given_up.digest())).unwrap();
        engine.give_up(&given_up).unwrap();
        released(engine);
        let decode = rig.solo();
        decode.load(&named, &[5]).unwrap();
        assert!(decode.holds(&[5], 1));
    }
}

#[test]
fn a_ticket_changed_in_any_character_is_refused() {
    let (prefill, decode) = Rig::new().pair();
    let text = prefill.hold(&[1], 1).to_string();
    for at in 0..text.len() {
        let other = if text.as_bytes()[at] == b'A' { "B" } else { "A" };
        for changed in [[&text[..at], other, &text[at + 1..]].concat(), text[..at].into()] {
            assert!(
                changed.parse().and_then(|it: Ticket| decode.give_up(&it)).is_err(),
                "{changed}"
            );
        }
    }
    assert_eq!(
        "kvf1.".repeat(200).parse::<Ticket>().unwrap_err().kind(),
        ErrorKind::MalformedTicket
    );
    let future = text.replacen("kvf1", "kvf2", 1).parse::<Ticket>().unwrap_err();
    assert_eq!(future.kind(), ErrorKind::Incompatible);
}

#[test]
fn an_address_beyond_loopback_needs_a_secret_or_an_explicit_waiver() {
    // The network is in memory: nothing is bound or dialled.
    let rig = Rig::new();
    let exposed = rig.with(|config| config.listen = "192.0.2.1:0".into());
    let error = exposed.start(Role::Solo).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Untrusted);
    assert!(error.to_string().contains("KVFERRY_SECRET"), "{error}");
    with_secret(&exposed, "a").solo();

    let ticket = exposed.with(|config| config.insecure = true).solo().hold(&[1], 1);
    assert_eq!(rig.solo().give_up(&ticket).unwrap_err().kind(), ErrorKind::Untrusted);
}

#[test]
fn nobody_replaces_a_rank_that_has_joined() {
    let open = Rig::new();
    let rig = with_secret(&open, "a");
    let (prefill, decode) = (rig.instance(1), rig.solo());
    let address = prefill.scheduler.address().to_string();
    let rank_zero = || decode.inspect(&address).unwrap().ranks[0].address;
    assert_eq!(rank_zero(), prefill.ranks[0].address());

    let _impostors = [&open, &rig].map(|rig| rig.rank(&prefill.scheduler, 0, 1));
    eventually("both have tried", || {
        let counter = |name| prefill.scheduler.counter(name, &[]);
        counter(telemetry::REFUSED_LINKS) >= 1 && counter(telemetry::LINKS) >= 3
    });
    assert_eq!(rank_zero(), prefill.ranks[0].address());
    decode.load(&prefill.offer(&[1], 5), &[1]).unwrap();
    assert!(decode.holds(&[1], 5));
}

#[test]
fn wrong_blocks_and_token_ranges_are_named_and_fail_only_their_call() {
    let (prefill, decode) = Rig::new().pair();
    let claim = claim(&decode, &prefill.hold(&[1], 1));
    for block in [BLOCKS, 1 << 31, u32::MAX] {
        let offered = prefill.offer(offer_of(&[block], 1)).unwrap_err();
        for error in [offered, decode.pull(pull_of(&claim, &[block])).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::InvalidRequest);
            assert!(error.to_string().contains(&block.to_string()), "{error}");
        }
    }
    let beyond = Pull::new(&claim, vec![Wanted::new(0..17, vec![1, 2])]);
    assert!(decode.pull(beyond).unwrap_err().to_string().contains("17"));
    assert!(prefill.offer(Offer::new("r", 17, Digest::of(b""), vec![vec![1]])).is_err());
    assert!(
        prefill.offer(Offer::new("r".repeat(2000), 1, Digest::of(b""), vec![vec![1]])).is_err()
    );

    decode.pull(pull_of(&claim, &[1])).unwrap();
    outcome(&decode).unwrap();
}

#[test]
fn past_a_limit_comes_a_refusal_that_names_it() {
    let rig = Rig::new();
    let limited = rig.with(|it| (it.limits.holds, it.limits.pulls, it.limits.peers) = (2, 2, 1));
    let (prefill, decode) = limited.pair();
    let named = |error: kvferry_engine::Error, key: &str| {
        assert_eq!(error.kind(), ErrorKind::Overloaded);
        assert!(error.to_string().contains(key), "{error}");
    };
    let ticket = prefill.hold(&[1], 1);
    prefill.hold(&[2], 2);
    named(prefill.offer(offer_of(&[3], 3)).unwrap_err(), "limits.holds");

    let queued = claim(&decode, &ticket);
    claimed(&decode).unwrap();
    named(rig.solo().inspect(&prefill.address().to_string()).unwrap_err(), "limits.peers");
    named(decode.give_up(&rig.solo().hold(&[1], 1)).unwrap_err(), "limits.peers");
    let third = (0..3).map(|block| decode.pull(pull_of(&queued, &[block]))).last().unwrap();
    named(third.unwrap_err(), "limits.pulls");
}

#[test]
fn a_wrong_setting_is_named_with_what_would_be_right() {
    let rig = Rig::new();
    let refusal = |change: fn(&mut _)| rig.with(change).start(Role::Solo).unwrap_err().to_string();
    for (message, expected) in [
        (refusal(|it| it.transports = vec!["mokc".into()]), "did you mean `mock`?"),
        (refusal(|it| it.transports = vec!["mock".into(); 2]), "twice"),
        (refusal(|it| _ = it.transport.insert("mock".into(), serde_json::json!({"x": 1}))), "`x`"),
        (refusal(|it| it.listen = "5600".into()), "HOST:PORT"),
        (refusal(|it| it.lease = std::time::Duration::ZERO), "`lease`"),
        (refusal(|it| it.secret = Some(Secret::new("short"))), "16"),
        (refusal(|it| (it.listen, it.insecure) = ("0.0.0.0:0".into(), true)), "`advertise`"),
        (rig.start(Role::Rank { rank: 2, ranks: 2 }).unwrap_err().to_string(), "impossible"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn rubbish_on_the_real_port_is_turned_away() {
    let rig = Rig::new();
    let start =
        || Engine::builder(rig.config.clone()).transports(rig.transports.clone()).start().unwrap();
    let engine = start();
    for rubbish in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"KVFY\x03\x09\0", b"KVFY\x01\x01\0\x03\0abc"] {
        let mut socket = TcpStream::connect(engine.address()).unwrap();
        socket.write_all(rubbish).unwrap();
        let mut answer = Vec::new();
        let _ = socket.read_to_end(&mut answer);
        assert!(answer.len() <= 9, "more than a greeting and a refusal: {answer:?}");
    }
    eventually("all are counted", || engine.counter(telemetry::REFUSED_LINKS, &[]) == 3);
    assert_eq!(start().inspect(&engine.address().to_string()).unwrap().status.hold_count, 0);
}

#[test]
fn mutated_tickets_and_streams_panic_nothing() {
    let mut rng = fastrand::Rng::with_seed(1);
    let targets = [
        (fuzz::ticket as fn(&[u8]), fuzz::sample_ticket().to_string().into_bytes()),
        (fuzz::wire, fuzz::sample_stream()),
    ];
    for (target, sample) in targets {
        for _ in 0..3000 {
            let mut input = sample.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..input.len());
                input[at] = [0, 1, 0x7f, 0xff, rng.u8(..)][rng.usize(..5)];
            }
            assert!(std::panic::catch_unwind(|| target(&input)).is_ok(), "{input:?}");
        }
    }
}
