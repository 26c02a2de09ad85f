//! Decides whether a GPU may touch an address, and where the CPU finds the bytes.

use std::collections::HashSet;
use std::sync::RwLockReadGuard;

use super::memory::{Kind, Mapping, Memory, memory};
use super::pages::Pages;
use super::settings::Settings;
use super::*;

/// `CUmemAccess_flags`.
pub const READ: u32 = 1;
pub const READ_WRITE: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Agent {
    Kernel,
    /// It reaches the other GPUs of its process, and pinned memory by the host's address.
    CopyEngine,
}

/// Addresses that all allow an access. `kernel.cpp` has the same layout.
#[repr(C)]
pub struct Window {
    pub start: u64,
    pub len: u64,
    /// Where the CPU finds `start`.
    host: u64,
}

/// A stretch of a GPU's work, during which this process maps and unmaps nothing.
pub struct Access {
    memory: RwLockReadGuard<'static, Memory>,
    agent: Agent,
    gpu: u32,
    settings: Arc<Settings>,
    enabled_peers: HashSet<u32>,
    /// The starts of the opened legacy handles that it has touched.
    opened: HashSet<u64>,
}

impl Access {
    /// The windows that `work` is given last until it returns.
    pub fn during(gpu: &Gpu, agent: Agent, work: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let state = gpu.lock();
        state.health()?;
        let (settings, enabled_peers) = (state.settings.clone(), state.enabled_peers.clone());
        drop(state);
        let (memory, opened) = (memory(), HashSet::new());
        let mut access = Self { memory, agent, gpu: gpu.number, settings, enabled_peers, opened };
        work(&mut access)?;
        // No lock holds an exporter up.
        let is_freed = |start| access.memory.mappings[start].pages().is_some_and(Pages::is_freed);
        match access.opened.iter().find(|start| is_freed(*start)) {
            Some(start) => Err(access.fault(ILLEGAL_ADDRESS, *start, "its exporter has freed it")),
            None => Ok(()),
        }
    }

    /// Says why, since the code alone leaves much to guess.
    pub fn fault(&self, error: Code, address: u64, why: &str) -> Code {
        let agent = if self.agent == Agent::Kernel { "kernel" } else { "copy" };
        eprintln!("stand-in driver: a {agent} on GPU {} faults at {address:#x}: {why}", self.gpu);
        error
    }

    pub fn window(&mut self, address: u64, needed: u32) -> Result<Window, Code> {
        let illegal = |why| self.fault(ILLEGAL_ADDRESS, address, why);
        if !self.memory.addresses.contains(address) {
            return match self.memory.pin(address) {
                Some(_) if self.agent == Agent::Kernel => Err(illegal("that is a host's address")),
                Some((start, pin)) => Ok(Window { start, len: pin.len, host: start }),
                None => Err(illegal("it is neither device memory nor pinned")),
            };
        }
        let unmapped = || illegal("nothing is mapped there");
        let (start, mapping) = self.memory.mapping(address).ok_or_else(unmapped)?;
        let extent = mapping.extent(start, address).ok_or_else(unmapped)?;
        match self.allowed(mapping) {
            0 => return Err(illegal("this GPU was given no access to it")),
            allowed if allowed < needed => return Err(illegal("it is read-only")),
            _ => {}
        }
        let host = self.host(address, mapping)? + (extent.start - start);
        if matches!(mapping.kind, Kind::Opened { .. }) {
            self.opened.insert(start);
        }
        Ok(Window { start: extent.start, len: extent.end - extent.start, host })
    }

    /// Where the CPU finds `address`, and how many bytes follow it there.
    pub fn run(&mut self, address: u64, needed: u32) -> Result<(*mut u8, u64), Code> {
        let window = self.window(address, needed)?;
        let offset = address - window.start;
        Ok(((window.host + offset) as *mut u8, window.len - offset))
    }

    fn allowed(&self, mapping: &Mapping) -> u32 {
        let is_allowed = match &mapping.kind {
            Kind::Virtual { access, .. } => return access.get(&self.gpu).copied().unwrap_or(0),
            Kind::Opened { by, .. } => *by == self.gpu,
            _ if self.agent == Agent::CopyEngine => true,
            Kind::Allocated(Pages { header, .. }) => {
                header.gpu == self.gpu || self.enabled_peers.contains(&header.gpu)
            }
            Kind::Pinned { host } => {
                let pin = &self.memory.pins[host];
                pin.is_portable || pin.gpu == self.gpu
            }
        };
        if is_allowed { READ_WRITE } else { 0 }
    }

    /// Where the CPU finds the start of a mapping.
    fn host(&self, address: u64, mapping: &Mapping) -> Result<u64, Code> {
        let pages = match &mapping.kind {
            Kind::Pinned { host } => return Ok(*host),
            // A driver copies between its own GPUs through the host if it must.
            Kind::Allocated(pages) if self.agent == Agent::CopyEngine => return Ok(pages.bytes()),
            Kind::Allocated(pages) | Kind::Opened { pages, .. } => pages,
            Kind::Virtual { pages, .. } => pages,
        };
        if pages.is_freed() {
            return Err(self.fault(ILLEGAL_ADDRESS, address, "its exporter has freed it"));
        }
        if !self.settings.joins(self.gpu, pages.header.gpu) {
            return Err(self.fault(CONTAINED, address, "the link to that GPU is gone"));
        }
        let is_wrong = pages.is_imported() && self.settings.imports_are_wrong;
        Ok(if is_wrong { pages.decoy() } else { pages }.bytes())
    }

    /// Calls `visit` with each part of a range that is contiguous for the CPU.
    pub fn each_run(
        &mut self,
        mut address: u64,
        mut bytes: u64,
        needed: u32,
        mut visit: impl FnMut(*mut u8, u64),
    ) -> Outcome {
        while bytes > 0 {
            let (host, len) = self.run(address, needed)?;
            let len = len.min(bytes);
            visit(host, len);
            (address, bytes) = (address + len, bytes - len);
        }
        Ok(())
    }

    pub fn fill(&mut self, address: u64, bytes: u64, value: u8) -> Outcome {
        // SAFETY: the run may be written.
        self.each_run(address, bytes, READ_WRITE, |host, len| unsafe {
            // A cache that has only been zeroed then takes no memory.
            if value != 0 || !os::discard(host as u64, len) {
                host.write_bytes(value, len as usize);
            }
        })
    }
}
