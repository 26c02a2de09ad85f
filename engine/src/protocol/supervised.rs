//! Handling one input so that a panic loses nothing.
//!
//! An effect leaves its queue only once it has been carried out, so after a panic it is carried out
//! again. A panic inside a machine leaves its state in doubt, and that input is never repeated.

use super::Effects;

/// A machine, together with whatever carries out its effects.
pub(crate) trait Supervised {
    type Input;
    type Effect: Clone;

    /// Gives the input to the machine, which queues effects.
    fn decide(&mut self, input: Self::Input);

    fn effects(&mut self) -> &mut Effects<Self::Effect>;

    /// Doing this twice in a row, or again after a panic half-way, must do no harm. It may return
    /// the machine's next input.
    fn carry_out(&mut self, effect: Self::Effect) -> Option<Self::Input>;

    /// Follows a panic in [`decide`](Self::decide). Neither the machine's state nor its queued
    /// effects can be trusted.
    fn recover(&mut self);
}

/// A place in a turn, at which a test may panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Point {
    Start,
    InMachine,
    /// With how often the effect has been tried before.
    BeforeEffect(u32),
    AfterEffect(u32),
    End,
}

/// How far the handling of an input has come.
pub(crate) struct Turn<I> {
    input: Option<I>,
    is_deciding: bool,
    tries: u32,
}

impl<I> Turn<I> {
    pub fn new(input: I) -> Self {
        Self { input: Some(input), is_deciding: false, tries: 0 }
    }

    /// Finishes the turn. After a panic, call it again.
    pub fn run<S: Supervised<Input = I>>(
        &mut self,
        actor: &mut S,
        mut pass: impl FnMut(&mut S, Point),
    ) {
        if self.is_deciding {
            actor.recover();
            self.is_deciding = false;
        }
        pass(actor, Point::Start);
        loop {
            if let Some(input) = self.input.take() {
                self.is_deciding = true;
                actor.decide(input);
                pass(actor, Point::InMachine);
                self.is_deciding = false;
            }
            let Some(effect) = actor.effects().front().cloned() else { break };
            let tries = self.tries;
            self.tries += 1;
            pass(actor, Point::BeforeEffect(tries));
            let next_input = actor.carry_out(effect);
            pass(actor, Point::AfterEffect(tries));
            actor.effects().pop_front();
            (self.input, self.tries) = (next_input, 0);
        }
        pass(actor, Point::End);
    }
}
