//! This side's memory, as UCX has it: the cache, and slots to stage in.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::TransportError;

use crate::gate::Gate;
use crate::ports::PortRange;
use crate::settings::Setting;
use crate::step::STEP_BYTES;
use crate::sys::{Context, Library, Memory, Worker};
use crate::wire::{PackedKey, Welcome};

/// What every cache of one transport is registered with.
pub(crate) struct Setup {
    pub library: Library,
    pub settings: Vec<Setting>,
    pub allow_emulation: bool,
    pub gate: Option<Gate>,
    pub ports: Option<PortRange>,
}

/// In the order of teardown.
pub(crate) struct Local {
    /// Made for the first peer, since it takes queue pairs, shared memory and ports.
    worker: OnceCell<Rc<Worker>>,
    /// Kept once allocated, since freeing GPU memory waits for the whole device.
    free_slots: RefCell<Vec<Memory>>,
    /// An empty region cannot be mapped, and is never read.
    pub memories: Vec<Option<Memory>>,
    context: Rc<Context>,
    pub regions: Vec<Region>,
    pub region_lens: Vec<u64>,
    /// Never for GPU memory, which the engine stages far better than UCX emulates.
    pub allow_emulation: bool,
    pub gate: Option<Gate>,
    ports: Option<PortRange>,
}

impl Local {
    /// Binds the calling thread to the regions' GPU, since UCX calls the driver on it.
    pub fn new(setup: &Setup, regions: &[Region]) -> Result<Self, TransportError> {
        let gpu = regions.iter().find_map(Region::device);
        if let Some(gpu) = gpu {
            gpu.bind_thread().map_err(|cause| TransportError::Unusable(cause.to_string()))?;
        }
        let context = Context::new(&setup.library, &setup.settings)?;
        let map = |each: &Region| (each.info().len > 0).then(|| context.map(each)).transpose();
        Ok(Self {
            worker: OnceCell::new(),
            free_slots: RefCell::default(),
            memories: regions.iter().map(map).collect::<Result<_, _>>()?,
            context,
            regions: regions.to_vec(),
            region_lens: Region::lens(regions),
            allow_emulation: setup.allow_emulation && gpu.is_none(),
            gate: setup.gate.clone(),
            ports: setup.ports.clone(),
        })
    }

    pub fn worker_if_started(&self) -> Option<&Rc<Worker>> {
        self.worker.get()
    }

    pub fn worker(&self) -> Result<&Rc<Worker>, TransportError> {
        if let Some(worker) = self.worker.get() {
            return Ok(worker);
        }
        self.ports.as_ref().map(PortRange::check_room).transpose()?;
        let worker = Worker::new(&self.context)?;
        Ok(self.worker.get_or_init(|| worker))
    }

    pub fn welcome(&self) -> Result<Welcome, TransportError> {
        let pack = |memory: &Memory| {
            memory.packed_key().map(|key| PackedKey { address: memory.region().address(), key })
        };
        let regions = self.memories.iter().map(|each| each.as_ref().map(pack).transpose());
        let regions = regions.collect::<Result<_, _>>()?;
        Ok(Welcome { worker_address: self.worker()?.address()?, regions })
    }

    /// The end of a get over a card does not show that the GPU's kernels see its bytes.
    pub fn flush(&self) -> Result<(), TransportError> {
        let gpu = self.regions.iter().find_map(Region::device);
        gpu.map_or(Ok(()), |gpu| gpu.flush_remote_writes()).map_err(TransportError::failed)
    }

    /// A slot lies where the cache does, so that a get into it takes the same lane.
    pub fn take_slot(&self) -> Result<Memory, TransportError> {
        let free = self.free_slots.borrow_mut().pop();
        let gpu = self.regions.iter().find_map(Region::device);
        free.map_or_else(|| self.context.allocate(STEP_BYTES, gpu), Ok)
    }

    /// Only once every get into it has ended.
    pub fn return_slot(&self, slot: Memory) {
        self.free_slots.borrow_mut().push(slot);
    }
}
