//! Layouts that are malformed by mistake or by design.

use std::collections::BTreeSet;

use fastrand::Rng;
use kvferry_engine::Error;
use kvferry_engine::ErrorKind::Config;
use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::plan::{HeldBytes, Packing, Plan};

use crate::fixture::{Side, Tensor};
use crate::oracle::assert_refused;
use crate::random::{for_each_seed, handoff, pick};

/// Two layers of 16 blocks of 256 bytes, in a region that fits them exactly.
fn register(change: impl FnOnce(&mut Group)) -> Result<Cache, Error> {
    let mut layout = Side::new(&[Tensor::attention(2, 4)], 1).rank(0).layout;
    change(&mut layout.groups[0]);
    Cache::new(layout, vec![Region::allocate(2 * 16 * 256).unwrap()])
}

#[test]
fn a_malformed_layout_is_refused_by_part_and_field() {
    let group = |change: fn(&mut Group), words: &[&str]| {
        assert_refused(register(change), Config, words);
    };
    let part = |change: fn(&mut Part), words: &[&str]| {
        let words = [words, &["`1.kv`"]].concat();
        assert_refused(register(|group| change(&mut group.parts[1])), Config, &words);
    };
    register(|_| ()).unwrap();
    group(|g| g.tokens_per_block = 0, &["tokens_per_block is 0"]);
    group(|g| g.blocks = 0, &["blocks is 0"]);
    group(|g| g.kind = GroupKind::Window { tokens: 0 }, &["window is 0"]);
    group(|g| g.blocks = 17, &["17 blocks", "byte 8448", "8192 bytes"]);
    group(|g| g.parts[1].name = "0.kv".into(), &["`0.kv`", "listed twice"]);
    group(|g| g.parts = vec![g.parts[0].clone(); 70_000], &["70000 parts", "limit"]);
    part(|p| p.offset += 1, &["byte 8193", "8192 bytes"]);
    part(|p| p.offset -= 1, &["`0.kv`", "share bytes"]);
    part(|p| p.offset = u64::MAX, &["beyond any memory"]);
    part(|p| p.region = 1, &["region 1", "1 regions"]);
    part(|p| p.shard.start = 1, &["shard", "start 1", "total, 2"]);
    part(|p| p.cell.len = 0, &["cell", "len 0"]);
    part(|p| p.kernel_blocks = 0, &["kernel_blocks is 0"]);
    part(|p| p.kernel_blocks = 3, &["16", "3 kernel blocks"]);
    part(|p| p.tokens_per_cell = 5, &["16", "5 tokens"]);
    part(|p| p.opaque = Some("packed".into()), &["tokens_per_cell is 1", "16 tokens"]);
    part(|p| p.strides.token = 7, &["overlaps itself", "strides.token is 7", "8 bytes"]);
    part(|p| p.strides.block = 0, &["overlaps itself", "strides.block is 0"]);
}

#[test]
fn parts_collide_through_two_regions_over_the_same_memory() {
    let mut layout = register(|_| ()).unwrap().layout().as_ref().clone();
    layout.groups[0].parts[1] = layout.groups[0].parts[1].clone().at(1, 0);
    let region = Region::allocate(4096).unwrap();
    assert_refused(Cache::new(layout, vec![region.clone(), region]), Config, &["share bytes"]);
}

#[test]
fn two_parts_are_refused_exactly_when_they_share_a_byte() {
    let region = Region::allocate(4096).unwrap();
    for_each_seed(0..3000, |rng| {
        let (first, first_bytes) = scattered_part(rng, "first");
        let (second, second_bytes) = scattered_part(rng, "second");
        let group = Group::new(GroupKind::Full, 2, 2, vec![first, second]);
        let cache = Cache::new(Layout::new("model", vec![group]), vec![region.clone()]);
        assert_eq!(cache.is_ok(), first_bytes.is_disjoint(&second_bytes), "{cache:?}");
    });
}

