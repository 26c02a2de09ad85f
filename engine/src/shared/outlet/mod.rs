//! The way out for events, which is where "exactly one ending" is kept.
//!
//! An operation is entered here when it is accepted, apart from any actor. Its first terminal event
//! strikes it out, and any other is dropped; whatever is left when the engine stops is ended then.

mod course;
mod pace;
mod recorder;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tracing::Span;

use self::course::Course;
pub(crate) use self::course::Stage;
use self::recorder::{Recorder, Timing};
use super::occupancy::Occupied;
use super::waker::Waker;
use crate::config::Limits;
use crate::config::limits::KEYS_PER_HOLD;
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, Digest, HoldId, ProducerId, PullId};
use crate::telemetry::{self, Telemetry};
use crate::types::{Claim, Event, ReleaseCause, Role};

pub(crate) struct Outlet {
    open: Mutex<Open>,
    queue: Arc<Queue>,
    limits: Limits,
}

#[derive(Default)]
struct Open {
    holds: BTreeMap<HoldId, OpenHold>,
    /// Those of the holds.
    keys: HashSet<Digest>,
    claims: BTreeMap<ClaimId, OpenClaim>,
    pulls: BTreeMap<PullId, (Arc<str>, Arc<Ending>)>,
    closed: Option<Error>,
}

struct OpenHold {
    request: Arc<str>,
    keys: Vec<Digest>,
    is_demanded: bool,
    since: Instant,
    span: Span,
}

struct OpenClaim {
    /// A give-up has none, nor has a claim that was abandoned. Neither gets an event.
    request: Option<Arc<str>>,
    producer: ProducerId,
    is_answered: bool,
}

impl Open {
    fn take_key(&mut self, key: Digest) -> Result<(), Error> {
        let in_use = || Error::invalid("another offer has this key, and has not ended");
        self.keys.insert(key).then_some(()).ok_or_else(in_use)
    }

    /// A failure for each claim and pull with a producer that `is_meant`.
    fn failures(&self, error: &Error, is_meant: impl Fn(ProducerId) -> bool) -> Vec<Event> {
        let claims = self.claims.iter().filter(|(_, open)| is_meant(open.producer));
        let claims = claims.filter_map(|(&claim, open)| {
            Some(Event::ClaimFailed { request: open.request.clone()?, claim, error: error.clone() })
        });
        let pulls = self.pulls.iter().filter(|(_, (_, ending))| is_meant(ending.producer));
        let pulls = pulls.map(|(&pull, (request, ..))| Event::Failed {
            request: request.clone(),
            pull,
            error: error.clone(),
        });
        claims.chain(pulls).collect()
    }
}

/// A pull's terminal event, which is queued when the last holder lets go. Every read that may
/// write the pull's blocks is a holder.
pub(crate) struct Ending {
    event: OnceLock<Event>,
    blocks: Option<Occupied>,
    producer: ProducerId,
    course: Mutex<Course>,
    pub span: Span,
    queue: Arc<Queue>,
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.blocks = None;
        if let Some(event) = self.event.take() {
            let spent = self.course.get_mut().end(Instant::now());
            let timing = Timing { producer: self.producer, spent };
            self.queue.push(event, std::mem::replace(&mut self.span, Span::none()), Some(timing));
        }
    }
}

/// Tells a pull's course what one of its reads is doing, until it is dropped.
pub(crate) struct Stopwatch<'a> {
    course: &'a Mutex<Course>,
    stage: Option<Stage>,
}

impl<'a> Stopwatch<'a> {
    pub fn new(ending: &'a Ending) -> Self {
        Self { course: &ending.course, stage: None }
    }

    pub fn enter(&mut self, stage: Stage) {
        self.course.lock().shift(Instant::now(), self.stage.replace(stage), Some(stage));
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.course.lock().shift(Instant::now(), self.stage, None);
    }
}

