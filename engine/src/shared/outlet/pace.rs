//! What is usual for pulls from each producer, and which are far slower. It has no clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::course::{ByStage, Stage};
use crate::ids::ProducerId;

/// A slow pull takes this many times what is usual,
const SLOW_FACTOR: f64 = 5.0;
/// and this much longer, which no thread's wake-up explains.
const SLOW_MARGIN_SECONDS: f64 = 0.1;
/// Pulls, after the first, that show what is usual before any is judged.
const LESSONS: u32 = 8;
/// What is usual is an average over about this many pulls.
const MEMORY: u32 = 16;
/// A pull enters it as at most this many times the usual, so that one stall does not hide the next.
const HEAVIEST_LESSON: f64 = 2.0;
/// Between two lines of the log about one producer.
const QUIET: Duration = Duration::from_secs(10);
/// The wait for this side's device says nothing of the producer.
const JUDGED: [Stage; 4] = [Stage::Connecting, Stage::Asking, Stage::Reading, Stage::Confirming];

#[derive(Debug, PartialEq)]
pub(super) struct Slow {
    /// The one that is furthest over its usual time.
    pub stage: Stage,
    /// For the whole of a pull of this size.
    pub usual: Duration,
    /// If this one is to be logged, how many were not since the last that was.
    pub unlogged: Option<u64>,
}

/// Past its limit, it forgets the producer that it has not pulled from for longest.
pub(super) struct Paces {
    producers: HashMap<ProducerId, Pace>,
    limit: usize,
}

struct Pace {
    pulled_at: Instant,
    lessons: u32,
    bytes: f64,
    seconds: ByStage<f64>,
    quiet_until: Instant,
    unlogged: u64,
}

impl Paces {
    pub fn new(limit: usize) -> Self {
        Self { producers: HashMap::new(), limit }
    }

    /// Judges a pull that succeeded, and learns from it.
    pub fn judge(
        &mut self,
        now: Instant,
        producer: ProducerId,
        bytes: u64,
        spent: ByStage<Duration>,
    ) -> Option<Slow> {
        if bytes == 0 {
            return None;
        }
        if let Some(pace) = self.producers.get_mut(&producer) {
            return pace.judge(now, bytes as f64, spent);
        }
        if self.producers.len() >= self.limit {
            let (&stalest, _) = self.producers.iter().min_by_key(|(_, pace)| pace.pulled_at)?;
            self.producers.remove(&stalest);
        }
        // The first pull maps and touches everything for the first time, and teaches nothing.
        self.producers.insert(producer, Pace::new(now));
        None
    }
}

impl Pace {
    fn new(now: Instant) -> Self {
        let (lessons, bytes, seconds, unlogged) = Default::default();
        Self { pulled_at: now, lessons, bytes, seconds, quiet_until: now, unlogged }
    }

    fn judge(&mut self, now: Instant, bytes: f64, spent: ByStage<Duration>) -> Option<Slow> {
        self.pulled_at = now;
        if self.lessons < LESSONS {
            // Pulls that began beside the first have waited for the same handshake.
            let mut spent = spent;
            spent[Stage::Connecting] = Duration::ZERO;
            self.learn(bytes, spent, 1.0);
            return None;
        }
        let mut expected = self.seconds;
        expected[Stage::Reading] *= bytes / self.bytes;
        let usual: f64 = JUDGED.iter().map(|&stage| expected[stage]).sum();
        let took: f64 = JUDGED.iter().map(|&stage| spent[stage].as_secs_f64()).sum();
        self.learn(bytes, spent, (HEAVIEST_LESSON * usual / took).min(1.0));
        if took <= (SLOW_FACTOR * usual).max(usual + SLOW_MARGIN_SECONDS) {
            return None;
        }
        let excess = |&stage: &Stage| spent[stage].as_secs_f64() - expected[stage];
        let stage = JUDGED.into_iter().max_by(|a, b| excess(a).total_cmp(&excess(b)))?;
        Some(Slow { stage, usual: Duration::from_secs_f64(usual), unlogged: self.turn_to_log(now) })
    }

    /// Bytes and times are averaged apart, so large pulls set the rate, and not small ones' latency.
    fn learn(&mut self, bytes: f64, spent: ByStage<Duration>, scale: f64) {
        self.lessons = MEMORY.min(self.lessons + 1);
        let weight = f64::from(self.lessons).recip();
        self.bytes += weight * (bytes - self.bytes);
        for stage in JUDGED {
            self.seconds[stage] +=
                weight * (scale * spent[stage].as_secs_f64() - self.seconds[stage]);
        }
    }

