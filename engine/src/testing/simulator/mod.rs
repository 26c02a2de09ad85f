//! A deterministic simulation of several producers and consumers.
//!
//! It drives an engine's state machines through the same supervised turns as its actors, with the
//! real planner, outlet and board, under a simulated clock and network. A seed fixes everything, so a failure replays. Every run checks:
//!
//! 1. a pull that succeeds holds the bytes that were offered;
//! 2. every offer and pull ends once, in bounded time, and after that nothing writes a pull's blocks
//!    or copies an offer's under a grant;
//! 3. nothing is left at the end, and no lease runs out and no pull gives up on its producer
//!    unless something was really lost, however long a model step takes;
//! 7. no pull loads KV that has another fingerprint than its claim.

mod consumer;
mod decode;
mod faults;
mod host;
mod keys;
mod lockstep;
mod network;
mod prefill;
mod producer;
mod reads;
mod supervision;
mod world;

use std::collections::BTreeMap;
use std::fmt;

#[cfg(test)]
pub(crate) use host::Kernel;
pub(crate) use world::layout;

/// A part of the protocol to take out, to show that the simulator notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sabotage {
    /// Consumers read without waiting for a grant, as if the ticket listed the blocks.
    NoGrant,
    /// Consumers do not ask whether a one-sided read's grant lasted.
    NoConfirmation,
    /// Ranks drop what arrives before its offer.
    NoEarlyStaging,
    /// Schedulers free a lost rank's holds without waiting until it can confirm no more.
    NoRankFence,
    /// Ranks end a hold without waiting for the copies that are running under its grants.
    NoDrain,
    /// Consumers fail over without waiting for the broken transport to stop writing.
    NoFailoverFence,
    /// Ranks leave closed grants on their boards.
    NoBoardErasure,
    /// Actors drop the effect that a panic interrupts.
    NoEffectRetry,
    /// Ranks leave the fingerprint out of their grants.
    NoFingerprint,
    /// Ranks grant an advance without waiting for its device event.
    NoAdvanceEvent,
    /// Consumers have only the first read of a growing offer confirmed.
    NoLaterConfirmation,
    /// Consumers take whatever has their key, without comparing its digest.
    NoDigestWithKey,
    /// Schedulers refuse a claim whose key has not been offered yet.
    NoParking,
    /// Ranks leave a claim's pass open when its hold ends.
    NoPassClosure,
    /// Ranks in lockstep take the tables of the first rank for their own.
    NoOwnTables,
    /// The claims of a party each take an offer for themselves.
    NoParty,
}

/// A promise that a run broke.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Replays the run.
    pub seed: u64,
    /// Which promise: 1 for right bytes, 2 for one ending, 3 for nothing held, 7 for
    /// the right model.
    pub promise: u8,
    /// What happened, and when.
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {} broke promise {}: {}", self.seed, self.promise, self.what)
    }
}

impl std::error::Error for Violation {}

/// How often each kind of thing happened, such as `("released", "expired")`.
pub type Tally = BTreeMap<(&'static str, &'static str), u64>;

/// Runs one seed, adding what happened to `tally`. Each step is logged at `trace` level.
///
/// # Errors
/// The first promise that was broken.
pub fn run(seed: u64, sabotage: Option<Sabotage>, tally: &mut Tally) -> Result<(), Violation> {
    world::World::new(seed, sabotage, tally).run()
}

#[cfg(test)]
mod tests {
    /// The integration tests run thousands. These give the unit tests a quick verdict.
    #[test]
    fn the_first_seeds_keep_every_promise() {
        for seed in 0..200 {
            super::run(seed, None, &mut super::Tally::new()).unwrap_or_else(|it| panic!("{it}"));
        }
    }
}
