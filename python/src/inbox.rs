//! An engine's events on their way to Python, where a pull may wait for its own among them.
//!
//! The lock is held whenever an event leaves the engine, and every event wakes every sleeper. So a
//! thread that looks and goes to sleep under the lock misses nothing that another files for it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use kvferry::config::Limits;
use kvferry::{ClaimId, Engine, Error, ErrorKind, Event, Pull, PullId};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::errors::raise;
use crate::events::to_event;
use crate::waiting::{SIGNAL_INTERVAL, unparker};

pub struct Inbox {
    engine: Arc<Engine>,
    trays: Mutex<Trays>,
    /// Kept events no longer count against the engine's limits, so they have as much room again.
    most_kept: usize,
}

#[derive(Default)]
struct Trays {
    /// The host's events that have left the engine: a blocking pull has passed over them, or a
    /// signal's handler raised as they were delivered.
    kept: VecDeque<Event>,
    /// The claim of each blocking pull, and its ending once that has come.
    awaited: HashMap<PullId, (ClaimId, Option<Event>)>,
    /// Made on first use, so that hosts which never ask pay no system call.
    bell: Option<Bell>,
}

impl Trays {
    /// Gives the event back unless it belongs to a blocking pull.
    fn sift(&mut self, event: Event) -> Option<Event> {
        if let Event::Pulled { pull, .. } | Event::Failed { pull, .. } = &event
            && let Some((_, ending)) = self.awaited.get_mut(pull)
        {
            *ending = Some(event);
            return None;
        }
        let answered = answered_claim(&event);
        self.awaited.values().all(|(claim, _)| Some(*claim) != answered).then_some(event)
    }

    fn file(&mut self, event: Event) {
        if let Some(event) = self.sift(event) {
            self.change_kept(|kept| kept.push_back(event));
        }
    }

    fn change_kept<T>(&mut self, change: impl FnOnce(&mut VecDeque<Event>) -> T) -> T {
        let result = change(&mut self.kept);
        if let Some(bell) = &mut self.bell {
            bell.set(!self.kept.is_empty());
        }
        result
    }
}

fn answered_claim(event: &Event) -> Option<ClaimId> {
    match event {
        Event::Claimed { claim, .. } | Event::ClaimFailed { claim, .. } => Some(*claim),
        _ => None,
    }
}

impl Inbox {
    pub fn new(engine: Arc<Engine>, limits: &Limits) -> Self {
        let most_kept = limits.holds.saturating_add(limits.pulls.saturating_mul(2));
        Self { engine, trays: Mutex::default(), most_kept }
    }

