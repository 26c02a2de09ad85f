//! Context parallelism: each token lands once, on the rank that owns it.

use kvferry_engine::ErrorKind::{Config, Incompatible, InvalidRequest};
use kvferry_engine::layout::{Group, GroupKind, Layout, Slice, Wanted};
use kvferry_engine::plan::Plan;

use crate::allocations::allocated;
use crate::fixture::{Dim, Side, Tensor};
use crate::oracle::{Handoff, assert_refused, bytes_by_source};

const LATENT_BYTES: u32 = 24;

/// Ranks with blocks of 16 tokens each.
fn latent(ranks: u32, interleave: u32) -> Side {
    Side::new(&[Tensor::latent("mla", LATENT_BYTES)], 1).context(ranks, interleave)
}

#[test]
fn any_size_and_interleave_pulls_from_any_other() {
    let deals = [(1, 1), (2, 1), (3, 2), (4, 1), (4, 16), (8, 4)];
    for (from, to) in deals.into_iter().flat_map(|from| deals.map(|to| (from, to))) {
        for tokens in [3, 200] {
            let plan = Handoff::new(latent(from.0, from.1), latent(to.0, to.1), tokens).verify();
            let moved: u64 = plan.iter().flatten().map(|(_, read)| read.bytes()).sum();
            assert_eq!(moved, u64::from(2 * tokens * LATENT_BYTES));
        }
    }
}

#[test]
fn a_rank_reads_only_those_that_have_some_of_its_tokens() {
    let read = |from, to, tokens| {
        let plan = Handoff::new(from, to, tokens).verify();
        let sources = |reads| Vec::from_iter(bytes_by_source(reads).into_iter().map(|it| it.0));
        Vec::from_iter(plan.iter().map(sources))
    };
    assert_eq!(read(latent(4, 1), latent(2, 1), 100), [[0, 2], [1, 3]]);
    assert_eq!(read(latent(2, 1), latent(4, 1), 3), [vec![0], vec![1], vec![0], vec![]]);
}

#[test]
fn equal_slices_move_whole_blocks_and_unlike_ones_a_page_for_each_block() {
    let pages_and_run = |from| {
        let plan = Handoff::new(from, latent(4, 1), 192).verify();
        let [batch] = &plan[1][0].1.batches[..] else { panic!("{plan:?}") };
        (batch.pages.len(), batch.shape.run_bytes as u32 / LATENT_BYTES)
    };
    assert_eq!(pages_and_run(latent(4, 1)), (3, 16));
    assert_eq!(pages_and_run(latent(1, 1)), (12, 1));
}

#[test]
fn a_plan_costs_the_same_for_any_pool_and_a_transfer_follows_its_blocks() {
    let side = |ranks, pool| {
        let side = Side::new(&[Tensor::latent("mla", 1152).layers(0..61)], 1);
        side.blocks(1024, 1).context(ranks, 1).pool(pool).layouts()
    };
    let plan = |pool| {
        let (local, remote) = (side(2, pool), side(8, pool));
        allocated(|| Plan::new(&local[0], 0, 2, &remote).unwrap())
    };
    let ((plan, bytes), (_, bytes_of_more)) = (plan(600), plan(1 << 20));
    assert!(bytes == bytes_of_more && bytes < 1 << 20, "{bytes}, {bytes_of_more}");

    let (tokens, table) = (1 << 20, Vec::from_iter((1..600).rev()));
    let (offered, wanted) = ([table.clone()], [Wanted::new(0..tokens, table)]);
    let (transfer, bytes) = allocated(|| plan.transfer(2, tokens, &offered, &wanted).unwrap());
    assert_eq!(transfer.bytes(), u64::from(tokens / 8) * 61 * 1152);
    assert!(bytes < 64 << 10, "{bytes}");
}

