//! From an array's shape and strides to the parts of a layout. Offsets are from the array's start.

use kvferry::layout::{Part, Span, Strides};

/// Why an array cannot be what it is said to be.
type Result<T> = std::result::Result<T, String>;

/// An array's geometry.
pub struct View {
    pub dtype: String,
    pub item_bytes: u64,
    pub shape: Vec<u64>,
    /// In bytes.
    pub strides: Vec<u64>,
}

impl View {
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
#[derive(Clone, Copy)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    const ONLY: Self = Self { index: 0, count: 1 };

    /// Each run of `replicas` ranks holds one shard.
    pub fn of(rank: u32, ranks: u32, replicas: u32) -> Result<Self> {
        if replicas == 0 || !ranks.is_multiple_of(replicas) {
            return Err(format!("has {replicas} replicas, which does not divide {ranks} ranks"));
        }
        Ok(Self { index: rank / replicas, count: ranks / replicas })
    }

    /// Its stretch of an axis of which it holds `len`.
    fn span(self, len: u64) -> Result<Span> {
        let total = narrow(len.saturating_mul(self.count.into()))?;
        let len = narrow(len)?;
        Ok(Span { start: self.index * len, len, total })
    }
}

fn narrow(count: u64) -> Result<u32> {
    u32::try_from(count).map_err(|_| format!("has an axis of {count}; the limit is 2^32"))
}

/// One layer's parts, and how many blocks its array holds.
pub struct Layer {
    pub parts: Vec<Part>,
    pub blocks: u64,
}

/// A layer's KV as `[kernel blocks, heads, cells, content]`.
pub struct Attention<'a> {
    pub tokens_per_block: u32,
    pub tokens_per_cell: u32,
    /// Names the packing of a page that is not what its shape says.
    pub opaque: Option<&'a str>,
}

pub fn attention(name: &str, view: &View, shard: Shard, layer: &Attention) -> Result<Layer> {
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

/// A recurrent state as `[blocks, channels, ...]`.
pub fn state(name: &str, view: &View, shard: Shard) -> Result<Layer> {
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
    let (len, total) = (narrow(view.item_bytes)?, narrow(rows * view.item_bytes)?);
    let row = |row: u64| {
        let mut part = part.clone().at(0, row * view.strides[2]);
        part.cell = Span { start: row as u32 * len, len, total };
        part
    };
    Ok(Layer { parts: (0..rows).map(row).collect(), blocks })
}

/// One of the states that vLLM packs into a page.
pub struct PackedState {
    pub dtype: String,
    pub item_bytes: u64,
    pub shape: Vec<u64>,
}

/// A layer's states, packed one after another into pages of bytes `[blocks, 1, 1, bytes]`.
pub struct Mamba<'a> {
    /// The name of vLLM's back end for the layer.
    pub mixer: &'a str,
    pub states: &'a [PackedState],
    pub alignment_bytes: u64,
    /// Whether the conv state is `[channels, rows]`, and not `[rows, channels]`.
    pub conv_channels_first: bool,
    /// Whether Mamba2's B and C have one group, which every rank then holds whole.
    pub one_group: bool,
}

pub fn mamba(name: &str, pages: &View, shard: Shard, layer: &Mamba) -> Result<Layer> {
    let (&[blocks, 1, 1, _], Some(page_bytes)) = (&pages.shape[..], pages.shape.get(3)) else {
        return Err(format!("has shape {:?}; it must be [blocks, 1, 1, bytes]", pages.shape));
    };
    let projections = conv_projections(layer, shard);
    let (mut parts, mut offset) = (Vec::new(), 0);
    for (index, packed) in layer.states.iter().enumerate() {
        let bytes = packed.shape.iter().fold(packed.item_bytes, |n, &len| n.saturating_mul(len));
        if bytes == 0 || bytes > (page_bytes * pages.item_bytes).saturating_sub(offset) {
            return Err(format!(
                "has pages of {page_bytes} bytes, which state {index} does not fit"
            ));
        }
        let item = packed.item_bytes;
        let mut add = |label: &str, shard, start: u64, shape: [u64; 2], strides: [u64; 2]| {
            let view = View {
                dtype: packed.dtype.clone(),
                item_bytes: item,
                shape: vec![blocks, shape[0], shape[1]],
                strides: vec![pages.strides[0], strides[0], strides[1]],
            };
            let found = state(&format!("{name}.{label}"), &view, shard)?.parts;
            parts.extend(found.into_iter().map(|part| shifted(part, 0, offset + start)));
            Ok::<_, String>(())
        };
        match (projections.as_deref(), packed.shape.as_slice()) {
            (Some(projections @ [_, ..]), &[outer, inner]) if index == 0 => {
                let (rows, strides) = if layer.conv_channels_first {
                    (inner, [inner * item, item])
                } else {
                    (outer, [item, inner * item])
                };
                let mut channel = 0;
                for &(label, channels, shard) in projections {
                    add(label, shard, channel * strides[0], [channels, rows], strides)?;
                    channel += channels;
                }
            }
            (Some(_), &[heads, ..]) => {
                add("state", shard, 0, [heads, bytes / heads / item], [bytes / heads, item])?;
            }
            // How ranks divide it is not known, so it moves whole, between equal ranks.
            _ => add(&format!("state{index}"), shard, 0, [1, bytes / item], [bytes, item])?,
        }
        offset += bytes.next_multiple_of(layer.alignment_bytes.max(1));
    }
    Ok(Layer { parts, blocks })
}

/// The projections that lie side by side in this rank's conv state, each sharded by itself, with
/// their channels. `None` for a layer whose states are not understood.
fn conv_projections(layer: &Mamba, shard: Shard) -> Option<Vec<(&'static str, u64, Shard)>> {
    let shapes: Vec<&[u64]> = layer.states.iter().map(|state| state.shape.as_slice()).collect();
    let channels = |outer, inner| if layer.conv_channels_first { outer } else { inner };
    match (layer.mixer, shapes.as_slice()) {
        ("LINEAR", [[_, _, _]]) => Some(Vec::new()),
        ("SHORT_CONV", &[&[outer, inner]]) => Some(vec![("conv", channels(outer, inner), shard)]),
        (mixer @ ("MAMBA2" | "GDN_ATTN"), &[&[outer, inner], &[heads, head_size, _]]) => {
            let values = heads.checked_mul(head_size)?;
            let pair = channels(outer, inner).checked_sub(values).filter(|n| n % 2 == 0)?;
            let groups = if layer.one_group { Shard::ONLY } else { shard };
            Some(if mixer == "MAMBA2" {
                vec![
                    ("conv.x", values, shard),
                    ("conv.b", pair / 2, groups),
                    ("conv.c", pair / 2, groups),
                ]
            } else {
                vec![
                    ("conv.q", pair / 2, shard),
                    ("conv.k", pair / 2, shard),
                    ("conv.v", values, shard),
                ]
            })
        }
        _ => None,
    }
}

/// The part, moved `bytes` on and into `region`.
pub fn shifted(part: Part, region: u32, bytes: u64) -> Part {
    let offset = part.offset + bytes;
    part.at(region, offset)
}
