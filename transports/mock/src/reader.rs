//! Plays one script, on a thread of its own.

use std::collections::VecDeque;
use std::sync::Weak;
use std::time::{Duration, Instant};

use kvferry_engine::memory::{self, Region};
use kvferry_engine::transfer::Transfer;
use kvferry_engine::transport::{Read, TransportError};

use crate::script::Step;
use crate::transport::MockService;
use crate::{Mock, Outcome, ReadRecord, Script};

/// How often a waiting read looks at its gate, and at whether it was cancelled.
pub(crate) const POLL: Duration = Duration::from_millis(1);
/// Small enough that a cancel or the end of a grant falls between two pieces.
const PIECE_BYTES: u64 = 256 << 10;

pub(crate) struct Reader {
    mock: Mock,
    record: usize,
    script: Script,
    /// Weak, so that a paused read does not hold up the producer's deregistration.
    source: Weak<MockService>,
    target: Vec<Region>,
    read: Read,
}

impl Reader {
    pub fn new(mock: Mock, source: Weak<MockService>, target: Vec<Region>, read: Read) -> Self {
        let mut state = mock.state.lock();
        let script = state.next_reads.pop_front().unwrap_or_else(|| state.every_read.clone());
        let record = state.reads.len();
        state.reads.push(ReadRecord {
            grant: read.grant(),
            bytes: read.transfer().bytes(),
            runs: read.transfer().run_count(),
            copied_bytes: 0,
            outcome: None,
        });
        drop(state);
        Self { mock, record, script, source, target, read }
    }

    pub fn run(self) -> Result<(), TransportError> {
        let outcome = self.play().err().unwrap_or(Outcome::Done);
        self.mock.state.lock().reads[self.record].outcome = Some(outcome.clone());
        match outcome {
            Outcome::Done => Ok(()),
            Outcome::Failed(error) => Err(error),
            Outcome::Cancelled => Err(TransportError::Failed("the read was cancelled".into())),
            Outcome::Panicked => panic!("the mock transport was scripted to panic"),
        }
    }

    fn play(&self) -> Result<(), Outcome> {
        let piece_bytes = self.script.throttle.map_or(PIECE_BYTES, |(bytes, _)| bytes);
        self.check_bounds().map_err(Outcome::Failed)?;
        let mut pieces = self.in_order(self.read.transfer().chunks(piece_bytes));
        for step in &self.script.steps {
            match step {
                Step::Copy(bytes) => self.copy(&mut pieces, *bytes)?,
                Step::Sleep(time) => self.sleep(*time)?,
                Step::Wait(gate) => {
                    gate.arrive();
                    self.wait_until(|| gate.is_open())?;
                }
                Step::Fail(error) => return Err(Outcome::Failed(error.clone())),
                Step::Panic => return Err(Outcome::Panicked),
            }
        }
        self.copy(&mut pieces, u64::MAX)
    }

    fn check_bounds(&self) -> Result<(), TransportError> {
        let source = self.source.upgrade().ok_or_else(gone)?;
        let transfer = self.read.transfer();
        transfer.check_source(&Region::lens(&source.regions)).map_err(TransportError::failed)?;
        transfer.check_target(&Region::lens(&self.target)).map_err(TransportError::failed)
    }

    fn in_order(&self, mut pieces: Vec<Transfer>) -> VecDeque<Transfer> {
        if self.script.backwards {
            pieces.reverse();
        }
        pieces.into()
    }

    fn copy(&self, pieces: &mut VecDeque<Transfer>, mut bytes: u64) -> Result<(), Outcome> {
        while bytes > 0
            && let Some(piece) = pieces.pop_front()
        {
            if piece.bytes() > bytes {
                let smaller = self.in_order(piece.chunks(bytes));
                smaller.into_iter().rev().for_each(|piece| pieces.push_front(piece));
                continue;
            }
            self.sleep(self.script.throttle.map_or(Duration::ZERO, |(_, pause)| pause))?;
            self.land(&piece).map_err(Outcome::Failed)?;
            bytes -= piece.bytes();
            self.read.advance(piece.bytes());
            self.mock.state.lock().reads[self.record].copied_bytes += piece.bytes();
        }
        Ok(())
    }

    fn land(&self, piece: &Transfer) -> Result<(), TransportError> {
        let source = self.source.upgrade().ok_or_else(gone)?;
        let copy =
            || memory::copy(piece, &source.regions, &self.target).map_err(TransportError::failed);
        if !self.mock.capabilities.serves_under_grant {
            return copy();
        }
        let grant = source.grants.get(self.read.grant()).ok_or(TransportError::GrantEnded)?;
        grant.check(piece)?;
        let mut copied = Ok(());
        grant.while_live(&mut || copied = copy())?;
        copied
    }

    fn sleep(&self, time: Duration) -> Result<(), Outcome> {
        let start = Instant::now();
        self.wait_until(|| start.elapsed() >= time)
    }

    fn wait_until(&self, ready: impl Fn() -> bool) -> Result<(), Outcome> {
        loop {
            if self.read.is_cancelled() && !self.script.ignores_cancel {
                return Err(Outcome::Cancelled);
            }
            if ready() {
                return Ok(());
            }
            std::thread::sleep(POLL);
        }
    }
}

fn gone() -> TransportError {
    TransportError::failed("the producer has closed the connection")
}
