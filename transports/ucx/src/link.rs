//! Reads from one producer.
//!
//! A get cannot be stopped. So it writes the caller's blocks only on a lane where it ends by itself,
//! and keeps its read until then. Any other lands in a slot, which a cancelled read leaves behind.

use std::collections::{BTreeMap, VecDeque};
use std::iter::Peekable;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kvferry_engine::memory::{self, RegionInfo};
use kvferry_engine::transfer::{Location, Run, Transfer};
use kvferry_engine::transport::{Read, TransportError};

use crate::gate::{Closing, Gate, Getting};
use crate::inbox::{Reply, stopped};
use crate::lane::{Choice, emulation_refused};
use crate::local::Local;
use crate::step::{STEP_BYTES, Step, steps};
use crate::sys::{Memory, Peer, Request};
use crate::wire::{Vetted, Welcome};

/// Steps under way to one producer. A short read waits behind no more.
const WINDOW_STEPS: usize = 4;
/// UCX picks a protocol by size, so the lane is tried with the least and the most that a get has.
const PROBE_BYTES: [u64; 2] = [1, STEP_BYTES];

/// How long a failed link waits for gets that may be emulated before it closes its endpoint. UCX
/// aborts a producer that answers such a get to an endpoint which has gone.
const DRAIN_TIME: Duration = Duration::from_secs(10);
/// How long the [`Gate`] is held by what may wait for a peer: a probe, or a close that has begun.
const GATE_TIME: Duration = Duration::from_secs(1);

struct Job {
    read: Read,
    steps: Peekable<Box<dyn Iterator<Item = Step>>>,
    bytes_left: u64,
    reply: Reply<()>,
}

impl Job {
    fn is_cancelled(&self) -> bool {
        self.read.is_cancelled() || self.reply.is_closed()
    }
}

/// The gets of one step.
struct Flight {
    gets: Vec<Request>,
    /// How many of them, from the first on, are known to have ended.
    ended: usize,
    landing: Landing,
    /// With the time at which it was taken.
    permit: Option<(Getting, Instant)>,
}

enum Landing {
    Direct { job: u64, bytes: u64, _may_write: Read },
    Staged { job: u64, bytes: u64, slot: Memory, scatter: Transfer },
    Probe { slot: Memory },
}

pub(crate) struct Link {
    flights: Vec<Flight>,
    jobs: BTreeMap<u64, Job>,
    /// The jobs that have steps left to start.
    turns: VecDeque<u64>,
    admitted: u64,
    peer: Peer,
    source_lens: Vec<u64>,
    /// Whether gets may write the caller's blocks.
    direct: bool,
    /// For its gets, until the probe shows that they need none.
    gate: Option<Gate>,
    /// The producer's, until the probe starts.
    keys: Option<Vetted>,
    opening: Option<Reply<String>>,
    failure: Option<TransportError>,
    /// Set while a failed link drains.
    close_by: Option<Instant>,
    closing: Option<Closing>,
    closed_at: Option<Instant>,
    released: bool,
    local: Rc<Local>,
}

impl Link {
    pub fn new(
        local: Rc<Local>,
        welcome: Welcome,
        regions: &[RegionInfo],
    ) -> Result<Self, TransportError> {
        let worker = local.worker()?;
        let welcome = welcome.vet(&worker.address()?, regions)?;
        Ok(Self {
            flights: Vec::new(),
            jobs: BTreeMap::new(),
            turns: VecDeque::new(),
            admitted: 0,
            peer: Peer::connect(worker, &welcome)?,
            source_lens: regions.iter().map(|region| region.len).collect(),
            direct: false,
            gate: local.gate.clone(),
            keys: Some(welcome),
            opening: None,
            failure: None,
            close_by: None,
            closing: None,
            closed_at: None,
            released: false,
            local,
        })
    }

    /// Replies once a probe has landed.
    pub fn open(&mut self, reply: Reply<String>) {
        self.opening = Some(reply);
    }

    /// Reads the start of the producer's largest region, to see which way UCX takes.
    fn probe(&mut self, permit: Option<Getting>) -> Result<(), TransportError> {
        self.keys.take().map_or(Ok(()), |keys| self.peer.add_keys(&keys))?;
        let (len, region) = self.source_lens.iter().copied().zip(0..).max().unwrap_or_default();
        let (source, target) = (Location { region, offset: 0 }, Location::default());
        let gets = PROBE_BYTES.map(|bytes| Run { source, target, bytes: bytes.min(len) });
        self.launch(&gets, Landing::Probe { slot: self.local.take_slot()? }, permit)
    }

