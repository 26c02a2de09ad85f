//! Pulls against the host's streams, and against the ends of holds and pulls.

use std::time::Duration;

use kvferry_engine::{ErrorKind, ReleaseCause};
use kvferry_mock::Mock;

use crate::rig::*;
use crate::{PATIENCE, eventually};

const KERNEL_TIME: Duration = Duration::from_millis(50);

/// Queues slow kernels on the host's stream that fill the whole cache.
fn launch_fill(side: &Side, value: u8) {
    for region in side.cache.regions() {
        side.gpu.launch_fill(KERNEL_TIME, region.address(), REGION_BYTES, value);
    }
}

/// A pair that has shaken hands, so that a pull which did not wait would beat a kernel.
fn warm_pair(mock: &Mock) -> (Side, Side) {
    let (producer, consumer) = (Side::on_gpu(mock.clone()), Side::on_gpu(mock.clone()));
    consumer.pull(&producer.offer(&[9], 9), &[9]).unwrap();
    assert_eq!(producer.released_within(PATIENCE), Some(ReleaseCause::Read));
    (producer, consumer)
}

/// LMCache#5048.
#[test]
fn a_read_waits_for_the_kernel_that_produces_its_bytes() {
    for mock in [Mock::new(), Mock::new().reaching_devices()] {
        let (producer, consumer) = warm_pair(&mock);
        launch_fill(&producer, 0xAA);
        // SAFETY: 0 is the default stream.
        let computed = unsafe { producer.device.record_event(0) }.unwrap();
        let ticket = producer.engine.offer(offer(&OFFERED).after(computed)).unwrap();
        consumer.pull(&ticket, &WANTED).unwrap();
        assert!(holds_only(&consumer.cache, &WANTED, 0xAA));
    }
}

/// vllm#45357.
#[test]
fn a_write_waits_for_the_kernel_that_zeroes_its_blocks() {
    for mock in [Mock::new(), Mock::new().reaching_devices()] {
        let (producer, consumer) = warm_pair(&mock);
        let pull = consumer.prepare_pull(&producer.offer(&OFFERED, 1), &WANTED);
        launch_fill(&consumer, 0);
        // SAFETY: 0 is the default stream.
        let zeroed = unsafe { consumer.device.record_event(0) }.unwrap();
        consumer.engine.pull(pull.after(zeroed.clone())).unwrap();
        consumer.pulled().unwrap();
        zeroed.wait().unwrap();
        assert!(holds(&consumer.cache, &WANTED, 1));
    }
}

#[test]
fn a_pull_ends_only_when_the_device_has_stopped_writing_even_if_cancelled() {
    for cancel in [false, true] {
        let (producer, consumer) = warm_pair(&Mock::new());
        let calls = consumer.gpu.calls("cuMemcpy");
        consumer.gpu.pause(true);
        let pull = consumer.prepare_pull(&producer.offer(&[1], 1), &[5]);
        let pull = consumer.engine.pull(pull).unwrap();
        eventually(|| consumer.gpu.calls("cuMemcpy") > calls);
        if cancel {
            consumer.engine.cancel(pull);
        }
        let early = consumer.pulled_within(A_WHILE);
        consumer.gpu.pause(false);
        assert_eq!(early, None);
        let failure = consumer.pulled().err().map(|error| error.kind());
        assert_eq!(failure, cancel.then_some(ErrorKind::Cancelled));
    }
}

#[test]
fn a_hold_ends_only_when_the_device_has_stopped_reading() {
    let (producer, consumer) = warm_pair(&Mock::new());
    let ticket = producer.offer(&OFFERED, 1);
    let calls = producer.gpu.calls("cuMemcpy");
    producer.gpu.pause(true);
    consumer.engine.pull(consumer.prepare_pull(&ticket, &WANTED)).unwrap();
    eventually(|| producer.gpu.calls("cuMemcpy") > calls);
    producer.engine.withdraw(&ticket);
    let early = producer.released_within(A_WHILE);
    producer.gpu.pause(false);
    assert_eq!(early, None);
    assert_eq!(producer.released_within(PATIENCE), Some(ReleaseCause::Withdrawn));
    assert_eq!(consumer.pulled().unwrap_err().kind(), ErrorKind::Withdrawn);
}