struct Queue {
    waiting: Mutex<Waiting>,
    /// Neither holds a lock while it wakes the host, which may take this thread's core at once.
    threads: Condvar,
    tasks: Notify,
    waker: OnceLock<Waker>,
    recorder: Recorder,
}

#[derive(Default)]
struct Waiting {
    events: VecDeque<Event>,
    /// How many of them count against each limit.
    untaken: [usize; 3],
    finished: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Hold,
    Claim,
    Pull,
}

impl Kind {
    fn of(event: &Event) -> Self {
        match event {
            Event::Released { .. } | Event::Demanded { .. } => Self::Hold,
            Event::Found { .. } | Event::Claimed { .. } | Event::ClaimFailed { .. } => Self::Claim,
            Event::Pulled { .. } | Event::Failed { .. } | Event::EngineFailed { .. } => Self::Pull,
        }
    }
}

impl Queue {
    fn push(&self, event: Event, span: Span, timing: Option<Timing>) {
        // This runs the host's logger and recorder, whose panic must not cost the event.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let _ends_here = span.entered();
            self.recorder.record(&event, timing);
        }));
        let mut waiting = self.waiting.lock();
        if waiting.events.is_empty() && !waiting.finished {
            self.waker.get().map(Waker::raise);
        }
        waiting.untaken[Kind::of(&event) as usize] += 1;
        waiting.events.push_back(event);
        drop(waiting);
        self.wake_all();
    }

    fn wake_all(&self) {
        self.threads.notify_all();
        self.tasks.notify_waiters();
    }
}

impl Outlet {
    pub fn new(role: Role, limits: Limits, telemetry: Arc<Telemetry>) -> Self {
        let (waiting, threads, tasks, waker) = Default::default();
        let recorder = Recorder::new(role, limits, telemetry);
        let queue = Arc::new(Queue { waiting, threads, tasks, waker, recorder });
        Self { open: Mutex::default(), queue, limits }
    }

