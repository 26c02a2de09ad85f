//! The rails to one producer: dials them, keeps those that are up, and counts what they do.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep_until, timeout};

use super::dealing::Dealer;
use super::pairing::{Pairing, State};
use super::{Book, Fabric, Rail};
use crate::telemetry::{RAIL_FAILURES, RAIL_JOINS, RailState, RailStatus};
use crate::transport::{Connection, TransportError};

/// Longer than TCP takes to repeat a packet three times.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);

pub(super) struct Bond {
    book: Arc<Book>,
    pub host: IpAddr,
    rails: Vec<Rail>,
    pub inner: Mutex<Inner>,
    /// Tells of every rail that comes or goes, and of every dial that fails.
    changed: watch::Sender<()>,
}

pub(super) struct Inner {
    pairing: Pairing,
    pub dealer: Dealer,
    pub records: Vec<Record>,
}

#[derive(Default)]
pub(super) struct Record {
    /// Dropping the sender stops the parts that are under way.
    pub live: Option<(Arc<dyn Connection>, watch::Sender<()>)>,
    pub bytes: u64,
    failures: u64,
    trouble: Option<TransportError>,
}

impl Bond {
    pub fn new(book: Arc<Book>, host: IpAddr, rails: Vec<Rail>, shares_ends: bool) -> Self {
        let number = |rail: &Rail, name: fn(&Rail) -> &String| {
            rails.iter().take_while(|other| name(other) != name(rail)).count()
        };
        let ends = rails.iter().map(|it| [number(it, |it| &it.local), number(it, |it| &it.remote)]);
        let pairing = Pairing::new(Instant::now(), ends, shares_ends);
        let records = rails.iter().map(|_| Record::default()).collect();
        let inner = Inner { pairing, dealer: Dealer::default(), records }.into();
        Self { book, host, rails, inner, changed: watch::Sender::new(()) }
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Dials for as long as it is polled.
    pub async fn keep_connected(&self, fabric: &dyn Fabric) {
        let (mut dials, mut changes) = (FuturesUnordered::new(), self.changes());
        loop {
            let alarm = {
                let pairing = &mut self.inner.lock().pairing;
                let due = std::iter::from_fn(|| pairing.next_dial(Instant::now()));
                dials.extend(due.map(|rail| self.dial(fabric, rail)));
                pairing.alarm()
            };
            tokio::select! {
                Some(()) = dials.next() => {}
                _ = changes.changed() => {}
                () = sleep_until(alarm.unwrap_or_else(Instant::now).into()), if alarm.is_some() => {}
            }
        }
    }

    async fn dial(&self, fabric: &dyn Fabric, rail: usize) {
        let (start, patience) = (Instant::now(), self.book.stall_timeout);
        let outcome =
            match timeout(patience, AssertUnwindSafe(fabric.connect(rail)).catch_unwind()).await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(_)) => Err(TransportError::failed("connecting it panicked")),
                Err(_) => Err(TransportError::Failed(format!("no answer within {patience:?}"))),
            };
        let (now, Inner { pairing, dealer, records }) = (Instant::now(), &mut *self.inner.lock());
        match outcome {
            Ok(connection) if pairing.connected(now, rail) => {
                dealer.join(now, rail, now - start);
                records[rail].live = Some((connection, watch::Sender::new(())));
                self.count(RAIL_JOINS, rail, 1);
                if records[rail].failures > 0 {
                    let Rail { local, remote } = &self.rails[rail];
                    tracing::info!(
                        transport = &*self.book.transport,
                        local,
                        ?remote,
                        "a rail is back"
                    );
                }
            }
            Ok(_) => {}
            Err(error) => {
                pairing.missed(now, rail);
                records[rail].trouble = Some(error);
            }
        }
        self.changed.send_replace(());
    }

    /// How long a rail may deliver nothing. The others must have time left to take over.
    pub fn patience(&self) -> Duration {
        LONGEST_SILENCE.min(self.book.stall_timeout / 4)
    }

    /// Drops a rail that is silent, unless no other delivers either: that is more likely the producer.
    pub fn check_silence(&self, inner: &mut Inner, rail: usize) {
        let (now, patience) = (Instant::now(), self.patience());
        if !inner.dealer.is_silent(now, rail, patience) {
            return;
        }
        if inner.dealer.is_delivering(now, patience / 2) || inner.pairing.has_spare_for(rail) {
            self.lose(
                inner,
                rail,
                TransportError::Failed(format!("it moved nothing for {patience:?}")),
            );
        } else {
            inner.dealer.excuse(now - patience / 2);
        }
    }

    pub fn lose(&self, inner: &mut Inner, rail: usize, error: TransportError) {
        let Rail { local, remote } = &self.rails[rail];
        let cause = format!("the rail from {local} to {remote:?} is down: {error}");
        self.book.telemetry.fallback(&self.book.transport, &cause);
        self.count(RAIL_FAILURES, rail, 1);
        inner.pairing.lost(Instant::now(), rail, inner.dealer.leave(rail));
        let record = &mut inner.records[rail];
        (record.live, record.trouble) = (None, Some(error));
        record.failures += 1;
        self.changed.send_replace(());
    }

    pub fn count(&self, name: &'static str, rail: usize, amount: u64) {
        let labels = [("transport", &*self.book.transport), ("rail", &self.rails[rail].local)];
        self.book.telemetry.add(name, &labels, amount);
    }

    /// How many rails are up, and one of them.
    pub fn up(&self) -> Option<(usize, Arc<dyn Connection>)> {
        let inner = self.inner.lock();
        let (connection, _) = inner.records.iter().find_map(|record| record.live.as_ref())?;
        Some((inner.dealer.rails(), connection.clone()))
    }

    /// The cards on the side that has more.
    pub fn cards(&self) -> usize {
        let count =
            |name: fn(&Rail) -> &String| BTreeSet::from_iter(self.rails.iter().map(name)).len();
        count(|it| &it.local).max(count(|it| &it.remote))
    }

    /// Fails if no rail is up, and none is to be expected.
    pub fn check_hope(&self) -> Result<(), TransportError> {
        if self.inner.lock().pairing.is_exhausted() { Err(self.why_none_is_up()) } else { Ok(()) }
    }

    pub fn why_none_is_up(&self) -> TransportError {
        let inner = self.inner.lock();
        let mut troubles = inner.records.iter().map(|record| record.trouble.as_ref());
        // What every pair says alike is about the peer, and keeps its kind.
        if let Some(Some(first)) = troubles.next()
            && troubles.all(|trouble| trouble == Some(first))
        {
            return first.clone();
        }
        drop(inner);
        let causes = self.statuses().into_iter().map(|RailStatus { local, cause, .. }| {
            format!("from {local}: {}", cause.as_deref().unwrap_or("no answer"))
        });
        TransportError::Failed(format!("no rail connects ({})", Vec::from_iter(causes).join("; ")))
    }

    pub async fn settled(&self) {
        let mut changes = self.changes();
        while !self.inner.lock().pairing.is_settled() {
            let _ = changes.changed().await;
        }
    }

    /// The rails that are up. For a card that has none, the one that it last was or could best be in.
    pub fn statuses(&self) -> Vec<RailStatus> {
        let Inner { pairing, dealer, records } = &*self.inner.lock();
        let status = |pair: usize| {
            let (Rail { local, remote }, record) = (&self.rails[pair], &records[pair]);
            let state = match (pairing.state(pair), &record.trouble) {
                (State::Up, _) => RailState::Up,
                (_, Some(_)) => RailState::Down,
                (State::Dialling { .. }, None) => RailState::Connecting,
                (State::Resting { .. }, None) => RailState::Unused,
            };
            let cause = record.trouble.as_ref().filter(|_| state == RailState::Down);
            RailStatus {
                peer: Some(self.host),
                remote: pairing.has_been_up(pair).then(|| remote.clone()),
                bytes: record.bytes,
                failures: record.failures,
                bytes_per_second: dealer.rate(pair).map(|rate| rate as u64),
                cause: cause.map(ToString::to_string),
                ..RailStatus::new(&self.book.transport, local, state)
            }
        };
        let shown = |local: &String| {
            let pairs = (0..self.rails.len()).filter(|&pair| self.rails[pair].local == *local);
            let up = Vec::from_iter(pairs.clone().filter(|&it| pairing.state(it) == State::Up));
            let best = pairs.min_by_key(|&it| !pairing.has_been_up(it)).filter(|_| up.is_empty());
            up.into_iter().chain(best)
        };
        let cards = BTreeSet::from_iter(self.rails.iter().map(|rail| &rail.local));
        cards.into_iter().flat_map(shown).map(status).collect()
    }
}
