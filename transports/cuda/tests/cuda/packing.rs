//! Small pieces over a transport that reaches the GPU, but pays for each piece.

use kvferry_engine::EngineConfig;
use kvferry_engine::config::ByteSize;
use kvferry_mock::Mock;

use crate::rig::*;

/// The most pieces in one of the transport's reads, for a pull between these layouts.
fn most_pieces(orders: [Order; 2], configs: [EngineConfig; 2]) -> u64 {
    let mock = Mock::new().reaching_devices().packing_below(1024);
    let side =
        |n: usize| Side::new(engine(configs[n].clone(), mock.clone()), Memory::Gpu, orders[n]);
    let (producer, consumer) = (side(0), side(1));
    consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap();
    assert!(holds(&consumer.cache, &WANTED, 1));
    for side in [producer, consumer] {
        side.assert_pins(0);
        assert_eq!(side.fallbacks(), 0);
    }
    mock.reads().iter().map(|read| read.runs).max().unwrap()
}

const UNLIKE: [Order; 2] = [Order::TokenMajor, Order::HeadMajor];

#[test]
fn small_pieces_cross_as_whole_slots_and_never_touch_the_host() {
    assert_eq!(most_pieces(UNLIKE, [config(), config()]), 1);
}

#[test]
fn large_pieces_are_read_directly() {
    assert_eq!(most_pieces([Order::HeadMajor; 2], [config(), config()]), 20);
}

#[test]
fn either_end_can_turn_packing_off() {
    let mut off = config();
    off.staging.pack_below = Some(ByteSize(0));
    assert_eq!(most_pieces(UNLIKE, [off.clone(), config()]), 1280);
    assert_eq!(most_pieces(UNLIKE, [config(), off]), 1280);
}
