//! Which rail gets the next part of a read, and how much. It has no I/O and no clock.
//!
//! A rail is given only what it delivers in a few milliseconds, and nothing that it would finish
//! after the rails together could have finished the read. Where that estimate was wrong, the end of
//! the read does not wait: an overdue part is recalled, and given to a rail that is idle.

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
    /// The rail that these bytes were recalled from.
    pub shuns: Option<usize>,
}

struct Gauge {
    flying_bytes: u64,
    /// Since when it has had work and delivered nothing, or since when it has had none.
    quiet_since: Instant,
    /// Since when it has failed to deliver, however many parts were recalled meanwhile.
    owes_since: Option<Instant>,
    /// How often since then all its work has been recalled.
    defaults: u32,
    delivered_at: Option<Instant>,
    /// What it has lately delivered, and the seconds that this took.
    bytes: f64,
    seconds: f64,
    /// The shortest time that a part, or its dial, has taken.
    round_trip: Duration,
}

impl Gauge {
    fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    /// It grows no faster than the rail proves itself, since a burst says little of a rate.
    fn window_bytes(&self, unit_bytes: f64) -> f64 {
        let sustained = self.rate().unwrap_or(0.0) * self.horizon().as_secs_f64();
        sustained.min(self.bytes + unit_bytes).max(2.0 * unit_bytes)
    }

    fn horizon(&self) -> Duration {
        HORIZON.max(2 * self.round_trip)
    }

    /// Takes `bytes` off the rail, and counts them as what it did in the time since the last ones.
    fn measure(&mut self, now: Instant, bytes: u64) {
        let seconds = (now - std::mem::replace(&mut self.quiet_since, now)).as_secs_f64();
        let (all_bytes, all_seconds) = (self.bytes + bytes as f64, self.seconds + seconds);
        let kept = (MEMORY_SECONDS / all_seconds).min(1.0);
        (self.bytes, self.seconds) = (all_bytes * kept, all_seconds * kept);
        self.flying_bytes -= bytes;
    }
}

/// The rails that are up.
#[derive(Default)]
pub(super) struct Dealer(BTreeMap<usize, Gauge>);

impl Dealer {
    pub fn join(&mut self, now: Instant, rail: usize, round_trip: Duration) {
        let (flying_bytes, owes_since, defaults, delivered_at, bytes, seconds) = Default::default();
        let quiet_since = now;
        let gauge = Gauge {
            flying_bytes,
            quiet_since,
            owes_since,
            defaults,
            delivered_at,
            bytes,
            seconds,
            round_trip,
        };
        self.0.insert(rail, gauge);
    }

    /// Says whether it has ever delivered.
    pub fn leave(&mut self, rail: usize) -> bool {
        self.0.remove(&rail).is_some_and(|gauge| gauge.delivered_at.is_some())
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
        let open =
            self.0.iter().filter(|(rail, _)| need.shuns != Some(**rail) || self.rails() == 1);
        let soonest = open.clone().map(|(_, gauge)| finish(gauge)).reduce(f64::min)?;
        let deadline = together.max(soonest);
        let is_long = left > 2.0 * unit * self.0.len() as f64;
        let is_overlooked = |(_, gauge): &(&usize, &Gauge)| {
            is_long && gauge.flying_bytes == 0 && now - gauge.quiet_since >= RETRY
        };
        let can_take = |(_, gauge): &(&usize, &Gauge)| {
            let has_room = gauge.flying_bytes as f64 + unit <= gauge.window_bytes(unit);
            finish(gauge) <= deadline && (has_room || need.is_waiting)
        };
        let best = open.clone().filter(can_take).min_by(|(_, a), (_, b)| {
            finish(a).total_cmp(&finish(b)).then(a.quiet_since.cmp(&b.quiet_since))
        });
        let (rail, gauge) = open.clone().find(is_overlooked).or(best)?;
        let in_time = deadline * rate(gauge) - gauge.flying_bytes as f64;
        let bytes = in_time.min(gauge.window_bytes(unit) / PARTS_PER_WINDOW).clamp(unit, left);
        Some((*rail, bytes as u64))
    }

    pub fn sent(&mut self, now: Instant, rail: usize, bytes: u64) {
        let Some(gauge) = self.0.get_mut(&rail) else { return };
        if gauge.flying_bytes == 0 {
            gauge.quiet_since = now;
        }
        gauge.owes_since.get_or_insert(now);
        gauge.flying_bytes += bytes;
    }

