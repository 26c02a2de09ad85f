//! One sequence's offers under its key, from its first chunk to its end.

use std::time::{Duration, Instant};

use kvferry_engine::{HoldId, ReleaseCause, Ticket};

use super::scheduler::Shared;
use super::{keys, params};
use crate::{Params, Place};

pub(super) struct Push {
    room: String,
    /// A router has named the room, so decode will come for each sequence by its key.
    pub is_named: bool,
    key: String,
    pub stream: Stream,
    was_cut_short: bool,
    /// Its offers that have been withdrawn, and may have the key still.
    ending: Vec<HoldId>,
}

/// The offer of a prompt that is being computed.
pub(super) enum Stream {
    /// The next chunk opens it.
    Due,
    Growing(Growing),
    /// It has failed, so the prompt will be offered when it is whole.
    AtEnd,
    /// Decode has come and gone.
    Unwanted,
}

pub(super) struct Growing {
    pub ticket: Ticket,
    /// How far it has been advanced.
    pub tokens: u32,
    activity: Activity,
}

#[derive(Clone, Copy)]
enum Activity {
    Computing,
    /// The last step that was built computes it, and may be running still.
    Computed,
    IdleSince(Instant),
}

impl Push {
    pub fn new(room: Option<&str>, place: &Place) -> Self {
        let (is_named, room) = (room.is_some(), room.unwrap_or(&place.call));
        let key = keys::in_room(room, place);
        let (room, stream) = (room.into(), Stream::Due);
        Self { room, is_named, key, stream, was_cut_short: false, ending: Vec::new() }
    }

    pub fn invitation(&self, shared: &Shared) -> Params {
        params::invitation(
            shared.engine.address(),
            shared.instance.ranks,
            &self.room,
            self.is_named,
        )
    }

    /// Whether decode may be waiting for a first sign of this sequence.
    pub fn is_awaited(&self) -> bool {
        !self.was_cut_short && matches!(self.stream, Stream::Due | Stream::AtEnd)
    }

    pub fn open(&mut self, shared: &Shared, request: &str, ticket: Ticket) {
        self.publish(shared, request, &ticket);
        self.stream = Stream::Growing(Growing { ticket, tokens: 0, activity: Activity::Computing });
    }

    /// Gives `ticket` the key, unless a former offer has yet to let go of it.
    pub fn publish(&self, shared: &Shared, request: &str, ticket: &Ticket) {
        if !self.ending.is_empty() {
            return;
        }
        // A decode that lost a former offer gives this one up.
        let again = self.was_cut_short.then(|| keys::again(&self.key));
        for key in again.iter().chain([&self.key]) {
            if let Err(error) = shared.engine.add_key(ticket, key) {
                tracing::warn!(request, %error, "decode will find this prompt only by its ticket");
            }
        }
    }

    /// Ends the growing offer, if there is one. A later chunk opens another.
    pub fn interrupt(&mut self, shared: &Shared) {
        if let Stream::Growing(Growing { ticket, .. }) = &self.stream {
            shared.engine.withdraw(ticket);
            self.ending.push(ticket.hold());
            (self.stream, self.was_cut_short) = (Stream::Due, true);
        }
    }

    /// A host that computes tokens again has found their KV wrong, as after another connector's load
    /// has failed. Decode may have read it by then.
    pub fn interrupt_if_rewound(&mut self, shared: &Shared, first_token: u32) {
        if matches!(&self.stream, Stream::Growing(growing) if first_token < growing.tokens) {
            self.interrupt(shared);
        }
    }

    /// Interrupts a stream that no step has computed for `grace`. It is called with each step.
    pub fn interrupt_if_idle(&mut self, shared: &Shared, grace: Duration) {
        let Stream::Growing(Growing { activity, .. }) = &mut self.stream else { return };
        match *activity {
            Activity::Computing => *activity = Activity::Computed,
            Activity::Computed => *activity = Activity::IdleSince(Instant::now()),
            Activity::IdleSince(since) if since.elapsed() >= grace => self.interrupt(shared),
            Activity::IdleSince(_) => {}
        }
    }

    /// One of the request's holds has ended. `whole` is its offer, if it has finished.
    pub fn released(
        &mut self,
        shared: &Shared,
        request: &str,
        (hold, cause): (HoldId, ReleaseCause),
        whole: Option<&Ticket>,
    ) {
        let growing = match &self.stream {
            Stream::Growing(growing) => Some(&growing.ticket),
            _ => None,
        };
        if self.ending.contains(&hold) {
            self.ending.retain(|&other| other != hold);
            whole.or(growing).inspect(|ticket| self.publish(shared, request, ticket));
        } else if growing.is_some_and(|ticket| ticket.hold() == hold) {
            self.was_cut_short = true;
            self.stream = match cause {
                ReleaseCause::GivenUp | ReleaseCause::Sibling | ReleaseCause::PeerLost => {
                    Stream::Unwanted
                }
                _ => Stream::AtEnd,
            };
        }
    }
}

impl Growing {
    pub fn keep_active(&mut self) {
        self.activity = Activity::Computing;
    }
}
