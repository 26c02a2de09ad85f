//! What a read is told to do.

use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::transport::TransportError;
use parking_lot::{Condvar, Mutex};

/// The steps of one read, in order. Whatever they leave uncopied is copied after the last.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Script {
    pub(crate) steps: Vec<Step>,
    pub(crate) backwards: bool,
    pub(crate) throttle: Option<(u64, Duration)>,
    pub(crate) ignores_cancel: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Copy(u64),
    Sleep(Duration),
    Wait(Gate),
    Fail(TransportError),
    Panic,
}

impl Script {
    /// A read that copies everything at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lands this many more bytes, or all that are left.
    pub fn copy(self, bytes: u64) -> Self {
        self.then(Step::Copy(bytes))
    }

    /// Moves nothing for this long.
    pub fn sleep(self, time: Duration) -> Self {
        self.then(Step::Sleep(time))
    }

    /// Moves nothing until `gate` is open. Later reads overtake this one.
    pub fn wait(self, gate: &Gate) -> Self {
        self.then(Step::Wait(gate.clone()))
    }

    /// Ends the read with `error`.
    pub fn fail(self, error: TransportError) -> Self {
        self.then(Step::Fail(error))
    }

    /// Panics on the transport's thread.
    pub fn panic(self) -> Self {
        self.then(Step::Panic)
    }

    /// Lands the transfer's last bytes first.
    pub fn backwards(self) -> Self {
        Self { backwards: true, ..self }
    }

    /// Pauses before every piece, and makes none longer than `piece_bytes`.
    pub fn throttled(self, piece_bytes: u64, pause: Duration) -> Self {
        Self { throttle: Some((piece_bytes, pause)), ..self }
    }

    /// Carries on, and writes, after the read was cancelled, as a network card would.
    pub fn ignoring_cancel(self) -> Self {
        Self { ignores_cancel: true, ..self }
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }
}

/// A point at which reads or connects wait until the test lets them go. Clones are one gate.
#[derive(Clone, Debug, Default)]
pub struct Gate(Arc<(Mutex<Passage>, Condvar)>);

#[derive(Debug, Default)]
struct Passage {
    open: bool,
    arrivals: usize,
}

impl Gate {
    /// A closed gate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets everything through, now and from now on.
    pub fn open(&self) {
        self.0.0.lock().open = true;
    }

    /// How many have reached the gate, whether or not they have passed it.
    pub fn arrivals(&self) -> usize {
        self.0.0.lock().arrivals
    }

    /// Blocks until `count` have reached the gate. False if `timeout` passed first.
    #[must_use]
    pub fn wait_for_arrivals(&self, count: usize, timeout: Duration) -> bool {
        let (passage, arrived) = &*self.0;
        let mut passage = passage.lock();
        arrived.wait_while_for(&mut passage, |passage| passage.arrivals < count, timeout);
        passage.arrivals >= count
    }

    pub(crate) fn arrive(&self) {
        self.0.0.lock().arrivals += 1;
        self.0.1.notify_all();
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.0.lock().open
    }
}
