//! An allocator that shows 187,000 blocks and backs 512 of them.
#![allow(unsafe_code)]

use kvferry_engine::layout::{BlockId, Wanted};
use kvferry_engine::memory::{self, Cache, Region};
use kvferry_engine::plan::{HeldBytes, Plan};

use crate::allocations::allocated;
use crate::fixture::{Rank, Side, TOKEN_MAJOR, Tensor};
use crate::oracle::read;

const VIRTUAL_BLOCKS: u32 = 187_000;
const USED_BLOCKS: u32 = 512;

#[test]
fn checking_and_planning_cost_the_same_for_any_size_of_pool() {
    let model = [Tensor::attention(8, 256).layers(0..80)];
    let allocated = [USED_BLOCKS, VIRTUAL_BLOCKS].map(|pool| {
        let side = |tp| Side::new(&model, tp).order(TOKEN_MAJOR).pool(pool);
        let (local, remote) = (side(1).rank(0), side(8).layouts());
        let work = || {
            local.layout.check(&local.region_lens).unwrap();
            Plan::new(&local.layout, 0, 1, &remote).unwrap();
        };
        allocated(work).1
    });
    assert_eq!(allocated[0], allocated[1]);
    assert!(allocated[1] < 1_000_000, "{allocated:?}");
}

/// Address space in which touching a page that was not opened ends the process.
struct Reservation {
    address: usize,
    len: usize,
}

impl Reservation {
    fn new(len: usize) -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self { address: start.expose_provenance(), len }
    }

    fn open(&self, offset: usize, len: usize) {
        assert!(offset + len <= self.len);
        let start = std::ptr::with_exposed_provenance_mut(self.address + offset);
        // SAFETY: the range lies in this reservation.
        assert_eq!(unsafe { libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE) }, 0);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: `new` mapped this range, and the region over it is gone.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}

/// A token-major request of 512 blocks between two caches that back no other block.
pub struct Sparse {
    pub producer: Cache,
    pub consumer: Cache,
    pub offered: Vec<Vec<BlockId>>,
    pub wanted: Vec<Wanted>,
    rank: Rank,
}

impl Sparse {
    pub const TOKENS: u32 = USED_BLOCKS * 16;
    const PAGE_BYTES: u64 = 16_384;

    pub fn new() -> Self {
        let side = Side::new(&[Tensor::attention(4, 128)], 1).order(TOKEN_MAJOR);
        let rank = side.pool(VIRTUAL_BLOCKS).rank(0);
        let offered: Vec<_> = (0..USED_BLOCKS).map(|n| 1 + n * 365).collect();
        let blocks: Vec<_> = (0..USED_BLOCKS).map(|n| VIRTUAL_BLOCKS - 1 - n * 300).collect();
        let (producer, consumer) = (Self::cache(&rank, &offered), Self::cache(&rank, &blocks));
        for (seed, page) in (0..).zip(pages(&rank, &offered)) {
            let bytes = u32::to_le_bytes(seed + 1).repeat(Self::PAGE_BYTES as usize / 4);
            producer.regions()[0].write(page, &bytes).unwrap();
        }
        let wanted = vec![Wanted::new(0..Self::TOKENS, blocks)];
        Self { producer, consumer, offered: vec![offered], wanted, rank }
    }

    fn cache(rank: &Rank, blocks: &[BlockId]) -> Cache {
        let len = rank.region_lens[0];
        let memory = Reservation::new(len as usize);
        pages(rank, blocks).for_each(|page| memory.open(page as usize, Self::PAGE_BYTES as usize));
        // SAFETY: the region owns the reservation, and every block that is named has been opened.
        let region = unsafe { Region::from_host(memory.address as u64, len, memory) };
        Cache::new(rank.layout.clone(), vec![region.elastic()]).unwrap()
    }

    pub fn assert_pulled(&self) {
        let page = |cache: &Cache, at| read(&cache.regions()[0], at..at + Self::PAGE_BYTES);
        let targets = pages(&self.rank, &self.wanted[0].blocks);
        for (from, to) in pages(&self.rank, &self.offered[0]).zip(targets) {
            assert!(page(&self.producer, from) == page(&self.consumer, to), "page at {to}");
        }
    }
}

fn pages<'a>(rank: &'a Rank, blocks: &'a [BlockId]) -> impl Iterator<Item = u64> + 'a {
    let layers = move |&block| (0..2).map(move |n| rank.arrays[0].address([n, block, 0, 0, 0, 0]));
    blocks.iter().flat_map(layers)
}

#[test]
fn unmapped_pages_are_never_touched() {
    let sparse = Sparse::new();
    let Sparse { producer, consumer, offered, wanted, .. } = &sparse;
    let plan = Plan::new(consumer.layout(), 0, 1, std::slice::from_ref(producer.layout())).unwrap();
    let transfer = plan.transfer(0, Sparse::TOKENS, offered, wanted).unwrap();
    HeldBytes::new(producer.layout(), Sparse::TOKENS, offered).check(&transfer).unwrap();
    memory::copy(&transfer, producer.regions(), consumer.regions()).unwrap();
    sparse.assert_pulled();
}
