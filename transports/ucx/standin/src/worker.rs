//! Workers and gets. An endpoint is just its worker.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::ptr::null;
use std::rc::Rc;
use std::thread::ThreadId;

use kvferry_ucx_sys::*;

use crate::memory::Mapping;
use crate::{cuda, record, state};

struct Worker {
    thread: ThreadId,
    gets: RefCell<Vec<Rc<Get>>>,
    /// Never readable.
    events: (PipeReader, PipeWriter),
}

struct Get {
    target: u64,
    source: u64,
    bytes: u64,
    kinds: [&'static str; 2],
    status: Cell<ucs_status_t>,
}

impl Worker {
    fn record(&self, call: &str) {
        assert_eq!(self.thread, std::thread::current().id(), "{call} is on another thread");
        record(call);
    }
}

impl Get {
    fn carry_out(&self) {
        let &Self { target, source, bytes, .. } = self;
        let copied = if self.kinds == ["host"; 2] {
            // SAFETY: both ends were mapped. That they still are is what the tests are for.
            unsafe { std::ptr::copy(source as *const u8, target as *mut u8, bytes as usize) };
            true
        } else {
            cuda::copy(target, source, bytes)
        };
        self.status.set(if copied { UCS_OK } else { UCS_ERR_IO_ERROR });
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(_: usize, _: &ucp_worker_params_t, out: &mut *mut Worker) -> i8 {
    let Ok(events) = std::io::pipe() else { return UCS_ERR_IO_ERROR };
    record("create a worker");
    let thread = std::thread::current().id();
    *out = Box::into_raw(Box::new(Worker { thread, gets: RefCell::default(), events }));
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Box<Worker>) {
    worker.record("destroy a worker");
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(_: &Worker, attributes: &mut ucp_worker_attr_t) -> ucs_status_t {
    (attributes.address, attributes.address_length) = (c"here".as_ptr().cast_mut().cast(), 4);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_: &Worker, _address: usize) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, fd: &mut i32) -> ucs_status_t {
    *fd = worker.events.0.as_raw_fd();
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> ucs_status_t {
    if state().holding || worker.gets.borrow().is_empty() { UCS_OK } else { UCS_ERR_BUSY }
}

/// Ends the newest get, since UCX promises no order.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> u32 {
    let Some(get) = worker.gets.borrow_mut().pop_if(|_| !state().holding) else { return 0 };
    get.carry_out();
    worker.record("end a get");
    1
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: &ucp_ep_params_t,
    out: &mut *const Worker,
) -> i8 {
    worker.record("create an endpoint");
    *out = worker;
    if params.err_mode == UCP_ERR_HANDLING_MODE_PEER { UCS_OK } else { UCS_ERR_INVALID_PARAM }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nbx(worker: &Worker, _: &ucp_request_param_t) -> *const c_void {
    worker.record("close an endpoint");
    null()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nbx(
    worker: &Worker,
    target: u64,
    bytes: u64,
    source: u64,
    key: &Mapping,
    params: &ucp_request_param_t,
) -> *const Get {
    assert_ne!(
        params.op_attr_mask & UCP_OP_ATTR_FIELD_MEMH,
        0,
        "UCX would guess the memory's kind"
    );
    // SAFETY: this is what `ucp_mem_map` gave.
    let mapping = unsafe { &*params.memh.cast::<Mapping>() };
    assert!(mapping.covers(target, bytes) && key.covers(source, bytes), "a get is out of bounds");
    worker.record(&format!("get into {} from {}", mapping.kind(), key.kind()));
    state().gets += 1;
    let (kinds, status) = ([mapping.kind(), key.kind()], Cell::new(UCS_INPROGRESS));
    let get = Rc::new(Get { target, source, bytes, kinds, status });
    worker.gets.borrow_mut().push(get.clone());
    Rc::into_raw(get)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(get: &Get) -> ucs_status_t {
    get.status.get()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(get: &Get, attributes: &ucp_request_attr_t) -> ucs_status_t {
    let (kind, bytes) = (get.kinds[0], get.bytes);
    let text = format!("get into {kind}/GPU0 length {bytes} {} 1.0 MB/s\0", state().protocol);
    assert!(text.len() <= attributes.debug_string_size);
    // SAFETY: the buffer has room.
    unsafe { attributes.debug_string.copy_from(text.as_ptr().cast(), text.len()) };
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_free(get: *const Get) {
    // SAFETY: this is what `ucp_get_nbx` gave.
    drop(unsafe { Rc::from_raw(get) });
}
