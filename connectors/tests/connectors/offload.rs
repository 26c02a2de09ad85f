//! The prefix cache in host memory.

use std::ops::Range;
use std::time::{Duration, Instant};

use kvferry_connectors::testing::{Host, Prompt, Setup, Stage};
use kvferry_connectors::{
    Allocation, Connector, Finish, Instance, Message, Outcome, Params, SchedulerSide, Stat,
    WorkerSide, metric,
};
use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::memory::{Cache, Region};

use crate::support::{multi, offload, start};
use crate::tiers;

/// A block of [`Setup::dense`].
const BLOCK_BYTES: u64 = 16 * 16;

/// Serves `tokens` until they are stored, and says how many came from the store.
fn hit(host: &mut Host, tokens: impl IntoIterator<Item = u32>) -> u32 {
    let loaded = host.serve(Prompt::new("request", tokens)).loaded_tokens();
    host.settle();
    loaded
}

fn then_other(shared: Range<u32>, ending: u32) -> impl Iterator<Item = u32> {
    shared.chain(ending * 1000..ending * 1000 + 40)
}

#[test]
fn a_hit_is_the_whole_blocks_of_the_longest_shared_prefix() {
    let mut host = start(offload(1 << 40), Setup::dense(2));
    assert_eq!(hit(&mut host, 0..100), 0);
    assert_eq!(hit(&mut host, then_other(0..50, 1)), 48);
    assert_eq!(hit(&mut host, 0..96), 96);
    assert_eq!(hit(&mut host, 1..100), 0);
    assert_eq!(host.stat("offload", metric::LOADED_TOKENS), 48 + 96);
    assert_eq!(host.stat("offload", metric::LOADED_BYTES), 9 * BLOCK_BYTES);
    assert_eq!(host.stat("offload", metric::STORED_BYTES), (6 + 2 + 6) * BLOCK_BYTES);
}

#[test]
fn hashes_may_be_coarser_or_finer_than_blocks() {
    for (hash_tokens, expected) in [(64, 64), (4, 80), (24, 48)] {
        let mut setup = Setup::dense(1);
        setup.instance.hash_tokens = hash_tokens;
        let mut host = start(offload(1 << 20), setup);
        hit(&mut host, 0..200);
        assert_eq!(hit(&mut host, then_other(0..95, 1)), expected, "{hash_tokens}");
    }
}

#[test]
fn generated_tokens_are_stored_for_the_next_turn() {
    let mut host = start(offload(1 << 20), Setup::hybrid(1));
    host.serve(Prompt::new("turn", 0..20).generating(50));
    host.settle();
    assert_eq!(hit(&mut host, then_other(0..70, 1)), 64);
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut host = start(offload(8 * BLOCK_BYTES), Setup::dense(2));
    let text = |number: u32| number * 100..number * 100 + 64;
    assert_eq!([0, 1, 0].map(|number| hit(&mut host, text(number))), [0, 0, 64]);
    hit(&mut host, 900..932);
    assert_eq!(host.stat("offload", metric::EVICTED_BLOCKS), 2);
    assert_eq!([0, 1].map(|number| hit(&mut host, text(number))), [64, 32]);
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 8 * BLOCK_BYTES);
}

#[test]
fn a_prompt_larger_than_the_store_keeps_its_head() {
    let mut host = start(offload(4 * BLOCK_BYTES), Setup::dense(1));
    assert_eq!([(); 2].map(|()| hit(&mut host, 0..200)), [0, 64]);
}

#[test]
fn blocks_promised_to_a_waiting_request_are_not_evicted() {
    let mut setup = Setup::dense(1);
    setup.pool_blocks = 12;
    let mut host = start(offload(4 * BLOCK_BYTES), setup);
    hit(&mut host, 0..64);
    host.submit(Prompt::new("a running", 500..508).generating(140));
    host.submit(Prompt::new("b waiting", 0..64));
    host.step_until(|host| host.served("a running").computed_tokens > 100);
    assert_eq!(host.stage("b waiting"), Stage::Waiting);
    host.settle();
    assert_eq!(host.served("b waiting").loaded_tokens(), 64);
}

