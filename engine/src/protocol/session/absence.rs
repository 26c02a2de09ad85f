//! Sparing later claims the wait for a producer that has already let one time out.

use std::time::{Duration, Instant};

use super::{Effect, Session, Timer};
use crate::error::{Error, ErrorKind};
use crate::ids::ClaimId;
use crate::message::Request;
use crate::protocol::Alarm;

/// What a claim on an absent producer waits, so that one which has just come back loses none.
const BRIEF_PATIENCE: Duration = Duration::from_millis(100);
/// Pauses between two probes in one `peer_timeout`. A failure that is quicker is no absence.
const PAUSES_PER_TIMEOUT: u32 = 10;

pub(super) struct Absence {
    cause: Error,
    last_claimed: Instant,
}

impl Session {
    fn probe_pause(&self) -> Duration {
        self.peer_timeout / PAUSES_PER_TIMEOUT
    }

    pub(super) fn note_absence(&mut self, now: Instant, cause: Error) {
        self.absence = Some(Absence { cause, last_claimed: now });
    }

    /// Fails everything, and hangs up. Returns the farewells that the producer may not have heard.
    pub(super) fn part(&mut self, now: Instant, error: Error) -> Vec<Request> {
        let kept_waiting = self.longest_wait(now) >= self.probe_pause();
        let last_claimed = self.absence.take().map(|it| it.last_claimed);
        self.fail_all(&error);
        let unheard = self.take_farewells();
        self.hang_up();
        if let Some(last_claimed) = last_claimed.or(kept_waiting.then_some(now))
            && error.kind() == ErrorKind::PeerLost
        {
            self.note_absence(last_claimed, error);
            let due = Some(now + self.probe_pause());
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Probe, due)));
        }
        unheard
    }

    pub(super) fn probe(&mut self, now: Instant) {
        match &self.absence {
            Some(absence) if now < absence.last_claimed + self.idle_timeout => self.dial(),
            _ => self.absence = None,
        }
    }

    pub(super) fn hurry_if_absent(&mut self, now: Instant, claim: ClaimId) {
        if let Some(absence) = &mut self.absence {
            absence.last_claimed = now;
            let due = Some(now + BRIEF_PATIENCE.min(self.peer_timeout));
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Hurry(claim), due)));
        }
    }

    pub(super) fn fail_if_absent(&mut self, claim: ClaimId) {
        if let Some(Absence { cause, .. }) = &self.absence {
            let message = format!("the producer is still not answering; before, {cause}");
            self.fail_claim(claim, Error::new(ErrorKind::PeerLost, message));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Input;
    use super::*;
    use crate::config::EngineConfig;
    use crate::protocol::deadlines::Deadlines;
    use crate::testing::fuzz::sample_claim;
    use crate::types::Event;

    /// A session whose every dial fails as `weather` says: with that error, after that long.
    struct Bench {
        session: Session,
        now: Instant,
        deadlines: Deadlines<Option<Timer>>,
        weather: (ErrorKind, Duration),
        dials: u32,
        has_failed: bool,
    }

    impl Bench {
        fn new(kind: ErrorKind, seconds: u64) -> Self {
            let (now, address) = (Instant::now(), sample_claim().ticket.address());
            let session = Session::new(now, &EngineConfig::default(), 0, address);
            let (deadlines, weather) = (Deadlines::default(), (kind, Duration::from_secs(seconds)));
            Self { session, now, deadlines, weather, dials: 0, has_failed: false }
        }

        fn give(&mut self, input: Input) {
            self.session.handle(self.now, input);
            for effect in self.session.effects.drain(..) {
                match effect {
                    Effect::Alarm(Alarm(timer, due)) => self.deadlines.set(Alarm(Some(timer), due)),
                    Effect::Dial(_) => {
                        self.dials += 1;
                        self.deadlines.set(Alarm(None, Some(self.now + self.weather.1)));
                    }
                    Effect::Event(Event::ClaimFailed { .. }) => self.has_failed = true,
                    _ => {}
                }
            }
        }

        /// Returns how long it took.
        fn run_until(&mut self, done: impl Fn(&Self) -> bool) -> Duration {
            let start = self.now;
            while !done(self) {
                self.now = self.deadlines.next().expect("something is still to happen");
                let lost = Input::Unreached(self.session.epoch, Error::new(self.weather.0, "no"));
                let timer = self.deadlines.pop_due(self.now).unwrap();
                self.give(timer.map_or(lost, Input::Timer));
            }
            self.now - start
        }

        fn wait_of_a_claim(&mut self) -> Duration {
            self.has_failed = false;
            self.give(Input::Claim(sample_claim(), None));
            self.run_until(|bench| bench.has_failed)
        }
    }

    #[test]
    fn only_the_first_claim_waits_and_probes_end_when_nobody_has_claimed_for_the_idle_timeout() {
        let mut bench = Bench::new(ErrorKind::PeerLost, 10);
        assert_eq!(bench.wait_of_a_claim(), Duration::from_secs(10));
        for _ in 0..300 {
            assert!(bench.wait_of_a_claim() <= BRIEF_PATIENCE);
        }
        assert_eq!(bench.dials, 4);
        let probing = bench.run_until(|bench| bench.session.is_down());
        assert_eq!(probing.as_secs() / 60, 60);
    }

    #[test]
    fn a_quick_failure_is_no_absence() {
        let mut bench = Bench::new(ErrorKind::PeerLost, 0);
        bench.wait_of_a_claim();
        assert!(bench.session.is_down());
    }

    #[test]
    fn probes_end_when_the_address_has_another_incarnation() {
        let mut bench = Bench::new(ErrorKind::PeerLost, 10);
        bench.wait_of_a_claim();
        bench.weather = (ErrorKind::StaleTicket, Duration::ZERO);
        assert_eq!(bench.run_until(|bench| bench.session.is_down()), Duration::from_secs(1));
    }
}
