//! A process that embeds one engine, as an inference server would, and dies if it breaks a promise.

mod fixed;
mod orders;
mod pool;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use kvferry_engine::layout::{BlockId, Wanted};
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Claim, Digest, Engine, Event, Offer, Pull, PullId, Role, Ticket};
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};

pub use self::orders::{Load, Order, Reply, Source, Spec};
pub(crate) use self::pool::Pool;
pub use self::pool::{Geometry, Memory, Page};

/// The tag of a block whose pull has ended.
const RESTING: u64 = u64::MAX;

/// Carries out the orders on standard input, until one says to quit.
pub fn run(spec: &Spec) {
    begin(tracing::Level::ERROR);
    let (engine, pool) = start(spec);
    let (holds, claims, pulls, resting) = Default::default();
    let (role, block_tokens) = (spec.role, spec.geometry.block_tokens);
    let host = Mutex::new(Host {
        engine: &engine,
        role,
        block_tokens,
        pool,
        holds,
        claims,
        pulls,
        resting,
    });
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while let Some(event) = engine.wait(Duration::MAX) {
                let now = Instant::now();
                host.lock().hear(now, event);
            }
        });
        for line in std::io::stdin().lines() {
            match serde_json::from_str(&line.unwrap()).unwrap() {
                (_, Order::Quit) => break,
                (call, order) => host.lock().obey(call, order),
            }
        }
        engine.shutdown();
    });
    host.into_inner().finish();
}

/// Makes this process log from `level` on, and end with its parent or at a panic.
pub(crate) fn begin(level: tracing::Level) {
    // A stopped process would not notice that its pipe has closed.
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    // The engine survives its panics, and no test should.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
    let log = tracing_subscriber::fmt().with_max_level(level);
    log.with_writer(std::io::stderr).init();
}

pub(crate) fn transports() -> TransportRegistry {
    TransportRegistry::default().with(kvferry_shm::Shm).with(kvferry_tcp::Tcp)
}

/// An engine with its pool registered, unless it is a scheduler.
pub(crate) fn start(spec: &Spec) -> (Engine, Option<Pool>) {
    let builder = Engine::builder(spec.config.clone()).role(spec.role).transports(transports());
    let share = match spec.role {
        Role::Scheduler { .. } => None,
        Role::Rank { rank, ranks } => Some((rank, ranks)),
        _ => Some((0, 1)),
    };
    let pool = share.map(|(rank, ranks)| Pool::new(spec.geometry, spec.memory, rank, ranks));
    let engine = builder.start().unwrap();
    if let Some(pool) = &pool {
        engine.register(pool.cache.clone()).unwrap();
    }
    (engine, pool)
}

struct Host<'a> {
    engine: &'a Engine,
    role: Role,
    block_tokens: u32,
    pool: Option<Pool>,
    /// The calls whose offer has not ended.
    holds: HashSet<u64>,
    /// By call, until the producer answers.
    claims: HashMap<u64, Claim>,
    pulls: HashMap<u64, OpenPull>,
    /// Blocks that nothing may write.
    resting: HashSet<BlockId>,
}

struct OpenPull {
    id: PullId,
    began: Instant,
    watched: Vec<Page>,
}

