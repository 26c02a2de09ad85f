//! Fetching a claim's grants while its request queues, so that its pull waits for no round trip.
//!
//! Only an engine that both claims and pulls does this, since only it has a plan when it claims.

use std::collections::BTreeMap;

use super::{Effect, Links, Planning, Session};
use crate::Claim;
use crate::config::limits::CLAIMS_GRANTED_AHEAD;
use crate::ids::PullId;
use crate::transport::GrantId;
use crate::wire::{Ask, BlockTables, Reader, Request};

pub(super) struct Ahead {
    claim: Claim,
    /// The ranks that were asked and have not refused, with the grants of those that have answered.
    pub grants: BTreeMap<u32, Option<(GrantId, BlockTables)>>,
}

impl Claim {
    /// Claims and pulls are numbered from one counter, so no pull has this id.
    pub(super) fn reader_ahead(&self) -> Reader {
        Reader { attempt: self.attempt(), rank: 0, pull: PullId(self.id.number) }
    }
}

impl Session {
    pub(super) fn ask_ahead(&mut self, claim: &Claim) {
        let Links::Up { plan: Planning::Done(Ok(plan)), .. } = &self.links else { return };
        let reader = claim.reader_ahead();
        if self.ahead.len() >= CLAIMS_GRANTED_AHEAD || self.ahead.contains_key(&reader.pull) {
            return;
        }
        let read = Request::new(&claim.ticket, Ask::Read(reader));
        self.effects.extend(plan.possible_sources().map(|rank| Effect::Send(rank, read)));
        let grants = plan.possible_sources().map(|rank| (rank, None)).collect();
        self.ahead.insert(reader.pull, Ahead { claim: claim.clone(), grants });
    }

    /// A host may have altered a claim, and the grants are for the one that was made here.
    pub(super) fn take_ahead(&mut self, claim: &Claim) -> Option<Ahead> {
        let name = claim.reader_ahead().pull;
        self.ahead.get(&name).filter(|ahead| ahead.claim == *claim)?;
        self.ahead.remove(&name)
    }

    /// Closes the grants of a claim that ends unpulled. They would keep its hold until the lease ends.
    pub(super) fn return_ahead(&mut self, claim: &Claim) {
        if self.take_ahead(claim).is_some() {
            let done = Ask::Done { reader: claim.reader_ahead(), loaded: false, confirm: None };
            self.tell_all(Request::new(&claim.ticket, done));
        }
    }
}
