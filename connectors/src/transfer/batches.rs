//! Lets the ticket of a batch's first prompt lead to the others, since a client gets no other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use kvferry_engine::{Digest, Engine, HoldId, Ticket};

use super::keys;
use crate::Place;

/// An offer can have only so many keys.
const MAX_NAMESAKES: usize = 8;

/// The offers of each call that are whole and have not ended. Its prompts may end in any order.
#[derive(Default)]
pub(super) struct Batches(HashMap<String, Batch>);

#[derive(Default)]
struct Batch {
    /// Those of first prompts: one, unless clients have given several calls one name.
    firsts: Vec<HoldId>,
    /// One for each content. Its samples and its equals are its family, and end with it.
    others: HashMap<Digest, Ticket>,
}

impl Batches {
    pub fn join(&mut self, engine: &Engine, place: &Place, ticket: &Ticket) {
        let Batch { firsts, others } = self.0.entry(place.call.clone()).or_default();
        let link = |first: HoldId, other: &Ticket| {
            if let Err(error) = engine.add_key(other, &keys::in_batch(first, other.digest())) {
                tracing::debug!(%error, "a batch's first ticket will not lead to another prompt");
            }
        };
        if place.prompt == 0 {
            firsts.push(ticket.hold());
            others.values().for_each(|other| link(ticket.hold(), other));
        } else if let Entry::Vacant(entry) = others.entry(ticket.digest()) {
            entry.insert(ticket.clone());
            firsts.iter().rev().take(MAX_NAMESAKES).for_each(|&first| link(first, ticket));
        }
    }

    pub fn leave(&mut self, place: &Place, ticket: &Ticket) {
        let Some(Batch { firsts, others }) = self.0.get_mut(&place.call) else { return };
        firsts.retain(|&first| first != ticket.hold());
        if others.get(&ticket.digest()) == Some(ticket) {
            others.remove(&ticket.digest());
        }
        if firsts.is_empty() && others.is_empty() {
            self.0.remove(&place.call);
        }
    }
}
