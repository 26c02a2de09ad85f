//! Instances of a small model, in this process or in another.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use kvferry::layout::{BlockId, Wanted};
use kvferry::memory::Cache;
use kvferry::model::{self, Arrangement, Deployment, Model};
use kvferry::pattern::{self, Content};
use kvferry::{Config, Digest, Engine, Error, Event, Offer, Pull, PullId, Role, Ticket};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(120);

/// A transport, and how hard to drive it.
#[derive(Clone)]
pub struct Fabric {
    pub name: &'static str,
    pub options: Value,
    /// At 8 KiB each.
    pub tokens: u32,
    pub restarts: u64,
}

impl Fabric {
    /// Only this transport, and timeouts that a busy machine does not reach.
    pub fn settings(&self) -> Value {
        json!({
            "transports": [self.name],
            "allow_fallback": false,
            "transport": { self.name: self.options },
            "stable_pool": true,
            "lease": "10min",
            "peer_timeout": "1min",
            "stall_timeout": "1min",
            "fence_timeout": "1min",
        })
    }

    pub fn settings_with_tcp_behind(&self) -> Value {
        let mut settings = self.settings();
        settings["transports"] = json!([self.name, "tcp"]);
        settings["allow_fallback"] = true.into();
        settings
    }
}

pub fn model_config() -> Value {
    json!({
        "model_type": "llama",
        "num_hidden_layers": 4,
        "hidden_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "torch_dtype": "bfloat16",
    })
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn run(line: &str) {
    assert!(Command::new("sh").args(["-c", line]).status().unwrap().success(), "{line}");
}

/// Ranks first, since a scheduler waits for ranks that outlive it.
pub struct Instance {
    pub ranks: Vec<(Engine, Cache)>,
    scheduler: Engine,
    tables: Vec<Vec<BlockId>>,
    tokens: u32,
}

/// How a rank's pull ended: by which transport, or why not.
pub type Outcome = Result<String, Error>;

impl Instance {
    pub fn start(settings: &Value, arrangement: Arrangement, tokens: u32) -> Self {
        let model = Model::from_config(model_config(), None).unwrap();
        let deployment = Deployment::new(&model, arrangement).unwrap();
        let (ranks, pool_blocks) = (deployment.ranks(), deployment.pool_for(tokens));
        let mut config = Config::from_value(settings).unwrap();
        let scheduler = config.start(Role::Scheduler { ranks }).unwrap();
        config.engine.scheduler = Some(scheduler.address().to_string());
        let start = |rank| {
            let engine = config.start(Role::Rank { rank, ranks }).unwrap();
            let cache = deployment.allocate(rank, pool_blocks).unwrap();
            engine.register(cache.clone()).unwrap();
            (engine, cache)
        };
        let mut blocks: Vec<_> = deployment.usable_blocks(pool_blocks).collect();
        fastrand::Rng::with_seed(ranks.into()).shuffle(&mut blocks);
        let tables = deployment.tables(tokens, blocks).unwrap();
        Self { ranks: (0..ranks).map(start).collect(), scheduler, tables, tokens }
    }

    fn wanted(&self) -> Vec<Wanted> {
        model::wanted(&self.tables, 0..self.tokens)
    }

    pub fn fill(&self, seed: u64) {
        for (_, cache) in &self.ranks {
            pattern::fill(cache, &Content::uniform(seed), &self.wanted()).unwrap();
        }
    }

    #[track_caller]
    pub fn check(&self, seed: u64) {
        (0..self.ranks.len()).for_each(|rank| self.check_rank(rank, seed));
    }

    #[track_caller]
    pub fn check_rank(&self, rank: usize, seed: u64) {
        pattern::check(&self.ranks[rank].1, &Content::uniform(seed), &self.wanted()).unwrap();
    }

    /// Every offer is of the same blocks, so the one before must be over.
    pub fn offer(&self, seed: u64) -> Ticket {
        self.fill(seed);
        let offer = Offer::new("request", self.tokens, Digest::of(b""), self.tables.clone());
        self.scheduler.offer(offer).unwrap()
    }

    pub fn await_release(&self) {
        let event = self.scheduler.wait(PATIENCE);
        assert!(matches!(event, Some(Event::Released { .. })), "{event:?}");
    }

    pub fn begin_pull(&self, ticket: &Ticket) -> Vec<PullId> {
        let claim = self.scheduler.claim("request", ticket, Digest::of(b"")).unwrap();
        let pull =
            |(engine, _): &(Engine, _)| engine.pull(Pull::new(&claim, self.wanted())).unwrap();
        self.ranks.iter().map(pull).collect()
    }

    pub fn outcomes(&self) -> Vec<Outcome> {
        let outcome = |(engine, _): &(Engine, _)| match engine.wait(PATIENCE) {
            Some(Event::Pulled { transport, .. }) => Ok(transport),
            Some(Event::Failed { error, .. }) => Err(error),
            other => panic!("expected the end of a pull, got {other:?}"),
        };
        self.ranks.iter().map(outcome).collect()
    }

    /// Pulls, and checks the bytes and that every rank took `transport`.
    #[track_caller]
    pub fn pull(&self, ticket: &Ticket, seed: u64, transport: &str) {
        self.begin_pull(ticket);
        assert_eq!(self.outcomes(), vec![Ok(transport.to_owned()); self.ranks.len()]);
        self.check(seed);
    }

    pub fn fallbacks_from(&self, transport: &str) -> u64 {
        self.ranks[0].0.counter("kvferry_fallbacks_total", &[("transport", transport)])
    }
}

/// A producer of one rank in a process of its own, which is killed when this is dropped.
pub struct Remote {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Remote {
    pub fn start(fabric: &Fabric) -> Self {
        Self::start_with(&fabric.settings(), fabric.tokens, &[])
    }

    pub fn start_with(settings: &Value, tokens: u32, environment: &[(&str, &str)]) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "producer", "--ignored", "--nocapture"])
            .env("PRODUCER", json!([settings, tokens]).to_string())
            .envs(environment.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Offers once for each seed on standard input.
    pub fn play() {
        let (settings, tokens) = serde_json::from_str(&std::env::var("PRODUCER").unwrap()).unwrap();
        let instance = Instance::start(&settings, Arrangement::default(), tokens);
        for seed in std::io::stdin().lines() {
            println!("\nticket {}", instance.offer(seed.unwrap().parse().unwrap()));
            instance.await_release();
        }
    }

    pub fn offer(&mut self, seed: u64) -> Ticket {
        writeln!(self.child.stdin.as_mut().unwrap(), "{seed}").unwrap();
        let mut lines = self.output.by_ref().lines().map(Result::unwrap);
        let ticket = lines.find_map(|line| line.strip_prefix("ticket ").map(str::parse));
        ticket.expect("the producer lives").unwrap()
    }

    pub fn signal(&self, name: &str) {
        run(&format!("kill -{name} {}", self.child.id()));
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
