//! Work on a producer's layouts that takes long, or panics.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use kvferry_engine::{Engine, ErrorKind, ReleaseCause, telemetry};

use crate::rig::*;

/// The jobs of a first pull, in order.
const CHECKING: usize = 0;
const PLANNING: usize = 1;

/// A job that stands still until this is dropped.
struct SlowJob {
    _finish: mpsc::Sender<()>,
    entered: mpsc::Receiver<String>,
}

impl SlowJob {
    fn script(engine: &Engine, job: usize) -> Self {
        let ((enter, entered), (_finish, finished)) = (mpsc::channel(), mpsc::channel());
        let (jobs, finished) = (AtomicUsize::new(0), Mutex::new(finished));
        engine.script_planning(move || {
            if jobs.fetch_add(1, Ordering::SeqCst) == job {
                enter.send(std::thread::current().name().unwrap().into()).unwrap();
                let _ = finished.lock().unwrap().recv();
            }
        });
        Self { _finish, entered }
    }

    fn await_start(&self) {
        assert_eq!(self.entered.recv_timeout(PATIENCE).unwrap(), "kvf-plans");
    }
}

#[test]
fn an_engine_serves_and_plans_for_others_while_one_plan_is_being_built() {
    for job in [CHECKING, PLANNING] {
        let rig = Rig::new().with(|config| config.peer_timeout = PATIENCE);
        let ((prefill, decode), other) = (rig.pair(), rig.solo());
        let slow = SlowJob::script(&decode, job);
        decode.start_pull(&prefill.hold(&[1], 1), &[1]);
        slow.await_start();

        other.load(&decode.hold(&[2], 2), &[2]).unwrap();
        assert_eq!(released(&decode), ReleaseCause::Read);
        decode.load(&other.hold(&[3], 3), &[3]).unwrap();
        assert!(other.holds(&[2], 2) && decode.holds(&[3], 3));
        assert_eq!(decode.status().unwrap().pulls[0].stage, "connecting");

        drop(slow);
        outcome(&decode).unwrap();
        assert!(decode.holds(&[1], 1));
    }
}

#[test]
fn deregistering_does_not_wait_for_a_plan() {
    let (prefill, decode) = Rig::new().with(|config| config.peer_timeout = PATIENCE).pair();
    let slow = SlowJob::script(&decode, PLANNING);
    decode.start_pull(&prefill.hold(&[1], 1), &[1]);
    slow.await_start();
    decode.deregister().unwrap();
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Cancelled);

    decode.register(decode.cache.clone()).unwrap();
    decode.load(&prefill.hold(&[2], 2), &[2]).unwrap();
    assert!(decode.holds(&[2], 2));
}

#[test]
fn a_plan_that_outlasts_peer_timeout_fails_its_pull_and_the_next_pull_plans_again() {
    let (prefill, decode) = Rig::new().with(|it| it.peer_timeout = Duration::from_secs(2)).pair();
    let _slow = SlowJob::script(&decode, PLANNING);
    let error = decode.load(&prefill.hold(&[1], 1), &[1]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert!(error.to_string().contains("2s (`peer_timeout`)"), "{error}");
    decode.load(&prefill.hold(&[2], 2), &[2]).unwrap();
}

#[test]
fn a_plan_that_panics_fails_only_its_own_pull_and_gives_its_thread_back() {
    // More than there are threads.
    const PANICS: u64 = 5;
    let rig = Rig::new();
    let decode = rig.solo();
    decode.script_planning(|| std::panic::resume_unwind(Box::new("a scripted panic")));
    for _ in 0..PANICS {
        let error = decode.load(&rig.solo().hold(&[1], 1), &[1]).unwrap_err();
        assert!(error.to_string().contains("panicked"), "{error}");
    }
    decode.script_planning(|| {});
    decode.load(&rig.solo().hold(&[2], 2), &[2]).unwrap();
    eventually("each panic is counted", || {
        decode.counter(telemetry::RESTARTS, &[("actor", "plans")]) == PANICS
    });
}
