//! What each layer keeps, before it is sharded or placed in memory.

use super::{DtypeSource, KvDtype};
use crate::Error;
use crate::layout::{GroupKind, Span};

/// A whole model's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    pub family: &'static str,
    pub kv_dtype: KvDtype,
    pub kv_dtype_source: DtypeSource,
    /// The block size that its kernels prefer.
    pub tokens_per_block: u32,
    /// Empty for a layer that keeps nothing.
    pub layers: Vec<Vec<Store>>,
}

/// One thing that a layer keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Store {
    pub name: &'static str,
    pub kind: GroupKind,
    /// A block size that the model's code fixes, whatever the scheduler's.
    pub tokens_per_block: Option<u32>,
    pub form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Rows(Rows),
    State(State),
}

/// A cache that grows by a row for each head as tokens arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rows {
    pub heads: u32,
    pub dtype: KvDtype,
    pub row_bytes: u32,
    pub tokens_per_row: u32,
    pub packing: Packing,
    /// A kernel block is padded to a multiple of this.
    pub page_multiple_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// One vector.
    Plain,
    /// A key, then a value.
    KeyValue { key_bytes: u32 },
    /// Each row's last bytes are a scale, and the scales stand together at the page's end.
    ScalesLast { scale_bytes: u32 },
    /// Known only to the kernel of that name.
    Opaque(&'static str),
}

/// A recurrent state, and the last inputs of the convolution before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct State {
    pub projections: [Projection; 3],
    pub conv_rows: u32,
    pub conv_dtype: KvDtype,
    pub heads: Units,
    pub head_bytes: u32,
    pub dtype: KvDtype,
}

/// Channels of a convolution that are sharded by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Projection {
    pub name: &'static str,
    pub units: Units,
    pub channels_per_unit: u32,
}

/// Heads or groups, which tensor parallelism deals out whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Units {
    pub noun: &'static str,
    pub count: u32,
    /// Whether several ranks share one when there are too few.
    pub replicate: bool,
}

impl Store {
    pub fn rows(name: &'static str, kind: GroupKind, rows: Rows) -> Self {
        Self { name, kind, tokens_per_block: None, form: Form::Rows(rows) }
    }

    pub fn state(state: State) -> Self {
        Self {
            name: "state",
            kind: GroupKind::State,
            tokens_per_block: None,
            form: Form::State(state),
        }
    }

    /// Payload of all heads while it keeps `tokens`.
    pub fn bytes(&self, tokens: u64) -> u64 {
        match &self.form {
            Form::Rows(rows) => {
                let rows_per_head = tokens.div_ceil(rows.tokens_per_row.into());
                u64::from(rows.heads) * u64::from(rows.row_bytes) * rows_per_head
            }
            Form::State(state) => {
                let channels = state.projections.map(|p| p.units.count * p.channels_per_unit);
                state.bytes(channels.iter().sum(), state.heads.count)
            }
        }
    }
}

impl Rows {
    /// One vector of `elements` a token, the same on every rank.
    pub fn vector(elements: u32, dtype: KvDtype) -> Self {
        Self {
            heads: 1,
            dtype,
            row_bytes: elements * dtype.bytes(),
            tokens_per_row: 1,
            packing: Packing::Plain,
            page_multiple_bytes: 1,
        }
    }

    pub fn units(&self) -> Units {
        Units { noun: "KV heads", count: self.heads, replicate: true }
    }
}

impl State {
    pub fn bytes_per_rank(&self, tp: u32) -> Result<u64, Error> {
        let channels = self.projections.iter().map(|projection| Ok(projection.shard(0, tp)?.len));
        Ok(self.bytes(channels.sum::<Result<_, Error>>()?, self.heads.shard(0, tp)?.len))
    }

    /// Bytes of a share with that many conv channels and state heads.
    pub fn bytes(&self, channels: u32, heads: u32) -> u64 {
        u64::from(channels) * u64::from(self.conv_rows * self.conv_dtype.bytes())
            + u64::from(heads) * u64::from(self.head_bytes)
    }
}

impl Projection {
    /// The channels on rank `rank` of `tp`.
    pub fn shard(&self, rank: u32, tp: u32) -> Result<Span, Error> {
        let (Span { start, len, total }, each) =
            (self.units.shard(rank, tp)?, self.channels_per_unit);
        Ok(Span { start: start * each, len: len * each, total: total * each })
    }
}

impl Units {
    /// Those on rank `rank` of `tp`. Neighbouring ranks are replicas of one another.
    pub fn shard(&self, rank: u32, tp: u32) -> Result<Span, Error> {
        let Self { noun, count: total, replicate } = *self;
        Span::shard(total, rank, tp).ok().filter(|_| replicate || tp <= total).ok_or_else(|| {
            let or_multiple = if replicate { ", or be a multiple of it" } else { "" };
            Error::config(format!(
                "TP size {tp} does not divide the {total} {noun}; \
                 it must divide {total}{or_multiple}"
            ))
        })
    }
}
