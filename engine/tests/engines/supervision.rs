//! Each actor is made to panic at every input, while the others run undisturbed.

use std::iter::repeat_n;
use std::time::Duration;

use kvferry_engine::testing::{Actor, Moment};
use kvferry_engine::{Engine, ErrorKind, Event, ReleaseCause, telemetry};
use kvferry_mock::{Gate, Script};

use crate::rig::*;

/// Every input panics once, before or after it is handled, and is then delivered again.
fn plague(engine: &Engine, actor: Actor, moment: Moment) {
    engine.script_panics(actor, repeat_n([moment, Moment::Never], 10_000).flatten());
}

fn survives_panics_in(actor: Actor) {
    for moment in [Moment::Before, Moment::After] {
        let rig = Rig::new().with(|config| config.limits.restarts = usize::MAX);
        let (prefill, decode) = (rig.instance(2), rig.solo());
        let engines = [&prefill.scheduler, &prefill.ranks[0], &prefill.ranks[1], &decode];
        engines.iter().for_each(|engine| plague(engine, actor, moment));
        decode.deregister().unwrap();
        decode.register(decode.cache.clone()).unwrap();

        decode.load(&prefill.offer(&[1, 2], 9), &[3, 4]).unwrap();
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
