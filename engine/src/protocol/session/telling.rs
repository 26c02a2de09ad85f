//! How requests leave for the producer's ranks.

use std::time::{Duration, Instant};

use super::{Effect, Links, Session, Timer};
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

    /// Sends to every producer rank, now or once they are reached.
    pub(super) fn tell_all(&mut self, request: Request) {
        match &mut self.links {
            &mut Links::Up { ranks, .. } => (0..ranks).for_each(|rank| self.send(rank, request)),
            Links::Dialling { unsent, .. } if unsent.len() < self.unsent_limit => {
                unsent.push(request);
            }
            // The lease is what frees a hold whose consumer cannot be heard.
            Links::Dialling { .. } | Links::Down => {}
        }
    }
}
