//! The copy kernel. It takes a [`Batch`] as it is, so the host's work follows the layers and the
//! blocks, not the pieces.
#![allow(unsafe_code)]

mod function;
mod launch;
mod queue;
mod self_test;

use kvferry_engine::memory::{DeviceCopy, MemoryError, Region};
use kvferry_engine::transfer::{Batch, ChunkSize, Chunks, Ends, Location, Transfer};
use parking_lot::{Condvar, Mutex};

use self::function::Function;
use self::queue::{Queue, TABLE_ENTRIES};
use crate::driver::Gpu;
use crate::event::Wait;
use crate::{CudaError, Device, settings};

const PTX: &str = concat!(include_str!("../../kernel/copy.ptx"), "\0");
/// What the PTX needs: CUDA 12.0, and Turing.
const OLDEST_DRIVER: u32 = 12_000;
const OLDEST_GPU: (u32, u32) = (7, 5);

/// Nothing can cancel a launch, so this bounds the wait for one: under 3 ms at 25 GB/s.
/// Tiny pieces are bounded by their number, and so is the list of pages that a launch is given.
pub(crate) const LAUNCH: ChunkSize = ChunkSize { bytes: 64 << 20, runs: 1 << 19, pages: 1 << 16 };
/// Copies that run at once. Further threads wait.
const QUEUES: usize = 8;

/// When and how the kernel is used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// Longer runs go to the copy engines, which take no multiprocessor from the model.
    host_below_bytes: u64,
    device_below_bytes: u64,
    most_blocks: u32,
    spin_below_bytes: u64,
}

impl Tuning {
    pub fn from_environment() -> Result<Self, CudaError> {
        let below = "a number of bytes, or 0 for no kernel";
        let below = settings::number("KVFERRY_CUDA_KERNEL_BELOW", below)?.map(u64::from);
        let blocks = settings::number("KVFERRY_CUDA_KERNEL_BLOCKS", "a number of thread blocks")?;
        let spin = settings::number("KVFERRY_CUDA_SPIN_BELOW", "a number of bytes")?;
        Ok(Self {
            spin_below_bytes: spin.unwrap_or(4 << 20).into(),
            host_below_bytes: below.unwrap_or(32 << 10),
            device_below_bytes: below.unwrap_or(256 << 10),
            most_blocks: blocks.unwrap_or(16).max(1),
        })
    }

    /// Why the kernel is not meant to run on `gpu`, if it is not.
    pub fn exclusion(self, gpu: Gpu) -> Result<Option<&'static str>, CudaError> {
        Ok(if self.device_below_bytes == 0 {
            Some("KVFERRY_CUDA_KERNEL_BELOW is 0")
        } else if gpu.driver.version < OLDEST_DRIVER {
            Some("it needs a driver for CUDA 12.0 or later")
        } else if gpu.compute_capability()? < OLDEST_GPU {
            Some("it needs compute capability 7.5 or later")
        } else {
            None
        })
    }
}

/// A kernel that has passed its self-test on one device.
#[derive(Debug)]
pub(crate) struct Kernel {
    function: Function,
    tuning: Tuning,
    idle: Mutex<Vec<Queue>>,
    one_is_idle: Condvar,
}

/// The regions at the two ends of a transfer.
pub(crate) type Regions<'a> = Ends<&'a [Region]>;

impl Kernel {
    /// `None` where it is not meant to run.
    pub fn load(device: &Device, tuning: Tuning) -> Result<Option<Self>, MemoryError> {
        if let Some(cause) = tuning.exclusion(device.context.gpu)? {
            tracing::warn!(cause, "the copy kernel is off, so small pieces are slow");
            return Ok(None);
        }
        let kernel = Self {
            function: Function::load(device.context, tuning.most_blocks)?,
            tuning,
            idle: Mutex::new((0..QUEUES).map(|_| Queue::new(device)).collect::<Result<_, _>>()?),
            one_is_idle: Condvar::new(),
        };
        self_test::run(&kernel, device)?;
        Ok(Some(kernel))
    }

