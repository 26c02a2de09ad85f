//! Whole blocks to and from dense slots.

use kvferry_engine::ErrorKind::InvalidRequest;
use kvferry_engine::layout::{Group, GroupKind, Layout, Wanted};
use kvferry_engine::memory::{self, Cache, Region};
use kvferry_engine::plan::{Packing, Plan};

use crate::fixture::{SIX_ORDERS, Side, Tensor};
use crate::oracle::{Image, POISON, assert_holds, assert_refused, block_bytes, cache, poisoned};
use crate::random::{for_each_seed, handoff};

#[test]
fn a_stored_block_loads_into_any_other_with_its_payload_and_nothing_else() {
    for_each_seed(0..200, |rng| {
        let side = Side { pool: 5, null_block: None, ..handoff(rng).producer };
        let (rank, group) = (side.rank(0), rng.usize(..side.tables.len()));
        let mut noise = |&len: &u64| (0..len).map(|_| rng.u8(..)).collect();
        let before: Image = rank.region_lens.iter().map(&mut noise).collect();
        let (source, target) = (cache(&rank, &before), poisoned(&rank));
        let mut blocks = [0, 1, 2, 3, 4];
        rng.shuffle(&mut blocks);
        let [a, b, c, d, _] = blocks;

        let packing = Packing::new(&rank.layout, group).unwrap();
        let size = packing.slot_bytes();
        let slots = [Region::allocate(2 * size).unwrap()];
        let store = packing.store(&[(a, 0), (b, size)]).unwrap();
        memory::copy(&store, source.regions(), &slots).unwrap();
        let load = packing.load(&[(d, size), (c, 0)]).unwrap();
        memory::copy(&load, &slots, target.regions()).unwrap();

        let payload = |block| {
            let mut tables = vec![Vec::new(); side.tables.len()];
            tables[group].push(block);
            let mut bytes = Vec::new();
            for (region, marks) in block_bytes(&side, &rank, &tables).iter().enumerate() {
                bytes.extend((0..marks.len()).filter(|&at| marks[at]).map(|at| (region, at)));
            }
            bytes
        };
        let mut expected: Image = before.iter().map(|bytes| vec![POISON; bytes.len()]).collect();
        for (from, to) in [(payload(a), payload(c)), (payload(b), payload(d))] {
            assert_eq!(from.len() as u64, size);
            for ((region, from), (_, to)) in from.into_iter().zip(to) {
                expected[region][to] = before[region][from];
            }
        }
        assert_holds(&target, &expected);
    });
}

#[test]
fn slots_are_a_cache_that_a_plan_fills_as_the_packing_does() {
    for_each_seed(0..200, |rng| {
        let side = Side { pool: 5, null_block: None, ..handoff(rng).producer };
        let (rank, group) = (side.rank(0), rng.usize(..side.tables.len()));
        let mut noise = |&len: &u64| (0..len).map(|_| rng.u8(..)).collect();
        let source = cache(&rank, &rank.region_lens.iter().map(&mut noise).collect());
        let packing = Packing::new(&rank.layout, group).unwrap();
        let (mut slots, size) = (packing.slots().clone(), packing.slot_bytes());
        let tokens = slots.tokens_per_block;
        let whole = |group: &mut Group| {
            if let GroupKind::Window { .. } = group.kind {
                group.kind = GroupKind::Full;
            }
        };
        let mut theirs = Layout::new("", vec![rank.layout.groups[group].clone()]);
        [&mut slots, &mut theirs.groups[0]].into_iter().for_each(whole);

        let [packed, planned] = [(); 2].map(|()| Region::allocate(5 * size).unwrap());
        let ours = Cache::new(Layout::new("", vec![slots]), vec![planned.clone()]).unwrap();
        let plan = Plan::new(ours.layout(), 0, 1, &[theirs]).unwrap();
        let pull = plan.transfer(0, tokens, &[vec![3]], &[Wanted::new(0..tokens, vec![1])]);
        memory::copy(&pull.unwrap(), source.regions(), ours.regions()).unwrap();
        let store = packing.store(&[(3, size)]).unwrap();
        memory::copy(&store, source.regions(), std::slice::from_ref(&packed)).unwrap();
        let [packed, planned] = [packed, planned].map(|region| {
            let mut bytes = vec![0; 5 * size as usize];
            region.read(0, &mut bytes).map(|()| bytes).unwrap()
        });
        assert_eq!(packed, planned);
    });
}

#[test]
fn a_block_is_packed_in_runs_as_long_as_it_lies() {
    let runs = SIX_ORDERS.map(|order| {
        let side = Side { slices_apart: true, ..Side::new(&[Tensor::attention(4, 8)], 1) };
        let packing = Packing::new(&side.order(order).rank(0).layout, 0).unwrap();
        packing.store(&[(3, 0)]).unwrap().run_count()
    });
    assert_eq!(runs, [2, 2, 8, 1, 1, 1]);
}

#[test]
fn bad_blocks_and_slots_are_refused() {
    let layout = Side::new(&[Tensor::attention(1, 2)], 1).rank(0).layout;
    assert_refused(Packing::new(&layout, 1), InvalidRequest, &["no group 1"]);
    let packing = Packing::new(&layout, 0).unwrap();
    assert_refused(packing.store(&[(0, 0)]), InvalidRequest, &["null block"]);
    assert_refused(packing.load(&[(16, 0)]), InvalidRequest, &["block 16", "pool of 16"]);
    assert_refused(packing.store(&[(1, u64::MAX)]), InvalidRequest, &["beyond any memory"]);
    assert_refused(packing.store(&[(1, 127), (2, 0)]), InvalidRequest, &["128 bytes", "overlap"]);
    assert_refused(packing.load(&[(1, 0), (1, 128)]), InvalidRequest, &["block 1", "twice"]);
}
