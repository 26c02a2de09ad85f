//! Which blocks a hit needs, and which ones a request can give.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use kvferry_engine::Digest;
use kvferry_engine::layout::{GroupKind, Wanted};

use super::saves::Stay;
use super::store::Recency;
use crate::instance::{common_multiple, hit, round_down};
use crate::{Allocation, GroupShape, Instance, Snapshot, Supply};

/// Names a block's contents.
#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    /// The hash that covers the block's last token.
    pub hash: Digest,
    pub group: usize,
    /// Its index in the block table, which tells apart the blocks under one hash.
    pub position: u32,
    /// Whether the table starts anywhere in a sequence, so that the hash alone names the block.
    pub floats: bool,
}

impl Key {
    /// What its name has for a position.
    pub fn named_position(&self) -> u32 {
        if self.floats { 0 } else { self.position }
    }

    fn identity(&self) -> (&Digest, usize, u32) {
        (&self.hash, self.group, self.named_position())
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// A request's blocks, as far as its hashes reach.
#[derive(Clone, Copy)]
pub(super) struct Chain<'a> {
    instance: &'a Instance,
    hashes: &'a [Digest],
    /// A hit ends where a block of every group but a ring does, and a hash.
    hit_tokens: u32,
}

/// How far a request has got, as that bears on what its blocks hold.
#[derive(Clone, Copy)]
pub(super) struct Computed {
    /// Where it began to compute. Only one window's worth before that was loaded.
    pub first: u32,
    /// The latest step's first token. The host has kept only one window's worth before that.
    pub step_start: u32,
    /// Tokens whose KV is final.
    pub end: u32,
    /// Whether the recurrent state is that of exactly those tokens.
    pub state_settled: bool,
}

impl<'a> Chain<'a> {
    pub fn new(instance: &'a Instance, hashes: &'a [Digest]) -> Self {
        let is_ring = |group: &GroupShape| group.is_rebuilt && group.kind == GroupKind::State;
        let groups = instance.groups.iter().filter(|group| !is_ring(group));
        let blocks = groups.map(|group| group.tokens_per_block);
        Self { instance, hashes, hit_tokens: common_multiple(blocks.chain([instance.hash_tokens])) }
    }

    /// The same, with hits that end at multiples of `tokens` too.
    pub fn in_steps_of(self, tokens: u32) -> Self {
        Self { hit_tokens: common_multiple([self.hit_tokens, tokens.max(1)]), ..self }
    }

    pub fn hit_tokens(&self) -> u32 {
        self.hit_tokens
    }

    /// Where the longest hit within the first `limit` tokens would end.
    pub fn furthest_end(&self, limit: u32) -> u32 {
        round_down(self.hashed(limit), self.hit_tokens)
    }

    /// The hash that covers the first `tokens`, of which there must be some.
    pub fn hash_at(&self, tokens: u32) -> Option<Digest> {
        self.hashes.get((tokens.checked_sub(1)? / self.instance.hash_tokens) as usize).copied()
    }

    /// How many of the first `tokens` lie under a hash.
    pub fn hashed(&self, tokens: u32) -> u32 {
        let hashes = (tokens / self.instance.hash_tokens).min(self.hashes.len() as u32);
        hashes * self.instance.hash_tokens
    }

    pub fn recency(&self, key: &Key, used_at: u64) -> Recency {
        Recency::new(used_at, self.end_token(key.group, key.position))
    }

    pub fn end_token(&self, group: usize, position: u32) -> u32 {
        (position + 1).saturating_mul(self.instance.groups[group].tokens_per_block)
    }

    /// `None` for a block that no store keeps.
    pub fn key(&self, group: usize, position: u32) -> Option<Key> {
        let is_kept = !self.instance.groups[group].is_rebuilt;
        let hash = self.hash_at(self.end_token(group, position)).filter(|_| is_kept)?;
        Some(Key { hash, group, position, floats: self.instance.tables_float })
    }

