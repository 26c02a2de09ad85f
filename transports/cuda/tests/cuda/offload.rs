//! The offload connector over a cache on a GPU.

use std::time::Duration;

use kvferry_connectors::testing::Prompt;
use kvferry_connectors::{
    Allocation, Connector, Finish, Instance, OffloadConnector, Outcome, Params, SchedulerSide,
    WorkerSide,
};
use kvferry_engine::config::ByteSize;

use crate::rig::*;
use crate::{eventually, new_gpu};

fn outcome(scheduler: &mut dyn SchedulerSide, worker: &mut dyn WorkerSide) -> Outcome {
    let mut completion = None;
    eventually(|| {
        let mut output = worker.poll().unwrap();
        scheduler.absorb(&output.report).unwrap();
        completion = output.completions.pop();
        completion.is_some()
    });
    completion.unwrap().outcome
}

#[test]
fn saves_and_loads_wait_for_the_hosts_kernels_and_are_batched_copies_of_pinned_memory() {
    let (gpu, device) = new_gpu();
    let cache =
        cache(layout(Order::TokenMajor, POOL_BLOCKS), || device.allocate(REGION_BYTES).unwrap());
    let after_slow_fill = |value| {
        for region in cache.regions() {
            gpu.launch_fill(Duration::from_millis(50), region.address(), REGION_BYTES, value);
        }
        // SAFETY: 0 is the default stream.
        unsafe { device.record_event(0) }.unwrap()
    };
    let mut instance = Instance::of(cache.layout(), 1);
    instance.hash_tokens = 1;
    let connector = OffloadConnector::new(ByteSize(16 << 20));
    let mut scheduler = connector.scheduler(&instance).unwrap();
    let mut worker = connector.worker(&instance, 0).unwrap();
    scheduler.absorb(&worker.register(cache.clone()).unwrap()).unwrap();
    let tokens = OFFERED.len() as u32 * BLOCK_TOKENS;

    let first = Prompt::new("first", 0..tokens);
    let _ = scheduler.arrived(&first, &Params::new());
    let _ = scheduler.finished(&first, Finish::ran_to_end(&[OFFERED.to_vec()], tokens));
    worker.begin_step(&scheduler.build_step().unwrap()).unwrap();
    worker.start_saves(Some(after_slow_fill(0xAA)));
    assert_eq!(outcome(&mut *scheduler, &mut *worker), Outcome::Saved);

    let second = Prompt::new("second", 0..tokens);
    let _ = scheduler.arrived(&second, &Params::new());
    assert_eq!(scheduler.lookup(&second, &[0]).unwrap().tokens, tokens);
    scheduler.allocated(&second, Allocation::new(&[WANTED.to_vec()], tokens));
    worker.begin_step(&scheduler.build_step().unwrap()).unwrap();
    let zeroed = after_slow_fill(0);
    worker.start_loads(Some(zeroed.clone()));
    assert_eq!(outcome(&mut *scheduler, &mut *worker), Outcome::Loaded);

    assert_eq!((gpu.calls("cuMemcpy"), gpu.pageable_bytes_copied()), (2, 0));
    zeroed.wait().unwrap();
    assert!(holds_only(&cache, &WANTED, 0xAA));
}
