//! Claiming offers, by ticket or by key, and pulling them.

use std::sync::Arc;

use super::engine::{Engine, check_request};
use crate::actors::LedgerInput;
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, Digest, ProducerId, PullId};
use crate::message::Seek;
use crate::protocol::session::{self, Search};
use crate::runtime::Runtime;
use crate::shared::transports::no_cache;
use crate::telemetry::CLAIM_FAILURES;
use crate::ticket::Ticket;
use crate::types::{Claim, Fingerprint, Meeting, Pull, Role, Venue};
#[cfg(doc)]
use crate::types::{Event, Offer};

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
        let admitted = self.runtime.plan_caches.admit(ticket).and_then(|producer| {
            if digest != ticket.digest() {
                let message = "the ticket is for other tokens than this request's";
                return Err(Error::new(ErrorKind::DigestMismatch, message));
            }
            Ok((producer, self.open_claim(Some(request.clone()), producer)?))
        });
        let (producer, id) = admitted.inspect_err(|error| self.count_refusal(error))?;
        let claim = Claim::new(id, request, ticket.clone(), role.ranks(), fingerprint);
        let readers = basics.standing.readers.lock().clone();
        self.give(producer, session::Input::Claim(claim.clone(), readers));
        Ok(claim)
    }

    /// As [`claim_with`](Self::claim_with), for the offer that has a [key](Offer::key), whether or
    /// not it has been made yet. [`Event::Found`] brings the claim, or [`Event::ClaimFailed`] says
    /// why there is none. `digest` is of all the tokens that the producer offers.
    ///
    /// # Errors
    /// The address is not among `allowed_producers`, or a limit is reached.
    pub fn claim_by_key(
        &self,
        request: impl Into<Arc<str>>,
        meeting: &Meeting,
        digest: Digest,
        facets: Option<Fingerprint>,
    ) -> Result<ClaimId, Error> {
        self.require(Role::schedules, "claim")?;
        let request = request.into();
        check_request(&request)?;
        let fingerprint = self.runtime.basics.standing.fingerprint_with(facets)?;
        self.search(meeting, Some((request, digest)), fingerprint)
            .inspect_err(|error| self.count_refusal(error))
    }

    /// As [`release`](Self::release), for a claim by key that may not have found its offer yet. That
    /// is then given up when it is made. Events that were already on their way may still come.
    pub fn abandon(&self, claim: ClaimId) {
        let Some(runtime) = self.running() else { return };
        if let Some(producer) = runtime.outlet.abandon(claim) {
            runtime.plan_caches.post(producer, session::Input::Release(claim));
        }
    }

    /// As [`give_up`](Self::give_up), for the offer that has or will have a key.
    ///
    /// # Errors
    /// As for [`claim_by_key`](Self::claim_by_key). No event follows in any case.
    pub fn give_up_by_key(&self, meeting: &Meeting) -> Result<(), Error> {
        self.require(Role::schedules, "give up a key")?;
        self.search(meeting, None, None).map(drop)
    }

    /// Ends a claim that will not be pulled, or whose pull has failed on some rank. On a claim that
    /// has ended it does nothing.
    pub fn release(&self, claim: &Claim) {
        let Some(runtime) = self.running() else { return };
        runtime.plan_caches.post(claim.ticket.producer(), session::Input::Release(claim.id));
    }

    /// Tells a ticket's producer that it is not needed. The hold ends once no claim keeps it.
    ///
    /// # Errors
    /// The ticket is not authentic, or a limit is reached. No event follows in any case.
    pub fn give_up(&self, ticket: &Ticket) -> Result<(), Error> {
        self.lineage.check()?;
        self.runtime.basics.health.check()?;
        let producer = self.runtime.plan_caches.admit(ticket)?;
        // An engine may have no way to its own advertised address.
        if producer.instance == self.runtime.incarnation {
            self.runtime.ledger.post(LedgerInput::GiveUp(ticket.hold(), ticket.seal()));
            return Ok(());
        }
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
        let producer = self.runtime.plan_caches.admit(ticket)?;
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

    /// Without a `request` and its digest, whatever is found is given up.
    fn search(
        &self,
        meeting: &Meeting,
        request: Option<(Arc<str>, Digest)>,
        fingerprint: Option<Fingerprint>,
    ) -> Result<ClaimId, Error> {
        let Runtime { basics, role, trust, plan_caches, .. } = &*self.runtime;
        let (address, patience) = match &meeting.venue {
            Venue::At(address) => basics
                .config
                .check_producer(*address)
                .map(|()| (*address, Some(basics.config.key_timeout)))?,
            Venue::Beside(ticket) => trust.check(ticket).map(|()| (ticket.address(), None))?,
        };
        trust.permit("dialling", address)?;
        let (producer, (request, digest)) = (ProducerId::whoever_is_at(address), request.unzip());
        plan_caches.check_room(producer)?;
        let claim = self.open_claim(request.clone(), producer)?;
        let search = Search {
            seek: Seek { claim, key: meeting.key, digest, patience, party: meeting.party },
            layouts: basics.standing.readers.lock().clone(),
            request: request.unwrap_or_default(),
            readers: role.ranks(),
            fingerprint,
        };
        self.give(producer, session::Input::Search(search));
        Ok(claim)
    }

    fn count_refusal(&self, error: &Error) {
        self.runtime.basics.telemetry.count(CLAIM_FAILURES, &[("reason", error.kind().name())]);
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
