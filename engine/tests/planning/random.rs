//! Random pairs of layouts. `KVFERRY_SEEDS=1000..50000` runs other cases than the usual ones.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use kvferry_engine::layout::{BlockId, GroupKind, Wanted};

use crate::fixture::{SIX_ORDERS, Side, Table, Tensor};
use crate::oracle::{Handoff, tables};

const LAYERS: u32 = 4;
const MAX_TOKENS: u32 = 40;

#[test]
fn any_layout_pulls_from_any_other_exactly() {
    for_each_seed(0..600, |rng| drop(handoff(rng).verify()));
}

/// Runs `case` once per seed, and names the seed of one that fails.
pub fn for_each_seed(usual: Range<u64>, case: impl Fn(&mut Rng)) {
    let seeds = std::env::var("KVFERRY_SEEDS").map_or(usual, |text| {
        let (start, end) = text.split_once("..").expect("KVFERRY_SEEDS is START..END");
        start.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        if catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))).is_err() {
            panic!("replay this case with KVFERRY_SEEDS={seed}..{}", seed + 1);
        }
    }
}

/// A request that must succeed, between two instances that have only the model in common.
pub fn handoff(rng: &mut Rng) -> Handoff {
    let tp = [(); 2].map(|()| pick(rng, &[1, 1, 2, 2, 3, 4, 6]));
    let model = model(rng, tp);
    // A host may keep a window layer whole. Only then can the consumer want all of it.
    let whole_windows = rng.u8(..4) == 0;
    let mut producer = side(rng, &model, tp[0], whole_windows);
    let whole_windows = whole_windows && rng.bool();
    let mut consumer = side(rng, &model, tp[1], whole_windows);
    share_tokens(rng, [&mut producer, &mut consumer]);
    let tokens = rng.u32(1..=MAX_TOKENS * producer.context.max(consumer.context));
    let offered = allocate(rng, &mut producer, tokens);
    let blocks = allocate(rng, &mut consumer, tokens);
    let wanted = consumer.tables.iter().zip(blocks);
    let context = consumer.context;
    let wanted = wanted.map(|(it, blocks)| Wanted::new(range(rng, it, context, tokens), blocks));
    Handoff { wanted: wanted.collect(), producer, consumer, tokens, offered }
}

fn model(rng: &mut Rng, tp: [u32; 2]) -> Vec<Tensor> {
    let divides = |&heads: &u32| tp.iter().all(|&tp| heads.max(tp).is_multiple_of(heads.min(tp)));
    let head_counts: Vec<_> = [1, 2, 3, 4, 6, 12].into_iter().filter(divides).collect();
    let window = GroupKind::Window { tokens: rng.u32(1..20) };
    let names = &["a", "b", "c", "d"][..rng.usize(1..=4)];
    let tensor = |&name| {
        let kind = pick(rng, &[GroupKind::Full, GroupKind::Full, window, GroupKind::State]);
        let opaque = rng.u8(..6) == 0;
        let first_layer = rng.u32(..LAYERS);
        Tensor {
            name,
            kind,
            layers: first_layer..rng.u32(first_layer + 1..=LAYERS),
            heads: if opaque && tp[0] != tp[1] { 1 } else { pick(rng, &head_counts) },
            slices: if opaque { 1 } else { rng.u32(1..=3) },
            slice_bytes: rng.u32(1..=6),
            tokens_per_cell: if kind == GroupKind::State { 1 } else { pick(rng, &[1, 1, 1, 2, 4]) },
            opaque,
            packed: None,
        }
    };
    names.iter().map(tensor).collect()
}

fn side(rng: &mut Rng, model: &[Tensor], tp: u32, whole_windows: bool) -> Side {
    let mut order = pick(rng, &SIX_ORDERS);
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let padded = rng.bool();
    Side {
        tp,
        context: 1,
        stages: (0..LAYERS).filter(|&layer| layer == 0 || rng.u8(..5) == 0).collect(),
        tables: groups(rng, model, whole_windows),
        order,
        slices_apart: rng.bool(),
        padding: [(); 6].map(|()| if padded && rng.u8(..3) == 0 { rng.u64(1..4) } else { 0 }),
        overlay: (rng.u8(..3) == 0).then(|| rng.u64(1..16)),
        pool: 0,
        null_block: pick(rng, &[None, Some(0), Some(0), Some(BlockId::MAX)]),
    }
}

