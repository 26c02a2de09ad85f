//! libibverbs, as objects whose ownership enforces the order of teardown.
#![allow(unsafe_code)]

#[allow(dead_code, non_camel_case_types, non_upper_case_globals, unused_imports)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod device;
mod memory;
mod queues;

use std::io;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use bindings::Ibverbs;
pub(crate) use bindings::ibv_sge as Segment;
pub(crate) use device::{Device, Gid, GidKind, NO_RC, PortInfo};
use libloading::os::unix as dl;
pub(crate) use memory::{Access, Domain, Pinned, memlock_hint, numa_node};
pub(crate) use queues::{Completion, Depth, PeerPath, Queues};

/// The loaded library.
#[derive(Clone)]
pub(crate) struct Library(Arc<Ibverbs>);

impl Library {
    pub fn load(path: &Path) -> Result<Self, String> {
        // Its providers stay loaded and point into it, so it must stay too.
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: libibverbs' initialisers only set up its own state.
        let library = unsafe { dl::Library::open(Some(path), flags) }
            .map_err(|cause| format!("cannot load libibverbs ({cause}); install rdma-core"))?;
        let needs_fork_guard = needs_fork_guard(&library);
        // SAFETY: the signatures are generated from the headers of this stable ABI.
        let symbols = unsafe { Ibverbs::from_library(library) }
            .map_err(|cause| format!("verbs needs rdma-core 34 or later ({cause})"))?;
        // SAFETY: it takes nothing. It must precede the process's first registration, or it refuses.
        if needs_fork_guard && let Err(cause) = check(unsafe { symbols.ibv_fork_init() }) {
            tracing::warn!(
                %cause,
                "pinned host memory cannot be guarded against fork, after which RDMA would reach \
                 stale pages; set RDMAV_FORK_SAFE=1"
            );
        }
        Ok(Self(Arc::new(symbols)))
    }
}

/// Whether a `fork` could leave the card with pages that the parent no longer maps.
fn needs_fork_guard(library: &dl::Library) -> bool {
    /// `IBV_FORK_DISABLED`.
    const DISABLED: libc::c_uint = 0;
    type Status = unsafe extern "C" fn() -> libc::c_uint;
    // SAFETY: this is its signature in `verbs.h`. It is not in the bindings, since the oldest
    // supported release lacks it.
    unsafe {
        let status = library.get::<Status>(b"ibv_is_fork_initialized\0");
        status.ok().is_none_or(|status| status() == DISABLED)
    }
}

/// An object of libibverbs, all of whose calls are thread-safe.
struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs locks each of its objects itself, and ties none to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// For a call that returns null and sets `errno`.
    fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// For a call that returns an error number. Some providers negate it.
fn check(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.abs())) }
}
