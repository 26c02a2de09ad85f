//! Reads over rails that a test breaks. Real links are broken in `tests/processes`.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::*;
use crate::memory::{Place, RegionInfo};
use crate::telemetry::{FALLBACKS, RAIL_BYTES, RAIL_FAILURES, RAIL_JOINS};
use crate::transfer::{Batch, Ends, Shape, Transfer};
use crate::transport::{Caller, GrantId, Read};

const PAGE_BYTES: u64 = 64 << 10;
const PAGES: u64 = 200;

#[derive(Clone, Debug, PartialEq)]
enum Mode {
    Works,
    Fails(TransportError),
    /// It says nothing, and keeps the right to write, as a card does that has lost its link.
    Hangs,
    Condemns,
}

/// Card `n` of this node is joined to card `n` of the producer, and to no other.
struct Cables {
    candidates: Vec<[usize; 2]>,
    modes: Mutex<Vec<Mode>>,
    /// How often each page has landed.
    landed: Mutex<Vec<u32>>,
    hanging: Mutex<Vec<Read>>,
    connections: AtomicUsize,
}

struct Cable(Arc<Cables>, usize);

#[async_trait]
impl Fabric for Arc<Cables> {
    async fn connect(&self, rail: usize) -> Result<Arc<dyn Connection>, TransportError> {
        let [local, remote] = self.candidates[rail];
        let mode = self.modes.lock()[local].clone();
        match mode {
            Mode::Fails(error) => Err(error),
            Mode::Works if local == remote => {
                self.connections.fetch_add(1, Ordering::Relaxed);
                Ok(Arc::new(Cable(self.clone(), local)))
            }
            _ => Err(TransportError::failed(format!("no way to {remote}"))),
        }
    }

    fn target_lens(&self) -> Vec<u64> {
        vec![PAGES * PAGE_BYTES]
    }
}

#[async_trait]
impl Connection for Cable {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        yield_now().await;
        let Self(cables, card) = self;
        let mode = cables.modes.lock()[*card].clone();
        if let Mode::Fails(error) = mode {
            return Err(error);
        } else if mode == Mode::Condemns {
            read.condemn();
            return Err(TransportError::failed("it is forged"));
        } else if mode == Mode::Hangs {
            cables.hanging.lock().push(read);
            return std::future::pending().await;
        }
        for run in read.transfer().runs() {
            let is_its = |other: &Read| other.transfer().runs().any(|it| it == run);
            assert!(!cables.hanging.lock().iter().any(is_its), "a part is repeated unfenced");
            cables.landed.lock()[(run.target.offset / PAGE_BYTES) as usize] += 1;
        }
        Ok(())
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

struct Nobody;

#[async_trait]
impl Caller for Nobody {
    async fn call(&self, _: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        unreachable!("rails say nothing to the producer")
    }
}

struct Rig {
    rails: Rails,
    cables: Arc<Cables>,
}

impl Rig {
    /// The producer lists its cards in the opposite order.
    fn new(cards: usize) -> Self {
        let pairs = (0..cards).flat_map(|local| (0..cards).rev().map(move |it| [local, it]));
        let cables = Cables {
            candidates: pairs.collect(),
            modes: vec![Mode::Works; cards].into(),
            landed: Mutex::default(),
            hanging: Mutex::default(),
            connections: AtomicUsize::new(0),
        };
        let rails = Rails::new("cable".into(), Arc::default(), Duration::from_millis(400));
        Self { rails, cables: Arc::new(cables) }
    }

    async fn connect(&self) -> Result<Arc<dyn Connection>, TransportError> {
        let region = RegionInfo { len: PAGES * PAGE_BYTES, place: Place::Host, elastic: false };
        let producer = Producer::new(Ipv4Addr::LOCALHOST.into(), vec![region], Arc::new(Nobody));
        let name = |[local, remote]: &[usize; 2]| Rail {
            local: format!("l{local}"),
            remote: format!("r{remote}"),
        };
        let candidates = self.cables.candidates.iter().map(name).collect();
        self.rails.connect(&producer, candidates, Arc::new(self.cables.clone())).await
    }

