//! The host's handle.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::actors::{RegistryInput, ReplyTo, Tenancy};
use crate::api::EngineBuilder;
use crate::config::EngineConfig;
use crate::config::limits::{LONGEST_DURATION, REQUEST_ID_BYTES};
use crate::error::{Error, ErrorKind};
use crate::ids::Numbers;
use crate::memory::Cache;
use crate::process::Lineage;
use crate::runtime::Runtime;
use crate::shared::Basics;
use crate::types::{Event, Role, TransportReport};

/// One process's kvferry. It owns its threads, and any thread may call it.
///
/// Only the methods that say so block. The others check their arguments, queue the work and return;
/// what they accept ends in exactly one [`Event`]. Dropping the engine shuts it down.
///
/// In a child of `fork` it counts as failed: calls give [`ErrorKind::EngineStopped`], or do nothing.
pub struct Engine {
    pub(crate) runtime: Arc<Runtime>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// Locked while an offer is posted, so that holds reach the ledger in order.
    pub(super) next_hold: Mutex<u64>,
    /// Locked while a cache is registered or deregistered.
    next_generation: Mutex<u64>,
    /// For claims and pulls alike.
    pub(super) numbers: Numbers,
    /// In a child of `fork`, any lock may be held for good, so no call goes further than this.
    pub(super) lineage: Lineage,
}

/// Starting and stopping.
impl Engine {
    /// Begins to set up an engine.
    pub fn builder(config: EngineConfig) -> EngineBuilder {
        EngineBuilder::new(config)
    }

    pub(super) fn new(runtime: Arc<Runtime>, thread: JoinHandle<()>) -> Self {
        let (next_hold, next_generation, numbers) = Default::default();
        Self {
            runtime,
            thread: Mutex::new(Some(thread)),
            next_hold,
            next_generation,
            numbers,
            lineage: Lineage::here(),
        }
    }

    /// Makes `cache` the one that this rank serves and pulls into. Blocks while transports pin it.
    ///
    /// # Errors
    /// A cache is registered already, this is a scheduler, or no transport can use the memory.
    pub fn register(&self, cache: Cache) -> Result<(), Error> {
        self.require(Role::has_memory, "register memory")?;
        let mut generation = self.next_generation.lock();
        if self.runtime.cache.get().is_ok() {
            return Err(Error::invalid("a cache is registered already; call `deregister` first"));
        }
        let Basics { config, telemetry, .. } = &*self.runtime.basics;
        let (registered, out_of_use) =
            self.runtime.transports.register(&cache, *generation, config, telemetry)?;
        let (registered, tenancy) = (Arc::new(registered), Tenancy::new(cache, out_of_use));
        self.ask_registry(|reply| RegistryInput::Register(registered, tenancy, reply))?;
        *generation += 1;
        Ok(())
    }

    /// Ends this rank's holds, claims and pulls, makes peers forget its memory, and blocks until
    /// nothing touches that any more. Without a cache it does nothing.
    ///
    /// # Errors
    /// The engine has stopped; or a transport did not let go within `fence_timeout`. If it may
    /// still write the cache, the engine has then failed. Otherwise each later call waits for it anew.
    pub fn deregister(&self) -> Result<(), Error> {
        self.lineage.check()?;
        let _one_at_a_time = self.next_generation.lock();
        self.runtime.basics.health.check()?;
        if self.runtime.cache.get().is_ok() {
            let error = Error::new(ErrorKind::Cancelled, "the cache was deregistered");
            self.ask_registry(|reply| RegistryInput::Deregister(error, reply))?;
        }
        self.ask_registry(RegistryInput::AwaitFormerUsers)
    }

    /// Ends all work, and blocks until the engine's threads have stopped. The events of that work
    /// can still be taken.
    pub fn shutdown(&self) {
        let Some(runtime) = self.running() else { return };
        runtime.basics.health.shut_down();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }

    pub(super) fn running(&self) -> Option<&Runtime> {
        (!self.lineage.is_forked()).then_some(&self.runtime)
    }

