//! libucp, as objects whose ownership enforces the order of teardown. All but [`Library`] stay on
//! the thread that made them.
#![allow(unsafe_code)]

mod context;
mod host;
mod log;
mod worker;

use std::ffi::CStr;
use std::path::Path;
use std::sync::Arc;

pub(crate) use context::{Context, Memory};
pub(crate) use host::{interface_of, wait};
use kvferry_engine::transport::TransportError;
use kvferry_ucx_sys::{UCS_OK, Ucp, ucs_status_t};
use libloading::os::unix as dl;
pub(crate) use worker::{Peer, Request, Worker};

/// Before it, shared memory cannot carry the messages of an endpoint that survives its peer.
const OLDEST: [u32; 3] = [1, 18, 0];

/// The loaded library.
#[derive(Clone)]
pub(crate) struct Library(Arc<Ucp>);

impl Library {
    pub fn load(path: &Path) -> Result<Self, String> {
        // Two loads at once could each save the other's signal handlers.
        static LOADING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _loading = LOADING.lock();
        // It leaves hooks and a thread behind, so it can never be unloaded.
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: libucp's initialisers set up its own state, its memory hooks and signal handlers.
        let open = |flags| unsafe { dl::Library::open(Some(path), flags) };
        if path.parent().and_then(Path::extension).is_some_and(|it| it == "libs") {
            // A wheel has its own libnl, and its EFA module brings in the system's too. Unless that
            // is loaded first, it registers with the wheel's, and the process crashes as it exits.
            // SAFETY: libnl's initialisers only fill its own tables.
            let _ = unsafe { dl::Library::open(Some("libnl-route-3.so.200"), flags) };
        }
        // Where the host has loaded it, how it behaves is the host's to say.
        let library = open(flags | libc::RTLD_NOLOAD)
            .or_else(|_| host::keeping_signals(|| open(flags)).inspect(log::capture))
            .map_err(|cause| {
                format!("cannot load UCX ({cause}); install it, or set `library` to its libucp")
            })?;
        let too_old = |found: String| {
            format!("UCX {}.{} or later is needed, but {found}", OLDEST[0], OLDEST[1])
        };
        // SAFETY: the signatures are generated from UCX's headers, and stable within 1.x.
        let symbols = unsafe { Ucp::from_library(library) };
        let this = Self(Arc::new(symbols.map_err(|cause| too_old(cause.to_string()))?));
        match this.version() {
            version if version >= OLDEST => Ok(this),
            [major, minor, _] => Err(too_old(format!("{} is {major}.{minor}", path.display()))),
        }
    }

    pub fn version(&self) -> [u32; 3] {
        let mut version = [0; 3];
        let [major, minor, release] = &mut version;
        // SAFETY: all three are writable.
        unsafe { self.0.ucp_get_version(major, minor, release) };
        version
    }

    /// The same for every load of one library.
    pub fn identity(&self) -> usize {
        self.0.ucp_get_version as usize
    }

    fn check(&self, status: ucs_status_t, action: &str) -> Result<(), TransportError> {
        if status == UCS_OK { Ok(()) } else { Err(self.error(status, action)) }
    }

    fn error(&self, status: ucs_status_t, action: &str) -> TransportError {
        // SAFETY: every status, known or not, has a static string.
        let cause = unsafe { CStr::from_ptr(self.0.ucs_status_string(status)) }.to_string_lossy();
        let detail = log::take_last_error().map(|text| format!(" ({text})")).unwrap_or_default();
        TransportError::Failed(format!("UCX cannot {action}: {cause}{detail}"))
    }
}
