//! The test host's memory: one pool of blocks that all groups overlay, on every rank.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Part, Slice, Span, Strides};
use kvferry_engine::memory::{Cache, Region};

use super::Prompt;
use super::device::Stream;
use crate::instance::round_down;
use crate::{GroupShape, Instance, PinChange, Snapshot};

pub(super) const NULL_BLOCK: BlockId = 0;
const HEADS: u32 = 2;
const CELL_BYTES: u32 = 8;
/// What a free block holds.
const POISON: u8 = 0xdd;

/// A request's tables.
pub(super) type Tables = Vec<Vec<BlockId>>;

pub(super) struct Pool {
    pub caches: Vec<Cache>,
    pub stream: Stream,
    groups: Vec<GroupShape>,
    /// Last in, first out, so that a block is reused as soon as it can be.
    free: Vec<BlockId>,
    /// Freed since the last step began, and so not poisoned yet.
    dirty: Vec<BlockId>,
    pins: BTreeMap<BlockId, u32>,
    /// Pinned blocks that their requests have lost.
    orphans: BTreeSet<BlockId>,
}

#[derive(Clone, Copy)]
pub(super) enum Access {
    Write,
    Expect,
}

impl Pool {
    pub fn new(instance: &Instance, interleave: Option<u32>, blocks: u32) -> Self {
        let of_rank = |rank| cache(instance, interleave, rank, blocks + 1);
        let caches = (0..instance.ranks).map(of_rank).collect();
        let (groups, free) = (instance.groups.clone(), (1..=blocks).collect());
        let (stream, dirty, pins, orphans) = Default::default();
        Self { caches, stream, groups, free, dirty, pins, orphans }
    }

    pub fn free_blocks(&self) -> u32 {
        self.free.len() as u32
    }

    pub fn has_pins(&self) -> bool {
        !self.pins.is_empty()
    }

    pub fn orphans(&self) -> u32 {
        self.orphans.len() as u32
    }

    pub fn change_pins(&mut self, change: PinChange) {
        match change {
            PinChange::Pin { blocks, .. } => {
                for block in blocks.into_iter().flatten() {
                    assert!(!self.free.contains(&block), "block {block} is pinned, and is free");
                    *self.pins.entry(block).or_default() += 1;
                }
            }
            PinChange::Unpin { blocks, .. } => {
                for mut block in blocks.into_iter().flatten() {
                    let pins = self.pins.remove(&block).expect("an unpinned block has a pin") - 1;
                    if pins > 0 {
                        self.pins.insert(block, pins);
                    } else if self.orphans.remove(&block) {
                        self.put(&mut block);
                    }
                }
            }
        }
    }

    /// Gives `tables` the blocks to keep `tokens`, and what the step at their start reads.
    pub fn extend(&mut self, tables: &mut Tables, tokens: Range<u32>, lookahead: u32) {
        tables.resize(self.groups.len(), Vec::new());
        for (group, table) in self.groups.clone().into_iter().zip(tables) {
            let (size, live) = (group.tokens_per_block, live(group, tokens.start));
            let end = tokens.end + if group.kind == GroupKind::State { 0 } else { lookahead };
            for position in table.len() as u32..end.div_ceil(size) {
                let needed = match group.kind {
                    GroupKind::State => position == (end - 1) / size,
                    _ => position >= live.start / size,
                };
                table.push(if needed { self.take() } else { NULL_BLOCK });
            }
        }
    }

    /// Takes a block for each state at the last block's end that lies within `tokens`.
    pub fn take_snapshots(&mut self, tokens: Range<u32>) -> Vec<Snapshot> {
        let of_group = |(group, shape): (usize, GroupShape)| {
            let end = round_down(tokens.end.saturating_sub(1), shape.tokens_per_block);
            let is_passed = shape.kind == GroupKind::State && end > tokens.start;
            is_passed.then_some((group, end))
        };
        let ends = self.groups.clone().into_iter().enumerate().filter_map(of_group);
        ends.map(|(group, end)| Snapshot::new(group, self.take(), end)).collect()
    }

    pub fn write_snapshot(&self, prompt: &Prompt, snapshot: Snapshot) {
        let Snapshot { group, block, tokens } = snapshot;
        let blocks = tokens / self.groups[group].tokens_per_block;
        let mut tables = vec![Vec::new(); self.groups.len()];
        tables[group] = vec![block; blocks as usize];
        self.context(Access::Write, prompt, &tables, group, tokens);
    }

    /// Frees the blocks that no step from `computed` on reads.
    pub fn trim(&mut self, tables: &mut Tables, computed: u32) {
        for (group, table) in self.groups.clone().into_iter().zip(tables) {
            let behind = live(group, computed).start / group.tokens_per_block;
            table.iter_mut().take(behind as usize).for_each(|block| self.put(block));
        }
    }

    pub fn release(&mut self, tables: &mut Tables) {
        tables.iter_mut().flatten().for_each(|block| self.put(block));
        tables.clear();
    }

    fn take(&mut self) -> BlockId {
        let block = self.free.pop().expect("admission leaves enough blocks");
        if !self.dirty.contains(&block) {
            self.poison(block, Access::Expect);
        }
        block
    }

    pub fn put(&mut self, block: &mut BlockId) {
        let block = std::mem::replace(block, NULL_BLOCK);
        if self.pins.contains_key(&block) {
            self.orphans.insert(block);
        } else if block != NULL_BLOCK {
            self.free.push(block);
            self.dirty.push(block);
        }
    }

    /// Overwrites what was freed, as the step that reuses it would.
    pub fn scrub(&mut self) {
        std::mem::take(&mut self.dirty).into_iter().for_each(|b| self.poison(b, Access::Write));
    }

