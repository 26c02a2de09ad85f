//! Streams, which run late on threads of their own, and events in them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::*;

const LATENESS: Duration = Duration::from_millis(1);
pub const DEFAULT_STREAM: usize = 0;

type Work = Box<dyn FnOnce(&Gpu) -> Outcome + Send>;

#[derive(Default)]
pub struct Stream {
    queue: VecDeque<(Instant, Work)>,
    given: u64,
    finished: u64,
    running: bool,
}

fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(8, Ordering::Relaxed)
}

impl State {
    fn stream(&mut self, handle: usize) -> Result<&mut Stream, Code> {
        self.streams.entry(DEFAULT_STREAM).or_default();
        self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    fn has_passed(&self, (stream, given): (usize, u64)) -> bool {
        self.streams[&stream].finished >= given
    }
}

pub fn enqueue(
    gpu: &Arc<Gpu>,
    handle: usize,
    work: impl FnOnce(&Gpu) -> Outcome + Send + 'static,
) -> Outcome {
    let mut state = gpu.lock();
    let stream = state.stream(handle)?;
    stream.queue.push_back((Instant::now() + LATENESS, Box::new(work)));
    stream.given += 1;
    if !std::mem::replace(&mut stream.running, true) {
        let gpu = gpu.clone();
        std::thread::spawn(move || run(&gpu, handle));
    }
    Ok(())
}

/// Works until the stream is empty.
fn run(gpu: &Gpu, handle: usize) {
    let mut state = gpu.lock();
    while let Some((due, work)) = state.stream(handle).unwrap().queue.pop_front() {
        drop(state);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let fatal = gpu.changed.wait_while(gpu.lock(), |state| state.paused).unwrap().fatal;
        let fatal = fatal.or_else(|| work(gpu).err());
        state = gpu.lock();
        state.fatal = state.fatal.or(fatal);
        state.stream(handle).unwrap().finished += 1;
        gpu.changed.notify_all();
    }
    state.stream(handle).unwrap().running = false;
}

/// The point after all that the stream has been given.
fn end_of(gpu: &Gpu, stream: usize) -> Result<(usize, u64), Code> {
    Ok((stream, gpu.lock().stream(stream)?.given))
}

fn recorded(gpu: &Gpu, event: usize) -> Result<Option<(usize, u64)>, Code> {
    gpu.lock().events.get(&event).copied().ok_or(INVALID_HANDLE)
}

fn query(gpu: &Gpu, point: (usize, u64)) -> Outcome {
    let state = gpu.lock();
    state.fatal.or((!state.has_passed(point)).then_some(NOT_READY)).map_or(Ok(()), Err)
}

fn wait(gpu: &Gpu, point: (usize, u64)) -> Outcome {
    drop(gpu.changed.wait_while(gpu.lock(), |state| !state.has_passed(point)));
    query(gpu, point)
}

/// Only a non-blocking stream can be had: any other would wait for the host's kernels.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: &mut usize, flags: u32) -> Code {
    in_context("cuStreamCreate", |gpu| {
        require(flags == 1)?;
        *out = new_handle();
        gpu.lock().streams.insert(*out, Stream::default());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: usize) -> Code {
    in_context("cuStreamQuery", |gpu| query(gpu, end_of(gpu, stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Code {
    in_context("cuStreamSynchronize", |gpu| wait(gpu, end_of(gpu, stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: &mut usize, _flags: u32) -> Code {
    in_context("cuEventCreate", |gpu| {
        *out = new_handle();
        gpu.lock().events.insert(*out, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> Code {
    in_context("cuEventRecord", |gpu| {
        let point = end_of(gpu, stream)?;
        *gpu.lock().events.get_mut(&event).ok_or(INVALID_HANDLE)? = Some(point);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Code {
    in_context("cuEventQuery", |gpu| recorded(gpu, event)?.map_or(Ok(()), |at| query(gpu, at)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Code {
    in_context("cuEventSynchronize", |gpu| recorded(gpu, event)?.map_or(Ok(()), |at| wait(gpu, at)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> Code {
    in_context("cuEventDestroy", |gpu| {
        gpu.lock().events.remove(&event).map(drop).ok_or(INVALID_HANDLE)
    })
}
