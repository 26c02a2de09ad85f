//! The keys under which prefill and decode meet. Servers of every release must agree on them.

use kvferry_engine::{Digest, HoldId};

use crate::{Place, Request};

/// A request whose host knows no place for it is a call of its own.
pub(super) fn place_of(request: &dyn Request) -> Place {
    request.place().unwrap_or_else(|| Place::new(request.id(), 0, 0))
}

/// One sequence of the call that both sides know as `room`.
pub(super) fn in_room(room: &str, place: &Place) -> String {
    format!("prompt {} sample {} of {room}", place.prompt, place.sample)
}

/// A further prompt of the batch whose first has the hold `first`.
pub(super) fn in_batch(first: HoldId, digest: Digest) -> String {
    let digest: String = digest.0.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{digest} beside {first}")
}

/// What a sequence is offered as, besides its `key`, after an offer of it has been cut short.
pub(super) fn again(key: &str) -> String {
    format!("again {key}")
}
