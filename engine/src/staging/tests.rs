//! The producer's end, driven by hand. Whole pulls are tested in `transports/cuda`.

use std::future::Future;
use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;

use super::connection::{CHUNK_PAGES, StagedConnection};
use super::packing::{End, between_slots, packed};
use super::protocol::{Request, decode, encode};
use super::service::{Gatherer, StagedService};
use super::*;
use crate::config::ByteSize;
use crate::memory::copy;
use crate::transfer::{Axis, Batch, Ends, Shape, Transfer};
use crate::transport::{Board, Connection, Features, Grant, GrantId, Grants, Read, Service};

const SLOT_BYTES: u64 = 4096;
const OPEN: GrantId = GrantId(1);
const ENDING: GrantId = GrantId(2);
const LAPSING: GrantId = GrantId(3);

/// A hold on the first half of a cache of four slots.
#[derive(Clone, Copy)]
struct Hold {
    live: bool,
    lasts: bool,
}

impl Grants for Hold {
    fn get(&self, id: GrantId) -> Option<Arc<dyn Grant>> {
        let hold = Hold { live: id != ENDING, lasts: id == OPEN };
        [OPEN, ENDING, LAPSING].contains(&id).then(|| Arc::new(hold) as _)
    }

    fn board(&self) -> Option<&Board> {
        None
    }

    fn features(&self) -> Features {
        Features::ALL
    }
}

impl Grant for Hold {
    fn check(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let not_held = |_| TransportError::Failed("not held".into());
        transfer.check_source(&[2 * SLOT_BYTES]).map_err(not_held)
    }

    fn while_live(&self, copy: &mut dyn FnMut()) -> Result<(), TransportError> {
        self.live.then(copy).filter(|()| self.lasts).ok_or(TransportError::GrantEnded)
    }
}

struct Echo;

#[async_trait]
impl Service for Echo {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        Ok(request)
    }
}

fn stage(slots: usize, reclaim_after: Duration) -> Arc<Stage> {
    let options =
        StagingConfig { slots, slot_size: ByteSize(SLOT_BYTES), reclaim_after, pack_below: None };
    let cache = [Region::allocate(4 * SLOT_BYTES).unwrap()];
    let copier = Arc::new(JobPool::new(Workers::default(), "staging", WINDOW_CHUNKS));
    Arc::new(Stage::on_host(&cache, &options, &copier).unwrap())
}

struct Consumer(StagedService);

impl Consumer {
    fn of(stage: &Arc<Stage>) -> Self {
        let (grants, borrower) = (
            Arc::new(Hold { live: true, lasts: true }),
            stage.outgoing.new_borrower(Features::ALL).into(),
        );
        let gatherer = Some(Gatherer { stage: stage.clone(), grants, borrower });
        Self(StagedService { inner: Arc::new(Echo), gatherer, packer: None })
    }

    async fn ask(&self, loan: u64, grant: GrantId, chunk: Transfer) -> Result<u64, TransportError> {
        let request = Request::Gather { loan: GrantId(loan), grant, chunk };
        decode(&self.0.answer(encode(&request)?).await?)
    }

    async fn gather(&self, loan: u64) -> Result<u64, TransportError> {
        self.ask(loan, OPEN, run(0, 100)).await
    }

    async fn free(&self, loan: u64) -> bool {
        let request = encode(&Request::Free { loan: GrantId(loan) }).unwrap();
        decode(&self.0.answer(request).await.unwrap()).unwrap()
    }

    fn grant(&self, loan: u64) -> Option<Arc<dyn Grant>> {
        self.0.gatherer.as_ref().unwrap().borrower.get(GrantId(loan))
    }
}

fn run(source: u64, bytes: u64) -> Transfer {
    between_slots(Ends { source, target: 0 }, bytes)
}

fn block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await }).unwrap();
}

const NEVER: Duration = Duration::from_secs(3600);

