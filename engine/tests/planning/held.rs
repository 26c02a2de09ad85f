//! What a peer may read under an offer.

use kvferry_engine::plan::HeldBytes;
use kvferry_engine::transfer::{Axis, Batch, Ends, Location, Shape, Transfer};

use crate::fixture::{Side, Tensor};
use crate::oracle::{Handoff, block_bytes, tables};
use crate::random::{for_each_seed, handoff};

fn read(region: usize, offset: u64, shape: Shape) -> Transfer {
    let source = Location { region: region as u32, offset };
    let bases = vec![Ends { source, target: Location::default() }];
    Transfer { batches: vec![Batch { bases, pages: vec![Ends::default()], shape }] }
}

fn every(count: u64, stride: u64) -> Axis {
    Axis { count, stride: Ends { source: stride, target: 0 } }
}

#[test]
fn a_read_passes_exactly_when_every_byte_is_payload_of_a_held_block() {
    for_each_seed(0..150, |rng| {
        let Handoff { producer, tokens, .. } = handoff(rng);
        // With a null block, the tables name exactly the blocks that are held.
        let side = Side { null_block: Some(0), ..producer };
        let offered = tables(&side, tokens, 1..side.pool);
        let rank = side.rank(0);
        let held = HeldBytes::new(&rank.layout, tokens, &offered);
        let is_held = block_bytes(&side, &rank, &offered);
        let held_bytes = is_held.iter().flatten().filter(|held| **held).count() as u64;
        for (region, is_held) in is_held.iter().enumerate() {
            for _ in 0..40 {
                let [outer, inner] = [(); 2].map(|()| every(rng.u64(1..3), rng.u64(..40)));
                let shape = Shape { outer, inner, run_bytes: rng.u64(1..5) };
                let read = read(region, rng.u64(..=is_held.len() as u64), shape);
                let mut bytes =
                    read.runs().flat_map(|r| r.source.offset..r.source.offset + r.bytes);
                let allowed = bytes.all(|byte| is_held.get(byte as usize) == Some(&true));
                assert_eq!(held.check(&read).is_ok(), allowed && read.bytes() <= held_bytes);
            }
        }
    });
}

#[test]
fn lookahead_and_scratch_blocks_are_not_readable() {
    let model = [Tensor::latent("kv", 4), Tensor::state("ssm", 1, 64)].map(|t| t.layers(0..1));
    let layout = Side::new(&model, 1).rank(0).layout;
    let held = HeldBytes::new(&layout, 20, &[vec![3, 5, 7], vec![2, 4, 6]]);
    let readable = |region| {
        let passes = |block: &u64| held.check(&read(region, block * 64, Shape::contiguous(64)));
        (0..16).filter(|block| passes(block).is_ok()).collect::<Vec<_>>()
    };
    assert_eq!((readable(0), readable(1)), (vec![3, 5], vec![4]));
}

#[test]
fn a_read_that_repeats_itself_endlessly_is_refused_at_once() {
    let layout = Side::new(&[Tensor::latent("kv", 4)], 1).rank(0).layout;
    let held = HeldBytes::new(&layout, 16, &[vec![1]]);
    assert_eq!(held.check(&read(0, 64, Shape::contiguous(64))), Ok(()));
    let forever = every(u64::MAX, 0);
    for run_bytes in [0, 1] {
        let shape = Shape { outer: forever, inner: forever, run_bytes };
        assert!(held.check(&read(0, 64, shape)).is_err());
    }
}
