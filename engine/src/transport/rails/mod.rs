//! One connection over several network cards, for any transport.
//!
//! A *rail* joins one of this node's cards to one of the producer's, and is an ordinary
//! [`Connection`]. The transport says which pairs are worth trying and how to connect one. This
//! finds those that work, spreads each read over them, and replaces one that dies.

mod bond;
mod dealing;
mod pairing;
mod spread;
#[cfg(test)]
mod tests;
mod turn;

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use self::bond::Bond;
pub use self::spread::Spread;
use super::{Connection, Producer, TransportError, async_trait};
use crate::config::EngineConfig;
use crate::telemetry::{RailState, RailStatus, Telemetry};

/// Sixteen cards at each end.
const MAX_CANDIDATES: usize = 256;

/// One of this node's cards and one of the producer's, by their names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    /// It labels metrics, so it never comes from a peer.
    pub local: String,
    /// The producer's end.
    pub remote: String,
}

/// A transport's way to one producer.
#[async_trait]
pub trait Fabric: Send + Sync {
    /// Connects the candidate at this index, and succeeds only if it carries data. It is called for
    /// several at once, and again for one that has failed. The future may be dropped at any point.
    ///
    /// # Errors
    /// The pair is tried again later.
    async fn connect(&self, rail: usize) -> Result<Arc<dyn Connection>, TransportError>;

    /// The lengths of the regions that reads write.
    fn target_lens(&self) -> Vec<u64>;

    /// Whether a card may be in several rails, so that all the cards of the side that has more are
    /// used. Otherwise each is in at most one.
    fn shares_cards(&self) -> bool {
        false
    }
}

/// One transport's rails, to all its producers.
#[derive(Clone)]
pub struct Rails(Arc<Book>);

struct Book {
    transport: Arc<str>,
    telemetry: Arc<Telemetry>,
    stall_timeout: Duration,
    local_ends: Mutex<Vec<String>>,
    bonds: Mutex<Vec<Weak<Bond>>>,
}

impl Default for Rails {
    fn default() -> Self {
        Self::new("".into(), Arc::default(), EngineConfig::default().stall_timeout)
    }
}

impl Rails {
    pub(crate) fn new(
        transport: Arc<str>,
        telemetry: Arc<Telemetry>,
        stall_timeout: Duration,
    ) -> Self {
        let (local_ends, bonds) = Default::default();
        Self(Arc::new(Book { transport, telemetry, stall_timeout, local_ends, bonds }))
    }

    /// Names this node's cards, so that a status lists them before any of them is used.
    pub fn declare(&self, local_ends: &[String]) {
        *self.0.local_ends.lock() = local_ends.into();
    }

    /// [Dials](Self::dial), and returns once one rail is up. The others join as they connect.
    ///
    /// # Errors
    /// No pair connects. Says why for each of this node's cards.
    pub async fn connect(
        &self,
        producer: &Producer,
        candidates: Vec<Rail>,
        fabric: Arc<dyn Fabric>,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        let spread = self.dial(producer, candidates, fabric);
        spread.wait_until_up(producer.deadline).await?;
        Ok(Arc::new(spread))
    }

    /// Starts to dial `candidates`, the best first. Only the first 256 count.
    ///
    /// A rail that fails, or is silent while another could serve, is dropped. Its parts are fenced
    /// and repeated on the others, and it is dialled again until it is back.
    pub fn dial(
        &self,
        producer: &Producer,
        mut candidates: Vec<Rail>,
        fabric: Arc<dyn Fabric>,
    ) -> Spread {
        candidates.truncate(MAX_CANDIDATES);
        let bond = Bond::new(self.0.clone(), producer.host, candidates, fabric.shares_cards());
        let (bond, mut bonds) = (Arc::new(bond), self.0.bonds.lock());
        bonds.retain(|bond| bond.strong_count() > 0);
        bonds.push(Arc::downgrade(&bond));
        Spread::new(bond, producer, fabric)
    }

    /// Each producer's rails, and then the cards that have none.
    pub(crate) fn statuses(&self) -> Vec<RailStatus> {
        let mut rails = Vec::from_iter(self.bonds().iter().flat_map(|bond| bond.statuses()));
        for local in &*self.0.local_ends.lock() {
            if rails.iter().all(|rail| rail.local != *local) {
                rails.push(RailStatus::new(&self.0.transport, local, RailState::Unused));
            }
        }
        rails
    }

    pub(crate) fn are_of(&self, transport: &str) -> bool {
        *self.0.transport == *transport
    }

    /// The rails of the latest connection to `host`, once its pairs have had time to connect.
    pub(crate) async fn survey(&self, host: IpAddr) -> Vec<RailStatus> {
        let Some(bond) = self.bonds().into_iter().rfind(|bond| bond.host == host) else {
            return Vec::new();
        };
        let _ = tokio::time::timeout(bond.patience(), bond.settled()).await;
        bond.statuses()
    }

    fn bonds(&self) -> Vec<Arc<Bond>> {
        self.0.bonds.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
