//! The host's handle.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::actors::{LedgerInput, RegistryInput, ReplyTo, Tenancy};
use crate::api::EngineBuilder;
use crate::config::limits::{LONGEST_DURATION, REQUEST_ID_BYTES};
use crate::config::{EngineConfig, check_duration};
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, Digest, HoldId, Numbers, ProducerId, PullId};
use crate::memory::{Cache, DeviceEvent};
use crate::message::{HoldTerms, check_size};
use crate::process::Lineage;
use crate::protocol::{ledger, roster, session};
use crate::runtime::Runtime;
use crate::shared::Basics;
use crate::shared::transports::no_cache;
use crate::telemetry::{CLAIM_FAILURES, OFFERS};
use crate::ticket::{Terms, Ticket};
use crate::types::{Claim, Event, Fingerprint, Offer, Pull, Role, TransportReport};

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
    next_hold: Mutex<u64>,
    /// Locked while a cache is registered or deregistered.
    next_generation: Mutex<u64>,
    /// For claims and pulls alike.
    numbers: Numbers,
    /// In a child of `fork`, any lock may be held for good, so no call goes further than this.
    lineage: Lineage,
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

/// Producing.
impl Engine {
    /// Holds a request's blocks for whoever brings the ticket, until [`Event::Released`].
    ///
    /// # Errors
    /// A block id or the token count does not fit the cache, those tokens are being pulled into, a
    /// limit is reached, or the instance is [draining](Self::set_draining). A scheduler does not
    /// know the cache: there, an offer that does not fit ends with [`Refused`](crate::ReleaseCause::Refused).
    pub fn offer(&self, offer: Offer) -> Result<Ticket, Error> {
        self.require(Role::schedules, "offer")?;
        let Runtime { basics, role, trust, ledger, outlet, address, .. } = &*self.runtime;
        if basics.standing.is_draining() {
            return Err(Error::new(ErrorKind::Withdrawn, "this instance is draining"));
        }
        let Offer { request, tokens, digest, blocks, family, facets, lease, after } = offer;
        let fingerprint = basics.standing.fingerprint_with(facets)?;
        let lease = lease.unwrap_or(basics.config.lease);
        check_duration("lease", lease).map_err(Error::invalid)?;
        check_request(&request)?;
        check_size(&blocks)?;
        let cache = self.runtime.cache.lock();
        let generation = match &*cache {
            Some(cache) => {
                cache.card.layout.check_offer(tokens, &blocks).map(|()| cache.generation)?
            }
            None if role.has_memory() => return Err(no_cache()),
            None if after.is_some() => {
                return Err(Error::invalid(
                    "a scheduler has no events; ranks call `offers_wait_for`",
                ));
            }
            None => 0,
        };

        let mut next_hold = self.next_hold.lock();
        let hold = HoldId { instance: self.runtime.incarnation, number: *next_hold };
        let (blocks, occupancy) = (Arc::new(blocks), cache.as_ref().map(|it| &it.occupancy));
        occupancy.map(|it| it.offer(hold, tokens, blocks.clone())).transpose()?;
        if let Err(error) = outlet.open_hold(hold, request.clone()) {
            occupancy.inspect(|it| it.end_offer(hold));
            return Err(error);
        }
        *next_hold += 1;
        let ticket = trust.mint(Terms { address: *address, hold, tokens, digest, lease });
        let seal = ticket.seal();
        let terms = HoldTerms {
            hold,
            seal,
            request,
            tokens,
            blocks,
            family,
            lease,
            generation,
            fingerprint,
        };
        let after = after.map(|event| self.runtime.janitor.adopt(event));
        ledger.post(match role {
            Role::Solo => ledger::Input::Offer(terms, after).into(),
            _ => LedgerInput::Roster(roster::Input::Offer(terms)),
        });
        basics.telemetry.count(OFFERS, &[]);
        Ok(ticket)
    }

    /// Takes back one of this engine's offers. Pulls that have not been confirmed fail.
    pub fn withdraw(&self, ticket: &Ticket) {
        let Some(runtime) = self.running() else { return };
        runtime.ledger.post(LedgerInput::Withdraw(ticket.hold()));
    }

    /// As [`withdraw`](Self::withdraw), but pulls that have begun get one more lease to finish.
    pub fn recall(&self, ticket: &Ticket) {
        let Some(runtime) = self.running() else { return };
        runtime.ledger.post(LedgerInput::Recall(ticket.hold()));
    }

    /// Lets nobody read offers that reach this rank from now on before `event` has completed. A
    /// rank calls it after queueing each model step.
    pub fn offers_wait_for(&self, event: Arc<dyn DeviceEvent>) {
        self.step_completes(Vec::new(), event);
    }

    /// As [`offers_wait_for`](Self::offers_wait_for), for a step that completes the KV of
    /// `requests`. Their offers then wait for this step, and not for those that are queued after it.
    pub fn step_completes(&self, requests: Vec<Arc<str>>, event: Arc<dyn DeviceEvent>) {
        let Some(runtime) = self.running() else { return };
        let event = runtime.janitor.adopt(event);
        runtime.ledger.post(ledger::Input::WaitFor(requests, event).into());
    }
}

/// Consuming.
impl Engine {
    /// Keeps a ticket's hold alive for `request`, whose first [`Ticket::tokens`] tokens have this
    /// `digest`. The claim ends when every rank has pulled it, or by [`release`](Self::release).
    ///
    /// # Errors
    /// The ticket is for other tokens or is not authentic, or a limit is reached. What only the
    /// producer can tell, such as that its fingerprint differs, comes as [`Event::ClaimFailed`].
    pub fn claim(
        &self,
        request: impl Into<Arc<str>>,
        ticket: &Ticket,
        digest: Digest,
    ) -> Result<Claim, Error> {
        self.claim_with(request, ticket, digest, None)
    }

