//! What an engine counts.
//!
//! Everything goes to the process's `metrics` recorder. Each engine also keeps its own counters,
//! for hosts that export them another way: see [`Engine::counters`](crate::Engine::counters).
//! Label values come from fixed sets and from the names of transports and cards, never from a peer or a client.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use dashmap::DashMap;
use metrics::Label;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Offers made.
pub const OFFERS: &str = "kvferry_offers_total";
/// Holds ended, by `cause`. Like the gauges of holds, it is left to the engine that offered.
pub const RELEASES: &str = "kvferry_releases_total";
/// Claims refused or lost, by `reason`.
pub const CLAIM_FAILURES: &str = "kvferry_claim_failures_total";
/// Pulls that succeeded, by `transport`.
pub const PULLS: &str = "kvferry_pulls_total";
/// Payload bytes of those pulls, by `transport`.
pub const PULLED_BYTES: &str = "kvferry_pulled_bytes_total";
/// A histogram of those pulls' times, by `transport`.
pub const PULL_SECONDS: &str = "kvferry_pull_seconds";
/// The sum of those times, for hosts that export only counters.
pub const PULL_MICROSECONDS: &str = "kvferry_pull_microseconds_total";
/// A histogram of the part of each in which a transport was reading, by `transport`.
pub const PULL_MOVING_SECONDS: &str = "kvferry_pull_moving_seconds";
/// A histogram of the rest of each, by `transport`.
pub const PULL_WAITING_SECONDS: &str = "kvferry_pull_waiting_seconds";
/// A histogram of those pulls' sizes, by `transport`.
pub const PULL_BYTES: &str = "kvferry_pull_bytes";
/// Pulls that took far longer than is usual for their producer, by the `stage` that was late.
pub const SLOW_PULLS: &str = "kvferry_slow_pulls_total";
/// Pulls that failed, by `reason`.
pub const PULL_FAILURES: &str = "kvferry_pull_failures_total";
/// Reads that broke their connection, by `transport`.
pub const TRANSPORT_FAILURES: &str = "kvferry_transport_failures_total";
/// Times that a `transport` was passed over.
pub const FALLBACKS: &str = "kvferry_fallbacks_total";
/// Payload bytes that have come over a `rail` of a `transport`, which is named by this node's card.
pub const RAIL_BYTES: &str = "kvferry_rail_bytes_total";
/// Times that a `rail` of a `transport` has come up, to any producer.
pub const RAIL_JOINS: &str = "kvferry_rail_joins_total";
/// Times that one has gone down.
pub const RAIL_FAILURES: &str = "kvferry_rail_failures_total";
/// Messages that beat their offer, by `outcome`: `kept` or `refused`.
pub const EARLY_MESSAGES: &str = "kvferry_early_messages_total";
/// Panics survived, by `actor`.
pub const RESTARTS: &str = "kvferry_restarts_total";
/// Control links opened, by `direction`: `inbound` or `outbound`.
pub const LINKS: &str = "kvferry_links_total";
/// Inbound links turned away, by `reason`.
pub const REFUSED_LINKS: &str = "kvferry_refused_links_total";
/// `Released` events that a rank dropped because its host takes none.
pub const DROPPED_EVENTS: &str = "kvferry_dropped_events_total";
/// A gauge of live holds.
pub const HOLDS: &str = "kvferry_holds";
/// A gauge of the oldest live hold's age, refreshed every second while there is one.
pub const OLDEST_HOLD_SECONDS: &str = "kvferry_oldest_hold_seconds";
/// A gauge that is 1 while the instance takes no new holds, and otherwise 0.
pub const DRAINING: &str = "kvferry_draining";

/// The upper bounds of a time's buckets: from a short pull on one host to one that outlasts its lease.
pub const SECONDS_BOUNDS: &[f64] =
    &[0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0];
/// The upper bounds of a size's buckets: from one small block to a very long prompt.
pub const BYTES_BOUNDS: &[f64] = &[1e5, 3e5, 1e6, 3e6, 1e7, 3e7, 1e8, 3e8, 1e9, 3e9, 1e10, 3e10];

