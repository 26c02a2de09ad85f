//! A rank's side of the link to its scheduler.
//!
//! It is the scheduler that hands blocks out again, and one that has lost a rank cannot wait for
//! it for ever. So it vouches, beat by beat, for how long it will wait, and the rank confirms no
//! read after that time.

use std::time::Instant;

use super::seen::Seen;
use super::{Effect, Ledger, Timer};
use crate::config::limits::{LONGEST_DURATION, SHORTEST_PING_INTERVAL};
use crate::ids::LinkId;
use crate::message::{Beat, Offering, Order, Report};
use crate::protocol::Alarm;
use crate::types::{ReleaseCause, Role};

pub(super) struct Membership {
    link: LinkId,
    linked_at: Instant,
    /// `None` until the scheduler's first answer.
    vouched_until: Option<Instant>,
}

impl Ledger {
    pub(super) fn is_vouched(&self, now: Instant) -> bool {
        let until = self.membership.as_ref().and_then(|membership| membership.vouched_until);
        self.role == Role::Solo || until.is_some_and(|until| now < until)
    }

    pub(super) fn report(&mut self, report: Report) {
        self.effects.extend(self.membership.as_ref().map(|to| Effect::Report(to.link, report)));
    }

    pub(super) fn join(&mut self, now: Instant, link: LinkId) {
        match self.membership.as_ref().map(|membership| membership.link) {
            Some(old) if old == link => return,
            Some(old) => self.lose_scheduler(now, old),
            None => {}
        }
        self.membership = Some(Membership { link, linked_at: now, vouched_until: None });
        self.beat(now);
    }

    pub(super) fn lose_scheduler(&mut self, now: Instant, link: LinkId) {
        if self.membership.take_if(|membership| membership.link == link).is_some() {
            self.end_all(now, ReleaseCause::PeerLost);
            self.effects.push_back(Effect::Synced(self.generation));
        }
    }

    pub(super) fn beat(&mut self, now: Instant) {
        let Some(membership) = self.membership.as_ref().filter(|_| !self.stopped) else {
            return self.effects.push_back(Effect::Synced(self.generation));
        };
        self.report(Report::Beat {
            seat: self.seat.clone(),
            welcomed: membership.vouched_until.is_some(),
            beat: Beat {
                link_age: now - membership.linked_at,
                uptime: now - self.started_at,
                generation: self.generation,
            },
        });
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Beat, Some(now + self.beat_interval))));
    }

    pub(super) fn order(&mut self, now: Instant, link: LinkId, order: Order) {
        let Some(membership) = self.membership.as_mut().filter(|it| it.link == link) else {
            return;
        };
        let welcomed = membership.vouched_until.is_some();
        match order {
            Order::Vouch { instance, beat, valid_for, floor } => {
                let sent_at = membership.linked_at + beat.link_age.min(now - membership.linked_at);
                let until = sent_at + valid_for.min(LONGEST_DURATION);
                let until = membership.vouched_until.map_or(until, |before| before.max(until));
                membership.vouched_until = Some(until);
                self.effects.extend([Effect::VouchedUntil(until), Effect::Synced(beat.generation)]);
                if !welcomed {
                    if self.instance.replace(instance) != Some(instance) {
                        self.seen = Seen::default();
                    }
                    self.beat_interval =
                        self.beat_interval.min(valid_for / 4).max(SHORTEST_PING_INTERVAL);
                    self.beat(now);
                }
                self.raise_floor(now, floor);
            }
            Order::Offer(Offering { terms, floor }) if welcomed && self.owns(terms.hold) => {
                self.raise_floor(now, floor);
                self.offer(now, terms, None);
            }
            Order::Withdraw(hold, cause) if self.owns(hold) => self.end(now, hold.number, cause),
            Order::Recall(hold) if self.owns(hold) => self.recall(now, hold.number),
            Order::GiveUp(hold) if self.owns(hold) => self.give_up(now, hold.number),
            Order::Demanded(hold) if self.owns(hold) => _ = self.demand(hold.number),
            Order::Reject(error) => self.effects.push_back(Effect::Problem(error)),
            Order::Offer(_)
            | Order::Withdraw(..)
            | Order::Recall(_)
            | Order::GiveUp(_)
            | Order::Demanded(_) => {}
        }
    }
}