impl Host<'_> {
    fn obey(&mut self, call: u64, order: Order) {
        let engine = self.engine;
        let reply = match order {
            Order::Address => Reply::Address(engine.address()),
            Order::Status => Reply::Status(engine.status().unwrap()),
            Order::Count(name) => Reply::Count(engine.counter(&name, &[])),
            Order::Offer(blocks, lease) => self.offer(call, blocks, lease),
            Order::Claim(ticket) => {
                let claim = self.claim(call, &ticket);
                self.claims.insert(call, claim.clone());
                Reply::Claimed(claim)
            }
            Order::Pull(load) => self.pull(call, load),
            order => {
                self.obey_plainly(order);
                Reply::Done
            }
        };
        say(call, &reply);
    }

    fn obey_plainly(&mut self, order: Order) {
        match order {
            Order::Fill(pages) => pages.into_iter().for_each(|page| self.pool().fill(page)),
            Order::Check(pages) => pages.into_iter().for_each(|page| self.check(page)),
            Order::Withdraw(ticket) => self.engine.withdraw(&ticket),
            Order::Release(claim) => {
                self.claims.retain(|_, open| open.id() != claim.id());
                self.engine.release(&claim);
            }
            Order::GiveUp(ticket) => self.engine.give_up(&ticket).unwrap(),
            Order::Cancel(call) => {
                if let Some(pull) = self.pulls.get(&call) {
                    self.engine.cancel(pull.id);
                }
            }
            order => unreachable!("{order:?} has an answer of its own"),
        }
    }

    fn offer(&mut self, call: u64, blocks: Vec<BlockId>, lease: Duration) -> Reply {
        // Every request has the same digest, so that only its hold tells one ticket from another.
        let (tokens, digest) = (self.tokens_in(blocks.len()), Digest::of(b"prompt"));
        let offer = Offer::new(call.to_string(), tokens, digest, vec![blocks]).lease(lease);
        self.holds.insert(call);
        let called = Instant::now();
        Reply::Offered(self.engine.offer(offer).unwrap(), called.elapsed())
    }

    fn claim(&self, call: u64, ticket: &Ticket) -> Claim {
        self.engine.claim(call.to_string(), ticket, ticket.digest()).unwrap()
    }

    fn pull(&mut self, call: u64, Load { source, pages, cached, watched }: Load) -> Reply {
        let blocks = pages.iter().map(|page| page.0).collect();
        let wanted = vec![Wanted::new(self.tokens_in(cached)..self.tokens_in(pages.len()), blocks)];
        let watched = if watched { pages[cached..].to_vec() } else { Vec::new() };
        watched.iter().for_each(|page| self.wake(page.0));

        let began = Instant::now();
        let claim = match source {
            Source::Claim(claim) => claim,
            Source::Ticket(ticket) => self.claim(0, &ticket),
        };
        let (pull, called) = (Pull::new(&claim, wanted), Instant::now());
        let (id, took) = (self.engine.pull(pull).unwrap(), called.elapsed());
        self.pulls.insert(call, OpenPull { id, began, watched });
        Reply::Issued(took)
    }

    fn hear(&mut self, now: Instant, event: Event) {
        let call_of = |request: &str| request.parse().unwrap();
        match event {
            Event::Released { request, hold, cause, .. } => {
                if self.holds.remove(&call_of(&request)) {
                    say(call_of(&request), &Reply::Released(cause));
                } else {
                    assert!(matches!(self.role, Role::Rank { .. }), "{hold:?} has ended twice");
                }
            }
            Event::Claimed { request, .. } => {
                if let Some(claim) = self.claims.remove(&call_of(&request)) {
                    say(call_of(&request), &Reply::Kept(claim));
                }
            }
            Event::ClaimFailed { request, error, .. } => {
                self.claims.remove(&call_of(&request));
                say(call_of(&request), &Reply::Failed(error));
            }
            Event::Pulled { pull, transport, .. } => {
                let (call, open) = self.end(pull);
                open.watched.iter().for_each(|page| self.check(*page));
                self.rest(&open.watched);
                say(call, &Reply::Pulled(transport, now - open.began));
            }
            Event::Failed { pull, error, .. } => {
                let (call, open) = self.end(pull);
                self.rest(&open.watched);
                say(call, &Reply::Failed(error));
            }
            event => panic!("{event:?}"),
        }
    }

    fn end(&mut self, pull: PullId) -> (u64, OpenPull) {
        let open = self.pulls.extract_if(|_, open| open.id == pull).next();
        open.unwrap_or_else(|| panic!("{pull:?} has ended twice"))
    }

    fn check(&self, page: Page) {
        assert!(self.pool().holds(page), "wrong bytes in {page:?}");
    }

    fn rest(&mut self, pages: &[Page]) {
        for &Page(block, _) in pages {
            self.pool().fill(Page(block, RESTING));
            self.resting.insert(block);
        }
    }

    fn wake(&mut self, block: BlockId) {
        let disturbed = self.resting.remove(&block) && !self.pool().holds(Page(block, RESTING));
        assert!(!disturbed, "block {block} was written after its pull had ended");
    }

    fn finish(mut self) {
        while let Some(event) = self.engine.poll() {
            self.hear(Instant::now(), event);
        }
        assert!(self.holds.is_empty(), "the offers {:?} never ended", self.holds);
        assert!(self.pulls.is_empty(), "the pulls {:?} never ended", self.pulls.keys());
        self.resting.clone().into_iter().for_each(|block| self.wake(block));
    }

    fn pool(&self) -> &Pool {
        self.pool.as_ref().expect("a scheduler has no blocks")
    }

    fn tokens_in(&self, blocks: usize) -> u32 {
        blocks as u32 * self.block_tokens
    }
}

fn say(call: u64, reply: &Reply) {
    println!("{}", serde_json::to_string(&(call, reply)).unwrap());
}
