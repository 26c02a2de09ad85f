//! A request in blocks of one token costs its table, whatever the number of layers.

use kvferry_engine::layout::{BlockId, Layout, Wanted};
use kvferry_engine::plan::{HeldBytes, Plan};
use kvferry_engine::transfer::{ChunkSize, Chunks, Ends, Transfer};

use crate::allocations::allocated;
use crate::fixture::{HEAD_MAJOR, Order, SIX_ORDERS, Side, Tensor};

const TOKENS: u32 = 1 << 16;
const PAGE_LIST_BYTES: usize = TOKENS as usize * size_of::<Ends<u64>>();
const LAYERS_APART_AND_TOGETHER: [Order; 2] = [HEAD_MAJOR, SIX_ORDERS[3]];

fn layout(order: Order) -> Layout {
    let side = Side::new(&[Tensor::latent("kv", 4).layers(0..61)], 1);
    side.order(order).blocks(1, 1).pool(2 * TOKENS + 2).rank(0).layout
}

/// No two of its blocks are neighbours.
fn table() -> Vec<BlockId> {
    (1..=TOKENS).rev().map(|n| 2 * n).collect()
}

fn planned(layout: &Layout, table: Vec<BlockId>) -> (Transfer, usize) {
    let plan = Plan::new(layout, 0, 1, std::slice::from_ref(layout)).unwrap();
    let (offered, wanted) = ([table.clone()], [Wanted::new(0..TOKENS, table)]);
    allocated(|| plan.transfer(0, TOKENS, &offered, &wanted).unwrap())
}

#[test]
fn planning_makes_one_list_of_pages() {
    for order in LAYERS_APART_AND_TOGETHER {
        let (_, bytes) = planned(&layout(order), table());
        // The list grows by doubling, and the table is sorted to look for repeats.
        assert!(bytes < 3 * PAGE_LIST_BYTES, "{bytes}");
    }
}

#[test]
fn a_chunk_is_made_without_those_that_follow() {
    let (transfer, _) = planned(&layout(HEAD_MAJOR), table());
    let size = ChunkSize { pages: 100, ..ChunkSize::ANY };
    let (chunk, bytes) = allocated(|| Chunks::of(&transfer, size).next().unwrap());
    assert!(chunk.run_count() == 100 && bytes < 4096, "{bytes}");
}

#[test]
fn a_hold_is_checked_in_less_memory_than_its_table() {
    for order in LAYERS_APART_AND_TOGETHER {
        let (layout, tables) = (layout(order), [table()]);
        let size = ChunkSize { pages: 1000, ..ChunkSize::ANY };
        let read = Chunks::of(&planned(&layout, table()).0, size).last().unwrap();
        let (outcome, bytes) = allocated(|| HeldBytes::new(&layout, TOKENS, &tables).check(&read));
        assert!(outcome.is_ok() && bytes < size_of_val(&tables[0][..]), "{outcome:?}, {bytes}");
    }
}

#[test]
fn a_run_through_many_blocks_passes_only_if_each_is_held() {
    for order in LAYERS_APART_AND_TOGETHER {
        let (layout, mut table) = (layout(order), Vec::from_iter(1..=TOKENS));
        let (read, _) = planned(&layout, table.clone());
        assert!(read.run_count() <= 61);
        assert_eq!(HeldBytes::new(&layout, TOKENS, &[table.clone()]).check(&read), Ok(()));
        for position in [0, 1000, TOKENS as usize - 1] {
            let missing = std::mem::replace(&mut table[position], 2 * TOKENS);
            assert!(HeldBytes::new(&layout, TOKENS, &[table.clone()]).check(&read).is_err());
            table[position] = missing;
        }
    }
}
