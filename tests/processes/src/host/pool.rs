//! One rank's blocks, whose every byte follows from a tag, a layer and a head.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::memory::{Cache, Region};
use serde::{Deserialize, Serialize};

use super::fixed;

/// A head's bytes are a window on noise, which starts at one of this many places. That makes filling
/// and checking as fast as copying, even without optimisation.
const NOISE_STARTS: usize = 1 << 18;

/// A head-major cache of full attention, with a region for each layer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Geometry {
    /// Layers.
    pub layers: u32,
    /// Heads, over all ranks.
    pub heads: u32,
    /// Bytes for one token of one head.
    pub cell_bytes: u32,
    /// Tokens in a block.
    pub block_tokens: u32,
    /// Blocks in the pool.
    pub blocks: u32,
}

impl Geometry {
    /// Bytes in a block, over all layers and ranks.
    pub fn block_bytes(self) -> u64 {
        u64::from(self.layers * self.heads) * self.head_bytes()
    }

    fn head_bytes(self) -> u64 {
        u64::from(self.cell_bytes * self.block_tokens)
    }
}

/// Where a cache lies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Memory {
    /// In private memory.
    Private,
    /// In private memory, at the same addresses in every process.
    Fixed,
    /// In memory that peers map.
    Shared,
}

/// A block, and the tag that stands for its contents.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Page(pub BlockId, pub u64);

pub(crate) struct Pool {
    pub cache: Cache,
    heads: Span,
    head_bytes: usize,
    noise: Vec<u8>,
}

impl Pool {
    pub fn new(geometry: Geometry, memory: Memory, rank: u32, ranks: u32) -> Self {
        let heads = Span::shard(geometry.heads, rank, ranks).unwrap();
        let (token, shard) = (geometry.cell_bytes.into(), geometry.head_bytes());
        let block = shard * u64::from(heads.len);
        let strides = Strides { block, kernel_block: block, token, shard };
        let cell = Span::whole(geometry.cell_bytes);
        let part = |layer| Part::new(format!("{layer}"), "u8", heads, cell, strides).at(layer, 0);
        let parts = (0..geometry.layers).map(part).collect();
        let group = Group::new(GroupKind::Full, geometry.block_tokens, geometry.blocks, parts);

        let bytes = block * u64::from(geometry.blocks);
        let region = |layer| match memory {
            Memory::Private => Region::allocate(bytes).unwrap(),
            Memory::Fixed => fixed::region(layer, bytes),
            Memory::Shared => Region::allocate_shared(bytes).unwrap(),
        };
        let regions = (0..geometry.layers).map(region).collect();
        let cache = Cache::new(Layout::new("noise", vec![group]), regions).unwrap();

        let mut noise = vec![0; NOISE_STARTS + shard as usize];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        Self { cache, heads, head_bytes: shard as usize, noise }
    }

    pub fn fill(&self, page: Page) {
        for (region, offset, bytes) in self.pieces(page) {
            region.write(offset, bytes).unwrap();
        }
    }

    pub fn holds(&self, page: Page) -> bool {
        let mut found = vec![0; self.head_bytes];
        self.pieces(page).all(|(region, offset, expected)| {
            region.read(offset, &mut found).unwrap();
            found == expected
        })
    }

    fn pieces(&self, Page(block, tag): Page) -> impl Iterator<Item = (&Region, u64, &[u8])> {
        self.cache.regions().iter().enumerate().flat_map(move |(layer, region)| {
            (0..self.heads.len).map(move |index| {
                let place = (tag, layer, self.heads.start + index);
                let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(place);
                let offset = u64::from(block * self.heads.len + index) * self.head_bytes as u64;
                (region, offset, &self.noise[hash as usize % NOISE_STARTS..][..self.head_bytes])
            })
        })
    }
}