type Labels = Vec<(&'static str, String)>;

/// One counter's or gauge's value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Sample {
    /// One of this module's names.
    pub name: &'static str,
    /// Its labels.
    pub labels: Vec<(&'static str, String)>,
    /// A counter's count since the engine started, or a gauge's present amount.
    pub value: u64,
}

/// What has fallen into one bucket of a histogram, and into none below it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bucket {
    /// One of this module's names.
    pub name: &'static str,
    /// Its labels.
    pub labels: Vec<(&'static str, String)>,
    /// Its place in [`SECONDS_BOUNDS`] or [`BYTES_BOUNDS`]; one past the end if it has no bound.
    pub index: usize,
    /// How many values.
    pub count: u64,
    /// Their sum, in nanoseconds or bytes. It wraps.
    pub sum: u64,
}

/// What one of this node's network cards does for the pulls from one producer rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RailStatus {
    /// The transport that uses it.
    pub transport: String,
    /// This node's card.
    pub local: String,
    /// The producer's node. `None` for a card that no pull has wanted yet.
    pub peer: Option<IpAddr>,
    /// The producer's card, once the two have connected.
    pub remote: Option<String>,
    /// Whether it can carry data now.
    pub state: RailState,
    /// The payload that it has carried.
    pub bytes: u64,
    /// How often it has gone down.
    pub failures: u64,
    /// What it has lately delivered while it had work.
    pub bytes_per_second: Option<u64>,
    /// Why it is down.
    pub cause: Option<String>,
}

/// Whether a card carries a producer's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RailState {
    /// It is being dialled for the first time.
    Connecting,
    /// It takes parts of reads.
    Up,
    /// It has failed or has never connected, and is dialled again from time to time.
    Down,
    /// It is not needed, as when the producer has fewer cards.
    #[serde(other)]
    Unused,
}

impl RailStatus {
    pub(crate) fn new(transport: &str, local: &str, state: RailState) -> Self {
        let (peer, remote, bytes, failures, bytes_per_second, cause) = Default::default();
        let (transport, local) = (transport.into(), local.into());
        Self { transport, local, peer, remote, state, bytes, failures, bytes_per_second, cause }
    }
}

#[derive(Default)]
pub(crate) struct Telemetry {
    buckets: Mutex<BTreeMap<(&'static str, String, usize), Bucket>>,
    counters: DashMap<(&'static str, Labels), u64>,
}

impl Telemetry {
    pub fn count(&self, name: &'static str, labels: &[(&'static str, &str)]) {
        self.add(name, labels, 1);
    }

    pub fn add(&self, name: &'static str, labels: &[(&'static str, &str)], amount: u64) {
        let labels: Labels = labels.iter().map(|&(key, value)| (key, value.into())).collect();
        metrics::counter!(name, labels.iter().map(Label::from).collect::<Vec<_>>())
            .increment(amount);
        *self.counters.entry((name, labels)).or_default() += amount;
    }

    /// The pull is counted last, so whoever sees it counted finds it in the histograms.
    pub fn pulled(&self, transport: &str, bytes: u64, elapsed: Duration, moving: Duration) {
        let times = [
            (PULL_SECONDS, elapsed),
            (PULL_MOVING_SECONDS, moving),
            (PULL_WAITING_SECONDS, elapsed.saturating_sub(moving)),
        ];
        for (name, time) in times {
            self.observe(
                name,
                transport,
                SECONDS_BOUNDS,
                time.as_secs_f64(),
                time.as_nanos() as u64,
            );
        }
        self.observe(PULL_BYTES, transport, BYTES_BOUNDS, bytes as f64, bytes);
        self.add(PULLED_BYTES, &[("transport", transport)], bytes);
        self.add(PULL_MICROSECONDS, &[("transport", transport)], elapsed.as_micros() as u64);
        self.count(PULLS, &[("transport", transport)]);
    }

    fn observe(&self, name: &'static str, transport: &str, bounds: &[f64], value: f64, units: u64) {
        metrics::histogram!(name, "transport" => transport.to_owned()).record(value);
        let index = bounds.partition_point(|&bound| bound < value);
        let mut buckets = self.buckets.lock();
        let bucket = buckets.entry((name, transport.into(), index)).or_insert_with(|| Bucket {
            name,
            labels: vec![("transport", transport.into())],
            index,
            count: 0,
            sum: 0,
        });
        bucket.count += 1;
        bucket.sum = bucket.sum.wrapping_add(units);
    }

    pub fn buckets(&self) -> Vec<Bucket> {
        self.buckets.lock().values().cloned().collect()
    }

    pub fn fallback(&self, transport: &str, cause: &str) {
        tracing::warn!(transport, cause, "falling back to a slower path");
        self.count(FALLBACKS, &[("transport", transport)]);
    }

    pub fn samples(&self) -> Vec<Sample> {
        let mut samples: Vec<_> = (self.counters.iter())
            .map(|it| Sample { name: it.key().0, labels: it.key().1.clone(), value: *it.value() })
            .collect();
        samples.sort();
        samples
    }
}
