//! Drives one set of queue pairs: reads take turns to post, and the first error ends them all.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, io};

use kvferry_engine::memory::DeviceMemory;
use kvferry_engine::transport::Read;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};

use crate::pack::{Chain, Cursor, Packer};
use crate::sys::{Completion, Queues};

/// How long to poll for a completion before sleeping: a few round trips, and a few wake-ups' cost.
const SPIN: Duration = Duration::from_micros(100);
/// How often a link that is waiting for its peer looks for cancelled reads.
const CANCEL_CHECK: Duration = Duration::from_millis(10);
/// How long a cancelled read's requests may take to land before the link is broken to stop them.
const CANCEL_GRACE: Duration = Duration::from_secs(1);
/// How long the card may take to flush. Destroying the queue pairs then fences what is left.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// Why a read did not land.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// The peer or the network failed. New queue pairs may work.
    Lost(String),
    /// A key or an address was refused, or the GPU failed.
    Refused(String),
    /// The link was broken to stop another read.
    Fenced,
    Cancelled,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lost(cause) | Self::Refused(cause) => cause,
            Self::Fenced => "the peer left a cancelled read unanswered",
            Self::Cancelled => "the read was cancelled",
        })
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Lost(format!("the device failed: {cause}"))
    }
}

/// The link ends when the last of these is dropped.
#[derive(Clone)]
pub(crate) struct LinkHandle {
    /// The engine bounds pulls, and with them this queue.
    jobs: mpsc::UnboundedSender<Job>,
    fault: Arc<OnceLock<Fault>>,
}

impl LinkHandle {
    /// The transfer must be in bounds. When this fails, none of its requests is still under way.
    pub async fn read(&self, read: Read) -> Result<(), Fault> {
        let (landed, outcome) = oneshot::channel();
        let bytes_left = read.transfer().bytes().into();
        let _ = self.jobs.send(Job { read: read.clone(), bytes_left, landed });
        outcome
            .await
            .map_err(|_| self.fault().filter(|_| !read.is_cancelled()).unwrap_or(Fault::Cancelled))
    }

    /// What broke the link, if it is broken.
    pub fn fault(&self) -> Option<Fault> {
        self.fault.get().cloned()
    }
}

/// A read. Each of its chains shares it, so it is given back when the last has ended.
struct Job {
    read: Read,
    bytes_left: AtomicU64,
    landed: oneshot::Sender<()>,
}

impl Job {
    fn is_abandoned(&self) -> bool {
        self.read.is_cancelled() || self.landed.is_closed()
    }

    /// A completion does not show that a GPU's kernels see the bytes, so the last count only
    /// after a flush.
    fn credit(&self, bytes: u64, gpu: Option<&dyn DeviceMemory>) -> Result<(), Fault> {
        if let Some(gpu) = gpu.filter(|_| self.bytes_left.load(Ordering::Relaxed) == bytes) {
            gpu.flush_remote_writes().map_err(|cause| {
                Fault::Refused(format!("cannot flush the card's writes to the GPU: {cause}"))
            })?;
        }
        self.read.advance(bytes);
        self.bytes_left.fetch_sub(bytes, Ordering::Relaxed);
        Ok(())
    }

    fn release(self: Arc<Self>) {
        if let Some(Self { read, bytes_left, landed }) = Arc::into_inner(self)
            && bytes_left.into_inner() == 0
        {
            drop(read);
            let _ = landed.send(());
        }
    }
}

/// A chain that the card has.
struct Posted {
    job: Arc<Job>,
    at: Instant,
    requests: usize,
    payload_bytes: u64,
    wire_bytes: u64,
}

/// What one queue pair has, in the order in which it completes.
#[derive(Default)]
struct SendQueue {
    chains: VecDeque<Posted>,
    requests: usize,
}

pub(crate) struct Link {
    channel: AsyncFd<OwnedFd>,
    queues: Queues,
    send_queues: Vec<SendQueue>,
    jobs: mpsc::UnboundedReceiver<Job>,
    turns: VecDeque<(Arc<Job>, Cursor)>,
    packer: Packer,
    gpu: Option<Arc<dyn DeviceMemory>>,
    window_bytes: u64,
    posted_bytes: u64,
    fault: Arc<OnceLock<Fault>>,
    chain: Chain,
    completions: Vec<Completion>,
}

impl Link {
    pub fn new(
        queues: Queues,
        packer: Packer,
        window_bytes: u64,
        gpu: Option<Arc<dyn DeviceMemory>>,
    ) -> io::Result<(Self, LinkHandle)> {
        let (sender, jobs) = mpsc::unbounded_channel();
        let handle = LinkHandle { jobs: sender, fault: Arc::default() };
        let link = Self {
            channel: queues.channel()?,
            send_queues: queues.numbers().iter().map(|_| SendQueue::default()).collect(),
            queues,
            jobs,
            turns: VecDeque::new(),
            packer,
            gpu,
            window_bytes,
            posted_bytes: 0,
            fault: handle.fault.clone(),
            chain: Chain::default(),
            completions: Vec::new(),
        };
        Ok((link, handle))
    }

