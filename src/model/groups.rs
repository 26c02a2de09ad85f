//! Sorts a model's layers into cache groups and sizes their blocks, as a hybrid allocator does.

use super::Arrangement;
use super::arrangement::MAX_BLOCK_TOKENS;
use super::store::{Form, Geometry, Packing, Rows, Store};
use crate::Error;
use crate::layout::{GroupKind, Slice};

/// Beside a state, vLLM makes a block of latents a multiple of this, as its decode kernels need.
const LATENT_BLOCK_MULTIPLE: u32 = 128;

/// Stores that share a block table, on all ranks.
#[derive(Clone, Debug)]
pub(super) struct CacheGroup {
    pub kind: GroupKind,
    /// That of rank 0.
    pub slice: Slice,
    /// On one rank.
    pub tokens_per_block: u32,
    pub tokens_per_kernel_block: u32,
    /// Each with the number of its layer, in order.
    pub stores: Vec<(usize, Store)>,
}

/// The groups of `geometry`, full attention first.
///
/// Groups take their blocks from one pool, so a block wastes least when all are about as large.
/// Each kind of layer is therefore dealt out into groups with no more layers than the first has.
pub(super) fn groups(geometry: &Geometry, at: &Arrangement) -> Result<Vec<CacheGroup>, Error> {
    let classes = classes(geometry);
    let unit_bytes: Vec<_> =
        classes.iter().map(|class| unit_bytes(&class[0][0].1, at.tp)).collect::<Result<_, _>>()?;
    let sizes = BlockSizes::new(geometry, at, &classes, &unit_bytes)?;

    let mut groups = Vec::new();
    for (class, unit_bytes) in classes.iter().zip(unit_bytes) {
        let first = &class[0][0].1;
        let (tokens_per_block, tokens_per_kernel_block) = sizes.of(first, unit_bytes);
        let count = class.len().div_ceil(classes[0].len());
        let slice = match first.kind {
            GroupKind::Full if at.dcp > 1 => {
                Slice { rank: 0, ranks: at.dcp, interleave: at.interleave }
            }
            _ => Slice::WHOLE,
        };
        groups.extend((0..count).map(|nth| CacheGroup {
            kind: first.kind,
            slice,
            tokens_per_block,
            tokens_per_kernel_block,
            stores: class.iter().skip(nth).step_by(count).flatten().cloned().collect(),
        }));
    }
    groups.iter().try_for_each(|group| group.check(at.tp))?;
    Ok(groups)
}

/// Stores that could share a table, by layer.
type Class = Vec<Vec<(usize, Store)>>;

fn classes(geometry: &Geometry) -> Vec<Class> {
    let key = |store: &Store| (store.kind, store.tokens_per_block);
    let mut classes = Vec::<Vec<(usize, Store)>>::new();
    for (layer, stores) in geometry.layers.iter().enumerate() {
        for store in stores {
            match classes.iter_mut().find(|class| key(&class[0].1) == key(store)) {
                Some(class) => class.push((layer, store.clone())),
                None => classes.push(vec![(layer, store.clone())]),
            }
        }
    }
    classes.sort_by_key(|class| class[0].1.kind != GroupKind::Full);
    let by_layer = |class: Vec<_>| {
        class.chunk_by(|a: &(usize, Store), b| a.0 == b.0).map(<[_]>::to_vec).collect()
    };
    classes.into_iter().map(by_layer).collect()
}

/// What one rank keeps of a store: for a token, or for a whole state.
fn unit_bytes(store: &Store, tp: u32) -> Result<u64, Error> {
    match &store.form {
        Form::Rows(rows) => {
            Ok(u64::from(rows.units().shard(0, tp)?.len) * u64::from(rows.row_bytes))
        }
        Form::State(state) => state.bytes_per_rank(tp),
    }
}

struct BlockSizes {
    tokens_per_block: u32,
    tokens_per_kernel_block: Option<u32>,
    /// Bytes a token in the widest attention layer, if narrower ones take more tokens to match.
    widest_token_bytes: Option<u64>,
}

