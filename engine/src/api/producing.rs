//! Making offers, and saying how far their KV has been computed.

use std::sync::Arc;

use super::engine::{Engine, check_request};
use crate::actors::LedgerInput;
use crate::config::check_duration;
use crate::error::{Error, ErrorKind};
use crate::ids::{Digest, HoldId};
use crate::memory::DeviceEvent;
use crate::message::{Contents, HoldTerms, Listing, check_size};
use crate::plan::Mark;
use crate::protocol::ledger::{Extent, Growth};
use crate::protocol::{keys, ledger, roster};
use crate::runtime::Runtime;
use crate::shared::transports::no_cache;
use crate::telemetry::OFFERS;
use crate::ticket::{Terms, Ticket};
use crate::types::{Advance, Offer, Role, Whole};

/// Producing.
impl Engine {
    /// Holds a request's blocks for whoever brings the ticket, until [`Event::Released`](crate::Event::Released).
    ///
    /// # Errors
    /// A block id or the token count does not fit the cache, those tokens are being pulled into, the
    /// key is in use, a limit is reached, or the instance is [draining](Self::set_draining). A
    /// scheduler does not know the cache: there, an offer that does not fit ends with
    /// [`Refused`](crate::ReleaseCause::Refused).
    pub fn offer(&self, offer: Offer) -> Result<Ticket, Error> {
        self.require(Role::schedules, "offer")?;
        let Runtime { basics, role, trust, ledger, outlet, address, .. } = &*self.runtime;
        if basics.standing.is_draining() {
            return Err(Error::new(ErrorKind::Withdrawn, "this instance is draining"));
        }
        let Offer {
            request,
            tokens,
            digest,
            blocks,
            is_in_lockstep,
            key,
            room,
            attachment,
            family,
            facets,
            lease,
            after,
        } = offer;
        let fingerprint = basics.standing.fingerprint_with(facets)?;
        let lease = lease.unwrap_or(basics.config.lease);
        check_duration("lease", lease).map_err(Error::invalid)?;
        check_request(&request)?;
        let is_growing = blocks.is_none();
        if is_growing && attachment.is_some() {
            return Err(Error::invalid("a growing offer is given its attachment by `complete`"));
        }
        let contents = Contents::new(blocks.unwrap_or_default(), attachment)?;
        let after = self.own_event(after)?;
        let cache = self.runtime.cache.lock();
        let generation = match &*cache {
            Some(cache) if is_growing => cache.generation,
            Some(cache) => cache
                .card
                .layout
                .check_offer(tokens, &contents.blocks)
                .map(|()| cache.generation)?,
            None if role.has_memory() => return Err(no_cache()),
            None => 0,
        };

        let mut next_hold = self.next_hold.lock();
        let hold = HoldId { instance: self.runtime.incarnation, number: *next_hold };
        let occupancy = cache.as_ref().map(|it| &it.occupancy);
        occupancy.map(|it| it.offer(hold, tokens, contents.blocks.clone())).transpose()?;
        if let Err(error) = outlet.open_hold(hold, request.clone(), key) {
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
            contents,
            is_growing,
            family,
            lease,
            generation,
            fingerprint,
            lockstep: is_in_lockstep.then(|| ticket.clone().into()),
        };
        // The key goes first, so that a parked claim hears of a hold that ends at once.
        key.inspect(|key| ledger.post(LedgerInput::Keys(keys::Input::Offer(*key, ticket.clone()))));
        ledger.post(match role {
            Role::Solo => ledger::Input::Offer(terms, after).into(),
            _ => LedgerInput::Roster(roster::Input::Offer(terms)),
        });
        if let Some((directory, room)) = room {
            let (ticket, patience) = (ticket.clone(), basics.config.key_timeout);
            self.runtime.directories.list(directory, Listing { room, ticket, patience });
        }
        basics.telemetry.count(OFFERS, &[]);
        Ok(ticket)
    }

