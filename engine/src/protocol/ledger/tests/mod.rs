//! The ledger alone, one input at a time.

mod consumers;
mod holds;
mod scheduler;

use super::*;
use crate::error::ErrorKind;
use crate::ids::{ClaimId, PullId};
use crate::message::{Ask, Attempt, Beat, Offering};
use crate::testing::simulator::{Kernel, layout};

const ME: Incarnation = Incarnation(1);
const SEAL: [u8; 32] = [9; 32];
const SCHEDULER: LinkId = LinkId(0);
const PEER: LinkId = LinkId(1);
const OTHER_PEER: LinkId = LinkId(2);
/// `limits.holds`.
const HOLDS: u64 = 3;

struct Bench {
    ledger: Ledger,
    start: Instant,
    now: Instant,
    deadlines: crate::protocol::deadlines::Deadlines<Timer>,
    ended: Vec<(u64, ReleaseCause)>,
    answers: Vec<Answer>,
    /// To the scheduler, but for beats.
    reports: Vec<Report>,
    /// Every effect that has no field of its own.
    others: Vec<Effect>,
    /// Grants that do not drain when they are closed.
    copying: Vec<GrantId>,
}

impl Bench {
    fn new(role: Role, start: Instant) -> Self {
        let limits = Limits { holds: HOLDS as usize, ..Limits::default() };
        let config = EngineConfig { limits, ..EngineConfig::default() };
        let ledger = Ledger::new(start, &config, role, ME, ([127, 0, 0, 1], 1).into());
        let (deadlines, ended, answers, reports, others, copying) = Default::default();
        let mut bench =
            Self { ledger, start, now: start, deadlines, ended, answers, reports, others, copying };
        bench.give(Input::Registered(layout(0, 1)));
        bench
    }

    fn solo() -> Self {
        Self::new(Role::Solo, Instant::now())
    }

    fn give(&mut self, input: Input) {
        self.ledger.handle(self.now, input);
        while let Some(effect) = self.ledger.effects.pop_front() {
            match effect {
                Effect::Alarm(alarm) => self.deadlines.set(alarm),
                Effect::Ended { hold, cause, .. } => self.ended.push((hold.number, cause)),
                Effect::Answer(_, answer) => self.answers.push(answer),
                Effect::Report(_, Report::Beat { .. }) => self.others.push(effect),
                Effect::Report(_, report) => self.reports.push(report),
                Effect::CloseGrant(grant) if !self.copying.contains(&grant) => {
                    self.ledger.handle(self.now, Input::Drained(grant));
                }
                _ => self.others.push(effect),
            }
        }
    }

    fn ask(&mut self, link: LinkId, number: u64, ask: Ask) {
        let hold = HoldId { instance: ME, number };
        self.give(Input::Request(link, Request { hold, seal: SEAL, ask }));
    }

    fn run_until(&mut self, seconds: u64) {
        let end = self.start + Duration::from_secs(seconds);
        while let Some(due) = self.deadlines.next().filter(|due| *due <= end) {
            self.now = due;
            let timer = self.deadlines.pop_due(due).unwrap();
            self.give(Input::Timer(timer));
        }
        self.now = end;
    }

    fn take_ended(&mut self) -> Vec<(u64, ReleaseCause)> {
        std::mem::take(&mut self.ended)
    }

    fn problems(&self) -> usize {
        self.others.iter().filter(|effect| matches!(effect, Effect::Problem(_))).count()
    }

    fn refusal(&self) -> Option<ErrorKind> {
        match self.answers.last()? {
            Answer::PullRefused(_, error) | Answer::ClaimRefused(_, error) => Some(error.kind()),
            _ => None,
        }
    }
}

fn terms(number: u64) -> HoldTerms {
    HoldTerms {
        hold: HoldId { instance: ME, number },
        seal: SEAL,
        request: "r".into(),
        tokens: 1,
        contents: Contents { blocks: Arc::new(vec![vec![0]]), attachment: None },
        is_growing: false,
        family: None,
        lease: Duration::from_secs(30),
        generation: 0,
        fingerprint: None,
        lockstep: None,
    }
}

fn offer(number: u64) -> Input {
    Input::Offer(terms(number), None)
}

fn reader(rank: u32, readers: u32) -> Reader {
    let claim = ClaimId { instance: Incarnation(2), number: 0 };
    Reader { attempt: Attempt { claim, readers }, rank, pull: PullId(0) }
}

fn done(reader: Reader, confirm: Option<GrantId>) -> Ask {
    Ask::Done { reader, loaded: true, confirm }
}

fn pending_offer(number: u64) -> Input {
    Input::Offer(terms(number), Some(Arc::new(Kernel)))
}

fn ready(number: u64) -> Input {
    Input::Ready(terms(number).hold, Ok(0))
}

/// Answers the beat that was sent `link_age` seconds after the link opened, for ten seconds.
fn vouch(instance: Incarnation, link_age: u64, floor: u64) -> Order {
    let beat =
        Beat { link_age: Duration::from_secs(link_age), uptime: Duration::ZERO, generation: 0 };
    Order::Vouch { instance, beat, valid_for: Duration::from_secs(10), floor }
}

fn rank_with_a_hold(clock: Instant) -> Bench {
    let mut bench = Bench::new(Role::Rank { rank: 0, ranks: 2 }, clock);
    bench.give(Input::SchedulerLinked(SCHEDULER));
    bench.give(Input::Order(SCHEDULER, vouch(ME, 0, 0)));
    bench.give(Input::Order(SCHEDULER, Order::Offer(Offering { terms: terms(0), floor: 0 })));
    bench
}