/// Deals the model's layers out to groups, differently each time.
fn groups(rng: &mut Rng, model: &[Tensor], whole_windows: bool) -> Vec<Table> {
    let mut tables = Vec::<Table>::new();
    for tensor in model {
        let kind = match tensor.kind {
            GroupKind::Window { .. } if whole_windows => GroupKind::Full,
            kind => kind,
        };
        let cut = rng.u32(tensor.layers.clone());
        for layers in [tensor.layers.start..cut, cut..tensor.layers.end] {
            let tensor = tensor.clone().layers(layers);
            match tables.iter_mut().find(|table| table.kind == kind && rng.u8(..3) > 0) {
                Some(table) => table.tensors.push(tensor),
                None => tables.push(Table {
                    kind,
                    tokens_per_block: 0,
                    kernel_blocks: rng.u32(1..=3),
                    interleave: None,
                    tensors: vec![tensor],
                }),
            }
        }
    }
    for table in &mut tables {
        table.tokens_per_block = table.kernel_blocks * rng.u32(1..=5) * longest_cell(table);
    }
    rng.shuffle(&mut tables);
    tables
}

/// Half of all pairs have context parallelism, on one side or both.
fn share_tokens(rng: &mut Rng, sides: [&mut Side; 2]) {
    let ranks = if rng.bool() { [1, 1] } else { [(); 2].map(|()| rng.u32(1..=4)) };
    // Only where both sides share out every group alike may a cell hold scattered tokens.
    let alike = (ranks[0] == ranks[1] && rng.bool()).then(|| rng.u32(1..=3));
    for (side, ranks) in sides.into_iter().zip(ranks).filter(|(_, ranks)| *ranks > 1) {
        side.context = ranks;
        for table in side.tables.iter_mut().filter(|table| table.kind != GroupKind::State) {
            let any = (rng.u8(..5) > 0).then(|| longest_cell(table) * pick(rng, &[1, 1, 2, 3, 5]));
            table.interleave = alike.or(any);
            if let Some(interleave) = table.interleave {
                let fits = |tokens: &u32| tokens.is_multiple_of(interleave);
                let mut own = (1..).map(|times| times * table.tokens_per_block);
                table.tokens_per_block = ranks * own.find(fits).unwrap();
            }
        }
    }
}

fn longest_cell(table: &Table) -> u32 {
    table.tensors.iter().map(|tensor| tensor.tokens_per_cell).max().unwrap()
}

/// Sizes the pool, and draws tables from it in order or shuffled, some with a lookahead block.
fn allocate(rng: &mut Rng, side: &mut Side, tokens: u32) -> Vec<Vec<BlockId>> {
    let needed: u32 = side.tables.iter().map(|t| tokens.div_ceil(t.tokens_per_block) + 1).sum();
    side.pool = needed + rng.u32(1..5);
    let mut free: Vec<_> = (0..side.pool).filter(|&id| Some(id) != side.null_block).collect();
    if rng.bool() {
        rng.shuffle(&mut free);
    }
    let mut free = free.into_iter();
    let mut tables = tables(side, tokens, &mut free);
    tables.iter_mut().filter(|_| rng.bool()).for_each(|table| table.extend(free.next()));
    tables
}

/// Nothing, everything, or what a prefix hit leaves; of full attention, perhaps not to the end.
fn range(rng: &mut Rng, table: &Table, context: u32, tokens: u32) -> Range<u32> {
    let unit = match (longest_cell(table), table.interleave) {
        (cell, Some(interleave)) if !interleave.is_multiple_of(cell) => cell * interleave * context,
        (cell, _) => cell,
    };
    let stops_early = table.kind == GroupKind::Full && rng.u8(..4) == 0;
    let end = if stops_early { rng.u32(1..=tokens) } else { tokens };
    match rng.u8(..8) {
        0 => 0..0,
        1..4 => 0..end,
        _ => rng.u32(..end) / unit * unit..end,
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
