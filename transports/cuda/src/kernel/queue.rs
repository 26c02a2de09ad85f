//! Launches that share a stream and one upload of their tables.
#![allow(unsafe_code)]

use std::ptr;

use kvferry_engine::memory::{DeviceMemory, MemoryError, Region};
use kvferry_engine::transfer::{Ends, Shape};

use super::Function;
use super::launch::{Launch, Pair};
use crate::context::{Context, Stream};
use crate::driver::call;
use crate::event::{Event, Wait};
use crate::memory::Allocation;
use crate::{CudaError, Device};

/// Bases and pages that one upload holds. A longer list takes several, with a wait between them.
pub(super) const TABLE_ENTRIES: usize = 16 << 10;
const TABLE_BYTES: u64 = (TABLE_ENTRIES * size_of::<Pair>()) as u64;

#[derive(Debug)]
pub(super) struct Queue {
    context: &'static Context,
    pub stream: Stream,
    /// Pinned, so that its upload does not wait.
    host_table: Region,
    device_table: Allocation,
    entries: usize,
    launches: Vec<Launch>,
}

impl Queue {
    pub fn new(device: &Device) -> Result<Self, MemoryError> {
        let context = device.context;
        Ok(Self {
            context,
            stream: context.new_stream()?,
            host_table: device.allocate_pinned(TABLE_BYTES)?,
            device_table: Allocation::new(context, TABLE_BYTES)?,
            entries: 0,
            launches: Vec::new(),
        })
    }

    pub fn has_room(&self, entries: usize) -> bool {
        self.entries + entries <= TABLE_ENTRIES
    }

    /// Adds a launch, for which there must be room. `bases` are addresses that a kernel can use.
    pub fn push(&mut self, bases: &[Ends<u64>], pages: &[Ends<u64>], shape: Shape) {
        assert!(self.has_room(bases.len() + pages.len()));
        let address = self.device_table.address + (self.entries * size_of::<Pair>()) as u64;
        self.launches.push(Launch::new(bases, pages, shape, address));
        let table = ptr::with_exposed_provenance_mut::<Pair>(self.host_table.address() as usize);
        for ends in bases.iter().chain(pages) {
            // SAFETY: the entry is inside the table, which no upload is reading: `run` waits.
            unsafe { table.add(self.entries).write((*ends).into()) };
            self.entries += 1;
        }
    }

    /// Starts the launches and waits for all that is on the stream, which frees the tables.
    /// After an error, [`abandon`](Self::abandon) must follow.
    ///
    /// # Safety
    /// The context is current, and every address of the launches is valid for a kernel.
    pub unsafe fn run(&mut self, function: &Function, wait: Wait) -> Result<(), CudaError> {
        let (from, to) = (self.host_table.address(), self.device_table.address);
        // SAFETY: both tables have that many entries, and the caller vouches for the rest.
        unsafe {
            if self.entries > 0 {
                call!(cuMemcpyAsync(to, from, self.entries * size_of::<Pair>(), self.stream.0))?;
            }
            for launch in self.launches.drain(..) {
                function.launch(launch, self.stream)?;
            }
            Event::record(self.context, self.stream.0, wait)?.synchronize()?;
        }
        self.entries = 0;
        Ok(())
    }

    /// Waits for whatever has started, and forgets the rest.
    pub fn abandon(&mut self) {
        self.stream.drain();
        self.launches.clear();
        self.entries = 0;
    }
}
