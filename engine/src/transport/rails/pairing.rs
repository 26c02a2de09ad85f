//! Which pairs of ends to dial, so that each end is in at most one rail. It has no I/O and no clock.

use std::time::{Duration, Instant};

/// How long a dial has its two ends to itself. A pair that leads nowhere often just stays silent.
const HEAD_START: Duration = Duration::from_millis(100);
/// A pair rests this long after a miss, and twice as long after each further one.
const SHORTEST_REST: Duration = Duration::from_millis(250);
/// A rail that has worked is expected back. Of the other pairs, most never connect.
const LONGEST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST_UNPROVEN: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Resting { until: Instant },
    Dialling { since: Instant },
    Up,
}

struct Pair {
    /// This node's end and the peer's, by number.
    ends: [usize; 2],
    state: State,
    /// Since it was last up.
    misses: u32,
    has_been_up: bool,
}

/// Pairs are known by their index, and earlier ones are preferred.
pub(super) struct Pairing(Vec<Pair>);

impl Pairing {
    pub fn new(now: Instant, ends: impl IntoIterator<Item = [usize; 2]>) -> Self {
        let state = State::Resting { until: now };
        Self(Vec::from_iter(ends.into_iter().map(|ends| Pair {
            ends,
            state,
            misses: 0,
            has_been_up: false,
        })))
    }

    pub fn state(&self, pair: usize) -> State {
        self.0[pair].state
    }

    pub fn has_been_up(&self, pair: usize) -> bool {
        self.0[pair].has_been_up
    }

    /// A pair to dial now. Its outcome must be reported.
    pub fn next_dial(&mut self, now: Instant) -> Option<usize> {
        let pair = self.pairs().find(|&pair| self.due(pair).is_some_and(|due| due <= now))?;
        self.0[pair].state = State::Dialling { since: now };
        Some(pair)
    }

    /// When there will be one, if nothing else happens.
    pub fn alarm(&self) -> Option<Instant> {
        self.pairs().filter_map(|pair| self.due(pair)).min()
    }

    /// Says whether the pair is now a rail. It is not if another has taken one of its ends.
    pub fn connected(&mut self, now: Instant, pair: usize) -> bool {
        let is_free = self.is_free(pair);
        let pair = &mut self.0[pair];
        pair.state = if is_free { State::Up } else { State::Resting { until: now } };
        (pair.misses, pair.has_been_up) = (0, pair.has_been_up || is_free);
        is_free
    }

    /// Its dial has failed, or its rail has died.
    pub fn missed(&mut self, now: Instant, pair: usize) {
        let pair = &mut self.0[pair];
        let longest = if pair.has_been_up { LONGEST_REST } else { LONGEST_REST_UNPROVEN };
        let rest = SHORTEST_REST.saturating_mul(2_u32.saturating_pow(pair.misses)).min(longest);
        (pair.state, pair.misses) =
            (State::Resting { until: now + rest }, pair.misses.saturating_add(1));
    }

    /// Whether no rail is up and every pair has missed, so that a read should not wait.
    pub fn is_exhausted(&self) -> bool {
        self.0.iter().all(|pair| pair.misses > 0)
    }

    /// Whether every pair that could still become a rail has missed.
    pub fn is_settled(&self) -> bool {
        let is_open = |&pair: &usize| self.state(pair) != State::Up && self.is_free(pair);
        self.pairs().filter(is_open).all(|pair| self.0[pair].misses > 0)
    }

    /// Whether a pair that has not missed could stand in for this rail.
    pub fn has_spare_for(&self, rail: usize) -> bool {
        let only_waits_for_it =
            |pair| self.rivals(pair).all(|rival| rival == rail || self.state(rival) != State::Up);
        self.rivals(rail).any(|pair| self.0[pair].misses == 0 && only_waits_for_it(pair))
    }

    fn pairs(&self) -> std::ops::Range<usize> {
        0..self.0.len()
    }

    /// The other pairs that have one of its ends.
    fn rivals(&self, pair: usize) -> impl Iterator<Item = usize> {
        let [local, remote] = self.0[pair].ends;
        let shares = move |&other: &usize| {
            other != pair && (self.0[other].ends[0] == local || self.0[other].ends[1] == remote)
        };
        self.pairs().filter(shares)
    }