    /// Every block that lies under a hash.
    pub fn all_keys(self) -> impl Iterator<Item = Key> {
        let of_group = move |group| (0..).map_while(move |position| self.key(group, position));
        (0..self.instance.groups.len()).flat_map(of_group)
    }

    /// The blocks that restore each group's `tokens`, or `None` if whole blocks cannot.
    pub fn keys(&self, tokens: impl IntoIterator<Item = Range<u32>>) -> Option<Vec<Key>> {
        let mut keys = Vec::new();
        for (group, tokens) in tokens.into_iter().enumerate() {
            for position in self.needed(group, tokens)? {
                keys.push(self.key(group, position)?);
            }
        }
        Some(keys)
    }

    /// The blocks of a peer's offer, earliest tokens first: the full-attention groups' `tokens`,
    /// and in the last offer the windows and states at their end.
    pub fn offered(&self, tokens: Range<u32>, is_last: bool) -> Option<Vec<Key>> {
        let of_group = |shape: &GroupShape| match (shape.is_full(), is_last) {
            (true, _) => tokens.clone(),
            (false, true) => 0..tokens.end,
            (false, false) => 0..0,
        };
        let mut keys = self.keys(self.instance.groups.iter().map(of_group))?;
        keys.sort_by_key(|key| self.end_token(key.group, key.position));
        Some(keys)
    }

    /// Every block that a load of `supply` may read, whether or not it ends the host's load.
    pub fn promised(&self, have: &[u32], supply: Supply) -> Vec<Key> {
        let whole = Allocation::new(&[], supply.tokens);
        let prefix = Allocation { tokens: supply.prefix_tokens, ends_load: false, ..whole };
        let [whole, prefix] = [whole, prefix].map(|it| self.instance.wanted(have, it));
        let of_group = |((shape, whole), prefix): ((&GroupShape, Wanted), Wanted)| {
            if shape.is_full() || supply.tokens == 0 { prefix.tokens } else { whole.tokens }
        };
        self.keys(self.instance.groups.iter().zip(whole).zip(prefix).map(of_group))
            .unwrap_or_default()
    }

    /// The blocks that restore `tokens` of a group, or `None` if whole blocks cannot.
    fn needed(&self, group: usize, tokens: Range<u32>) -> Option<Range<u32>> {
        let shape = self.instance.groups[group];
        let start = match shape.kind {
            _ if tokens.is_empty() => return Some(0..0),
            _ if shape.is_rebuilt => {
                return tokens.end.is_multiple_of(self.hit_tokens).then_some(0..0);
            }
            GroupKind::Full | GroupKind::Window { .. } => {
                tokens.start.max(shape.first_read(tokens.end))
            }
            _ if tokens.end.is_multiple_of(shape.tokens_per_block) => tokens.end - 1,
            _ => return None,
        };
        Some(start / shape.tokens_per_block..tokens.end.div_ceil(shape.tokens_per_block))
    }

    /// The longest hit within the first `limit` tokens, beyond what the host has.
    pub fn longest_hit(&self, limit: u32, have: &[u32], stored: impl Fn(&Key) -> bool) -> Supply {
        let start = self.instance.first_token(have);
        let is_missing = |group, position| !self.key(group, position).is_some_and(|k| stored(&k));
        let groups = self.instance.groups.iter().enumerate();

        let mut prefix_end = self.hashed(limit);
        for (group, shape) in groups.clone().filter(|(_, shape)| shape.is_full()) {
            let mut blocks = self.needed(group, hit(have, group)..prefix_end).into_iter().flatten();
            if let Some(gap) = blocks.find(|&position| is_missing(group, position)) {
                prefix_end = gap * shape.tokens_per_block;
            }
        }
        prefix_end = round_down(prefix_end, self.hit_tokens);

        // A gap in a window rules out every end whose window has it, so the search jumps past it.
        let gap_before = |end: u32| {
            groups.clone().filter(|(_, shape)| !shape.is_full()).find_map(|(group, shape)| {
                let from = Some(hit(have, group)).filter(|&have| have <= end).unwrap_or(0);
                let mut blocks = self.needed(group, from..end).into_iter().flatten();
                Some(blocks.find(|&position| is_missing(group, position))? * shape.tokens_per_block)
            })
        };
        let mut end = prefix_end;
        while let Some(gap) = (end > start).then(|| gap_before(end)).flatten() {
            end = round_down(gap, self.hit_tokens);
        }

        // Whoever brings the windows and states must be left a token to supply.
        let has_full = self.instance.groups.iter().any(|shape| shape.is_full());
        let spare = if has_full { round_down(limit.saturating_sub(1), self.hit_tokens) } else { 0 };
        Supply::new(end.saturating_sub(start))
            .with_prefix(prefix_end.min(spare).saturating_sub(start))
            .needing_rebuild(self.instance.groups.iter().any(|shape| shape.is_rebuilt))
    }