#[test]
fn a_window_is_saved_before_its_blocks_are_reused_and_only_its_last_blocks_are_loaded() {
    let mut setup = Setup::new(1, &[(GroupKind::Full, 16), (GroupKind::Window { tokens: 32 }, 16)]);
    (setup.chunk_tokens, setup.device_lag) = (64, Duration::from_millis(5));
    let mut host = start(offload(1 << 20), setup);
    hit(&mut host, 0..400);
    assert_eq!(hit(&mut host, then_other(0..120, 1)), 112);
    assert_eq!(host.stat("offload", metric::LOADED_BYTES), (7 + 2) * BLOCK_BYTES);
}

#[test]
fn a_recurrent_hit_ends_where_a_state_was_kept_and_before_the_last_token() {
    let mut setup = Setup::hybrid(2);
    (setup.chunk_tokens, setup.device_lag) = (64, Duration::from_millis(5));
    let mut host = start(offload(1 << 20), setup);
    hit(&mut host, 0..192);
    assert_eq!(hit(&mut host, then_other(0..120, 1)), 64);
    assert_eq!(hit(&mut host, 0..192), 128);
    assert_eq!(hit(&mut host, 0..193), 192);
}

/// Its snapshots and windows are overwritten in the next step, long before its device has ended this.
fn taking_snapshots() -> Setup {
    let mut setup = Setup::hybrid(2);
    (setup.takes_snapshots, setup.instance.zeroes_before_step) = (true, true);
    (setup.chunk_tokens, setup.device_lag) = (256, Duration::from_millis(20));
    setup
}

#[test]
fn a_snapshot_from_within_a_step_is_a_hit_with_its_window() {
    for connector in [offload(1 << 20), multi([multi([offload(1 << 20)])])] {
        let mut host = start(connector, taking_snapshots());
        // The state is one token old, and a block less one.
        for (text, generated) in [(0..97, 0), (200..311, 0), (400..512, 3)] {
            host.serve(Prompt::new("first", text.clone()).generating(generated));
            host.settle();
            assert_eq!(hit(&mut host, text), 96);
        }
    }
}

#[test]
fn a_host_that_keeps_no_pins_has_no_snapshot_stored() {
    let mut setup = taking_snapshots();
    setup.keeps_pins = false;
    let mut host = start(offload(1 << 20), setup);
    assert_eq!([(); 2].map(|()| hit(&mut host, 0..100)), [0, 0]);
}

#[test]
fn a_snapshot_that_is_taken_back_or_outdated_while_it_is_saved_is_never_a_wrong_hit() {
    let after = |end: fn(&mut Host)| {
        let mut host = start(offload(1 << 20), taking_snapshots());
        host.submit(Prompt::new("first", 0..100).generating(2));
        host.step();
        end(&mut host);
        host.settle();
        hit(&mut host, 0..100)
    };
    // The host checks the bytes, should the save have ended in time.
    assert!([0, 96].contains(&after(|host| host.abort("first"))));
    assert_eq!(after(|host| host.preempt("first")), 96);
    assert_eq!(after(Host::reset), 0);
}

#[test]
fn an_elastic_cache_keeps_a_snapshot_pinned_until_it_is_saved() {
    let mut setup = Setup::new(1, &[(GroupKind::State, 16)]);
    (setup.takes_snapshots, setup.instance.elastic) = (true, true);
    (setup.instance.zeroes_before_step, setup.device_lag) = (true, Duration::from_millis(20));
    let mut host = start(offload(1 << 20), setup);
    host.submit(Prompt::new("first", 0..30).generating(2));
    host.step();
    host.abort("first");
    host.settle();
    assert_eq!(hit(&mut host, 0..30), 16);
}

#[test]
fn a_host_that_zeroes_blocks_before_the_barrier_gets_none_of_them_back() {
    let mut setup = Setup::hybrid(2);
    setup.instance.zeroes_before_step = true;
    (setup.chunk_tokens, setup.device_lag) = (64, Duration::from_millis(50));
    let mut host = start(offload(1 << 20), setup);
    host.submit(Prompt::new("preempted", 0..192));
    host.step();
    host.preempt("preempted");
    host.settle();
    // The host checks the bytes of whichever of the earlier windows were saved in time.
    for end in [70, 140] {
        hit(&mut host, then_other(0..end, end));
    }
    assert_eq!(hit(&mut host, 0..193), 192);
}

