//! Where one pull's time goes. It has no clock: every call is given the time.

use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

/// What a pull does. Its reads from several ranks may do several at once, and the first counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Reading,
    /// Reaching the producer's ranks or their transports, and planning.
    Connecting,
    /// Waiting for this side's device to be done with the blocks.
    Device,
    Asking,
    Confirming,
}

impl Stage {
    pub const ALL: [Self; 5] =
        [Self::Reading, Self::Connecting, Self::Device, Self::Asking, Self::Confirming];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reading => "reading",
            Self::Connecting => "connecting",
            Self::Device => "device",
            Self::Asking => "asking",
            Self::Confirming => "confirming",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ByStage<T>([T; Stage::ALL.len()]);

impl<T> Index<Stage> for ByStage<T> {
    type Output = T;

    fn index(&self, stage: Stage) -> &T {
        &self.0[stage as usize]
    }
}

impl<T> IndexMut<Stage> for ByStage<T> {
    fn index_mut(&mut self, stage: Stage) -> &mut T {
        &mut self.0[stage as usize]
    }
}

/// Time in which no read is under way is known by what ends it: a plan, a grant, or the pull's end.
pub(super) struct Course {
    /// Whether its offer grew. Waiting for a grant was then waiting for prefill, and does not count.
    is_streamed: bool,
    since: Instant,
    reads: ByStage<u32>,
    spent: ByStage<Duration>,
}

impl Course {
    pub fn new(now: Instant) -> Self {
        Self {
            is_streamed: false,
            since: now,
            reads: ByStage::default(),
            spent: ByStage::default(),
        }
    }

    pub fn planned(&mut self, now: Instant) {
        self.advance(now, Stage::Connecting);
    }

    pub fn grew(&mut self, now: Instant) {
        self.is_streamed = true;
        self.advance(now, Stage::Asking);
    }

    /// A read goes from one stage to another. It begins and ends with none.
    pub fn shift(&mut self, now: Instant, from: Option<Stage>, to: Option<Stage>) {
        self.advance(now, Stage::Asking);
        from.inspect(|&stage| self.reads[stage] -= 1);
        to.inspect(|&stage| self.reads[stage] += 1);
    }

    pub fn end(&mut self, now: Instant) -> ByStage<Duration> {
        self.advance(now, Stage::Confirming);
        if self.is_streamed {
            self.spent[Stage::Asking] = Duration::ZERO;
        }
        self.spent
    }

    fn advance(&mut self, now: Instant, without_reads: Stage) {
        let busy = Stage::ALL.into_iter().find(|&stage| self.reads[stage] > 0);
        self.spent[busy.unwrap_or(without_reads)] += now - std::mem::replace(&mut self.since, now);
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::*;
    use super::*;

    #[test]
    fn every_moment_of_a_pull_from_two_ranks_belongs_to_one_stage() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut course = Course::new(start);
        course.planned(at(100));
        for (ms, from, to) in [
            (110, None, Some(Device)),
            (150, Some(Device), Some(Reading)),
            // The second rank's grant comes while the first is read, and it must connect.
            (151, None, Some(Connecting)),
            (153, Some(Reading), None),
            (160, Some(Connecting), Some(Reading)),
            (162, Some(Reading), None),
        ] {
            course.shift(at(ms), from, to);
        }
        let spent = course.end(at(163));
        let expected =
            [(Reading, 5), (Connecting, 107), (Device, 40), (Asking, 10), (Confirming, 1)];
        assert_eq!(Stage::ALL.map(|stage| (stage, spent[stage].as_millis())), expected);
    }

    #[test]
    fn the_waits_of_a_streamed_pull_count_for_nothing_even_after_its_last_read() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut course = Course::new(start);
        course.grew(at(10));
        course.shift(at(10), None, Some(Reading));
        course.shift(at(12), Some(Reading), None);
        course.grew(at(30));
        let spent = course.end(at(31));
        assert_eq!([Reading, Asking, Confirming].map(|stage| spent[stage].as_secs()), [2, 0, 1]);
    }

    #[test]
    fn the_wait_for_a_second_ranks_grant_is_asking() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut course = Course::new(start);
        for begins in [0, 8] {
            course.shift(at(begins), None, Some(Reading));
            course.shift(at(begins + 1), Some(Reading), None);
        }
        let spent = course.end(at(9));
        assert_eq!([Reading, Asking, Confirming].map(|stage| spent[stage].as_secs()), [2, 7, 0]);
    }
}