    /// Copies small pieces with the kernel and the rest with the copy engines, and waits.
    ///
    /// # Safety
    /// The transfer lies within the regions.
    pub unsafe fn copy(
        &self,
        device: &Device,
        transfer: &Transfer,
        regions: Regions<'_>,
    ) -> Result<(), CudaError> {
        // SAFETY: the caller's contract.
        unsafe { self.copy_where(device, transfer, regions, |it| self.suits(it, regions)) }
    }

    fn suits(&self, batch: &Batch, regions: Regions<'_>) -> bool {
        let Some(base) = batch.bases.first() else { return false };
        let on_device =
            |regions: &[Region], at: Location| regions[at.region as usize].device().is_some();
        let below_bytes =
            if on_device(regions.source, base.source) && on_device(regions.target, base.target) {
                self.tuning.device_below_bytes
            } else {
                self.tuning.host_below_bytes
            };
        batch.shape.run_bytes < below_bytes && batch.bytes() > batch.shape.run_bytes
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_where(
        &self,
        device: &Device,
        transfer: &Transfer,
        regions: Regions<'_>,
        by_kernel: impl Fn(&Batch) -> bool,
    ) -> Result<(), CudaError> {
        let start = |queue: &mut Queue, chunk: &Transfer| {
            let mut large = Transfer::default();
            for batch in chunk.batches.iter().filter(|it| it.bytes() > 0) {
                match by_kernel(batch).then(|| addresses(device, batch, regions)).flatten() {
                    // SAFETY: the batch is in bounds of regions that the kernel reaches.
                    Some(bases) => unsafe { self.push(queue, &bases, batch) }?,
                    None => large.batches.push(batch.clone()),
                }
            }
            let copies = DeviceCopy::list(&large, regions.source, regions.target);
            // SAFETY: as above. The regions are borrowed until the stream is idle.
            unsafe { device.copier.start(&copies, queue.stream.0) }
        };
        let is_short = transfer.bytes() < self.tuning.spin_below_bytes;
        let copy = |queue: &mut Queue| {
            if LAUNCH.fewest_chunks(transfer) <= 1 {
                start(queue, transfer)?;
            } else {
                Chunks::of(transfer, LAUNCH).try_for_each(|chunk| start(queue, &chunk))?;
            }
            // SAFETY: the context is current, and `start` has pushed only what the kernel reaches.
            unsafe { queue.run(&self.function, if is_short { Wait::Spin } else { Wait::Sleep }) }
        };
        self.with_queue(|queue| device.context.run(|| copy(queue).inspect_err(|_| queue.abandon())))
    }

    /// # Safety
    /// As for [`Queue::run`].
    unsafe fn push(
        &self,
        queue: &mut Queue,
        bases: &[Ends<u64>],
        batch: &Batch,
    ) -> Result<(), CudaError> {
        for bases in bases.chunks(TABLE_ENTRIES / 2) {
            for pages in batch.pages.chunks(TABLE_ENTRIES - bases.len()) {
                if !queue.has_room(bases.len() + pages.len()) {
                    // SAFETY: the caller's contract.
                    unsafe { queue.run(&self.function, Wait::Sleep) }?;
                }
                queue.push(bases, pages, batch.shape);
            }
        }
        Ok(())
    }

    fn with_queue<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        let mut idle = self.idle.lock();
        self.one_is_idle.wait_while(&mut idle, |idle| idle.is_empty());
        let mut queue = idle.pop().expect("the wait ended with an idle queue");
        drop(idle);
        let result = work(&mut queue);
        self.idle.lock().push(queue);
        self.one_is_idle.notify_one();
        result
    }
}

/// The batch's bases as the kernel addresses them. `None` if it cannot reach one of them, since
/// an attempt would end the context.
fn addresses(device: &Device, batch: &Batch, regions: Regions<'_>) -> Option<Vec<Ends<u64>>> {
    let address = |regions: &[Region], at: Location| {
        Some(device.kernel_address(&regions[at.region as usize])? + at.offset)
    };
    let both = |base: &Ends<Location>| {
        let source = address(regions.source, base.source)?;
        Some(Ends { source, target: address(regions.target, base.target)? })
    };
    batch.bases.iter().map(both).collect()
}
