//! Asking a producer for the ticket of a key, which it may have yet to offer.
//!
//! Nobody knows the producer's incarnation until then, so these have a session of their own, whose
//! one link is to the instance's scheduler.

use std::sync::Arc;
use std::time::Instant;

use super::{Effect, Readers, Session, Timer};
use crate::error::{Error, ErrorKind};
use crate::ids::ClaimId;
use crate::message::Seek;
use crate::protocol::Alarm;
use crate::ticket::Ticket;
use crate::types::{Claim, Fingerprint};

/// A claim, but for its ticket.
#[derive(Clone, Debug)]
pub(crate) struct Search {
    pub seek: Seek,
    pub request: Arc<str>,
    pub readers: u32,
    pub fingerprint: Option<Fingerprint>,
    pub layouts: Option<Readers>,
}

impl Session {
    pub(super) fn search(&mut self, now: Instant, search: Search) {
        // Clients choose the address, so neither a link to it nor probes of it are kept for long.
        self.idle_timeout = self.idle_timeout.min(self.key_timeout);
        let id = search.seek.claim;
        self.searches.entry(id).or_insert((search, now));
        self.hurry_if_absent(now, id);
        self.dial();
        self.send_search(now, id);
    }

    pub(super) fn send_searches(&mut self, now: Instant) {
        let ids = Vec::from_iter(self.searches.keys().copied());
        ids.into_iter().for_each(|id| self.send_search(now, id));
    }

    /// It is the producer that keeps the deadline. This one is for a producer that does not.
    fn send_search(&mut self, now: Instant, id: ClaimId) {
        let (Some(_), Some((search, _))) = (self.ranks(), self.searches.get(&id)) else { return };
        let due = Some(now + search.seek.patience.unwrap_or_default() + self.peer_timeout);
        let alarm = Effect::Alarm(Alarm(Timer::Unfound(id), due));
        self.effects.extend([Effect::Seek(search.seek), alarm]);
    }

    pub(super) fn unfound(&mut self, id: ClaimId) {
        if self.searches.contains_key(&id) {
            self.fail_claim(id, self.unanswered("claim by key"));
        }
    }

    pub(super) fn found(&mut self, id: ClaimId, ticket: Ticket) {
        if self.searches.get(&id).is_some_and(|(it, _)| !it.seek.accepts(ticket.digest())) {
            let cause = format!("{} answered a key with a ticket for other tokens", self.producer);
            return self.fail_claim(id, Error::new(ErrorKind::DigestMismatch, cause));
        }
        if let Some(Search { request, readers, fingerprint, layouts, .. }) = self.forget_search(id)
        {
            let claim = Claim::new(id, request, ticket, readers, fingerprint);
            self.effects.push_back(Effect::Found(claim, layouts));
        }
    }

    pub(super) fn forget_search(&mut self, id: ClaimId) -> Option<Search> {
        let (search, _) = self.searches.remove(&id)?;
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Unfound(id), None)));
        Some(search)
    }
}
