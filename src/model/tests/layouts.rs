//! How a model's cache is grouped, sharded and placed.

use clap::ValueEnum;
use serde_json::json;

use super::*;
use crate::layout::{Layout, Part, Span};
use crate::memory::copy;
use crate::pattern::{self, Content};
use crate::plan::Plan;

fn layout(model: &Model, arrangement: Arrangement, rank: u32) -> Layout {
    Deployment::new(model, arrangement).unwrap().layout(rank, 8).unwrap().0
}

fn part<'a>(layout: &'a Layout, name: &str) -> &'a Part {
    layout.groups.iter().flat_map(|group| &group.parts).find(|part| part.name == name).unwrap()
}

/// A preset's architecture in miniature.
fn tiny(name: &str, more: Value) -> Model {
    let sizes = json!({"num_hidden_layers": 6, "head_dim": 4, "qk_rope_head_dim": 2});
    let config = presets::with(presets::find(name).unwrap().1, presets::with(sizes, more));
    model(config)
}

fn tiny_models() -> [Model; 6] {
    let mamba = json!({
        "hybrid_override_pattern": "MEM*MM", "mamba_num_heads": 4, "mamba_head_dim": 2,
        "n_groups": 2, "ssm_state_size": 3,
    });
    let delta_net = json!({
        "linear_num_key_heads": 4, "linear_num_value_heads": 8,
        "linear_key_head_dim": 2, "linear_value_head_dim": 3,
    });
    [
        tiny("qwen2.5-7b", json!({})),
        tiny("gemma-4-26b-a4b", json!({"global_head_dim": 8, "sliding_window": 20})),
        tiny("deepseek-v3.2", json!({"kv_lora_rank": 6, "index_head_dim": 4})),
        tiny("deepseek-v4-flash", json!({"index_head_dim": 4, "sliding_window": 20})),
        tiny("nemotron-3-nano-30b", mamba),
        tiny("qwen3.5-35b-a3b", delta_net),
    ]
}

/// Copies a request by plan between filled caches, and checks it by coordinate.
fn hand_over(model: &Model, from: Arrangement, to: Arrangement, tokens: u32) {
    let content = Content::uniform(tokens.into());
    let [prefill, decode] = [from, to].map(|at| Deployment::new(model, at).unwrap());
    let (source_pool, target_pool) = (prefill.pool_for(tokens), decode.pool_for(tokens) + 3);
    let offered = prefill.tables(tokens, prefill.usable_blocks(source_pool).rev()).unwrap();
    let request =
        wanted(&decode.tables(tokens, decode.usable_blocks(target_pool)).unwrap(), 0..tokens);
    let sources: Vec<_> =
        (0..prefill.ranks()).map(|rank| prefill.allocate(rank, source_pool).unwrap()).collect();
    for source in &sources {
        pattern::fill(source, &content, &wanted(&offered, 0..tokens)).unwrap();
    }
    let remote: Vec<_> = sources.iter().map(|cache| Layout::clone(cache.layout())).collect();
    for rank in 0..decode.ranks() {
        let target = decode.allocate(rank, target_pool).unwrap();
        let plan = Plan::new(target.layout(), rank, decode.ranks(), &remote).unwrap();
        let mut moved = 0;
        for source in plan.sources(&request) {
            let transfer = plan.transfer(source, tokens, &offered, &request).unwrap();
            copy(&transfer, sources[source as usize].regions(), target.regions()).unwrap();
            moved += transfer.bytes();
        }
        let checked = pattern::check(&target, &content, &request).map_err(|e| e.to_string());
        assert_eq!(checked, Ok(moved), "{model}: {from:?} to {to:?}");
    }
}

