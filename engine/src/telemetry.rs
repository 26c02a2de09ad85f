//! What an engine counts.
//!
//! Everything goes to the process's `metrics` recorder. Each engine also keeps its own counters,
//! for hosts that export them another way: see [`Engine::counters`](crate::Engine::counters).
//! Label values come from fixed sets and from transports' names, never from a peer or a client.

use std::time::Duration;

use dashmap::DashMap;
use metrics::Label;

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
/// Pulls that failed, by `reason`.
pub const PULL_FAILURES: &str = "kvferry_pull_failures_total";
/// Reads that broke their connection, by `transport`.
pub const TRANSPORT_FAILURES: &str = "kvferry_transport_failures_total";
/// Times that a `transport` was passed over.
pub const FALLBACKS: &str = "kvferry_fallbacks_total";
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

#[derive(Default)]
pub(crate) struct Telemetry {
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

    pub fn pulled(&self, transport: &str, bytes: u64, elapsed: Duration) {
        self.count(PULLS, &[("transport", transport)]);
        self.add(PULLED_BYTES, &[("transport", transport)], bytes);
        self.add(PULL_MICROSECONDS, &[("transport", transport)], elapsed.as_micros() as u64);
        metrics::histogram!(PULL_SECONDS, "transport" => transport.to_owned()).record(elapsed);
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
