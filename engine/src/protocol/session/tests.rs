//! A session against a ledger, with the default timeouts, through steps that take minutes.

use super::*;
use crate::ids::LinkId;
use crate::layout::Wanted;
use crate::protocol::deadlines::Deadlines;
use crate::protocol::ledger::{self, Ledger};
use crate::testing::fuzz::{sample_claim, sample_terms};
use crate::testing::simulator::{Kernel, layout};
use crate::types::Role;

const PULL: PullId = PullId(9);
const EPOCH: Epoch = Epoch(0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Owner {
    Ledger(ledger::Timer),
    Session(Timer),
}

struct Bench {
    ledger: Ledger,
    session: Session,
    start: Instant,
    now: Instant,
    deadlines: Deadlines<Owner>,
    hears_answers: bool,
    is_heard: bool,
    sent: Vec<Ask>,
    is_reading: bool,
    outcome: Option<Result<(), Error>>,
}

impl Bench {
    /// Linked to a rank whose hold is not ready.
    fn idle() -> Self {
        let (now, config) = (Instant::now(), EngineConfig::default());
        let (address, terms) = (sample_claim().ticket.address(), sample_terms());
        let mut bench = Self {
            ledger: Ledger::new(now, &config, Role::Solo, terms.hold.instance, address),
            session: Session::new(now, &config, 0, address),
            start: now,
            now,
            deadlines: Deadlines::default(),
            hears_answers: true,
            is_heard: true,
            sent: Vec::new(),
            is_reading: false,
            outcome: None,
        };
        bench.produce(ledger::Input::Registered(layout(0, 1)));
        bench.produce(ledger::Input::Offer(terms, Some(Arc::new(Kernel))));
        let plan = Plan::new(&layout(0, 1), 0, 1, &[(*layout(0, 1)).clone()]).map(Arc::new);
        bench.session.links = Links::Up { ranks: 1, plan: Planning::Done(plan), fitting: None };
        bench
    }

    /// A pull of that hold. A rank's session has no claim: its scheduler's has.
    fn asking(with_claim: bool) -> Self {
        let (mut bench, claim) = (Self::idle(), sample_claim());
        if with_claim {
            bench.consume(Input::Claim(claim.clone(), None));
        }
        bench.pull(&claim);
        bench
    }

    fn pull(&mut self, claim: &Claim) {
        let pull = Pull::new(claim, vec![Wanted::new(0..2, vec![0, 1])]);
        self.consume(Input::Pull(PULL, Arc::new(pull)));
    }

    fn produce(&mut self, input: ledger::Input) {
        self.ledger.handle(self.now, input);
        while let Some(effect) = self.ledger.effects.pop_front() {
            match effect {
                ledger::Effect::Alarm(Alarm(timer, due)) => {
                    self.deadlines.set(Alarm(Owner::Ledger(timer), due));
                }
                ledger::Effect::Answer(_, answer) if self.hears_answers => {
                    self.consume(Input::Answer(EPOCH, 0, answer));
                }
                _ => {}
            }
        }
    }

    fn consume(&mut self, input: Input) {
        self.session.handle(self.now, input);
        while let Some(effect) = self.session.effects.pop_front() {
            match effect {
                Effect::Alarm(Alarm(timer, due)) => {
                    self.deadlines.set(Alarm(Owner::Session(timer), due));
                }
                Effect::Send(_, request) if self.is_heard => {
                    self.sent.push(request.ask);
                    self.produce(ledger::Input::Request(LinkId(0), request));
                }
                Effect::Read(_) => self.is_reading = true,
                Effect::Event(Event::Pulled { .. }) => self.outcome = Some(Ok(())),
                Effect::Event(Event::Failed { error, .. }) => self.outcome = Some(Err(error)),
                _ => {}
            }
        }
    }

    fn run_until(&mut self, seconds: u64) {
        let end = self.start + Duration::from_secs(seconds);
        while let Some(due) = self.deadlines.next().filter(|due| *due <= end) {
            self.now = due;
            match self.deadlines.pop_due(due).unwrap() {
                Owner::Ledger(timer) => self.produce(ledger::Input::Timer(timer)),
                Owner::Session(timer) => self.consume(Input::Timer(timer)),
            }
        }
        self.now = end;
    }

    fn become_whole(&mut self) {
        self.produce(ledger::Input::Ready(sample_terms().hold, Ok(0)));
    }

    fn become_ready(&mut self) {
        assert!(!self.is_reading);
        self.become_whole();
        assert!(self.is_reading);
    }

    fn deliver(&mut self) {
        let delivery =
            Delivery { bytes: 1, transport: "test".into(), path: None, confirmed: false };
        self.consume(Input::ReadDone(PULL, 0, Ok(delivery)));
    }

    fn assert_delivers(mut self) {
        self.deliver();
        assert_eq!(self.outcome, Some(Ok(())));
        assert!(self.session.overdue.is_empty());
    }

    fn failure_at(mut self, seconds: u64) -> Error {
        self.run_until(seconds - 1);
        assert_eq!(self.outcome, None);
        self.run_until(seconds);
        self.outcome.unwrap().unwrap_err()
    }
}

#[test]
fn a_pull_waits_out_a_producers_step_of_a_minute() {
    for with_claim in [false, true] {
        let mut bench = Bench::asking(with_claim);
        bench.run_until(60);
        bench.become_ready();
        bench.assert_delivers();
    }
}

#[test]
fn a_claim_keeps_the_grant_of_a_pull_that_waits_a_minute_to_read() {
    let mut bench = Bench::asking(true);
    bench.become_ready();
    bench.run_until(60);
    bench.assert_delivers();
}

#[test]
fn a_rank_that_stops_answering_fails_the_pull_one_peer_timeout_after_its_last_word() {
    for silent_from in [0, 20] {
        let mut bench = Bench::asking(false);
        bench.run_until(silent_from);
        bench.hears_answers = false;
        assert_eq!(bench.failure_at(silent_from + 10).kind(), ErrorKind::PeerLost);
    }
}

#[test]
fn a_rank_that_computes_for_ever_fails_the_pull_at_device_timeout() {
    let error = Bench::asking(false).failure_at(300);
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("`device_timeout`"), "{error}");
}

