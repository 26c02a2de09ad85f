//! The consumer's end: copies out of the mapping, a launch at a time.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use kvferry_engine::memory::{self, Region};
use kvferry_engine::transfer::{Chunks, Ends, Transfer};
use kvferry_engine::transport::{Connection, JobPool, Read, TransportError, async_trait};

use crate::kernel::LAUNCH;

/// One runs while the host prepares the next. A cancelled read waits for these, and no more.
pub(super) const LAUNCHES_IN_FLIGHT: usize = 2;

pub(super) struct IpcConnection {
    regions: Arc<Ends<Vec<Region>>>,
    lens: Ends<Vec<u64>>,
    jobs: Arc<JobPool>,
    path: &'static str,
}

impl IpcConnection {
    pub fn new(
        source: Vec<Region>,
        target: Vec<Region>,
        jobs: Arc<JobPool>,
        path: &'static str,
    ) -> Self {
        let lens = Ends { source: Region::lens(&source), target: Region::lens(&target) };
        Self { regions: Arc::new(Ends { source, target }), lens, jobs, path }
    }

    /// The job keeps the read and the mapping until the device has finished.
    async fn copy(&self, read: Read, chunk: Transfer) -> Result<(), TransportError> {
        let regions = self.regions.clone();
        let copy = move || {
            memory::copy(&chunk, &regions.source, &regions.target)
                .map_err(TransportError::failed)?;
            read.advance(chunk.bytes());
            Ok(())
        };
        self.jobs.run(copy).await
    }
}

#[async_trait]
impl Connection for IpcConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let Ends { source, target } = &self.lens;
        read.transfer().check_bounds(source, target).await.map_err(TransportError::failed)?;
        stream::iter(Chunks::new(read.clone(), Read::transfer, LAUNCH))
            .map(Ok)
            .try_for_each_concurrent(LAUNCHES_IN_FLIGHT, |chunk| self.copy(read.clone(), chunk))
            .await
    }

    fn path(&self) -> Option<String> {
        Some(self.path.into())
    }
}
