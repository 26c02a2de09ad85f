//! Rooms, in which other instances list their offers, and parties of claims take one each.
//!
//! Unlike a key, a room may have several offers at once, as the samples of one prompt do. Nobody
//! says when a listed offer has ended. Its party then gets the ticket, and hears why from the producer.

use std::collections::HashMap;
use std::time::Instant;

use super::{Effect, Keys, Timer, other_tokens};
use crate::error::Error;
use crate::ids::{ClaimId, Digest, HoldId, LinkId};
use crate::message::{Answer, Ask, Listing, Request, Seek};
use crate::protocol::Alarm;
use crate::protocol::recent::Recent;
use crate::protocol::waiting::Waiting;
use crate::ticket::Ticket;
use crate::types::Party;

pub(super) struct Rooms {
    listed: Waiting<Digest, Ticket>,
    /// The party that has a listed offer, and how many of its claims have come.
    taken: HashMap<HoldId, (Party, u32)>,
    /// So that no repeated message lists an offer again, or takes a second one.
    seen_holds: Recent<HoldId, ()>,
    seen_claims: Recent<ClaimId, ()>,
}

impl Rooms {
    pub fn new(quota: usize) -> Self {
        let (taken, seen_holds, seen_claims) = Default::default();
        Self { listed: Waiting::new(quota), taken, seen_holds, seen_claims }
    }

    pub fn len(&self) -> usize {
        debug_assert!(self.taken.len() <= self.listed.len());
        self.listed.len()
    }

    /// The party's own offer, or else the oldest free one: for its tokens, if there is such a one.
    fn offer_for(&self, seek: &Seek, party: Party) -> Option<(LinkId, Ticket)> {
        let taken_by = |wanted: Option<Party>| {
            self.listed.get(seek.key).iter().filter(move |(_, ticket)| {
                self.taken.get(&ticket.hold()).map(|(party, _)| *party) == wanted
            })
        };
        let fitting = taken_by(None).filter(|(_, ticket)| seek.accepts(ticket.digest()));
        taken_by(Some(party)).chain(fitting).chain(taken_by(None)).next().cloned()
    }
}

impl Keys {
    pub(super) fn list(&mut self, now: Instant, link: LinkId, listing: Listing) {
        let Listing { room, ticket, patience } = listing;
        let (hold, digest) = (ticket.hold(), ticket.digest());
        if self.rooms.seen_holds.get(&hold).is_some() {
            return;
        }
        self.rooms.seen_holds.insert(hold, ());
        if !self.rooms.listed.keep(room, link, ticket.clone()) {
            return self.give_up(link, &ticket);
        }
        let due = Some(now + patience.min(self.longest_wait));
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Listed(room, hold), due)));

        // The others stay parked, with the deadlines that they have.
        let parked = || self.parked.get(room).iter().map(|(_, seek)| seek);
        let fitting = parked().filter(|seek| seek.accepts(digest));
        if let Some(party) = fitting.chain(parked()).find_map(|seek| seek.party) {
            let members = self.unpark(|it| it.take(room, |_, seek| seek.party == Some(party)));
            members.into_iter().for_each(|(link, seek)| self.seek(now, link, seek));
        }
    }

    pub(super) fn seek_in_room(
        &mut self,
        now: Instant,
        link: LinkId,
        seek: Seek,
        party: Party,
    ) -> Result<(), Error> {
        if self.rooms.seen_claims.get(&seek.claim).is_some() {
            return Ok(());
        }
        let Some((lister, ticket)) = self.rooms.offer_for(&seek, party) else {
            return self.keep_waiting(now, link, seek);
        };
        let hold = ticket.hold();
        let (_, members) = self.rooms.taken.entry(hold).or_insert((party, 0));
        *members += 1;
        self.rooms.seen_claims.insert(seek.claim, ());
        if *members >= party.members {
            self.unlist(seek.key, hold);
        }
        if !seek.accepts(ticket.digest()) {
            // Otherwise the producer's request would wait for a claim that has just failed.
            self.give_up(lister, &ticket);
            return Err(other_tokens());
        }
        self.effects.push_back(Effect::Answer(link, Answer::Found(seek.claim, ticket)));
        Ok(())
    }

    pub(super) fn expire_listing(&mut self, room: Digest, hold: HoldId) {
        if let Some((lister, ticket)) = self.unlist(room, hold) {
            self.give_up(lister, &ticket);
        }
    }

    fn give_up(&mut self, lister: LinkId, ticket: &Ticket) {
        self.effects.push_back(Effect::GiveUp(lister, Request::new(ticket, Ask::Release(None))));
    }

    /// Their timers go off in vain.
    pub(super) fn lose_lister(&mut self, lost: LinkId) {
        for (_, ticket) in self.rooms.listed.take_all(|link| link == lost) {
            self.rooms.taken.remove(&ticket.hold());
        }
    }

    fn unlist(&mut self, room: Digest, hold: HoldId) -> Option<(LinkId, Ticket)> {
        let listed = self.rooms.listed.take(room, |_, ticket| ticket.hold() == hold).pop()?;
        self.rooms.taken.remove(&hold);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Listed(room, hold), None)));
        Some(listed)
    }
}
