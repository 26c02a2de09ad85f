//! Restarting an actor that panics.
//!
//! actix's `Supervisor` restarts an actor that stops, but a panic would take the actor with it. So
//! the shell catches the panic and stops. The state and the mailbox are kept, and the interrupted
//! [`Turn`] goes on before any other task runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message};
use actix::{Supervisor, WeakAddr};

use crate::protocol::supervised::{Point, Supervised, Turn};
use crate::shared::Basics;
use crate::shared::health::Health;

/// What an actor does.
pub(crate) trait Behaviour:
    Supervised<Input: Send + Unpin> + Unpin + Sized + 'static
{
    /// As metrics label it.
    const NAME: &'static str;

    /// Follows each turn.
    fn rest(&mut self) {}
}

/// The actor runs until its last mailbox is dropped.
pub(crate) struct Mailbox<B: Behaviour>(Addr<Shell<B>>);

/// An actor's way to its own mailbox, which does not keep it running.
pub(crate) struct Me<B: Behaviour>(WeakAddr<Shell<B>>);

impl<B: Behaviour> Clone for Mailbox<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Behaviour> Clone for Me<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Behaviour> Mailbox<B> {
    pub fn start(basics: &Basics, new: impl FnOnce(Me<B>) -> B + Send + 'static) -> Self {
        let health = basics.health.clone();
        Self(Supervisor::start_in_arbiter(&basics.control_thread, move |context| {
            let behaviour = new(Me(context.address().downgrade()));
            Shell { behaviour, health, interrupted: None, is_broken: false }
        }))
    }

    /// Never waits. Mailboxes are bounded by the limits on what is admitted.
    pub fn post(&self, input: B::Input) {
        self.0.do_send(Mail(input));
    }
}

impl<B: Behaviour> Me<B> {
    pub fn post(&self, input: B::Input) {
        if let Some(address) = self.0.upgrade() {
            address.do_send(Mail(input));
        }
    }
}

struct Shell<B: Behaviour> {
    behaviour: B,
    health: Arc<Health>,
    interrupted: Option<Turn<B::Input>>,
    /// It has panicked too often, and the engine has failed.
    is_broken: bool,
}

struct Mail<I>(I);

impl<I> Message for Mail<I> {
    type Result = ();
}

impl<B: Behaviour> Actor for Shell<B> {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if let Some(turn) = self.interrupted.take() {
            self.run(turn, context);
        }
    }
}

impl<B: Behaviour> actix::Supervised for Shell<B> {}

impl<B: Behaviour> Handler<Mail<B::Input>> for Shell<B> {
    type Result = ();

    fn handle(&mut self, Mail(input): Mail<B::Input>, context: &mut Context<Self>) {
        if !self.is_broken {
            self.run(Turn::new(input), context);
        }
    }
}

impl<B: Behaviour> Shell<B> {
    fn run(&mut self, mut turn: Turn<B::Input>, context: &mut Context<Self>) {
        let pass = tripwire(&self.health, B::NAME);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            turn.run(&mut self.behaviour, |_, point| pass(point));
            self.behaviour.rest();
        }));
        if outcome.is_ok() {
            return;
        }
        if self.health.panicked(B::NAME) {
            self.interrupted = Some(turn);
            context.stop();
        } else {
            self.is_broken = true;
        }
    }
}

#[cfg(feature = "testing")]
fn tripwire(health: &Health, actor: &str) -> impl Fn(Point) + use<> {
    use crate::shared::tripwires::{Moment, trip};
    let moment = health.tripwires.next(actor);
    move |point| match (moment, point) {
        (Moment::Before, Point::Start)
        | (Moment::InMachine, Point::InMachine)
        | (Moment::AtEffect, Point::BeforeEffect(0) | Point::AfterEffect(1))
        | (Moment::After, Point::End) => trip(),
        _ => {}
    }
}

#[cfg(not(feature = "testing"))]
fn tripwire(_: &Health, _: &str) -> impl Fn(Point) + use<> {
    |_| {}
}
