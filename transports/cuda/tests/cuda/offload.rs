//! The offload connector over a cache on a GPU.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvferry_connectors::testing::Prompt;
use kvferry_connectors::{
    Allocation, ConnectorConfig, ConnectorRegistry, Finish, Instance, Outcome, Params,
    SchedulerSide, StackConfig, WorkerSide,
};
use kvferry_cuda::Device;
use kvferry_engine::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::memory::{Cache, DeviceCopy, DeviceEvent, DeviceMemory, MemoryError, Region};
use kvferry_engine::transfer::Transfer;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Error, ErrorKind, telemetry};

use crate::rig::*;
use crate::{contents, eventually, new_gpu, noise, settle};

/// So small that each block has a slab to itself.
const STORE_BYTES: u64 = 128 << 10;
const TOKENS: u32 = OFFERED.len() as u32 * BLOCK_TOKENS;

/// A device that notes what it is asked to copy, and may go without one of its fast paths.
#[derive(Debug)]
struct Watched {
    device: Arc<Device>,
    lacks: Option<&'static str>,
    /// The bases and the pages of each batch, for each transfer.
    transfers: Mutex<Vec<Vec<(usize, usize)>>>,
}

impl Watched {
    fn new(device: Arc<Device>, lacks: Option<&'static str>) -> Arc<Self> {
        Arc::new(Self { device, lacks, transfers: Mutex::default() })
    }

    fn cache(self: &Arc<Self>) -> Cache {
        cache(layout(Order::TokenMajor, POOL_BLOCKS), || {
            let memory = self.device.allocate(REGION_BYTES).unwrap();
            // SAFETY: the region owns the allocation that it lies in.
            unsafe { Region::from_device(self.clone(), memory.address(), REGION_BYTES, memory) }
        })
    }

    fn take_transfers(&self) -> Vec<Vec<(usize, usize)>> {
        std::mem::take(&mut self.transfers.lock().unwrap())
    }

    fn check(&self, path: &str) -> Result<(), MemoryError> {
        match self.lacks {
            Some(lacking) if lacking == path => Err(MemoryError::Device(format!("no {path}"))),
            _ => Ok(()),
        }
    }
}

impl DeviceMemory for Watched {
    fn ordinal(&self) -> u32 {
        self.device.ordinal()
    }

