//! A host's block allocator.

use std::iter;

use crate::Error;
use crate::layout::BlockId;
use crate::model::Deployment;

/// One block table per cache group.
pub type Tables = Vec<Vec<BlockId>>;

pub struct Blocks {
    deployment: Deployment,
    free: Vec<BlockId>,
    usable: usize,
    null: Option<BlockId>,
}

impl Blocks {
    pub fn new(deployment: Deployment, pool_blocks: u32) -> Self {
        let usable = deployment.usable_blocks(pool_blocks);
        let null = usable.start.checked_sub(1);
        Self { deployment, usable: usable.len(), free: usable.rev().collect(), null }
    }

    /// A pool that fits prompts of these lengths all at once.
    pub fn pool_for(deployment: &Deployment, prompts: impl Iterator<Item = u32>) -> u32 {
        let reserved = deployment.usable_blocks(u32::MAX).start;
        // Only a cache with windows or states has a null block, and it keeps those twice.
        let copies = if reserved > 0 { 2 } else { 1 };
        let blocks = prompts.map(|tokens| deployment.blocks_for(tokens).saturating_mul(copies));
        blocks.fold(reserved, u32::saturating_add)
    }

    /// Tables for a prompt of `tokens`, of which `loaded` come from a connector: they keep windows
    /// and states both where the load ends and where the prompt does. `None` if too few are free.
    pub fn take(&mut self, loaded: u32, tokens: u32) -> Result<Option<Tables>, Error> {
        const NEEDED: BlockId = BlockId::MAX;
        let shape = |tokens| self.deployment.tables(tokens, iter::repeat(NEEDED));
        let mut tables = shape(tokens)?;
        if loaded > 0 {
            for (table, load) in tables.iter_mut().zip(shape(loaded)?) {
                table.iter_mut().zip(load).for_each(|(slot, other)| *slot = other.max(*slot));
            }
        }
        let slots: Vec<_> = tables.iter_mut().flatten().filter(|slot| **slot == NEEDED).collect();
        let Some(left) = self.free.len().checked_sub(slots.len()) else { return Ok(None) };
        slots.into_iter().zip(self.free.drain(left..)).for_each(|(slot, id)| *slot = id);
        Ok(Some(tables))
    }

    pub fn give_back(&mut self, tables: Tables) {
        self.free.extend(tables.into_iter().flatten().filter(|id| Some(*id) != self.null));
    }

    pub fn in_use(&self) -> u64 {
        (self.usable - self.free.len()) as u64
    }
}