    pub fn delivered(&mut self, now: Instant, rail: usize, bytes: u64, sent_at: Instant) {
        let Some(gauge) = self.0.get_mut(&rail) else { return };
        gauge.measure(now, bytes);
        (gauge.round_trip, gauge.defaults) = (gauge.round_trip.min(now - sent_at), 0);
        (gauge.delivered_at, gauge.owes_since) =
            (Some(now), (gauge.flying_bytes > 0).then_some(now));
    }

    /// Nobody waits for these bytes any more.
    pub fn abandoned(&mut self, rail: usize, bytes: u64) {
        let Some(gauge) = self.0.get_mut(&rail) else { return };
        gauge.flying_bytes -= bytes;
        gauge.owes_since = gauge.owes_since.filter(|_| gauge.flying_bytes > 0);
    }

    /// Takes a part back if it is overdue, and an idle rail would have delivered it twice by now. The
    /// wait doubles with each recall, since it may be the producer that is slow.
    pub fn recall(
        &mut self,
        now: Instant,
        rail: usize,
        bytes: u64,
        sent_at: Instant,
        recalls: u32,
    ) -> bool {
        let waited = (now - sent_at).as_secs_f64() / 2_f64.powi(recalls as i32);
        let is_faster = |(other, gauge): (&usize, &Gauge)| {
            let sending = gauge.rate().map_or(0.0, |rate| bytes as f64 / rate);
            *other != rail
                && gauge.flying_bytes == 0
                && waited > 2.0 * (gauge.horizon().as_secs_f64() + sending)
        };
        let has_stand_in = self.0.iter().any(is_faster);
        let is_overdue = |gauge: &&mut Gauge| has_stand_in && now - sent_at > 2 * gauge.horizon();
        let Some(gauge) = self.0.get_mut(&rail).filter(is_overdue) else { return false };
        gauge.measure(now, bytes);
        gauge.defaults += u32::from(gauge.flying_bytes == 0);
        true
    }

    /// Whether the rail has delivered nothing for `patience`, of work that it has had all that time,
    /// or that it has been given and relieved of again and again.
    pub fn is_silent(&self, now: Instant, rail: usize, patience: Duration) -> bool {
        self.0.get(&rail).is_some_and(|gauge| {
            let enough = if gauge.defaults >= 2 { gauge.horizon() } else { patience };
            gauge.owes_since.is_some_and(|since| now - since >= patience)
                && now - gauge.quiet_since >= enough
        })
    }

    /// Whether any rail has delivered within this time.
    pub fn is_delivering(&self, now: Instant, within: Duration) -> bool {
        self.0.values().filter_map(|gauge| gauge.delivered_at).any(|at| now - at < within)
    }

    /// Forgives every rail the silence before `since`.
    pub fn excuse(&mut self, since: Instant) {
        self.0
            .values_mut()
            .filter_map(|it| it.owes_since.as_mut())
            .for_each(|it| *it = since.max(*it));
    }

