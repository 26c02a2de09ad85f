//! Says element by element what a cache must hold. It reads no `Layout` and knows no runs.

use std::ops::Range;

use fastrand::Rng;
use kvferry_engine::Error;
use kvferry_engine::layout::{BlockId, GroupKind, Wanted};
use kvferry_engine::memory::{self, Cache, Region};
use kvferry_engine::plan::{HeldBytes, Plan};
use kvferry_engine::transfer::Transfer;

use crate::fixture::{Array, Rank, Side, Table};

/// In every byte of a consumer before a pull.
pub const POISON: u8 = 0xFF;
/// In every byte of a producer that is not payload: padding, null blocks, other requests.
const JUNK: u8 = 0xFE;

/// The bytes of each region of one rank.
pub type Image = Vec<Vec<u8>>;

/// What one consumer rank reads, by producer rank.
pub type Reads = Vec<(u32, Transfer)>;

/// One request between two instances.
#[derive(Clone, Debug)]
pub struct Handoff {
    pub producer: Side,
    pub consumer: Side,
    pub tokens: u32,
    pub offered: Vec<Vec<BlockId>>,
    pub wanted: Vec<Wanted>,
}

impl Handoff {
    /// Offers and wants all of `tokens`, in blocks that are neighbours on neither side.
    pub fn new(producer: Side, consumer: Side, tokens: u32) -> Self {
        let offered = tables(&producer, tokens, (1..producer.pool).rev());
        let wanted = tables(&consumer, tokens, (1..consumer.pool).rev());
        let wanted = wanted.into_iter().map(|blocks| Wanted::new(0..tokens, blocks)).collect();
        Self { producer, consumer, tokens, offered, wanted }
    }

    /// Each consumer rank's reads. No memory is allocated.
    pub fn plan(&self) -> Result<Vec<Reads>, Error> {
        let (remote, local) = (self.producer.layouts(), self.consumer.layouts());
        for layout in &remote {
            layout.check_offer(self.tokens, &self.offered)?;
        }
        let reads = |(rank, layout)| {
            let plan = Plan::new(layout, rank, local.len() as u32, &remote)?;
            let read = |source| {
                Ok((source, plan.transfer(source, self.tokens, &self.offered, &self.wanted)?))
            };
            plan.sources(&self.wanted).into_iter().map(read).collect()
        };
        (0..).zip(&local).map(reads).collect()
    }

    /// Copies what the plan says and compares every byte of every consumer rank with the oracle.
    pub fn verify(&self) -> Vec<Reads> {
        let (plan, producers) = (self.plan().unwrap(), self.producers());
        let hold = |cache: &Cache| HeldBytes::new(cache.layout(), self.tokens, &self.offered);
        let holds: Vec<_> = producers.iter().map(hold).collect();
        for (rank, reads) in self.consumer.ranks().iter().zip(&plan) {
            let consumer = poisoned(rank);
            for (source, transfer) in reads {
                assert!(transfer.bytes() > 0, "rank {source} is read for nothing");
                holds[*source as usize].check(transfer).unwrap();
                let producer = &producers[*source as usize];
                memory::copy(transfer, producer.regions(), consumer.regions()).unwrap();
            }
            self.assert_pulled(rank, &consumer, reads.iter().map(|(_, read)| read.bytes()).sum());
        }
        plan
    }

    /// The producer's caches, filled by logical coordinate.
    pub fn producers(&self) -> Vec<Cache> {
        self.producer.ranks().iter().map(|rank| cache(rank, &self.offered_image(rank).0)).collect()
    }

    /// A producer rank's memory, and how many bytes of it are the request's.
    pub fn offered_image(&self, rank: &Rank) -> (Image, u64) {
        let everything = |blocks: &Vec<_>| Wanted::new(0..self.tokens, blocks.clone());
        image(&self.producer, rank, &self.offered.iter().map(everything).collect::<Vec<_>>(), JUNK)
    }

    /// Asserts that `cache` holds the wanted bytes and poison elsewhere, and that each moved once.
    pub fn assert_pulled(&self, rank: &Rank, cache: &Cache, moved_bytes: u64) {
        let (expected, payload_bytes) = image(&self.consumer, rank, &self.wanted, POISON);
        assert_holds(cache, &expected);
        assert_eq!(moved_bytes, payload_bytes);
    }
}

/// One table per group, with the null block, if there is one, wherever a host would have freed it.
pub fn tables(
    side: &Side,
    tokens: u32,
    mut free: impl Iterator<Item = BlockId>,
) -> Vec<Vec<BlockId>> {
    let table = |&Table { kind, tokens_per_block, .. }: &Table| {
        let entry = |first: u32| {
            let last = (first + tokens_per_block).min(tokens) - 1;
            let freed = side.null_block.filter(|_| !keeps(kind, last, tokens));
            freed.unwrap_or_else(|| free.next().expect("the pool is too small"))
        };
        (0..tokens).step_by(tokens_per_block as usize).map(entry).collect()
    };
    side.tables.iter().map(table).collect()
}

fn keeps(kind: GroupKind, token: u32, end: u32) -> bool {
    match kind {
        GroupKind::Window { tokens } => token + tokens >= end,
        GroupKind::State => token + 1 == end,
        _ => true,
    }
}