    /// Gives an offer one more [key](Offer::key). For one that has ended, it does nothing.
    ///
    /// # Errors
    /// Another offer has the key, or this one has 16.
    pub fn add_key(&self, ticket: &Ticket, key: &str) -> Result<(), Error> {
        self.require(Role::schedules, "give an offer a key")?;
        self.check_own(ticket)?;
        let key = Digest::of(key.as_bytes());
        self.runtime.outlet.add_key(ticket.hold(), key)?;
        self.runtime.ledger.post(LedgerInput::Keys(keys::Input::Offer(key, ticket.clone())));
        Ok(())
    }

    /// Lets consumers read more of a [growing](Offer::growing) offer. Each rank says this of its own
    /// share, as often as it likes, and the blocks then stay as they are until the offer has ended.
    /// For an offer that is whole or has ended, it does nothing.
    ///
    /// # Errors
    /// The tokens are more than the offer's, or the tables or the layers do not fit the cache.
    /// Tables that contradict earlier ones end the offer as [`Refused`](crate::ReleaseCause::Refused).
    pub fn advance(&self, ticket: &Ticket, advance: Advance) -> Result<(), Error> {
        self.require(Role::has_memory, "advance an offer")?;
        self.check_own(ticket)?;
        let (Advance { tokens, blocks, layers, after }, offered) = (advance, ticket.tokens());
        if tokens > offered {
            let message = format!("an offer of {offered} tokens cannot advance to {tokens}");
            return Err(Error::invalid(message));
        }
        let cache = self.runtime.cache.get()?;
        let mark = Mark::of(&cache.card.layout, tokens, offered, layers.as_ref())?;
        let blocks = Arc::new(match blocks.is_empty() {
            true => blocks,
            false => cache.card.layout.final_blocks(tokens, blocks)?,
        });
        check_size(&blocks)?;
        let (extent, after) = (Extent { tokens, blocks, mark }, self.own_event(after)?);
        let growth = Growth { generation: cache.generation, extent, after };
        self.runtime.ledger.post(ledger::Input::Advance(ticket.hold(), growth).into());
        Ok(())
    }

    /// Ends the growth of an offer, which is from then on as if [`Offer::new`] had made it now. For
    /// one that is whole or has ended, it does nothing. A rank calls it only for its share of an
    /// [offer in lockstep](Offer::in_lockstep).
    ///
    /// # Errors
    /// The tables do not fit the cache, or a limit is passed. The offer then still grows. A scheduler
    /// does not know the cache, so there such tables end the offer as they do a new one.
    pub fn complete(&self, ticket: &Ticket, whole: Whole) -> Result<(), Error> {
        let able = if whole.attachment.is_some() { Role::schedules } else { |_| true };
        self.require(able, "attach bytes to an offer")?;
        self.check_own(ticket)?;
        let (hold, contents) = (ticket.hold(), Contents::new(whole.blocks, whole.attachment)?);
        let after = self.own_event(whole.after)?;
        self.runtime.ledger.post(if self.runtime.role.has_memory() {
            let layout = &self.runtime.cache.get()?.card.layout;
            layout.check_offer(ticket.tokens(), &contents.blocks)?;
            ledger::Input::Complete(hold, contents, after).into()
        } else {
            LedgerInput::Roster(roster::Input::Complete(hold, contents))
        });
        Ok(())
    }

    /// A rank cannot tell: it may not have heard from its scheduler yet.
    fn check_own(&self, ticket: &Ticket) -> Result<(), Error> {
        if self.runtime.role.schedules() && ticket.hold().instance != self.runtime.incarnation {
            return Err(Error::invalid("the ticket is of another engine's offer"));
        }
        Ok(())
    }

    fn own_event(
        &self,
        event: Option<Arc<dyn DeviceEvent>>,
    ) -> Result<Option<Arc<dyn DeviceEvent>>, Error> {
        if event.is_some() && !self.runtime.role.has_memory() {
            return Err(Error::invalid("a scheduler has no events; ranks call `offers_wait_for`"));
        }
        Ok(event.map(|event| self.runtime.janitor.adopt(event)))
    }

    /// Takes back one of this engine's offers. Pulls that have not been confirmed fail. On a rank, it
    /// takes back that rank's share of an [offer in lockstep](Offer::in_lockstep).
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