#[test]
fn every_kind_of_model_passes_from_and_to_every_order() {
    let orders = AxisOrder::value_variants();
    for model in tiny_models() {
        for (nth, &order) in orders.iter().enumerate() {
            let mut one = Arrangement::tp([1, 2, 4][nth % 3]).order(order);
            let mut other = Arrangement::tp([4, 1][nth / 3]).order(orders[(nth + 1) % 6]);
            (one.pp, one.kv, one.conv) = (2, KvPlacement::Apart, ConvOrder::ChannelsFirst);
            if model.name() != "deepseek_v4" {
                (other.tokens_per_block, other.tokens_per_kernel_block) = (Some(12), Some(4));
            }
            hand_over(&model, one, other, 53);
            hand_over(&model, other, one, 131);
        }
    }
}

#[test]
fn every_kind_of_model_passes_between_ranks_that_share_out_its_tokens() {
    let [dense, windowed, sparse, compressed, mamba, delta_net] = tiny_models();
    let shared = |tp, dcp, interleave| Arrangement { dcp, interleave, ..Arrangement::tp(tp) };
    for (model, one, other) in [
        (&dense, shared(8, 2, 4), shared(16, 4, 1)),
        (&windowed, shared(1, 1, 1), shared(8, 2, 1)),
        (&sparse, Arrangement { pp: 2, ..shared(4, 4, 16) }, shared(6, 3, 1)),
        (&compressed, shared(2, 2, 1), shared(4, 2, 1)),
        (&mamba, shared(1, 1, 1), shared(4, 2, 1)),
        (&delta_net, shared(4, 2, 8), shared(4, 2, 1)),
    ] {
        hand_over(model, one, other, 3);
        hand_over(model, other, one, 531);
    }
}

#[test]
fn each_order_has_its_axes_in_the_order_of_its_name() {
    let model = preset("qwen2.5-7b", None);
    for order in AxisOrder::value_variants() {
        let layout = layout(&model, Arrangement::tp(1).order(*order), 0);
        let (first, second) = (part(&layout, "layers.0.kv"), part(&layout, "layers.1.kv"));
        let layer = if first.region == second.region { second.offset } else { u64::MAX };
        let strides = first.strides;
        let mut axes =
            [(layer, 'l'), (strides.block, 'b'), (strides.shard, 'h'), (strides.token, 'n')];
        axes.sort();
        let name: String = axes.iter().rev().map(|(_, letter)| letter).collect();
        assert_eq!(name, order.to_possible_value().unwrap().get_name());
    }
}

#[test]
fn an_attention_page_grows_until_a_state_fits_in_it() {
    let model = preset("nemotron-3-nano-30b", Some(KvDtype::Fp8));
    for (tp, kernel_blocks, page_bytes) in [(1, 261, 2_138_112), (4, 131, 536_576)] {
        let layout = layout(&model, Arrangement::tp(tp), 0);
        assert_eq!(layout.groups.len(), 5);
        assert_eq!(part(&layout, "layers.5.kv").kernel_blocks, kernel_blocks);
        assert_eq!(part(&layout, "layers.0.state").strides.block, page_bytes);
    }
}

#[test]
fn narrower_attention_layers_take_more_tokens_a_block() {
    let layout = layout(&preset("gemma-4-26b-a4b", None), Arrangement::tp(1), 0);
    let sizes: Vec<_> = layout.groups.iter().map(|group| group.tokens_per_block).collect();
    assert_eq!(sizes, [32, 16, 16, 16, 16, 16]);
}

#[test]
fn deepseek_v4_has_three_sizes_of_opaque_page_in_one_group() {
    let model = preset("deepseek-v4-flash", None);
    let group = &layout(&model, Arrangement::tp(1).order(AxisOrder::Lhbn), 0).groups[0];
    assert!(group.parts.iter().all(|part| part.opaque.is_some()));
    let mut pages: Vec<_> = group.parts.iter().map(|p| (p.cell.len, p.strides.block)).collect();
    pages.dedup();
    assert_eq!(pages, [(37_376, 37_440), (8_448, 8_640), (1_168, 1_728)]);
}