    fn prepare(&self) -> Result<(), MemoryError> {
        self.check("copy_kernel").and_then(|()| self.device.prepare())
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Region, MemoryError> {
        self.check("pinned_store").and_then(|()| self.device.allocate_pinned(bytes))
    }

    unsafe fn copy(&self, copies: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError> {
        // SAFETY: the caller's contract is the device's.
        unsafe { self.device.copy(copies) }
    }

    unsafe fn copy_transfer(
        &self,
        transfer: &Transfer,
        source: &[Region],
        target: &[Region],
    ) -> Result<(), MemoryError> {
        let batches = transfer.batches.iter().map(|batch| (batch.bases.len(), batch.pages.len()));
        self.transfers.lock().unwrap().push(batches.collect());
        // SAFETY: the caller's contract is the device's.
        unsafe { self.device.copy_transfer(transfer, source, target) }
    }

    fn bind_thread(&self) -> Result<(), MemoryError> {
        self.device.bind_thread()
    }
}

struct Sides {
    scheduler: Box<dyn SchedulerSide>,
    worker: Box<dyn WorkerSide>,
}

impl Sides {
    fn start(cache: &Cache, allow_fallback: bool) -> Result<Self, Error> {
        Self::of_size(STORE_BYTES, cache, allow_fallback)
    }

    fn of_size(bytes: u64, cache: &Cache, allow_fallback: bool) -> Result<Self, Error> {
        let mut stack = StackConfig::default();
        stack.engine.allow_fallback = allow_fallback;
        stack.connectors.push(ConnectorConfig::new("offload").option("size", bytes));
        let connector = ConnectorRegistry::new(TransportRegistry::default()).build(&stack)?;
        let mut instance = Instance::of(cache.layout(), 1);
        instance.hash_tokens = 1;
        let (mut scheduler, mut worker) =
            (connector.scheduler(&instance)?, connector.worker(&instance, 0)?);
        scheduler.absorb(&worker.register(cache.clone())?)?;
        Ok(Self { scheduler, worker })
    }

    fn finish(&mut self, id: &str, tokens: Range<u32>, blocks: &[BlockId]) {
        let (request, count) = (Prompt::new(id, tokens.clone()), tokens.len() as u32);
        let _ = self.scheduler.arrived(&request, &Params::new());
        let _ = self.scheduler.finished(&request, Finish::ran_to_end(&[blocks.to_vec()], count));
    }

    /// Saves what has finished, which is so many requests.
    fn save(&mut self, requests: usize, after: Option<Arc<dyn DeviceEvent>>) {
        self.worker.begin_step(&self.scheduler.build_step().unwrap()).unwrap();
        self.worker.start_saves(after);
        assert_eq!(self.outcomes(requests), vec![Outcome::Saved; requests]);
    }

    fn load(&mut self, blocks: &[BlockId], after: Option<Arc<dyn DeviceEvent>>) {
        let tokens = blocks.len() as u32 * BLOCK_TOKENS;
        let request = Prompt::new("loading", 0..tokens);
        let _ = self.scheduler.arrived(&request, &Params::new());
        assert_eq!(self.scheduler.lookup(&request, &[0]).unwrap().tokens, tokens);
        self.scheduler.allocated(&request, Allocation::new(&[blocks.to_vec()], tokens));
        self.worker.begin_step(&self.scheduler.build_step().unwrap()).unwrap();
        self.worker.start_loads(after);
        assert_eq!(self.outcomes(1), [Outcome::Loaded]);
    }

    fn outcomes(&mut self, count: usize) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        eventually(|| {
            let output = self.worker.poll().unwrap();
            self.scheduler.absorb(&output.report).unwrap();
            outcomes.extend(output.completions.into_iter().map(|completion| completion.outcome));
            outcomes.len() >= count
        });
        outcomes
    }

    fn wake(&mut self, cache: &Cache) {
        self.worker.deregister().unwrap();
        self.scheduler.absorb(&self.worker.register(cache.clone()).unwrap()).unwrap();
    }

    fn fallbacks(&self) -> Vec<(String, u64)> {
        let stats = self.worker.stats().into_iter();
        let fallbacks = stats.filter(|stat| stat.name == telemetry::FALLBACKS);
        fallbacks
            .map(|stat| (format!("{}={}", stat.labels[0].0, stat.labels[0].1), stat.value))
            .collect()
    }
}

#[test]
fn saves_and_loads_wait_for_the_hosts_kernels_and_are_one_launch_each() {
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
    let mut sides = Sides::start(&cache, false).unwrap();
    let counts = || (gpu.calls("cuLaunchKernel"), gpu.pageable_bytes_copied());
    let before = counts();

    sides.finish("first", 0..TOKENS, &OFFERED);
    sides.save(1, Some(after_slow_fill(0xAA)));
    let zeroed = after_slow_fill(0);
    sides.load(&WANTED, Some(zeroed.clone()));

    assert_eq!(counts(), (before.0 + 2, before.1));
    zeroed.wait().unwrap();
    assert!(holds_only(&cache, &WANTED, 0xAA));
}

#[test]
fn the_store_is_pinned_at_the_first_registration_and_never_again() {
    let (gpu, device) = new_gpu();
    device.prepare().unwrap();
    let cache = Watched::new(device, None).cache();
    fill(&cache, &OFFERED, 1);
    settle(gpu);
    let before = gpu.pinned_bytes();
    let mut sides = Sides::start(&cache, false).unwrap();
    assert_eq!(gpu.pinned_bytes(), before + STORE_BYTES);

    let pinnings = gpu.calls("cuMemHostRegister");
    sides.finish("first", 0..TOKENS, &OFFERED);
    sides.save(1, None);
    sides.wake(&cache);
    sides.load(&WANTED, None);
    assert_eq!(gpu.calls("cuMemHostRegister"), pinnings);
    assert!(holds(&cache, &WANTED, 1));
}

#[test]
fn a_steps_saves_are_one_batch_of_layers_by_blocks_and_so_is_a_load() {
    let device = Watched::new(new_gpu().1, None);
    let cache = device.cache();
    fill(&cache, &OFFERED, 1);
    let mut sides = Sides::start(&cache, false).unwrap();
    device.take_transfers();

    sides.finish("short", 1000..1000 + BLOCK_TOKENS, &[9]);
    sides.finish("long", 0..TOKENS, &OFFERED);
    sides.save(2, None);
    sides.load(&WANTED, None);
    assert_eq!(device.take_transfers(), [[(2, 1 + OFFERED.len())], [(2, WANTED.len())]]);
    assert!(holds(&cache, &WANTED, 1));
}

/// Saves 2,048 tokens of 28 layers that have `heads` of every four heads, and loads them elsewhere.
fn a_long_prompt_takes_one_launch_each_way(heads: u32) {
    const BLOCKS: u32 = 128;
    let strides = Strides { block: 16 << 10, kernel_block: 16 << 10, token: 1024, shard: 256 };
    let (gpu, device) = new_gpu();
    let part = |layer| {
        Part::new(format!("layer{layer}"), "fp8", Span::whole(heads), Span::whole(256), strides)
            .at(layer, 0)
    };
    let group = Group::new(GroupKind::Full, BLOCK_TOKENS, BLOCKS, (0..28).map(part).collect());
    let region_bytes = u64::from(BLOCKS) * strides.block;
    let regions = (0..28).map(|_| device.allocate(region_bytes).unwrap()).collect();
    let cache = Cache::new(Layout::new("large", vec![group]), regions).unwrap();
    let layers = Vec::from_iter((0..28).map(|layer| noise(layer, region_bytes)));
    for (region, bytes) in cache.regions().iter().zip(&layers) {
        region.write(0, bytes).unwrap();
    }
    let [saved, loaded] = [1, 2].map(|seed| {
        let mut blocks = Vec::from_iter(0..BLOCKS);
        fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
        blocks
    });
    let mut sides = Sides::of_size(64 << 20, &cache, false).unwrap();
    sides.finish("first", 0..BLOCKS * BLOCK_TOKENS, &saved);

    let counts = || ["cuLaunchKernel", "cuMemcpy", "cu"].map(|prefix| gpu.calls(prefix));
    settle(gpu);
    let before = counts();
    sides.save(1, None);
    let between = counts();
    sides.load(&loaded, None);
    for (from, to) in [(before, between), (between, counts())] {
        let [launches, uploads, calls] = [0, 1, 2].map(|kind| to[kind] - from[kind]);
        assert_eq!((launches, uploads), (1, 1));
        assert!(calls < 10, "{calls} driver calls");
    }

    for (region, original) in cache.regions().iter().zip(&layers) {
        let (mut expected, run) = (original.clone(), heads as usize * strides.shard as usize);
        for (from, to) in saved.iter().zip(&loaded) {
            for row in (0..strides.block).step_by(strides.token as usize) {
                let at = |block: &BlockId| (u64::from(*block) * strides.block + row) as usize;
                expected[at(to)..][..run].copy_from_slice(&original[at(from)..][..run]);
            }
        }
        assert!(contents(region) == expected);
    }
}

#[test]
fn thousands_of_whole_pages_take_one_launch_each_way() {
    a_long_prompt_takes_one_launch_each_way(4);
}

#[test]
fn tens_of_thousands_of_shreds_take_one_launch_each_way() {
    a_long_prompt_takes_one_launch_each_way(1);
}

#[test]
fn a_store_that_began_on_the_host_is_counted_as_unpinned_under_a_gpu() {
    let on_host =
        cache(layout(Order::TokenMajor, POOL_BLOCKS), || Region::allocate(REGION_BYTES).unwrap());
    fill(&on_host, &OFFERED, 1);
    let mut sides = Sides::start(&on_host, true).unwrap();
    sides.finish("first", 0..TOKENS, &OFFERED);
    sides.save(1, None);
    assert_eq!(sides.fallbacks(), []);

    let on_gpu = Watched::new(new_gpu().1, None).cache();
    sides.wake(&on_gpu);
    sides.load(&WANTED, None);
    assert!(holds(&on_gpu, &WANTED, 1));
    assert_eq!(sides.fallbacks(), [("transport=pinned_store".into(), 1)]);
}

#[test]
fn a_missing_fast_path_is_counted_once_or_refused() {
    for path in ["copy_kernel", "pinned_store"] {
        let cache = Watched::new(new_gpu().1, Some(path)).cache();
        let refusal = Sides::start(&cache, false).err().unwrap();
        let message = refusal.to_string();
        assert_eq!(refusal.kind(), ErrorKind::Device);
        assert!(message.contains(&format!("no {path}; `allow_fallback`")), "{message}");

        fill(&cache, &OFFERED, 1);
        let mut sides = Sides::start(&cache, true).unwrap();
        sides.finish("first", 0..TOKENS, &OFFERED);
        sides.save(1, None);
        sides.wake(&cache);
        sides.load(&WANTED, None);
        assert!(holds(&cache, &WANTED, 1));
        assert_eq!(sides.fallbacks(), [(format!("transport={path}"), 1)]);
    }
}
