//! Pairs of unlike layouts that other systems have mapped wrongly.

use crate::fixture::{HEAD_MAJOR, SIX_ORDERS, SLICE_MAJOR, Side, TOKEN_MAJOR, Tensor};
use crate::oracle::{Handoff, Reads, bytes_by_source};

fn between(model: &[Tensor], producer_tp: u32, consumer_tp: u32, tokens: u32) -> Handoff {
    Handoff::new(Side::new(model, producer_tp), Side::new(model, consumer_tp), tokens)
}

fn sources(plan: &[Reads]) -> Vec<Vec<u32>> {
    plan.iter().map(|reads| reads.iter().map(|(source, _)| *source).collect()).collect()
}

/// sgl-project/sglang#19086
#[test]
fn gathering_replicated_heads_reads_each_head_once() {
    let plan = between(&[Tensor::attention(2, 8)], 4, 1, 40).verify();
    let head_bytes = 2 * 40 * 16;
    assert_eq!(bytes_by_source(&plan[0]), [(0, head_bytes), (2, head_bytes)]);
}

#[test]
fn readers_spread_evenly_over_replicas() {
    let gqa = between(&[Tensor::attention(2, 8)], 4, 8, 20).verify();
    assert_eq!(sources(&gqa).concat(), [0, 1, 0, 1, 2, 3, 2, 3]);
    let mla = [Tensor::latent("mla", 1152)];
    assert_eq!(sources(&between(&mla, 4, 8, 20).verify()).concat(), [0, 1, 2, 3, 0, 1, 2, 3]);
    assert_eq!(sources(&between(&mla, 4, 1, 20).verify()), [[0]]);
}

#[test]
fn a_replicated_part_comes_from_a_rank_that_is_read_anyway() {
    let model = [Tensor::latent("mla", 16), Tensor::state("ssm", 4, 16)];
    assert_eq!(sources(&between(&model, 4, 2, 20).verify()), [[0, 1], [2, 3]]);
}

#[test]
fn tp_sizes_need_not_be_multiples_of_each_other() {
    let model = [Tensor::attention(12, 8)];
    assert_eq!(sources(&between(&model, 3, 4, 20).verify()), [&[0][..], &[0, 1], &[1, 2], &[2]]);
    assert_eq!(sources(&between(&model, 4, 3, 20).verify()), [[0, 1], [1, 2], [2, 3]]);
}

#[test]
fn pipeline_stages_may_be_cut_at_different_layers() {
    let model = [Tensor::attention(2, 8).layers(0..6), Tensor::state("ssm", 2, 8).layers(0..1)];
    let mut handoff = between(&model, 1, 1, 20);
    (handoff.producer.stages, handoff.consumer.stages) = (vec![0, 2, 4], vec![0, 3]);
    assert_eq!(sources(&handoff.verify()), [[0, 1], [1, 2]]);
}

#[test]
fn each_of_the_six_orders_reads_each_other_with_k_and_v_together_or_apart() {
    let model = [Tensor::attention(4, 4)];
    let apart = SIX_ORDERS.map(|mut order| {
        order.rotate_right(1);
        order
    });
    for from in SIX_ORDERS.into_iter().chain(apart) {
        for to in SIX_ORDERS.into_iter().chain(apart) {
            let producer = Side::new(&model, 1).blocks(6, 2).order(from);
            Handoff::new(producer, Side::new(&model, 2).blocks(4, 1).order(to), 13).verify();
        }
    }
}

/// sgl-project/sglang#23746
#[test]
fn each_conv_projection_is_sharded_separately() {
    let model = [("q", 2048), ("k", 2048), ("v", 4096)]
        .map(|(name, channels)| Tensor::conv(name, channels).layers(0..1));
    let side = |tp| Side::new(&model, tp).overlay(1).pool(2);
    let plan = Handoff::new(side(1), side(4), 16).verify();
    let (channel_bytes, block_start) = (6, 8192 * 6);
    let channel = |offset| (offset - block_start) / channel_bytes;
    let runs = plan[1][0].1.runs();
    let channels =
        runs.map(|run| channel(run.source.offset)..channel(run.source.offset + run.bytes));
    assert_eq!(channels.collect::<Vec<_>>(), [512..1024, 2560..3072, 5120..6144]);
}

/// sgl-project/sglang#32262
#[test]
fn state_is_gathered_from_every_rank_although_attention_is_replicated() {
    let model = [Tensor::latent("mla", 1152), Tensor::conv("conv", 64)].map(|t| t.layers(0..1));
    let side = |tp| Side::new(&model, tp).order(SLICE_MAJOR);
    let plan = Handoff::new(side(2), side(1), 16).verify();
    let run_bytes =
        |source: usize| plan[0][source].1.runs().map(|run| run.bytes).collect::<Vec<_>>();
    assert_eq!(run_bytes(0), [16 * 1152, 64, 64, 64]);
    assert_eq!(run_bytes(1), [64, 64, 64]);
}

