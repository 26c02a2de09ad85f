//! Each actor is made to panic at every input, while the others run undisturbed.

use std::iter::repeat_n;
use std::time::Duration;

use kvferry_engine::testing::{Actor, Moment};
use kvferry_engine::{Engine, ErrorKind, Event, ReleaseCause, Role, telemetry};
use kvferry_mock::{Gate, Script};

use crate::rig::*;

/// Every input panics once, before or after it is handled; or before and after each of its effects.
fn plague(engine: &Engine, actor: Actor, moment: Moment) {
    let respite = if moment == Moment::AtEffect { moment } else { Moment::Never };
    engine.script_panics(actor, repeat_n([moment, respite], 10_000).flatten());
}

fn survives_panics_in(actor: Actor) {
    for moment in [Moment::Before, Moment::After, Moment::AtEffect] {
        let rig = Rig::new().with(|config| config.limits.restarts = usize::MAX);
        let (prefill, decode) = (rig.instance(2), rig.solo());
        let engines = [&prefill.scheduler, &prefill.ranks[0], &prefill.ranks[1], &decode];
        engines.iter().for_each(|engine| plague(engine, actor, moment));
        decode.deregister().unwrap();
        decode.register(decode.cache.clone()).unwrap();

        decode.start_pull(&prefill.offer(&[1, 2], 9), &[3, 4]);
        assert!(matches!(decode.wait(PATIENCE), Some(Event::Claimed { .. })));
        assert!(matches!(decode.wait(PATIENCE), Some(Event::Pulled { .. })));
        assert_eq!(rig.mock.reads().len(), 2, "one read from each rank");
        assert!(decode.holds(&[3, 4], 9));
        assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
        prefill.scheduler.offer(offer_of(&[5], 1).lease(Duration::from_millis(50))).unwrap();
        assert_eq!(released(&prefill.scheduler), ReleaseCause::Expired);

        engines.into_iter().for_each(assert_drained);
        assert_eq!((prefill.scheduler.poll(), decode.poll()), (None, None));
        let restarts =
            |engine: &&Engine| engine.counter(telemetry::RESTARTS, &[("actor", actor.name())]);
        assert!(engines.iter().map(restarts).sum::<u64>() >= 2);
    }
}

#[test]
fn the_region_registry_restarts_and_loses_nothing() {
    survives_panics_in(Actor::RegionRegistry);
}

#[test]
fn a_plan_cache_restarts_and_loses_nothing() {
    survives_panics_in(Actor::PlanCache);
}

#[test]
fn the_notification_ledger_restarts_and_loses_nothing() {
    survives_panics_in(Actor::NotificationLedger);
}

#[test]
fn the_expiry_reaper_restarts_and_loses_nothing() {
    survives_panics_in(Actor::ExpiryReaper);
}

#[test]
fn a_transport_thread_restarts_and_the_next_pull_works() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    rig.mock.next_read(Script::new().copy(10).panic());
    assert_eq!(decode.load(&prefill.hold(&[1], 1), &[1]).unwrap_err().kind(), ErrorKind::Transport);
    eventually("it is counted", || decode.counter(telemetry::RESTARTS, &[("actor", "mock")]) == 1);
    decode.load(&prefill.hold(&[1], 2), &[1]).unwrap();
}

#[test]
fn endless_panics_fail_the_engine_and_still_end_everything() {
    for actor in [Actor::NotificationLedger, Actor::PlanCache, Actor::ExpiryReaper] {
        let rig = Rig::new().with(|config| config.peer_timeout = Duration::from_secs(2));
        let ((other, engine), gate) = (rig.pair(), Gate::new());
        rig.mock.next_read(Script::new().wait(&gate));
        let ticket = other.hold(&[1], 1);
        engine.start_pull(&ticket, &[2]);
        engine.hold(&[1], 1);
        assert!(gate.wait_for_arrivals(1, PATIENCE));
        engine.script_panics(actor, repeat_n(Moment::Before, 10_000));
        let _ = engine
            .give_up(&ticket)
            .and(engine.offer(offer_of(&[3], 3)).map(|it| engine.withdraw(&it)));

        let events: Vec<_> = std::iter::from_fn(|| engine.wait(PATIENCE)).collect();
        let count =
            |kind: fn(&Event) -> bool| events.iter().filter(|event| kind(event)).count() as u64;
        assert_eq!(count(|event| matches!(event, Event::EngineFailed { .. })), 1, "{events:?}");
        assert_eq!(count(|event| matches!(event, Event::Failed { .. })), 1, "{events:?}");
        let offers = engine.counter(telemetry::OFFERS, &[]);
        assert_eq!(count(|event| matches!(event, Event::Released { .. })), offers, "{events:?}");
        assert!(engine.failure().unwrap().to_string().contains(actor.name()));
        assert_eq!(engine.offer(offer_of(&[4], 4)).unwrap_err().kind(), ErrorKind::EngineStopped);
    }
}

#[test]
fn a_grant_closes_although_its_actor_panics_at_every_effect() {
    let (rig, gate) = (Rig::new().with(|config| config.limits.restarts = usize::MAX), Gate::new());
    let (prefill, decode) = rig.pair();
    plague(&prefill, Actor::NotificationLedger, Moment::AtEffect);
    rig.mock.next_read(Script::new().wait(&gate));
    let ticket = prefill.hold(&[1], 1);
    decode.start_pull(&ticket, &[2]);
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    prefill.withdraw(&ticket);
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    gate.open();
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
    assert_eq!(prefill.poll(), None);
}

#[test]
fn a_panic_inside_a_session_fails_that_producers_work_and_no_other() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let ((unlucky, decode), other) = (rig.pair(), rig.solo());
    rig.mock.every_read(Script::new().wait(&gate));
    let doomed = decode.start_pull(&unlucky.hold(&[1], 1), &[1]);
    decode.start_pull(&other.hold(&[1], 2), &[2]);
    assert!(gate.wait_for_arrivals(2, PATIENCE));
    decode.script_panics(Actor::PlanCache, [Moment::InMachine]);
    decode.cancel(doomed);
    assert!(outcome(&decode).unwrap_err().to_string().contains("after a panic"));
    assert_eq!(released(&unlucky), ReleaseCause::PeerLost);

    gate.open();
    outcome(&decode).unwrap();
    decode.load(&unlucky.hold(&[1], 3), &[1]).unwrap();
    assert!(decode.holds(&[1], 3) && decode.holds(&[2], 2));
    assert_drained(&decode);
}

#[test]
fn a_panic_inside_a_ledger_or_a_roster_fails_the_engine_and_ends_every_hold() {
    let rig = Rig::new().with(|config| config.peer_timeout = Duration::from_millis(500));
    for engine in [rig.solo().engine, rig.start(Role::Scheduler { ranks: 1 }).unwrap()] {
        engine.script_panics(Actor::NotificationLedger, [Moment::InMachine]);
        engine.offer(offer_of(&[1], 1)).unwrap();
        let events: Vec<_> = std::iter::from_fn(|| engine.wait(PATIENCE)).collect();
        let [Event::EngineFailed { error, .. }, Event::Released { cause, .. }] = &events[..] else {
            panic!("{events:?}");
        };
        assert!(error.to_string().contains("notification_ledger"), "{error}");
        assert_eq!(*cause, ReleaseCause::Shutdown);
    }
}