/// Pages with every token's values first and then every token's scales, as an indexer has them.
fn packed(ranks: u32, interleave: u32, states_columns: bool) -> Side {
    let indexer = Tensor { slices: 2, packed: Some(states_columns), ..Tensor::latent("index", 4) };
    let order = [Dim::Layer, Dim::Block, Dim::Kernel, Dim::Head, Dim::Slice, Dim::Token];
    Side::new(&[indexer], 1).order(order).blocks(16, 2).context(ranks, interleave)
}

#[test]
fn an_opaque_page_moves_by_rows_only_where_it_must_and_the_consumer_knows_them() {
    for (from, to) in [((1, 1), (4, 1)), ((4, 16), (2, 1)), ((3, 2), (1, 1))] {
        let handoff =
            |known| Handoff::new(packed(from.0, from.1, false), packed(to.0, to.1, known), 101);
        handoff(true).verify();
        let words = ["`0.index`", "opaque page of 8 tokens", "multiple of 8"];
        assert_refused(handoff(false).plan(), Incompatible, &words);
    }
    for (from, to) in [((4, 1), (4, 1)), ((1, 1), (4, 8)), ((2, 16), (4, 8))] {
        Handoff::new(packed(from.0, from.1, false), packed(to.0, to.1, false), 128).verify();
    }
}

#[test]
fn a_pull_cannot_start_among_the_scattered_tokens_of_one_page() {
    let mut handoff = Handoff::new(packed(4, 1, false), packed(4, 1, false), 128);
    handoff.wanted[0].tokens.start = 8;
    assert_refused(handoff.plan(), InvalidRequest, &["opaque page", "multiple of 32"]);
    handoff.wanted[0].tokens.start = 32;
    handoff.verify();
}

#[test]
fn a_producer_that_lacks_a_slice_or_deals_in_two_ways_is_refused() {
    let (local, mut remote) = (&latent(1, 1).layouts()[0], latent(4, 1).layouts());
    let words = ["`0.mla`", "context rank 3 of 4", "no producer rank holds"];
    assert_refused(Plan::new(local, 0, 1, &remote[..3]), Incompatible, &words);
    remote[2].groups[0].slice.interleave = 2;
    let words = ["differently", "rank 2", "interleave: 2"];
    assert_refused(Plan::new(local, 0, 1, &remote), Incompatible, &words);
}

#[test]
fn a_malformed_slice_is_refused_by_name() {
    let refused = |change: fn(&mut Group), words: &[&str]| {
        let mut rank = latent(4, 1).rank(0);
        change(&mut rank.layout.groups[0]);
        assert_refused(rank.layout.check(&rank.region_lens), Config, words);
    };
    refused(|it| it.slice.rank = 4, &["rank 4", "4 ranks"]);
    refused(|it| it.slice.ranks = 0, &["rank 0", "0 ranks"]);
    refused(|it| it.slice.ranks = 1 << 20, &["limit of 1024"]);
    refused(|it| it.slice.interleave = 0, &["interleave is 0"]);
    refused(|it| it.slice.interleave = 32, &["64", "4 ranks", "32 tokens"]);
    refused(|it| it.kind = GroupKind::State, &["a state is not split"]);
    refused(|it| it.parts[0].kernel_blocks = 32, &["this rank's share", "16", "32 kernel blocks"]);
    refused(|it| it.parts[0].columns = vec![LATENT_BYTES], &["columns", "opaque page"]);
}

#[test]
fn a_layout_saved_before_there_were_slices_holds_every_token() {
    let layout = latent(1, 1).rank(0).layout;
    let mut saved = serde_json::to_value(&layout).unwrap();
    let group = saved["groups"][0].as_object_mut().unwrap();
    group.remove("slice").unwrap();
    for part in group["parts"].as_array_mut().unwrap() {
        part.as_object_mut().unwrap().remove("columns").unwrap();
    }
    let read: Layout = serde_json::from_value(saved).unwrap();
    assert_eq!((&read, read.groups[0].slice), (&layout, Slice::WHOLE));
}