    pub fn admit(&mut self, read: Read, reply: Reply<()>) {
        let transfer = read.transfer();
        let in_bounds = transfer
            .check_source(&self.source_lens)
            .and_then(|()| transfer.check_target(&self.local.region_lens))
            .map_err(|error| TransportError::Failed(error.to_string()));
        let (outcome, bytes_left) = (self.failure.clone().map_or(in_bounds, Err), transfer.bytes());
        if outcome.is_err() || bytes_left == 0 {
            let _ = reply.send(outcome);
            return;
        }
        let steps: Box<dyn Iterator<Item = Step>> = Box::new(steps(read.clone(), self.direct));
        self.admitted += 1;
        self.jobs.insert(self.admitted, Job { steps: steps.peekable(), read, bytes_left, reply });
        self.turns.push_back(self.admitted);
    }

    pub fn drop_cancelled(&mut self) {
        self.jobs.retain(|_, job| !job.is_cancelled());
    }

    /// Lands the steps that have ended and starts the next. Says whether anything happened.
    pub fn advance(&mut self) -> bool {
        let outcome = self.land().and_then(|landed| Ok(landed | self.start()?));
        let outcome = outcome.and_then(|moved| self.peer.failure().map_or(Ok(moved), Err));
        let moved = outcome.unwrap_or_else(|error| self.fail(error));
        for flight in self.flights.iter_mut().filter(|_| !self.direct) {
            flight.permit.take_if(|(_, since)| since.elapsed() >= GATE_TIME);
        }
        self.close_if_drained();
        moved
    }

    fn close_if_drained(&mut self) {
        let has_nothing_to_wait_for = self.flights.is_empty() || self.peer.failure().is_some();
        if self.close_by.is_some_and(|due| has_nothing_to_wait_for || due <= Instant::now()) {
            let gate = self.local.gate.as_ref();
            self.closing = self.closing.take().or_else(|| gate.map(Gate::ask_to_close));
            if self.closing.as_ref().is_none_or(Closing::may_proceed) {
                self.peer.close(!self.flights.is_empty());
                (self.close_by, self.closed_at) = (None, Some(Instant::now()));
            }
        }
        let is_done = |at: Instant| !self.peer.is_closing() || at.elapsed() >= GATE_TIME;
        self.closing.take_if(|_| self.closed_at.is_some_and(is_done));
    }

    fn has_gets_to_start(&self) -> bool {
        self.keys.is_some() || !self.turns.is_empty()
    }

