//! From an array's shape and strides to the parts of a layout.
//!
//! The parts lie in region 0, at offsets from the array's start. [`Layer::parts_at`] places them.

use super::{Part, Span, Strides};
use crate::error::Error;

/// Why an array cannot be what it is said to be, in words that follow its layer's name.
type Refusal = String;

fn refuse(name: &str) -> impl Fn(Refusal) -> Error {
    move |why| Error::config(format!("`{name}` {why}"))
}

/// An array's geometry.
#[derive(Clone, Debug)]
pub struct View {
    /// The element type, as [`Part::dtype`].
    pub dtype: String,
    item_bytes: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
}

impl View {
    /// An array with these axes, outermost first. Each is a length and a stride in bytes.
    pub fn new(
        dtype: impl Into<String>,
        item_bytes: u64,
        axes: impl IntoIterator<Item = (u64, u64)>,
    ) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self { dtype: dtype.into(), item_bytes, shape, strides }
    }

    /// From the first byte to just past the last.
    pub fn extent_bytes(&self) -> u64 {
        if self.shape.contains(&0) {
            return 0;
        }
        let axes = self.shape.iter().zip(&self.strides);
        axes.fold(self.item_bytes, |bytes, (len, stride)| {
            bytes.saturating_add((len - 1).saturating_mul(*stride))
        })
    }

    /// The bytes that `axes` cover, outermost first, if they cover them without a gap.
    fn dense_bytes(&self, axes: impl DoubleEndedIterator<Item = usize>) -> Option<u64> {
        axes.rev().try_fold(self.item_bytes, |bytes, axis| {
            let dense = self.shape[axis] == 1 || self.strides[axis] == bytes;
            bytes.checked_mul(self.shape[axis]).filter(|_| dense)
        })
    }
}

/// Which of the equal shards of a layer a rank holds.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// All of the layer.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// The shard of tensor-parallel `rank` of `ranks`, where each run of `replicas` ranks holds one.
    ///
    /// # Errors
    /// There is no such rank, or `replicas` does not divide `ranks`.
    pub fn of(rank: u32, ranks: u32, replicas: u32) -> Result<Self, Error> {
        if rank >= ranks {
            Err(Error::config(format!("there is no rank {rank} among {ranks} ranks")))
        } else if !ranks.is_multiple_of(replicas) {
            Err(Error::config(format!("{replicas} replicas do not divide {ranks} ranks")))
        } else {
            Ok(Self { index: rank / replicas, count: ranks / replicas })
        }
    }

    /// Its stretch of an axis of which it holds `len`.
    fn span(self, len: u64) -> Result<Span, Refusal> {
        let total = narrow(len.saturating_mul(self.count.into()))?;
        let len = narrow(len)?;
        Ok(Span { start: self.index * len, len, total })
    }
}

fn narrow(count: u64) -> Result<u32, Refusal> {
    u32::try_from(count).map_err(|_| format!("has an axis of {count}; the limit is 2^32"))
}

/// One layer's parts, and how many blocks its array holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// What a block holds of the layer.
    pub parts: Vec<Part>,
    /// How many of the scheduler's blocks the array holds.
    pub blocks: u64,
}

impl Layer {
    /// A layer's KV as `[kernel blocks, heads, cells, content]`. Where other things lie between its
    /// blocks, the first axis may be given as two: `[blocks, kernel blocks in a block, ...]`.
    ///
    /// # Errors
    /// The view has another shape or gaps in its content, or its pages do not make up a block.
    pub fn attention(
        name: &str,
        view: &View,
        shard: Shard,
        layer: &Attention<'_>,
    ) -> Result<Self, Error> {
        attention(name, view, shard, layer).map_err(refuse(name))
    }

    /// A recurrent state as `[blocks, channels, ...]`.
    ///
    /// # Errors
    /// The view has another shape, or gaps within a channel that are not those between rows.
    pub fn state(name: &str, view: &View, shard: Shard) -> Result<Self, Error> {
        state(name, view, shard).map_err(refuse(name))
    }

    /// A layer's states, packed one after another into pages `[blocks, 1, 1, bytes]`.
    ///
    /// # Errors
    /// The view has another shape, or the states do not fit a page.
    pub fn packed(
        name: &str,
        pages: &View,
        shard: Shard,
        layer: &Packed<'_>,
    ) -> Result<Self, Error> {
        packed(name, pages, shard, layer).map_err(refuse(name))
    }

