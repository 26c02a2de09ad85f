//! What a host says of its growing offers: each advance, and the end.

use std::sync::Arc;
use std::time::Instant;

use super::readiness::{Extent, Written};
use super::{Effect, Ledger, Timer};
use crate::config::limits::PENDING_ADVANCES;
use crate::error::Error;
use crate::ids::HoldId;
use crate::memory::DeviceEvent;
use crate::message::{BlockTables, Contents, block_count};
use crate::protocol::Alarm;

/// An advance, which has been checked against the cache of this generation.
#[derive(Clone, Debug)]
pub(crate) struct Growth {
    pub generation: u64,
    pub extent: Extent,
    pub after: Option<Arc<dyn DeviceEvent>>,
}

impl Ledger {
    pub(super) fn advance(&mut self, now: Instant, id: HoldId, growth: Growth) {
        if growth.generation != self.generation || self.stopped {
            return;
        }
        if !self.owns(id) || !self.seen.contains(id.number) {
            return self.keep_early_advance(now, id, growth);
        }
        let Some(hold) = self.holds.get(&id.number).filter(|it| it.terms.is_growing) else {
            return;
        };
        if hold.readiness.pending_count() >= PENDING_ADVANCES {
            let cause = format!("{PENDING_ADVANCES} advances wait for their device events");
            return self.refuse_hold(now, id.number, &Error::invalid(cause));
        }
        let Growth { extent, after, .. } = growth;
        if extent.blocks.is_empty() && extent.tokens > hold.announced_tokens {
            let cause = "an advance has no tables, and no earlier one had those of its tokens";
            return self.refuse_hold(now, id.number, &Error::invalid(cause));
        }
        if self.extend(now, id.number, extent.tokens, &extent.blocks) {
            self.expect(now, id.number, Written::Some(extent), after);
        }
    }

    /// The host's own channel to this rank can be quicker than the scheduler's link.
    fn keep_early_advance(&mut self, now: Instant, id: HoldId, growth: Growth) {
        if !self.early_advances.contains_key(&id) {
            if self.early_advances.len() >= self.limits.holds {
                return;
            }
            let due = Some(now + self.lease);
            self.effects.push_back(Effect::Alarm(Alarm(Timer::EarlyAdvances(id), due)));
        }
        let waiting = self.early_advances.entry(id).or_default();
        // One too many is kept, so that the hold is refused as it would be had it come first.
        if waiting.len() <= PENDING_ADVANCES {
            waiting.push(growth);
        }
    }

    pub(super) fn replay_early_advances(&mut self, now: Instant, id: HoldId) {
        let Some(advances) = self.early_advances.remove(&id) else { return };
        self.effects.push_back(Effect::Alarm(Alarm(Timer::EarlyAdvances(id), None)));
        advances.into_iter().for_each(|growth| self.advance(now, id, growth));
    }

    pub(super) fn complete(
        &mut self,
        now: Instant,
        number: u64,
        contents: Contents,
        after: Option<Arc<dyn DeviceEvent>>,
    ) {
        let Some(hold) = self.holds.get(&number).filter(|it| it.terms.is_growing) else { return };
        let (tokens, Contents { blocks, attachment }) = (hold.terms.tokens, contents);
        let after = after.or_else(|| self.steps.event_for(&hold.terms.request));
        if let Some(Err(error)) = self.layout.as_ref().map(|it| it.check_offer(tokens, &blocks)) {
            return self.refuse_hold(now, number, &error);
        }
        if self.extend(now, number, tokens, &blocks)
            && let Some(hold) = self.holds.get_mut(&number)
        {
            hold.terms.contents = Contents { blocks, attachment };
            hold.terms.is_growing = false;
            self.expect(now, number, Written::All, after);
        }
    }

    /// Takes tables that agree with those so far. Otherwise some bytes that have been read may be
    /// another request's, and the hold ends.
    fn extend(&mut self, now: Instant, number: u64, tokens: u32, blocks: &BlockTables) -> bool {
        let Some(hold) = self.holds.get_mut(&number) else { return false };
        let known = &mut hold.terms.contents.blocks;
        let agree = |(old, new): (&Vec<_>, &Vec<_>)| old.starts_with(new) || new.starts_with(old);
        if !known.iter().zip(blocks.iter()).all(agree) {
            let cause = "its block tables differ from those of an earlier advance";
            self.refuse_hold(now, number, &Error::invalid(cause));
            return false;
        }
        if tokens > hold.announced_tokens || block_count(blocks) > block_count(known) {
            (hold.announced_tokens, *known) = (tokens, blocks.clone());
            let (hold, blocks) = (hold.terms.hold, blocks.clone());
            self.effects.push_back(Effect::Occupy { hold, tokens, blocks });
        }
        true
    }

    fn expect(
        &mut self,
        now: Instant,
        number: u64,
        written: Written,
        after: Option<Arc<dyn DeviceEvent>>,
    ) {
        if let Some(hold) = self.holds.get_mut(&number) {
            let news = hold.readiness.expect(written, after);
            hold.spread(now, news, &mut self.issued, &mut self.effects);
        }
    }
}
