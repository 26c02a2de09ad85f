//! Streams, which run late on threads of their own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::gpus::State;
use super::*;

const LATENESS: Duration = Duration::from_millis(1);
pub const DEFAULT_STREAM: usize = 0;

type Work = Box<dyn FnOnce(&Gpu) -> Outcome + Send>;

#[derive(Default)]
pub struct Stream {
    queue: VecDeque<(Instant, Work)>,
    given: u64,
    finished: u64,
    awaited: u64,
    running: bool,
}

impl Stream {
    /// Delaying such work shows nothing, and makes every read and write of a test slow.
    fn is_awaited_alone(&self) -> bool {
        self.queue.is_empty() && self.awaited == self.given
    }
}

/// The point in a stream after this much work.
#[derive(Clone, Copy)]
pub struct Point {
    stream: usize,
    given: u64,
}

impl State {
    fn stream(&mut self, handle: usize) -> Result<&mut Stream, Code> {
        self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    fn has_passed(&self, point: Point) -> bool {
        self.streams[&point.stream].finished >= point.given
    }

    pub fn end_of(&mut self, stream: usize) -> Result<Point, Code> {
        Ok(Point { stream, given: self.stream(stream)?.given })
    }
}

pub fn enqueue(
    gpu: &Arc<Gpu>,
    handle: usize,
    work: impl FnOnce(&Gpu) -> Outcome + Send + 'static,
) -> Outcome {
    let mut state = gpu.lock();
    if state.is_capturing(handle)? {
        return Ok(());
    }
    let stream = state.stream(handle)?;
    stream.queue.push_back((Instant::now() + LATENESS, Box::new(work)));
    stream.given += 1;
    if !std::mem::replace(&mut stream.running, true) {
        let (gpu, thread) = (gpu.clone(), std::thread::Builder::new());
        thread.name("standin-stream".into()).spawn(move || run(&gpu, handle)).unwrap();
    }
    Ok(())
}

/// Works until the stream is empty.
fn run(gpu: &Gpu, handle: usize) {
    let mut state = gpu.lock();
    while let Some((due, work)) = state.stream(handle).unwrap().queue.pop_front() {
        drop(state);
        let outcome = calls::counting_cpu(|| {
            let delay = due.saturating_duration_since(Instant::now());
            let may_dawdle = |state: &mut State| !state.streams[&handle].is_awaited_alone();
            drop(gpu.changed.wait_timeout_while(gpu.lock(), delay, may_dawdle));
            gpu.changed.wait_while(gpu.lock(), |state| state.paused).unwrap().health()?;
            work(gpu)
        });
        state = gpu.lock();
        state.fatal = state.fatal.or(outcome.err());
        state.stream(handle).unwrap().finished += 1;
        gpu.changed.notify_all();
    }
    state.stream(handle).unwrap().running = false;
}

pub fn query(gpu: &Gpu, point: Point) -> Outcome {
    let state = gpu.lock();
    state.health().and(require_or(state.has_passed(point), NOT_READY))
}

pub fn wait(gpu: &Gpu, point: Point) -> Outcome {
    let mut state = gpu.lock();
    let stream = state.stream(point.stream)?;
    stream.awaited = stream.awaited.max(point.given);
    gpu.changed.notify_all();
    gpu.changed.wait_while(state, |state| !state.has_passed(point)).unwrap().health()
}

/// What a call does after it has taken memory away. A real driver may wait first, or not at all,
/// so this order shows both the code that counts on the wait and the code that cannot afford it.
pub fn wait_for_all(gpu: &Gpu) -> Outcome {
    let end = |(stream, work): (&usize, &Stream)| Point { stream: *stream, given: work.given };
    let ends = Vec::from_iter(gpu.lock().streams.iter().map(end));
    ends.into_iter().try_for_each(|end| wait(gpu, end))
}

/// The end of a stream, for a thread that means to query it or wait for it.
fn observed_end(gpu: &Gpu, stream: usize) -> Result<Point, Code> {
    let mut state = gpu.lock();
    require_or(!state.break_capture(stream), STREAM_CAPTURE_UNSUPPORTED)?;
    state.disturb_captures()?;
    state.end_of(stream)
}

/// Only a non-blocking stream can be had: any other would wait for the host's kernels.
fn create(gpu: &Gpu, out: &mut usize, flags: u32) -> Outcome {
    const NON_BLOCKING: u32 = 1;
    require(flags == NON_BLOCKING)?;
    *out = new_handle();
    gpu.lock().streams.insert(*out, Stream::default());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: &mut usize, flags: u32) -> Code {
    in_context("cuStreamCreate", |gpu| create(gpu, out, flags))
}

/// Any priority is allowed, and none promises anything.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(out: &mut usize, flags: u32, _priority: i32) -> Code {
    in_context("cuStreamCreateWithPriority", |gpu| create(gpu, out, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(
    least: Option<&mut i32>,
    greatest: Option<&mut i32>,
) -> Code {
    in_context("cuCtxGetStreamPriorityRange", |_| {
        *least.unwrap_or(&mut 0) = 0;
        *greatest.unwrap_or(&mut 0) = -5;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: usize) -> Code {
    in_context("cuStreamQuery", |gpu| query(gpu, observed_end(gpu, stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Code {
    in_context("cuStreamSynchronize", |gpu| wait(gpu, observed_end(gpu, stream)?))
}
