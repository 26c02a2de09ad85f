//! Models and the ways in which an instance may lay them out, as plain six-dimensional arrays.

use std::ops::Range;

use kvferry_engine::layout::{self, BlockId, Group, GroupKind, Layout, Part, Span, Strides};

use self::Dim::{Block, Head, Kernel, Layer, Slice, Token};

/// What every layer of some kind keeps.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: &'static str,
    pub kind: GroupKind,
    pub layers: Range<u32>,
    pub heads: u32,
    /// K and V, or the rows of a conv state.
    pub slices: u32,
    pub slice_bytes: u32,
    pub tokens_per_cell: u32,
    pub opaque: bool,
    /// Describes each kernel block as one opaque page, and with `true` its slices as columns.
    pub packed: Option<bool>,
}

impl Tensor {
    /// Two layers of full attention.
    pub fn attention(heads: u32, head_bytes: u32) -> Self {
        Self {
            name: "kv",
            kind: GroupKind::Full,
            layers: 0..2,
            heads,
            slices: 2,
            slice_bytes: head_bytes,
            tokens_per_cell: 1,
            opaque: false,
            packed: None,
        }
    }

    pub fn window(tokens: u32) -> Self {
        Self { name: "window", kind: GroupKind::Window { tokens }, ..Self::attention(1, 4) }
    }

    /// One vector per token, the same on every rank.
    pub fn latent(name: &'static str, bytes: u32) -> Self {
        Self { name, slices: 1, ..Self::attention(1, bytes) }
    }

    pub fn opaque(name: &'static str, page_tokens: u32, page_bytes: u32) -> Self {
        Self { tokens_per_cell: page_tokens, opaque: true, ..Self::latent(name, page_bytes) }
    }

    pub fn state(name: &'static str, heads: u32, head_bytes: u32) -> Self {
        Self { kind: GroupKind::State, heads, ..Self::latent(name, head_bytes) }
    }

    /// Three rows of two-byte channels.
    pub fn conv(name: &'static str, channels: u32) -> Self {
        Self { slices: 3, ..Self::state(name, channels, 2) }
    }

