//! Handoffs without end between two instances, and a count of how they ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvferry_engine::layout::BlockId;
use kvferry_engine::{ErrorKind, ReleaseCause};
use parking_lot::Mutex;

use crate::{Gone, Handoff, Instance, Outcome, Style, eventually};

/// Requests in flight.
const CLIENTS: usize = 3;
/// A client's blocks on each side. A request takes up to half, so that the rest show late writes.
const CLIENT_BLOCKS: u32 = 32;
/// So that a client does not spin while its peer is down.
const PAUSE_AFTER_FAULT: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_millis(100);

/// How handoffs have ended.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// All of them.
    pub handoffs: u64,
    /// Those whose bytes arrived and were right, by transport.
    pub loaded: BTreeMap<String, u64>,
    /// Those whose pull failed, by the kind of error.
    pub failed: BTreeMap<&'static str, u64>,
    /// Those whose hold ended, by cause.
    pub released: BTreeMap<&'static str, u64>,
    /// The last that ended in a way that its style does not explain.
    pub last_fault: Option<String>,
}

impl Tally {
    /// How many were loaded, over any transport.
    pub fn loads(&self) -> u64 {
        self.loaded.values().sum()
    }

    /// Returns whether the ending is a fault. `sharded` says that the producer has several ranks.
    fn record(
        &mut self,
        style: Style,
        outcome: Outcome,
        cause: Result<ReleaseCause, Gone>,
        sharded: bool,
    ) -> bool {
        use ReleaseCause::{GivenUp, Read, Withdrawn};
        let explained = match (style, &outcome, outcome.failure()) {
            // A claim that the pulls overtake is refused by one rank, and so released at another.
            (_, Outcome::Loaded(_), _) if sharded && cause == Ok(GivenUp) => true,
            (Style::Withdrawn(_), Outcome::Loaded(_), _) => matches!(cause, Ok(Read | Withdrawn)),
            // One rank's refusal makes the consumer let go at another, which may not have heard yet.
            (Style::Withdrawn(_), _, Some(ErrorKind::Withdrawn | ErrorKind::SpentTicket)) => {
                cause == Ok(Withdrawn)
            }
            (Style::Cancelled(_), _, Some(ErrorKind::Cancelled)) => {
                matches!(cause, Ok(Read | GivenUp))
            }
            (_, Outcome::Loaded(_), _) => cause == Ok(Read),
            (_, Outcome::Skipped, _) => cause == Ok(GivenUp),
            _ => false,
        };
        if !explained {
            self.last_fault = Some(format!("{style:?}: {outcome:?}, released as {cause:?}"));
        }
        self.handoffs += 1;
        match outcome {
            Outcome::Loaded(transport) => *self.loaded.entry(transport).or_default() += 1,
            Outcome::Failed(error) => *self.failed.entry(error.kind().name()).or_default() += 1,
            Outcome::Skipped | Outcome::Gone => {}
        }
        if let Ok(cause) = cause {
            *self.released.entry(cause.name()).or_default() += 1;
        }
        !explained
    }
}

/// Requests of every size and style from one producer to one consumer, several at a time.
pub struct Flow {
    shared: Arc<Shared>,
    idle: Vec<Client>,
    running: Vec<JoinHandle<Client>>,
}

struct Shared {
    producer: Arc<Instance>,
    consumer: Arc<Instance>,
    to_begin: AtomicU64,
    tally: Mutex<Tally>,
}

struct Client {
    sources: Vec<BlockId>,
    targets: Vec<BlockId>,
}

impl Flow {
    /// Takes its blocks on both sides, and begins nothing yet.
    pub fn new(producer: &Arc<Instance>, consumer: &Arc<Instance>) -> Self {
        let blocks = |instance: &Instance| instance.take_blocks(CLIENT_BLOCKS).collect();
        let client = |_| Client { sources: blocks(producer), targets: blocks(consumer) };
        let idle = (0..CLIENTS).map(client).collect();
        let (producer, consumer) = (producer.clone(), consumer.clone());
        let shared = Shared { producer, consumer, to_begin: 0.into(), tally: Mutex::default() };
        Self { shared: Arc::new(shared), idle, running: Vec::new() }
    }

    /// A flow that runs until it is told to [`finish`](Self::finish), and has loaded something.
    pub fn endless(producer: &Arc<Instance>, consumer: &Arc<Instance>) -> Self {
        let mut flow = Self::new(producer, consumer);
        flow.begin(u64::MAX);
        flow.await_loads(CLIENTS as u64);
        flow
    }

    /// Runs this many handoffs in the background.
    pub fn begin(&mut self, handoffs: u64) {
        self.shared.to_begin.store(handoffs, Ordering::Relaxed);
        for client in self.idle.drain(..) {
            let shared = self.shared.clone();
            self.running.push(std::thread::spawn(move || client.run(&shared)));
        }
    }

    /// Waits for the end of all that were asked for.
    pub fn join(&mut self) -> Tally {
        self.idle
            .extend(self.running.drain(..).map(|client| client.join().expect("a client failed")));
        self.tally()
    }

    /// Begins no more, and waits for the end of those in flight.
    pub fn finish(&mut self) -> Tally {
        self.shared.to_begin.store(0, Ordering::Relaxed);
        self.join()
    }

    /// The count so far.
    pub fn tally(&self) -> Tally {
        self.shared.tally.lock().clone()
    }

    /// Waits until the count of an endless flow is as `wanted`.
    #[track_caller]
    pub fn await_tally(&self, what: &str, wanted: impl Fn(&Tally) -> bool) {
        eventually(what, || {
            assert!(!self.running.iter().any(JoinHandle::is_finished), "a client failed");
            wanted(&self.tally())
        });
    }

    /// Waits until `count` more have been loaded.
    #[track_caller]
    pub fn await_loads(&self, count: u64) {
        let goal = self.tally().loads() + count;
        self.await_tally("more requests are loaded", |tally| tally.loads() >= goal);
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.shared.to_begin.store(0, Ordering::Relaxed);
        if std::thread::panicking() {
            eprintln!("{:?}", self.tally());
        }
    }
}

impl Client {
    fn run(mut self, Shared { producer, consumer, to_begin, tally }: &Shared) -> Self {
        let sharded = producer.processes().len() > 1;
        let (order, mut usual_time) = (Ordering::Relaxed, Duration::ZERO);
        while to_begin.fetch_update(order, order, |left| left.checked_sub(1)).is_ok() {
            fastrand::shuffle(&mut self.sources);
            fastrand::shuffle(&mut self.targets);
            let (blocks, style) =
                (fastrand::usize(1..=self.sources.len() / 2), any_style(usual_time));
            let (sources, targets) = (&self.sources[..blocks], &self.targets[..blocks]);
            let handoff = Handoff { from: (producer, sources), to: (consumer, targets) };
            let (began, (outcome, cause)) = (Instant::now(), handoff.run(style));
            if style == Style::Whole {
                usual_time = began.elapsed();
            }
            if tally.lock().record(style, outcome, cause, sharded) {
                std::thread::sleep(PAUSE_AFTER_FAULT);
            }
        }
        self
    }
}

/// Interruptions are spread over the time that a handoff takes, so that they meet its every stage.
fn any_style(usual_time: Duration) -> Style {
    let delay = usual_time.min(LONGEST_DELAY).mul_f64(fastrand::f64());
    match fastrand::u32(..10) {
        0 => Style::PartialHit,
        1 => Style::FullHit,
        2 => Style::GivenUp,
        3 => Style::Cancelled(delay),
        4 => Style::Withdrawn(delay),
        _ => Style::Whole,
    }
}
