//! Lost peers, broken transports and silent strangers.

use std::time::Duration;

use kvferry_engine::transport::{TransportError, TransportRegistry};
use kvferry_engine::{ErrorKind, Event, ReleaseCause, Role, telemetry};
use kvferry_mock::{Gate, Mock, Script};

use crate::rig::*;

const IMPATIENT: Duration = Duration::from_secs(1);

fn fast_then_slow() -> (Rig, Mock, Mock) {
    let (fast, slow, mut rig) = (Mock::new().named("fast"), Mock::new().named("slow"), Rig::new());
    rig.transports = TransportRegistry::default().with(fast.clone()).with(slow.clone());
    (rig, fast, slow)
}

fn broken() -> TransportError {
    TransportError::Failed("the cable was pulled".into())
}

#[test]
fn the_configs_order_chooses_the_transport() {
    let (rig, ..) = fast_then_slow();
    for (names, chosen) in [(&[][..], "fast"), (&["SLOW", "fast"], "slow")] {
        let rig =
            rig.with(|config| config.transports = names.iter().map(|it| it.to_string()).collect());
        let (prefill, decode) = rig.pair();
        assert_eq!(decode.load(&prefill.hold(&[1], 1), &[1]).unwrap(), chosen);
        assert_eq!(decode.counter(telemetry::FALLBACKS, &[]), 0);
    }
}

#[test]
fn a_transport_that_the_producer_lacks_is_a_fallback_counted_once() {
    let (rig, ..) = fast_then_slow();
    let (prefill, decode) = (rig.with(|it| it.transports = vec!["slow".into()]).solo(), rig.solo());
    for _ in 0..3 {
        assert_eq!(decode.load(&prefill.hold(&[1], 1), &[1]).unwrap(), "slow");
    }
    assert_eq!(decode.counter(telemetry::FALLBACKS, &[("transport", "fast")]), 1);
}

#[test]
fn a_read_that_breaks_stalls_or_panics_moves_to_the_next_transport() {
    let never = Gate::new();
    for script in [Script::new().fail(broken()), Script::new().wait(&never), Script::new().panic()]
    {
        let (rig, fast, _) = fast_then_slow();
        let (prefill, decode) = rig.with(|config| config.stall_timeout = IMPATIENT).pair();
        fast.next_read(script);
        assert_eq!(decode.load(&prefill.hold(&[1, 2], 1), &[3, 4]).unwrap(), "slow");
        assert!(decode.holds(&[3, 4], 1));
        assert_eq!(decode.counter(telemetry::FALLBACKS, &[("transport", "fast")]), 1);
        assert_eq!(decode.counter(telemetry::TRANSPORT_FAILURES, &[("transport", "fast")]), 1);
    }
}

#[test]
fn a_transport_that_broke_once_is_taken_up_again() {
    let (rig, fast, _) = fast_then_slow();
    let (prefill, decode) = rig.pair();
    fast.next_read(Script::new().copy(100).fail(broken()));
    eventually("the fast transport is back", || {
        std::thread::sleep(Duration::from_millis(50));
        decode.load(&prefill.hold(&[1], 1), &[1]).unwrap() == "fast"
    });
    assert_eq!(fast.connects(), 2);
}

#[test]
fn no_pull_waits_for_a_broken_transport_while_a_fallback_works() {
    let ((rig, fast, _), gate) = (fast_then_slow(), Gate::new());
    let (prefill, decode) = rig.with(|config| config.peer_timeout = PATIENCE * 2).pair();
    fast.next_read(Script::new().fail(broken()));
    decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
    fast.hold_connects(&gate);
    eventually("it is being tried again", || {
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(decode.load(&prefill.hold(&[1], 1), &[1]).unwrap(), "slow");
        gate.arrivals() == 1
    });
    assert_eq!(decode.load(&prefill.hold(&[1], 1), &[1]).unwrap(), "slow");
}

