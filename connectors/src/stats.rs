//! What connectors count.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use kvferry_engine::Engine;
use kvferry_engine::telemetry::{Bucket, PULLS, Sample};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Outcome, Source};

/// How a statistic moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StatKind {
    /// It only grows.
    Counter,
    /// It is the present amount.
    Gauge,
}

/// One number of one connector.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stat {
    /// The connector's name. A composer passes its children's on as they are.
    pub connector: String,
    /// The metric's name.
    pub name: String,
    /// Its other labels.
    pub labels: Vec<(String, String)>,
    /// Its value.
    pub value: u64,
    /// How it moves.
    pub kind: StatKind,
}

impl Stat {
    /// A statistic with no other labels.
    pub fn new(connector: &str, name: &str, kind: StatKind, value: u64) -> Self {
        Self { connector: connector.into(), name: name.into(), labels: Vec::new(), value, kind }
    }

    /// The total of one connector's metric, over all labels.
    pub fn sum(stats: &[Self], connector: &str, name: &str) -> u64 {
        let matching = stats.iter().filter(|stat| stat.connector == connector && stat.name == name);
        matching.map(|stat| stat.value).sum()
    }
}

/// The names of the built-in connectors' metrics.
pub mod metric {
    /// Tokens of loads that succeeded on every rank.
    pub const LOADED_TOKENS: &str = "kvferry_connector_loaded_tokens_total";
    /// Loads that the connector took part in and that failed, by `reason`.
    pub const FAILED_LOADS: &str = "kvferry_connector_failed_loads_total";
    /// Bytes that a rank loaded.
    pub const LOADED_BYTES: &str = "kvferry_connector_loaded_bytes_total";
    /// Requests that the scheduler side still keeps anything for.
    pub const REQUESTS: &str = "kvferry_connector_requests";
    /// Requests that computed locally because of their ticket, by `reason`.
    pub const UNUSABLE_TICKETS: &str = "kvferry_connector_unusable_tickets_total";
    /// Tickets returned to clients.
    pub const OFFERS: &str = "kvferry_connector_offers_total";
    /// Requests that asked for a ticket, completed and got none.
    pub const REFUSED_OFFERS: &str = "kvferry_connector_refused_offers_total";
    /// Blocks that every rank stored.
    pub const SAVED_BLOCKS: &str = "kvferry_connector_saved_blocks_total";
    /// Bytes that a rank stored.
    pub const SAVED_BYTES: &str = "kvferry_connector_saved_bytes_total";
    /// Saves that failed on a rank, or were given up.
    pub const FAILED_SAVES: &str = "kvferry_connector_failed_saves_total";
    /// Stored blocks that made room for others.
    pub const EVICTED_BLOCKS: &str = "kvferry_connector_evicted_blocks_total";
    /// Bytes of the budget that hold blocks.
    pub const STORED_BYTES: &str = "kvferry_connector_stored_bytes";
    /// Stored blocks that are being saved, being loaded or promised to a request.
    pub const PINNED_BLOCKS: &str = "kvferry_connector_pinned_blocks";
    /// Blocks that were offered chunk by chunk, and that the host keeps until their offers end.
    pub const STREAMED_BLOCKS: &str = "kvferry_connector_streamed_blocks";
    /// Those of an offload's loaded tokens that came from below host memory, by `tier`.
    pub const FETCHED_TOKENS: &str = "kvferry_connector_fetched_tokens_total";
    /// Blocks written to the disk.
    pub const DISK_SAVED_BLOCKS: &str = "kvferry_connector_disk_saved_blocks_total";
    /// Blocks that were not, because the drive was too slow or refused them.
    pub const DISK_SKIPPED_BLOCKS: &str = "kvferry_connector_disk_skipped_blocks_total";
    /// Blocks that wait for the drive, or are being written.
    pub const DISK_UNSAVED_BLOCKS: &str = "kvferry_connector_disk_unsaved_blocks";
    /// Blocks that the disk no longer has, by `reason`.
    pub const DISK_LOST_BLOCKS: &str = "kvferry_connector_disk_lost_blocks_total";
    /// Things that the drive refused or was too slow for, by `reason`.
    pub const DISK_ERRORS: &str = "kvferry_connector_disk_errors_total";
    /// Bytes of the store's files in the folder, whoever wrote them.
    pub const DISK_BYTES: &str = "kvferry_connector_disk_bytes";
    /// Questions to a peer and loads from one that failed, by `reason`.
    pub const PEER_FAILURES: &str = "kvferry_connector_peer_failures_total";
    /// Peers that a request would ask now.
    pub const USABLE_PEERS: &str = "kvferry_connector_usable_peers";
    /// Blocks that peers have read from this store.
    pub const SHARED_BLOCKS: &str = "kvferry_connector_shared_blocks_total";
}

