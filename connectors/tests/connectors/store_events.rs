//! What a store tells routers.

use std::collections::BTreeSet;

use kvferry_connectors::testing::{Host, Prompt, Setup};
use kvferry_connectors::{DiskConfig, MultiConnector, Request, StoreEvent, Tier};
use kvferry_engine::config::ByteSize;
use kvferry_engine::{Digest, Fingerprint};
use tempfile::tempdir;

use crate::tiers::{BLOCK_BYTES, by_tier, flush, store, text, weights};

/// Knows of a dense host only what its events say.
#[derive(Default)]
struct Router(BTreeSet<(Tier, Digest)>);

impl Router {
    fn hear(&mut self, host: &mut Host, finished: &Prompt) {
        for event in host.take_store_events() {
            match event {
                StoreEvent::Stored { request, tier, positions, .. } => {
                    assert_eq!(&*request, finished.id());
                    let mut hashes = positions.map(|at| finished.digest((at + 1) * 16).unwrap());
                    assert!(hashes.all(|hash| self.0.insert((tier, hash))), "announced twice");
                }
                StoreEvent::Removed { tier, hashes, .. } => {
                    assert!(hashes.iter().all(|hash| self.0.remove(&(tier, *hash))), "unannounced");
                }
                other => panic!("{other:?}"),
            }
        }
    }

    fn tokens(&self, prompt: &Prompt, tiers: &[Tier]) -> u32 {
        let has = |hash| tiers.iter().any(|tier| self.0.contains(&(*tier, hash)));
        (1..).map_while(|blocks| prompt.digest(blocks * 16).filter(|it| has(*it))).count() as u32
            * 16
    }
}

#[test]
fn a_router_that_follows_the_events_knows_what_each_request_will_hit() {
    let (folder, mut router) = (tempdir().unwrap(), Router::default());
    let store = store(25 * BLOCK_BYTES).disk(DiskConfig::new(folder.path(), ByteSize(640 << 10)));
    let stack = MultiConnector::new(vec![Box::new(store)]);
    let mut host = Host::start(&stack, Setup::dense(1)).unwrap();
    host.identify(&weights("first"));
    assert_eq!(host.take_store_events(), []);

    let (mut random, mut seen) = (fastrand::Rng::with_seed(3), BTreeSet::new());
    for round in 0..50 {
        let number = random.u32(..12);
        let mut prompt = Prompt::new(round.to_string(), text(number));
        if number % 3 == 0 {
            prompt = prompt.with_facets(Fingerprint::new([("adapter", "a")]).unwrap());
        }
        let expected =
            [&[Tier::Memory][..], &[Tier::Memory, Tier::Disk]].map(|it| router.tokens(&prompt, it));
        let [memory, disk, _] = by_tier(&host.serve(prompt.clone()));
        assert!(memory >= expected[0] && memory + disk == expected[1], "round {round}");
        seen.insert((memory > 0, disk > 0));
        router.hear(&mut host, &prompt);
        assert_eq!([Tier::Memory, Tier::Disk].map(|it| router.tokens(&prompt, &[it])), [160; 2]);
        flush(&mut host);
        router.hear(&mut host, &prompt);
    }
    assert_eq!(seen.len(), 4);
    assert!(router.0.iter().filter(|it| it.0 == Tier::Disk).count() < 120);
    host.reset();
    router.hear(&mut host, &Prompt::new("none", []));
    assert!(router.0.is_empty());
}