    /// The blocks of a group that end after token `from`, are whole, and could be part of a hit.
    pub fn savable(
        &self,
        group: usize,
        from: u32,
        computed: Computed,
    ) -> impl Iterator<Item = u32> + use<> {
        let shape = self.instance.groups[group];
        let (size, hit_tokens) = (shape.tokens_per_block, self.hit_tokens);
        (from / size..self.hashed(computed.end) / size).filter(move |position| {
            let (start, end) = (u64::from(position * size), u64::from((position + 1) * size));
            let next_hit = end.next_multiple_of(hit_tokens.into());
            match shape.kind {
                GroupKind::Full => true,
                GroupKind::Window { .. } if shape.is_chunked => {
                    let next_hit = next_hit.try_into().unwrap_or(u32::MAX);
                    let furthest = computed.first.max(computed.step_start).max(next_hit);
                    end > shape.first_read(furthest).into()
                }
                GroupKind::Window { tokens } => {
                    let window = u64::from(tokens);
                    let whole = start + window > computed.first.into();
                    let kept = end + window > computed.step_start.into();
                    whole && kept && end + window > next_hit
                }
                _ => computed.state_settled && end == u64::from(computed.end) && end == next_hit,
            }
        })
    }

    /// The block that a snapshot is, if a hit could end there.
    pub fn key_of(&self, snapshot: Snapshot) -> Option<Key> {
        let Snapshot { group, tokens, .. } = snapshot;
        let shape = self.instance.groups.get(group)?;
        let is_state = shape.kind == GroupKind::State && Some(snapshot.block) != shape.null_block;
        let position = (tokens / shape.tokens_per_block).checked_sub(1)?;
        self.key(group, position).filter(|_| is_state && tokens.is_multiple_of(self.hit_tokens))
    }

    /// Whether the block is part of the window of a hit that ends at token `end`.
    pub fn is_in_window(&self, key: &Key, end: u32) -> bool {
        self.instance.groups[key.group].is_window()
            && self.needed(key.group, 0..end).is_some_and(|blocks| blocks.contains(&key.position))
    }

    pub fn stay(&self, key: &Key) -> Stay {
        let (shape, end) =
            (self.instance.groups[key.group], self.end_token(key.group, key.position));
        match shape.kind {
            GroupKind::Full => Stay::Whole,
            GroupKind::Window { tokens } if shape.is_chunked => {
                Stay::UntilToken(shape.first_read(end - 1).saturating_add(tokens))
            }
            GroupKind::Window { tokens } => Stay::UntilToken(end.saturating_add(tokens) - 1),
            _ => Stay::OneStep,
        }
    }
}

/// Takes each side's tokens under a hash and its [`Instance::hashing`]. Unless they are equal, no
/// hash of one is a hash of the other.
pub(super) fn check_hashing(ours: (u32, String), theirs: (u32, String)) -> Result<(), String> {
    if ours.0 != theirs.0 {
        Err(format!("a block hash covers {} tokens here, but {} there", ours.0, theirs.0))
    } else if ours.1 != theirs.1 {
        Err(format!("blocks are hashed with `{:.200}` here, but `{:.200}` there", ours.1, theirs.1))
    } else {
        Ok(())
    }
}