#[test]
fn an_elastic_cache_is_read_only_while_the_request_is_held() {
    let mut setup = Setup::dense(1);
    setup.instance.elastic = true;
    let mut host = start(offload(1 << 20), setup);
    host.submit(Prompt::new("a", 0..64).generating(10));
    host.step_until(|host| host.served("a").computed_tokens > 70);
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 0);
    host.settle();
    assert_eq!(hit(&mut host, 0..70), 64);
}

#[test]
fn a_reset_forgets_every_prefix_and_a_sleep_forgets_none() {
    let mut host = start(offload(1 << 20), Setup::dense(1));
    hit(&mut host, 0..64);
    host.sleep_and_wake();
    assert_eq!(hit(&mut host, 0..64), 64);
    host.reset();
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 0);
    assert_eq!(hit(&mut host, 0..64), 0);
}

#[test]
fn a_request_that_runs_across_a_reset_does_not_store_its_old_blocks_again() {
    let mut host = start(offload(1 << 20), Setup::dense(1));
    host.submit(Prompt::new("running", 0..64).generating(40));
    (0..4).for_each(|_| host.step());
    host.reset();
    host.settle();
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 0);
}

#[test]
fn a_budget_that_holds_nothing_is_refused_with_the_least_that_would() {
    let error = Host::start(&*offload(500), Setup::hybrid(2)).err().unwrap();
    assert!(error.to_string().contains("must be at least 768B"), "{error}");
}

/// LMCache/LMCache#3278.
#[test]
fn a_chunk_that_two_requests_share_outlives_the_first_and_is_freed_once() {
    let mut setup = Setup::new(1, &[(GroupKind::Full, 256)]);
    (setup.pool_blocks, setup.chunk_tokens) = (3, 256);
    let mut host = start(offload(256 * 16), setup);
    hit(&mut host, 0..256);
    // There are blocks for one at a time, and the first has a chunk of its own to store.
    host.submit(Prompt::new("a", (0..256).chain(1000..1300)));
    host.submit(Prompt::new("b", (0..256).chain(2000..2010)));
    host.settle();
    assert_eq!(["a", "b"].map(|id| host.served(id).loaded_tokens()), [256, 256]);
    assert_eq!(host.stat("offload", metric::EVICTED_BLOCKS), 0);
    hit(&mut host, 5000..5256);
    assert_eq!(host.stat("offload", metric::EVICTED_BLOCKS), 1);
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 256 * 16);
}

/// The two sides of an offload, over caches of four blocks of 16 one-byte tokens.
struct Sides {
    scheduler: Box<dyn SchedulerSide>,
    workers: Vec<Box<dyn WorkerSide>>,
    instance: Instance,
    registrations: Vec<Message>,
}

impl Sides {
    fn new(regions: &[Region]) -> Self {
        Self::of(&*offload(1 << 20), regions)
    }

    fn of(connector: &dyn Connector, regions: &[Region]) -> Self {
        let strides = Strides { block: 16, token: 1, ..Strides::default() };
        let part = Part::new("kv", "u8", Span::whole(1), Span::whole(1), strides);
        let layout = Layout::new("test", vec![Group::new(GroupKind::Full, 16, 4, vec![part])]);
        let mut instance = Instance::of(&layout, regions.len() as u32);
        instance.hash_tokens = 1;
        let (mut workers, mut registrations) = (Vec::new(), Vec::new());
        for (rank, region) in (0..).zip(regions) {
            let mut worker = connector.worker(&instance, rank).unwrap();
            let cache = Cache::new(layout.clone(), vec![region.clone()]).unwrap();
            registrations.push(worker.register(cache).unwrap());
            workers.push(worker);
        }
        let scheduler = Self::scheduler(connector, &instance, &registrations);
        Self { scheduler, workers, instance, registrations }
    }

