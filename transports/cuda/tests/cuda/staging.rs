//! Pulls between real engines whose caches are on GPUs.

use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::ReleaseCause;
use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Context, Endpoint, Transport, TransportError, TransportFactory, async_trait,
};
use kvferry_mock::{Gate, Mock, Script};

use crate::rig::*;
use crate::{PATIENCE, eventually};

/// Every pairing of places, between unlike layouts so that the device copies are strided.
fn check_every_direction<T: TransportFactory + 'static>(transport: impl Fn() -> T) {
    for (from, to) in
        [(Memory::Host, Memory::Gpu), (Memory::Gpu, Memory::Host), (Memory::Gpu, Memory::Gpu)]
    {
        let producer = Side::new(engine(config(), transport()), from, Order::TokenMajor);
        let consumer = Side::new(engine(config(), transport()), to, Order::HeadMajor);
        let ticket = producer.offer(&OFFERED, 1);
        let pageable = || [&producer, &consumer].map(|side| side.gpu.pageable_bytes_copied());
        let before = pageable();

        let name = consumer.pull(&ticket, &WANTED).unwrap();
        assert_eq!(name, transport().name());
        assert_eq!(pageable(), before, "the device copied to or from memory that is not pinned");
        assert!(holds(&consumer.cache, &WANTED, 1), "{from:?} to {to:?}");
        let others: Vec<_> = (0..POOL_BLOCKS).filter(|block| !WANTED.contains(block)).collect();
        assert!(holds_only(&consumer.cache, &others, 0), "{from:?} to {to:?}");
        assert_eq!(producer.released_within(PATIENCE), Some(ReleaseCause::Read));
        for side in [producer, consumer] {
            assert_eq!(side.gpu.calls("cuStreamSynchronize"), 0);
            assert_eq!(side.fallbacks(), 0);
        }
    }
}

#[test]
fn device_caches_cross_tcp() {
    check_every_direction(|| kvferry_tcp::Tcp);
}

#[test]
fn device_caches_cross_shm() {
    check_every_direction(|| kvferry_shm::Shm);
}

#[test]
fn device_caches_cross_a_one_sided_transport() {
    check_every_direction(Mock::new);
}

#[test]
fn device_caches_cross_a_transport_that_serves_under_the_grant() {
    check_every_direction(|| Mock::new().serving_under_grant());
}

#[test]
fn a_transport_that_reaches_the_device_is_not_staged() {
    let mock = Mock::new().reaching_devices();
    let (producer, consumer) = (Side::on_gpu(mock.clone()), Side::on_gpu(mock.clone()));
    consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap();
    assert!(holds(&consumer.cache, &WANTED, 1));
    assert_eq!(mock.reads().len(), 1);
    producer.assert_pins(0);
}

/// An RDMA transport on a machine with no GPUDirect.
struct RefusingDevices<T>(T);

impl TransportFactory for RefusingDevices<Mock> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        Ok(Arc::new(RefusingDevices(self.0.start(context)?)))
    }
}

#[async_trait]
impl Transport for RefusingDevices<Arc<dyn Transport>> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn describe(&self) -> String {
        self.0.describe()
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        match regions[0].device() {
            Some(_) => Err(TransportError::Unusable("no peer memory".into())),
            None => self.0.register(regions),
        }
    }

    async fn drain(&self) {
        self.0.drain().await;
    }
}

#[test]
fn staging_after_a_failed_device_registration_is_a_fallback_that_can_be_forbidden() {
    let mock = Mock::new().reaching_devices();
    let (staged, direct) =
        (Side::on_gpu(RefusingDevices(mock.clone())), Side::on_gpu(mock.clone()));
    direct.pull(&staged.offer(&OFFERED, 1), &WANTED).unwrap();
    assert!(holds(&direct.cache, &WANTED, 1));
    staged.pull(&direct.offer(&OFFERED, 2), &WANTED).unwrap();
    assert!(holds(&staged.cache, &WANTED, 2));
    assert_eq!((staged.fallbacks(), direct.fallbacks()), (1, 0));

    let mut strict = config();
    strict.allow_fallback = false;
    let error = engine(strict, RefusingDevices(mock)).register(staged.cache).unwrap_err();
    assert!(error.to_string().contains("no peer memory"), "{error}");
}

