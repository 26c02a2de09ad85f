//! Lets the ticket of a batch's first prompt lead to the others, since a client gets no other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use kvferry_engine::{Digest, Engine, HoldId, ReleaseCause, Ticket};

use super::keys;
use crate::Place;

/// An offer can have only so many keys.
const MAX_NAMESAKES: usize = 8;

/// The calls that have a request here, with their whole offers. A call's prompts may end in any order.
#[derive(Default)]
pub(super) struct Batches {
    calls: HashMap<String, Batch>,
    begun: u64,
}

#[derive(Default)]
struct Batch {
    number: u64,
    requests: usize,
    /// Those of first prompts: one, unless clients have given several calls one name.
    firsts: Vec<HoldId>,
    /// One for each content. Its samples and its equals are its family, and end with it.
    others: HashMap<Digest, Ticket>,
}

impl Batches {
    /// Counts a request until its [`exit`](Self::exit), and returns its call's number.
    pub fn enter(&mut self, place: &Place) -> u64 {
        self.begun += 1;
        let new = Batch { number: self.begun, ..Batch::default() };
        let batch = self.calls.entry(place.call.clone()).or_insert(new);
        batch.requests += 1;
        batch.number
    }

    pub fn exit(&mut self, place: Option<Place>) {
        if let Some(Entry::Occupied(mut batch)) = place.map(|place| self.calls.entry(place.call)) {
            batch.get_mut().requests -= 1;
            if batch.get().requests == 0 {
                batch.remove();
            }
        }
    }

    pub fn join(&mut self, engine: &Engine, place: &Place, ticket: &Ticket) {
        let Some(Batch { firsts, others, .. }) = self.calls.get_mut(&place.call) else { return };
        let link = |first: HoldId, other: &Ticket| {
            if let Err(error) = engine.add_key(other, &keys::in_batch(first, other.digest())) {
                tracing::debug!(%error, "a batch's first ticket will not lead to another prompt");
            }
        };
        if place.prompt == 0 {
            firsts.drain(..firsts.len().saturating_sub(MAX_NAMESAKES - 1));
            firsts.push(ticket.hold());
            others.values().for_each(|other| link(ticket.hold(), other));
        } else if let Entry::Vacant(entry) = others.entry(ticket.digest()) {
            entry.insert(ticket.clone());
            firsts.iter().for_each(|&first| link(first, ticket));
        }
    }

    pub fn leave(&mut self, place: &Place, ticket: &Ticket, cause: ReleaseCause) {
        let Some(Batch { firsts, others, .. }) = self.calls.get_mut(&place.call) else { return };
        // A call returns only when its last prompt has ended, which may be a lease after its first.
        firsts.retain(|&first| first != ticket.hold() || cause == ReleaseCause::Expired);
        if others.get(&ticket.digest()) == Some(ticket) {
            others.remove(&ticket.digest());
        }
    }
}
