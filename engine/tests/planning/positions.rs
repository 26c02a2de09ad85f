//! Block tables that go wrong when they are paired by count or by position in the list.

use kvferry_engine::ErrorKind::InvalidRequest;
use kvferry_engine::layout::{GroupKind, Wanted};

use crate::fixture::{Side, Tensor};
use crate::oracle::{Handoff, assert_refused, bytes_by_source};

fn alike(model: &[Tensor], tokens: u32) -> Handoff {
    Handoff::new(Side::new(model, 1), Side::new(model, 1), tokens)
}

/// The producer's and the consumer's block in each run, for a cache of one layer.
fn block_pairs(handoff: &Handoff) -> Vec<(u64, u64)> {
    let block_bytes = handoff.producer.layouts()[0].groups[0].parts[0].strides.block;
    let plan = handoff.verify();
    let runs = plan[0][0].1.runs();
    runs.map(|run| (run.source.offset / block_bytes, run.target.offset / block_bytes)).collect()
}

/// vllm-project/vllm#44151
#[test]
fn a_lookahead_block_shifts_nothing() {
    let mut handoff = alike(&[Tensor::attention(1, 4).layers(0..1)], 64);
    (handoff.offered[0], handoff.wanted[0].blocks) = (vec![1, 2, 3, 4, 5], vec![9, 8, 7, 6]);
    assert_eq!(block_pairs(&handoff), [(1, 9), (2, 8), (3, 7), (4, 6)]);
}

/// vllm-project/vllm#55097
#[test]
fn null_placeholders_keep_their_positions_and_are_never_copied() {
    let mut handoff = alike(&[Tensor::window(32).layers(0..1)], 112);
    handoff.offered[0] = vec![0, 0, 0, 0, 0, 6, 7];
    let blocks = vec![0, 0, 0, 0, 14, 12, 10];
    for start in [0, 64] {
        handoff.wanted[0] = Wanted::new(start..112, blocks.clone());
        assert_eq!(block_pairs(&handoff), [(6, 12), (7, 10)]);
    }
    handoff.wanted[0].tokens = 96..112;
    assert_eq!(block_pairs(&handoff), [(7, 10)]);
}

#[test]
fn a_window_skips_the_blocks_that_the_consumer_has_already_freed() {
    let mut handoff = alike(&[Tensor::window(33).layers(0..1)], 112);
    handoff.offered[0] = vec![0, 0, 0, 0, 0, 6, 7];
    handoff.wanted[0].blocks = vec![0, 0, 0, 0, 0, 12, 10];
    assert_eq!(block_pairs(&handoff), [(6, 12), (7, 10)]);
}

/// vllm-project/vllm#56614, with gpt-oss-20b's geometry, then with small heads to compare bytes.
#[test]
fn a_deep_prefix_hit_moves_only_the_tail_and_the_last_window() {
    let handoff = |attention: Tensor| {
        let kind = GroupKind::Window { tokens: 128 };
        let model = [attention.clone(), Tensor { name: "window", kind, ..attention }];
        let side = Side::new(&model, 1).pool(4200);
        let mut handoff = Handoff::new(side.clone(), side, 65_504 + 64);
        handoff.wanted[0].tokens.start = 65_488;
        handoff
    };
    let plan = handoff(Tensor::attention(8, 128).layers(0..12)).plan().unwrap();
    assert_eq!(bytes_by_source(&plan[0]), [(0, 12 * 2048 * (80 + 128))]);
    handoff(Tensor::latent("kv", 4).layers(0..1)).verify();
}

/// vllm-project/vllm#48195
#[test]
fn each_group_is_trimmed_to_its_own_hit_and_state_never() {
    let side = Side::new(&[Tensor::attention(1, 4), Tensor::state("ssm", 2, 50)], 1).blocks(512, 1);
    let mut handoff = Handoff::new(side.clone(), side, 3000);
    (handoff.wanted[0].tokens, handoff.wanted[1].tokens) = (1024..3000, 2048..3000);
    assert_eq!(bytes_by_source(&handoff.verify()[0]), [(0, 2 * ((3000 - 1024) * 8 + 100))]);
}

/// vllm-project/vllm#50153
#[test]
fn state_comes_from_its_own_slot_and_never_from_scratch() {
    let model = [Tensor::state("ssm", 2, 50).layers(0..1)];
    for (tokens, table) in [(10, vec![3, 4, 5]), (40, vec![0, 0, 3, 4, 5])] {
        let one_slot = Side::new(&model, 1).blocks(4096, 1);
        let mut handoff = Handoff::new(Side::new(&model, 1), one_slot, tokens);
        (handoff.offered[0], handoff.wanted[0].blocks) = (table, vec![9]);
        assert_eq!(block_pairs(&handoff), [(3, 9)]);
    }
}

/// vllm-project/vllm#55053: after two chunks of 4, lookahead makes the table longer than the prompt.
#[test]
fn a_long_table_does_not_make_an_unfinished_prompt_available() {
    let side = Side::new(&[Tensor::attention(1, 4)], 1).blocks(1, 1);
    let mut handoff = Handoff::new(side.clone(), side, 10);
    (handoff.tokens, handoff.offered[0]) = (8, (1..=11).collect());
    assert_refused(handoff.plan(), InvalidRequest, &["0..10", "only 8"]);
    (handoff.tokens, handoff.offered[0]) = (10, (1..=13).collect());
    handoff.verify();
}

#[test]
fn a_full_prefix_hit_reads_no_rank() {
    let mut handoff = alike(&[Tensor::attention(1, 4), Tensor::state("ssm", 1, 4)], 32);
    handoff.wanted = vec![Wanted::new(32..32, Vec::new()), Wanted::default()];
    assert!(handoff.verify()[0].is_empty());
}
