//! What one rank keeps of one store in one block, and the parts that describe it.

use super::groups::CacheGroup;
use super::store::{Form, Packing, Rows, State, Store};
use super::{Arrangement, AxisOrder, ConvOrder, KvPlacement};
use crate::Error;
use crate::layout::{Part, Span, Strides};

/// The bytes that are placed as a unit in every block.
pub(super) struct Page {
    /// How many equal slices an axis order may spread out; 1 for a state.
    pub heads: u64,
    /// Bytes in one of them, with padding.
    pub head_bytes: u64,
    /// With offsets from the page's start, and no stride between blocks yet.
    pub parts: Vec<Part>,
}

impl Page {
    pub fn bytes(&self) -> u64 {
        self.heads * self.head_bytes
    }
}

/// The pages of `store` on TP rank `rank`: one, or two when keys and values lie apart.
pub(super) fn pages(
    (layer, store): &(usize, Store),
    group: &CacheGroup,
    at: &Arrangement,
    rank: u32,
) -> Result<Vec<Page>, Error> {
    let name = format!("layers.{layer}.{}", store.name);
    let rows = match &store.form {
        Form::State(state) => return Ok(vec![state_page(&name, state, at, rank)?]),
        Form::Rows(rows) => rows,
    };
    let heads = rows.units().shard(rank, at.tp)?;
    let total = rows.row_bytes;
    let pieces = match (rows.packing, at.kv) {
        (Packing::KeyValue { key_bytes }, KvPlacement::Apart) => {
            let pieces = [(0, key_bytes), (key_bytes, total - key_bytes)];
            pieces.map(|(start, len)| Span { start, len, total }).into()
        }
        _ => vec![Span::whole(total)],
    };
    pieces.into_iter().map(|cell| rows_page(&name, rows, heads, cell, group, at.order)).collect()
}

fn rows_page(
    name: &str,
    rows: &Rows,
    shard: Span,
    cell: Span,
    group: &CacheGroup,
    order: AxisOrder,
) -> Result<Page, Error> {
    let kernel_blocks = group.tokens_per_block / group.tokens_per_kernel_block;
    let row_count = u64::from(group.tokens_per_kernel_block / rows.tokens_per_row);
    let (heads, row) = (u64::from(shard.len), u64::from(cell.len));
    let strip = (row_count * row).next_multiple_of(rows.page_multiple_bytes.into());
    let (kernel_block, token, head) = match order {
        AxisOrder::Lbhn | AxisOrder::Blhn => (heads * strip, row, strip),
        AxisOrder::Lbnh | AxisOrder::Blnh => (heads * strip, heads * row, row),
        // Here the heads of a page lie far apart, and placement decides how far.
        AxisOrder::Lhbn | AxisOrder::Bhln => (strip, row, 0),
    };
    let strides = Strides { block: 0, kernel_block, token, shard: head };
    let mut part = Part::new(name, rows.dtype.name(), shard, cell, strides);
    part.kernel_blocks = kernel_blocks;
    part.tokens_per_cell = rows.tokens_per_row;

    let parts = match rows.packing {
        Packing::Plain | Packing::KeyValue { .. } => vec![part],
        Packing::ScalesLast { scale_bytes } => {
            let view = |start, len: u32| {
                let mut view = part.clone().at(0, row_count * u64::from(start));
                view.cell = Span { start, len, ..cell };
                view.strides.token = len.into();
                view
            };
            let value_bytes = cell.len - scale_bytes;
            vec![view(0, value_bytes), view(value_bytes, scale_bytes)]
        }
        Packing::Opaque(packing) => {
            let payload = u32::try_from(row_count * row).map_err(|_| {
                Error::config(format!("a page of {name} exceeds 4 GiB; give a smaller block size"))
            })?;
            part.opaque = Some(packing.to_owned());
            part.cell = Span::whole(payload);
            part.tokens_per_cell = group.tokens_per_kernel_block;
            part.strides.token = strip;
            vec![part]
        }
    };
    Ok(Page { heads, head_bytes: u64::from(kernel_blocks) * strip, parts })
}

/// The conv state, whose channels are this rank's share of each projection, then the heads' states.
fn state_page(name: &str, state: &State, at: &Arrangement, rank: u32) -> Result<Page, Error> {
    let shards = state.projections.iter().map(|projection| projection.shard(rank, at.tp));
    let shards = shards.collect::<Result<Vec<_>, _>>()?;
    let channels: u32 = shards.iter().map(|shard| shard.len).sum();
    let element = state.conv_dtype.bytes();
    let total = state.conv_rows * element;
    // Stored by rows, each channel's past inputs are apart, and each row is a view of its own.
    let len = match at.conv {
        ConvOrder::RowsFirst => element,
        ConvOrder::ChannelsFirst => total,
    };
    let every = |bytes: u32| Strides { shard: bytes.into(), ..Strides::default() };

    let (mut parts, mut offset) = (Vec::new(), 0);
    for start in (0..total).step_by(len as usize) {
        for (projection, &shard) in state.projections.iter().zip(&shards) {
            let name = format!("{name}.conv.{}", projection.name);
            let cell = Span { start, len, total };
            parts.push(
                Part::new(name, state.conv_dtype.name(), shard, cell, every(len)).at(0, offset),
            );
            offset += u64::from(shard.len) * u64::from(len);
        }
    }
    let heads = state.heads.shard(rank, at.tp)?;
    let cell = Span::whole(state.head_bytes);
    parts.push(Part::new(name, state.dtype.name(), heads, cell, every(cell.len)).at(0, offset));
    Ok(Page { heads: 1, head_bytes: state.bytes(channels, heads.len), parts })
}