    pub fn rails(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: u64 = 128 << 10;
    const CHAT: u64 = 448 * UNIT;
    /// Two gigabits a second.
    const RATE: f64 = 250e6;
    const TICK: Duration = Duration::from_millis(1);

    /// Links that carry their parts one after another, in simulated time.
    struct Links {
        now: Instant,
        dealer: Dealer,
        rates: Vec<f64>,
        free_at: Vec<Instant>,
        delay: Duration,
    }

    impl Links {
        fn new(rates: &[f64], delay: Duration) -> Self {
            let (now, mut dealer) = (Instant::now(), Dealer::default());
            (0..rates.len()).for_each(|rail| dealer.join(now, rail, 3 * delay));
            Self { now, dealer, rates: rates.into(), free_at: vec![now; rates.len()], delay }
        }

        /// What is queued on the link, recalled parts too, leaves at the new rate.
        fn set_rate(&mut self, rail: usize, rate: f64) {
            let queued = self.free_at[rail].saturating_duration_since(self.now);
            self.free_at[rail] = self.now + queued.mul_f64(self.rates[rail] / rate);
            self.rates[rail] = rate;
        }

        /// The share of the links' summed rate that one read reaches, apart from one round trip.
        fn read(&mut self, bytes: u64) -> f64 {
            let (start, mut left, mut shuns) = (self.now, bytes, None);
            let mut flying = Vec::<(Instant, usize, u64, Instant)>::new();
            while left > 0 || !flying.is_empty() {
                let (now, dealer) = (self.now, &mut self.dealer);
                let need =
                    Need { bytes: left, unit_bytes: UNIT, is_waiting: flying.is_empty(), shuns };
                if let Some((rail, most)) = dealer.choose(now, need).filter(|_| left > 0) {
                    let part = (most / UNIT * UNIT).clamp(UNIT, left);
                    dealer.sent(now, rail, part);
                    let sending = Duration::from_secs_f64(part as f64 / self.rates[rail]);
                    self.free_at[rail] = self.free_at[rail].max(now) + sending;
                    flying.push((self.free_at[rail] + self.delay, rail, part, now));
                    flying.sort();
                    left -= part;
                } else if let Some(index) = flying.iter().position(|&(_, rail, part, sent_at)| {
                    left == 0 && dealer.recall(now, rail, part, sent_at, 0)
                }) {
                    let (_, rail, part, _) = flying.remove(index);
                    (left, shuns) = (part, Some(rail));
                } else if flying[0].0 <= now + TICK {
                    let (at, rail, part, sent_at) = flying.remove(0);
                    self.now = at;
                    dealer.delivered(at, rail, part, sent_at);
                } else {
                    self.now += TICK;
                }
            }
            let seconds = (self.now - start - self.delay).as_secs_f64();
            bytes as f64 / seconds / self.rates.iter().sum::<f64>()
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
            let share = links.read(CHAT);
            assert!(share > 0.93, "{rates:?}: {share}");
        }
    }

    #[test]
    fn even_the_first_read_is_not_held_up_by_a_tenfold_slower_rail() {
        let mut links = Links::new(&[RATE / 10.0, RATE, RATE, RATE], Duration::from_micros(50));
        assert!(links.read(CHAT) > 0.95);
    }

    #[test]
    fn a_read_does_not_wait_for_a_rail_that_has_all_but_stopped_without_warning() {
        let mut links = Links::new(&[RATE; 4], Duration::from_micros(50));
        links.read(CHAT);
        links.set_rate(0, RATE / 1e4);
        assert!(links.read(CHAT) > 0.85);
    }

    #[test]
    fn one_recall_and_a_quiet_hour_do_not_make_a_rail_silent_but_repeated_ones_do() {
        let Links { mut now, mut dealer, .. } = Links::new(&[RATE; 2], Duration::ZERO);
        let verdicts = [(); 3].map(|()| {
            let sent_at = now + Duration::from_secs(3600);
            dealer.sent(sent_at, 0, UNIT);
            now = sent_at + 3 * HORIZON;
            let is_silent = dealer.is_silent(now, 0, Duration::from_secs(2));
            assert!(dealer.recall(now, 0, UNIT, sent_at, 0));
            is_silent
        });
        assert_eq!(verdicts, [false, false, true]);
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
                links.set_rate(2, rate);
                (0..80).for_each(|_| _ = links.read(CHAT));
                // Once a second, a read waits a little for the slowest rail's next try.
                let shares = Vec::from_iter((0..30).map(|_| links.read(CHAT)));
                let mean = shares.iter().sum::<f64>() / 30.0;
                assert!(mean > 0.93 && shares.iter().all(|it| *it > 0.7), "{rate}: {shares:?}");
            }
        }
    }

    #[test]
    fn a_short_read_goes_at_once_to_the_rail_that_will_finish_it_first() {
        let mut links = Links::new(&[RATE / 10.0, RATE], Duration::from_micros(50));
        links.read(CHAT);
        links.dealer.sent(links.now, 1, 5 * UNIT);
        let short = Need { bytes: 100, unit_bytes: UNIT, is_waiting: true, shuns: None };
        assert_eq!(links.dealer.choose(links.now, short), Some((0, 100)));
        let longer = Need { bytes: UNIT, ..short };
        assert_eq!(links.dealer.choose(links.now, longer), Some((1, UNIT)));
        links.dealer.sent(links.now, 0, CHAT);
        links.dealer.sent(links.now, 1, CHAT);
        assert_eq!(links.dealer.choose(links.now, Need { is_waiting: false, ..longer }), None);
        assert_eq!(links.dealer.choose(links.now, longer), Some((1, UNIT)));
    }
}
