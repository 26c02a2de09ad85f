//! Which rail gets the next part of a read, and how much. It has no I/O and no clock.
//!
//! A rail is given only what it delivers in a few milliseconds, and nothing that it would finish
//! after the rails together could have finished the read.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A rail has this much work waiting, so that it stays busy while the control thread is not running.
const HORIZON: Duration = Duration::from_millis(10);
/// The busy time over which a rate is averaged.
const MEMORY_SECONDS: f64 = 0.1;
/// A rail that seems too slow for any work is tried again after this.
const RETRY: Duration = Duration::from_secs(1);
/// The parts in a full window, so that it does not drain while one is replaced.
const PARTS_PER_WINDOW: f64 = 4.0;

/// What is left of a read.
#[derive(Clone, Copy)]
pub(super) struct Need {
    pub bytes: u64,
    /// The least that can be dealt out.
    pub unit_bytes: u64,
    /// Whether none of it is under way. It then waits for no window, so no read starves.
    pub is_waiting: bool,
}

struct Gauge {
    flying_bytes: u64,
    /// Since when it has had work and delivered nothing, or since when it has had none.
    quiet_since: Instant,
    /// What it has lately delivered, and the seconds that this took.
    bytes: f64,
    seconds: f64,
    /// The shortest time that a part has taken.
    round_trip: Option<Duration>,
}

impl Gauge {
    fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    /// It grows no faster than the rail proves itself, since a burst says little of a rate.
    fn window_bytes(&self, unit_bytes: f64) -> f64 {
        let horizon = HORIZON.max(2 * self.round_trip.unwrap_or_default());
        let sustained = self.rate().unwrap_or(0.0) * horizon.as_secs_f64();
        sustained.min(self.bytes + unit_bytes).max(2.0 * unit_bytes)
    }
}

/// The rails that are up.
#[derive(Default)]
pub(super) struct Dealer(BTreeMap<usize, Gauge>);

impl Dealer {
    pub fn join(&mut self, now: Instant, rail: usize) {
        let (bytes, seconds) = (0.0, 0.0);
        let gauge = Gauge { flying_bytes: 0, quiet_since: now, bytes, seconds, round_trip: None };
        self.0.insert(rail, gauge);
    }

    pub fn leave(&mut self, rail: usize) {
        self.0.remove(&rail);
    }

    /// Bytes a second, once the rail has delivered some.
    pub fn rate(&self, rail: usize) -> Option<f64> {
        self.0.get(&rail)?.rate()
    }

    /// A rail and the most to give it, which is at least a unit. With `None`, the read waits for
    /// one of its parts, or for a rail.
    pub fn choose(&self, now: Instant, need: Need) -> Option<(usize, u64)> {
        let (left, unit) = (need.bytes as f64, need.unit_bytes.min(need.bytes) as f64);
        // One that has yet to deliver is taken to be as good as the best.
        let best_rate = self.0.values().filter_map(Gauge::rate).reduce(f64::max).unwrap_or(1.0);
        let rate = |gauge: &Gauge| gauge.rate().unwrap_or(best_rate);
        let finish = |gauge: &Gauge| (gauge.flying_bytes as f64 + unit) / rate(gauge);

        let flying: u64 = self.0.values().map(|gauge| gauge.flying_bytes).sum();
        let together = (left + flying as f64) / self.0.values().map(rate).sum::<f64>();
        let soonest = self.0.values().map(finish).reduce(f64::min)?;
        let deadline = together.max(soonest);
        let is_long = left > 2.0 * unit * self.0.len() as f64;
        let can_take = |(_, gauge): &(&usize, &Gauge)| {
            let has_room = gauge.flying_bytes as f64 + unit <= gauge.window_bytes(unit);
            let is_overlooked = gauge.flying_bytes == 0 && now - gauge.quiet_since >= RETRY;
            finish(gauge) <= deadline && (has_room || need.is_waiting) || is_overlooked && is_long
        };
        let (rail, gauge) = self.0.iter().filter(can_take).min_by(|(_, a), (_, b)| {
            finish(a).total_cmp(&finish(b)).then(a.quiet_since.cmp(&b.quiet_since))
        })?;
        let in_time = deadline * rate(gauge) - gauge.flying_bytes as f64;
        let bytes = in_time.min(gauge.window_bytes(unit) / PARTS_PER_WINDOW).clamp(unit, left);
        Some((*rail, bytes as u64))
    }

    pub fn sent(&mut self, now: Instant, rail: usize, bytes: u64) {
        let Some(gauge) = self.0.get_mut(&rail) else { return };
        if gauge.flying_bytes == 0 {
            gauge.quiet_since = now;
        }
        gauge.flying_bytes += bytes;
    }

    pub fn delivered(&mut self, now: Instant, rail: usize, bytes: u64, sent_at: Instant) {
        let Some(gauge) = self.0.get_mut(&rail) else { return };
        let seconds = (now - std::mem::replace(&mut gauge.quiet_since, now)).as_secs_f64();
        let (all_bytes, all_seconds) = (gauge.bytes + bytes as f64, gauge.seconds + seconds);
        let kept = (MEMORY_SECONDS / all_seconds).min(1.0);
        (gauge.bytes, gauge.seconds) = (all_bytes * kept, all_seconds * kept);
        gauge.round_trip = gauge.round_trip.into_iter().chain([now - sent_at]).min();
        gauge.flying_bytes -= bytes;
    }

