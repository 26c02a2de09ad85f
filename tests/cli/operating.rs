//! `kvferry drain`, `release` and `status --ready`, and fingerprints in `status` and `doctor`.

use std::time::Duration;

use kvferry::model::{Arrangement, Deployment, Model};
use kvferry::{Config, Digest, Engine, Fingerprint, Offer, Role};

use crate::command::{Outcome, assert_mentions, eventually, kvferry};

fn solo() -> (Engine, String) {
    let model = Model::load("qwen3-0.6b", None).unwrap();
    let cache = Deployment::new(&model, Arrangement::default()).unwrap().allocate(0, 4).unwrap();
    let engine = Config::default().start(Role::Solo).unwrap();
    engine.register(cache).unwrap();
    let address = engine.address().to_string();
    (engine, address)
}

fn offer(request: &str) -> Offer {
    Offer::new(request, 9, Digest::of(b"prompt"), vec![vec![0]]).lease(Duration::from_secs(3600))
}

#[test]
fn drain_waits_for_the_last_hold_which_release_can_end() {
    let (engine, address) = solo();
    engine.offer(offer("stuck")).unwrap();
    assert_eq!(kvferry(&["status", &address, "--ready"]).succeeds(), "");
    assert_mentions(&kvferry(&["drain", &address, "--timeout", "1ms"]).fails(), &["has 1 hold"]);
    assert_mentions(&kvferry(&["status", &address, "--ready"]).fails(), &["is draining"]);
    assert_mentions(&kvferry(&["status", &address]).succeeds(), &["is draining", "stuck"]);
    assert!(engine.offer(offer("late")).is_err());

    kvferry(&["drain", &address, "--cancel"]).succeeds();
    std::thread::scope(|scope| {
        let draining = scope.spawn(|| kvferry(&["drain", &address]).succeeds());
        eventually("it drains", || engine.status().unwrap().draining.then_some(()));
        assert_mentions(&kvferry(&["release", &address, "stuc"]).fails(), &["no hold for `stuc`"]);
        assert_mentions(&kvferry(&["release", &address, "stuck"]).succeeds(), &["ended 1 hold"]);
        assert_mentions(&draining.join().unwrap(), &["has no holds"]);
    });
    kvferry(&["drain", &address, "--cancel"]).succeeds();
    engine.offer(offer("next")).unwrap();
}

#[test]
fn an_instance_whose_ranks_have_not_joined_is_not_ready() {
    let config: Config = "peer_timeout = '1s'".parse().unwrap();
    let scheduler = config.start(Role::Scheduler { ranks: 1 }).unwrap();
    let ready = kvferry(&["status", &scheduler.address().to_string(), "--ready"]).fails();
    assert_mentions(&ready, &["have not joined"]);
}

#[test]
fn status_shows_the_fingerprint_and_doctor_compares_two() {
    let ((prefill, peer), (decode, other)) = (solo(), solo());
    let weights = |digest| Fingerprint::new([("config.rope_theta", "1e4"), ("weights", digest)]);
    prefill.set_fingerprint(weights("a").unwrap()).unwrap();
    let short = weights("a").unwrap().to_string();
    assert_mentions(&kvferry(&["status", &peer]).succeeds(), &[&short, "weights a"]);
    let json = kvferry(&["status", &peer, "--json"]).json();
    assert_eq!(json["fingerprint"]["config.rope_theta"], "1e4");

    let doctor = || kvferry(&["doctor", "--peer", &peer, "--decode", &other]);
    decode.set_fingerprint(weights("a").unwrap()).unwrap();
    assert_mentions(&doctor().succeeds(), &[&short, "A pull would work"]);
    decode.set_fingerprint(weights("b").unwrap()).unwrap();
    assert_mentions(&doctor().is_refused(), &["`weights` is b here, but a there"]);
}
