//! The protocol's logic, as state machines without I/O or a clock.
//!
//! Each takes an input and the time, and queues effects. Actors carry those out in an engine, and
//! the simulator does in tests. Every input may be repeated without harm, so an effect that leads to
//! one can be carried out again after a panic.

pub(crate) mod deadlines;
pub(crate) mod keys;
pub(crate) mod ledger;
mod recent;
pub(crate) mod roster;
pub(crate) mod route;
pub(crate) mod session;
pub(crate) mod supervised;
mod waiting;

use std::collections::VecDeque;
use std::time::Instant;

/// What a machine wants done, in order.
pub(crate) type Effects<E> = VecDeque<E>;

/// Sets a timer, moving it if it is set, or with `None` clears it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Alarm<T>(pub T, pub Option<Instant>);