#[test]
fn pinned_memory_is_as_configured_and_goes_with_the_cache() {
    let side = Side::on_gpu(Mock::new());
    side.assert_pins(2 * 4 * SLOT_BYTES);
    side.engine.deregister().unwrap();
    side.assert_pins(0);
}

#[test]
fn a_chunk_takes_one_launch_at_each_end() {
    let (producer, consumer) = (Side::on_gpu(Mock::new()), Side::on_gpu(Mock::new()));
    let ticket = producer.offer(&OFFERED, 1);
    let launches = || [&producer, &consumer].map(|side| side.gpu.calls("cuLaunchKernel"));
    let before = launches();
    consumer.pull(&ticket, &WANTED).unwrap();
    assert_eq!(launches(), before.map(|launches| launches + 10));
}

#[test]
fn the_devices_copy_other_chunks_while_one_is_on_the_wire() {
    let (mock, gate) = (Mock::new(), Gate::new());
    let (producer, consumer) = (Side::on_gpu(mock.clone()), Side::on_gpu(mock.clone()));
    mock.next_read(Script::new().wait(&gate));
    let before = consumer.gpu.calls("cuLaunchKernel");
    consumer.engine.pull(consumer.prepare_pull(&producer.offer(&OFFERED, 1), &WANTED)).unwrap();
    eventually(|| consumer.gpu.calls("cuLaunchKernel") == before + 9);
    assert_eq!(consumer.pulled_within(A_WHILE), None);
    gate.open();
    consumer.pulled().unwrap();
    assert!(holds(&consumer.cache, &WANTED, 1));
}

/// LMCache#2942.
#[test]
fn requests_larger_than_the_pool_stream_through_it_in_both_directions_at_once() {
    for slots in [4, 1] {
        let mut config = config();
        config.staging.slots = slots;
        let side = || Side::new(engine(config.clone(), Mock::new()), Memory::Gpu, Order::HeadMajor);
        let (one, other) = (side(), side());
        let (sent, received) = ([0, 2, 4, 6, 8], [1, 3, 5, 7, 9]);
        let tickets = [other.offer(&sent, 0), one.offer(&sent, 1)];
        for (side, ticket) in [&one, &other].into_iter().zip(&tickets) {
            side.engine.pull(side.prepare_pull(ticket, &received)).unwrap();
        }
        for (seed, side) in (0..).zip([&one, &other]) {
            side.pulled().unwrap();
            assert!(holds(&side.cache, &received, seed));
        }
    }
}

#[test]
fn a_slot_that_was_taken_from_a_stalled_reader_never_passes_as_its_bytes() {
    for mock in [Mock::new(), Mock::new().serving_under_grant()] {
        let mut impatient = config();
        (impatient.staging.slots, impatient.staging.reclaim_after) = (1, Duration::from_millis(20));
        let producer = Side::new(engine(impatient, mock.clone()), Memory::Gpu, Order::HeadMajor);
        let (stalled, healthy) = (Side::on_gpu(mock.clone()), Side::on_gpu(mock.clone()));
        let gate = Gate::new();
        mock.next_read(Script::new().wait(&gate));
        stalled.engine.pull(stalled.prepare_pull(&producer.offer(&[1], 1), &[5])).unwrap();
        assert!(gate.wait_for_arrivals(1, PATIENCE));

        healthy.pull(&producer.offer(&[2], 2), &[5]).unwrap();
        assert!(holds(&healthy.cache, &[5], 2));
        gate.open();
        stalled.pulled().unwrap();
        assert!(holds(&stalled.cache, &[5], 1));
    }
}