/// A label's name and value.
type Label = (&'static str, &'static str);
type Values = BTreeMap<(&'static str, Option<Label>), (StatKind, u64)>;

/// One side's numbers, kept here and passed on to the `metrics` crate.
#[derive(Debug)]
pub(crate) struct Meter {
    connector: String,
    values: Mutex<Values>,
    /// The engine's count of pulls when its histograms were last listed.
    listed_pulls: AtomicU64,
}

impl Meter {
    pub fn new(connector: &str) -> Self {
        Self { connector: connector.into(), values: Mutex::default(), listed_pulls: 0.into() }
    }

    pub fn add(&self, name: &'static str, amount: u64) {
        self.increase(name, None, amount);
    }

    pub fn count(&self, name: &'static str, label: Label) {
        self.increase(name, Some(label), 1);
    }

    pub fn increase(&self, name: &'static str, label: Option<Label>, amount: u64) {
        if amount > 0 {
            self.values.lock().entry((name, label)).or_insert((StatKind::Counter, 0)).1 += amount;
            let mut labels = vec![metrics::Label::new("connector", self.connector.clone())];
            labels.extend(label.as_ref().map(metrics::Label::from));
            metrics::counter!(name, labels).increment(amount);
        }
    }

    pub fn set(&self, name: &'static str, value: u64) {
        let gauge = (StatKind::Gauge, value);
        if self.values.lock().insert((name, None), gauge) != Some(gauge) {
            metrics::gauge!(name, "connector" => self.connector.clone()).set(value as f64);
        }
    }

    pub fn count_load(&self, tokens: u32, outcome: &Outcome) {
        match outcome {
            Outcome::Loaded => self.add(metric::LOADED_TOKENS, tokens.into()),
            Outcome::LoadFailed(error) => {
                self.count(metric::FAILED_LOADS, ("reason", error.kind().name()));
            }
            Outcome::Saved => {}
        }
    }

    /// This connector as the only source of `tokens`.
    pub fn sources(&self, tokens: u32) -> Vec<Source> {
        Source::sole(&self.connector, tokens)
    }

    pub fn stat(&self, name: &str, kind: StatKind, value: u64) -> Stat {
        Stat::new(&self.connector, name, kind, value)
    }

    pub fn stats(&self) -> Vec<Stat> {
        let values = self.values.lock();
        let stats = values.iter().map(|(&(name, label), &(kind, value))| Stat {
            labels: Vec::from_iter(label.map(|(key, value)| (key.into(), value.into()))),
            ..self.stat(name, kind, value)
        });
        stats.collect()
    }

    /// Its own numbers, and those of the side's engine. A host asks at every step, so the many
    /// numbers of the histograms are listed only if a pull has ended since it last did.
    pub fn stats_with(&self, engine: &Engine) -> Vec<Stat> {
        let (counters, mut stats) = (engine.counters(), self.stats());
        let pulls = counters.iter().filter(|it| it.name == PULLS).map(|it| it.value).sum();
        for (kind, samples) in [(StatKind::Counter, counters), (StatKind::Gauge, engine.gauges())] {
            let stat = |Sample { name, labels, value, .. }| Stat {
                labels: owned(labels),
                ..self.stat(name, kind, value)
            };
            stats.extend(samples.into_iter().map(stat));
        }
        if self.listed_pulls.swap(pulls, Ordering::Relaxed) != pulls {
            stats.extend(engine.buckets().into_iter().flat_map(|bucket| self.bucket_stats(bucket)));
        }
        stats
    }

    fn bucket_stats(&self, bucket: Bucket) -> [Stat; 2] {
        let Bucket { name, mut labels, index, count, sum, .. } = bucket;
        labels.push(("bucket", index.to_string()));
        [("count", count), ("sum", sum)].map(|(suffix, value)| Stat {
            labels: owned(labels.clone()),
            ..self.stat(&format!("{name}_{suffix}"), StatKind::Counter, value)
        })
    }
}

fn owned(labels: Vec<(&'static str, String)>) -> Vec<(String, String)> {
    labels.into_iter().map(|(key, value)| (key.into(), value)).collect()
}
