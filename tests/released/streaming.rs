//! What the last release makes of offers that grow, and of keys. `tests/run released` runs it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use kvferry::model::{Arrangement, Deployment, Model, wanted};
use kvferry::pattern::{self, Content};
use kvferry::{
    Advance, Config, Digest, Engine, ErrorKind, Event, Meeting, Offer, ReleaseCause, Role, Whole,
};
use serde_json::{Value, json};

const TOKENS: u32 = 100;
const PATIENCE: Duration = Duration::from_secs(60);

/// The last release's `kvferry bench`, which is ended on drop.
struct OldBench(Child);

impl OldBench {
    fn start(args: &[&str]) -> Self {
        let release = std::env::var_os("KVFERRY_TEST_RELEASE").expect("the suite sets it");
        let mut command = Command::new(Path::new(&release).join("kvferry"));
        command.args(["bench", "--model=qwen3-0.6b", "--tokens=100", "--transport=tcp", "--json"]);
        Self(command.args(args).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn says(&mut self) -> Value {
        let line = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next();
        serde_json::from_str(&line.expect("it has said nothing").unwrap()).unwrap()
    }
}

impl Drop for OldBench {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn await_reader(engine: &Engine) {
    let deadline = Instant::now() + PATIENCE;
    while engine.status().unwrap().holds.iter().all(|hold| hold.grants == 0) {
        assert!(Instant::now() < deadline, "nobody has begun to pull");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// It plays `bench --listen`, whose tickets travel as the request id of a second hold.
#[test]
fn a_consumer_that_pulls_while_the_offer_grows_gets_the_whole_at_its_end() {
    let model = Model::load("qwen3-0.6b", None).unwrap();
    let model = Deployment::new(&model, Arrangement::default()).unwrap();
    let (engine, cache) =
        (Config::default().start(Role::Solo).unwrap(), model.allocate(0, 16).unwrap());
    engine.register(cache.clone()).unwrap();
    let (tables, title) =
        (model.tables(TOKENS, 1..16).unwrap(), format!("{}, 100 tokens", model.model()));
    let offer = |seed: u64| {
        pattern::poison(&cache, &wanted(&tables, 0..TOKENS)).unwrap();
        let digest = Digest::of(&seed.to_le_bytes());
        let ticket = engine.offer(Offer::growing("prefill", TOKENS, digest)).unwrap();
        let prompt = json!({ "seed": seed, "tokens": TOKENS });
        let notice = json!({ "bench": title, "prompt": prompt, "ticket": ticket }).to_string();
        (ticket, engine.offer(Offer::growing(notice, TOKENS, digest)).unwrap())
    };

    let mut consumer = OldBench::start(&["--rounds=1", "--connect", &engine.address().to_string()]);
    for seed in 0..3 {
        let (ticket, notice) = offer(seed);
        await_reader(&engine);
        for tokens in [32, 64, TOKENS] {
            pattern::fill(&cache, &Content::uniform(seed), &wanted(&tables, 0..tokens)).unwrap();
            engine.advance(&ticket, Advance::new(tokens, tables.clone())).unwrap();
        }
        engine.complete(&ticket, Whole::new(tables.clone()).attach(*b"token")).unwrap();
        for expected in [ReleaseCause::Read, ReleaseCause::Withdrawn] {
            let ending = engine.wait(PATIENCE);
            assert!(matches!(ending, Some(Event::Released { cause, .. }) if cause == expected));
            engine.withdraw(&notice);
        }
    }
    offer(3);
    let result = consumer.says();
    assert_eq!((&result["verified"], &result["checked_pulls"]), (&json!(true), &json!(2)));
}

#[test]
fn a_claim_by_key_on_such_a_producer_fails_by_name() {
    let mut producer = OldBench::start(&["--listen=127.0.0.1:0"]);
    let address = producer.says()["listening"].as_str().unwrap().parse().unwrap();
    let engine = Config::default().start(Role::Solo).unwrap();
    engine.claim_by_key("decode", &Meeting::at(address, "room"), Digest::of(b""), None).unwrap();
    let Some(Event::ClaimFailed { error, .. }) = engine.wait(PATIENCE) else { panic!("it stands") };
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    assert!(error.to_string().contains("have no keys"), "{error}");
}
