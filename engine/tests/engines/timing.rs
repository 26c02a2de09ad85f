//! Where a pull's time is said to have gone, when the test holds it up at one stage.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::telemetry::{PULL_MOVING_SECONDS, PULL_WAITING_SECONDS, SLOW_PULLS};
use kvferry_mock::{Gate, Script};

use crate::events::Kernel;
use crate::rig::*;

/// A pair that has made just the pulls that show what is usual.
struct Acquainted {
    rig: Rig,
    prefill: Node,
    decode: Node,
    /// Far longer than is usual, however loaded this machine is.
    delay: Duration,
}

impl Acquainted {
    fn new() -> Self {
        let rig = Rig::new().with(|it| (it.peer_timeout, it.stall_timeout) = (PATIENCE, PATIENCE));
        let ((prefill, decode), start) = (rig.pair(), Instant::now());
        (0..9).for_each(|fill| drop(decode.load(&prefill.hold(&[1], fill), &[2]).unwrap()));
        Self { rig, prefill, decode, delay: Duration::from_secs(1) + 2 * start.elapsed() }
    }

    fn start_pull(&self) {
        self.decode.start_pull(&self.prefill.hold(&[1], 99), &[2]);
    }

    fn start_pull_up_to_its_read(&self) -> Gate {
        let gate = Gate::new();
        self.rig.mock.next_read(Script::new().wait(&gate));
        self.start_pull();
        assert!(gate.wait_for_arrivals(1, PATIENCE));
        gate
    }

    fn while_prefill_is_frozen(&self, act: impl FnOnce()) {
        self.rig.network.freeze(self.prefill.address());
        act();
        std::thread::sleep(self.delay);
        self.rig.network.thaw(self.prefill.address());
    }

    /// The delay must be in `histogram`, and not in its counterpart.
    #[track_caller]
    fn assert_late(&self, stage: Option<&str>, histogram: &str) {
        outcome(&self.decode).unwrap();
        let counters = self.decode.counters().into_iter().filter(|it| it.name == SLOW_PULLS);
        let slow = Vec::from_iter(counters.map(|it| (it.labels[0].1.clone(), it.value)));
        assert_eq!(slow, Vec::from_iter(stage.map(|stage| (stage.to_owned(), 1))));
        for name in [PULL_MOVING_SECONDS, PULL_WAITING_SECONDS] {
            let buckets = self.decode.buckets().into_iter().filter(|it| it.name == name);
            let (count, sum) = buckets.fold((0, 0), |all, it| (all.0 + it.count, all.1 + it.sum));
            let has_delay = Duration::from_nanos(sum) > self.delay * 3 / 4;
            assert_eq!((count, has_delay), (10, name == histogram), "{name}");
        }
    }
}

#[test]
fn a_late_grant_is_asking() {
    let pair = Acquainted::new();
    pair.while_prefill_is_frozen(|| pair.start_pull());
    pair.assert_late(Some("asking"), PULL_WAITING_SECONDS);
}

#[test]
fn a_late_handshake_is_connecting() {
    let pair = Acquainted::new();
    pair.decode.deregister().unwrap();
    pair.decode.register(pair.decode.cache.clone()).unwrap();
    pair.while_prefill_is_frozen(|| pair.start_pull());
    pair.assert_late(Some("connecting"), PULL_WAITING_SECONDS);
}

#[test]
fn late_bytes_are_reading() {
    let pair = Acquainted::new();
    let gate = pair.start_pull_up_to_its_read();
    std::thread::sleep(pair.delay);
    gate.open();
    pair.assert_late(Some("reading"), PULL_MOVING_SECONDS);
}

#[test]
fn a_late_word_that_the_grant_lasted_is_confirming() {
    let pair = Acquainted::new();
    let gate = pair.start_pull_up_to_its_read();
    pair.while_prefill_is_frozen(|| gate.open());
    pair.assert_late(Some("confirming"), PULL_WAITING_SECONDS);
}

#[test]
fn the_wait_for_the_device_is_neither_moving_nor_slow() {
    let (pair, step) = (Acquainted::new(), Arc::<Kernel>::default());
    let claim = claim(&pair.decode, &pair.prefill.hold(&[1], 99));
    pair.decode.pull(pull_of(&claim, &[2]).after(step.clone())).unwrap();
    std::thread::sleep(pair.delay);
    step.finish();
    pair.assert_late(None, PULL_WAITING_SECONDS);
}
