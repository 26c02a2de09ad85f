//! A pair of instances that is about to suffer, and a bystander that works with one of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::{Claim, Error, ErrorKind};
use kvferry_processes::host::{Order, Page, Reply};
use kvferry_processes::{Call, Flow, Held, Instance, Process, Setup, eventually};

/// A timeout that tests wait out.
pub const SHORT: Duration = Duration::from_secs(1);
/// A timeout that no test outlasts.
pub const NEVER: Duration = Duration::from_secs(3600);
/// More than can have been in flight at any one time.
pub const SOME: u64 = 10;

pub fn setup(transport: &str, timeouts: Duration) -> Setup {
    Setup::new(env!("CARGO_BIN_EXE_kvferry-processes"), &[transport]).timeouts(timeouts)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Producer,
    Consumer,
}

pub struct Scene {
    pub producer: Arc<Instance>,
    pub consumer: Arc<Instance>,
    bystander: Arc<Instance>,
    /// From the producer to the consumer.
    pub afflicted: Flow,
    /// Between the bystander and whichever of those is not the victim.
    pub healthy: Flow,
}

impl Scene {
    /// `start` makes each instance from its name and whether it is the victim.
    pub fn new(victim: Side, mut start: impl FnMut(&str, bool) -> Arc<Instance>) -> Self {
        let producer = start("producer", victim == Side::Producer);
        let consumer = start("consumer", victim == Side::Consumer);
        let bystander = start("bystander", false);
        let healthy = match victim {
            Side::Producer => Flow::endless(&bystander, &consumer),
            Side::Consumer => Flow::endless(&producer, &bystander),
        };
        let afflicted = Flow::endless(&producer, &consumer);
        Self { producer, consumer, bystander, afflicted, healthy }
    }

    pub fn instance(&self, side: Side) -> &Instance {
        if side == Side::Producer { &self.producer } else { &self.consumer }
    }

    /// A request that is sure to be caught by the fault.
    pub fn queue(&self) -> Queued {
        Queued::new(&self.producer, &self.consumer)
    }

    /// Waits until all work that began before now has ended, in every process but `silent`.
    pub fn outlast_work(&self, silent: Option<&Arc<Process>>) {
        let now = Instant::now();
        let processes = self.instances().into_iter().flat_map(|instance| instance.processes());
        for process in processes.filter(|it| !silent.is_some_and(|silent| Arc::ptr_eq(it, silent)))
        {
            eventually(&format!("{} ends its old work", process.name()), || {
                let (since, status) = (now.elapsed(), process.status().unwrap());
                let pulls = status.pulls.iter().map(|pull| pull.age);
                status.holds.iter().map(|hold| hold.age).chain(pulls).all(|age| age < since)
            });
        }
    }

    /// Sees both flows work, ends them, and finds nothing left. Returns the faults that they met.
    pub fn finish(mut self) -> Vec<String> {
        self.afflicted.await_loads(SOME);
        self.healthy.await_loads(SOME);
        let tallies = [self.afflicted.finish(), self.healthy.finish()];
        self.instances().iter().for_each(|instance| instance.drain());
        self.instances().iter().for_each(|instance| instance.finish());
        tallies.into_iter().flat_map(|tally| tally.last_fault).collect()
    }

    fn instances(&self) -> [&Instance; 3] {
        [&self.consumer, &self.bystander, &self.producer]
    }
}

/// A request that waits in its consumer's queue. Its lease never runs out, so whatever ends its hold
/// has noticed the fault.
pub struct Queued {
    pub held: Held,
    pub claimant: Claimant,
}

pub struct Claimant {
    pub claim: Claim,
    news: Call,
    pages: Vec<Page>,
    consumer: Arc<Instance>,
}

impl Queued {
    pub fn new(producer: &Instance, consumer: &Arc<Instance>) -> Self {
        let blocks = |instance: &Instance| instance.take_blocks(2).collect::<Vec<_>>();
        let (sources, targets) = (blocks(producer), blocks(consumer));
        let mut queued = None;
        eventually("a claim is kept", || {
            let held = producer.hold(&sources, NEVER).unwrap();
            let (_, news) = consumer.claim(&held.ticket).unwrap();
            if let Reply::Kept(claim) = news.next().unwrap() {
                let (pages, consumer) = (held.copied_to(&targets), consumer.clone());
                queued = Some(Self { held, claimant: Claimant { claim, news, pages, consumer } });
            } else {
                producer.tell(&Order::Withdraw(held.ticket.clone()));
                held.released().unwrap();
            }
            queued.is_some()
        });
        queued.unwrap()
    }
}

impl Claimant {
    /// Waits for word that the claim has failed.
    pub fn failure(&self) -> ErrorKind {
        match self.news.next().unwrap() {
            Reply::Failed(error) => error.kind(),
            reply => panic!("expected the claim to fail, and got {reply:?}"),
        }
    }

    /// Claims the ticket anew and pulls it, as a retried request would.
    pub fn retry(&self) -> Result<String, Error> {
        let (claim, _) = self.consumer.claim(self.claim.ticket()).unwrap();
        self.consumer.pull(&claim, self.pages.clone(), 0).ended().unwrap()
    }

    /// Pulls under the first claim.
    pub fn pull(&self) -> Result<String, Error> {
        self.consumer.pull(&self.claim, self.pages.clone(), 0).ended().unwrap()
    }
}
