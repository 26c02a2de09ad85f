//! A producer's check of a peer's read, against a plain map of the bytes that are offered.
#![no_main]

use std::sync::LazyLock;

use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::plan::HeldBytes;
use kvferry_engine::transfer::{Run, Transfer};

const BLOCKS: u32 = 8;
const OFFERED: [u32; 5] = [5, 0, 1, 2, 7];
/// Two layers share region 0, with padding after each page. A third fills region 1.
const LAYERS: [(u32, u64, u64); 3] = [(0, 0, 14), (0, 6, 14), (1, 0, 4)];
const PAGE_BYTES: u64 = 4;
const REGION_LENS: [u64; 2] = [14 * BLOCKS as u64, 4 * BLOCKS as u64];

static HELD: LazyLock<HeldBytes> = LazyLock::new(|| {
    let part = |(region, offset, block)| {
        let strides = Strides { block, token: 2, shard: 1, ..Strides::default() };
        let name = format!("layer {region}.{offset}");
        Part::new(name, "u8", Span::whole(2), Span::whole(1), strides).at(region, offset)
    };
    let group = Group::new(GroupKind::Full, 2, BLOCKS, LAYERS.map(part).into());
    let layout = Layout::new("fuzzed", vec![group]);
    layout.check(&REGION_LENS).unwrap();
    HeldBytes::new(&layout, 2 * OFFERED.len() as u32, &[OFFERED.into()])
});

fn is_offered(run: Run) -> bool {
    let has = |byte: u64| {
        LAYERS.iter().filter(|layer| layer.0 == run.source.region).any(|(_, offset, stride)| {
            let mut pages = OFFERED.iter().map(|block| offset + u64::from(*block) * stride);
            pages.any(|page| (page..page + PAGE_BYTES).contains(&byte))
        })
    };
    (run.source.offset..run.source.offset + run.bytes).all(has)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(transfer) = postcard::from_bytes::<Transfer>(bytes) else { return };
    if transfer.check_source(&REGION_LENS).is_err() {
        return;
    }
    let is_allowed = HELD.check(&transfer).is_ok();
    let is_modest = transfer.bytes() <= PAGE_BYTES * (LAYERS.len() * OFFERED.len()) as u64
        && transfer.batches.iter().all(|batch| batch.shape.bytes() > 0);
    assert_eq!(is_allowed, is_modest && transfer.runs().all(is_offered));
    if is_allowed {
        assert!(transfer.chunks(3).iter().flat_map(Transfer::runs).all(is_offered));
    }
});
