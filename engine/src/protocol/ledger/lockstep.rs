//! Offers in lockstep, which each rank grows and completes in blocks of its own.

use std::sync::Arc;
use std::time::Instant;

use super::{Effect, Ledger};
use crate::error::Error;
use crate::ids::HoldId;
use crate::memory::DeviceEvent;
use crate::message::{BlockTables, Contents, Report};
use crate::types::{ReleaseCause, Role};

/// A rank's hold is whole once both its host and its scheduler have completed it.
#[derive(Default)]
pub(super) struct Lockstep {
    is_demanded: bool,
    share: Option<(BlockTables, Option<Arc<dyn DeviceEvent>>)>,
    /// What the scheduler has given, of which only the attachment counts.
    ending: Option<Contents>,
}

impl Ledger {
    /// A rank that nobody reads from learns of the demand through its scheduler.
    pub(super) fn being_read(&mut self, hold: HoldId) {
        if self.demand(hold.number) {
            self.report(Report::Demanded(hold));
        }
    }

    /// Returns whether that is news.
    pub(super) fn demand(&mut self, number: u64) -> bool {
        let Some(hold) = self.holds.get_mut(&number) else { return false };
        let Some(ticket) = &hold.terms.lockstep else { return false };
        let is_news = !std::mem::replace(&mut hold.lockstep.is_demanded, true);
        if is_news {
            let (request, ticket) = (hold.terms.request.clone(), ticket.clone());
            self.effects.push_back(Effect::Demanded { request, ticket });
        }
        is_news
    }

    pub(super) fn host_completes(
        &mut self,
        now: Instant,
        number: u64,
        contents: Contents,
        after: Option<Arc<dyn DeviceEvent>>,
    ) {
        match self.holds.get_mut(&number) {
            _ if self.role == Role::Solo => self.complete(now, number, contents, after),
            Some(hold) if hold.terms.lockstep.is_some() => {
                hold.lockstep.share.get_or_insert((contents.blocks, after));
                self.complete_if_both_have(now, number);
            }
            _ => {
                let cause = "a rank has completed it, but it is not in lockstep";
                self.refuse_hold(now, number, &Error::invalid(cause));
            }
        }
    }

    pub(super) fn scheduler_completes(&mut self, now: Instant, number: u64, contents: Contents) {
        match self.holds.get_mut(&number).filter(|hold| hold.terms.lockstep.is_some()) {
            Some(hold) => {
                hold.lockstep.ending = Some(contents);
                self.complete_if_both_have(now, number);
            }
            None => self.complete(now, number, contents, None),
        }
    }

    /// Any other hold's blocks are the scheduler's to hand out, so only it may end that one.
    pub(super) fn withdraw_share(&mut self, now: Instant, number: u64) {
        if self.holds.get(&number).is_some_and(|hold| hold.terms.lockstep.is_some()) {
            self.end(now, number, ReleaseCause::Withdrawn);
        }
    }

    fn complete_if_both_have(&mut self, now: Instant, number: u64) {
        let Some(Lockstep { share, ending: Some(ending), .. }) =
            self.holds.get_mut(&number).map(|hold| &mut hold.lockstep)
        else {
            return;
        };
        if let Some((blocks, after)) = share.take() {
            let contents = Contents { blocks, attachment: ending.attachment.clone() };
            self.complete(now, number, contents, after);
        }
    }
}