    async fn connect_all(&self) -> Arc<dyn Connection> {
        let connection = self.connect().await.unwrap();
        self.until(|rig| rig.states().iter().all(|it| *it == RailState::Up)).await;
        connection
    }

    fn set(&self, card: usize, mode: Mode) {
        self.cables.modes.lock()[card] = mode;
    }

    /// Succeeds only if every page has landed once.
    async fn read(&self, connection: &Arc<dyn Connection>) -> Result<(), TransportError> {
        *self.cables.landed.lock() = vec![0; PAGES as usize];
        let (read, mut fence) = Read::new(GrantId(1), pages(PAGES));
        connection.read(read).await?;
        assert!(fence.wait().now_or_never().is_some() && !fence.is_confirmed());
        assert_eq!(*self.cables.landed.lock(), [1; PAGES as usize]);
        Ok(())
    }

    fn states(&self) -> Vec<RailState> {
        self.rails.statuses().iter().map(|rail| rail.state).collect()
    }

    fn count(&self, name: &str, value: &str) -> u64 {
        let samples = self.rails.0.telemetry.samples().into_iter();
        let chosen =
            samples.filter(|it| it.name == name && it.labels.iter().any(|it| it.1 == value));
        chosen.map(|sample| sample.value).sum()
    }

    async fn until(&self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            sleep(Duration::from_millis(2)).await;
        }
    }
}

fn pages(count: u64) -> Transfer {
    let pages = (0..count).map(|n| Ends { source: n * PAGE_BYTES, target: n * PAGE_BYTES });
    let (bases, shape) = (vec![Ends::default()], Shape::contiguous(PAGE_BYTES));
    Transfer { batches: vec![Batch { bases, pages: pages.collect(), shape }] }
}

fn block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { timeout(Duration::from_secs(60), test).await }).unwrap();
}

fn cut() -> Mode {
    Mode::Fails(TransportError::failed("the cable is cut"))
}

#[test]
fn a_read_is_spread_over_the_pairs_that_connect_and_nothing_outlives_the_connection() {
    block_on(async {
        let rig = Rig::new(3);
        rig.rails.declare(&["l0".into(), "spare".into()]);
        assert_eq!(rig.states(), [RailState::Unused; 2]);
        rig.rails.declare(&[]);
        let connection = rig.connect_all().await;
        rig.read(&connection).await.unwrap();
        assert_eq!(connection.path().as_deref(), Some("3 rails"));
        for (card, rail) in rig.rails.statuses().into_iter().enumerate() {
            assert_eq!((&rail.local, rail.remote), (&format!("l{card}"), Some(format!("r{card}"))));
            assert!(rail.bytes > 0 && rail.bytes == rig.count(RAIL_BYTES, &rail.local));
        }
        assert_eq!(rig.count(RAIL_BYTES, "cable"), PAGES * PAGE_BYTES);
        drop(connection);
        rig.until(|rig| Arc::strong_count(&rig.cables) == 1 && rig.states().is_empty()).await;
    });
}

#[test]
fn a_rail_that_fails_is_counted_once_and_rejoins_without_a_read() {
    block_on(async {
        let rig = Rig::new(2);
        let connection = rig.connect_all().await;
        rig.set(1, cut());
        rig.read(&connection).await.unwrap();
        assert_eq!(rig.states(), [RailState::Up, RailState::Down]);
        assert_eq!(rig.rails.statuses()[1].cause.as_deref(), Some("the cable is cut"));
        assert_eq!([rig.count(RAIL_FAILURES, "l1"), rig.count(FALLBACKS, "cable")], [1, 1]);

        rig.set(1, Mode::Works);
        rig.until(|rig| rig.count(RAIL_JOINS, "l1") == 2).await;
        rig.read(&connection).await.unwrap();
        assert!(rig.count(RAIL_BYTES, "l1") > 0);
    });
}