#[test]
fn a_conv_state_may_have_either_axis_order_on_either_side() {
    let model = [Tensor::conv("x", 16), Tensor::conv("b", 8)];
    for (from, to) in [(HEAD_MAJOR, SLICE_MAJOR), (SLICE_MAJOR, HEAD_MAJOR)] {
        Handoff::new(Side::new(&model, 2).order(from), Side::new(&model, 4).order(to), 9).verify();
    }
}

/// One attention and one Mamba2 layer of Nemotron-3-Nano with fp8 KV, over the same pages.
fn nemotron(tp: u32, kernel_blocks: u32) -> Side {
    let model = [
        Tensor::attention(2, 128),
        Tensor::conv("x", 4096),
        Tensor::conv("b", 1024),
        Tensor::conv("c", 1024),
        Tensor::state("ssm", 64, 64 * 128 * 4),
    ];
    let side = Side::new(&model.map(|tensor| tensor.layers(0..1)), tp);
    side.blocks(kernel_blocks * 16, kernel_blocks).overlay(1).pool(5)
}

/// vllm-project/vllm#53078
#[test]
fn a_padded_state_page_is_split_by_its_payload() {
    let mut handoff = Handoff::new(nemotron(1, 261), nemotron(4, 131), 100);
    assert_eq!(handoff.producer.layouts()[0].groups[1].parts[0].strides.block, 2_138_112);
    handoff.wanted[0].tokens = 0..0;
    for reads in handoff.verify() {
        assert_eq!(bytes_by_source(&reads), [(0, 2_134_016 / 4)]);
    }
}

/// vllm-project/vllm#42097
#[test]
fn blocks_of_131_and_261_kernel_blocks_exchange_exactly_the_tokens() {
    let handoff = Handoff::new(nemotron(4, 131), nemotron(1, 261), 5000);
    assert_eq!((handoff.offered[0].len(), handoff.wanted[0].blocks.len()), (3, 2));
    let bytes: u64 = handoff.verify()[0].iter().map(|(_, transfer)| transfer.bytes()).sum();
    assert_eq!(bytes, 5000 * 512 + 2_134_016);
    Handoff::new(nemotron(1, 261), nemotron(4, 131), 5000).verify();
}

/// vllm-project/vllm#28925
#[test]
fn logical_and_kernel_block_sizes_are_never_confused() {
    let model = [Tensor::attention(2, 4)];
    for order in [HEAD_MAJOR, TOKEN_MAJOR] {
        let side = |(tokens, kernels)| Side::new(&model, 1).blocks(tokens, kernels).order(order);
        for (from, to) in [((128, 2), (128, 2)), ((16, 1), (128, 2)), ((128, 2), (16, 1))] {
            Handoff::new(side(from), side(to), 200).verify();
        }
    }
}

/// vllm-project/vllm#40731
#[test]
fn one_group_may_hold_opaque_pages_of_several_sizes() {
    let model = [("c128", 1728), ("indexer", 8640), ("c4", 37_440)]
        .map(|(name, page_bytes)| Tensor::opaque(name, 256, page_bytes));
    let side = |tp| Side::new(&model, tp).blocks(256, 1).pool(5);
    let plan = Handoff::new(side(2), side(1), 700).verify();
    assert_eq!(bytes_by_source(&plan[0]), [(0, 2 * 3 * (1728 + 8640 + 37_440))]);
}

/// sgl-project/sglang#18939
#[test]
fn an_indexer_cache_arrives_with_the_main_one() {
    let model = [Tensor::latent("mla", 656), Tensor::latent("indexer", 132)];
    let plan = between(&model, 2, 1, 70).verify();
    assert_eq!(bytes_by_source(&plan[0]), [(0, 2 * 70 * (656 + 132))]);
}

/// sgl-project/sglang#18939. Rust cannot name such a kind, so it can only arrive as data.
#[test]
fn a_group_of_an_unknown_kind_is_refused_by_name() {
    let json = serde_json::to_string(&Side::new(&[Tensor::attention(1, 4)], 1).layouts()[0]);
    let json = json.unwrap().replace("full", "Sparse");
    let error = serde_json::from_str::<kvferry_engine::layout::Layout>(&json).unwrap_err();
    assert!(error.to_string().contains("Sparse"), "{error}");
}
