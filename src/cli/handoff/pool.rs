//! The memory of one rank's cache.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::cli::output::size;
use crate::memory::{Cache, Region};
use crate::model::Deployment;
use crate::{Error, cuda};

/// Where a pool lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// Private host memory, as a caller owns it
    Host,
    /// Host memory that peers on this host map
    Shared,
    /// GPU memory; ranks take the visible GPUs in turn
    Cuda,
}

/// The pools of one instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pools {
    pub deployment: Deployment,
    /// How many of the deployment's ranks run, from rank 0 on.
    pub ranks: u32,
    pub blocks: u32,
    pub memory: Memory,
    /// The GPU of rank 0, before it wraps around.
    pub first_device: u32,
    /// Whether GPU memory is virtual, and shared by descriptors.
    pub is_virtual: bool,
}

impl Pools {
    /// Host pools on every rank that fit `requests` requests of `tokens` each.
    pub fn fitting(deployment: Deployment, tokens: u32, requests: u32) -> Self {
        let (ranks, blocks) = (deployment.ranks(), deployment.pool_for(tokens));
        let blocks = blocks.saturating_mul(requests);
        Self { deployment, ranks, blocks, memory: Memory::Host, first_device: 0, is_virtual: false }
    }

    /// The host memory that all ranks take together.
    pub fn host_bytes(&self) -> u64 {
        let block_bytes = (0..self.ranks).map(|rank| self.deployment.block_bytes(rank));
        match self.memory {
            Memory::Host | Memory::Shared => {
                block_bytes.sum::<u64>().saturating_mul(self.blocks.into())
            }
            Memory::Cuda => 0,
        }
    }

    /// One rank's cache, with every page touched, so that no pull pays for a page fault.
    pub fn allocate(&self, rank: u32) -> Result<Cache, Error> {
        let (layout, region_bytes) = self.deployment.layout(rank, self.blocks)?;
        let regions = region_bytes.into_iter().map(|bytes| match self.memory {
            Memory::Host => touch(Region::allocate(bytes)?),
            Memory::Shared => touch(Region::allocate_shared(bytes)?),
            Memory::Cuda => {
                let devices = cuda::probe()?.devices.len().max(1) as u32;
                let device = cuda::Device::open((self.first_device + rank) % devices)?;
                Ok(if self.is_virtual {
                    device.allocate_virtual(bytes, bytes, Some(cuda::HandleKind::Descriptor))?
                } else {
                    device.allocate(bytes)?
                })
            }
        });
        Cache::new(layout, regions.collect::<Result<_, _>>()?)
    }
}

fn touch(region: Region) -> Result<Region, Error> {
    let (len, filler) = (region.info().len, vec![0x5a; 1 << 20]);
    for offset in (0..len).step_by(filler.len()) {
        region.write(offset, &filler[..filler.len().min((len - offset) as usize)])?;
    }
    Ok(region)
}

/// Refuses work that the kernel would end by killing a process. `advice` says how to need less.
pub fn check_room(bytes: u64, advice: &str) -> Result<(), Error> {
    let available =
        fs::read_to_string("/proc/meminfo").unwrap_or_default().lines().find_map(|line| {
            let kibibytes = line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?;
            Some(kibibytes.parse::<u64>().ok()? << 10)
        });
    match available.into_iter().chain(crate::settings::memory_limit()).min() {
        Some(room) if bytes > room => Err(Error::config(format!(
            "this needs {} of memory and {} is available; {advice}",
            size(bytes),
            size(room)
        ))),
        _ => Ok(()),
    }
}