#[test]
fn a_bad_request_is_refused_and_costs_no_slot() {
    block_on(async {
        let consumer = Consumer::of(&stage(1, NEVER));
        let mut endless = run(0, 0);
        endless.batches[0].shape.inner.count = u64::MAX;
        let outside_the_hold = run(2 * SLOT_BYTES, 1);
        for chunk in [run(0, SLOT_BYTES + 1), run(u64::MAX, 2), outside_the_hold, endless] {
            assert!(matches!(consumer.ask(0, OPEN, chunk).await, Err(TransportError::Failed(_))));
        }
        for grant in [ENDING, GrantId(9)] {
            assert_eq!(consumer.ask(0, grant, run(0, 1)).await, Err(TransportError::GrantEnded));
        }
        for bytes in [vec![], vec![9], vec![2, 0, 1, 0xFF, 0xFF, 0xFF, 0xFF, 0x0F]] {
            assert!(consumer.0.answer(bytes).await.is_err());
        }
        assert_eq!(consumer.gather(0).await, Ok(0));
    });
}

#[test]
fn what_was_copied_while_its_grant_lapsed_does_not_stay_in_the_slot() {
    block_on(async {
        let stage = stage(1, NEVER);
        stage.cache[0].write(0, &[7; 100]).unwrap();
        let refused = Consumer::of(&stage).ask(0, LAPSING, run(0, 100)).await;
        let mut left = [1; 100];
        stage.memory.read(0, &mut left).unwrap();
        assert_eq!((refused, left), (Err(TransportError::GrantEnded), [0; 100]));
    });
}

#[test]
fn a_loan_opens_its_own_bytes_to_its_own_consumer() {
    block_on(async {
        let stage = stage(2, NEVER);
        let (first, second) = (Consumer::of(&stage), Consumer::of(&stage));
        first.gather(0).await.unwrap();
        let offset = second.gather(7).await.unwrap();
        assert!(first.grant(7).is_none() && !first.free(7).await);
        let grant = second.grant(7).unwrap();
        assert_eq!(grant.check(&run(offset, 100)), Ok(()));
        for outside in [run(offset - 1, 1), run(offset + 1, 100), run(u64::MAX, 1)] {
            assert!(grant.check(&outside).is_err());
        }
        assert!(second.free(7).await && !second.free(7).await);
        assert_eq!(grant.while_live(&mut || unreachable!()), Err(TransportError::GrantEnded));
    });
}

#[test]
fn one_consumer_cannot_take_every_slot_or_use_a_number_twice() {
    block_on(async {
        let consumer = Consumer::of(&stage(16, NEVER));
        for loan in 0..8 {
            consumer.gather(loan).await.unwrap();
        }
        assert!(consumer.gather(0).await.unwrap_err().to_string().contains("in use"));
        assert!(consumer.gather(8).await.unwrap_err().to_string().contains("8 staging slots"));
        assert!(consumer.free(0).await);
    });
}

#[test]
fn a_slot_is_taken_from_a_stalled_consumer_only_when_another_waits() {
    block_on(async {
        let stage = stage(1, Duration::from_millis(4));
        let (stalled, other) = (Consumer::of(&stage), Consumer::of(&stage));
        stalled.gather(0).await.unwrap();
        tokio::time::sleep(Duration::from_millis(20)).await;
        let grant = stalled.grant(0).unwrap();
        other.gather(0).await.unwrap();
        assert_eq!(grant.while_live(&mut || unreachable!()), Err(TransportError::GrantEnded));
        assert!(!stalled.free(0).await && other.free(0).await);
    });
}

#[test]
fn a_consumer_that_goes_away_gives_its_slots_back_at_once() {
    block_on(async {
        let stage = stage(1, NEVER);
        for _ in 0..3 {
            assert_eq!(Consumer::of(&stage).gather(0).await, Ok(0));
        }
    });
}

