//! An instance's offers by their keys, and the claims that wait for a key to be offered.

mod rooms;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use self::rooms::Rooms;
use super::recent::Recent;
use super::waiting::Waiting;
use super::{Alarm, Effects};
use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, Digest, HoldId, LinkId};
use crate::message::{Answer, Listing, Request, Seek};
use crate::ticket::Ticket;
use crate::types::{ReleaseCause, Role};

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Offer(Digest, Ticket),
    Ended(HoldId, ReleaseCause),
    Seek(LinkId, Seek),
    List(LinkId, Listing),
    /// No key is to come, so nobody should wait for one.
    Drain,
    LinkLost(LinkId),
    Timer(Timer),
}

#[derive(Clone, Debug)]
pub(crate) enum Effect {
    Answer(LinkId, Answer),
    /// Tells whoever listed this offer that no party will pull it.
    GiveUp(LinkId, Request),
    Alarm(Alarm<Timer>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    Parked(Digest, LinkId, ClaimId),
    Listed(Digest, HoldId),
}

/// A hold that has ended. One that was cut short under its claim is not kept, since a producer that
/// preempted it may offer it again.
struct Missed {
    digest: Digest,
    cause: ReleaseCause,
    ended_at: Instant,
}

pub(crate) struct Keys {
    pub effects: Effects<Effect>,
    role: Role,
    key_timeout: Duration,
    longest_wait: Duration,
    /// With the one claim that has been given the ticket.
    offered: HashMap<Digest, (Ticket, Option<ClaimId>)>,
    keys: HashMap<HoldId, Vec<Digest>>,
    missed: Recent<Digest, Option<Missed>>,
    parked: Waiting<Digest, Seek>,
    rooms: Rooms,
}

impl Keys {
    pub fn new(config: &EngineConfig, role: Role) -> Self {
        let (effects, offered, keys, missed) = Default::default();
        let EngineConfig { key_timeout, max_lease, limits, .. } = *config;
        let (parked, longest_wait) =
            (Waiting::new(limits.early_messages), max_lease.max(key_timeout));
        let rooms = Rooms::new(limits.holds);
        Self { effects, role, key_timeout, longest_wait, offered, keys, missed, parked, rooms }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::Offer(key, ticket) => self.offer(now, key, ticket),
            Input::Ended(hold, cause) => self.ended(now, hold, cause),
            Input::Seek(link, seek) => self.seek(now, link, seek),
            Input::List(link, listing) => self.list(now, link, listing),
            Input::LinkLost(lost) => {
                self.unpark(|it| it.take_all(|link| link == lost));
                self.lose_lister(lost);
            }
            Input::Drain => {
                for (link, seek) in self.unpark(|it| it.take_all(|_| true)) {
                    let cause = "the producer is draining, and will not offer this key";
                    self.refuse(link, seek, Error::new(ErrorKind::Withdrawn, cause));
                }
            }
            Input::Timer(Timer::Listed(room, hold)) => self.expire_listing(room, hold),
            Input::Timer(Timer::Parked(key, link, claim)) => {
                let is_due = |on, seek: &Seek| (on, seek.claim) == (link, claim);
                for (link, seek) in self.unpark(|it| it.take(key, is_due)) {
                    let waited = self.wait_of(&seek);
                    let cause =
                        format!("the key was not offered within {waited:?} (`key_timeout`)");
                    self.refuse(link, seek, Error::new(ErrorKind::Expired, cause));
                }
            }
        }
        debug_assert!(self.offered.len() >= self.keys.len());
    }

    /// Claims that wait for an offer, and listed offers that wait for claims.
    pub fn parked_count(&self) -> usize {
        self.parked.len() + self.rooms.len()
    }

    fn wait_of(&self, seek: &Seek) -> Duration {
        seek.patience.unwrap_or_default().min(self.longest_wait)
    }

    fn offer(&mut self, now: Instant, key: Digest, ticket: Ticket) {
        if self.offered.contains_key(&key) {
            return;
        }
        self.keys.entry(ticket.hold()).or_default().push(key);
        self.offered.insert(key, (ticket, None));
        let mut seekers = self.unpark(|it| it.take(key, |_, _| true));
        // Whoever only gives the key up must not take it from a claim.
        seekers.sort_by_key(|(_, seek)| seek.digest.is_none());
        seekers.into_iter().for_each(|(link, seek)| self.seek(now, link, seek));
    }

