//! Peers and requests that cannot give the right bytes fail, naming the field and both values.

use kvferry_engine::Error;
use kvferry_engine::ErrorKind::{Config, Incompatible, InvalidRequest};
use kvferry_engine::layout::{GroupKind, Layout, Part, Span};
use kvferry_engine::plan::Plan;

use crate::fixture::{Side, Tensor};
use crate::oracle::{Handoff, assert_refused};

/// Plans one rank against two, the second of which is changed.
fn against(change: impl FnOnce(&mut Layout)) -> Result<Plan, Error> {
    let model = [Tensor::attention(4, 128)];
    let mut remote = Side::new(&model, 2).layouts();
    change(&mut remote[1]);
    Plan::new(&Side::new(&model, 1).layouts()[0], 0, 1, &remote)
}

fn against_part(change: impl FnOnce(&mut Part)) -> Result<Plan, Error> {
    against(|layout| change(&mut layout.groups[0].parts[1]))
}

/// 40 tokens in groups 0 (full), 1 (a window of 20) and 2 (state), over the same memory.
fn hybrid(change: impl FnOnce(&mut Handoff)) -> Result<(), Error> {
    let model = [Tensor::attention(2, 4), Tensor::window(20), Tensor::state("ssm", 2, 4)];
    let side = Side::new(&model, 1).overlay(1);
    let mut handoff = Handoff::new(side.clone(), side, 40);
    change(&mut handoff);
    handoff.plan().map(drop)
}

#[test]
fn another_model_dtype_or_geometry_is_refused_with_both_values() {
    let refused = |result, words: &[&str]| assert_refused(result, Incompatible, words);
    refused(against(|l| l.model = "other".into()), &["model is \"model\"", "\"other\"", "rank 1"]);
    refused(against_part(|p| p.dtype = "fp8".into()), &["`1.kv`", "dtype", "bf16", "fp8"]);
    refused(against_part(|p| p.cell = Span::whole(128)), &["head size", "256", "128"]);
    refused(against_part(|p| p.shard.total = 8), &["shard.total", "4 here", "8 on"]);
    refused(against_part(|p| p.tokens_per_cell = 4), &["tokens_per_cell", "1 here", "4 on"]);
    refused(against(|l| l.groups[0].kind = GroupKind::State), &["kind", "Full", "State"]);
}

#[test]
fn a_byte_that_no_producer_rank_holds_is_refused() {
    let refused = |result, words: &[&str]| assert_refused(result, Incompatible, words);
    refused(against_part(|p| p.shard.len = 1), &["`1.kv`", "channel 3", "0..4"]);
    refused(against_part(|p| p.cell.len = 128), &["`1.kv`", "cell byte 128"]);
    let local = &Side::new(&[Tensor::latent("indexer", 4)], 1).layouts()[0];
    refused(Plan::new(local, 0, 1, &Side::new(&[Tensor::window(4)], 1).layouts()), &["0.indexer"]);
    refused(Plan::new(local, 0, 1, &[]), &["no producer rank"]);
}

#[test]
fn heads_divide_among_ranks_or_are_replicated_or_are_refused() {
    assert_eq!(Span::shard(8, 3, 4), Ok(Span { start: 6, len: 2, total: 8 }));
    assert_eq!(Span::shard(2, 3, 8), Ok(Span { start: 0, len: 1, total: 2 }));
    assert_eq!(Span::shard(2, 4, 8), Ok(Span { start: 1, len: 1, total: 2 }));
    assert_refused(Span::shard(8, 0, 3), Config, &["does not divide", "8 heads", "3 ranks"]);
    assert_refused(Span::shard(4, 0, 6), Config, &["does not divide", "4 heads", "6 ranks"]);
    assert_refused(Span::shard(8, 0, 0), Config, &["no rank 0"]);
}

#[test]
fn context_parallelism_without_slices_is_refused_on_either_side() {
    let words = ["context parallelism", "is 2"];
    assert_refused(against(|layout| layout.context_parallel = 2), Incompatible, &words);
    let mut rank = Side::new(&[Tensor::attention(1, 4)], 1).rank(0);
    rank.layout.context_parallel = 2;
    assert_refused(rank.layout.check(&rank.region_lens), Config, &words);
}

