//! Two ends of a transport, joined with no engine between them.

use std::sync::{Arc, Weak};

use super::{Subject, TestGrants, eventually};
use crate::memory::{self, Region};
use crate::transfer::Transfer;
use crate::transport::{
    Caller, Connection, Endpoint, GrantId, Producer, Read, Service, Transport, TransportError,
    async_trait,
};

/// A prime, so that no misplaced run of a test meets the bytes that it should have had.
const PATTERN_BYTES: usize = 65_521;

/// A started transport with registered memory. Its methods panic where the transport fails.
pub struct Side {
    /// The transport.
    pub transport: Arc<dyn Transport>,
    /// Its hold on the regions.
    pub endpoint: Arc<dyn Endpoint>,
    /// The registered memory.
    pub regions: Vec<Region>,
    /// The grants under which it serves.
    pub grants: Arc<TestGrants>,
    subject: Subject,
    /// Lives as long as a clone of what the transport was given.
    lent: Weak<()>,
}

impl Side {
    /// Starts the subject and registers regions of these lengths, filled from `seed`.
    pub fn start(subject: &Subject, region_lens: &[u64], seed: u64) -> Self {
        let regions: Vec<_> = region_lens.iter().map(|len| (subject.allocate)(*len)).collect();
        fill(&regions, seed);
        Self::over(subject, regions)
    }

    /// Starts the subject and registers `regions` as they are.
    pub fn over(subject: &Subject, regions: Vec<Region>) -> Self {
        let guard = Arc::new(());
        let guarded: Vec<_> = regions.iter().map(|region| region.guarded(guard.clone())).collect();
        let transport = subject.start().expect("the transport starts");
        let endpoint = transport.register(&guarded).expect("the transport registers memory");
        let (subject, lent) = (subject.clone(), Arc::downgrade(&guard));
        Self { transport, endpoint, regions, grants: Arc::default(), subject, lent }
    }

    /// A copy of each region.
    pub fn snapshot(&self) -> Vec<Region> {
        let copy = |region: &Region| {
            let len = region.info().len;
            let copy = [Region::allocate(len).expect("memory for a test")];
            memory::copy(&super::contiguous(0, 0, len), std::slice::from_ref(region), &copy)
                .unwrap();
            copy
        };
        self.regions.iter().flat_map(copy).collect()
    }

    /// Checks that the regions hold the same bytes as `expected`.
    #[track_caller]
    pub fn assert_holds(&self, expected: &[Region], when: &str) {
        let (mut found, mut wanted) = (vec![0; PATTERN_BYTES], vec![0; PATTERN_BYTES]);
        for (index, (region, expected)) in self.regions.iter().zip(expected).enumerate() {
            for (offset, len) in tiles(region) {
                region.read(offset, &mut found[..len]).unwrap();
                expected.read(offset, &mut wanted[..len]).unwrap();
                if found[..len] != wanted[..len] {
                    let right = found.iter().zip(&wanted).take_while(|(a, b)| a == b).count();
                    panic!("{when}: byte {} of region {index} is wrong", offset + right as u64);
                }
            }
        }
    }

    /// Opens a grant on all of the regions that does not end.
    pub fn grant_all(&self) -> GrantId {
        let lens = Region::lens(&self.regions);
        self.grants.open(&lens, u64::MAX)
    }

    /// A new service, and this side as a consumer is told of it.
    pub fn serve(&self) -> (Arc<dyn Service>, Producer) {
        let service = self.endpoint.serve(self.grants.clone()).expect("the transport serves");
        let regions = self.regions.iter().map(Region::info).collect();
        let caller = Arc::new(DirectCaller(Arc::downgrade(&service)));
        (service, Producer::new(self.subject.listen, regions, caller))
    }

    /// Connects to `producer`.
    pub async fn connect(&self, producer: &Self) -> Link {
        let (service, described) = producer.serve();
        let connection = self.endpoint.connect(described).await.expect("the transport connects");
        Link { connection, service, grant: producer.grant_all() }
    }

    /// Checks that the transport lets go of the memory and stops, once its links were dropped.
    pub async fn close(self) {
        drop(self.endpoint);
        eventually("the transport has dropped its regions", || self.lent.strong_count() == 0).await;
        self.transport.drain().await;
    }
}

fn tiles(region: &Region) -> impl Iterator<Item = (u64, usize)> {
    let len = region.info().len;
    (0..len).step_by(PATTERN_BYTES).map(move |at| (at, PATTERN_BYTES.min((len - at) as usize)))
}

fn fill(regions: &[Region], seed: u64) {
    let (mut rng, mut pattern) = (fastrand::Rng::with_seed(seed), vec![0; PATTERN_BYTES]);
    for region in regions {
        rng.fill(&mut pattern);
        tiles(region).for_each(|(offset, len)| region.write(offset, &pattern[..len]).unwrap());
    }
}

struct DirectCaller(Weak<dyn Service>);

#[async_trait]
impl Caller for DirectCaller {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        // A real call is never answered at once.
        tokio::task::yield_now().await;
        let gone = || TransportError::Failed("the control link is gone".into());
        self.0.upgrade().ok_or_else(gone)?.answer(request).await
    }
}

/// Both ends of one connection.
pub struct Link {
    /// The consumer's end.
    pub connection: Arc<dyn Connection>,
    /// The producer's end.
    pub service: Arc<dyn Service>,
    /// The grant that reads name; at first one on everything.
    pub grant: GrantId,
}

impl Link {
    /// Reads `transfer`, and waits for its fence.
    ///
    /// # Errors
    /// The transport's.
    pub async fn read(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let (read, mut fence) = Read::new(self.grant, transfer.clone());
        let result = self.connection.read(read).await;
        fence.wait().await;
        result
    }
}

/// A producer, a consumer and a connection between them.
pub struct Pair {
    /// The connection.
    pub link: Link,
    /// The side that is read.
    pub producer: Side,
    /// The side that is written.
    pub consumer: Side,
}

impl Pair {
    /// Joins two sides that each have regions of these lengths, filled differently.
    pub async fn start(subject: &Subject, region_lens: &[u64]) -> Self {
        let producer = Side::start(subject.producing(), region_lens, 1);
        let consumer = Side::start(subject, region_lens, 2);
        Self { link: consumer.connect(&producer).await, producer, consumer }
    }

    /// What the consumer's regions should hold after `transfers`.
    pub fn expected_after(&self, transfers: &[Transfer]) -> Vec<Region> {
        let expected = self.consumer.snapshot();
        for transfer in transfers {
            memory::copy(transfer, &self.producer.regions, &expected).unwrap();
        }
        expected
    }

    /// Reads `transfer`, and checks that exactly its bytes have changed, each to its source's.
    pub async fn read_and_check(&self, transfer: &Transfer, when: &str) {
        let expected = self.expected_after(std::slice::from_ref(transfer));
        assert_eq!(self.link.read(transfer).await, Ok(()), "{when}");
        self.consumer.assert_holds(&expected, when);
    }

    /// Replaces the connection with a new one.
    pub async fn reconnect(&mut self) {
        self.link = self.consumer.connect(&self.producer).await;
    }

    /// Checks that both sides let go of their memory and stop.
    pub async fn close(self) {
        drop(self.link);
        self.consumer.close().await;
        self.producer.close().await;
    }
}