    fn start(&mut self) -> Result<bool, TransportError> {
        let mut started = false;
        while self.flights.len() < WINDOW_STEPS && self.has_gets_to_start() {
            let permit = match self.gate.as_ref().map(Gate::try_get) {
                Some(None) => break,
                permit => permit.flatten(),
            };
            // No read is admitted before the probe has landed.
            let Some(id) = self.turns.pop_front() else { return self.probe(permit).map(|()| true) };
            let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_cancelled()) else {
                self.jobs.remove(&id);
                continue;
            };
            let Some(Step { gets, scatter, payload_bytes: bytes }) = job.steps.next() else {
                continue;
            };
            self.turns.extend(job.steps.peek().map(|_| id));
            let landing = match scatter {
                None => Landing::Direct { job: id, bytes, _may_write: job.read.clone() },
                Some(scatter) => {
                    Landing::Staged { job: id, bytes, slot: self.local.take_slot()?, scatter }
                }
            };
            self.launch(&gets, landing, permit)?;
            started = true;
        }
        Ok(started)
    }

    fn launch(
        &mut self,
        runs: &[Run],
        landing: Landing,
        permit: Option<Getting>,
    ) -> Result<(), TransportError> {
        let permit = permit.map(|permit| (permit, Instant::now()));
        // Recorded first, since the gets before one that is refused are under way.
        let flight = self.flights.push_mut(Flight { gets: Vec::new(), ended: 0, landing, permit });
        for run in runs {
            let into = match &flight.landing {
                Landing::Direct { .. } => self.local.memories[run.target.region as usize].as_ref(),
                Landing::Staged { slot, .. } | Landing::Probe { slot } => Some(slot),
            };
            flight.gets.push(self.peer.get(run, into)?);
        }
        Ok(())
    }

    fn land(&mut self) -> Result<bool, TransportError> {
        let mut landed = false;
        while let Some(index) = self.flights.iter_mut().position(Flight::has_ended) {
            let Flight { gets, landing, .. } = self.flights.remove(index);
            let outcome = gets.iter().try_for_each(Request::outcome);
            let (job, bytes) = match landing {
                Landing::Direct { job, bytes, .. } => {
                    outcome?;
                    if self.jobs.get(&job).is_some_and(|job| job.bytes_left == bytes) {
                        self.local.flush()?;
                    }
                    (job, bytes)
                }
                Landing::Staged { job, bytes, slot, scatter } => {
                    let outcome = outcome.and_then(|()| self.scatter(job, &scatter, &slot));
                    self.local.return_slot(slot);
                    outcome.map(|()| (job, bytes))?
                }
                Landing::Probe { slot } => {
                    self.local.return_slot(slot);
                    return self.judge(&gets, outcome).map(|()| true);
                }
            };
            self.credit(job, bytes);
            landed = true;
        }
        Ok(landed)
    }

    fn scatter(&self, job: u64, scatter: &Transfer, slot: &Memory) -> Result<(), TransportError> {
        if !self.jobs.contains_key(&job) {
            return Ok(());
        }
        self.local.flush()?;
        memory::copy(scatter, std::slice::from_ref(slot.region()), &self.local.regions)
            .map_err(|error| TransportError::Failed(error.to_string()))
    }

    fn credit(&mut self, id: u64, bytes: u64) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.read.advance(bytes);
        job.bytes_left -= bytes;
        if job.bytes_left == 0
            && let Some(Job { read, steps, reply, .. }) = self.jobs.remove(&id)
        {
            drop((read, steps));
            let _ = reply.send(Ok(()));
        }
    }

    fn judge(
        &mut self,
        probes: &[Request],
        outcome: Result<(), TransportError>,
    ) -> Result<(), TransportError> {
        // A get's description points into its endpoint.
        if let Some(failure) = self.failure.clone().or_else(|| self.peer.failure()) {
            return Err(failure);
        }
        let mut choice = Choice::default();
        probes.iter().for_each(|get| choice.add(&get.describe()));
        if choice.is_impossible() {
            return Err(emulation_refused("UCX has no one-sided lane between these two memories"));
        }
        outcome?;
        if choice.is_emulated() && !self.local.allow_emulation {
            return Err(emulation_refused(&format!("UCX's path to this peer is {choice}")));
        }
        // Where emulation is allowed, UCX may choose it for any size of get.
        self.direct = choice.ends_by_itself() && !self.local.allow_emulation;
        self.gate.take_if(|_| !choice.maps_peer());
        if let Some(reply) = self.opening.take() {
            let _ = reply.send(Ok(choice.to_string()));
        }
        Ok(())
    }

    /// Fails every read, now and later, and has UCX end the gets. Says whether that is news.
    fn fail(&mut self, error: TransportError) -> bool {
        if self.failure.is_some() {
            return false;
        }
        self.turns.clear();
        self.keys = None;
        for Job { reply, .. } in std::mem::take(&mut self.jobs).into_values() {
            let _ = reply.send(Err(error.clone()));
        }
        if let Some(reply) = self.opening.take() {
            let _ = reply.send(Err(error.clone()));
        }
        self.failure = Some(error);
        self.close_by =
            Some(Instant::now() + if self.direct { Duration::ZERO } else { DRAIN_TIME });
        self.close_if_drained();
        true
    }

    /// The engine has dropped its connection.
    pub fn release(&mut self) {
        self.released = true;
        self.fail(stopped());
    }

    pub fn is_busy(&self) -> bool {
        let is_closing = self.close_by.is_some() || self.peer.is_closing();
        !self.flights.is_empty() || self.has_gets_to_start() || is_closing
    }

    pub fn is_over(&self) -> bool {
        self.released && !self.is_busy()
    }

    pub fn can_write_cache(&self) -> bool {
        self.flights.iter().any(|flight| matches!(flight.landing, Landing::Direct { .. }))
    }
}

impl Flight {
    fn has_ended(&mut self) -> bool {
        self.ended += self.gets[self.ended..].iter().take_while(|get| get.has_ended()).count();
        self.ended == self.gets.len()
    }
}

impl Drop for Link {
    /// What a get can still write is never given back.
    fn drop(&mut self) {
        self.flights.retain_mut(|flight| !flight.has_ended());
        if self.can_write_cache() {
            tracing::error!("UCX has gets into the cache that did not end");
            std::mem::forget(self.local.clone());
        }
        self.peer.close(!self.flights.is_empty());
        self.flights.drain(..).for_each(|flight| std::mem::forget(flight.landing));
    }
}