/// Two blocks, tokens and heads with gaps between them, and every byte that they cover.
fn scattered_part(rng: &mut Rng, name: &str) -> (Part, BTreeSet<u64>) {
    let (offset, cell_bytes) = (rng.u64(..24), rng.u32(1..=2));
    let mut bytes: BTreeSet<_> = (offset..offset + u64::from(cell_bytes)).collect();
    let mut strides = [(); 3].map(|()| {
        let stride = bytes.last().unwrap() - offset + rng.u64(1..12);
        bytes.extend(bytes.clone().into_iter().map(|byte| byte + stride));
        stride
    });
    rng.shuffle(&mut strides);
    let [block, token, shard] = strides;
    let strides = Strides { block, kernel_block: 0, token, shard };
    (Part::new(name, "u8", Span::whole(2), Span::whole(cell_bytes), strides).at(0, offset), bytes)
}

#[test]
fn a_hostile_producer_causes_no_panic_and_no_copy_out_of_bounds() {
    for_each_seed(0..2500, |rng| {
        let mut handoff = handoff(rng);
        let (local, mut remote) = (handoff.consumer.rank(0), handoff.producer.layouts());
        let liar = rng.usize(..remote.len());
        for _ in 0..rng.u8(1..4) {
            corrupt(rng, &mut remote[liar], &mut handoff.offered);
        }
        let tokens = pick(rng, &[handoff.tokens, handoff.tokens, handoff.tokens, 0, u32::MAX]);
        let lens = match rng.bool() {
            true => handoff.producer.rank(liar as u32).region_lens,
            false => vec![u64::MAX - 1; 8],
        };
        let fits = remote[liar].check(&lens).is_ok();
        let _ = remote[liar].check_offer(tokens, &handoff.offered);
        let Ok(plan) = Plan::new(&local.layout, 0, 1, &remote) else { return };
        let Ok(transfer) = plan.transfer(liar as u32, tokens, &handoff.offered, &handoff.wanted)
        else {
            return;
        };
        transfer.check_target(&local.region_lens).unwrap();
        if fits {
            transfer.check_source(&lens).unwrap();
        }
    });
}

#[test]
fn an_offer_that_was_never_checked_holds_no_byte_outside_the_pool() {
    let cache = register(|_| ()).unwrap();
    let read = Packing::new(cache.layout(), 0).unwrap().store(&[(1, 0)]).unwrap();
    for tables in [vec![], vec![vec![1]], vec![vec![1, u32::MAX]]] {
        assert!(HeldBytes::new(cache.layout(), 32, &tables).check(&read).is_err());
    }
}

fn corrupt(rng: &mut Rng, layout: &mut Layout, offered: &mut [Vec<u32>]) {
    let small = pick(rng, &[0, 1, 2, 3, 1 << 16, 1 << 31, u32::MAX - 1, u32::MAX]);
    let large = pick(rng, &[0, 1, 1 << 32, 1 << 57, 1 << 61, 1 << 63, u64::MAX]);
    let index = rng.usize(..layout.groups.len());
    let (Group { kind, tokens_per_block, blocks, null_block, parts, slice, .. }, table) =
        (&mut layout.groups[index], &mut offered[index]);
    match (rng.u8(..14), rng.choice(parts.iter_mut())) {
        (0, _) => *kind = pick(rng, &[GroupKind::State, GroupKind::Window { tokens: small }]),
        (1, _) => *tokens_per_block = small,
        (2, _) => *blocks = small,
        (3, _) => *null_block = Some(small),
        (4, _) => table.insert(0, small),
        (12.., _) => {
            *rng.choice([&mut slice.rank, &mut slice.ranks, &mut slice.interleave]).unwrap() =
                small;
        }
        (5, _) | (_, None) => table.truncate(small as usize),
        (6..9, Some(Part { offset, strides, .. })) => {
            let Strides { block, kernel_block, token, shard } = strides;
            *rng.choice([offset, block, kernel_block, token, shard]).unwrap() = large;
        }
        (_, Some(Part { region, shard, cell, kernel_blocks, tokens_per_cell, .. })) => {
            let Span { start, len, total } = if rng.bool() { shard } else { cell };
            *rng.choice([region, start, len, total, kernel_blocks, tokens_per_cell]).unwrap() =
                small;
        }
    }
}
