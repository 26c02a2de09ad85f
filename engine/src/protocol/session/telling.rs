//! How requests leave for the producer's ranks.
//!
//! A *farewell* says that a hold is no longer needed. It has no answer, and a hold whose rank hears
//! neither that nor the claim stays for its lease. So it is said again if its link breaks.

use std::mem::take;
use std::time::{Duration, Instant};

use super::{Effect, Links, Session, Timer};
use crate::config::limits::FAREWELLS;
use crate::error::Error;
use crate::message::Request;
use crate::protocol::Alarm;

/// Longer than a short pull, and nothing beside any lease or timeout.
const LONGEST_DEFERRAL: Duration = Duration::from_millis(1);

impl Session {
    pub(super) fn send(&mut self, rank: u32, request: Request) {
        self.send_deferred();
        self.effects.push_back(Effect::Send(rank, request));
    }

    /// Sends with the next request if that comes soon, so that the producer wakes once for both.
    pub(super) fn defer(&mut self, now: Instant, rank: u32, request: Request) {
        if self.deferred.is_empty() {
            let due = Some(now + LONGEST_DEFERRAL);
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Deferred, due)));
        }
        self.deferred.push((rank, request));
    }

    pub(super) fn send_deferred(&mut self) {
        let deferred = self.deferred.drain(..);
        self.effects.extend(deferred.map(|(rank, request)| Effect::Send(rank, request)));
    }

    /// Sends a farewell to every producer rank, now or once they are reached.
    pub(super) fn tell_all(&mut self, request: Request) {
        match &mut self.links {
            &mut Links::Up { ranks, .. } => {
                (0..ranks).for_each(|rank| self.send(rank, request));
                self.note_farewell(request);
            }
            Links::Dialling { unsent, .. } if unsent.len() < self.unsent_limit => {
                unsent.push(request);
            }
            // The lease is what frees a hold whose consumer cannot be heard.
            Links::Dialling { .. } | Links::Down => {}
        }
    }

    pub(super) fn note_farewell(&mut self, request: Request) {
        if self.farewells.len() == FAREWELLS {
            self.farewells.pop_front();
        }
        self.farewells.push_back(request);
    }

    /// Those that have had their second chance are left to the lease.
    pub(super) fn take_farewells(&mut self) -> Vec<Request> {
        match &mut self.links {
            Links::Up { .. } => take(&mut self.farewells).into(),
            Links::Dialling { unsent, last_words: false, .. } => take(unsent),
            Links::Dialling { last_words: true, .. } | Links::Down => Vec::new(),
        }
    }

    /// A producer that breaks a link may well be there still, as when it registers its cache anew.
    pub(super) fn lost(&mut self, now: Instant, error: Error) {
        let unsent = self.part(now, error);
        if !unsent.is_empty() {
            self.links = Links::Dialling { unsent, give_ups: Vec::new(), last_words: true };
            self.effects.push_back(Effect::Dial(self.epoch));
        }
    }
}
