//! Transfers are small, and their runs long and in the source's order.

use kvferry_engine::transfer::Transfer;

use crate::fixture::{HEAD_MAJOR, Order, SIX_ORDERS, SLICE_MAJOR, Side, TOKEN_MAJOR, Tensor};
use crate::oracle::Handoff;

/// Qwen2.5-7B in fp8.
fn qwen(tp: u32, order: Order) -> Side {
    Side::new(&[Tensor::attention(4, 128).layers(0..28)], tp).order(order).pool(2048)
}

fn first_read(handoff: &Handoff) -> Transfer {
    handoff.plan().unwrap().remove(0).remove(0).1
}

/// How many runs of how many bytes, for a transfer of one batch.
fn pieces(producer: Side, consumer: Side, tokens: u32) -> (u64, u64) {
    let transfer = first_read(&Handoff::new(producer, consumer, tokens));
    let [batch] = &transfer.batches[..] else { panic!("{} batches", transfer.batches.len()) };
    (transfer.run_count(), batch.shape.run_bytes)
}

#[test]
fn the_benchmark_workloads_have_their_stated_pieces() {
    assert_eq!(pieces(qwen(1, HEAD_MAJOR), qwen(1, HEAD_MAJOR), 2048), (3584, 16_384));
    assert_eq!(pieces(qwen(1, HEAD_MAJOR), qwen(1, HEAD_MAJOR), 64), (112, 16_384));
    assert_eq!(pieces(qwen(1, HEAD_MAJOR), qwen(2, HEAD_MAJOR), 2048), (3584, 8192));
    assert_eq!(pieces(qwen(1, TOKEN_MAJOR), qwen(4, TOKEN_MAJOR), 2048), (57_344, 256));
}

#[test]
fn a_transfer_grows_with_layers_plus_blocks_and_not_their_product() {
    let transfer = first_read(&Handoff::new(qwen(1, TOKEN_MAJOR), qwen(4, TOKEN_MAJOR), 20_480));
    let sizes = transfer.batches.iter().map(|batch| (batch.bases.len(), batch.pages.len()));
    assert_eq!(sizes.collect::<Vec<_>>(), [(28, 1280)]);
}

#[test]
fn views_and_layers_that_are_neighbours_on_both_sides_move_as_one_run() {
    assert_eq!(pieces(qwen(1, SLICE_MAJOR), qwen(1, SLICE_MAJOR), 2048), (3584, 16_384));
    for block_major in &SIX_ORDERS[3..] {
        let side = Side { slices_apart: true, ..qwen(1, *block_major) };
        assert_eq!(pieces(side, qwen(1, *block_major), 2048), (128, 28 * 16_384));
    }
}

#[test]
fn kernel_blocks_and_consecutive_blocks_move_as_one_run() {
    let side = qwen(1, HEAD_MAJOR).blocks(128, 8);
    assert_eq!(pieces(side.clone(), side.clone(), 2048), (28 * 16, 8 * 16_384));
    let mut handoff = Handoff::new(side.clone(), side, 2048);
    (handoff.offered[0], handoff.wanted[0].blocks) = ((1..17).collect(), (101..117).collect());
    assert_eq!(first_read(&handoff).run_count(), 28);
}

#[test]
fn a_transposing_copy_reads_each_source_page_front_to_back() {
    for (from, to) in [(HEAD_MAJOR, TOKEN_MAJOR), (TOKEN_MAJOR, HEAD_MAJOR)] {
        let transfer = first_read(&Handoff::new(qwen(1, from), qwen(1, to), 16));
        assert_eq!(transfer.run_count(), 28 * 4 * 16);
        assert!(transfer.runs().is_sorted_by_key(|run| run.source.offset));
    }
}