#[test]
fn a_connection_that_died_while_idle_is_replaced_without_failing_a_pull() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
    rig.mock.next_read(Script::new().fail(broken()));
    decode.load(&prefill.hold(&[1], 2), &[1]).unwrap();
    assert_eq!(rig.mock.connects(), 2);

    rig.mock.every_read(Script::new().fail(broken()));
    assert_eq!(decode.load(&prefill.hold(&[1], 3), &[1]).unwrap_err().kind(), ErrorKind::Transport);
    assert_eq!(rig.mock.connects(), 3);
}

#[test]
fn a_config_can_forbid_every_fallback() {
    let (rig, fast, slow) = fast_then_slow();
    let strict = rig.with(|config| {
        (config.allow_fallback, config.transports) = (false, vec!["fast".into(), "slow".into()]);
    });
    let (prefill, decode) = strict.pair();
    fast.fail_connect(Some(TransportError::Unusable("no such card".into())));
    let error = decode.load(&prefill.hold(&[1], 1), &[1]).unwrap_err().to_string();
    assert!(error.contains("no such card") && error.contains("allow_fallback"), "{error}");
    assert_eq!(slow.connects(), 0);

    fast.fail_start(Some(TransportError::Unusable("the library is missing".into())));
    assert!(strict.start(Role::Solo).unwrap_err().to_string().contains("the library is missing"));
    let lenient = strict.with(|config| config.allow_fallback = true).solo();
    assert_eq!(lenient.counter(telemetry::FALLBACKS, &[("transport", "fast")]), 1);
    assert!(!lenient.transports()[0].usable);
}

#[test]
fn a_transport_that_cannot_register_or_serve_is_passed_over_and_counted() {
    for fail in [Mock::fail_register, Mock::fail_serve] {
        let (rig, fast, _slow) = fast_then_slow();
        fail(&fast, Some(TransportError::unusable("no such card")));
        let (prefill, decode) = rig.pair();
        assert_eq!(decode.load(&prefill.hold(&[1], 1), &[1]).unwrap(), "slow");
        assert_eq!(decode.counter(telemetry::FALLBACKS, &[("transport", "fast")]), 1);
    }
}

#[test]
fn a_cut_link_fails_its_pull_and_the_next_request_reconnects() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = rig.pair();
    rig.mock.next_read(Script::new().wait(&gate));
    decode.start_pull(&prefill.hold(&[1], 1), &[1]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    rig.network.cut(prefill.address());

    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(released(&prefill), ReleaseCause::PeerLost);
    decode.load(&prefill.hold(&[1], 2), &[1]).unwrap();
    assert!(decode.holds(&[1], 2));
}

