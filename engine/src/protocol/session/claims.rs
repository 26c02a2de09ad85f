//! Keeping a hold alive while its request queues and reads.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::vetting::Proviso;
use super::{Effect, Readers, Session, Timer};
use crate::config::limits::PASS_BLOCKS;
use crate::error::Error;
use crate::ids::ClaimId;
use crate::message::{Ask, Attempt, BlockTables, Request, block_count};
use crate::protocol::Alarm;
use crate::transport::GrantId;
use crate::types::{Claim, Event, Fingerprint, Pass};

/// Two renewals can be late before the lease runs out.
const RENEWALS_PER_LEASE: u32 = 3;

pub(super) struct OpenClaim {
    claim: Claim,
    made_at: Instant,
    first_sent_at: Option<Instant>,
    proviso: Proviso,
    /// Whether the host has been told that it is kept.
    is_confirmed: bool,
    answered: BTreeSet<u32>,
    over: BTreeSet<u32>,
    /// What the ranks have sent of it so far.
    pass: Option<Pass>,
}

impl Claim {
    pub(super) fn attempt(&self) -> Attempt {
        Attempt { claim: self.id, readers: self.readers }
    }
}

impl Session {
    pub(super) fn claim(&mut self, now: Instant, claim: Claim, readers: Option<Readers>) {
        let id = claim.id;
        self.readers = readers;
        self.claims.entry(id).or_insert(OpenClaim {
            claim,
            made_at: now,
            first_sent_at: None,
            proviso: Proviso::default(),
            is_confirmed: false,
            answered: BTreeSet::new(),
            over: BTreeSet::new(),
            pass: None,
        });
        self.hurry_if_absent(now, id);
        self.dial();
        self.renew(now, id);
    }

    pub(super) fn renew(&mut self, now: Instant, id: ClaimId) {
        let (Some(ranks), Some(open)) = (self.ranks(), self.claims.get_mut(&id)) else { return };
        let ask = if open.first_sent_at.is_none() { Ask::Reserve } else { Ask::Claim };
        let waited = now - *open.first_sent_at.get_or_insert(now);
        if open.answered.len() < ranks as usize && waited >= self.peer_timeout {
            let error = self.unanswered("claim");
            self.note_absence(now, error.clone());
            return self.fail_claim(id, error);
        }
        let request = Request::new(&open.claim.ticket, ask(open.claim.attempt()));
        let keeping = Vec::from_iter((0..ranks).filter(|rank| !open.over.contains(rank)));
        let interval = self.peer_timeout.min(open.claim.ticket.lease() / RENEWALS_PER_LEASE);
        let is_confirmed = open.is_confirmed;
        keeping.into_iter().for_each(|rank| self.send(rank, request));
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Renew(id), Some(now + interval))));
        // The layouts are fetched while the claim is on its way.
        if !is_confirmed {
            self.ask_for_fit();
        }
    }

    /// Of the claims that the host is still waiting to hear of.
    pub(super) fn longest_wait(&self, now: Instant) -> Duration {
        let waiting = self.claims.values().filter(|open| !open.is_confirmed);
        // Once it has been sent, a search waits for its offer and not for the producer.
        let unsent = self.searches.values().filter(|_| self.ranks().is_none());
        let searches = unsent.map(|(_, begun_at)| *begun_at);
        waiting.map(|open| open.made_at).chain(searches).min().map_or(Duration::ZERO, |it| now - it)
    }

    /// The ranks of an instance have the same tables and fingerprint, so one pass has all their grants.
    pub(super) fn claim_reserved(
        &mut self,
        id: ClaimId,
        (rank, GrantId(grant)): (u32, GrantId),
        blocks: BlockTables,
        fingerprint: Option<Fingerprint>,
    ) {
        let is_small = blocks.len().max(block_count(&blocks)) <= PASS_BLOCKS;
        let Some(open) = self.claims.get_mut(&id).filter(|it| is_small && !it.is_confirmed) else {
            return;
        };
        match &mut open.pass {
            None => {
                let (claim, grants) = ((id, open.claim.ticket.hold()), [(rank, grant)].into());
                open.pass = Some(Pass { claim, grants, blocks, fingerprint });
            }
            Some(pass) if pass.blocks == blocks && pass.fingerprint == fingerprint => {
                pass.grants.insert(rank, grant);
            }
            Some(_) => {}
        }
    }

    pub(super) fn claim_kept(&mut self, id: ClaimId, rank: u32, theirs: Option<&Fingerprint>) {
        let Some(open) = self.claims.get(&id) else { return };
        let ours = open.claim.fingerprint.as_ref();
        let proviso = match self.compare(ours, theirs) {
            Ok(proviso) => proviso,
            Err(error) => return self.fail_claim(id, error),
        };
        if ours.is_some() != theirs.is_some() && !std::mem::replace(&mut self.has_warned, true) {
            self.effects.push_back(Effect::WarnOfNamesAlone);
        }
        if let Some(open) = self.claims.get_mut(&id) {
            open.proviso = open.proviso.max(proviso);
            open.answered.insert(rank);
        }
        self.confirm(id);
    }

    pub(super) fn claim_over(&mut self, id: ClaimId, rank: u32) {
        let (Some(ranks), Some(open)) = (self.ranks(), self.claims.get_mut(&id)) else { return };
        open.answered.insert(rank);
        open.over.insert(rank);
        let is_over = open.over.len() == ranks as usize;
        self.confirm(id);
        if is_over && self.forget_claim(id).is_some() {
            self.effects.push_back(Effect::Settled(id));
        }
    }

    /// Tells the host once every rank has answered, and the layouts are known to fit.
    pub(super) fn confirm(&mut self, id: ClaimId) {
        let (Some(ranks), Some(open)) = (self.ranks(), self.claims.get(&id)) else { return };
        if open.is_confirmed || open.answered.len() < ranks as usize {
            return;
        }
        let (proviso, tokens) = (open.proviso, open.claim.ticket.tokens());
        // Ranks that have pulled already have tried what the layouts would say.
        let is_over = open.over.len() == ranks as usize;
        let verdict = match self.readers.is_some() && !is_over {
            false => Ok(()),
            true => match self.ask_for_fit() {
                None => return,
                Some(Ok(fit)) => proviso.check(fit).and_then(|()| fit.check_length(tokens)),
                Some(Err(error)) => Err(error.clone()),
            },
        };
        if let Err(error) = verdict {
            return self.fail_claim(id, error);
        }
        if let Some(open) = self.claims.get_mut(&id) {
            open.is_confirmed = true;
            open.pass.take().into_iter().for_each(|pass| open.claim.pass.fill(pass));
            let request = open.claim.request.clone();
            self.effects.push_back(Effect::Event(Event::Claimed { request, claim: id }));
        }
    }

    pub(super) fn claim_refused(&mut self, id: ClaimId, rank: u32, error: Error) {
        // A renewal that crossed the rank's `Over` is refused, and that means nothing.
        if self.claims.get(&id).is_none_or(|open| !open.over.contains(&rank)) {
            self.fail_claim(id, error);
        }
    }

    pub(super) fn fail_claim(&mut self, id: ClaimId, error: Error) {
        let request = self.let_go(id).map(|claim| claim.request);
        if let Some(request) = request.or_else(|| Some(self.forget_search(id)?.request)) {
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
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Renew(id), None)));
        Some(open.claim)
    }
}