    fn check_room(&self, open: &Open, kind: Kind) -> Result<(), Error> {
        if let Some(error) = &open.closed {
            return Err(error.clone());
        }
        let (unfinished, limit, what) = match kind {
            Kind::Hold => (open.holds.len(), self.limits.holds, "offers (`limits.holds`)"),
            Kind::Claim => (open.claims.len(), self.limits.pulls, "claims (`limits.pulls`)"),
            Kind::Pull => (open.pulls.len(), self.limits.pulls, "pulls (`limits.pulls`)"),
        };
        if unfinished + self.queue.waiting.lock().untaken[kind as usize] < limit {
            return Ok(());
        }
        let message = format!("{limit} {what} are unfinished, or have events that were not taken");
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    pub fn open_hold(
        &self,
        hold: HoldId,
        request: Arc<str>,
        key: Option<Digest>,
    ) -> Result<(), Error> {
        let span = tracing::debug_span!("hold", ?request);
        let mut open = self.open.lock();
        self.check_room(&open, Kind::Hold)?;
        key.iter().try_for_each(|key| open.take_key(*key))?;
        let (keys, since) = (Vec::from_iter(key), Instant::now());
        let entry = OpenHold { request, keys, is_demanded: false, since, span };
        if open.holds.insert(hold, entry).is_none() {
            self.queue.recorder.record_holds(1.0);
        }
        Ok(())
    }

    /// It does nothing if the hold has ended, or has that key.
    pub fn add_key(&self, hold: HoldId, key: Digest) -> Result<(), Error> {
        let mut open = self.open.lock();
        let Some(OpenHold { keys, .. }) =
            open.holds.get(&hold).filter(|it| !it.keys.contains(&key))
        else {
            return Ok(());
        };
        if keys.len() >= KEYS_PER_HOLD {
            return Err(Error::invalid(format!("an offer has at most {KEYS_PER_HOLD} keys")));
        }
        open.take_key(key)?;
        open.holds.entry(hold).and_modify(|hold| hold.keys.push(key));
        Ok(())
    }

    pub fn has_hold(&self, hold: HoldId) -> bool {
        self.open.lock().holds.contains_key(&hold)
    }

    pub fn open_claim(
        &self,
        claim: ClaimId,
        request: Option<Arc<str>>,
        producer: ProducerId,
    ) -> Result<(), Error> {
        let mut open = self.open.lock();
        self.check_room(&open, Kind::Claim)?;
        open.claims.insert(claim, OpenClaim { request, producer, is_answered: false });
        Ok(())
    }

    pub fn open_pull(
        &self,
        pull: PullId,
        request: Arc<str>,
        from: ProducerId,
        blocks: Option<Occupied>,
    ) -> Result<(), Error> {
        let span = tracing::debug_span!("pull", ?request, producer = %from.address);
        let mut open = self.open.lock();
        self.check_room(&open, Kind::Pull)?;
        let (course, queue) = (Course::new(Instant::now()).into(), self.queue.clone());
        let ending = Ending { event: OnceLock::new(), blocks, producer: from, course, span, queue };
        open.pulls.insert(pull, (request, Arc::new(ending)));
        Ok(())
    }

    /// Until now, the pulls from `producer` were waiting for its links and its plan.
    pub fn planned(&self, producer: ProducerId) {
        let open = self.open.lock();
        for (_, ending) in open.pulls.values().filter(|(_, ending)| ending.producer == producer) {
            ending.course.lock().planned(Instant::now());
        }
    }

    pub fn streams(&self, pull: PullId) {
        self.ending_of(pull).inspect(|ending| ending.course.lock().grew(Instant::now()));
    }

    pub fn producer_of(&self, pull: PullId) -> Option<ProducerId> {
        self.open.lock().pulls.get(&pull).map(|(_, ending)| ending.producer)
    }

    /// Holds back the pull's event. `None` if it has ended: its blocks must not be written.
    pub fn ending_of(&self, pull: PullId) -> Option<Arc<Ending>> {
        self.open.lock().pulls.get(&pull).map(|(.., ending)| ending.clone())
    }

    pub fn oldest_hold(&self) -> Option<Instant> {
        self.open.lock().holds.values().next().map(|hold| hold.since)
    }

    pub fn hold_count(&self) -> usize {
        self.open.lock().holds.len()
    }

    pub fn has_holds_to_record(&self) -> bool {
        self.queue.recorder.records_holds && self.hold_count() > 0
    }

    pub fn record_oldest_hold(&self) {
        let age = self.oldest_hold().map(|since| since.elapsed());
        metrics::gauge!(telemetry::OLDEST_HOLD_SECONDS).set(age.unwrap_or_default());
    }

    pub fn has_claim(&self, claim: ClaimId) -> bool {
        self.open.lock().claims.contains_key(&claim)
    }

    /// A claim by key is from now on one with its ticket's producer. Returns whether it is wanted.
    pub fn found(&self, claim: &Claim) -> bool {
        let mut open = self.open.lock();
        let Some(entry) = open.claims.get_mut(&claim.id) else { return false };
        let searched = std::mem::replace(&mut entry.producer, claim.ticket.producer());
        let Some(request) = entry.request.clone() else { return false };
        drop(open);
        if !searched.is_known() {
            self.emit(Event::Found { request, claim: Box::new(claim.clone()) });
        }
        true
    }

    /// Lets a claim have no more events. Returns whom it is with.
    pub fn abandon(&self, claim: ClaimId) -> Option<ProducerId> {
        let mut open = self.open.lock();
        let entry = open.claims.get_mut(&claim)?;
        entry.request = None;
        Some(entry.producer)
    }

    /// Ends a claim or a give-up without an event.
    pub fn settle(&self, claim: ClaimId) {
        self.open.lock().claims.remove(&claim);
    }

    pub fn emit(&self, event: Event) {
        let (mut open, mut span) = (self.open.lock(), Span::none());
        let due = match &event {
            Event::Released { hold, .. } => {
                let Some(ended) = open.holds.remove(hold) else { return };
                ended.keys.iter().for_each(|key| _ = open.keys.remove(key));
                span = ended.span;
                true
            }
            Event::Demanded { ticket, .. } => (open.holds.get_mut(&ticket.hold()))
                .is_some_and(|open| !std::mem::replace(&mut open.is_demanded, true)),
            Event::Claimed { claim, .. } => open.claims.get_mut(claim).is_some_and(|open| {
                open.request.is_some() && !std::mem::replace(&mut open.is_answered, true)
            }),
            Event::ClaimFailed { claim, .. } => {
                open.claims.remove(claim).is_some_and(|open| open.request.is_some())
            }
            Event::Pulled { pull, .. } | Event::Failed { pull, .. } => {
                let pull = open.pulls.remove(pull);
                drop(open);
                return drop(pull.map(|(.., ending)| ending.event.set(event)));
            }
            Event::Found { .. } | Event::EngineFailed { .. } => true,
        };
        drop(open);
        if due {
            self.queue.push(event, span, None);
        }
    }

    /// Ends every claim, give-up and pull with `producer`.
    pub fn fail_work_with(&self, producer: ProducerId, error: &Error) {
        let mut open = self.open.lock();
        open.claims.retain(|_, claim| claim.producer != producer || claim.request.is_some());
        let events = open.failures(error, |it| it == producer);
        drop(open);
        events.into_iter().for_each(|event| self.emit(event));
    }

    /// Accepts nothing more, and ends whatever is still open.
    pub fn close(&self, error: &Error) {
        let mut open = self.open.lock();
        open.closed = Some(error.clone());
        let holds = open.holds.iter().map(|(&hold, open)| Event::Released {
            request: open.request.clone(),
            hold,
            cause: ReleaseCause::Shutdown,
        });
        let events: Vec<_> = holds.chain(open.failures(error, |_| true)).collect();
        drop(open);
        events.into_iter().for_each(|event| self.emit(event));
    }

    /// Wakes whoever waits for an event that will not come.
    pub fn finish(&self) {
        let mut waiting = self.queue.waiting.lock();
        waiting.finished = true;
        self.queue.waker.get().map(Waker::raise_for_good);
        drop(waiting);
        self.queue.wake_all();
    }

    pub fn is_finished(&self) -> bool {
        self.queue.waiting.lock().finished
    }

    pub fn poll(&self) -> Option<Event> {
        self.take().flatten()
    }

    /// `None` to wait; `Some(None)` when the engine has stopped and nothing is left.
    fn take(&self) -> Option<Option<Event>> {
        let mut waiting = self.queue.waiting.lock();
        let Some(event) = waiting.events.pop_front() else {
            return waiting.finished.then_some(None);
        };
        waiting.untaken[Kind::of(&event) as usize] -= 1;
        if waiting.events.is_empty() {
            self.queue.waker.get().map(Waker::lower);
        }
        Some(Some(event))
    }

    pub fn wait(&self, deadline: Instant) -> Option<Event> {
        loop {
            if let Some(outcome) = self.take() {
                return outcome;
            }
            let is_idle = |waiting: &mut Waiting| waiting.events.is_empty() && !waiting.finished;
            let mut waiting = self.queue.waiting.lock();
            if self.queue.threads.wait_while_until(&mut waiting, is_idle, deadline).timed_out() {
                return None;
            }
        }
    }

    pub async fn next(&self) -> Option<Event> {
        loop {
            let changed = self.queue.tasks.notified();
            if let Some(outcome) = self.take() {
                return outcome;
            }
            changed.await;
        }
    }

    /// Made on first use, so that hosts which never ask pay no system call per event.
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        let waiting = self.queue.waiting.lock();
        if let Some(waker) = self.queue.waker.get() {
            return Ok(waker.fd());
        }
        let waker = Waker::new()?;
        if !waiting.events.is_empty() {
            waker.raise();
        }
        if waiting.finished {
            waker.raise_for_good();
        }
        Ok(self.queue.waker.get_or_init(|| waker).fd())
    }
}

#[cfg(test)]
mod tests;