    pub fn poll<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut trays = self.trays.lock();
        let from_engine = |trays: &mut Trays| {
            std::iter::from_fn(|| self.engine.poll()).find_map(|event| trays.sift(event))
        };
        let next = trays.change_kept(VecDeque::pop_front).or_else(|| from_engine(&mut trays));
        drop(trays);
        let Some(event) = next else { return Ok(None) };
        // A handler that ran on the way back to the caller would drop the event, so those that are
        // due run here, where it can be kept for the next call.
        let object = to_event(py, event.clone()).and_then(|it| py.check_signals().map(|()| it));
        let keep = |_: &PyErr| self.trays.lock().change_kept(|kept| kept.push_front(event));
        object.map(Some).inspect_err(keep)
    }

    pub fn wait<'py>(
        &self,
        py: Python<'py>,
        timeout: Duration,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let started = Instant::now();
        loop {
            py.check_signals()?;
            let left = timeout.saturating_sub(started.elapsed());
            let is_over = left.is_zero() || self.engine.has_stopped();
            match self.poll(py)? {
                None if !is_over => self.sleep(py, left, |trays| !trays.kept.is_empty()),
                event => return Ok(event),
            }
        }
    }

    /// Returns the pull's `Pulled`, or raises. It takes the answer to its claim too, since a host
    /// that only blocks would otherwise reach `limits.pulls`.
    pub fn pull<'py>(
        &self,
        py: Python<'py>,
        (claim, pull): (ClaimId, Pull),
        timeout: Duration,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (started, id) = (Instant::now(), self.start(claim, pull).map_err(raise)?);
        // Only the ending says that nothing writes the blocks, so whatever cuts the wait short
        // cancels the pull and waits on.
        let (mut interrupt, mut is_late) = (None, false);
        let ending = loop {
            let has_stopped = self.engine.has_stopped();
            if let Some(ending) = self.ending(id, has_stopped) {
                break ending;
            }
            let mut left = SIGNAL_INTERVAL;
            if interrupt.is_none() && !is_late {
                left = timeout.saturating_sub(started.elapsed());
                (interrupt, is_late) = (py.check_signals().err(), left.is_zero());
                if interrupt.is_some() || is_late {
                    self.engine.cancel(id);
                }
            }
            self.sleep(py, left, |trays| trays.awaited[&id].1.is_some());
        };
        match (ending, interrupt) {
            (None, interrupt) => {
                let cause = self.engine.failure().map_or(String::new(), |it| format!(": {it}"));
                let message = format!("the pull never ended, so do not reuse its blocks{cause}");
                let error = raise(Error::new(ErrorKind::EngineStopped, message));
                error.set_cause(py, interrupt);
                Err(error)
            }
            (_, Some(interrupt)) => Err(interrupt),
            (Some(Event::Failed { error, .. }), _) => match error.kind() {
                ErrorKind::Cancelled if is_late => Err(timed_out(py, timeout)?),
                _ => Err(raise(error)),
            },
            (Some(pulled), _) => to_event(py, pulled),
        }
    }

    /// A descriptor that is readable when the engine's is, and while events are kept.
    pub fn descriptor(&self) -> io::Result<RawFd> {
        let (engines, mut trays) = (self.engine.event_fd()?, self.trays.lock());
        let (has_kept, made) = (!trays.kept.is_empty(), trays.bell.take());
        let bell = trays.bell.insert(made.map_or_else(|| Bell::beside(engines), Ok)?);
        bell.set(has_kept);
        Ok(bell.either.as_raw_fd())
    }

    fn start(&self, claim: ClaimId, pull: Pull) -> Result<PullId, Error> {
        let mut trays = self.trays.lock();
        if trays.kept.len() >= self.most_kept {
            let message = format!("{} events were not taken; call `poll`", trays.kept.len());
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        let id = self.engine.pull(pull)?;
        trays.change_kept(|kept| kept.retain(|event| answered_claim(event) != Some(claim)));
        trays.awaited.insert(id, (claim, None));
        Ok(id)
    }

    /// `None` while the pull goes on, and `Some(None)` if the engine stopped without ending it.
    fn ending(&self, pull: PullId, has_stopped: bool) -> Option<Option<Event>> {
        let mut trays = self.trays.lock();
        while let Some(event) = self.engine.poll() {
            trays.file(event);
        }
        let is_over = has_stopped || trays.awaited[&pull].1.is_some();
        is_over.then(|| trays.awaited.remove(&pull)?.1)
    }

    /// Sleeps until the next event, for a short while at most, unless it `has_news` already.
    fn sleep(&self, py: Python<'_>, longest: Duration, has_news: impl Fn(&Trays) -> bool) {
        let (waker, mut next) = (unparker(), pin!(self.engine.next_event()));
        let mut trays = self.trays.lock();
        if has_news(&trays) {
            return;
        }
        match next.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(event) => event.into_iter().for_each(|event| trays.file(event)),
            Poll::Pending => {
                drop(trays);
                py.detach(|| thread::park_timeout(longest.min(SIGNAL_INTERVAL)));
            }
        }
    }
}

fn timed_out(py: Python<'_>, timeout: Duration) -> PyResult<PyErr> {
    let message = format!("the pull did not end within {timeout:?}, and was cancelled");
    py.import("kvferry._errors")?.call_method1("TimedOutError", (message,)).map(PyErr::from_value)
}

struct Bell {
    /// Readable while it rings.
    own: OwnedFd,
    /// Readable while that or the engine's descriptor is.
    either: OwnedFd,
    rings: bool,
}

impl Bell {
    fn beside(engines: impl std::os::fd::AsFd) -> io::Result<Self> {
        let own = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&either, &own, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        epoll::add(&either, engines, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(Self { own, either, rings: false })
    }

    fn set(&mut self, rings: bool) {
        // Neither call can fail on a counter that is only ever 0 or 1.
        let _ = match (std::mem::replace(&mut self.rings, rings), rings) {
            (false, true) => rustix::io::write(&self.own, &1_u64.to_ne_bytes()),
            (true, false) => rustix::io::read(&self.own, &mut [0; 8]),
            _ => Ok(0),
        };
    }
}