    pub fn expect_free_blocks_untouched(&mut self) {
        self.scrub();
        self.free.iter().chain([&NULL_BLOCK]).for_each(|&b| self.poison(b, Access::Expect));
    }

    fn poison(&self, block: BlockId, access: Access) {
        for cache in &self.caches {
            let stride = cache.layout().groups[0].parts[0].strides.block;
            let bytes = vec![POISON; stride as usize];
            let fault = move || format!("block {block} was written while it was free");
            self.access(cache, u64::from(block) * stride, bytes, access, fault);
        }
    }

    /// Writes or checks all that a step at token `at` reads of `group`.
    pub fn context(&self, access: Access, prompt: &Prompt, tables: &Tables, group: usize, at: u32) {
        self.tokens(access, prompt, tables, group, live(self.groups[group], at));
    }

    /// Writes or checks the KV of `tokens`, as far as `tables` keep it.
    pub fn tokens(
        &self,
        access: Access,
        prompt: &Prompt,
        tables: &Tables,
        group: usize,
        tokens: Range<u32>,
    ) {
        let (size, kind) = (self.groups[group].tokens_per_block, self.groups[group].kind);
        let mut start = tokens.start;
        if kind == GroupKind::State {
            start = start.max(tokens.end.saturating_sub(1));
        }
        while start < tokens.end {
            let run = start..tokens.end.min((start + 1).next_multiple_of(size));
            start = run.end;
            let block = tables[group].get((run.start / size) as usize).copied();
            let Some(block) = block.filter(|&block| block != NULL_BLOCK) else {
                assert!(matches!(access, Access::Write), "tokens {run:?} have no block");
                continue;
            };
            for (rank, cache) in self.caches.iter().enumerate() {
                let Group { parts, slice, .. } = &cache.layout().groups[group];
                let Part { shard, strides, .. } = parts[0];
                let is_own = |token: &u32| token / slice.interleave % slice.ranks == slice.rank;
                let earlier = (round_down(run.start, size)..run.start).filter(is_own).count();
                let cell = if kind == GroupKind::State { 0 } else { earlier as u64 };
                let offset = u64::from(block) * strides.block + cell * strides.token;
                let mut bytes = Vec::with_capacity(run.len() * strides.token as usize);
                for prefix in run.clone().filter(is_own).map(|token| prompt.chain[token as usize]) {
                    for head in shard.start..shard.start + shard.len {
                        let value = prefix ^ (group as u64) << 8 ^ u64::from(head);
                        bytes.extend_from_slice(&value.to_le_bytes());
                    }
                }
                let (id, run) = (prompt.id.clone(), run.clone());
                let fault = move || {
                    format!("`{id}` has wrong KV: rank {rank}, group {group}, tokens {run:?}")
                };
                self.access(cache, offset, bytes, access, fault);
            }
        }
    }

    fn access(
        &self,
        cache: &Cache,
        offset: u64,
        bytes: Vec<u8>,
        access: Access,
        fault: impl FnOnce() -> String + Send + 'static,
    ) {
        let region = cache.regions()[0].clone();
        self.stream.push(move || match access {
            Access::Write => region.write(offset, &bytes).map_err(|error| error.to_string()),
            Access::Expect => {
                let mut found = vec![0; bytes.len()];
                region.read(offset, &mut found).map_err(|error| error.to_string())?;
                if found == bytes { Ok(()) } else { Err(fault()) }
            }
        });
    }
}

pub(super) fn layer_name(group: usize) -> String {
    format!("layer{group}")
}

/// The tokens whose KV a step that starts at token `at` reads.
fn live(group: GroupShape, at: u32) -> Range<u32> {
    match group.kind {
        GroupKind::Full => 0..at,
        GroupKind::Window { tokens } if group.is_chunked => at - at % (tokens + 1)..at,
        GroupKind::Window { tokens } => at.saturating_sub(tokens)..at,
        _ => at.saturating_sub(1)..at,
    }
}

fn cache(instance: &Instance, interleave: Option<u32>, rank: u32, blocks: u32) -> Cache {
    let ranks = instance.ranks;
    let group = |(index, shape): (usize, &GroupShape)| {
        let (slice, shard) = match interleave.filter(|_| shape.is_full()) {
            Some(interleave) => (Slice { rank, ranks, interleave }, Span::whole(HEADS)),
            None => (Slice::WHOLE, Span::shard(HEADS, rank, ranks).expect("ranks are 1 or even")),
        };
        let token = u64::from(shard.len * CELL_BYTES);
        let strides = Strides { block: 0, kernel_block: 0, token, shard: CELL_BYTES.into() };
        let part = Part::new(layer_name(index), "u64", shard, Span::whole(CELL_BYTES), strides);
        let mut group = Group::new(shape.kind, shape.tokens_per_block, blocks, vec![part]);
        (group.null_block, group.slice) = (shape.null_block, slice);
        group
    };
    let mut groups = Vec::from_iter(instance.groups.iter().enumerate().map(group));
    let page = |group: &Group| {
        let cells = if group.kind == GroupKind::State { 1 } else { group.own_tokens_per_block() };
        u64::from(cells) * group.parts[0].strides.token
    };
    let block = groups.iter().map(page).max().unwrap_or(1);
    groups.iter_mut().for_each(|group| group.parts[0].strides.block = block);
    let bytes = vec![POISON; (block * u64::from(blocks)) as usize];
    let region = Region::allocate(bytes.len() as u64).expect("a test cache is small");
    region.write(0, &bytes).expect("the region is that long");
    Cache::new(Layout::new("test", groups), vec![region]).expect("the layout fits")
}
