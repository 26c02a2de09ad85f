//! A look inside a running engine.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::error::Error;
use crate::layout::Layout;
use crate::telemetry::RailStatus;
use crate::types::{Fingerprint, Role};

/// What an engine is doing. Lists hold the oldest thousand entries; counts are complete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Where peers reach it.
    pub address: SocketAddr,
    /// Its part in its instance.
    pub role: Role,
    /// Live holds.
    pub hold_count: usize,
    /// The oldest of them.
    pub holds: Vec<HoldStatus>,
    /// Unfinished pulls.
    pub pull_count: usize,
    /// The oldest of them.
    pub pulls: Vec<PullStatus>,
    /// Claims that it is renewing.
    pub claim_count: usize,
    /// Messages that wait for their offer.
    pub early_messages: usize,
    /// Its control links.
    pub peers: Vec<PeerStatus>,
    /// What computes its KV, if its host has said. A rank leaves that to its scheduler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
    /// Whether it refuses new offers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub draining: bool,
    /// Its network cards, where a transport has several, and what each does for its pulls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<RailStatus>,
}

/// A live hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HoldStatus {
    /// The producer's id for the request.
    pub request: Arc<str>,
    /// Tokens offered.
    pub tokens: u32,
    /// Time since the offer.
    #[serde(with = "seconds")]
    pub age: Duration,
    /// Consumers that keep it. Ranks know this; a scheduler says 0.
    pub claims: usize,
    /// Readers that have asked for a grant and not finished. Ranks know this; a scheduler says 0.
    pub grants: usize,
}

/// An unfinished pull.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PullStatus {
    /// The consumer's id for the request.
    pub request: Arc<str>,
    /// The instance that it reads from.
    pub producer: SocketAddr,
    /// `connecting`, `asking`, `reading` or `confirming`.
    pub stage: String,
    /// Time since the call.
    #[serde(with = "seconds")]
    pub age: Duration,
}

/// A control link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Its far end.
    pub address: SocketAddr,
    /// Whether the peer dialled.
    pub inbound: bool,
}

/// Another instance, as [`Engine::inspect`](crate::Engine::inspect) found it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The engine at the address.
    pub status: Status,
    /// Its ranks; itself, if it is one. Empty while some have not joined their scheduler.
    pub ranks: Vec<RankReport>,
}

/// One rank of another instance.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RankReport {
    /// Where it listens.
    pub address: SocketAddr,
    /// What it is doing.
    pub status: Status,
    /// Its cache, if it has registered one.
    pub layout: Option<Layout>,
    /// The transport that the inspecting engine would read it through, or why there is none.
    #[serde(flatten, serialize_with = "transport_or_error")]
    pub transport: Result<String, Error>,
    /// The way that its bytes would take, where that transport has several.
    pub path: Option<String>,
    /// The inspecting engine's cards, and which of the rank's each would be joined to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<RailStatus>,
}

/// Whether a transport works in this engine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TransportReport {
    /// Its name in a config.
    pub name: String,
    /// Whether it started.
    pub usable: bool,
    /// What it runs on, or why it does not.
    pub reason: String,
}

fn transport_or_error<S: Serializer>(
    transport: &Result<String, Error>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut fields = serializer.serialize_map(Some(2))?;
    fields.serialize_entry("transport", &transport.as_ref().ok())?;
    fields.serialize_entry("error", &transport.as_ref().err())?;
    fields.end()
}

mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(time.as_secs_f64())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