    fn ended(&mut self, now: Instant, hold: HoldId, cause: ReleaseCause) {
        for key in self.keys.remove(&hold).unwrap_or_default() {
            let Some((ticket, taker)) = self.offered.remove(&key) else { continue };
            let missed = Missed { digest: ticket.digest(), cause, ended_at: now };
            self.missed
                .insert(key, (taker.is_none() || cause == ReleaseCause::Read).then_some(missed));
        }
    }

    fn seek(&mut self, now: Instant, link: LinkId, seek: Seek) {
        let outcome = match (seek.party, self.offered.get_mut(&seek.key)) {
            (Some(party), _) => self.seek_in_room(now, link, seek, party),
            (None, None) => self.park(now, link, seek),
            (None, Some((ticket, _))) if !seek.accepts(ticket.digest()) => Err(other_tokens()),
            (None, Some((ticket, taker))) => {
                if seek.patience.is_some() && *taker.get_or_insert(seek.claim) != seek.claim {
                    return self.refuse(link, seek, used_twice());
                }
                let found = Answer::Found(seek.claim, ticket.clone());
                return self.effects.push_back(Effect::Answer(link, found));
            }
        };
        outcome.unwrap_or_else(|error| self.refuse(link, seek, error));
    }

    fn park(&mut self, now: Instant, link: LinkId, seek: Seek) -> Result<(), Error> {
        if !self.role.schedules() {
            let role = self.role.in_words();
            let cause =
                format!("the address is that of {role}; give its instance's `listen` address");
            return Err(Error::invalid(cause));
        }
        if let Some(Some(missed)) = self.missed.get(&seek.key)
            && seek.accepts(missed.digest)
            && now < missed.ended_at + self.key_timeout
        {
            return Err(missed.cause.refusal());
        }
        if seek.patience.is_none() {
            return Err(Error::new(
                ErrorKind::Withdrawn,
                "the producer has no offer with this key",
            ));
        }
        match self.parked.get(seek.key).iter().find(|(_, rival)| rival.digest == seek.digest) {
            Some(rival) if *rival != (link, seek) => Err(used_twice()),
            _ => self.keep_waiting(now, link, seek),
        }
    }

    fn keep_waiting(&mut self, now: Instant, link: LinkId, seek: Seek) -> Result<(), Error> {
        if self.parked.get(seek.key).contains(&(link, seek)) {
            return Ok(());
        }
        if !self.parked.keep(seek.key, link, seek) {
            let cause = format!(
                "`limits.early_messages` ({}) claims from this peer already wait for their keys",
                self.parked.quota
            );
            return Err(Error::new(ErrorKind::Overloaded, cause));
        }
        let due = Some(now + self.wait_of(&seek));
        self.effects
            .push_back(Effect::Alarm(Alarm(Timer::Parked(seek.key, link, seek.claim), due)));
        Ok(())
    }

    fn unpark(
        &mut self,
        take: impl FnOnce(&mut Waiting<Digest, Seek>) -> Vec<(LinkId, Seek)>,
    ) -> Vec<(LinkId, Seek)> {
        let gone = take(&mut self.parked);
        let timers = gone.iter().map(|(link, seek)| Timer::Parked(seek.key, *link, seek.claim));
        self.effects.extend(timers.map(|timer| Effect::Alarm(Alarm(timer, None))));
        gone
    }

    fn refuse(&mut self, link: LinkId, seek: Seek, error: Error) {
        self.effects.push_back(Effect::Answer(link, Answer::ClaimRefused(seek.claim, error)));
    }

    /// Whether nothing is left of any request.
    #[cfg(any(test, feature = "testing"))]
    pub fn is_empty(&self) -> bool {
        self.offered.is_empty()
            && self.keys.is_empty()
            && self.parked.lowest_key().is_none()
            && self.parked_count() == 0
    }
}

fn other_tokens() -> Error {
    let cause = "the offer with this key is for other tokens than this request's";
    Error::new(ErrorKind::DigestMismatch, cause)
}

fn used_twice() -> Error {
    Error::new(ErrorKind::SpentTicket, "the key is spent: another request has claimed it")
}
