//! Percentiles of measured times.

use std::time::Duration;

use serde::Serialize;

/// How a set of times is distributed, in milliseconds. All zero for an empty set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct Spread {
    pub min_ms: f64,
    pub p25_ms: f64,
    pub median_ms: f64,
    pub p75_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

impl Spread {
    pub fn of(times: impl IntoIterator<Item = Duration>) -> Self {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort_unstable();
        let Some(last) = times.len().checked_sub(1) else { return Self::default() };
        let at = |fraction: f64| {
            let position = fraction * last as f64;
            let (below, above) = (times[position as usize], times[position.ceil() as usize]);
            millis(below + (above - below).mul_f64(position.fract()))
        };
        Self {
            min_ms: at(0.0),
            p25_ms: at(0.25),
            median_ms: at(0.5),
            p75_ms: at(0.75),
            p90_ms: at(0.9),
            p99_ms: at(0.99),
            max_ms: at(1.0),
        }
    }
}

pub(super) fn millis(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate_between_neighbours() {
        let spread = Spread::of([40, 10, 30, 20].map(Duration::from_millis));
        assert_eq!([spread.min_ms, spread.p25_ms, spread.median_ms], [10.0, 17.5, 25.0]);
        assert_eq!([spread.p75_ms, spread.max_ms], [32.5, 40.0]);
        assert_eq!(Spread::of([]), Spread::default());
    }
}
