//! Simulated transports, which copy a byte at a time, break, and are failed over from.

use std::sync::Arc;

use super::Sabotage;
use super::world::{Happening, Pid, Step, World};
use crate::error::{Error, ErrorKind};
use crate::ids::{LinkId, ProducerId};
use crate::protocol::route::{Attempts, Route};
use crate::protocol::session::{Delivery, Input, ReadOrder};
use crate::shared::outlet::Ending;
use crate::transport::{BoardView, TransportError};

pub(super) const TRANSPORTS: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Connection {
    /// Otherwise it is one-sided.
    serves_under_grant: bool,
    board: Option<BoardView>,
}

/// A read in progress.
pub(super) struct Reading {
    producer: ProducerId,
    link: LinkId,
    order: ReadOrder,
    attempts: Attempts,
    transport: Option<(usize, Connection)>,
    /// Source and target of the bytes that this attempt has left.
    bytes: Vec<(u64, u64)>,
    state: State,
    pace_ms: u64,
    ending: Arc<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Copying,
    /// The transport has broken, but may write a little more.
    Fencing,
    /// The same, with nobody waiting for it to stop.
    Astray,
}

impl std::fmt::Debug for Reading {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { order, link, state, bytes, .. } = self;
        write!(f, "{:?} over {link:?}, {state:?}, {} bytes left", order.pull, bytes.len())
    }
}