#[test]
fn a_loan_that_is_freed_while_it_waits_keeps_no_slot() {
    block_on(async {
        let consumer = Consumer::of(&stage(1, NEVER));
        consumer.gather(0).await.unwrap();
        let free_both = async { (consumer.free(1).await, consumer.free(0).await) };
        let (gathered, lasted) = tokio::join!(biased; consumer.gather(1), free_both);
        assert!(gathered.is_err());
        assert_eq!(lasted, (false, true));
        assert_eq!(consumer.gather(2).await, Ok(0));
    });
}

/// Moves nothing, and notes how many runs each read has.
#[derive(Default)]
struct Counter(parking_lot::Mutex<Vec<u64>>);

#[async_trait]
impl Connection for Counter {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        self.0.lock().push(read.transfer().run_count());
        Ok(())
    }

    fn path(&self) -> Option<String> {
        None
    }
}

#[test]
fn tiny_pages_are_cut_by_their_number_although_they_fit_in_one_slot() {
    block_on(async {
        let cache = [Region::allocate(3 * CHUNK_PAGES).unwrap()];
        let copier = Arc::new(JobPool::new(Workers::default(), "staging", 1));
        let options = StagingConfig { slots: 1, ..StagingConfig::default() };
        let stage = Arc::new(Stage::on_host(&cache, &options, &copier).unwrap());
        let counter = Arc::new(Counter::default());
        let mut transfer = run(0, 1);
        transfer.batches[0].pages =
            (0..=2 * CHUNK_PAGES).map(|at| Ends { source: at, target: at }).collect();
        let (read, _fence) = Read::new(OPEN, transfer);
        let staged = StagedConnection::over(counter.clone(), None, Some(stage), true);
        assert_eq!(staged.read(read).await, Ok(()));
        assert_eq!(*counter.0.lock(), [CHUNK_PAGES, CHUNK_PAGES, 1]);
    });
}

#[test]
fn wrong_settings_are_named() {
    let fine = StagingConfig::default();
    assert_eq!(fine.check(), Ok(()));
    for (key, config) in [
        ("slots", StagingConfig { slots: 0, ..fine }),
        ("slot_size", StagingConfig { slot_size: ByteSize(u64::MAX), ..fine }),
        ("reclaim_after", StagingConfig { reclaim_after: Duration::ZERO, ..fine }),
    ] {
        assert!(config.check().unwrap_err().to_string().starts_with(&format!("`staging.{key}`")));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        ..ProptestConfig::default()
    })]

    #[test]
    fn going_through_a_slot_lands_the_same_bytes(
        counts in [1..4_u64, 1..4_u64],
        run_bytes in 1..8_u64,
        chunk_bytes in 1..300_u64,
    ) {
        let axis = |count, source, target| Axis { count, stride: Ends { source, target } };
        let shape = Shape { outer: axis(counts[0], 8, 30), inner: axis(counts[1], 40, 9), run_bytes };
        let base = |source, target| Ends::default().plus(Ends { source, target });
        let pages = vec![Ends { source: 200, target: 0 }, Ends { source: 0, target: 100 }];
        let batch = |at| Batch { bases: vec![base(at, at), base(1, at + 200)], pages: pages.clone(), shape };
        let whole = Transfer { batches: vec![batch(0), batch(400)] };

        let [source, slot, direct, staged] = [(); 4].map(|()| Region::allocate(1024).unwrap());
        source.write(0, &(0..1024).map(|n| (n % 251) as u8).collect::<Vec<_>>()).unwrap();
        copy(&whole, from_ref(&source), from_ref(&direct)).unwrap();
        for chunk in whole.chunks(chunk_bytes) {
            // The slot ends where its region does, so a gap in the packing is out of bounds.
            let offset = 1024 - chunk.bytes();
            copy(&packed(&chunk, End::Target, offset), from_ref(&source), from_ref(&slot)).unwrap();
            copy(&packed(&chunk, End::Source, offset), from_ref(&slot), from_ref(&staged)).unwrap();
        }
        let [direct, staged] = [direct, staged].map(|region| {
            let mut bytes = vec![0; 1024];
            region.read(0, &mut bytes).map(|()| bytes).unwrap()
        });
        prop_assert_eq!(direct, staged);
    }
}
