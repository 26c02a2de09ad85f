//! A real engine in a second process goes away while its cache is being read.

use std::sync::Arc;
use std::time::Duration;

use kvferry_cuda::{CudaIpc, Device};
use kvferry_engine::layout::BlockId;
use kvferry_engine::memory::Cache;
use kvferry_engine::testing::conformance::{Pair, Subject};
use kvferry_engine::{Engine, Error};

use super::{device, second_process};
use crate::copies::reversed;
use crate::rig::*;
use crate::second_process::{Kind, SecondProcess};
use crate::{PATIENCE, contents, noise};

/// Many requests, so that some are being read at any moment.
const REQUESTS: u32 = 64;
const REQUEST_BLOCKS: u32 = 16;

/// An engine that pulls whole requests into the blocks that the producer has them in.
pub struct Consumer {
    pub engine: Engine,
    cache: Cache,
}

impl Consumer {
    pub const BLOCKS: u32 = REQUESTS * REQUEST_BLOCKS;

    pub fn new(engine: Engine, device: &Arc<Device>) -> Self {
        let region = || device.allocate(u64::from(Self::BLOCKS) * BLOCK_BYTES).unwrap();
        let cache = cache(layout(Order::HeadMajor, Self::BLOCKS), region);
        engine.register(cache.clone()).unwrap();
        Self { engine, cache }
    }

    /// Backwards, so that no two blocks make one piece.
    fn blocks(request: u32) -> Vec<BlockId> {
        (request * REQUEST_BLOCKS..(request + 1) * REQUEST_BLOCKS).rev().collect()
    }

    pub fn start_pulls(&self, producer: &SecondProcess, requests: std::ops::Range<u32>) {
        let tickets: Vec<_> =
            requests.clone().map(|it| producer.offer(&Self::blocks(it))).collect();
        for (request, ticket) in requests.zip(&tickets) {
            self.engine.pull(pull(&self.engine, ticket, &Self::blocks(request))).unwrap();
        }
    }

    pub fn pulled(&self) -> Result<String, Error> {
        pulled_within(&self.engine, PATIENCE).expect("the pull never ended")
    }

    /// How many requests hold the bytes that a producer made from `seed`.
    pub fn right_requests(&self, seed: u64) -> usize {
        let mut is_right = [true; REQUESTS as usize];
        for (layer, region) in (0..).zip(self.cache.regions()) {
            let (found, expected) = (contents(region), noise(seed + layer, region.info().len));
            let request_bytes = found.len() / is_right.len();
            let requests = found.chunks(request_bytes).zip(expected.chunks(request_bytes));
            is_right.iter_mut().zip(requests).for_each(|(right, (a, b))| *right &= a == b);
        }
        is_right.into_iter().filter(|right| *right).count()
    }

    /// Pulls one request, checks it, and returns the transport's name.
    pub fn pull_one(&self, producer: &SecondProcess, seed: u64) -> String {
        self.start_pulls(producer, 0..1);
        let transport = self.pulled().unwrap();
        assert_eq!(self.right_requests(seed), 1);
        transport
    }
}

/// Each round also shows that the one before has left the consumer's context alive.
fn check_ending(kind: Kind, end: impl Fn(&SecondProcess)) {
    let consumer = Consumer::new(engine(config(), CudaIpc), &device());
    let mut was_cut_short = false;
    for seed in (0..20).map(|round| round * u64::from(LAYERS)) {
        let producer = second_process();
        producer.start_engine(kind, &["cuda_ipc"], seed);
        assert_eq!(consumer.pull_one(&producer, seed), "cuda_ipc");
        if was_cut_short {
            return;
        }
        consumer.start_pulls(&producer, 1..REQUESTS);
        let first = consumer.pulled();
        end(&producer);
        let endings = [first].into_iter().chain((2..REQUESTS).map(|_| consumer.pulled()));
        let successes = 1 + endings.filter(Result::is_ok).count();
        assert!(consumer.right_requests(seed) >= successes, "wrong bytes passed as a success");
        was_cut_short = successes < REQUESTS as usize;
    }
    panic!("every pull ended before its producer did");
}

#[test]
fn a_producer_that_is_killed_in_mid_read_fails_pulls_and_nothing_else() {
    check_ending(Kind::Ordinary, SecondProcess::kill);
    check_ending(Kind::Descriptor, SecondProcess::kill);
}

#[test]
fn a_producer_that_deregisters_and_frees_in_mid_read_fails_pulls_and_nothing_else() {
    check_ending(Kind::Ordinary, SecondProcess::deregister_and_free);
    check_ending(Kind::Descriptor, SecondProcess::deregister_and_free);
}

/// `cuda.h` does not say what such a read does, and a fault would end the consumer's context.
#[test]
fn the_memory_of_a_producer_that_has_been_dead_for_a_while_can_still_be_read() {
    for kind in [Kind::Ordinary, Kind::Descriptor] {
        let (peer, device) = (second_process(), device());
        let subject = Subject::new(CudaIpc).allocator(move |bytes| device.allocate(bytes).unwrap());
        let subject = subject.producer(peer.subject(kind));
        subject.run(async {
            let pair = Pair::start(&subject, &[1 << 20]).await;
            peer.kill();
            // The driver cleans up after a process in its own time.
            std::thread::sleep(Duration::from_secs(1));
            pair.read_and_check(&reversed(1024, 1024), "by the kernel").await;
            pair.read_and_check(&reversed(2, 512 << 10), "by the copy engines").await;
        });
    }
}
