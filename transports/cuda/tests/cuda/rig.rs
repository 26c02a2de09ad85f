//! Engines over small caches, whose every byte is known by its coordinates.

use std::sync::Arc;
use std::time::Duration;

use kvferry_cuda::{CudaIpc, Device};
use kvferry_cuda_standin::Gpu;
use kvferry_engine::config::ByteSize;
use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides, Wanted};
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::transport::{TransportFactory, TransportRegistry};
use kvferry_engine::{
    Digest, Engine, EngineConfig, Error, Event, Offer, Pull, ReleaseCause, Ticket,
};

use crate::{PATIENCE, choose_driver, eventually, new_gpu, noise};

pub const LAYERS: u32 = 2;
const HEADS: u64 = 4;
const CELL_BYTES: u64 = 32;
pub const BLOCK_TOKENS: u32 = 16;
/// In one layer.
pub const BLOCK_BYTES: u64 = HEADS * BLOCK_TOKENS as u64 * CELL_BYTES;
pub const POOL_BLOCKS: u32 = 32;
pub const REGION_BYTES: u64 = POOL_BLOCKS as u64 * BLOCK_BYTES;
/// Two blocks of one layer.
pub const SLOT_BYTES: u64 = 4096;
const KERNEL_TABLE_BYTES: u64 = 2 << 20;

/// A request of ten slots, as the producer holds it and as the consumer does.
pub const OFFERED: [BlockId; 10] = [7, 3, 30, 4, 5, 0, 19, 11, 31, 2];
pub const WANTED: [BlockId; 10] = [1, 2, 3, 29, 8, 17, 0, 31, 12, 20];

/// Long enough for something that must not happen to have happened.
pub const A_WHILE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Host,
    Gpu,
}

#[derive(Clone, Copy)]
pub enum Order {
    HeadMajor,
    TokenMajor,
}

/// A region for each layer.
pub fn layout(order: Order, blocks: u32) -> Layout {
    let (token, shard) = match order {
        Order::HeadMajor => (CELL_BYTES, u64::from(BLOCK_TOKENS) * CELL_BYTES),
        Order::TokenMajor => (HEADS * CELL_BYTES, CELL_BYTES),
    };
    let strides = Strides { block: BLOCK_BYTES, kernel_block: BLOCK_BYTES, token, shard };
    let (heads, cell) = (Span::whole(HEADS as u32), Span::whole(CELL_BYTES as u32));
    let part =
        |layer| Part::new(format!("layer{layer}"), "bf16", heads, cell, strides).at(layer, 0);
    let parts = (0..LAYERS).map(part).collect();
    Layout::new("tiny", vec![Group::new(GroupKind::Full, BLOCK_TOKENS, blocks, parts)])
}

pub fn cache(layout: Layout, region: impl Fn() -> Region) -> Cache {
    Cache::new(layout, (0..LAYERS).map(|_| region()).collect()).unwrap()
}

/// The bytes of one layer of the block at `position` of the request that `seed` stands for.
fn page(part: &Part, seed: u64, position: usize) -> Vec<u8> {
    let cells = noise(seed << 32 | u64::from(part.region) << 16 | position as u64, BLOCK_BYTES);
    let mut page = vec![0; BLOCK_BYTES as usize];
    for (index, cell) in (0..).zip(cells.chunks(CELL_BYTES as usize)) {
        let offset = index % HEADS * part.strides.shard + index / HEADS * part.strides.token;
        page[offset as usize..][..cell.len()].copy_from_slice(cell);
    }
    page
}

/// Each layer's part, its region, and the position and offset of each of `blocks`.
fn pages<'a>(
    cache: &'a Cache,
    blocks: &'a [BlockId],
) -> impl Iterator<Item = (&'a Part, &'a Region, usize, u64)> {
    cache.layout().groups[0].parts.iter().zip(cache.regions()).flat_map(move |(part, region)| {
        let offsets = blocks.iter().map(|block| u64::from(*block) * BLOCK_BYTES).enumerate();
        offsets.map(move |(position, offset)| (part, region, position, offset))
    })
}

fn read_page(region: &Region, offset: u64) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK_BYTES as usize];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

pub fn fill(cache: &Cache, blocks: &[BlockId], seed: u64) {
    for (part, region, position, offset) in pages(cache, blocks) {
        region.write(offset, &page(part, seed, position)).unwrap();
    }
}

pub fn holds(cache: &Cache, blocks: &[BlockId], seed: u64) -> bool {
    pages(cache, blocks).all(|(part, region, position, offset)| {
        read_page(region, offset) == page(part, seed, position)
    })
}

