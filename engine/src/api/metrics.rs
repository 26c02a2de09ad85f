//! The numbers that an engine keeps of itself.

use crate::api::Engine;
use crate::runtime::Runtime;
use crate::telemetry::{Bucket, DRAINING, HOLDS, OLDEST_HOLD_SECONDS, Sample};

/// Counting.
impl Engine {
    /// Every counter of this engine. [`telemetry`](crate::telemetry) has their names.
    pub fn counters(&self) -> Vec<Sample> {
        self.running().map_or_else(Vec::new, |runtime| runtime.basics.telemetry.samples())
    }

    /// The buckets of its histograms that are not empty.
    pub fn buckets(&self) -> Vec<Bucket> {
        self.running().map_or_else(Vec::new, |runtime| runtime.basics.telemetry.buckets())
    }

    /// Its live holds, the oldest one's age in whole seconds, and whether it is draining. A rank
    /// leaves these to its scheduler.
    pub fn gauges(&self) -> Vec<Sample> {
        let Some(Runtime { outlet, basics, .. }) = self.running().filter(|it| it.role.schedules())
        else {
            return Vec::new();
        };
        let age = outlet.oldest_hold().map_or(0, |since| since.elapsed().as_secs());
        let gauges = [
            (HOLDS, outlet.hold_count() as u64),
            (OLDEST_HOLD_SECONDS, age),
            (DRAINING, basics.standing.is_draining().into()),
        ];
        gauges.map(|(name, value)| Sample { name, labels: Vec::new(), value }).into()
    }

    /// The sum of this engine's counters called `name` that have all of `labels`.
    pub fn counter(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        let matches = |sample: &Sample| {
            let has = |&(key, value): &(&str, &str)| {
                sample.labels.iter().any(|label| label.0 == key && label.1 == value)
            };
            sample.name == name && labels.iter().all(has)
        };
        self.counters().into_iter().filter(matches).map(|sample| sample.value).sum()
    }
}
