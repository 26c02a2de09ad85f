//! Names for the things that engines talk about.

use std::fmt;
use std::net::SocketAddr;
use std::num::ParseIntError;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

/// One run of one engine. Addresses, ports and counters repeat after a restart; this does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Incarnation(pub u64);

/// Names an offer's hold on its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HoldId {
    pub(crate) instance: Incarnation,
    /// Counts up from 0, so that a hold which has ended is told from one yet to come.
    pub(crate) number: u64,
}

/// Names a claim: one attempt, by one consumer instance, to load one ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClaimId {
    pub(crate) instance: Incarnation,
    pub(crate) number: u64,
}

/// Names a pull within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PullId(pub(crate) u64);

/// Names a control link within its engine. A reconnection gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct LinkId(pub u64);

/// One incarnation of a producer instance. A restart at the same address is another producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ProducerId {
    pub address: SocketAddr,
    pub instance: Incarnation,
}

impl ProducerId {
    /// An engine draws this incarnation once in 2^64 starts.
    const ANY: Incarnation = Incarnation(u64::MAX);

    /// Whichever instance has this address, to ask it for the ticket of a key.
    pub fn whoever_is_at(address: SocketAddr) -> Self {
        Self { address, instance: Self::ANY }
    }

    pub fn is_known(&self) -> bool {
        self.instance != Self::ANY
    }
}

/// Gives out each number once.
#[derive(Default)]
pub(crate) struct Numbers(AtomicU64);

impl Numbers {
    pub fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

/// A hash that the host computes of whatever determines some KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The BLAKE3 hash of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

impl fmt::Display for HoldId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}/{}", self.instance.0, self.number)
    }
}

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}/{}", self.instance.0, self.number)
    }
}

/// Reads what `Display` wrote.
impl FromStr for ClaimId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        let (instance, number) = text.split_once('/').unwrap_or_default();
        Ok(Self {
            instance: Incarnation(u64::from_str_radix(instance, 16)?),
            number: number.parse()?,
        })
    }
}

impl From<PullId> for u64 {
    fn from(pull: PullId) -> Self {
        pull.0
    }
}

impl From<u64> for PullId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}