impl BlockSizes {
    fn new(
        geometry: &Geometry,
        at: &Arrangement,
        classes: &[Class],
        unit_bytes: &[u64],
    ) -> Result<Self, Error> {
        let tokens_per_kernel_block = at.tokens_per_kernel_block;
        if let Some(tokens_per_block) = at.tokens_per_block {
            return Ok(Self {
                tokens_per_block,
                tokens_per_kernel_block,
                widest_token_bytes: None,
            });
        }
        let largest = |chosen: fn(&Store) -> bool| {
            let sized = classes.iter().zip(unit_bytes);
            sized.filter(|(class, _)| chosen(&class[0][0].1)).map(|(_, bytes)| *bytes).max()
        };
        let widest_token_bytes = largest(is_key_value);
        let kernel = tokens_per_kernel_block.unwrap_or(geometry.tokens_per_block);
        let (token_bytes, multiple) = match widest_token_bytes {
            Some(bytes) => (Some(bytes), kernel),
            None => (
                largest(|store| store.kind == GroupKind::Full),
                LATENT_BLOCK_MULTIPLE.next_multiple_of(kernel),
            ),
        };
        let Some((token_bytes, state_bytes)) =
            token_bytes.zip(largest(|store| store.kind == GroupKind::State))
        else {
            let tokens_per_block = geometry.tokens_per_block.next_multiple_of(kernel);
            return Ok(Self { tokens_per_block, tokens_per_kernel_block, widest_token_bytes });
        };
        // An attention page grows, by whole kernel blocks, until a state fits in it.
        let tokens = state_bytes.div_ceil(token_bytes).next_multiple_of(multiple.into());
        if tokens > MAX_BLOCK_TOKENS.into() {
            return Err(Error::config(format!(
                "a state of {state_bytes} bytes would need blocks of {tokens} tokens; \
                 give a block size of at most {MAX_BLOCK_TOKENS}"
            )));
        }
        Ok(Self {
            tokens_per_block: tokens as u32,
            tokens_per_kernel_block: Some(kernel),
            widest_token_bytes,
        })
    }

    /// Tokens in a block and in a kernel block of `store`.
    fn of(&self, store: &Store, token_bytes: u64) -> (u32, u32) {
        if let Some(fixed) = store.tokens_per_block {
            return (fixed, fixed);
        }
        if store.kind == GroupKind::State {
            return (self.tokens_per_block, self.tokens_per_block);
        }
        let matched = (self.widest_token_bytes)
            .filter(|widest| widest.is_multiple_of(token_bytes))
            .map(|widest| widest / token_bytes * u64::from(self.tokens_per_block))
            .filter(|tokens| *tokens <= MAX_BLOCK_TOKENS.into());
        let tokens = matched.map_or(self.tokens_per_block, |tokens| tokens as u32);
        (tokens, self.tokens_per_kernel_block.unwrap_or(tokens))
    }
}

fn is_key_value(store: &Store) -> bool {
    matches!(store.form, Form::Rows(Rows { packing: Packing::KeyValue { .. }, .. }))
}

impl CacheGroup {
    /// The request's tokens that one entry of a table stands for.
    pub fn tokens_per_entry(&self) -> u32 {
        self.tokens_per_block * self.slice.ranks
    }

    fn check(&self, tp: u32) -> Result<(), Error> {
        let (block, kernel) = (self.tokens_per_block, self.tokens_per_kernel_block);
        if !block.is_multiple_of(kernel) {
            return Err(Error::config(format!(
                "a block of {block} tokens is not a whole number of kernel blocks of {kernel}"
            )));
        }
        let Slice { ranks, interleave, .. } = self.slice;
        if !block.is_multiple_of(interleave) {
            return Err(Error::config(format!(
                "an interleave of {interleave} does not divide a block of {block} tokens"
            )));
        }
        for (layer, store) in &self.stores {
            let Form::Rows(rows) = store.form else { continue };
            if ranks > 1 && !tp.is_multiple_of(rows.heads.saturating_mul(ranks)) {
                return Err(Error::config(format!(
                    "layer {layer} has {0} KV heads, and only ranks with the same head share out \
                     its tokens; DCP size {ranks} needs a TP size that is a multiple of {0} x \
                     {ranks}, not {tp}",
                    rows.heads
                )));
            }
            if !kernel.is_multiple_of(rows.tokens_per_row) {
                return Err(Error::config(format!(
                    "layer {layer} keeps a row for each {0} tokens, so the block size must be a \
                     multiple of {0}, not {kernel}",
                    rows.tokens_per_row
                )));
            }
        }
        Ok(())
    }
}
