//! Private parts of the engine, laid out for the project's own micro-benchmarks.

use std::sync::Arc;
use std::time::Instant;

use super::fuzz::{sample_terms, sample_ticket};
use super::simulator::layout;
use crate::config::EngineConfig;
use crate::ids::{ClaimId, HoldId, LinkId, PullId};
use crate::link::{Decoder, encode};
use crate::message::{Answer, Ask, Attempt, HoldTerms, Message, Reader, Request};
use crate::protocol::deadlines::Deadlines;
use crate::protocol::ledger::{Effect, Input, Ledger, Timer};
use crate::transport::GrantId;
use crate::types::Role;
use crate::wire::Version;

/// A ledger and its deadlines, with a steady number of live holds.
pub struct BusyLedger {
    ledger: Ledger,
    deadlines: Deadlines<Timer>,
    terms: HoldTerms,
    live: std::ops::Range<u64>,
}

impl BusyLedger {
    /// One with this many holds.
    pub fn new(holds: u64) -> Self {
        let (terms, config) =
            (HoldTerms { family: None, ..sample_terms() }, EngineConfig::default());
        let (me, address) = (terms.hold.instance, sample_ticket().address());
        let ledger = Ledger::new(Instant::now(), &config, Role::Solo, me, address);
        let mut busy = Self { ledger, deadlines: Deadlines::default(), terms, live: 0..0 };
        busy.give(Input::Registered(layout(0, 1)));
        (0..holds).for_each(|_| busy.offer());
        busy
    }

    /// Offers one hold, and claims, reads and confirms the oldest. Returns how many are live.
    pub fn hand_off(&mut self) -> usize {
        self.offer();
        let (number, instance) = (self.live.start, self.terms.hold.instance);
        self.live.start += 1;
        let attempt = Attempt { claim: ClaimId { instance, number }, readers: 1 };
        let reader = Reader { attempt, rank: 0, pull: PullId(number) };
        let done = Ask::Done { reader, loaded: true, confirm: Some(GrantId(number)) };
        for ask in [Ask::Claim(attempt), Ask::Read(reader), done] {
            let request = Request { hold: HoldId { instance, number }, seal: self.terms.seal, ask };
            self.give(Input::Request(LinkId(0), request));
        }
        self.ledger.hold_count()
    }

    fn offer(&mut self) {
        let hold = HoldId { number: self.live.end, ..self.terms.hold };
        self.live.end += 1;
        self.give(Input::Offer(HoldTerms { hold, ..self.terms.clone() }, None));
    }

    fn give(&mut self, input: Input) {
        self.ledger.handle(Instant::now(), input);
        while let Some(effect) = self.ledger.effects.pop_front() {
            match effect {
                Effect::Alarm(alarm) => self.deadlines.set(alarm),
                Effect::CloseGrant(grant) => self.give(Input::Drained(grant)),
                _ => {}
            }
        }
    }
}

/// Returns a function that encodes and decodes a grant of this many blocks, the largest message of
/// a pull, and returns its size.
pub fn grant_round_trip(blocks: u32) -> impl FnMut() -> usize {
    let mut blocks = Vec::from_iter(0..blocks);
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    let blocks = Arc::new(vec![blocks]);
    let message = Message::Answer(Answer::Granted {
        pull: PullId(1),
        grant: GrantId(1),
        blocks,
        fingerprint: None,
        attachment: None,
    });
    let (mut frame, mut decoder) = (Vec::new(), Decoder::new(Version::V2));
    move || {
        frame.clear();
        encode(Version::V2, &message, &mut frame);
        decoder.feed(&frame);
        assert!(matches!(decoder.next(), Ok(Some(_))));
        frame.len()
    }
}

#[test]
fn a_handoff_leaves_a_busy_ledger_as_many_holds_as_it_had() {
    assert_eq!(BusyLedger::new(10).hand_off(), 10);
}