#[test]
fn an_opaque_page_is_never_split() {
    let side = |page_tokens, tp| {
        let tensor = Tensor { heads: 2, ..Tensor::opaque("kv", page_tokens, 64) };
        Side::new(&[tensor], tp).blocks(page_tokens, 1)
    };
    let plan = |producer, consumer| Handoff::new(producer, consumer, 40).plan();
    let split = "opaque page would have to be split";
    assert_refused(plan(side(16, 1), side(16, 2)), Incompatible, &[split, "0..1", "0..2"]);
    assert_refused(plan(side(16, 2), side(16, 1)), Incompatible, &[split, "0..1", "0..2"]);
    assert_refused(plan(side(32, 1), side(16, 1)), Incompatible, &[split, "16", "32"]);
    let strided = Side::new(&[Tensor::attention(2, 2)], 1);
    assert_refused(plan(side(16, 1), strided), Incompatible, &["not opaque", "packed"]);

    let mut handoff = Handoff::new(side(16, 1), side(16, 1), 40);
    handoff.wanted[0].tokens.start = 20;
    assert_refused(handoff.plan(), InvalidRequest, &["token 20", "opaque page of 16"]);
}

#[test]
fn a_range_cannot_start_inside_a_compressed_cell() {
    let side = Side::new(&[Tensor { tokens_per_cell: 4, ..Tensor::latent("c4", 8) }], 1);
    let mut handoff = Handoff::new(side.clone(), side, 40);
    handoff.wanted[0].tokens.start = 6;
    assert_refused(handoff.plan(), InvalidRequest, &["token 6", "cell of 4"]);
}

#[test]
fn tokens_that_were_not_offered_are_refused() {
    let refused = |result, words: &[&str]| assert_refused(result, InvalidRequest, words);
    assert_eq!(hybrid(|_| ()), Ok(()));
    refused(hybrid(|h| h.wanted[0].tokens.end = 41), &["group 0", "0..41", "only 40"]);
    refused(hybrid(|h| h.wanted[0].tokens.start = 41), &["41..40", "backwards"]);
    refused(hybrid(|h| h.wanted[1].tokens.end = 39), &["19..39", "keeps only 20..40"]);
    refused(hybrid(|h| h.wanted[2].tokens.end = 39), &["state after 39", "after 40"]);
    for (group, position) in [(0, 0), (1, 1), (2, 2)] {
        let words = ["producer rank 0", &format!("position {position}"), "null block"];
        refused(hybrid(|h| h.offered[group][position] = 0), &words);
    }
}

#[test]
fn a_bad_table_is_refused_on_either_side() {
    let refused = |result, words: &[&str]| assert_refused(result, InvalidRequest, words);
    refused(hybrid(|h| h.offered.truncate(2)), &["2 block tables", "3 groups"]);
    refused(hybrid(|h| h.wanted.truncate(2)), &["2 block tables", "3 groups"]);
    refused(hybrid(|h| h.offered[0].truncate(2)), &["need 3 blocks", "has 2"]);
    refused(hybrid(|h| h.wanted[2].blocks.truncate(2)), &["need 3 blocks", "has 2"]);
    for block in [16, 1 << 31, u32::MAX] {
        let words = [&format!("block {block} ")[..], "pool of 16"];
        refused(hybrid(|h| h.offered[0][1] = block), &words);
        refused(hybrid(|h| h.wanted[0].blocks[1] = block), &words);
    }
    refused(hybrid(|h| h.offered[0] = vec![3, 4, 3]), &["block 3", "two positions"]);
    refused(hybrid(|h| h.wanted[0].blocks = vec![3, 4, 3]), &["block 3", "two positions"]);
    refused(hybrid(|h| h.wanted[0].blocks[0] = 0), &["position 0", "null block"]);
    refused(hybrid(|h| h.wanted[1].blocks[2] = 0), &["position 2", "null block"]);
    refused(hybrid(|h| h.wanted[1].blocks.fill(0)), &["null block"]);
}

#[test]
fn two_groups_cannot_load_one_block_of_memory_that_they_share() {
    let same_block = |h: &mut Handoff| h.wanted[2].blocks[2] = h.wanted[0].blocks[0];
    assert_refused(hybrid(same_block), InvalidRequest, &["block 15", "overlay"]);
    let separate_pools = hybrid(|h| {
        h.consumer.overlay = None;
        same_block(h);
    });
    assert_eq!(separate_pools, Ok(()));
}
