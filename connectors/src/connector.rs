//! The traits that a host calls and a connector implements.

use std::sync::Arc;

use kvferry_engine::memory::{Cache, DeviceEvent};
use kvferry_engine::{Error, Fingerprint};

use crate::{
    Allocation, Arrival, Completion, Finish, Finished, Instance, Message, Output, Params,
    PinChange, Progress, Request, Snapshot, Source, Stat, StoreEvent, Supply,
};

/// A configured connector that has started nothing yet.
///
/// The scheduler and each rank build the same one, and start their own side of it. Dropping a side
/// shuts it down.
pub trait Connector: Send + Sync {
    /// Labels its statistics and the tokens that it supplies.
    fn name(&self) -> &str;

    /// Whether it registers the cache's pages, so that an allocator must not remap them.
    fn pins_memory(&self) -> bool {
        true
    }

    /// Starts the side that lives in the scheduler.
    ///
    /// # Errors
    /// It cannot serve this instance, or cannot start.
    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SchedulerSide>, Error>;

    /// Starts the side that lives in one rank.
    ///
    /// # Errors
    /// It cannot serve this instance, or cannot start.
    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error>;
}

/// Decides what is loaded and saved. It sees block ids, never memory, and no call waits.
///
/// A connector that ignores a call says so in its own code. Only methods that are added later will
/// have defaults, so a wrapper should deny `clippy::missing_trait_methods`.
pub trait SchedulerSide: Send {
    /// A request has joined the queue. `params` come from its client and may be anything.
    fn arrived(&mut self, request: &dyn Request, params: &Params) -> Arrival;

    /// How many tokens it can add to the host's own prefix hit, which `have` gives per group.
    /// `None` means that it does not know yet: ask again later.
    ///
    /// The answer stands until the next call about this request.
    fn lookup(&mut self, request: &dyn Request, have: &[u32]) -> Option<Supply>;

    /// The request has its blocks. The host calls this even if it wants no tokens, so that what
    /// was kept for the request is let go.
    ///
    /// If it wants any, each rank reports one load, and the result says whose tokens they are.
    fn allocated(&mut self, request: &dyn Request, allocation: Allocation<'_>) -> Vec<Source>;

    /// A running request has lost its blocks. The step being built may already reuse them.
    fn preempted(&mut self, request: &str);

    /// A block has one of the request's earlier states by the end of the step being built, and
    /// nothing writes it again until it is freed. A connector that wants it asks for a
    /// [pin](Self::take_pins).
    ///
    /// A host calls this before that step's [`computed`](Self::computed), or before
    /// [`finished`](Self::finished). It may tell of one snapshot several times.
    fn snapshot_taken(&mut self, _request: &dyn Request, _snapshot: Snapshot) {}

    /// The step being built computes some of a request's tokens.
    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>);

    /// The request is over, at whatever stage. The result says when its blocks may be freed.
    ///
    /// Calling it again before the completion adds no second one.
    fn finished(&mut self, request: &dyn Request, finish: Finish<'_>) -> Finished;

    /// What every rank must be given with this step. The host keeps running steps, empty if need
    /// be, while it waits for any completion.
    ///
    /// # Errors
    /// The connector has failed for good.
    fn build_step(&mut self) -> Result<Message, Error>;

    /// The pins that have begun and ended since the last call, in order.
    ///
    /// A host that can keep pins calls this at start-up and after each `build_step` or
    /// `snapshot_taken`, before it frees any block, and keeps running steps while it has a pin. Any
    /// other host gets no streaming, and none of its snapshots is stored.
    fn take_pins(&mut self) -> Vec<PinChange> {
        Vec::new()
    }

    /// The host lacks about so many `blocks` for a request, so holds that only wait for a possible
    /// next turn should end. It says so at each step for as long as that lasts. The result is whether
    /// blocks are about to be freed, in which case it need preempt nothing.
    fn reclaim(&mut self, _blocks: u32) -> bool {
        false
    }

    /// What its stores have gained and lost since the last call, in order.
    ///
    /// A host that tells routers of this calls it at start-up, which turns the events on, and then
    /// after each step, while it still knows the requests that have finished.
    fn take_store_events(&mut self) -> Vec<StoreEvent> {
        Vec::new()
    }

    /// Takes one rank's report, before any completion that came with it.
    ///
    /// # Errors
    /// The report is not from this connector's worker side.
    fn absorb(&mut self, report: &Message) -> Result<(), Error>;

    /// Every rank has given this completion. One that it does not wait for is ignored.
    fn completed(&mut self, completion: &Completion);

    /// Forgets all KV that has been computed so far, as when the weights change: what is stored, on
    /// offer or claimed, and what running requests have. A load that is under way still ends.
    fn reset(&mut self);

    /// Says what computes the KV from now on. A host calls this before its first request, and
    /// after each [`reset`](Self::reset). Until then, a store uses neither its disk nor its peers.
    fn identify(&mut self, _fingerprint: &Fingerprint) {}

    /// The host has begun to pause, and waits for every request's blocks; or it has resumed.
    fn set_paused(&mut self, _paused: bool) {}

    /// What it has counted since it started.
    fn stats(&self) -> Vec<Stat>;
}

/// Moves one rank's bytes. A step is `begin_step`, `start_loads`, the forward pass, `start_saves`;
/// loads may also start after the forward pass.
///
/// A connector that ignores a call says so in its own code. Only methods that are added later will
/// have defaults, so a wrapper should deny `clippy::missing_trait_methods`.
pub trait WorkerSide: Send {
    /// Takes the rank's cache. The result is a report for the scheduler side, best delivered
    /// before the first step.
    ///
    /// # Errors
    /// The cache does not suit the connector, or one is registered already.
    fn register(&mut self, cache: Cache) -> Result<Message, Error>;

    /// Lets go of the cache, if it has one. Loads and saves that this ends still complete once.
    ///
    /// # Errors
    /// The connector has failed for good.
    fn deregister(&mut self) -> Result<(), Error>;

    /// Takes a step's metadata, before that step writes the cache. It may wait for local copies
    /// out of blocks that the step reuses, but never for the network.
    ///
    /// # Errors
    /// The metadata is not from this connector's scheduler side, or the connector has failed.
    fn begin_step(&mut self, metadata: &Message) -> Result<(), Error>;

    /// Starts the step's loads, which write nothing until `after` has completed.
    fn start_loads(&mut self, after: Option<Arc<dyn DeviceEvent>>);

    /// The forward pass has written all of the step's KV in the [part](kvferry_engine::layout::Part)
    /// named `layer`, once `after` has completed. A host need not say so of any layer.
    fn layer_written(&mut self, _layer: &str, _after: Option<Arc<dyn DeviceEvent>>) {}

    /// Starts the step's saves, which read nothing until `after` has completed.
    fn start_saves(&mut self, after: Option<Arc<dyn DeviceEvent>>);

    /// What has ended since the last call. It never waits, and may be called between steps.
    ///
    /// # Errors
    /// The connector has failed for good, and may still touch the cache.
    fn poll(&mut self) -> Result<Output, Error>;

    /// What it has counted since it started.
    fn stats(&self) -> Vec<Stat>;
}