    fn is_free(&self, pair: usize) -> bool {
        self.rivals(pair).all(|rival| self.state(rival) != State::Up)
    }

    fn due(&self, pair: usize) -> Option<Instant> {
        let State::Resting { until } = self.state(pair) else { return None };
        self.rivals(pair).try_fold(until, |due, rival| match self.state(rival) {
            State::Up => None,
            State::Dialling { since } => Some(due.max(since + HEAD_START)),
            State::Resting { .. } => Some(due),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(10);
    const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

    /// A pair that is not joined stays silent, and one that is answers in a tick.
    struct Fabric {
        now: Instant,
        ends: Vec<[usize; 2]>,
        pairing: Pairing,
    }

    impl Fabric {
        fn new(locals: usize, remotes: usize) -> Self {
            let ends = (0..locals).flat_map(|local| (0..remotes).map(move |it| [local, it]));
            let (now, ends) = (Instant::now(), Vec::from_iter(ends));
            Self { now, pairing: Pairing::new(now, ends.clone()), ends }
        }

        fn run(&mut self, time: Duration, joins: impl Fn([usize; 2]) -> bool) -> Vec<[usize; 2]> {
            let (Self { now, ends, pairing }, end) = (&mut *self, time.div_duration_f64(TICK));
            for _ in 0..end as u32 {
                let is_due = pairing.alarm().is_some_and(|alarm| alarm <= *now);
                assert_eq!(std::iter::from_fn(|| pairing.next_dial(*now)).count() > 0, is_due);
                *now += TICK;
                for pair in pairing.pairs() {
                    match (pairing.state(pair), joins(ends[pair])) {
                        (State::Dialling { .. }, true) => _ = pairing.connected(*now, pair),
                        (State::Dialling { since }, false) if *now < since + DIAL_TIMEOUT => {}
                        (State::Dialling { .. } | State::Up, false) => pairing.missed(*now, pair),
                        _ => {}
                    }
                }
            }
            pairing
                .pairs()
                .filter(|&it| pairing.state(it) == State::Up)
                .map(|it| ends[it])
                .collect()
        }
    }

    #[test]
    fn rails_that_do_not_join_each_other_are_found_in_any_order_within_a_second() {
        for seed in 0..20 {
            let mut peers = Vec::from_iter(0..8);
            fastrand::Rng::with_seed(seed).shuffle(&mut peers);
            let mut fabric = Fabric::new(8, 8);
            let up = fabric.run(Duration::from_secs(1), |[local, remote]| peers[local] == remote);
            assert_eq!(up, Vec::from_iter((0..8).map(|local| [local, peers[local]])), "{seed}");
            assert_eq!((fabric.pairing.alarm(), fabric.pairing.is_settled()), (None, true));
        }
    }

    #[test]
    fn where_all_pairs_join_the_best_are_taken_and_no_other_is_dialled() {
        let mut fabric = Fabric::new(3, 2);
        assert_eq!(fabric.run(TICK, |_| true), [[0, 0], [1, 1]]);
        assert_eq!(fabric.pairing.alarm(), None);
    }

    #[test]
    fn a_spare_end_stands_in_for_a_dead_one() {
        let mut fabric = Fabric::new(2, 1);
        assert_eq!(fabric.run(TICK, |_| true), [[0, 0]]);
        assert!(fabric.pairing.has_spare_for(0));
        assert_eq!(fabric.run(2 * TICK, |[local, _]| local == 1), [[1, 0]]);
        assert!(!fabric.pairing.has_spare_for(1) && !fabric.pairing.is_exhausted());
        assert!(fabric.run(TICK, |_| false).is_empty() && fabric.pairing.is_exhausted());
    }

    #[test]
    fn a_rail_rejoins_soon_however_long_it_was_away() {
        let mut fabric = Fabric::new(2, 2);
        fabric.run(TICK, |_| true);
        assert_eq!(fabric.run(Duration::from_secs(200), |ends| ends == [0, 0]), [[0, 0]]);
        assert_eq!(fabric.run(LONGEST_REST + 2 * TICK, |_| true), [[0, 0], [1, 1]]);
    }
}