#[test]
fn a_silent_rails_parts_are_repeated_only_once_fenced_and_in_the_end_it_is_given_up() {
    block_on(async {
        let rig = Rig::new(2);
        let connection = rig.connect_all().await;
        rig.set(0, Mode::Hangs);
        let are_recalled = |rig: &Rig| {
            let hanging = rig.cables.hanging.lock();
            !hanging.is_empty() && hanging.iter().all(Read::is_cancelled)
        };
        let mut reading = pin!(rig.read(&connection));
        tokio::select! {
            outcome = &mut reading => panic!("it ended with {outcome:?}, and a part is unfenced"),
            () = rig.until(are_recalled) => {}
        }
        assert!(timeout(Duration::from_millis(50), &mut reading).await.is_err());

        let letting_go = rig.until(|rig| {
            rig.cables.hanging.lock().retain(|read| !read.is_cancelled());
            false
        });
        let reads = async {
            reading.await.unwrap();
            while rig.count(RAIL_FAILURES, "l0") == 0 {
                rig.read(&connection).await.unwrap();
            }
        };
        tokio::select! { () = letting_go => {}, () = reads => {} }
        assert_eq!(rig.cables.connections.load(Ordering::Relaxed), 1);
    });
}

#[test]
fn rails_that_are_all_silent_are_left_to_the_engines_timeout() {
    block_on(async {
        let mut rig = Rig::new(2);
        Arc::get_mut(&mut rig.cables).unwrap().candidates.retain(|[ours, theirs]| ours == theirs);
        let connection = rig.connect_all().await;
        (0..2).for_each(|card| rig.set(card, Mode::Hangs));
        assert!(timeout(Duration::from_millis(300), rig.read(&connection)).await.is_err());
        assert!(rig.cables.hanging.lock().drain(..).all(|read| read.is_cancelled()));
        (0..2).for_each(|card| rig.set(card, Mode::Works));
        rig.read(&connection).await.unwrap();
        assert_eq!(rig.count(RAIL_FAILURES, "cable"), 0);
    });
}

#[test]
fn an_ended_grant_or_a_bad_read_costs_no_rail_and_the_last_rails_death_fails_the_read() {
    block_on(async {
        let rig = Rig::new(2);
        let connection = rig.connect_all().await;
        (0..2).for_each(|card| rig.set(card, Mode::Fails(TransportError::GrantEnded)));
        assert_eq!(rig.read(&connection).await, Err(TransportError::GrantEnded));
        rig.set(0, Mode::Works);
        rig.set(1, Mode::Condemns);
        assert_eq!(rig.read(&connection).await, Err(TransportError::failed("it is forged")));
        let (beyond, _fence) = Read::new(GrantId(1), pages(PAGES + 1));
        assert!(connection.read(beyond).await.unwrap_err().to_string().contains("reaches byte"));
        assert_eq!(rig.states(), [RailState::Up; 2]);

        (0..2).for_each(|card| rig.set(card, cut()));
        let error = rig.read(&connection).await.unwrap_err();
        assert!(error.to_string().contains("the cable is cut"), "{error}");
    });
}

#[test]
fn where_no_pair_connects_each_card_says_why_and_a_refusal_keeps_its_kind() {
    block_on(async {
        let (rig, refusal) = (Rig::new(2), TransportError::unusable("it cannot encrypt"));
        (0..2).for_each(|card| rig.set(card, Mode::Fails(refusal.clone())));
        assert_eq!(rig.connect().await.err(), Some(refusal));
        rig.set(0, cut());
        let message = "no rail connects (from l0: the cable is cut; from l1: it cannot encrypt)";
        assert_eq!(rig.connect().await.err(), Some(TransportError::failed(message)));
    });
}