    fn scheduler(
        connector: &dyn Connector,
        instance: &Instance,
        registrations: &[Message],
    ) -> Box<dyn SchedulerSide> {
        let mut scheduler = connector.scheduler(instance).unwrap();
        scheduler.identify(&tiers::weights("first"));
        registrations.iter().for_each(|report| scheduler.absorb(report).unwrap());
        scheduler
    }

    fn arrive(&mut self, id: &str) -> (Prompt, u32) {
        let request = Prompt::new(id, 0..16);
        let _ = self.scheduler.arrived(&request, &Params::new());
        let supply = std::iter::repeat_with(|| self.scheduler.lookup(&request, &[0]))
            .flatten()
            .next()
            .unwrap();
        (request, supply.tokens)
    }

    fn save_block_0(&mut self) {
        let (request, _) = self.arrive("first");
        let _ = self.scheduler.finished(&request, Finish::ran_to_end(&[vec![0]], 16));
        self.step();
    }

    fn step(&mut self) {
        let metadata = self.scheduler.build_step().unwrap();
        for worker in &mut self.workers {
            worker.begin_step(&metadata).unwrap();
            worker.start_loads(None);
            worker.start_saves(None);
        }
    }

    fn hear(&mut self, rank: usize) -> Outcome {
        let deadline = Instant::now() + Duration::from_secs(60);
        while Instant::now() < deadline {
            let mut output = self.workers[rank].poll().unwrap();
            self.scheduler.absorb(&output.report).unwrap();
            match output.completions.pop() {
                Some(completion) => return completion.outcome,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        panic!("rank {rank} gave no completion");
    }
}

#[test]
fn a_block_is_a_hit_only_once_every_rank_has_stored_it() {
    for second_rank_fails in [false, true] {
        let mut sides = Sides::new(&[(); 2].map(|()| Region::allocate(64).unwrap()));
        if second_rank_fails {
            sides.workers[1].deregister().unwrap();
        }
        sides.save_block_0();
        assert_eq!((sides.hear(0), sides.arrive("early").1), (Outcome::Saved, 0));
        let expected = if second_rank_fails { 0 } else { 16 };
        assert_eq!((sides.hear(1), sides.arrive("late").1), (Outcome::Saved, expected));
    }
}

#[test]
fn a_new_scheduler_over_running_ranks_is_not_given_the_answers_to_the_old_ones_orders() {
    let folder = tempfile::tempdir().unwrap();
    let connector = tiers::store(1 << 20).disk(tiers::disk(folder.path()));
    let mut sides = Sides::of(&connector, &[Region::allocate(64).unwrap()]);
    sides.save_block_0();
    assert_eq!(sides.hear(0), Outcome::Saved);
    while Stat::sum(&sides.scheduler.stats(), "offload", metric::DISK_SAVED_BLOCKS) == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    sides.scheduler = Sides::scheduler(&connector, &sides.instance, &sides.registrations);
    assert_eq!(sides.arrive("second").1, 0);
    assert_eq!(Sides::of(&connector, &[Region::allocate(64).unwrap()]).arrive("third").1, 16);

    // The old one's orders could still be under way in any slot.
    sides.save_block_0();
    assert_eq!(sides.hear(0), Outcome::Saved);
    assert_eq!(Stat::sum(&sides.scheduler.stats(), "offload", metric::FAILED_SAVES), 1);
}

#[test]
fn a_cache_on_a_device_is_saved_and_loaded() {
    kvferry_cuda_standin::install();
    let region = kvferry_cuda::Device::open(0).unwrap().allocate(64).unwrap();
    region.write(0, b"sixteen bytes...").unwrap();
    let mut sides = Sides::new(std::slice::from_ref(&region));
    sides.save_block_0();
    assert_eq!(sides.hear(0), Outcome::Saved);

    let (request, tokens) = sides.arrive("second");
    sides.scheduler.allocated(&request, Allocation::new(&[vec![2]], tokens));
    sides.step();
    assert_eq!(sides.hear(0), Outcome::Loaded);
    let mut loaded = [0; 16];
    region.read(32, &mut loaded).unwrap();
    assert_eq!(&loaded, b"sixteen bytes...");
}
