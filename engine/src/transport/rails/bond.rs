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

use super::dealing::{Dealer, Need};
use super::pairing::{Pairing, State};
use super::{Book, Fabric, Rail};
use crate::telemetry::{RAIL_BYTES, RAIL_FAILURES, RAIL_JOINS, RailState, RailStatus};
use crate::transport::{Connection, Read, TransportError};

/// Longer than TCP takes to repeat a packet three times.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);

pub(super) struct Bond {
    book: Arc<Book>,
    pub host: IpAddr,
    rails: Vec<Rail>,
    inner: Mutex<Inner>,
    /// Tells of every rail that comes or goes, and of every dial that fails.
    changed: watch::Sender<()>,
}

struct Inner {
    pairing: Pairing,
    dealer: Dealer,
    records: Vec<Record>,
}

#[derive(Default)]
struct Record {
    /// Dropping the sender stops the parts that are under way.
    live: Option<(Arc<dyn Connection>, watch::Sender<()>)>,
    bytes: u64,
    failures: u64,
    trouble: Option<TransportError>,
}

/// One part's turn on a rail.
pub(super) struct Turn<'a> {
    bond: &'a Bond,
    rail: usize,
    connection: Arc<dyn Connection>,
    lost: watch::Receiver<()>,
    sent_at: Instant,
    flying_bytes: u64,
}

impl Bond {
    pub fn new(book: Arc<Book>, host: IpAddr, rails: Vec<Rail>) -> Self {
        let number = |rail: &Rail, name: fn(&Rail) -> &String| {
            rails.iter().take_while(|other| name(other) != name(rail)).count()
        };
        let ends = rails.iter().map(|it| [number(it, |it| &it.local), number(it, |it| &it.remote)]);
        let pairing = Pairing::new(Instant::now(), ends);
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
        let patience = self.book.stall_timeout;
        let outcome =
            match timeout(patience, AssertUnwindSafe(fabric.connect(rail)).catch_unwind()).await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(_)) => Err(TransportError::failed("connecting it panicked")),
                Err(_) => Err(TransportError::Failed(format!("no answer within {patience:?}"))),
            };
        let (now, Inner { pairing, dealer, records }) = (Instant::now(), &mut *self.inner.lock());
        match outcome {
            Ok(connection) if pairing.connected(now, rail) => {
                dealer.join(now, rail);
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

    /// Gives a rail to the part that `cut` makes of at most so many bytes, and whose size it returns.
    pub fn deal(&self, need: Need, cut: impl FnOnce(u64) -> u64) -> Option<Turn<'_>> {
        let (sent_at, mut inner) = (Instant::now(), self.inner.lock());
        let (rail, most_bytes) = inner.dealer.choose(sent_at, need)?;
        let (connection, lost) = inner.records[rail].live.as_ref()?;
        let (connection, lost) = (connection.clone(), lost.subscribe());
        let flying_bytes = cut(most_bytes);
        inner.dealer.sent(sent_at, rail, flying_bytes);
        Some(Turn { bond: self, rail, connection, lost, sent_at, flying_bytes })
    }

    /// How long a rail may deliver nothing. The others must have time left to take over.
    pub fn patience(&self) -> Duration {
        LONGEST_SILENCE.min(self.book.stall_timeout / 4)
    }

    /// Drops the rails that are silent, unless all are: that is more likely the producer.
    pub fn drop_silent_rails(&self) {
        let (now, patience, inner) = (Instant::now(), self.patience(), &mut *self.inner.lock());
        for rail in Vec::from_iter(inner.dealer.silent(now, patience)) {
            let another_serves =
                inner.dealer.silent(now, patience / 2).count() < inner.dealer.rails();
            if another_serves || inner.pairing.has_spare_for(rail) {
                let error = TransportError::Failed(format!("it moved nothing for {patience:?}"));
                self.lose(inner, rail, error);
            }
        }
    }

    fn lose(&self, inner: &mut Inner, rail: usize, error: TransportError) {
        let Rail { local, remote } = &self.rails[rail];
        let cause = format!("the rail from {local} to {remote:?} is down: {error}");
        self.book.telemetry.fallback(&self.book.transport, &cause);
        self.count(RAIL_FAILURES, rail, 1);
        inner.pairing.missed(Instant::now(), rail);
        inner.dealer.leave(rail);
        let record = &mut inner.records[rail];
        (record.live, record.trouble) = (None, Some(error));
        record.failures += 1;
        self.changed.send_replace(());
    }

    fn count(&self, name: &'static str, rail: usize, amount: u64) {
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

    /// For each of this node's cards, the rail that it is in, or last was, or could best be in.
    pub fn statuses(&self) -> Vec<RailStatus> {
        let Inner { pairing, dealer, records } = &*self.inner.lock();
        let of_card = |local: &String| {
            let pairs = (0..self.rails.len()).filter(|&pair| self.rails[pair].local == *local);
            let is_up = |pair| pairing.state(pair) == State::Up;
            let pair = pairs.clone().min_by_key(|&it| (!is_up(it), !pairing.has_been_up(it)))?;
            let state = match (pairing.state(pair), &records[pair].trouble) {
                (State::Up, _) => RailState::Up,
                (_, Some(_)) => RailState::Down,
                (State::Dialling { .. }, None) => RailState::Connecting,
                (State::Resting { .. }, None) => RailState::Unused,
            };
            let cause = records[pair].trouble.as_ref().filter(|_| state == RailState::Down);
            Some(RailStatus {
                peer: Some(self.host),
                remote: pairing.has_been_up(pair).then(|| self.rails[pair].remote.clone()),
                bytes: pairs.clone().map(|pair| records[pair].bytes).sum(),
                failures: pairs.map(|pair| records[pair].failures).sum(),
                bytes_per_second: dealer.rate(pair).map(|rate| rate as u64),
                cause: cause.map(ToString::to_string),
                ..RailStatus::new(&self.book.transport, local, state)
            })
        };
        let cards = BTreeSet::from_iter(self.rails.iter().map(|rail| &rail.local));
        cards.into_iter().filter_map(of_card).collect()
    }
}

impl Turn<'_> {
    /// Reads `part` on the rail, and gives the rail up if that fails.
    pub async fn read(mut self, part: Read) -> Result<(), TransportError> {
        let outcome = tokio::select! {
            biased;
            outcome = self.connection.read(part) => outcome,
            _ = self.lost.changed() => Err(TransportError::failed("its rail went down")),
        };
        let (Self { bond, rail, sent_at, .. }, inner) = (&self, &mut *self.bond.inner.lock());
        match &outcome {
            _ if self.is_lost() => {}
            Ok(()) => {
                let bytes = self.flying_bytes;
                inner.dealer.delivered(Instant::now(), *rail, bytes, *sent_at);
                inner.records[*rail].bytes += bytes;
                bond.count(RAIL_BYTES, *rail, bytes);
                self.flying_bytes = 0;
            }
            Err(TransportError::GrantEnded) => {}
            Err(error) => bond.lose(inner, *rail, error.clone()),
        }
        outcome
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
