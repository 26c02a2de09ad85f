//! The stand-in library. Its types and constants follow `cuda.h` and owe nothing to cudarc, so a
//! binding that is used wrongly shows.
//!
//! The exported functions trust their pointers as far as the real ones do.
#![allow(non_snake_case)]

mod control;
mod copies;
mod devices;
mod memory;
mod streams;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};

/// A `CUresult`.
type Code = u32;
type Outcome = Result<(), Code>;

const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;
const INVALID_HANDLE: Code = 400;
const NOT_READY: Code = 600;
const ILLEGAL_ADDRESS: Code = 700;
const NOT_SUPPORTED: Code = 801;

const MEMORY_BYTES: u64 = 80 << 30;
const MAX_PITCH_BYTES: u64 = i32::MAX as u64;

/// A GPU and its primary context. A context's handle is the GPU's ordinal plus one.
#[derive(Default)]
struct Gpu {
    state: Mutex<State>,
    /// Signals a change to a stream, or to `paused`.
    changed: Condvar,
}

#[derive(Default)]
struct State {
    calls: HashMap<&'static str, u64>,
    /// By function: the count of calls at which it fails, and how.
    failures: HashMap<String, (u64, Code)>,
    /// The error that killed the context.
    fatal: Option<Code>,
    paused: bool,
    streams: HashMap<usize, streams::Stream>,
    /// The stream that each was recorded on, and how much work that had been given.
    events: HashMap<usize, Option<(usize, u64)>>,
    pinned_bytes: u64,
    pageable_bytes: u64,
}

static GPUS: LazyLock<Mutex<Vec<Arc<Gpu>>>> =
    LazyLock::new(|| Mutex::new(vec![Arc::default(), Arc::default()]));

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

impl Gpu {
    fn get(ordinal: usize) -> Result<Arc<Self>, Code> {
        GPUS.lock().unwrap().get(ordinal).cloned().ok_or(INVALID_DEVICE)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn current_context() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn code(body: impl FnOnce() -> Outcome) -> Code {
    body().err().unwrap_or(0)
}

fn require(condition: bool) -> Outcome {
    if condition { Ok(()) } else { Err(INVALID_VALUE) }
}

/// Runs a function that needs a current context, and counts it.
fn in_context(name: &'static str, body: impl FnOnce(&Arc<Gpu>) -> Outcome) -> Code {
    code(|| {
        let gpu = Gpu::get(current_context().checked_sub(1).ok_or(INVALID_CONTEXT)?)?;
        let mut state = gpu.lock();
        let calls = *state.calls.entry(name).and_modify(|calls| *calls += 1).or_insert(1);
        let failure = state.failures.get(name).filter(|(at, _)| *at == calls);
        if let Some(error) = state.fatal.or(failure.map(|(_, error)| *error)) {
            return Err(error);
        }
        drop(state);
        body(&gpu)
    })
}

fn version() -> i32 {
    std::env::var("KVFERRY_STANDIN_VERSION").map_or(13_000, |text| text.parse().unwrap())
}
