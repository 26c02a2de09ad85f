//! The ledger alone, one input at a time.

use super::*;
use crate::error::ErrorKind;
use crate::ids::{ClaimId, PullId};
use crate::message::{Ask, Attempt, Beat};
use crate::testing::simulator::{Kernel, layout};

const ME: Incarnation = Incarnation(1);
const SEAL: [u8; 32] = [9; 32];
const PEER: LinkId = LinkId(1);

struct Bench {
    ledger: Ledger,
    start: Instant,
    now: Instant,
    deadlines: crate::protocol::deadlines::Deadlines<Timer>,
    ended: Vec<(u64, ReleaseCause)>,
    answers: Vec<Answer>,
    /// To the scheduler, but for beats.
    reports: Vec<Report>,
    /// Grants that do not drain when they are closed.
    copying: Vec<GrantId>,
}

impl Bench {
    fn new(role: Role, start: Instant) -> Self {
        let ledger =
            Ledger::new(start, &EngineConfig::default(), role, ME, ([127, 0, 0, 1], 1).into());
        let (deadlines, ended, answers, reports, copying) = Default::default();
        let mut bench =
            Self { ledger, start, now: start, deadlines, ended, answers, reports, copying };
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
                Effect::Report(_, Report::Beat { .. }) => {}
                Effect::Report(_, report) => self.reports.push(report),
                Effect::CloseGrant(grant) if !self.copying.contains(&grant) => {
                    self.ledger.handle(self.now, Input::Drained(grant));
                }
                _ => {}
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
        blocks: Arc::new(vec![vec![0]]),
        family: None,
        lease: Duration::from_secs(30),
        generation: 0,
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

#[test]
fn an_offer_and_two_notifications_free_once_after_the_last_in_any_order() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut bench = Bench::solo();
        for step in order {
            assert_eq!(bench.ended, []);
            match step {
                2 => bench.give(offer(0)),
                rank => bench.ask(PEER, 0, done(reader(rank, 2), None)),
            }
        }
        assert_eq!(bench.ended, [(0, ReleaseCause::Read)]);
        assert!(bench.ledger.is_empty() && bench.deadlines.next().is_none());
    }
}

#[test]
fn readers_are_counted_by_identity() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    (0..4).for_each(|_| bench.ask(PEER, 0, done(reader(0, 4), None)));
    assert_eq!(bench.ended, []);
    (1..4).for_each(|rank| bench.ask(PEER, 0, done(reader(rank, 4), None)));
    assert_eq!(bench.ended, [(0, ReleaseCause::Read)]);
}

#[test]
fn a_flood_of_unknown_ids_is_bounded_and_evicts_nothing() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    bench.ask(PEER, 1, Ask::Release(None));
    (100..10_100).for_each(|number| bench.ask(LinkId(2), number, Ask::Release(None)));
    bench.ask(PEER, 2, Ask::Release(None));
    assert_eq!(bench.ledger.early_count(), 2 + Limits::default().early_messages);

    bench.give(offer(1));
    bench.give(offer(2));
    assert_eq!(bench.ended, [(1, ReleaseCause::GivenUp), (2, ReleaseCause::GivenUp)]);
    assert_eq!(bench.ledger.hold_count(), 1);
    bench.run_until(31);
    assert!(bench.ledger.is_empty());
}

#[test]
fn an_early_read_is_granted_when_the_offer_comes_although_a_release_came_first() {
    let mut bench = Bench::solo();
    bench.ask(LinkId(2), 0, Ask::Release(None));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    assert_eq!(bench.answers, []);
    bench.give(offer(0));
    assert!(matches!(bench.answers[..], [Answer::Granted { .. }]));
    assert_eq!(bench.ended, []);
}

#[test]
fn a_hold_that_has_ended_is_refused_at_once_and_one_that_never_comes_in_the_end() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    bench.ask(PEER, 0, Ask::Release(None));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    assert_eq!(bench.refusal(), Some(ErrorKind::SpentTicket));
    bench.ask(PEER, 1, Ask::Read(reader(0, 1)));
    bench.run_until(30);
    assert_eq!(bench.refusal(), Some(ErrorKind::ForeignTicket));
}

#[test]
fn a_verdict_is_repeated_but_an_unknown_grant_gets_no() {
    let mut bench = Bench::solo();
    (0..2).for_each(|number| bench.give(offer(number)));
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    for _ in 0..2 {
        bench.ask(PEER, 0, done(reader(0, 1), Some(GrantId(0))));
        assert_eq!(bench.answers.last(), Some(&Answer::Lasted(PullId(0))));
    }
    bench.ask(PEER, 1, done(reader(0, 1), Some(GrantId(7))));
    assert!(bench.refusal().is_some());
}

#[test]
fn renewal_has_a_maximum() {
    let mut bench = Bench::solo();
    bench.give(offer(0));
    for second in (10..600).step_by(10) {
        bench.run_until(second);
        bench.ask(PEER, 0, Ask::Claim(reader(0, 1).attempt));
    }
    assert_eq!(bench.ended, []);
    bench.run_until(600);
    assert_eq!(bench.ended, [(0, ReleaseCause::Expired)]);
    assert_eq!(bench.refusal(), Some(ErrorKind::Expired));
}

#[test]
fn siblings_outlive_their_lease_while_one_of_them_is_claimed() {
    let mut bench = Bench::solo();
    let family = Some(Digest([1; 32]));
    (0..2).for_each(|number| bench.give(Input::Offer(HoldTerms { family, ..terms(number) }, None)));
    for second in (10..100).step_by(10) {
        bench.run_until(second);
        bench.ask(PEER, 1, Ask::Claim(reader(0, 1).attempt));
    }
    bench.ask(PEER, 1, done(reader(0, 1), None));
    assert_eq!(bench.ended, [(0, ReleaseCause::Sibling), (1, ReleaseCause::Read)]);
}

