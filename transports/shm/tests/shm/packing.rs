//! Scattered small pieces, which the producer packs.

use std::time::Duration;

use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Slice, Span, Strides, Wanted};
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Digest, Engine, EngineConfig, Event, Offer, Pull};
use kvferry_shm::Shm;

const CELL_BYTES: u64 = 1152;
const TOKENS: u32 = 8192;
const EVERY_FOURTH: Slice = Slice { rank: 1, ranks: 4, interleave: 1 };
const PACKED: Option<&str> = Some("small pieces packed");

struct Side {
    engine: Engine,
    memory: Region,
}

/// One block, in which a cell is filled with its index.
fn side(slice: Slice, options: &str, is_shared: bool) -> Side {
    let cells = u64::from(TOKENS / slice.ranks);
    let allocate = if is_shared { Region::allocate_shared } else { Region::allocate };
    let memory = allocate(cells * CELL_BYTES).unwrap();
    (0..cells).for_each(|at| memory.write(at * CELL_BYTES, &cell(at)).unwrap());
    let strides = Strides { token: CELL_BYTES, ..Strides::default() };
    let part = Part::new("mla", "u8", Span::whole(1), Span::whole(CELL_BYTES as u32), strides);
    let mut group = Group::new(GroupKind::Full, TOKENS, 1, vec![part]);
    group.slice = slice;

    let mut config = EngineConfig::default();
    (config.allow_fallback, config.peer_timeout) = (false, Duration::from_secs(60));
    config.transport.insert("shm".into(), serde_json::from_str(options).unwrap());
    let transports = TransportRegistry::default().with(Shm);
    let engine = Engine::builder(config).transports(transports).start().unwrap();
    let cache = Cache::new(Layout::new("model", vec![group]), vec![memory.clone()]).unwrap();
    engine.register(cache).unwrap();
    Side { engine, memory }
}

fn cell(index: u64) -> Vec<u8> {
    index.to_le_bytes().repeat(CELL_BYTES as usize / 8)
}

/// Pulls every fourth of the first `tokens`, checks them, and gives the path.
fn pull(producer: &Side, consumer: &Side, tokens: u32) -> Option<String> {
    let offer = Offer::new("prefill", tokens, Digest::of(b"prompt"), vec![vec![0]]);
    let ticket = producer.engine.offer(offer).unwrap();
    let claim = consumer.engine.claim("decode", &ticket, ticket.digest()).unwrap();
    consumer.engine.pull(Pull::new(&claim, vec![Wanted::new(0..tokens, vec![0])])).unwrap();
    let path = loop {
        match consumer.engine.wait(Duration::from_secs(60)).unwrap() {
            Event::Pulled { path, .. } => break path,
            Event::Claimed { .. } => {}
            other => panic!("{other:?}"),
        }
    };
    for own in 0..u64::from(tokens / 4) {
        let mut found = cell(0);
        consumer.memory.read(own * CELL_BYTES, &mut found).unwrap();
        assert!(found == cell(4 * own + 1), "cell {own} is wrong");
    }
    assert!(matches!(producer.engine.wait(Duration::from_secs(60)), Some(Event::Released { .. })));
    path
}

#[test]
fn many_scattered_pieces_are_packed_and_a_few_are_read_directly() {
    let (producer, consumer) = (side(Slice::WHOLE, "{}", false), side(EVERY_FOURTH, "{}", false));
    assert_eq!(pull(&producer, &consumer, 400), None);
    assert_eq!(pull(&producer, &consumer, TOKENS).as_deref(), PACKED);
    [producer, consumer].iter().for_each(|side| side.engine.deregister().unwrap());
}

#[test]
fn either_end_can_turn_packing_off_and_a_mapped_pool_needs_none() {
    let off = r#"{"pack_below": 0}"#;
    for (theirs, ours, is_shared, path) in
        [(off, "{}", false, None), ("{}", off, false, None), ("{}", "{}", true, Some("mapped"))]
    {
        let (producer, consumer) =
            (side(Slice::WHOLE, theirs, is_shared), side(EVERY_FOURTH, ours, false));
        assert_eq!(pull(&producer, &consumer, TOKENS).as_deref(), path);
    }
}
