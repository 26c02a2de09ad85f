//! What planning costs, beside the copy that it plans.

use std::hint::black_box;
use std::slice;

use criterion::{BenchmarkId, Criterion, Throughput};
use kvferry_benches::{CHAT_TOKENS, LAYERS, PAGE_BYTES, layout, request};
use kvferry_engine::layout::Layout;
use kvferry_engine::memory::{self, Region};
use kvferry_engine::plan::{HeldBytes, Plan};

const POOL_BLOCKS: u32 = 2048;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    per_producer(&mut criterion);
    per_request(&mut criterion);
    bare_copy(&mut criterion);
    criterion.final_summary();
}

fn plan(layout: &Layout) -> Plan {
    Plan::new(layout, 0, 1, slice::from_ref(layout)).unwrap()
}

fn per_producer(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("plan");
    for pool_blocks in [512, 187_000] {
        let layout = layout(pool_blocks);
        group.bench_function(BenchmarkId::new("pool", pool_blocks), |b| {
            b.iter(|| plan(black_box(&layout)));
        });
    }
}

fn per_request(criterion: &mut Criterion) {
    let layout = layout(POOL_BLOCKS);
    let plan = plan(&layout);
    for (name, tokens) in [("chat", CHAT_TOKENS), ("chat_x10", 10 * CHAT_TOKENS)] {
        let (offered, wanted) = request(tokens, POOL_BLOCKS);
        let transfer =
            || plan.transfer(0, tokens, black_box(&offered), black_box(&wanted)).unwrap();
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(transfer().run_count()));
        group.bench_function("strided_form", |b| b.iter(transfer));
        group.bench_function("every_run", |b| b.iter(|| transfer().runs().map(black_box).count()));
        let read = transfer();
        group.bench_function("producer_check", |b| {
            b.iter(|| HeldBytes::new(&layout, tokens, black_box(&offered)).check(&read).unwrap());
        });
    }
}

/// The same runs copied within this process on one thread, for scale.
fn bare_copy(criterion: &mut Criterion) {
    let pool_blocks = 256;
    let touched = vec![1; pool_blocks as usize * PAGE_BYTES as usize];
    let region = |_| {
        let region = Region::allocate(touched.len() as u64).unwrap();
        region.write(0, &touched).unwrap();
        region
    };
    let [source, target] = [(); 2].map(|()| (0..LAYERS).map(region).collect::<Vec<_>>());
    let (offered, wanted) = request(CHAT_TOKENS, pool_blocks);
    let transfer = plan(&layout(pool_blocks)).transfer(0, CHAT_TOKENS, &offered, &wanted).unwrap();
    let mut group = criterion.benchmark_group("copy");
    group.throughput(Throughput::BytesDecimal(transfer.bytes()));
    group.bench_function("chat", |b| b.iter(|| memory::copy(&transfer, &source, &target).unwrap()));
}
