//! One part's time on a rail.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::bond::Bond;
use super::dealing::Need;
use crate::telemetry::RAIL_BYTES;
use crate::transport::{Connection, Fence, Read, TransportError};

/// How often a part that is still under way is looked at.
const WATCH_PAUSE: Duration = Duration::from_millis(10);

/// What has become of a part.
pub(super) enum Landing {
    Delivered,
    /// It was overdue on this rail.
    Recalled(usize),
    /// Its rail has died.
    Lost(TransportError),
    /// No other rail would do better.
    Refused(TransportError),
}

pub(super) struct Turn<'a> {
    bond: &'a Bond,
    rail: usize,
    connection: Arc<dyn Connection>,
    lost: watch::Receiver<()>,
    sent_at: Instant,
    flying_bytes: u64,
}

impl<'a> Turn<'a> {
    /// Gives a rail to the part that `cut` makes of at most so many bytes, and whose size it returns.
    pub fn take(bond: &'a Bond, need: Need, cut: impl FnOnce(u64) -> u64) -> Option<Self> {
        let (sent_at, mut inner) = (Instant::now(), bond.inner.lock());
        let (rail, most_bytes) = inner.dealer.choose(sent_at, need)?;
        let (connection, lost) = inner.records[rail].live.as_ref()?;
        let (connection, lost) = (connection.clone(), lost.subscribe());
        let flying_bytes = cut(most_bytes);
        inner.dealer.sent(sent_at, rail, flying_bytes);
        Some(Self { bond, rail, connection, lost, sent_at, flying_bytes })
    }

    /// Reads `part` on the rail, and gives the rail up if that is why it fails. `recalls` says how
    /// often the part has been recalled, once the read has nothing else left to deal out.
    pub async fn read(
        mut self,
        part: Read,
        fence: &Fence,
        recalls: impl Fn() -> Option<u32>,
    ) -> Landing {
        let (connection, mut lost) = (self.connection.clone(), self.lost.clone());
        let outcome = tokio::select! {
            biased;
            outcome = connection.read(part) => outcome,
            _ = lost.changed() => Err(TransportError::failed("its rail went down")),
            () = self.watch(recalls) => return Landing::Recalled(self.rail),
        };
        let Self { bond, rail, sent_at, flying_bytes, .. } = self;
        let (is_lost, inner) = (self.is_lost(), &mut *bond.inner.lock());
        match outcome {
            Ok(()) if is_lost => Landing::Delivered,
            Ok(()) => {
                inner.dealer.delivered(Instant::now(), rail, flying_bytes, sent_at);
                inner.records[rail].bytes += flying_bytes;
                bond.count(RAIL_BYTES, rail, flying_bytes);
                self.flying_bytes = 0;
                Landing::Delivered
            }
            Err(error) if error == TransportError::GrantEnded || fence.is_condemned() => {
                Landing::Refused(error)
            }
            Err(error) => {
                if !is_lost {
                    bond.lose(inner, rail, error.clone());
                }
                Landing::Lost(error)
            }
        }
    }

    /// Returns once the part has been recalled.
    async fn watch(&mut self, recalls: impl Fn() -> Option<u32>) {
        while self.flying_bytes > 0 {
            sleep(WATCH_PAUSE).await;
            let Self { bond, rail, sent_at, flying_bytes, .. } = *self;
            let (now, inner) = (Instant::now(), &mut *bond.inner.lock());
            if !self.is_lost() {
                bond.check_silence(inner, rail);
            }
            let recall = |recalls| inner.dealer.recall(now, rail, flying_bytes, sent_at, recalls);
            if !self.is_lost() && recalls().is_some_and(recall) {
                self.flying_bytes = 0;
            }
        }
    }

    fn is_lost(&self) -> bool {
        self.lost.has_changed().is_err()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.flying_bytes > 0 && !self.is_lost() {
            self.bond.inner.lock().dealer.abandoned(self.rail, self.flying_bytes);
        }
    }
}
