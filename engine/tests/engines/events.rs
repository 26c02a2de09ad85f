//! Device events: who asks them, and how long they may take.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvferry_engine::memory::{DeviceEvent, MemoryError};
use kvferry_engine::{ErrorKind, ReleaseCause, telemetry};

use crate::rig::*;

/// An event that the test completes.
#[derive(Debug, Default)]
pub struct Kernel {
    complete: AtomicBool,
    queries: AtomicUsize,
    askers: Mutex<BTreeSet<String>>,
    /// A query waits for this, as for a driver that is busy.
    driver: Mutex<()>,
}

impl Kernel {
    pub fn finish(&self) {
        self.complete.store(true, Ordering::SeqCst);
    }

    fn queries(&self) -> usize {
        self.queries.load(Ordering::SeqCst)
    }
}

impl DeviceEvent for Kernel {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        self.askers.lock().unwrap().insert(std::thread::current().name().unwrap().into());
        let complete = self.complete.load(Ordering::SeqCst);
        self.queries.fetch_add(1, Ordering::SeqCst);
        drop(self.driver.lock());
        Ok(complete)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        unreachable!("a wait could not be given up")
    }
}

fn kernel() -> Arc<Kernel> {
    Arc::default()
}

#[test]
fn even_a_complete_event_is_asked_only_by_the_events_thread() {
    let ((prefill, decode), done) = (Rig::new().pair(), kernel());
    done.finish();
    let ticket = prefill.offer(offer_of(&[1], 7).after(done.clone())).unwrap();
    decode.pull(pull_of(&claim(&decode, &ticket), &[2]).after(done.clone())).unwrap();
    outcome(&decode).unwrap();
    assert_eq!(*done.askers.lock().unwrap(), ["kvf-events".to_owned()].into());
}

#[test]
fn a_query_that_hangs_holds_up_no_other_work_and_answers_all_who_share_its_event() {
    let ((prefill, decode), step) = (Rig::new().pair(), kernel());
    step.finish();
    let busy = step.driver.lock().unwrap();
    let offer = |fill| prefill.offer(offer_of(&[1], fill).after(step.clone())).unwrap();
    let tickets: Vec<_> = (0..20).map(offer).collect();
    eventually("the event is asked", || step.queries() > 0);
    decode.load(&prefill.hold(&[2], 99), &[2]).unwrap();

    drop(busy);
    tickets.iter().for_each(|ticket| drop(decode.load(ticket, &[1]).unwrap()));
    assert_eq!(step.queries(), 1);
}

#[test]
fn an_event_that_nobody_waits_for_any_more_is_let_go() {
    let ((prefill, decode), step) = (Rig::new().pair(), kernel());
    let ticket = prefill.offer(offer_of(&[1], 7).after(step.clone())).unwrap();
    eventually("the offer's event is asked", || step.queries() > 0);
    prefill.withdraw(&ticket);
    eventually("the offer's event is dropped", || Arc::strong_count(&step) == 1);

    let (claim, step) = (claim(&decode, &prefill.hold(&[1], 8)), kernel());
    let pull = decode.pull(pull_of(&claim, &[2]).after(step.clone())).unwrap();
    eventually("the pull's event is asked", || step.queries() > 0);
    decode.cancel(pull);
    eventually("the pull's event is dropped", || Arc::strong_count(&step) == 1);
}

#[test]
fn an_event_that_never_completes_fails_its_work_after_device_timeout() {
    let rig = Rig::new().with(|config| config.device_timeout = Duration::from_millis(50));
    let (prefill, decode) = rig.pair();
    prefill.offer(offer_of(&[1], 7).after(kernel())).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Refused);

    decode.pull(pull_of(&claim(&decode, &prefill.hold(&[1], 8)), &[2]).after(kernel())).unwrap();
    let error = outcome(&decode).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("50ms (`device_timeout`)"), "{error}");
    assert!(rig.mock.reads().is_empty());
}

#[test]
fn an_event_that_panics_fails_only_its_own_work() {
    #[derive(Debug)]
    struct Broken;

    impl DeviceEvent for Broken {
        fn is_complete(&self) -> Result<bool, MemoryError> {
            std::panic::resume_unwind(Box::new("a scripted panic"))
        }

        fn wait(&self) -> Result<(), MemoryError> {
            unreachable!("a wait could not be given up")
        }
    }

    let ((prefill, decode), step) = (Rig::new().pair(), kernel());
    let ticket = prefill.offer(offer_of(&[1], 7).after(step.clone())).unwrap();
    prefill.offer(offer_of(&[2], 8).after(Arc::new(Broken))).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Refused);
    step.finish();
    decode.load(&ticket, &[1]).unwrap();
    assert_eq!(prefill.counter(telemetry::RESTARTS, &[("actor", "events")]), 1);
}

/// Every limit that a step must not run into is at most this.
const SHORT: Duration = Duration::from_secs(2);

fn impatient() -> Rig {
    Rig::new().with(|it| (it.lease, it.peer_timeout, it.stall_timeout) = (SHORT, SHORT, SHORT))
}

fn long_step(step: &Kernel) {
    std::thread::sleep(3 * SHORT);
    step.finish();
}

#[test]
fn a_long_step_loses_no_offer_whether_it_is_pulled_meanwhile_or_afterwards() {
    let (rig, step) = (impatient(), kernel());
    let ((prefill, cold), warm) = (rig.pair(), rig.solo());
    warm.load(&prefill.hold(&[0], 0), &[0]).unwrap();
    prefill.offers_wait_for(step.clone());
    cold.start_pull(&prefill.hold(&[1], 1), &[5]);
    warm.start_pull(&prefill.hold(&[2], 2), &[5]);
    let unclaimed = prefill.hold(&[3], 3);
    long_step(&step);

    outcome(&cold).and(outcome(&warm)).and(warm.load(&unclaimed, &[6])).unwrap();
    assert!(cold.holds(&[5], 1) && warm.holds(&[5], 2) && warm.holds(&[6], 3));
    assert!((0..4).all(|_| released(&prefill) == ReleaseCause::Read));
}

#[test]
fn a_long_step_on_one_rank_of_each_instance_loses_nothing() {
    let (rig, steps) = (impatient(), [kernel(), kernel()]);
    let (prefill, decode) = (rig.instance(4), rig.instance(2));
    prefill.ranks[1].offers_wait_for(steps[0].clone());
    let claim = claim(&decode.scheduler, &prefill.offer(&[1, 2], 7));
    decode.ranks[0].pull(pull_of(&claim, &[3, 4])).unwrap();
    decode.ranks[1].pull(pull_of(&claim, &[3, 4]).after(steps[1].clone())).unwrap();
    long_step(&steps[0]);
    outcome(&decode.ranks[0]).unwrap();
    steps[1].finish();

    outcome(&decode.ranks[1]).unwrap();
    assert!(decode.ranks.iter().all(|rank| rank.holds(&[3, 4], 7)));
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
}

#[test]
fn a_pull_keeps_its_grant_through_a_long_step_of_its_own() {
    let ((prefill, decode), step) = (impatient().pair(), kernel());
    let claim = claim(&decode, &prefill.hold(&[1], 7));
    decode.pull(pull_of(&claim, &[2]).after(step.clone())).unwrap();
    long_step(&step);

    outcome(&decode).unwrap();
    assert!(decode.holds(&[2], 7));
    assert_eq!(decode.counter(telemetry::TRANSPORT_FAILURES, &[]), 0);
    assert_eq!(released(&prefill), ReleaseCause::Read);
}