    pub fn layers(self, layers: Range<u32>) -> Self {
        Self { layers, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    Layer,
    Block,
    Kernel,
    Head,
    Token,
    Slice,
}

/// Slowest first.
pub type Order = [Dim; 6];

pub const HEAD_MAJOR: Order = [Layer, Block, Kernel, Head, Token, Slice];
pub const TOKEN_MAJOR: Order = [Layer, Block, Kernel, Token, Head, Slice];
/// K before V in each page; a conv state as rows of channels.
pub const SLICE_MAJOR: Order = [Layer, Block, Kernel, Slice, Token, Head];
pub const SIX_ORDERS: [Order; 6] = [
    HEAD_MAJOR,
    TOKEN_MAJOR,
    [Layer, Head, Block, Kernel, Token, Slice],
    [Block, Kernel, Layer, Head, Token, Slice],
    [Block, Kernel, Layer, Token, Head, Slice],
    [Block, Kernel, Head, Layer, Token, Slice],
];

/// The tensors that share a block table.
#[derive(Clone, Debug)]
pub struct Table {
    pub kind: GroupKind,
    /// Over all the ranks that share them.
    pub tokens_per_block: u32,
    pub kernel_blocks: u32,
    /// The side's context ranks take this many tokens in turn. With `None`, each has them all.
    pub interleave: Option<u32>,
    pub tensors: Vec<Tensor>,
}

/// An instance: the producer or the consumer.
#[derive(Clone, Debug)]
pub struct Side {
    pub tp: u32,
    /// The ranks that stand in for each of those.
    pub context: u32,
    /// The first layer of each pipeline stage.
    pub stages: Vec<u32>,
    pub tables: Vec<Table>,
    pub order: Order,
    /// Describes each slice as a view of its own, even where they lie together.
    pub slices_apart: bool,
    /// Unused bytes after each step along each `Dim`.
    pub padding: [u64; 6],
    /// Lays all groups over the same pages, whose size is rounded up to a multiple of this.
    pub overlay: Option<u64>,
    pub pool: u32,
    pub null_block: Option<BlockId>,
}

impl Side {
    /// One head-major group of blocks of 16 tokens for each kind of tensor; block 0 is null.
    pub fn new(model: &[Tensor], tp: u32) -> Self {
        let table = |tensors: &[Tensor]| Table {
            kind: tensors[0].kind,
            tokens_per_block: 16,
            kernel_blocks: 1,
            interleave: None,
            tensors: tensors.to_vec(),
        };
        Self {
            tp,
            context: 1,
            stages: vec![0],
            tables: model.chunk_by(|a, b| a.kind == b.kind).map(table).collect(),
            order: HEAD_MAJOR,
            slices_apart: false,
            padding: [0; 6],
            overlay: None,
            pool: 16,
            null_block: Some(0),
        }
    }

    pub fn blocks(mut self, tokens_per_block: u32, kernel_blocks: u32) -> Self {
        for table in &mut self.tables {
            (table.tokens_per_block, table.kernel_blocks) = (tokens_per_block, kernel_blocks);
        }
        self
    }

    /// Shares out the tokens, so that each rank keeps as many of a block as there were.
    pub fn context(mut self, ranks: u32, interleave: u32) -> Self {
        for table in self.tables.iter_mut().filter(|table| table.kind != GroupKind::State) {
            table.tokens_per_block *= ranks;
            table.interleave = Some(interleave);
        }
        Self { context: ranks, ..self }
    }

    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    pub fn pool(self, pool: u32) -> Self {
        Self { pool, ..self }
    }

    pub fn overlay(self, page_multiple: u64) -> Self {
        Self { overlay: Some(page_multiple), ..self }
    }

    pub fn layouts(&self) -> Vec<Layout> {
        self.ranks().into_iter().map(|rank| rank.layout).collect()
    }

    pub fn ranks(&self) -> Vec<Rank> {
        (0..self.context * self.tp * self.stages.len() as u32).map(|rank| self.rank(rank)).collect()
    }

    pub fn rank(&self, rank: u32) -> Rank {
        let (mut arrays, context_rank) = (self.arrays(rank / self.context), rank % self.context);
        let region_lens = match self.overlay {
            Some(multiple) => vec![self.share_pages(&mut arrays, multiple)],
            None => arrays.iter().map(|array| array.bytes).collect(),
        };
        let group = |(index, table): (usize, &Table)| {
            let members = arrays.iter().filter(|array| array.table == index);
            let parts = members.flat_map(|array| self.parts(array)).collect();
            let mut group = Group::new(table.kind, table.tokens_per_block, self.pool, parts);
            group.null_block = self.null_block;
            if let Some(interleave) = table.interleave {
                group.slice = layout::Slice { rank: context_rank, ranks: self.context, interleave };
            }
            group
        };
        let layout = Layout::new("model", self.tables.iter().enumerate().map(group).collect());
        Rank { layout, arrays, region_lens, context_rank }
    }

    fn arrays(&self, rank: u32) -> Vec<Array> {
        let stage = (rank / self.tp) as usize;
        let stage = self.stages[stage]..self.stages.get(stage + 1).copied().unwrap_or(u32::MAX);
        let mut arrays = Vec::new();
        for (index, table) in self.tables.iter().enumerate() {
            for tensor in &table.tensors {
                let layers = tensor.layers.start.max(stage.start)..tensor.layers.end.min(stage.end);
                if !layers.is_empty() {
                    let array = self.array(index, tensor.clone().layers(layers), rank % self.tp);
                    arrays.push(Array { region: arrays.len(), ..array });
                }
            }
        }
        arrays
    }

    fn array(&self, table: usize, tensor: Tensor, tp_rank: u32) -> Array {
        let Table { tokens_per_block, kernel_blocks, interleave, .. } = self.tables[table];
        let cells =
            tokens_per_block / interleave.map_or(1, |_| self.context) / tensor.tokens_per_cell;
        let (kernels, cells) = match tensor.kind {
            GroupKind::State => (1, 1),
            _ if tensor.opaque => (cells, 1),
            _ => (kernel_blocks, cells / kernel_blocks),
        };
        let (layers, heads) = (tensor.layers.len() as u32, (tensor.heads / self.tp).max(1));
        let shape = [layers, self.pool, kernels, heads, cells, tensor.slices];
        let (mut steps, mut bytes) = ([0; 6], u64::from(tensor.slice_bytes));
        for dim in self.order.into_iter().rev() {
            if dim != Block || self.overlay.is_none() {
                steps[dim as usize] = bytes + self.padding[dim as usize];
                bytes = steps[dim as usize] * u64::from(shape[dim as usize]);
            }
        }
        let first_head = tp_rank * tensor.heads / self.tp;
        Array { table, tensor, first_head, shape, steps, region: 0, start: 0, bytes }
    }

    /// Puts each group's arrays one after another in a page. Returns the region's length.
    fn share_pages(&self, arrays: &mut [Array], multiple: u64) -> u64 {
        let mut used = vec![0; self.tables.len()];
        for array in arrays.iter_mut() {
            (array.region, array.start) = (0, used[array.table]);
            used[array.table] += array.bytes;
        }
        let page = used.into_iter().max().unwrap().next_multiple_of(multiple);
        arrays.iter_mut().for_each(|array| array.steps[Block as usize] = page);
        page * u64::from(self.pool)
    }

    fn parts(&self, array: &Array) -> Vec<Part> {
        let Array { tensor, shape, steps, .. } = array;
        let [_, block, kernel_block, shard, token, slice_step] = *steps;
        let together = slice_step == u64::from(tensor.slice_bytes) && !self.slices_apart;
        let (together, rows) =
            tensor.packed.map_or((together, 1), |_| (true, shape[Token as usize]));
        let total = tensor.slices * tensor.slice_bytes * rows;
        let (views, len) = if together { (1, total) } else { (tensor.slices, tensor.slice_bytes) };
        let mut parts = Vec::new();
        for (index, layer) in (0..).zip(tensor.layers.clone()) {
            for slice in 0..views {
                let mut part = Part::new(
                    format!("{layer}.{}", tensor.name),
                    "bf16",
                    Span {
                        start: array.first_head,
                        len: shape[Head as usize],
                        total: tensor.heads,
                    },
                    Span { start: slice * len, len, total },
                    Strides { block, kernel_block, token, shard },
                );
                part.kernel_blocks = shape[Kernel as usize];
                part.tokens_per_cell = tensor.tokens_per_cell * rows;
                part.opaque = (tensor.opaque || tensor.packed.is_some()).then(|| "packed".into());
                if tensor.packed == Some(true) {
                    part.columns = vec![tensor.slice_bytes; tensor.slices as usize];
                }
                parts.push(part.at(array.region as u32, array.address([index, 0, 0, 0, 0, slice])));
            }
        }
        parts
    }
}

/// One rank's share of a tensor, indexed in the order of `Dim`.
#[derive(Clone, Debug)]
pub struct Array {
    pub table: usize,
    pub tensor: Tensor,
    pub first_head: u32,
    pub shape: [u32; 6],
    pub region: usize,
    steps: [u64; 6],
    start: u64,
    bytes: u64,
}

impl Array {
    pub fn address(&self, index: [u32; 6]) -> u64 {
        let mut address = self.start;
        for (index, step) in index.into_iter().zip(self.steps) {
            address += u64::from(index) * step;
        }
        address
    }
}

#[derive(Clone, Debug)]
pub struct Rank {
    pub layout: Layout,
    pub arrays: Vec<Array>,
    pub region_lens: Vec<u64>,
    pub context_rank: u32,
}