    fn turn_to_log(&mut self, now: Instant) -> Option<u64> {
        if now < self.quiet_until {
            self.unlogged += 1;
            return None;
        }
        self.quiet_until = now + QUIET;
        Some(std::mem::take(&mut self.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::*;
    use super::*;
    use crate::ids::Incarnation;

    const MB: u64 = 1_000_000;

    /// Producers that answer in 1 ms, and are read at 1 GB/s.
    struct Scene {
        paces: Paces,
        now: Instant,
    }

    impl Scene {
        fn new() -> Self {
            Self { paces: Paces::new(2), now: Instant::now() }
        }

        fn knowing(producer: u64, sizes: &[u64]) -> Self {
            let mut scene = Self::new();
            scene.get_to_know(producer, sizes);
            scene
        }

        fn get_to_know(&mut self, producer: u64, sizes: &[u64]) {
            for &bytes in sizes.iter().cycle().take(40) {
                assert_eq!(self.pull(producer, bytes, Reading, 0), None);
            }
        }

        fn pull(&mut self, producer: u64, bytes: u64, late: Stage, by_ms: u64) -> Option<Slow> {
            let mut spent = ByStage::default();
            spent[Asking] = Duration::from_millis(1);
            spent[Reading] = Duration::from_nanos(bytes);
            spent[late] += Duration::from_millis(by_ms);
            self.now += Duration::from_secs(1);
            let (address, instance) = (([127, 0, 0, 1], 1).into(), Incarnation(producer));
            self.paces.judge(self.now, ProducerId { address, instance }, bytes, spent)
        }
    }

    #[test]
    fn a_slow_pull_names_the_stage_that_was_late_even_if_another_took_longer() {
        for late in JUDGED {
            let slow = Scene::knowing(0, &[50 * MB]).pull(0, 50 * MB, late, 300).unwrap();
            assert_eq!((slow.stage, (slow.usual.as_secs_f64() * 1e3).round()), (late, 51.0));
        }
        let mut scene = Scene::knowing(0, &[100 * MB]);
        let mut spent = ByStage::default();
        (spent[Reading], spent[Asking]) = (Duration::from_millis(350), Duration::from_millis(300));
        let pace = scene.paces.producers.values_mut().next().unwrap();
        assert_eq!(pace.judge(scene.now, 1e8, spent).unwrap().stage, Asking);
    }

    #[test]
    fn a_pull_is_slow_only_past_both_the_factor_and_the_margin() {
        let is_slow =
            |bytes, by_ms| Scene::knowing(0, &[bytes]).pull(0, bytes, Reading, by_ms).is_some();
        assert_eq!([is_slow(MB, 95), is_slow(MB, 105)], [false, true]);
        assert_eq!([is_slow(1000 * MB, 3900), is_slow(1000 * MB, 4100)], [false, true]);
    }

    #[test]
    fn size_alone_makes_no_pull_slow_and_hides_none() {
        for sizes in [&[1000][..], &[1000, 1000, 1000, 2000 * MB], &[2000 * MB]] {
            assert_eq!(Scene::knowing(0, sizes).pull(0, 8000 * MB, Reading, 0), None);
            assert!(Scene::knowing(0, sizes).pull(0, 1000, Reading, 200).is_some());
        }
    }

    #[test]
    fn neither_the_wait_for_the_device_nor_a_pull_of_nothing_is_judged() {
        let mut scene = Scene::knowing(0, &[MB]);
        assert_eq!([scene.pull(0, MB, Device, 5000), scene.pull(0, 0, Asking, 5000)], [None, None]);
        assert!(scene.pull(0, MB, Asking, 200).is_some());
    }

    #[test]
    fn first_contact_is_neither_slow_nor_taken_for_usual() {
        let mut scene = Scene::new();
        assert_eq!(scene.pull(0, MB, Reading, 9000), None);
        (0..LESSONS).for_each(|_| assert_eq!(scene.pull(0, MB, Connecting, 3000), None));
        assert!(scene.pull(0, MB, Reading, 200).is_some());
    }

    #[test]
    fn one_stall_does_not_hide_the_next_and_a_lasting_change_becomes_usual() {
        let mut scene = Scene::knowing(0, &[MB]);
        assert!(scene.pull(0, MB, Reading, 9000).is_some());
        let slow = (0..200).map_while(|_| scene.pull(0, MB, Reading, 200)).count();
        assert!((20..100).contains(&slow), "{slow}");
    }

    #[test]
    fn a_flood_from_one_producer_is_logged_now_and_then_and_silences_no_other() {
        let mut scene = Scene::knowing(0, &[MB]);
        scene.get_to_know(1, &[MB]);
        let lines = (0..21).filter_map(|_| scene.pull(0, MB, Asking, 9000).unwrap().unlogged);
        assert_eq!(Vec::from_iter(lines), [0, 9, 9]);
        assert_eq!(scene.pull(1, MB, Asking, 9000).unwrap().unlogged, Some(0));
    }

    #[test]
    fn past_its_limit_it_forgets_the_producer_that_it_used_longest_ago() {
        let mut scene = Scene::knowing(0, &[MB]);
        for producer in [1, 0, 2] {
            scene.get_to_know(producer, &[MB]);
        }
        let is_known = |producer| scene.pull(producer, MB, Asking, 9000).is_some();
        assert_eq!([0, 2, 1].map(is_known), [true, true, false]);
    }
}