    /// Nobody waits for these bytes any more.
    pub fn abandoned(&mut self, rail: usize, bytes: u64) {
        self.0.entry(rail).and_modify(|gauge| gauge.flying_bytes -= bytes);
    }

    /// The rails that have work, and have delivered nothing for `patience`.
    pub fn silent(&self, now: Instant, patience: Duration) -> impl Iterator<Item = usize> {
        let is_silent = move |(_, gauge): &(&usize, &Gauge)| {
            gauge.flying_bytes > 0 && now - gauge.quiet_since >= patience
        };
        self.0.iter().filter(is_silent).map(|(rail, _)| *rail)
    }

    pub fn rails(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const UNIT: u64 = 128 << 10;
    const CHAT: u64 = 448 * UNIT;
    /// Two gigabits a second.
    const RATE: f64 = 250e6;

    /// Links that carry their parts one after another, in simulated time.
    struct Links {
        now: Instant,
        dealer: Dealer,
        rates: Vec<f64>,
        delay: Duration,
    }

    impl Links {
        fn new(rates: &[f64], delay: Duration) -> Self {
            let (now, mut dealer) = (Instant::now(), Dealer::default());
            (0..rates.len()).for_each(|rail| dealer.join(now, rail));
            Self { now, dealer, rates: rates.into(), delay }
        }

        /// The share of the links' summed rate that one read reaches, apart from one round trip.
        fn read(&mut self, bytes: u64) -> f64 {
            let (start, mut left) = (self.now, bytes);
            let mut free_at = vec![start; self.rates.len()];
            let mut flying = VecDeque::<(Instant, usize, u64, Instant)>::new();
            loop {
                let need = Need { bytes: left, unit_bytes: UNIT, is_waiting: flying.is_empty() };
                if let Some((rail, most)) = self.dealer.choose(self.now, need).filter(|_| left > 0)
                {
                    let part = (most / UNIT * UNIT).clamp(UNIT, left);
                    self.dealer.sent(self.now, rail, part);
                    let sending = Duration::from_secs_f64(part as f64 / self.rates[rail]);
                    free_at[rail] = free_at[rail].max(self.now) + sending;
                    flying.push_back((free_at[rail] + self.delay, rail, part, self.now));
                    flying.make_contiguous().sort();
                    left -= part;
                } else if let Some((at, rail, part, sent_at)) = flying.pop_front() {
                    self.now = at;
                    self.dealer.delivered(at, rail, part, sent_at);
                } else {
                    assert_eq!(left, 0, "the read waits for nothing");
                    let seconds = (self.now - start - self.delay).as_secs_f64();
                    return bytes as f64 / seconds / self.rates.iter().sum::<f64>();
                }
            }
        }
    }

    #[test]
    fn any_mix_of_rates_is_used_nearly_to_its_sum() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let rate = |_| RATE * rng.choice([0.001, 0.1, 0.5, 1.0, 1.0, 4.0]).unwrap();
            let rates = Vec::from_iter((0..3).map(rate).chain([RATE]));
            let mut links = Links::new(&rates, Duration::from_micros(rng.u64(20..300)));
            links.read(CHAT);
            let share = links.read(CHAT).max(links.read(CHAT));
            assert!(share > 0.93, "{rates:?}: {share}");
        }
    }

    #[test]
    fn even_the_first_read_is_not_held_up_by_a_tenfold_slower_rail() {
        let mut links = Links::new(&[RATE / 10.0, RATE, RATE, RATE], Duration::from_micros(50));
        assert!(links.read(CHAT) > 0.95);
    }

    #[test]
    fn windows_grow_to_cover_a_long_round_trip() {
        let mut links = Links::new(&[RATE; 4], Duration::from_millis(30));
        links.read(16 * CHAT);
        assert!(links.read(16 * CHAT) > 0.93);
    }

    #[test]
    fn a_rail_that_slows_down_loses_its_work_and_gets_it_back_when_it_recovers() {
        for slow in [RATE / 10.0, RATE / 1000.0] {
            let mut links = Links::new(&[RATE; 4], Duration::from_micros(50));
            for rate in [RATE, slow, RATE] {
                links.rates[2] = rate;
                (0..80).for_each(|_| _ = links.read(CHAT));
                let share = links.read(CHAT).max(links.read(CHAT));
                assert!(share > 0.93, "{slow}, then {rate}: {share}");
            }
        }
    }

    #[test]
    fn a_short_read_goes_at_once_to_the_rail_that_will_finish_it_first() {
        let mut links = Links::new(&[RATE / 10.0, RATE], Duration::from_micros(50));
        links.read(CHAT);
        links.dealer.sent(links.now, 1, 5 * UNIT);
        let short = Need { bytes: 100, unit_bytes: UNIT, is_waiting: true };
        assert_eq!(links.dealer.choose(links.now, short), Some((0, 100)));
        let longer = Need { bytes: UNIT, ..short };
        assert_eq!(links.dealer.choose(links.now, longer), Some((1, UNIT)));
        links.dealer.sent(links.now, 0, CHAT);
        links.dealer.sent(links.now, 1, CHAT);
        assert_eq!(links.dealer.choose(links.now, Need { is_waiting: false, ..longer }), None);
        assert_eq!(links.dealer.choose(links.now, longer), Some((1, UNIT)));
    }
}