    pub async fn run(mut self) {
        if let Err(fault) = self.serve().await {
            let _ = self.fault.set(fault);
        }
        if let Err(cause) = self.drain().await {
            tracing::debug!(%cause, "cannot drain the queue pairs");
        }
    }

    /// Returns when the handles are gone.
    async fn serve(&mut self) -> Result<(), Fault> {
        let (mut moved_at, mut checked_at) = (Instant::now(), Instant::now());
        loop {
            while let Ok(job) = self.jobs.try_recv() {
                self.admit(job);
            }
            let now = Instant::now();
            if now - checked_at >= CANCEL_CHECK {
                self.drop_abandoned(now)?;
                checked_at = now;
            }
            if self.reap()? | self.post(now)? {
                moved_at = Instant::now();
            }
            let busy = self.posted_bytes > 0;
            if busy && moved_at.elapsed() < SPIN {
                tokio::task::yield_now().await;
                continue;
            }
            if busy {
                self.queues.arm()?;
                if self.reap()? {
                    moved_at = Instant::now();
                    continue;
                }
            }
            tokio::select! {
                job = self.jobs.recv() => match job {
                    Some(job) => self.admit(job),
                    None => return Ok(()),
                },
                ready = self.channel.readable(), if busy => ready?.clear_ready(),
                () = tokio::time::sleep(CANCEL_CHECK), if busy => {}
            }
        }
    }

    fn admit(&mut self, job: Job) {
        let (cursor, job) = (Cursor::new(job.read.clone()), Arc::new(job));
        if cursor.is_done() { job.release() } else { self.turns.push_back((job, cursor)) }
    }

    fn drop_abandoned(&mut self, now: Instant) -> Result<(), Fault> {
        self.turns.retain(|(job, _)| !job.is_abandoned());
        let stuck = |chain: &Posted| now - chain.at > CANCEL_GRACE && chain.job.is_abandoned();
        // A thread that was held up finds old chains that have long completed.
        while self.reap()? {}
        let fence = self.send_queues.iter().flat_map(|queue| &queue.chains).any(stuck);
        if fence { Err(Fault::Fenced) } else { Ok(()) }
    }

    /// Gives each read in turn one chain on the emptiest queue pair, while there is room.
    fn post(&mut self, now: Instant) -> io::Result<bool> {
        let depth = self.queues.depth().requests;
        let (max_requests, mut posted) = (depth.min(Chain::MAX_REQUESTS), false);
        while self.posted_bytes < self.window_bytes
            && let Some((pair, queue)) =
                self.send_queues.iter_mut().enumerate().min_by_key(|(_, queue)| queue.requests)
            && queue.requests + max_requests <= depth
            && let Some((job, mut cursor)) = self.turns.pop_front()
        {
            if job.is_abandoned() {
                continue;
            }
            self.packer.fill(&mut self.chain, &mut cursor, max_requests);
            if !cursor.is_done() {
                self.turns.push_back((job.clone(), cursor));
            }
            let Chain { payload_bytes, wire_bytes, ref requests, .. } = self.chain;
            let requests = requests.len();
            // Recorded first, since part of a chain that is refused may be under way.
            queue.chains.push_back(Posted { job, at: now, requests, payload_bytes, wire_bytes });
            queue.requests += requests;
            self.posted_bytes += wire_bytes;
            self.queues.post(pair, &mut self.chain)?;
            posted = true;
        }
        Ok(posted)
    }

    /// Takes the completions that are ready, and says whether there were any.
    fn reap(&mut self) -> Result<bool, Fault> {
        self.completions.clear();
        self.queues.poll(&mut self.completions)?;
        for completion in &self.completions {
            if !completion.succeeded() {
                let cause = self.queues.describe(completion);
                let fault = if completion.may_pass() { Fault::Lost } else { Fault::Refused };
                // Before any read is given back, so that it finds out why.
                let _ = self.fault.set(fault(cause));
            }
            let queue = &mut self.send_queues[completion.pair];
            let Some(chain) = queue.chains.pop_front_if(|_| completion.ends_chain) else {
                continue;
            };
            queue.requests -= chain.requests;
            self.posted_bytes -= chain.wire_bytes;
            if completion.succeeded()
                && let Err(fault) = chain.job.credit(chain.payload_bytes, self.gpu.as_deref())
            {
                let _ = self.fault.set(fault);
            }
            chain.job.release();
        }
        self.fault.get().cloned().map_or(Ok(!self.completions.is_empty()), Err)
    }

    /// Has the card flush what is posted, and waits until it has.
    async fn drain(&mut self) -> io::Result<()> {
        self.queues.flush()?;
        let deadline = Instant::now() + FLUSH_PATIENCE;
        while self.posted_bytes > 0 && Instant::now() < deadline {
            // Errors are what is expected now.
            let _ = self.reap();
            if self.completions.is_empty() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.fault.get_or_init(|| Fault::Lost("the queue pairs were closed".into()));
        if let Err(cause) = self.queues.destroy()
            && self.posted_bytes > 0
        {
            tracing::error!(%cause, "the card can be neither drained nor stopped");
            // It may still write, so these reads are never given back.
            std::mem::forget(std::mem::take(&mut self.send_queues));
        }
    }
}
