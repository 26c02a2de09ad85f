//! What consumers ask of the ledger.

use std::time::Instant;

use super::early::NO_LINK;
use super::hold::OpenRead;
use super::{Effect, Ledger, Timer};
use crate::error::{Error, ErrorKind};
use crate::ids::LinkId;
use crate::message::{Answer, Ask, Request};
use crate::protocol::Alarm;
use crate::types::ReleaseCause;

impl Ledger {
    pub(super) fn request(&mut self, now: Instant, link: LinkId, request: Request) {
        self.answer(now, link, request);
        if self.owns(request.hold) {
            self.settle(now, request.hold.number);
        }
    }

    /// All of them count before the hold is settled, so that a release cannot end it under an
    /// early read.
    pub(super) fn replay_early(&mut self, now: Instant, number: u64) {
        if self.early.waits_for(number) {
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Early(number), None)));
        }
        for (link, request) in self.early.take(number, |_, _| true) {
            self.answer(now, link, request);
        }
    }

    /// Whoever waits for a hold below the floor waits in vain.
    pub(super) fn raise_floor(&mut self, now: Instant, floor: u64) {
        self.seen.insert_below(floor);
        while let Some(number) = self.early.lowest_key().filter(|number| *number < floor) {
            self.replay_early(now, number);
        }
    }

    pub(super) fn expire_early(&mut self, number: u64) {
        for (link, request) in self.early.take(number, |_, _| true) {
            let message = "the producer rank never got the offer that this ticket names";
            self.refuse(link, request.ask, Error::new(ErrorKind::ForeignTicket, message));
        }
    }

    pub(super) fn lose_consumer(&mut self, now: Instant, link: LinkId) {
        self.early.orphan(link);
        for number in self.holds_by_link.remove(&link).unwrap_or_default() {
            if let Some(hold) = self.holds.get_mut(&number) {
                hold.lose_link(link, &mut self.effects);
                self.settle(now, number);
            }
        }
    }

    fn answer(&mut self, now: Instant, link: LinkId, request: Request) {
        if let Err(error) = self.try_answer(now, link, request) {
            self.refuse(link, request.ask, error);
        }
    }

    fn try_answer(&mut self, now: Instant, link: LinkId, request: Request) -> Result<(), Error> {
        let Request { hold: id, seal, ask } = request;
        if let Ask::Done { reader, confirm: Some(grant), .. } = ask
            && self.lasted.get(&(grant, reader)).is_some()
        {
            self.effects.push_back(Effect::Answer(link, Answer::Lasted(reader.pull)));
            return Ok(());
        }
        if !self.owns(id) {
            let message = "the ticket is from an earlier run of the producer, or from another one";
            return Err(Error::new(ErrorKind::StaleTicket, message));
        }
        let vouched = self.is_vouched(now);
        let Some(hold) = self.holds.get_mut(&id.number) else {
            return self.without_hold(now, link, request);
        };
        if !hold.terms.has_seal(seal) {
            let message = "the ticket does not match the offer that it names";
            return Err(Error::new(ErrorKind::ForeignTicket, message));
        }
        if link != NO_LINK && hold.links.insert(link) {
            self.holds_by_link.entry(link).or_default().insert(id.number);
        }
        let (issued, effects) = (&mut self.issued, &mut self.effects);
        match ask {
            Ask::Claim(attempt) => hold.claim(now, link, attempt, None, effects),
            Ask::Reserve(attempt) => hold.claim(now, link, attempt, Some(issued), effects),
            Ask::Read(reader) => (hold.read(now, reader, OpenRead::whole(link), issued, effects))
                .map(|()| self.being_read(id)),
            Ask::Follow(reader) => {
                (hold.read(now, reader, OpenRead::growing(link), issued, effects))
                    .map(|()| self.being_read(id))
            }
            Ask::Use(reader, pass) => {
                hold.read(now, reader, OpenRead::under(pass, link), issued, effects)
            }
            Ask::Release(attempt) => hold.let_go(attempt, effects),
            Ask::Done { reader, loaded, confirm } => {
                let open = hold.done(reader, loaded, effects)?;
                let Some(grant) = confirm else { return Ok(()) };
                if open != Some(grant) || !vouched {
                    return Err(ReleaseCause::PeerLost.refusal());
                }
                self.lasted.insert((grant, reader), ());
                effects.push_back(Effect::Answer(link, Answer::Lasted(reader.pull)));
                Ok(())
            }
        }
    }

    fn without_hold(&mut self, now: Instant, link: LinkId, request: Request) -> Result<(), Error> {
        let number = request.hold.number;
        if self.seen.contains(number) {
            let forgotten = || Error::new(ErrorKind::SpentTicket, "the ticket's hold has ended");
            return Err(self.causes.get(&request.hold).map_or_else(forgotten, |c| c.refusal()));
        }
        let first = !self.early.waits_for(number);
        let kept = self.early.keep_once(link, request);
        self.effects.push_back(Effect::EarlyMessage { kept });
        if !kept {
            let message = format!(
                "`limits.early_messages` ({}) messages from this peer already wait for offers",
                self.limits.early_messages
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        if first {
            let due = Some(now + self.lease);
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Early(number), due)));
        }
        Ok(())
    }

    fn refuse(&mut self, link: LinkId, ask: Ask, error: Error) {
        self.effects.extend(ask.refusal(error).map(|answer| Effect::Answer(link, answer)));
    }

    /// Whether nothing is left of any request.
    #[cfg(any(test, feature = "testing"))]
    pub fn is_empty(&self) -> bool {
        self.hold_count() == 0
            && self.issued.is_empty()
            && self.early.len() == 0
            && self.early_advances.is_empty()
            && self.families.is_empty()
            && self.holds_by_link.values().all(|holds| holds.is_empty())
    }
}
