//! The same proofs through whole engines: a scheduler and ranks on each side, over the mock.

use std::time::Duration;

use kvferry_engine::layout::{BlockId, Wanted};
use kvferry_engine::memory::Cache;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{
    Digest, Engine, EngineConfig, Error, ErrorKind, Event, Offer, Pull, ReleaseCause, Role, Ticket,
};
use kvferry_mock::Mock;

use crate::elastic::Sparse;
use crate::fixture::{Side, Tensor};
use crate::oracle::{Handoff, assert_refused, poisoned};
use crate::random::{for_each_seed, handoff};

const PATIENCE: Duration = Duration::from_secs(60);

struct Instance {
    scheduler: Engine,
    ranks: Vec<Engine>,
    mock: Mock,
}

impl Instance {
    fn start(caches: &[Cache]) -> Self {
        let (mock, ranks) = (Mock::new(), caches.len() as u32);
        let start = |role, scheduler| {
            let mut config = EngineConfig::default();
            (config.scheduler, config.peer_timeout) = (scheduler, PATIENCE);
            let transports = TransportRegistry::default().with(mock.clone());
            Engine::builder(config).role(role).transports(transports).start().unwrap()
        };
        let scheduler = start(Role::Scheduler { ranks }, None);
        let rank = |(rank, cache): (u32, &Cache)| {
            let engine = start(Role::Rank { rank, ranks }, Some(scheduler.address().to_string()));
            engine.register(cache.clone()).unwrap();
            engine
        };
        let ranks = (0..).zip(caches).map(rank).collect();
        Self { scheduler, ranks, mock }
    }

    /// Pulls one offer into every rank, and returns the bytes that each moved.
    fn pull(
        &self,
        producer: &Self,
        tokens: u32,
        offered: &[Vec<BlockId>],
        wanted: &[Wanted],
    ) -> Vec<Result<u64, Error>> {
        self.load(&producer.offer(tokens, offered), wanted)
    }

    fn offer(&self, tokens: u32, offered: &[Vec<BlockId>]) -> Ticket {
        let offer = Offer::new("prefill-1", tokens, Digest::of(b"prompt"), offered.to_vec());
        self.scheduler.offer(offer).unwrap()
    }

    fn load(&self, ticket: &Ticket, wanted: &[Wanted]) -> Vec<Result<u64, Error>> {
        let claim = self.scheduler.claim("decode-1", ticket, ticket.digest()).unwrap();
        for rank in &self.ranks {
            rank.pull(Pull::new(&claim, wanted.to_vec())).unwrap();
        }
        let ending = |rank: &Engine| match rank.wait(PATIENCE) {
            Some(Event::Pulled { bytes, .. }) => Ok(bytes),
            Some(Event::Failed { error, .. }) => Err(error),
            other => panic!("a pull ended with {other:?}"),
        };
        self.ranks.iter().map(ending).collect()
    }

    /// Every rank, read or not, learns that the offer was read, under the producer's id.
    fn assert_released(&self) {
        for engine in self.ranks.iter().chain([&self.scheduler]) {
            match engine.wait(PATIENCE) {
                Some(Event::Released { request, cause: ReleaseCause::Read, .. }) => {
                    assert_eq!(&*request, "prefill-1");
                }
                other => panic!("an offer ended with {other:?}"),
            }
        }
    }
}

/// Runs `handoff` against a running producer, compares with the oracle, and returns the consumer.
fn verify(handoff: &Handoff, producer: &Instance) -> Instance {
    let ranks = handoff.consumer.ranks();
    let caches: Vec<_> = ranks.iter().map(poisoned).collect();
    let consumer = Instance::start(&caches);
    let endings = consumer.pull(producer, handoff.tokens, &handoff.offered, &handoff.wanted);
    for ((rank, cache), bytes) in ranks.iter().zip(&caches).zip(endings) {
        handoff.assert_pulled(rank, cache, bytes.unwrap());
    }
    consumer
}

#[test]
fn random_layouts_pull_exactly() {
    for_each_seed(0..20, |rng| {
        let handoff = handoff(rng);
        let producer = Instance::start(&handoff.producers());
        let _consumer = verify(&handoff, &producer);
        producer.assert_released();
    });
}

/// vllm#52234.
#[test]
fn a_ticket_used_twice_loads_neither_attention_nor_state() {
    let state = |name, layers| Tensor::state(name, 2, 8).layers(layers);
    let model = [
        Tensor::attention(2, 8).layers(0..1),
        state("a", 1..2),
        state("b", 2..3),
        state("c", 3..4),
    ];
    let side = || {
        let tables = model.chunks(1).flat_map(|tensor| Side::new(tensor, 1).tables).collect();
        Side { tables, ..Side::new(&model, 1) }
    };
    let handoff = Handoff::new(side(), side(), 40);
    let Handoff { tokens, offered, wanted, .. } = &handoff;
    let (producer, rank) = (Instance::start(&handoff.producers()), handoff.consumer.rank(0));
    let cache = poisoned(&rank);
    let consumer = Instance::start(std::slice::from_ref(&cache));
    let ticket = producer.offer(*tokens, offered);
    let bytes = consumer.load(&ticket, wanted).remove(0).unwrap();
    producer.assert_released();

    let reads = consumer.mock.reads().len();
    producer.offer(*tokens, offered);
    assert_refused(consumer.load(&ticket, wanted).remove(0), ErrorKind::SpentTicket, &["spent"]);
    assert_eq!(consumer.mock.reads().len(), reads);
    handoff.assert_pulled(&rank, &cache, bytes);
}

#[test]
fn replicas_that_nobody_reads_are_released_too() {
    let model = [Tensor::latent("mla", 1152)];
    let handoff = Handoff::new(Side::new(&model, 4), Side::new(&model, 1), 40);
    let producer = Instance::start(&handoff.producers());
    let consumer = verify(&handoff, &producer);
    assert_eq!(consumer.mock.reads().len(), 1);
    producer.assert_released();
}

#[test]
fn a_refusal_fails_one_peer_or_one_request_and_both_engines_serve_on() {
    let side = |head_bytes| Side::new(&[Tensor::attention(2, head_bytes)], 1);
    let handoff = Handoff::new(side(8), side(8), 40);
    let Handoff { tokens, offered, wanted, .. } = &handoff;
    let producer = Instance::start(&handoff.producers());
    let stranger = Instance::start(&[poisoned(&side(4).rank(0))]);
    let rank = handoff.consumer.rank(0);
    let cache = poisoned(&rank);
    let consumer = Instance::start(std::slice::from_ref(&cache));

    for (to, from) in [(&stranger, &producer), (&consumer, &stranger)] {
        let ending = to.pull(from, *tokens, offered, wanted).remove(0);
        assert_refused(ending, ErrorKind::Incompatible, &["head size", "8", "16"]);
    }
    let ending = consumer.pull(&producer, *tokens, &[vec![1, 0, 2]], wanted).remove(0);
    assert_refused(ending, ErrorKind::InvalidRequest, &["null block"]);

    let bytes = consumer.pull(&producer, *tokens, offered, wanted).remove(0);
    handoff.assert_pulled(&rank, &cache, bytes.unwrap());
}

#[test]
fn registering_and_pulling_touch_no_unmapped_page() {
    let sparse = Sparse::new();
    let [producer, consumer] = [&sparse.producer, &sparse.consumer]
        .map(|cache| Instance::start(std::slice::from_ref(cache)));
    consumer.pull(&producer, Sparse::TOKENS, &sparse.offered, &sparse.wanted).remove(0).unwrap();
    sparse.assert_pulled();
}
