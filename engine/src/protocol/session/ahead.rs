//! Fetching a claim's grants while its request queues, so that its pull waits for no round trip.
//!
//! Only an engine that both claims and pulls does this, since only it has a plan when it claims.

use std::collections::BTreeMap;

use super::{Effect, Grant, Links, Planning, Session};
use crate::config::limits::CLAIMS_GRANTED_AHEAD;
use crate::ids::PullId;
use crate::message::{Ask, Reader, Request, check_size};
use crate::types::Claim;

pub(super) struct Ahead {
    claim: Claim,
    /// The ranks that were asked and have not refused, with the grants of those that have answered.
    pub grants: BTreeMap<u32, Option<Grant>>,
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

    /// Keeps the tables until the pull, unless they are more than an offer can have.
    pub(super) fn granted_ahead(&mut self, name: PullId, rank: u32, grant: Grant) {
        let Links::Up { plan: Planning::Done(Ok(plan)), .. } = &self.links else { return };
        let Some(ahead) = self.ahead.get_mut(&name) else { return };
        match plan.check_tables(rank, &grant.blocks).and_then(|()| check_size(&grant.blocks)) {
            Ok(()) => _ = ahead.grants.entry(rank).and_modify(|it| *it = Some(grant)),
            Err(error) => {
                let claim = ahead.claim.id;
                self.fail_claim(claim, error);
            }
        }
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Instant;

    use super::super::{Epoch, Input};
    use super::*;
    use crate::config::EngineConfig;
    use crate::config::limits::OFFER_BLOCKS;
    use crate::message::Answer;
    use crate::plan::Plan;
    use crate::testing::fuzz::sample_claim;
    use crate::testing::simulator::layout;
    use crate::transport::GrantId;
    use crate::types::Event;

    #[test]
    fn tables_that_no_offer_could_have_fail_the_claim_and_are_not_kept() {
        for (tables, cause) in [
            (vec![vec![]; 1000], "1000 block tables for 1 groups"),
            (vec![vec![0; OFFER_BLOCKS]], "lists at most"),
        ] {
            let (now, claim, epoch) = (Instant::now(), sample_claim(), Epoch::default());
            let plan = Plan::new(&layout(0, 1), 0, 1, &[(*layout(0, 1)).clone()]).map(Arc::new);
            let mut session =
                Session::new(now, &EngineConfig::default(), 0, claim.ticket.address());
            session.links = Links::Up { ranks: 1, plan: Planning::Done(plan), fitting: None };
            let (pull, blocks) = (claim.reader_ahead().pull, Arc::new(tables));
            session.handle(now, Input::Claim(claim, None));
            let granted = Answer::Granted { pull, grant: GrantId(0), blocks, fingerprint: None };
            session.handle(now, Input::Answer(epoch, 0, granted));

            let Some(Effect::Event(Event::ClaimFailed { error, .. })) = session.effects.back()
            else {
                panic!("the claim stands");
            };
            assert!(error.to_string().contains(cause), "{error}");
            assert!(session.ahead.is_empty());
        }
    }
}