fn rank_with_a_hold(clock: Instant) -> Bench {
    let mut bench = Bench::new(Role::Rank { rank: 0, ranks: 2 }, clock);
    let beat = Beat { link_age: Duration::ZERO, uptime: Duration::ZERO, generation: 0 };
    let vouch = Order::Vouch { instance: ME, beat, valid_for: Duration::from_secs(10), floor: 0 };
    bench.give(Input::SchedulerLinked(LinkId(0)));
    bench.give(Input::Order(LinkId(0), vouch));
    bench.give(Input::Order(LinkId(0), Order::Offer { terms: terms(0), floor: 0 }));
    bench
}

#[test]
fn ranks_whose_clocks_are_an_hour_apart_hold_equally_long() {
    for offset in [0, 3600, 7200] {
        let mut bench = rank_with_a_hold(Instant::now() + Duration::from_secs(offset));
        bench.run_until(29);
        assert_eq!(bench.ended, []);
        bench.run_until(30);
        assert_eq!(bench.ended, [(0, ReleaseCause::Expired)]);
    }
}

#[test]
fn a_rank_confirms_nothing_once_its_scheduler_has_been_silent_too_long() {
    let mut bench = rank_with_a_hold(Instant::now());
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    bench.run_until(10);
    bench.ask(PEER, 0, done(reader(0, 1), Some(GrantId(0))));
    assert_eq!(bench.refusal(), Some(ErrorKind::PeerLost));
}

fn pending_offer(number: u64) -> Input {
    Input::Offer(terms(number), Some(Arc::new(Kernel)))
}

fn ready(number: u64) -> Input {
    Input::Ready(terms(number).hold, Ok(()))
}

#[test]
fn a_lease_starts_when_a_step_of_a_minute_has_ended() {
    let mut rank = rank_with_a_hold(Instant::now());
    rank.ask(PEER, 0, Ask::Release(None));
    rank.ended.clear();
    rank.give(Input::WaitFor(Vec::new(), Arc::new(Kernel)));
    rank.give(Input::Order(LinkId(0), Order::Offer { terms: terms(1), floor: 0 }));
    let mut solo = Bench::solo();
    solo.give(pending_offer(1));
    for mut bench in [solo, rank] {
        bench.run_until(60);
        bench.give(ready(1));
        bench.run_until(89);
        bench.give(ready(1));
        assert_eq!(bench.ended, []);
        bench.run_until(90);
        assert_eq!(bench.ended, [(1, ReleaseCause::Expired)]);
    }
}

#[test]
fn a_hold_that_never_becomes_ready_ends_at_max_lease() {
    let mut bench = Bench::solo();
    bench.give(pending_offer(0));
    bench.run_until(599);
    bench.ask(PEER, 0, Ask::Claim(reader(0, 1).attempt));
    assert_eq!(bench.ended, []);
    bench.run_until(600);
    assert_eq!(bench.ended, [(0, ReleaseCause::Expired)]);
}

#[test]
fn only_a_repeated_read_of_a_hold_that_is_not_ready_is_answered_with_kept() {
    let (mut bench, reader) = (Bench::solo(), reader(0, 1));
    bench.give(pending_offer(0));
    bench.ask(PEER, 0, Ask::Read(reader));
    assert_eq!(bench.answers, []);
    bench.ask(PEER, 0, Ask::Read(reader));
    bench.give(ready(0));
    bench.ask(PEER, 0, Ask::Read(reader));
    assert!(matches!(bench.answers[..], [Answer::Kept(_), Answer::Granted { .. }]));
}

#[test]
fn a_hold_ends_once_after_the_last_copy_under_any_of_its_grants() {
    let mut bench = Bench::solo();
    bench.copying = vec![GrantId(0), GrantId(1)];
    bench.give(offer(0));
    (0..2).for_each(|rank| bench.ask(PEER, 0, Ask::Read(reader(rank, 2))));
    // The first grant closes while the hold lives on.
    bench.ask(PEER, 0, done(reader(0, 2), None));
    bench.give(Input::Withdraw(terms(0).hold, ReleaseCause::Withdrawn));
    assert_eq!(bench.refusal(), Some(ErrorKind::Withdrawn));

    for grant in [1, 1, 0] {
        assert_eq!(bench.ended, []);
        assert_eq!((bench.ledger.hold_count(), bench.ledger.oldest_holds(bench.now).len()), (1, 1));
        bench.give(Input::Drained(GrantId(grant)));
    }
    bench.give(Input::Drained(GrantId(0)));
    assert_eq!(bench.ended, [(0, ReleaseCause::Withdrawn)]);
    assert!(bench.ledger.is_empty() && bench.deadlines.next().is_none());
}

#[test]
fn a_rank_reports_no_end_and_does_not_leave_while_a_copy_runs_even_if_the_offer_is_repeated() {
    let mut bench = rank_with_a_hold(Instant::now());
    bench.copying = vec![GrantId(0)];
    bench.ask(PEER, 0, Ask::Read(reader(0, 1)));
    bench.give(Input::Stop);
    bench.give(Input::Order(LinkId(0), Order::Offer { terms: terms(0), floor: 0 }));
    assert_eq!(bench.reports, []);
    bench.give(Input::Drained(GrantId(0)));
    let ended = Report::Ended(terms(0).hold, ReleaseCause::Shutdown);
    assert_eq!(bench.reports, [ended, Report::Leave]);
}
