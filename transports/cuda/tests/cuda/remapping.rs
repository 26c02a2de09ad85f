//! Caches whose pages change under their addresses.

use kvferry_cuda_standin::install;
use kvferry_engine::ReleaseCause;
use kvferry_engine::layout::BlockId;
use kvferry_engine::transport::TransportFactory;
use kvferry_mock::Mock;

use crate::rig::*;
use crate::{PATIENCE, new_gpu};

/// What vLLM's sleep mode does: the addresses stay, and the pages are new.
fn sleep_and_wake(side: &Side) {
    side.engine.deregister().unwrap();
    for region in side.cache.regions() {
        install().unmap(region.address(), REGION_BYTES);
        install().map(region.address(), REGION_BYTES);
    }
    side.engine.register(side.cache.clone()).unwrap();
}

fn check_remap_between_pulls<T: TransportFactory + 'static>(transport: impl Fn() -> T) {
    let (producer, consumer) = (Side::on_gpu(transport()), Side::on_gpu(transport()));
    consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap();
    assert_eq!(producer.released_within(PATIENCE), Some(ReleaseCause::Read));

    let from_before = producer.offer(&OFFERED, 2);
    sleep_and_wake(&producer);
    assert_eq!(producer.released_within(PATIENCE), Some(ReleaseCause::Deregistered));
    consumer.pull(&from_before, &WANTED).unwrap_err();
    consumer.pull(&producer.offer(&OFFERED, 3), &WANTED).unwrap();
    assert!(holds(&consumer.cache, &WANTED, 3));

    sleep_and_wake(&consumer);
    consumer.pull(&producer.offer(&OFFERED, 4), &WANTED).unwrap();
    assert!(holds(&consumer.cache, &WANTED, 4));
}

/// vllm#41237.
#[test]
fn a_remap_between_two_pulls_ends_old_holds_and_leaves_new_ones_right() {
    check_remap_between_pulls(|| kvferry_tcp::Tcp);
    check_remap_between_pulls(|| kvferry_shm::Shm);
    check_remap_between_pulls(|| Mock::new().reaching_devices().pinning_memory());
}

const VIRTUAL_BLOCKS: u32 = 187_000;

/// A side whose cache has pages behind `in_use` only. Touching another would kill its context.
fn elastic(transport: impl TransportFactory + 'static, in_use: &[BlockId]) -> Side {
    let (gpu, device) = new_gpu();
    let bytes = u64::from(VIRTUAL_BLOCKS) * BLOCK_BYTES;
    let cache = cache(layout(Order::TokenMajor, VIRTUAL_BLOCKS), || {
        let address = gpu.reserve(bytes);
        for block in in_use {
            install().map(address + u64::from(*block) * BLOCK_BYTES, BLOCK_BYTES);
        }
        // SAFETY: the reservation is never freed, and requests name mapped blocks only.
        unsafe { device.borrow(address, bytes, ()) }.elastic()
    });
    let engine = engine(config(), transport);
    engine.register(cache.clone()).unwrap();
    Side { engine, cache, gpu, device }
}

fn check_elastic<T: TransportFactory + 'static>(transport: impl Fn() -> T) -> Side {
    let (offered, wanted) = (OFFERED.map(|n| n * 6000), WANTED.map(|n| VIRTUAL_BLOCKS - 1 - 2 * n));
    let (producer, consumer) = (elastic(transport(), &offered), elastic(transport(), &wanted));
    consumer.pull(&producer.offer(&offered, 1), &wanted).unwrap();
    assert!(holds(&consumer.cache, &wanted, 1));
    producer
}

/// kvcached.
#[test]
fn the_unmapped_pages_of_an_elastic_cache_are_never_touched() {
    check_elastic(|| kvferry_tcp::Tcp);
    check_elastic(|| kvferry_shm::Shm);
}

#[test]
fn a_transport_that_pins_is_given_the_pool_in_place_of_an_elastic_cache() {
    let producer = check_elastic(|| Mock::new().reaching_devices().pinning_memory());
    producer.assert_pins(2 * 4 * SLOT_BYTES);
    assert_eq!(producer.engine.counter("kvferry_fallbacks_total", &[]), 1);
}