#[test]
fn conv_projections_are_sharded_apart_and_mamba_groups_replicate() {
    let qwen = layout(&preset("qwen3.5-35b-a3b", None), Arrangement::tp(4), 1);
    let shard = |layout, name| part(layout, name).shard;
    assert_eq!(shard(&qwen, "layers.0.state.conv.k"), Span { start: 512, len: 512, total: 2048 });
    assert_eq!(shard(&qwen, "layers.0.state.conv.v"), Span { start: 1024, len: 1024, total: 4096 });
    let mamba = layout(&preset("nemotron-3-nano-30b", None), Arrangement::tp(16), 5);
    assert_eq!(shard(&mamba, "layers.0.state.conv.b"), Span { start: 256, len: 128, total: 1024 });
    assert_eq!(shard(&mamba, "layers.0.state"), Span { start: 20, len: 4, total: 64 });
    assert_eq!(shard(&mamba, "layers.5.kv"), Span { start: 0, len: 1, total: 2 });
}

#[test]
fn stages_split_layers_as_vllm_does() {
    let (model, at) = (preset("qwen2.5-7b", None), Arrangement { pp: 5, ..Arrangement::tp(1) });
    let layers = [0, 1, 2, 3, 4].map(|stage| layout(&model, at, stage).groups[0].parts.len());
    assert_eq!(layers, [5, 6, 6, 6, 5]);
}

#[test]
fn tables_hold_only_the_window_and_the_state() {
    let deploy = |name| Deployment::new(&preset(name, None), Arrangement::tp(1)).unwrap();
    let tables = deploy("gpt-oss-20b").tables(170, 1..).unwrap();
    assert_eq!(tables, [Vec::from_iter(1..=11), [0, 0].into_iter().chain(12..=20).collect()]);
    let hybrid = deploy("qwen3.5-35b-a3b");
    assert_eq!(hybrid.tables(1057, 1..).unwrap(), [[1, 2], [0, 3], [0, 4], [0, 5]]);
    assert_eq!((hybrid.blocks_for(1057), hybrid.pool_for(1057), hybrid.blocks_for(0)), (5, 6, 0));
    assert!(hybrid.tables(1057, 1..5).is_err());
}

#[test]
fn an_arrangement_that_does_not_suit_the_model_is_refused_by_name() {
    let tp = Arrangement::tp;
    let blocks = |block, kernel| Arrangement {
        tokens_per_block: Some(block),
        tokens_per_kernel_block: kernel,
        ..tp(1)
    };
    let cases = [
        ("llama-3.1-8b", tp(3), "TP size 3 does not divide the 8 KV heads"),
        ("qwen3.5-35b-a3b", tp(32), "the 16 linear attention key heads"),
        ("nemotron-3-nano-30b", tp(128), "the 64 Mamba heads"),
        ("llama-3.1-8b", tp(0), "from 1 to 256 ranks"),
        ("llama-3.1-8b", Arrangement { pp: 33, ..tp(1) }, "stage 32 of 33"),
        ("deepseek-v3", Arrangement { dcp: 4, ..tp(2) }, "DCP size 4 does not divide TP size 2"),
        ("deepseek-v3", Arrangement { dcp: 0, ..tp(2) }, "DCP size 0"),
        ("deepseek-v3", Arrangement { dcp: 2, interleave: 3, ..tp(2) }, "interleave of 3"),
        ("deepseek-v3", Arrangement { dcp: 2, interleave: 0, ..tp(2) }, "interleave is 0"),
        ("llama-3.1-8b", Arrangement { dcp: 2, ..tp(8) }, "a multiple of 8 x 2, not 8"),
        ("llama-3.1-8b", blocks(0, None), "tokens, not 0"),
        ("llama-3.1-8b", blocks(24, Some(16)), "kernel blocks of 16"),
        ("deepseek-v4-flash", blocks(64, None), "a multiple of 128, not 64"),
    ];
    for (name, arrangement, cause) in cases {
        let error = Deployment::new(&preset(name, None), arrangement).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
