//! The heap that a pull takes. Both engines run in this process, whose allocator counts it.
#![allow(unsafe_code)]

use std::alloc::{self, GlobalAlloc, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides, Wanted};
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Digest, Engine, EngineConfig, Event, Offer, Pull};
use kvferry_processes::PATIENCE;
use serde_json::json;

const TOKENS: u32 = 1 << 15;
const LAYERS: u32 = 61;
const CELL_BYTES: u64 = 4;
const LAYER_BYTES: u64 = TOKENS as u64 * CELL_BYTES;
/// Anything that is kept for each piece, 16 bytes at least, takes four times this.
const LIMIT_BYTES: usize = 4 * (TOKENS * LAYERS) as usize;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system allocator does the work, and the counters never allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// An engine, the one region of its cache, and all of its blocks in some order.
fn start(transport: &str, seed: u64) -> (Engine, Region, Vec<BlockId>) {
    let mut config = EngineConfig::default();
    (config.listen, config.transports) = ("127.0.0.1:0".into(), vec![transport.into()]);
    config.transport.insert(transport.into(), json!({ "threads": 2 }));
    let transports = TransportRegistry::default().with(kvferry_shm::Shm).with(kvferry_tcp::Tcp);
    let engine = Engine::builder(config).transports(transports).start().unwrap();

    let (head, cell, step) = (Span::whole(1), Span::whole(CELL_BYTES as u32), CELL_BYTES);
    let strides = Strides { block: step, kernel_block: step, token: step, shard: step };
    let part = |n| Part::new(format!("{n}"), "u8", head, cell, strides).at(0, n * LAYER_BYTES);
    let group = Group::new(GroupKind::Full, 1, TOKENS, (0..LAYERS.into()).map(part).collect());
    let region = Region::allocate(u64::from(LAYERS) * LAYER_BYTES).unwrap();
    let cache = Cache::new(Layout::new("tiny", vec![group]), vec![region.clone()]).unwrap();
    engine.register(cache).unwrap();
    let mut blocks = Vec::from_iter(0..TOKENS);
    fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
    (engine, region, blocks)
}

/// A layer in which each block holds its position in `table`.
fn layer_of(table: &[BlockId]) -> Vec<u8> {
    let mut cells = vec![[0; CELL_BYTES as usize]; table.len()];
    (0_u32..).zip(table).for_each(|(token, &block)| cells[block as usize] = token.to_le_bytes());
    cells.into_flattened()
}

#[test]
fn a_pull_in_blocks_of_one_token_keeps_nothing_for_each_piece() {
    for transport in ["shm", "tcp"] {
        let [(producer, source, offered), (consumer, target, wanted)] =
            [1, 2].map(|seed| start(transport, seed));
        source.write(0, &layer_of(&offered).repeat(LAYERS as usize)).unwrap();
        let expected = layer_of(&wanted).repeat(LAYERS as usize);

        let before = LIVE_BYTES.load(Relaxed);
        PEAK_BYTES.store(before, Relaxed);
        let digest = Digest::of(b"prompt");
        let ticket = producer.offer(Offer::new("r", TOKENS, digest, vec![offered])).unwrap();
        let claim = consumer.claim("r", &ticket, digest).unwrap();
        consumer.pull(Pull::new(&claim, vec![Wanted::new(0..TOKENS, wanted)])).unwrap();
        let ending = std::iter::from_fn(|| consumer.wait(PATIENCE))
            .find(|event| !matches!(event, Event::Claimed { .. }));
        let taken = PEAK_BYTES.load(Relaxed) - before;

        assert!(matches!(ending, Some(Event::Pulled { .. })), "{transport}: {ending:?}");
        assert!(taken < LIMIT_BYTES, "{transport} took {taken} bytes");
        let mut found = vec![0; expected.len()];
        target.read(0, &mut found).unwrap();
        assert!(found == expected, "{transport} delivered wrong bytes");
    }
}