    /// Its parts, for an array that starts at byte `offset` of `region`.
    pub fn parts_at(self, region: u32, offset: u64) -> impl Iterator<Item = Part> {
        self.parts.into_iter().map(move |part| {
            let offset = part.offset.saturating_add(offset);
            part.at(region, offset)
        })
    }
}

/// What an attention layer's array does not say of itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    /// Tokens that this rank holds of one of the scheduler's blocks.
    pub tokens_per_block: u32,
    /// Tokens that one cell stands for.
    pub tokens_per_cell: u32,
    /// Names the packing of a page that is not what its shape says.
    pub opaque: Option<&'a str>,
    /// How such a page lies, as [`Part::columns`].
    pub columns: &'a [u32],
}

impl Attention<'_> {
    /// Plain pages, with a cell for each token.
    pub fn new(tokens_per_block: u32) -> Self {
        Self { tokens_per_block, tokens_per_cell: 1, opaque: None, columns: &[] }
    }
}

fn attention(name: &str, view: &View, shard: Shard, layer: &Attention) -> Result<Layer, Refusal> {
    if let &[blocks, pages, _, cells, _] = view.shape.as_slice()
        && pages.saturating_mul(cells).saturating_mul(layer.tokens_per_cell.into())
            == u64::from(layer.tokens_per_block)
    {
        let axes = view.shape.iter().copied().zip(view.strides.iter().copied()).skip(1);
        let one_block = View::new(&view.dtype, view.item_bytes, axes);
        let mut parts = attention(name, &one_block, shard, layer)?.parts;
        parts.iter_mut().for_each(|part| part.strides.block = view.strides[0]);
        return Ok(Layer { parts, blocks });
    }
    let &[pages, heads, cells, _] = view.shape.as_slice() else {
        return Err(format!(
            "has shape {:?}; it must be [blocks, heads, tokens, content]",
            view.shape
        ));
    };
    let content = view.dense_bytes(3..4).ok_or("is not contiguous along its last axis")?;
    let page_tokens = narrow(cells.saturating_mul(layer.tokens_per_cell.into()))?;
    if layer.tokens_per_block == 0 || !layer.tokens_per_block.is_multiple_of(page_tokens) {
        return Err(format!(
            "has pages of {page_tokens} tokens, which do not make up blocks of {}",
            layer.tokens_per_block
        ));
    }
    let kernel_blocks = layer.tokens_per_block / page_tokens;
    let strides = Strides {
        block: view.strides[0].saturating_mul(kernel_blocks.into()),
        kernel_block: view.strides[0],
        shard: view.strides[1],
        token: view.strides[2],
    };
    let cell = Span::whole(narrow(content)?);
    let mut part = Part::new(name, &view.dtype, shard.span(heads)?, cell, strides);
    part.kernel_blocks = kernel_blocks;
    part.tokens_per_cell = layer.tokens_per_cell;
    part.columns = layer.columns.into();

    if let Some(packing) = layer.opaque {
        let (slots, slot_bytes) =
            match (view.dense_bytes(2..4), view.dense_bytes([2, 1, 3].into_iter())) {
                (Some(head_bytes), _) => (heads, head_bytes),
                (None, Some(page_bytes)) => (1, page_bytes),
                (None, None) => return Err("is packed, but its pages are not contiguous".into()),
            };
        part.opaque = Some(format!("{packing} {heads}x{cells}x{content}"));
        part.shard = shard.span(slots)?;
        part.cell = Span::whole(narrow(slot_bytes)?);
        part.tokens_per_cell = page_tokens;
    }
    Ok(Layer { parts: vec![part], blocks: pages / u64::from(kernel_blocks) })
}

fn state(name: &str, view: &View, shard: Shard) -> Result<Layer, Refusal> {
    let (&[blocks, channels, ..], &[block, channel, ..]) = (&view.shape[..], &view.strides[..])
    else {
        return Err(format!("has shape {:?}; it must be [blocks, channels, ...]", view.shape));
    };
    let strides = Strides { block, shard: channel, ..Strides::default() };
    let part = Part::new(name, &view.dtype, shard.span(channels)?, Span::whole(0), strides);
    if let Some(bytes) = view.dense_bytes(2..view.shape.len()) {
        let mut part = part;
        part.cell = Span::whole(narrow(bytes)?);
        return Ok(Layer { parts: vec![part], blocks });
    }

    // A conv state stored row by row: each row is a view of its own.
    const MOST_ROWS: u64 = 256;
    let &[_, _, rows @ ..=MOST_ROWS] = view.shape.as_slice() else {
        return Err("is not contiguous after its channel axis".into());
    };
    let (len, total) = (narrow(view.item_bytes)?, narrow(rows.saturating_mul(view.item_bytes))?);
    let row = |row: u64| {
        let mut part = part.clone().at(0, row.saturating_mul(view.strides[2]));
        part.cell = Span { start: row as u32 * len, len, total };
        part
    };
    Ok(Layer { parts: (0..rows).map(row).collect(), blocks })
}