/// A rank's memory with `contents` in it and `background` elsewhere, and the bytes of the former.
fn image(side: &Side, rank: &Rank, contents: &[Wanted], background: u8) -> (Image, u64) {
    let mut image: Image = rank.region_lens.iter().map(|&n| vec![background; n as usize]).collect();
    let mut payload_bytes = 0;
    for array in &rank.arrays {
        let (table, Wanted { tokens, blocks, .. }) =
            (&side.tables[array.table], &contents[array.table]);
        let is_own = |token: &u32| {
            table.interleave.is_none_or(|run| token / run % side.context == rank.context_rank)
        };
        let own = Vec::from_iter((0..tokens.end).filter(is_own));
        let is_wanted = |token: &&u32| {
            tokens.contains(token)
                && keeps(table.kind, **token, tokens.end)
                && Some(blocks[(*token / table.tokens_per_block) as usize]) != side.null_block
        };
        let [_, _, kernels, _, cells, _] = array.shape;
        // A cell is known by its first token.
        for (index, cell) in (0..).zip(own.chunks(array.tensor.tokens_per_cell as usize)) {
            if let Some(token) = cell.iter().find(is_wanted) {
                let block = blocks[(token / table.tokens_per_block) as usize];
                let (region, in_block) = (&mut image[array.region], index % (kernels * cells));
                payload_bytes += write_cell(region, array, block, in_block, cell[0]);
            }
        }
    }
    (image, payload_bytes)
}

/// For each byte of each region, whether it is payload of a block in `tables`.
pub fn block_bytes(side: &Side, rank: &Rank, tables: &[Vec<BlockId>]) -> Vec<Vec<bool>> {
    let mut marks: Vec<_> = rank.region_lens.iter().map(|&n| vec![false; n as usize]).collect();
    for array in &rank.arrays {
        let [_, _, kernels, _, cells, _] = array.shape;
        for &block in tables[array.table].iter().filter(|&&block| Some(block) != side.null_block) {
            for in_block in 0..kernels * cells {
                each_slice(array, block, in_block, |_, bytes| {
                    marks[array.region][bytes].fill(true)
                });
            }
        }
    }
    marks
}

fn write_cell(region: &mut [u8], array: &Array, block: BlockId, in_block: u32, cell: u32) -> u64 {
    let name = array.tensor.name.bytes().fold(0, |hash, byte| mix(hash, byte.into()));
    let mut written = 0;
    each_slice(array, block, in_block, |[layer, head, slice], bytes| {
        written += bytes.len() as u64;
        let seed = mix(mix(mix(mix(name, cell), layer), head), slice);
        Rng::with_seed(seed).fill(&mut region[bytes]);
    });
    written
}

/// Visits the model's layer, head and slice of everything at one cell of a block, with its bytes.
fn each_slice(
    array: &Array,
    block: BlockId,
    in_block: u32,
    mut visit: impl FnMut([u32; 3], Range<usize>),
) {
    let ([layers, _, _, heads, cells, slices], tensor) = (array.shape, &array.tensor);
    for layer in 0..layers {
        for head in 0..heads {
            for slice in 0..slices {
                let index = [layer, block, in_block / cells, head, in_block % cells, slice];
                let at = array.address(index) as usize;
                let logical = [tensor.layers.start + layer, array.first_head + head, slice];
                visit(logical, at..at + tensor.slice_bytes as usize);
            }
        }
    }
}

fn mix(hash: u64, value: u32) -> u64 {
    (hash.rotate_left(29) ^ u64::from(value)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

pub fn cache(rank: &Rank, image: &Image) -> Cache {
    let region = |bytes: &Vec<u8>| {
        let region = Region::allocate(bytes.len() as u64).unwrap();
        region.write(0, bytes).unwrap();
        region
    };
    Cache::new(rank.layout.clone(), image.iter().map(region).collect()).unwrap()
}

pub fn poisoned(rank: &Rank) -> Cache {
    cache(rank, &rank.region_lens.iter().map(|&len| vec![POISON; len as usize]).collect())
}

pub fn assert_holds(cache: &Cache, expected: &Image) {
    for (index, (region, expected)) in cache.regions().iter().zip(expected).enumerate() {
        let actual = read(region, 0..expected.len() as u64);
        if actual != *expected {
            let at = actual.iter().zip(expected).position(|(a, b)| a != b).unwrap();
            panic!("byte {at} of region {index} is {:#x}, not {:#x}", actual[at], expected[at]);
        }
    }
}

pub fn read(region: &Region, bytes: Range<u64>) -> Vec<u8> {
    let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
    region.read(bytes.start, &mut buffer).unwrap();
    buffer
}

/// The producer ranks that are read, each with its bytes.
pub fn bytes_by_source(reads: &Reads) -> Vec<(u32, u64)> {
    reads.iter().map(|(source, transfer)| (*source, transfer.bytes())).collect()
}

/// Asserts that `result` is an error whose message has each of `words`.
#[track_caller]
pub fn assert_refused<T>(
    result: Result<T, Error>,
    kind: kvferry_engine::ErrorKind,
    words: &[&str],
) {
    let Err(error) = result else { panic!("accepted; expected a refusal naming {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "`{word}` is not in: {error}");
    }
}
