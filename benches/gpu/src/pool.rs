//! One rank's cache on a GPU, and a request in it.

use std::sync::Arc;

use kvferry::cuda::Device;
use kvferry::layout::{BlockId, Wanted};
use kvferry::memory::Cache;
use kvferry::model::{self, Deployment};

pub struct Pool {
    pub cache: Cache,
    pub tokens: u32,
    pub tables: Vec<Vec<BlockId>>,
    deployment: Deployment,
    ids: Vec<BlockId>,
}

impl Pool {
    pub fn new(
        device: &Arc<Device>,
        deployment: Deployment,
        tokens: u32,
        blocks: u32,
    ) -> anyhow::Result<Self> {
        let (layout, lens) = deployment.layout(0, blocks)?;
        let regions = lens.into_iter().map(|len| device.allocate(len)).collect::<Result<_, _>>()?;
        let (cache, ids) =
            (Cache::new(layout, regions)?, deployment.usable_blocks(blocks).collect());
        Ok(Self { cache, tokens, tables: Vec::new(), deployment, ids })
    }

    /// Gives the request other blocks, from all over the pool.
    pub fn shuffle(&mut self) -> anyhow::Result<()> {
        fastrand::shuffle(&mut self.ids);
        self.tables = self.deployment.tables(self.tokens, self.ids.iter().copied())?;
        Ok(())
    }

    pub fn wanted(&self) -> Vec<Wanted> {
        model::wanted(&self.tables, 0..self.tokens)
    }

    /// What the request's blocks hold.
    pub fn bytes(&self) -> u64 {
        self.deployment.block_bytes(0) * self.tables[0].len() as u64
    }
}
