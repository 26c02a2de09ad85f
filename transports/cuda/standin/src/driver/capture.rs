//! Graph captures, and the calls that break them. What is captured never runs.

use std::cell::Cell;

use super::gpus::State;
use super::streams::DEFAULT_STREAM;
use super::*;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
    static THREAD: usize = new_handle();
}

pub struct Capture {
    mode: u32,
    thread: usize,
    pub is_broken: bool,
}

impl Capture {
    /// One in PyTorch's default mode, by a thread that makes no other call.
    pub fn by_the_host() -> Self {
        Self { mode: GLOBAL, thread: new_handle(), is_broken: false }
    }

    fn is_this_threads(&self) -> bool {
        THREAD.with(|thread| *thread == self.thread)
    }

    fn binds_this_thread(&self) -> bool {
        match MODE.get() {
            RELAXED => false,
            _ if self.is_this_threads() => self.mode != RELAXED,
            mode => mode == GLOBAL && self.mode == GLOBAL,
        }
    }
}

impl State {
    /// For a call that `cuda.h` calls potentially unsafe: one that queries, waits, allocates or frees.
    pub fn disturb_captures(&mut self) -> Outcome {
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|capture| capture.binds_this_thread()) {
            capture.is_broken = true;
            outcome = Err(STREAM_CAPTURE_UNSUPPORTED);
        }
        outcome
    }

    /// Says whether the stream had a capture.
    pub fn break_capture(&mut self, stream: usize) -> bool {
        self.captures.get_mut(&stream).map(|capture| capture.is_broken = true).is_some()
    }

    pub fn is_capturing(&self, stream: usize) -> Result<bool, Code> {
        let Some(capture) = self.captures.get(&stream) else { return Ok(false) };
        require_or(!capture.is_broken, STREAM_CAPTURE_INVALIDATED).map(|()| true)
    }
}

/// Runs a function that needs a context, and is not safe during a capture.
pub fn outside_capture(name: &'static str, body: impl FnOnce(&Arc<Gpu>) -> Outcome) -> Code {
    in_context(name, |gpu| {
        gpu.lock().disturb_captures()?;
        body(gpu)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Code {
    call("cuThreadExchangeStreamCaptureMode", || {
        require(*mode <= RELAXED).map(|()| *mode = MODE.replace(*mode))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> Code {
    in_context("cuStreamBeginCapture", |gpu| {
        let mut state = gpu.lock();
        state.end_of(stream)?;
        require(mode <= RELAXED)?;
        require_or(stream != DEFAULT_STREAM, STREAM_CAPTURE_UNSUPPORTED)?;
        require_or(!state.captures.contains_key(&stream), ILLEGAL_STATE)?;
        let thread = THREAD.with(|thread| *thread);
        state.captures.insert(stream, Capture { mode, thread, is_broken: false });
        Ok(())
    })
}

/// The graph is good for nothing but `cuGraphDestroy`.
#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: &mut usize) -> Code {
    in_context("cuStreamEndCapture", |gpu| {
        *graph = 0;
        let capture = gpu.lock().captures.remove(&stream).ok_or(ILLEGAL_STATE)?;
        let may_end = capture.mode == RELAXED || capture.is_this_threads();
        require_or(may_end, STREAM_CAPTURE_WRONG_THREAD)?;
        require_or(!capture.is_broken, STREAM_CAPTURE_INVALIDATED)?;
        *graph = new_handle();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: usize) -> Code {
    call("cuGraphDestroy", || require(graph != 0))
}
