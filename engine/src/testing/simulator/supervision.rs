//! The actors' turns, with panics at any point in them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Sabotage;
use super::world::{Pid, World};
use crate::protocol::supervised::{Point, Supervised, Turn};
use crate::shared::tripwires::trip;

/// An actor in one process.
pub(super) struct In<'a, 'w, A> {
    pub world: &'a mut World<'w>,
    pub pid: Pid,
    pub actor: A,
    /// Whether the next effect has been carried out before. An engine's outlet then drops its event.
    pub is_repeat: bool,
}

impl<'w> World<'w> {
    pub fn supervise<A, I>(&mut self, pid: Pid, input: I, actor: A)
    where
        for<'a> In<'a, 'w, A>: Supervised<Input = I>,
    {
        if !self.processes[pid].alive {
            return;
        }
        let (mut turn, mut actor) =
            (Turn::new(input), In { world: self, pid, actor, is_repeat: false });
        while catch_unwind(AssertUnwindSafe(|| turn.run(&mut actor, In::pass))).is_err() {}
    }
}

impl<A> In<'_, '_, A>
where
    Self: Supervised,
{
    fn pass(&mut self, point: Point) {
        let world = &mut *self.world;
        let (kind, one_in) = match point {
            Point::InMachine if world.weather.calm || !world.is_busy() => return,
            Point::InMachine => ("in a machine", 300),
            Point::BeforeEffect(_) => ("before an effect", 30),
            Point::AfterEffect(_) => ("after an effect", 30),
            Point::Start | Point::End => return,
        };
        let panics = world.weather.has_panics && world.rng.u32(..one_in) == 0;
        if let Point::AfterEffect(_) = point {
            self.is_repeat = panics;
        }
        if !panics {
            return;
        }
        world.count("panic", kind);
        if world.sabotage == Some(Sabotage::NoEffectRetry) && point != Point::InMachine {
            self.effects().pop_front();
            self.is_repeat = false;
        }
        trip();
    }
}
