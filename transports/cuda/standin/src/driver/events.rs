//! Events, each of which stands for the point at which it was last recorded.

use super::streams::{Point, query, wait};
use super::*;

#[derive(Clone, Copy)]
pub enum Event {
    Unrecorded,
    At(Point),
    Captured { stream: usize },
}

fn observe(gpu: &Gpu, event: usize, how: fn(&Gpu, Point) -> Outcome) -> Outcome {
    let mut state = gpu.lock();
    let event = *state.events.get(&event).ok_or(INVALID_HANDLE)?;
    state.disturb_captures()?;
    match event {
        Event::Unrecorded => Ok(()),
        Event::At(point) => {
            drop(state);
            how(gpu, point)
        }
        Event::Captured { stream } => {
            state.break_capture(stream);
            Err(CAPTURED_EVENT)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: &mut usize, _flags: u32) -> Code {
    in_context("cuEventCreate", |gpu| {
        *out = new_handle();
        gpu.lock().events.insert(*out, Event::Unrecorded);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> Code {
    in_context("cuEventRecord", |gpu| {
        let mut state = gpu.lock();
        let recorded = match state.is_capturing(stream)? {
            true => Event::Captured { stream },
            false => Event::At(state.end_of(stream)?),
        };
        *state.events.get_mut(&event).ok_or(INVALID_HANDLE)? = recorded;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Code {
    in_context("cuEventQuery", |gpu| observe(gpu, event, query))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Code {
    in_context("cuEventSynchronize", |gpu| observe(gpu, event, wait))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> Code {
    in_context("cuEventDestroy", |gpu| {
        gpu.lock().events.remove(&event).map(drop).ok_or(INVALID_HANDLE)
    })
}