/// A rank's session, which has just begun to read under a pass.
fn reading_under_a_pass() -> Bench {
    let mut scheduler = Bench::idle();
    let claim = sample_claim();
    scheduler.become_whole();
    scheduler.consume(Input::Claim(claim.clone(), None));
    let mut rank = Bench { ledger: scheduler.ledger, ..Bench::idle() };
    rank.pull(&claim);
    assert!(rank.is_reading && rank.sent.is_empty());
    rank
}

#[test]
fn the_word_that_a_read_has_begun_leaves_before_the_word_that_it_is_done() {
    let mut bench = reading_under_a_pass();
    bench.deliver();
    bench.run_until(1);
    assert!(matches!(bench.sent[..], [Ask::Use(..), Ask::Done { .. }]), "{:?}", bench.sent);
    assert_eq!(bench.outcome, Some(Ok(())));
}

#[test]
fn a_long_read_says_that_it_has_begun_after_a_millisecond() {
    let mut bench = reading_under_a_pass();
    assert_eq!(bench.deadlines.next(), Some(bench.start + Duration::from_millis(1)));
    bench.run_until(1);
    assert!(matches!(bench.sent[..], [Ask::Use(..)]), "{:?}", bench.sent);
}

#[test]
fn the_end_of_a_pull_is_said_once_more_if_its_link_breaks() {
    for breaks_again in [false, true] {
        let mut bench = reading_under_a_pass();
        let lose = |bench: &mut Bench| {
            bench.consume(Input::Lost(bench.session.epoch, Error::new(ErrorKind::PeerLost, "cut")));
        };
        bench.is_heard = false;
        bench.deliver();
        bench.is_heard = true;
        lose(&mut bench);
        if breaks_again {
            lose(&mut bench);
        } else {
            bench.consume(Input::Linked(bench.session.epoch, 1));
            let is_done = matches!(bench.sent[..], [Ask::Done { loaded: true, confirm: None, .. }]);
            assert!(is_done, "{:?}", bench.sent);
        }
        assert_eq!(bench.ledger.oldest_holds(bench.now)[0].claims, usize::from(breaks_again));
        assert!(bench.session.is_down());
    }
}
