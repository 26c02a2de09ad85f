//! A UCP worker, its endpoints and their requests.

use std::ffi::{CStr, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::{AtomicI8, Ordering};

use kvferry_engine::transfer::Run;
use kvferry_engine::transport::TransportError;
use kvferry_ucx_sys::*;

use super::{Context, Library, Memory};
use crate::wire::{PackedKey, Vetted};

pub(crate) struct Worker {
    handle: ucp_worker_h,
    events: RawFd,
    context: Rc<Context>,
}

impl Worker {
    pub fn new(context: &Rc<Context>) -> Result<Rc<Self>, TransportError> {
        let (library, mut handle) = (&context.library, null_mut());
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SINGLE,
            ..Default::default()
        };
        // SAFETY: the context outlives the worker.
        let status = unsafe { library.0.ucp_worker_create(context.handle, &params, &mut handle) };
        library.check(status, "create a worker")?;
        let mut this = Self { handle, events: -1, context: context.clone() };
        // SAFETY: the worker is live.
        let status = unsafe { library.0.ucp_worker_get_efd(handle, &mut this.events) };
        library.check(status, "wait for events")?;
        Ok(Rc::new(this))
    }

    fn library(&self) -> &Library {
        &self.context.library
    }

    fn api(&self) -> &Ucp {
        &self.context.library.0
    }

    pub fn address(&self) -> Result<Vec<u8>, TransportError> {
        let field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS.into();
        let mut found = ucp_worker_attr_t { field_mask, ..Default::default() };
        // SAFETY: on success the address has the length that is reported, until it is released.
        unsafe {
            let status = self.api().ucp_worker_query(self.handle, &mut found);
            self.library().check(status, "tell its address")?;
            let bytes = std::slice::from_raw_parts(found.address.cast(), found.address_length);
            let bytes = bytes.to_vec();
            self.api().ucp_worker_release_address(self.handle, found.address);
            Ok(bytes)
        }
    }

    /// Moves this side's gets and its peers' on, and says whether anything happened.
    pub fn progress(&self) -> bool {
        // SAFETY: the worker is live, and on its own thread.
        unsafe { self.api().ucp_worker_progress(self.handle) != 0 }
    }

    /// A descriptor that the next event makes readable, or none if there are events already.
    pub fn arm(&self) -> Result<Option<BorrowedFd<'_>>, TransportError> {
        // SAFETY: the worker is live, and owns the descriptor.
        unsafe {
            match self.api().ucp_worker_arm(self.handle) {
                UCS_OK => Ok(Some(BorrowedFd::borrow_raw(self.events))),
                UCS_ERR_BUSY => Ok(None),
                status => Err(self.library().error(status, "wait for events")),
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: its endpoints and requests hold it, and so are gone.
        unsafe { self.api().ucp_worker_destroy(self.handle) };
    }
}

/// An endpoint to a producer, with the keys of its regions.
pub(crate) struct Peer {
    /// Null once it has been closed.
    handle: ucp_ep_h,
    keys: Vec<Option<(u64, ucp_rkey_h)>>,
    closing: Option<Request>,
    /// Where the error callback writes, which it does not do after the endpoint is closed.
    status: Rc<AtomicI8>,
    worker: Rc<Worker>,
}

unsafe extern "C" fn on_error(status_cell: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: this is the `status` of a `Peer` whose endpoint is open.
    unsafe { &*status_cell.cast::<AtomicI8>() }.store(status, Ordering::Relaxed);
}

impl Peer {
    pub fn connect(worker: &Rc<Worker>, welcome: &Vetted) -> Result<Self, TransportError> {
        let (library, status) = (worker.library(), Rc::new(AtomicI8::new(UCS_OK)));
        let fields = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let arg = Rc::as_ptr(&status).cast_mut().cast();
        let params = ucp_ep_params_t {
            field_mask: fields.into(),
            address: welcome.address().as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t { cb: Some(on_error), arg },
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the address has been vetted, so UCX reads nothing outside it.
        let created = unsafe { library.0.ucp_ep_create(worker.handle, &params, &mut handle) };
        library.check(created, "reach the peer")?;
        Ok(Self { handle, keys: Vec::new(), closing: None, status, worker: worker.clone() })
    }

    /// Takes the keys of the producer's regions. The endpoint must still be open.
    pub fn add_keys(&mut self, welcome: &Vetted) -> Result<(), TransportError> {
        for region in welcome.keys() {
            let key = region.as_ref().map(|packed| self.unpack(packed)).transpose()?;
            self.keys.push(key);
        }
        Ok(())
    }

    fn unpack(&self, packed: &PackedKey) -> Result<(u64, ucp_rkey_h), TransportError> {
        let (bytes, mut key) = (packed.key.as_ptr().cast(), null_mut());
        // SAFETY: the endpoint is open, and the key has been vetted as the address has.
        let status = unsafe { self.worker.api().ucp_ep_rkey_unpack(self.handle, bytes, &mut key) };
        self.worker.library().check(status, "use the peer's key")?;
        Ok((packed.address, key))
    }

    /// Starts a get to `run`'s offset in `into`, which the caller keeps until the get has ended.
    pub fn get(&self, run: &Run, into: Option<&Memory>) -> Result<Request, TransportError> {
        let fits = |into: &&Memory| run.target.offset + run.bytes <= into.region().info().len;
        let source = self.keys.get(run.source.region as usize).filter(|_| !self.handle.is_null());
        let (Some(&Some((address, key))), Some(into)) = (source, into.filter(fits)) else {
            return Err(TransportError::Failed("a get lies outside the mapped memory".into()));
        };
        let params = ucp_request_param_t {
            // The handle spares a lookup, and states the kind of memory. Without the flag, a get
            // that ends at once leaves no request to say how it went.
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
            memh: into.mapping.handle,
            ..Default::default()
        };
        let target = into.region().address() + run.target.offset;
        let target = std::ptr::with_exposed_provenance_mut(target as usize);
        let (bytes, source) = (run.bytes as usize, address + run.source.offset);
        // SAFETY: the endpoint is open, the key is its own, and the target is mapped.
        let pointer = unsafe {
            self.worker.api().ucp_get_nbx(self.handle, target, bytes, source, key, &params)
        };
        Request::new(&self.worker, pointer)
    }

    /// What UCX has reported of the endpoint, until it is closed.
    pub fn failure(&self) -> Option<TransportError> {
        let status = self.status.load(Ordering::Relaxed);
        let failed = status != UCS_OK && !self.handle.is_null();
        failed.then(|| self.worker.library().error(status, "reach the peer"))
    }

    /// Closes the endpoint without waiting for the peer, which makes its gets end soon.
    pub fn close(&mut self, gets_under_way: bool) {
        if self.handle.is_null() {
            return;
        }
        // UCX wants keys destroyed after their gets and before their endpoint. Where only closing
        // can end the gets, the first rule is the one to keep.
        if !gets_under_way {
            self.destroy_keys();
        }
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        let handle = std::mem::replace(&mut self.handle, null_mut());
        // SAFETY: the endpoint was open, and is forgotten here.
        let pointer = unsafe { self.worker.api().ucp_ep_close_nbx(handle, &params) };
        // An error says why the peer was not told. The endpoint is gone all the same.
        self.closing = Request::new(&self.worker, pointer).ok();
    }

    pub fn is_closing(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| !closing.has_ended())
    }

    fn destroy_keys(&mut self) {
        for (_, key) in self.keys.drain(..).flatten() {
            // SAFETY: the key is live, and no get will use it again.
            unsafe { self.worker.api().ucp_rkey_destroy(key) };
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.close(false);
        self.destroy_keys();
    }
}

/// An operation. Dropping it does not stop it.
pub(crate) struct Request {
    /// Null if it succeeded at once.
    handle: *mut c_void,
    worker: Rc<Worker>,
}

impl Request {
    /// The highest addresses stand for errors.
    fn new(worker: &Rc<Worker>, handle: ucs_status_ptr_t) -> Result<Self, TransportError> {
        match ucs_status_t::try_from(handle as isize) {
            Ok(status @ UCS_ERR_LAST..UCS_OK) => Err(worker.library().error(status, "read")),
            _ => Ok(Self { handle, worker: worker.clone() }),
        }
    }

    fn status(&self) -> ucs_status_t {
        if self.handle.is_null() {
            return UCS_OK;
        }
        // SAFETY: the request has not been freed.
        unsafe { self.worker.api().ucp_request_check_status(self.handle) }
    }

    pub fn has_ended(&self) -> bool {
        self.status() != UCS_INPROGRESS
    }

    pub fn outcome(&self) -> Result<(), TransportError> {
        self.worker.library().check(self.status(), "read")
    }

    /// UCX's account of the protocol that carried it. Its endpoint must still be open.
    pub fn describe(&self) -> String {
        let mut text = [0_u8; 1024];
        let fields = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;
        let mut attributes = ucp_request_attr_t {
            field_mask: fields.into(),
            debug_string: text.as_mut_ptr().cast(),
            debug_string_size: text.len(),
            ..Default::default()
        };
        if !self.handle.is_null() {
            // SAFETY: the request has not been freed, and the buffer has the size that is stated.
            unsafe { self.worker.api().ucp_request_query(self.handle, &mut attributes) };
        }
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: it is freed once. UCX keeps one that has not ended until it has.
            unsafe { self.worker.api().ucp_request_free(self.handle) };
        }
    }
}
