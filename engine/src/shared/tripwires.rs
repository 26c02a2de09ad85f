//! Panics that a test has scripted for the actors.

use std::collections::VecDeque;

use dashmap::DashMap;

/// When, in the handling of one input, an actor panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// Not this time.
    Never,
    /// Before it has done anything.
    Before,
    /// After it has done everything.
    After,
    /// Inside its state machine, if it has one.
    InMachine,
    /// Just before an effect; or, if it has panicked there already, just after that effect. A long
    /// run of these panics on both sides of every effect.
    AtEffect,
}

#[derive(Default)]
pub(crate) struct Tripwires(DashMap<&'static str, VecDeque<Moment>>);

impl Tripwires {
    pub fn script(&self, actor: &'static str, moments: impl IntoIterator<Item = Moment>) {
        self.0.entry(actor).or_default().extend(moments);
    }

    pub fn next(&self, actor: &str) -> Moment {
        self.0.get_mut(actor).and_then(|mut moments| moments.pop_front()).unwrap_or(Moment::Never)
    }
}

/// Unwinds without the panic hook, whose report would only be noise.
pub(crate) fn trip() -> ! {
    std::panic::resume_unwind(Box::new("a scripted panic"))
}
