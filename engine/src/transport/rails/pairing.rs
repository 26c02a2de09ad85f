//! Which pairs of ends to dial, so that as many ends as can be are in a rail. It has no I/O and no clock.

use std::time::{Duration, Instant};

/// How long a dial has its two ends to itself. A pair that leads nowhere often just stays silent.
const HEAD_START: Duration = Duration::from_millis(100);
/// A pair rests this long after a miss, and twice as long after each further one.
const SHORTEST_REST: Duration = Duration::from_millis(250);
/// A rail that has worked is expected back. Of the other pairs, most never connect.
const LONGEST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST_UNPROVEN: Duration = Duration::from_secs(16);
/// For one that connects and then carries nothing, as with a wrong MTU.
const LONGEST_REST_BARREN: Duration = Duration::from_secs(64);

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
    /// How often in a row it has died without delivering anything.
    barren_lives: u32,
}

/// Pairs are known by their index, and earlier ones are preferred.
pub(super) struct Pairing {
    all: Vec<Pair>,
    /// Whether a pair is wanted as long as one of its ends has no rail, and not only if both have none.
    shares_ends: bool,
}

impl Pairing {
    pub fn new(
        now: Instant,
        ends: impl IntoIterator<Item = [usize; 2]>,
        shares_ends: bool,
    ) -> Self {
        let state = State::Resting { until: now };
        let pair = |ends| Pair { ends, state, misses: 0, has_been_up: false, barren_lives: 0 };
        Self { all: ends.into_iter().map(pair).collect(), shares_ends }
    }

    pub fn state(&self, pair: usize) -> State {
        self.all[pair].state
    }

    pub fn has_been_up(&self, pair: usize) -> bool {
        self.all[pair].has_been_up
    }

    /// A pair to dial now. Its outcome must be reported.
    pub fn next_dial(&mut self, now: Instant) -> Option<usize> {
        let pair = self.pairs().find(|&pair| self.due(pair).is_some_and(|due| due <= now))?;
        self.all[pair].state = State::Dialling { since: now };
        Some(pair)
    }

    /// When there will be one, if nothing else happens.
    pub fn alarm(&self) -> Option<Instant> {
        self.pairs().filter_map(|pair| self.due(pair)).min()
    }

    /// Says whether the pair is now a rail. It is not if others have taken its ends meanwhile.
    pub fn connected(&mut self, now: Instant, pair: usize) -> bool {
        let is_free = self.is_wanted(pair, None);
        let pair = &mut self.all[pair];
        pair.state = if is_free { State::Up } else { State::Resting { until: now } };
        (pair.misses, pair.has_been_up) = (0, pair.has_been_up || is_free);
        is_free
    }

    /// Its dial has failed.
    pub fn missed(&mut self, now: Instant, pair: usize) {
        let pair = &mut self.all[pair];
        let longest = if pair.has_been_up { LONGEST_REST } else { LONGEST_REST_UNPROVEN };
        pair.state =
            State::Resting { until: now + doubled(SHORTEST_REST, pair.misses).min(longest) };
        pair.misses = pair.misses.saturating_add(1);
    }

    /// Its rail has died.
    pub fn lost(&mut self, now: Instant, pair: usize, has_delivered: bool) {
        let pair = &mut self.all[pair];
        pair.barren_lives = if has_delivered { 0 } else { pair.barren_lives.saturating_add(1) };
        let rest = doubled(SHORTEST_REST, pair.barren_lives.saturating_mul(2));
        (pair.state, pair.misses) =
            (State::Resting { until: now + rest.min(LONGEST_REST_BARREN) }, 1);
    }

    /// Whether no rail is up and every pair has missed, so that a read should not wait.
    pub fn is_exhausted(&self) -> bool {
        self.all.iter().all(|pair| pair.misses > 0)
    }

    /// Whether every pair that could still become a rail has missed.
    pub fn is_settled(&self) -> bool {
        let is_open = |&pair: &usize| self.state(pair) != State::Up && self.is_wanted(pair, None);
        self.pairs().filter(is_open).all(|pair| self.all[pair].misses > 0)
    }

    /// Whether a pair that has not missed could stand in for this rail.
    pub fn has_spare_for(&self, rail: usize) -> bool {
        let is_spare = |pair| {
            self.state(pair) != State::Up
                && self.all[pair].misses == 0
                && self.is_wanted(pair, Some(rail))
        };
        (0..2).flat_map(|side| self.rivals(rail, side)).any(is_spare)
    }

    fn pairs(&self) -> std::ops::Range<usize> {
        0..self.all.len()
    }

    /// The other pairs that have its end on one side.
    fn rivals(&self, pair: usize, side: usize) -> impl Iterator<Item = usize> {
        let end = self.all[pair].ends[side];
        self.pairs().filter(move |&other| other != pair && self.all[other].ends[side] == end)
    }

    fn is_wanted(&self, pair: usize, without: Option<usize>) -> bool {
        let is_rail = |rival| self.state(rival) == State::Up && Some(rival) != without;
        let free_ends = (0..2).filter(|&side| !self.rivals(pair, side).any(is_rail)).count();
        free_ends == 2 || free_ends == 1 && self.shares_ends
    }

    fn due(&self, pair: usize) -> Option<Instant> {
        let State::Resting { until } = self.state(pair) else { return None };
        let turn = |rival| match self.state(rival) {
            State::Dialling { since } => since + HEAD_START,
            State::Resting { .. } | State::Up => until,
        };
        let rivals = (0..2).flat_map(|side| self.rivals(pair, side));
        self.is_wanted(pair, None).then(|| rivals.map(turn).fold(until, Instant::max))
    }
}

fn doubled(time: Duration, times: u32) -> Duration {
    time.saturating_mul(2_u32.saturating_pow(times))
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
            Self::sharing(locals, remotes, false)
        }

        fn sharing(locals: usize, remotes: usize, shares_ends: bool) -> Self {
            let ends = (0..locals).flat_map(|local| (0..remotes).map(move |it| [local, it]));
            let (now, ends) = (Instant::now(), Vec::from_iter(ends));
            Self { now, pairing: Pairing::new(now, ends.clone(), shares_ends), ends }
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
                        (State::Dialling { .. }, false) => pairing.missed(*now, pair),
                        (State::Up, false) => pairing.lost(*now, pair, true),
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
    fn where_ends_are_shared_every_card_that_reaches_any_is_used_and_equal_sides_pair_off() {
        let up = |locals, remotes, joins: fn([usize; 2]) -> bool| {
            Fabric::sharing(locals, remotes, true).run(Duration::from_secs(1), joins)
        };
        assert_eq!(up(3, 1, |_| true), [[0, 0], [1, 0], [2, 0]]);
        assert_eq!(up(3, 3, |_| true), [[0, 0], [1, 1], [2, 2]]);
        assert_eq!(up(2, 2, |ends| ends != [1, 1]), [[0, 0], [0, 1], [1, 0]]);
    }

    #[test]
    fn a_rail_that_connects_and_never_delivers_rests_ever_longer() {
        let (now, mut pairing) = (Instant::now(), Pairing::new(Instant::now(), [[0, 0]], false));
        let rests = [false, false, false, false, false, true].map(|has_delivered| {
            pairing.connected(now, 0);
            pairing.lost(now, 0, has_delivered);
            (pairing.alarm().unwrap() - now).as_millis()
        });
        assert_eq!(rests, [1000, 4000, 16_000, 64_000, 64_000, 250]);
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