#[test]
fn a_frozen_link_ends_both_sides_work() {
    let rig = Rig::new().with(|config| config.peer_timeout = IMPATIENT);
    let (prefill, decode) = rig.pair();
    claim(&decode, &prefill.hold(&[1], 1));
    claimed(&decode).unwrap();
    rig.network.freeze(prefill.address());
    assert_eq!(claimed(&decode).unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(released(&prefill), ReleaseCause::PeerLost);
}

#[test]
fn silent_peers_with_ten_thousand_requests_do_not_hold_up_a_healthy_one() {
    let rig = Rig::new().with(|config| config.peer_timeout = PATIENCE * 2);
    let ((healthy, decode), silent) = (rig.pair(), [(); 3].map(|()| rig.solo()));
    decode.load(&silent[0].hold(&[1], 1), &[1]).unwrap();
    let tickets = silent.each_ref().map(|peer| peer.hold(&[1], 1));
    silent.iter().for_each(|peer| rig.network.freeze(peer.address()));
    tickets.iter().cycle().take(10_000).for_each(|ticket| drop(claim(&decode, ticket)));

    decode.load(&healthy.hold(&[1], 2), &[1]).unwrap();
    assert!(decode.status().unwrap().claim_count >= 10_000);
    silent.iter().for_each(|peer| rig.network.cut(peer.address()));
}

#[test]
fn another_dtype_fails_that_request_by_name_and_frees_its_hold() {
    let (rig, mut other) = (Rig::new(), Rig::new());
    (other.network, other.transports, other.dtype) =
        (rig.network.clone(), rig.transports.clone(), "fp8");
    let ((prefill, decode), stranger) = (rig.pair(), other.solo());
    let error = decode.load(&stranger.hold(&[1], 1), &[1]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    assert!(["dtype", "fp8", "bf16"].iter().all(|it| error.to_string().contains(it)), "{error}");
    assert_eq!(released(&stranger), ReleaseCause::GivenUp);
    decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
}

#[test]
fn a_rank_that_is_replaced_ends_the_old_holds_and_serves_new_ones() {
    let rig = Rig::new();
    let (mut prefill, decode) = (rig.instance(2), rig.solo());
    decode.load(&prefill.offer(&[1], 1), &[1]).unwrap();
    released(&prefill.scheduler);
    let before = prefill.offer(&[1], 2);
    prefill.ranks.pop();
    assert_ne!(released(&prefill.scheduler), ReleaseCause::Read);

    prefill.ranks.push(rig.rank(&prefill.scheduler, 1, 2));
    eventually("a new offer is served", || decode.load(&prefill.offer(&[2], 3), &[1]).is_ok());
    assert!(decode.holds(&[1], 3));
    assert!(decode.load(&before, &[1]).is_err());
}

#[test]
fn an_idle_producer_is_forgotten() {
    let rig = Rig::new().with(|config| config.idle_timeout = Duration::from_millis(50));
    let (prefill, decode) = rig.pair();
    for connects in 1..=2 {
        decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
        eventually("both ends let go", || {
            rig.mock.open_connections() + rig.mock.open_services() == 0
        });
        assert_eq!(rig.mock.connects(), connects);
    }
}

#[test]
fn shutting_down_ends_every_offer_claim_and_pull() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (other, engine) = rig.pair();
    rig.mock.next_read(Script::new().wait(&gate));
    let ticket = engine.hold(&[1], 1);
    engine.start_pull(&other.hold(&[1], 1), &[2]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    claimed(&engine).unwrap();
    engine.shutdown();

    let endings = std::iter::from_fn(|| engine.poll()).map(|event| match event {
        Event::Released { cause, .. } => cause.name(),
        Event::ClaimFailed { error, .. } | Event::Failed { error, .. } => error.kind().name(),
        other => panic!("{other:?}"),
    });
    assert_eq!(endings.collect::<Vec<_>>(), ["shutdown", "engine_stopped", "engine_stopped"]);
    assert_eq!(engine.give_up(&ticket).unwrap_err().kind(), ErrorKind::EngineStopped);
    assert_eq!(engine.status().unwrap_err().kind(), ErrorKind::EngineStopped);
    assert_eq!(engine.failure(), None);
    assert_drained(&other);
}

#[test]
fn a_hold_ends_although_the_link_broke_under_all_that_its_consumer_said() {
    let rig = Rig::new().with(|config| config.lease = PATIENCE * 2);
    for is_claimed in [true, false] {
        let (prefill, decode) = rig.pair();
        decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
        assert_eq!(released(&prefill), ReleaseCause::Read);

        let ticket = prefill.hold(&[2], 2);
        rig.network.freeze(prefill.address());
        match is_claimed {
            true => drop(claim(&decode, &ticket)),
            false => decode.give_up(&ticket).unwrap(),
        }
        // Its actor answers only after it has sent that.
        decode.status().unwrap();
        rig.network.cut(prefill.address());
        rig.network.thaw(prefill.address());
        assert_eq!(released(&prefill), ReleaseCause::GivenUp);
        assert_drained(&decode);
    }
}