    /// As [`claim`](Self::claim), for a request that may have [facets](Offer::facets) of its own.
    ///
    /// # Errors
    /// As for [`claim`](Self::claim).
    pub fn claim_with(
        &self,
        request: impl Into<Arc<str>>,
        ticket: &Ticket,
        digest: Digest,
        facets: Option<Fingerprint>,
    ) -> Result<Claim, Error> {
        self.require(Role::schedules, "claim")?;
        let (request, Runtime { basics, role, .. }) = (request.into(), &*self.runtime);
        check_request(&request)?;
        let fingerprint = basics.standing.fingerprint_with(facets)?;
        let admitted = self.admit(ticket).and_then(|producer| {
            if digest != ticket.digest() {
                let message = "the ticket is for other tokens than this request's";
                return Err(Error::new(ErrorKind::DigestMismatch, message));
            }
            Ok((producer, self.open_claim(Some(request.clone()), producer)?))
        });
        let (producer, id) = admitted.inspect_err(|error| {
            basics.telemetry.count(CLAIM_FAILURES, &[("reason", error.kind().name())]);
        })?;
        let claim =
            Claim { id, request, ticket: ticket.clone(), readers: role.ranks(), fingerprint };
        let readers = basics.standing.readers.lock().clone();
        self.give(producer, session::Input::Claim(claim.clone(), readers));
        Ok(claim)
    }

    /// Ends a claim that will not be pulled, or whose pull has failed on some rank. On a claim that
    /// has ended it does nothing.
    pub fn release(&self, claim: &Claim) {
        let Some(runtime) = self.running() else { return };
        let input = session::Input::Release(claim.clone());
        runtime.plan_caches.post(claim.ticket.producer(), input);
    }

    /// Tells a ticket's producer that it is not needed. The hold ends once no claim keeps it.
    ///
    /// # Errors
    /// The ticket is not authentic, or a limit is reached. No event follows in any case.
    pub fn give_up(&self, ticket: &Ticket) -> Result<(), Error> {
        self.lineage.check()?;
        self.runtime.basics.health.check()?;
        let producer = self.admit(ticket)?;
        self.give(
            producer,
            session::Input::GiveUp(self.open_claim(None, producer)?, ticket.clone()),
        );
        Ok(())
    }

    /// Loads this rank's share of a claim, until [`Event::Pulled`] or [`Event::Failed`]. Each rank
    /// pulls a claim once, and need not wait for [`Event::Claimed`].
    ///
    /// # Errors
    /// A block id or a token range does not fit the cache or the ticket, those tokens of a block
    /// are on offer or being pulled into, or a limit is reached. The claim then stands.
    pub fn pull(&self, mut pull: Pull) -> Result<PullId, Error> {
        self.require(Role::has_memory, "pull")?;
        let (Claim { ticket, readers, request, .. }, role) = (&pull.claim, self.runtime.role);
        if *readers != role.ranks() {
            let role = role.in_words();
            let message = format!("the claim is for {readers} ranks, and this engine is {role}");
            return Err(Error::invalid(message));
        }
        if role == Role::Solo && pull.claim.id.instance != self.runtime.incarnation {
            return Err(Error::invalid("a solo engine pulls only the claims that it has made"));
        }
        let producer = self.admit(ticket)?;
        let slot = self.runtime.cache.lock();
        let cache = slot.as_ref().ok_or_else(no_cache)?;
        cache.card.layout.check_wanted(&pull.wanted, ticket.tokens())?;
        let (id, request) = (PullId(self.numbers.next()), request.clone());
        pull.after = pull.after.map(|event| self.runtime.janitor.adopt(event));
        let pull = Arc::new(pull);
        let blocks = cache.occupancy.pull(pull.clone())?;
        self.runtime.outlet.open_pull(id, request, producer, Some(blocks))?;
        self.give(producer, session::Input::Pull(id, pull));
        Ok(id)
    }

    /// Stops a pull. Its blocks may be written until its event, which may still be a success.
    pub fn cancel(&self, pull: PullId) {
        let Some(runtime) = self.running() else { return };
        if let Some(producer) = runtime.outlet.producer_of(pull) {
            runtime.plan_caches.post(producer, session::Input::Cancel(pull));
        }
    }

    /// Whether this engine will dial the ticket's address.
    fn admit(&self, ticket: &Ticket) -> Result<ProducerId, Error> {
        let Runtime { trust, plan_caches, .. } = &*self.runtime;
        trust.check(ticket)?;
        trust.permit("dialling", ticket.address())?;
        let producer = ticket.producer();
        plan_caches.check_room(producer)?;
        Ok(producer)
    }

    fn open_claim(
        &self,
        request: Option<Arc<str>>,
        producer: ProducerId,
    ) -> Result<ClaimId, Error> {
        let runtime = &self.runtime;
        let id = ClaimId { instance: runtime.incarnation, number: self.numbers.next() };
        runtime.outlet.open_claim(id, request, producer).map(|()| id)
    }

    fn give(&self, producer: ProducerId, job: session::Input) {
        self.runtime.plan_caches.give(producer, job);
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

fn check_request(request: &str) -> Result<(), Error> {
    match request.len() {
        0..=REQUEST_ID_BYTES => Ok(()),
        len => Err(Error::invalid(format!(
            "a request id has {len} bytes; the limit is {REQUEST_ID_BYTES}"
        ))),
    }
}
