//! Keeping a hold alive while its request queues and reads.

use std::collections::BTreeSet;
use std::time::Instant;

use super::{Effect, Session, Timer};
use crate::error::Error;
use crate::ids::ClaimId;
use crate::message::{Ask, Attempt, Request};
use crate::protocol::Alarm;
use crate::types::{Claim, Event};

/// Two renewals can be late before the lease runs out.
const RENEWALS_PER_LEASE: u32 = 3;

pub(super) struct OpenClaim {
    claim: Claim,
    first_sent_at: Option<Instant>,
    answered: BTreeSet<u32>,
    over: BTreeSet<u32>,
}

impl Claim {
    pub(super) fn attempt(&self) -> Attempt {
        Attempt { claim: self.id, readers: self.readers }
    }
}

impl Session {
    pub(super) fn claim(&mut self, now: Instant, claim: Claim) {
        let id = claim.id;
        let (answered, over) = Default::default();
        let open = OpenClaim { claim: claim.clone(), first_sent_at: None, answered, over };
        self.claims.entry(id).or_insert(open);
        self.dial();
        self.renew(now, id);
        if self.claims.contains_key(&id) {
            self.ask_ahead(&claim);
        }
    }

    pub(super) fn renew(&mut self, now: Instant, id: ClaimId) {
        let (Some(ranks), Some(open)) = (self.ranks(), self.claims.get_mut(&id)) else { return };
        let waited = now - *open.first_sent_at.get_or_insert(now);
        if open.answered.len() < ranks as usize && waited >= self.peer_timeout {
            return self.fail_claim(id, self.unanswered("claim"));
        }
        let request = Request::new(&open.claim.ticket, Ask::Claim(open.claim.attempt()));
        let keeping = (0..ranks).filter(|rank| !open.over.contains(rank));
        self.effects.extend(keeping.map(|rank| Effect::Send(rank, request)));
        let interval = self.peer_timeout.min(open.claim.ticket.lease() / RENEWALS_PER_LEASE);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Renew(id), Some(now + interval))));
    }

    pub(super) fn claim_answered(&mut self, id: ClaimId, rank: u32, over: bool) {
        let (Some(ranks), Some(open)) = (self.ranks(), self.claims.get_mut(&id)) else { return };
        if open.answered.insert(rank) && open.answered.len() == ranks as usize {
            let request = open.claim.request.clone();
            self.effects.push_back(Effect::Event(Event::Claimed { request, claim: id }));
        }
        if over && open.over.insert(rank) && open.over.len() == ranks as usize {
            self.forget_claim(id);
            self.effects.push_back(Effect::Settled(id));
        }
    }

    pub(super) fn claim_refused(&mut self, id: ClaimId, rank: u32, error: Error) {
        // A renewal that crossed the rank's `Over` is refused, and that means nothing.
        if self.claims.get(&id).is_some_and(|open| !open.over.contains(&rank)) {
            self.fail_claim(id, error);
        }
    }

    pub(super) fn fail_claim(&mut self, id: ClaimId, error: Error) {
        if let Some(Claim { request, .. }) = self.let_go(id) {
            self.effects.push_back(Effect::Event(Event::ClaimFailed { request, claim: id, error }));
        }
    }

    pub(super) fn release(&mut self, id: ClaimId) {
        if self.let_go(id).is_some() {
            self.effects.push_back(Effect::Settled(id));
        }
    }

    fn let_go(&mut self, id: ClaimId) -> Option<Claim> {
        let claim = self.forget_claim(id)?;
        self.tell_all(Request::new(&claim.ticket, Ask::Release(Some(claim.attempt()))));
        Some(claim)
    }

    fn forget_claim(&mut self, id: ClaimId) -> Option<Claim> {
        let open = self.claims.remove(&id)?;
        self.return_ahead(&open.claim);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Renew(id), None)));
        Some(open.claim)
    }
}
