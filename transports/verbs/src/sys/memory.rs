//! Pinning memory for a device.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvferry_engine::memory::{DeviceMemory, Region};

use super::bindings::*;
use super::{Device, Handle};

/// A protection domain. Its keys work on its own queue pairs only.
pub(crate) struct Domain {
    pub(super) handle: Handle<ibv_pd>,
    pub device: Device,
}

/// What a peer may do to pinned memory. It may never write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Private,
    RemoteRead,
}

/// A region that the device can reach. Dropping it invalidates its keys, and then lets it go.
pub(crate) struct Pinned {
    handle: Handle<ibv_mr>,
    domain: Arc<Domain>,
    region: Region,
}

impl Domain {
    pub fn new(device: Device) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let handle = Handle::new(unsafe { device.library.0.ibv_alloc_pd(device.context.get()) })?;
        Ok(Arc::new(Self { handle, device }))
    }

    /// Device memory goes by dmabuf where both drivers can, and otherwise by its address, which
    /// works if a peer-memory module is loaded.
    pub fn pin(self: &Arc<Self>, region: &Region, access: Access) -> io::Result<Pinned> {
        // Relaxed ordering is safe because data is trusted only after its completion. Kernels that
        // do not know the flag ignore it.
        let mut flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
        if access == Access::RemoteRead {
            flags |= IBV_ACCESS_REMOTE_READ;
        }
        let mut by_dmabuf = None;
        if let Some(gpu) = region.device() {
            gpu.bind_thread().map_err(io::Error::other)?;
            by_dmabuf = self.pin_dmabuf(gpu.as_ref(), region, flags);
        }
        let handle = by_dmabuf.map_or_else(|| self.pin_address(region, flags), Ok)?;
        Ok(Pinned { handle, domain: self.clone(), region: region.clone() })
    }

    fn pin_address(&self, region: &Region, flags: u32) -> io::Result<Handle<ibv_mr>> {
        let (address, len) = (region.address(), region.info().len as usize);
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the range is the region's, which `Pinned` keeps until it has deregistered.
        Handle::new(unsafe {
            self.device.library.0.ibv_reg_mr_iova2(self.handle.get(), start, len, address, flags)
        })
    }

    fn pin_dmabuf(
        &self,
        gpu: &dyn DeviceMemory,
        region: &Region,
        flags: u32,
    ) -> Option<Handle<ibv_mr>> {
        // SAFETY: takes and returns an integer.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let (address, len) = (region.address(), region.info().len);
        let offset = address % page_bytes;
        let buffer =
            gpu.export_dmabuf(address - offset, (offset + len).next_multiple_of(page_bytes))?;
        let (api, domain, fd) = (&self.device.library.0, self.handle.get(), buffer.as_raw_fd());
        // SAFETY: as in `pin_address`. The kernel keeps its own reference to the dmabuf.
        Handle::new(unsafe {
            api.ibv_reg_dmabuf_mr(domain, offset, len as usize, address, fd, flags as libc::c_int)
        })
        .inspect_err(|cause| tracing::debug!(%cause, "the card did not take a dmabuf"))
        .ok()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: everything made in this domain holds it, and so is gone.
        unsafe { self.device.library.0.ibv_dealloc_pd(self.handle.get()) };
    }
}

impl Pinned {
    pub fn address(&self) -> u64 {
        self.region.address()
    }

    pub fn local_key(&self) -> u32 {
        // SAFETY: the registration is live, and its keys never change.
        unsafe { (*self.handle.get()).lkey }
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { (*self.handle.get()).rkey }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the registration is live. Requests that still name it fail at the device.
        unsafe { self.domain.device.library.0.ibv_dereg_mr(self.handle.get()) };
    }
}

/// How to lift the limit on locked memory, if that may be what refused a call; otherwise empty.
pub(crate) fn memlock_hint(cause: &io::Error) -> String {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    let refused = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    if !refused || limit.rlim_cur == libc::RLIM_INFINITY {
        return String::new();
    }
    format!(
        "; the memlock limit is {} bytes: lift it with `ulimit -l unlimited`, Docker's \
         `--ulimit memlock=-1`, systemd's `LimitMEMLOCK=infinity` or the IPC_LOCK capability",
        limit.rlim_cur
    )
}

/// The NUMA node of a host region's first page, where the system tells.
pub(crate) fn numa_node(region: &Region) -> Option<u32> {
    /// `MPOL_F_NODE | MPOL_F_ADDR`.
    const NODE_OF_ADDRESS: libc::c_ulong = 1 | 2;
    let mut node: libc::c_int = -1;
    let (no_mask, address) = (0_usize, region.address() as usize);
    // SAFETY: only `node` is written, and the kernel checks the address.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &mut node,
            no_mask,
            no_mask,
            address,
            NODE_OF_ADDRESS,
        )
    };
    node.try_into().ok()
}