impl World<'_> {
    pub fn begin_read(&mut self, pid: Pid, producer: ProducerId, link: LinkId, order: ReadOrder) {
        let Some(ending) = self.consumer(pid).outlet.ending_of(order.pull) else { return };
        if !order.is_first {
            self.count("read", "of a later increment");
        }
        let pace_ms = if !self.weather.calm && self.chance(20) { 400 } else { 5 };
        let ((attempts, transport, bytes), state) = (Default::default(), State::Copying);
        let reading =
            Reading { producer, link, order, attempts, transport, bytes, state, pace_ms, ending };
        self.later(pace_ms, pid, Step::Read(Box::new(reading)));
    }

    pub fn read(&mut self, pid: Pid, mut reading: Reading) {
        let ReadOrder { pull, rank, .. } = reading.order;
        let consumer = self.consumer(pid);
        let is_stopped =
            consumer.stopped.contains(&pull) || consumer.outlet.producer_of(pull).is_none();
        // A transport takes a while to notice that it was stopped.
        let outcome = match reading.transport {
            _ if reading.state == State::Astray && reading.bytes.is_empty() => None,
            _ if is_stopped && self.rng.bool() => None,
            None => match self.attempt(pid, &mut reading) {
                Ok(()) => return self.later(0, pid, Step::Read(Box::new(reading))),
                Err(error) => Some(Err(error)),
            },
            Some((choice, connection))
                if reading.state == State::Copying && reading.bytes.is_empty() =>
            {
                let fallbacks = self.route(pid, reading.link).delivered(choice);
                fallbacks.iter().for_each(|_| self.count("read", "fell back"));
                Some(Ok(self.delivery(pid, &reading, connection)))
            }
            Some((choice, connection)) => return self.copy(pid, reading, choice, connection),
        };
        let producer = reading.producer;
        drop(reading);
        match outcome {
            Some(outcome) => {
                self.drive_session(pid, producer, Input::ReadDone(pull, rank, outcome))
            }
            None => self.take_events(pid),
        }
    }

    fn route(&mut self, pid: Pid, link: LinkId) -> &mut Route<Connection> {
        self.consumer(pid).routes.get_mut(&link).expect("every link has a route")
    }

    /// Starts over on the next transport that connects.
    fn attempt(&mut self, pid: Pid, reading: &mut Reading) -> Result<(), Error> {
        let (now, link) = (self.clock(pid), reading.link);
        for choice in self.route(pid, link).begin_probes(now) {
            self.connect(pid, link, choice);
        }
        while let Some(choice) = self.route(pid, link).next(now, &mut reading.attempts) {
            if let Some(connection) = self.connect(pid, link, choice) {
                let transfer = reading.order.transfer()?;
                let bytes = transfer.runs().flat_map(|run| {
                    (0..run.bytes).map(move |n| (run.source.offset + n, run.target.offset + n))
                });
                (reading.bytes, reading.transport) = (bytes.collect(), Some((choice, connection)));
                self.rng.shuffle(&mut reading.bytes);
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Transport, "no transport works"))
    }

    fn connect(&mut self, pid: Pid, link: LinkId, choice: usize) -> Option<Connection> {
        let (now, source) = (self.clock(pid), self.links.listener(link));
        if self.route(pid, link).connection(choice).is_none() {
            if !self.processes[source].alive || (!self.weather.calm && self.chance(10)) {
                self.route(pid, link).failed(now, choice, TransportError::failed("no connection"));
            } else {
                let may_serve = matches!(self.sabotage, None | Some(Sabotage::NoDrain));
                let serves_under_grant = may_serve && self.rng.bool();
                let there = self.clock(source);
                let board = BoardView::new(self.rank(source).board.notice_at(there), now);
                let board = self.rng.bool().then_some(board);
                self.route(pid, link).connected(choice, Connection { serves_under_grant, board });
            }
        }
        self.route(pid, link).connection(choice).copied()
    }

    fn copy(&mut self, pid: Pid, mut reading: Reading, choice: usize, connection: Connection) {
        let (link, grant, source) =
            (reading.link, reading.order.grant, self.links.listener(reading.link));
        let there = self.clock(source);
        let may_copy = self.processes[source].alive
            && (!connection.serves_under_grant || self.rank(source).serves(there, grant, link));
        let until = self.within(reading.pace_ms);
        match (reading.bytes.pop(), reading.state) {
            (Some((from, to)), _) if may_copy => {
                let byte = self.rank(source).memory[from as usize];
                self.write(reading.order.pull, to, byte);
                if connection.serves_under_grant {
                    self.rank(source).copy_until(grant, until);
                }
            }
            (None, State::Fencing) => (reading.transport, reading.state) = (None, State::Copying),
            _ => {}
        }
        let is_copying = reading.state == State::Copying && reading.transport.is_some();
        if is_copying && (!may_copy || (!self.weather.calm && self.chance(2))) {
            self.break_off(pid, &mut reading, choice);
        }
        self.at(until, Happening::In(pid, Step::Read(Box::new(reading))));
    }

    fn break_off(&mut self, pid: Pid, reading: &mut Reading, choice: usize) {
        let now = self.clock(pid);
        self.count("read", "broke");
        self.route(pid, reading.link).failed(now, choice, TransportError::failed("it broke"));
        reading.bytes.truncate(2);
        reading.state = State::Fencing;
        if self.sabotage == Some(Sabotage::NoFailoverFence) {
            let astray = Reading {
                order: reading.order.clone(),
                attempts: Attempts::default(),
                bytes: std::mem::take(&mut reading.bytes),
                state: State::Astray,
                ending: reading.ending.clone(),
                ..*reading
            };
            self.later(200, pid, Step::Read(Box::new(astray)));
        }
    }

    fn delivery(&mut self, pid: Pid, reading: &Reading, connection: Connection) -> Delivery {
        let (now, source) = (self.clock(pid), self.links.listener(reading.link));
        let is_alive = self.processes[source].alive;
        let board = &self.rank(source).board;
        let peek = |address| board.peek(address).filter(|_| is_alive);
        let is_shown =
            connection.board.is_some_and(|it| it.shows_at(now, reading.order.grant, peek));
        if is_shown {
            self.count("read", "confirmed by the board");
        }
        let confirmed = connection.serves_under_grant
            || is_shown
            || self.sabotage == Some(Sabotage::NoConfirmation)
            || (self.sabotage == Some(Sabotage::NoLaterConfirmation) && !reading.order.is_first);
        Delivery { bytes: 0, transport: "simulated".into(), path: None, confirmed }
    }
}