#[test]
fn slots_come_back_from_a_pull_that_is_cancelled_or_whose_engine_goes() {
    let mock = Mock::new();
    let (producer, consumer) = (Side::on_gpu(mock.clone()), Side::on_gpu(mock.clone()));
    // Each round leaves two of the four slots on the wire, and none would ever be reclaimed.
    for round in 0..6 {
        let gate = Gate::new();
        mock.every_read(Script::new().wait(&gate));
        let doomed = (round % 2 == 1).then(|| Side::on_gpu(mock.clone()));
        let side = doomed.as_ref().unwrap_or(&consumer);
        let ticket = producer.engine.offer(offer(&[round, 20, 21])).unwrap();
        let pull = side.engine.pull(side.prepare_pull(&ticket, &WANTED[..3])).unwrap();
        assert!(gate.wait_for_arrivals(2, PATIENCE));
        if doomed.is_none() {
            consumer.engine.cancel(pull);
            consumer.pulled().unwrap_err();
        }
    }
    mock.every_read(Script::new());
    consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap();
    assert!(holds(&consumer.cache, &WANTED, 1));
}

#[test]
fn stuck_connections_that_hold_every_slot_and_wait_for_more_are_seen_to_stall() {
    let (mock, gate) = (Mock::new(), Gate::new());
    let producers = [(); 4].map(|()| Side::on_gpu(mock.clone()));
    let mut impatient = config();
    impatient.stall_timeout = Duration::from_secs(1);
    let consumer = Side::new(engine(impatient, mock.clone()), Memory::Gpu, Order::HeadMajor);
    mock.every_read(Script::new().wait(&gate));
    for round in 0..2 {
        for (block, producer) in (4 * round..).zip(&producers) {
            let ticket = producer.engine.offer(offer(&[block])).unwrap();
            consumer.engine.pull(consumer.prepare_pull(&ticket, &[block])).unwrap();
        }
        assert!(gate.wait_for_arrivals(4, PATIENCE));
    }
    for _ in 0..8 {
        consumer.pulled().unwrap_err();
    }
}

#[test]
fn a_write_that_cannot_be_stopped_lands_in_an_abandoned_slot() {
    let (mock, gate) = (Mock::new(), Gate::new());
    let (producer, consumer) = (Side::on_gpu(mock.clone()), Side::on_gpu(mock.clone()));
    mock.next_read(Script::new().wait(&gate).ignoring_cancel());
    let pull = consumer.prepare_pull(&producer.offer(&[1], 1), &[5]);
    let pull = consumer.engine.pull(pull).unwrap();
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    consumer.engine.cancel(pull);
    consumer.pulled().unwrap_err();

    // The next chunk has landed in its own slot, and waits, when the stray write arrives.
    let (other, next) = (Side::on_gpu(mock.clone()), Gate::new());
    mock.next_read(Script::new().copy(SLOT_BYTES).wait(&next));
    consumer.engine.pull(consumer.prepare_pull(&other.offer(&[2], 2), &[6])).unwrap();
    assert!(next.wait_for_arrivals(1, PATIENCE));
    gate.open();
    eventually(|| mock.reads()[0].outcome.is_some());
    next.open();
    consumer.pulled().unwrap();
    assert!(holds(&consumer.cache, &[6], 2) && holds_only(&consumer.cache, &[5], 0));
}

#[test]
fn a_device_that_fails_at_either_end_fails_the_pull_by_name() {
    const ILLEGAL_ADDRESS: u32 = 700;
    for failing in 0..2 {
        let sides = [Side::on_gpu(Mock::new()), Side::on_gpu(Mock::new())];
        let ticket = sides[0].offer(&OFFERED, 1);
        sides[failing].gpu.fail("cuLaunchKernel", 3, ILLEGAL_ADDRESS);
        let error = sides[1].pull(&ticket, &WANTED).unwrap_err();
        assert!(error.to_string().contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
    }
}