/// One of the states in a page.
#[derive(Clone, Debug)]
pub struct PackedState {
    /// The element type, as [`Part::dtype`].
    pub dtype: String,
    /// The size of an element.
    pub item_bytes: u64,
    /// Its shape on this rank. It has no gaps.
    pub shape: Vec<u64>,
}

/// A run of a conv state's channels that ranks divide by itself.
#[derive(Clone, Debug)]
pub struct Projection {
    /// Its part is named after the layer, a dot and this.
    pub label: String,
    /// How many of its channels this rank holds.
    pub channels: u64,
    /// Whether every rank holds all of them.
    pub replicated: bool,
}

/// How a recurrent layer's states lie in a page.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Packed<'a> {
    /// The states, in order.
    pub states: &'a [PackedState],
    /// Each state starts at a multiple of this.
    pub alignment_bytes: u64,
    /// The projections that make up the first state, if that is a conv state, and otherwise an
    /// empty list. Ranks divide the other states along their first axis. With `None`, how they
    /// divide the states is not known, so each moves whole, between equal ranks.
    pub projections: Option<&'a [Projection]>,
    /// Whether the conv state is `[channels, rows]`, and not `[rows, channels]`.
    pub conv_channels_first: bool,
}

impl<'a> Packed<'a> {
    /// States that lie without padding, and move whole.
    pub fn new(states: &'a [PackedState]) -> Self {
        Self { states, alignment_bytes: 1, projections: None, conv_channels_first: true }
    }
}

fn packed(name: &str, pages: &View, shard: Shard, layer: &Packed) -> Result<Layer, Refusal> {
    let &[blocks, 1, 1, page_items] = pages.shape.as_slice() else {
        return Err(format!("has shape {:?}; it must be [blocks, 1, 1, bytes]", pages.shape));
    };
    let page_bytes = page_items.saturating_mul(pages.item_bytes);
    let (mut parts, mut offset) = (Vec::new(), 0);
    for (index, packed) in layer.states.iter().enumerate() {
        let bytes = packed.shape.iter().fold(packed.item_bytes, |n, &len| n.saturating_mul(len));
        if bytes == 0 || bytes > page_bytes.saturating_sub(offset) {
            return Err(format!(
                "has pages of {page_bytes} bytes, which state {index} does not fit"
            ));
        }
        let item = packed.item_bytes;
        let mut add = |label: &str, shard, start: u64, axes: [(u64, u64); 2]| {
            let view =
                View::new(&packed.dtype, item, [(blocks, pages.strides[0]), axes[0], axes[1]]);
            let found = state(&format!("{name}.{label}"), &view, shard)?;
            parts.extend(found.parts_at(0, offset + start));
            Ok::<_, Refusal>(())
        };
        match (layer.projections, packed.shape.as_slice()) {
            (Some(projections @ [_, ..]), shape) if index == 0 => {
                let ((channels, stride), rows) = match (shape, layer.conv_channels_first) {
                    (&[channels, rows], true) => ((channels, rows * item), (rows, item)),
                    (&[rows, channels], false) => ((channels, item), (rows, channels * item)),
                    _ => return Err(format!("has a conv state of {shape:?}; it needs two axes")),
                };
                let listed = projections.iter().map(|it| it.channels).fold(0, u64::saturating_add);
                if listed != channels {
                    return Err(format!(
                        "has {channels} conv channels, but projections of {listed}"
                    ));
                }
                let mut first = 0;
                for Projection { label, channels, replicated } in projections {
                    let shard = if *replicated { Shard::WHOLE } else { shard };
                    add(label, shard, first * stride, [(*channels, stride), rows])?;
                    first += channels;
                }
            }
            (Some(_), &[heads, ..]) => {
                add("state", shard, 0, [(heads, bytes / heads), (bytes / heads / item, item)])?;
            }
            _ => add(&format!("state{index}"), shard, 0, [(1, bytes), (bytes / item, item)])?,
        }
        let padded = bytes.checked_next_multiple_of(layer.alignment_bytes.max(1));
        offset = offset.saturating_add(padded.unwrap_or(u64::MAX));
    }
    Ok(Layer { parts, blocks })
}

#[cfg(test)]
mod tests;