    pub(super) fn require(&self, able: fn(Role) -> bool, action: &str) -> Result<(), Error> {
        self.lineage.check()?;
        self.runtime.basics.health.check()?;
        match self.runtime.role {
            role if able(role) => Ok(()),
            role => Err(Error::invalid(format!(
                "in its role as {}, this engine cannot {action}",
                role.in_words()
            ))),
        }
    }

    fn ask_registry(
        &self,
        input: impl FnOnce(ReplyTo<Result<(), Error>>) -> RegistryInput,
    ) -> Result<(), Error> {
        let (reply, mut replies) = tokio::sync::mpsc::unbounded_channel();
        self.runtime.registry.post(input(reply));
        let runtime = self.runtime.clone();
        self.block_on(async move { replies.recv().await.unwrap_or_else(|| Err(stopped(&runtime))) })
    }

    /// Runs `work` on the engine's thread, so that the caller may be inside any runtime or none.
    pub(super) fn block_on<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        self.lineage.check()?;
        let (sender, outcome) = std::sync::mpsc::channel();
        self.runtime.basics.spawn(async move { _ = sender.send(work.await) });
        outcome.recv().unwrap_or_else(|_| Err(stopped(&self.runtime)))
    }
}

/// Taking events.
impl Engine {
    /// The next event, if one is waiting.
    pub fn poll(&self) -> Option<Event> {
        self.running()?.outlet.poll()
    }

    /// Blocks for the next event. `None` after `timeout`, or once the engine has stopped.
    pub fn wait(&self, timeout: Duration) -> Option<Event> {
        self.running()?.outlet.wait(Instant::now() + timeout.min(LONGEST_DURATION))
    }

    /// The next event, or `None` once the engine has stopped. It works on any executor, and
    /// dropping the future loses no event.
    pub async fn next_event(&self) -> Option<Event> {
        self.running()?.outlet.next().await
    }

    /// A descriptor that is readable while events are waiting, and for good once the engine
    /// [has stopped](Self::has_stopped). Sleep on it; do not read it.
    ///
    /// # Errors
    /// The process has no descriptors left, or is a child of `fork`.
    pub fn event_fd(&self) -> std::io::Result<BorrowedFd<'_>> {
        self.lineage.check().map_err(std::io::Error::other)?;
        self.runtime.outlet.fd()
    }

    /// Whether it has shut down or failed, and ended its work. Events may be left to take.
    pub fn has_stopped(&self) -> bool {
        self.running().is_none_or(|runtime| runtime.outlet.is_finished())
    }
}

/// Looking inside.
impl Engine {
    /// Where peers reach this engine.
    pub fn address(&self) -> std::net::SocketAddr {
        self.runtime.address
    }

    /// The transports that its config asks for, and whether each started. A scheduler has none.
    pub fn transports(&self) -> Vec<TransportReport> {
        self.runtime.transports.reports.clone()
    }

    /// Why the engine has failed, if it has.
    pub fn failure(&self) -> Option<Error> {
        let failure = || self.runtime.basics.health.halt().filter(|halt| halt.failed);
        self.lineage.check().err().or_else(|| Some(failure()?.error))
    }
}

#[cfg(feature = "testing")]
impl Engine {
    /// Starts every later job on a peer's layouts with `prelude`, which may block or panic.
    #[doc(hidden)]
    pub fn script_planning(&self, prelude: impl Fn() + Send + Sync + 'static) {
        *self.runtime.planner.threads.prelude.lock() = Some(Arc::new(prelude));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.lineage.is_forked() {
            // They stand for the parent's threads and sockets.
            std::mem::forget((self.runtime.clone(), self.thread.get_mut().take()));
        }
        self.shutdown();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Engine({:?} at {})", self.runtime.role, self.address())
    }
}

fn stopped(runtime: &Runtime) -> Error {
    let halt = runtime.basics.health.halt();
    halt.map_or_else(
        || Error::new(ErrorKind::EngineStopped, "the engine has stopped"),
        |it| it.error,
    )
}

pub(super) fn check_request(request: &str) -> Result<(), Error> {
    match request.len() {
        0..=REQUEST_ID_BYTES => Ok(()),
        len => Err(Error::invalid(format!(
            "a request id has {len} bytes; the limit is {REQUEST_ID_BYTES}"
        ))),
    }
}