pub fn holds_only(cache: &Cache, blocks: &[BlockId], value: u8) -> bool {
    pages(cache, blocks)
        .all(|(_, region, _, offset)| read_page(region, offset).iter().all(|byte| *byte == value))
}

/// Four small slots, and no deadline that a slow machine could miss.
pub fn config() -> EngineConfig {
    let mut config = EngineConfig::default();
    (config.staging.slots, config.staging.slot_size) = (4, ByteSize(SLOT_BYTES));
    config.staging.reclaim_after = 10 * PATIENCE;
    (config.lease, config.peer_timeout, config.stall_timeout) = (PATIENCE, PATIENCE, PATIENCE);
    config
}

pub fn engine(config: EngineConfig, transport: impl TransportFactory + 'static) -> Engine {
    choose_driver();
    let transports = TransportRegistry::default().with(transport);
    Engine::builder(config).transports(transports).start().unwrap()
}

/// An engine with a GPU of its own, and a registered cache.
pub struct Side {
    pub engine: Engine,
    pub cache: Cache,
    pub gpu: Gpu,
    pub device: Arc<Device>,
}

impl Side {
    pub fn new(engine: Engine, memory: Memory, order: Order) -> Self {
        let (gpu, device) = new_gpu();
        let cache = cache(layout(order, POOL_BLOCKS), || match memory {
            Memory::Host => Region::allocate(REGION_BYTES).unwrap(),
            Memory::Gpu => device.allocate(REGION_BYTES).unwrap(),
        });
        engine.register(cache.clone()).unwrap();
        Self { engine, cache, gpu, device }
    }

    pub fn on_gpu(transport: impl TransportFactory + 'static) -> Self {
        Self::new(engine(config(), transport), Memory::Gpu, Order::HeadMajor)
    }

    /// Waits until the GPU has this much pinned, beside the kernel's tables.
    #[track_caller]
    pub fn assert_pins(&self, bytes: u64) {
        eventually(|| self.gpu.pinned_bytes() == KERNEL_TABLE_BYTES + bytes);
    }

    /// Fills `blocks` and offers them.
    pub fn offer(&self, blocks: &[BlockId], seed: u64) -> Ticket {
        fill(&self.cache, blocks, seed);
        self.engine.offer(offer(blocks)).unwrap()
    }

    pub fn prepare_pull(&self, ticket: &Ticket, blocks: &[BlockId]) -> Pull {
        pull(&self.engine, ticket, blocks)
    }

    /// Pulls, and returns the transport's name.
    pub fn pull(&self, ticket: &Ticket, blocks: &[BlockId]) -> Result<String, Error> {
        self.engine.pull(self.prepare_pull(ticket, blocks)).unwrap();
        self.pulled()
    }

    pub fn pulled(&self) -> Result<String, Error> {
        self.pulled_within(PATIENCE).expect("the pull never ended")
    }

    pub fn pulled_within(&self, time: Duration) -> Option<Result<String, Error>> {
        pulled_within(&self.engine, time)
    }

    pub fn fallbacks(&self) -> u64 {
        self.engine.counter("kvferry_fallbacks_total", &[])
    }

    pub fn released_within(&self, time: Duration) -> Option<ReleaseCause> {
        std::iter::from_fn(|| self.engine.wait(time)).find_map(|event| match event {
            Event::Released { cause, .. } => Some(cause),
            _ => None,
        })
    }
}

/// How the next pull to end has ended: over which transport, or with which error.
pub fn pulled_within(engine: &Engine, time: Duration) -> Option<Result<String, Error>> {
    std::iter::from_fn(|| engine.wait(time)).find_map(|event| match event {
        Event::Pulled { transport, .. } => Some(Ok(transport)),
        Event::Failed { error, .. } => Some(Err(error)),
        Event::EngineFailed { error, .. } => panic!("the engine failed: {error}"),
        _ => None,
    })
}

pub fn pull(engine: &Engine, ticket: &Ticket, blocks: &[BlockId]) -> Pull {
    let claim = engine.claim("pulled", ticket, ticket.digest()).unwrap();
    Pull::new(&claim, vec![Wanted::new(0..ticket.tokens(), blocks.to_vec())])
}

pub fn offer(blocks: &[BlockId]) -> Offer {
    let tokens = blocks.len() as u32 * BLOCK_TOKENS;
    Offer::new(
        format!("offered{}", blocks[0]),
        tokens,
        Digest::of(b"prompt"),
        vec![blocks.to_vec()],
    )
}

pub fn engine_with_ipc_and_tcp(config: EngineConfig) -> Engine {
    choose_driver();
    let transports = TransportRegistry::default().with(CudaIpc).with(kvferry_tcp::Tcp);
    Engine::builder(config).transports(transports).start().unwrap()
}
